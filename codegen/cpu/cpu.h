// The parts of the CPU back end.
#pragma once

#include "codegen/backend.h"
#include "codegen/body.h"

// What one thread gets through in a nanosecond, roughly: bytes, and then FLOPs.
enum {
    FROM_CACHE = 40,
    FROM_MEMORY = 10,
    LOOP_FLOPS = 20,
    MATMUL_FLOPS = 80,
    AMX_FLOPS = 800,
    ATTENTION_FLOPS = 50
};

// As in templates/multiplier.h.
typedef struct {
    const char *name;
    int terms;
} Multiplier;

#define BY_PAIRS ((Multiplier){"pairs", 2})

Multiplier choose_multiplier(const Kernel *k, bool operands_are_bf16);
static inline bool is_bf16(const Kernel *k, int arg) { return k->args.items[arg].node->dtype == BF16; }

// The function that runs a loop's, or an epilogue's, ops on a rectangle.
void print_body(Printer *p);
// Lists the epilogue's tensors that lie in rows like the product's, and returns how many there are. The
// kernel prefetches them while it multiplies.
int print_streams(Printer *p);
// Calls run_NAME, which the template NAME.c defines, or with a variant run_NAME_VARIANT.
void print_template_call(Printer *p, KernelInfo *info, const char *name, const char *variant);
void print_matmul_kernel(Printer *p, KernelInfo *info);
void print_convolution_kernel(Printer *p, KernelInfo *info);
void print_grouped_kernel(Printer *p, KernelInfo *info);
void print_attention_kernel(Printer *p, KernelInfo *info);
void print_mask_blocks_kernel(Printer *p, KernelInfo *info);
// `sweep` prints the loop along the row around print_sweep_body. The rest of a row is printed here.
void print_row(Printer *p, void (*sweep)(Printer *, int stage));
void print_sweep_body(Printer *p, int stage);
void cpu_print(const Kernel *kernel, KernelInfo *info, Text *out);
bool cpu_build(const Strings *sources, Target target, Program *program, Error *error);
