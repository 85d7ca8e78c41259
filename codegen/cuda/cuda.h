// The parts of the CUDA back end.
#pragma once

#include "codegen/backend.h"
#include "codegen/body.h"
#include "codegen/cuda/templates/geometry.h"

// How a loop's rows and columns are dealt out to threads. A thread takes a *pack* of neighbouring columns at
// a time, and a block is `down` teams of `across` threads.
typedef enum {
    DEAL_PACKS, // a thread has one pack of each row in its block of rows, or shares them with other teams
    DEAL_ROWS,  // a team has whole rows, to reduce them
    DEAL_DESTINATIONS, // a warp has the rows that a scatter sends to its own share of the indices
} Deal;

typedef struct {
    Deal deal;
    int lanes, across, down;
    int64_t packs;  // in a row
    int64_t chunks; // DEAL_ROWS: the packs of a row that each thread takes
    bool holds_row; // DEAL_ROWS: in registers, from one sweep to the next
    int64_t owners; // DEAL_DESTINATIONS: the shares
    int64_t blocks, shared_bytes;
} Geometry;

Geometry loop_geometry(const Kernel *k);
// Whether a thread moves the instruction's elements as a pack.
bool moves_packs(const Kernel *k, const Instr *instr);
// Whether every whole pack of that many lanes can move in one aligned access, or in a few of 16 bytes.
bool is_aligned(const Kernel *k, const Instr *instr, int lanes);
// Whether it reads something as large as the domain, and not one row over and over.
bool reads_each_row(const Kernel *k, const Instr *instr);

// For rows that are too long to hold: sweeps them as few times as it can.
void merge_sweeps(Kernel *k, Arena *arena);
void print_loop_body(Printer *p, const Geometry *g);
void print_attention(Printer *p, KernelInfo *info);
void print_mask_blocks(Printer *p, KernelInfo *info);
int adapt_attention(Kernel *k, Arena *arena);
void print_gemm(Printer *p, KernelInfo *info);
int adapt_gemm(Kernel *k, Arena *arena);
// The head of a kernel that takes its arguments one by one.
void print_entry(Printer *p, const KernelInfo *info);

// Dense TFLOP/s of an H100 SXM, from NVIDIA's data sheet.
enum { H100_F32 = 67, H100_TF32 = 495, H100_HALF = 989 };
// Sets the kernel's modelled time from its bytes and FLOPs.
void model_time(KernelInfo *info, int64_t teraflops);

int cuda_adapt(Kernel *kernel, Arena *arena);
void cuda_print(const Kernel *kernel, KernelInfo *info, Text *out);
void cuda_print_batch(Kernel **kernels, int count, KernelInfo *info, Text *out);
bool cuda_build(const Strings *sources, Target target, Program *program, Error *error);
