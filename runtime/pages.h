// Zeroed memory for tensors, straight from the operating system and on huge pages where it has them.
#pragma once

#include "base/error.h"

typedef struct {
    char *data;
    int64_t bytes;
    void *mapping;
    size_t mapping_bytes;
} Pages;

// Makes room for at least `bytes`. Growing loses the contents. `what` names it in the error.
MUST_USE bool pages_reserve(Pages *pages, int64_t bytes, const char *what, Error *error);
void pages_free(Pages *pages);
// Memory and swap, or the limit of this process's control group if that is lower.
int64_t machine_memory(void);
// What could be taken now, without swapping.
int64_t free_memory(void);
// The most that this process has had in memory.
int64_t peak_resident_bytes(void);
