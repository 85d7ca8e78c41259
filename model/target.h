// What code is generated for.
#pragma once

#include "base/error.h"
#include "base/text.h"

// An instruction set for the CPU back end.
typedef struct {
    const char *name, *needs;
    const char *const *flags; // for the C compiler, NULL-terminated
    bool (*supported)(void);
} CpuKind;

typedef struct {
    const CpuKind *cpu; // NULL for CUDA
    int sm;             // 90 for sm_90
} Target;

// Takes "cpu", "cpu:NAME" or "cuda:sm_NN"; NULL means this processor.
MUST_USE bool target_parse(const char *text, Target *target, Error *error);
Phrase target_name(Target target);
