// What a generated kernel includes.
#pragma once

#include "attention.cuh"
#include "matmul.cuh"
#include "selection.cuh"

#define KERNEL(threads) extern "C" __global__ void __launch_bounds__(threads)
