// The parts of the CUDA back end.
#pragma once

#include "codegen/backend.h"
#include "codegen/body.h"
#include "codegen/cuda/templates/geometry.h"
#include "model/h100.h"

void print_attention(Printer *p, KernelInfo *info);
void print_mask_blocks(Printer *p, KernelInfo *info);
int adapt_attention(Kernel *k, Arena *arena);
void print_gemm(Printer *p, KernelInfo *info);
int adapt_gemm(Kernel *k, Arena *arena);
void print_convolution(Printer *p, KernelInfo *info);
void print_grouped(Printer *p, KernelInfo *info);
void print_by_rows(Printer *p, KernelInfo *info);
int adapt_by_rows(Kernel *k, Arena *arena);
// One more argument, which lasts from one of the kernel's launches to the next. With no bytes it is null.
void add_scratch_arg(Kernel *k, int64_t bytes, Arena *arena);
// The head of a kernel that takes its arguments one by one.
void print_entry(Printer *p, const KernelInfo *info);

// Each raises the kernel's modelled time to what one limit allows. The first is its bytes and FLOPs, on as
// much of the card as its grid fills.
void model_time(KernelInfo *info, int64_t teraflops);
// Trips to memory that one thread makes, each waiting for the last.
void model_round_trips(KernelInfo *info, int64_t count);
void model_longest_block(KernelInfo *info, int64_t flops, int64_t teraflops);

int cuda_adapt(Kernel *kernel, Arena *arena);
void cuda_print(const Kernel *kernel, KernelInfo *info, Text *out);
void cuda_print_batch(Kernel **kernels, int count, KernelInfo *info, Text *out);
bool cuda_build(const Strings *sources, Target target, Program *program, Error *error);
