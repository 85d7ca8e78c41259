// What a generated kernel includes.
#pragma once

#include "attention.cuh"
#include "gemm.cuh"
#include "pack.cuh"

// One pointer from a batch's table. The conversion tells the compiler that it is to global memory.
#define FROM_TABLE(i) __cvta_global_to_generic(table[i])
