// What a generated kernel includes.
#pragma once

#include "attention.cuh"
#include "batch.cuh"
#include "cumsum.cuh"
#include "gemm.cuh"
#include "segments.cuh"
