// The launches of a sort, for templates/sort.cuh.
#pragma once

#include "codegen/cuda/cuda.h"

// Of `rows` rows of `length` keys, as far as the first `kept` of each.
typedef struct {
    int64_t rows, length, kept, key_bytes;
} Sorting;

int sorting_launches(Sorting s);
// With `keeps_keys`, the last launch leaves its keys in scratch memory too.
int64_t sorting_scratch_bytes(Sorting s, bool keeps_keys);
// Where that launch writes, in keys.
int64_t sorting_offset(Sorting s, int launch);
// Prints the struct S for one launch, and sets its grid, work and modelled time.
void print_sorting(Printer *p, Sorting s, int launch, KernelInfo *info);
