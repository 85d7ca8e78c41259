// Attention of one query to a cache, with the keys split across blocks. See templates/one_query.cuh.
#pragma once

#include "codegen/cuda/cuda.h"

bool splits_keys(const Attention *a);
// Adds the blocks' partial results as an argument, and returns the number of launches.
int adapt_one_query(Kernel *k, Arena *arena);
void size_one_query(const Kernel *k, KernelInfo *info);
// The statement that runs the launch, given `args` and the problem's type.
void print_one_query_call(Printer *p);
