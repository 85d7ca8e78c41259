// Prints a kernel's body. C and CUDA share it: the text calls functions such as add_f32 and load_f32, which
// each target's templates define for its own kind of value, a SIMD vector or one thread's scalar.
//
// The surrounding loops provide these variables:
//   row, column   the position in the domain
//   run, at       the same position, as a run and a place within it
//   lanes         how many lanes of a vector are in use
//   product       in an epilogue, the matmul's element
#pragma once

#include "codegen/kernel.h"

typedef struct {
    const Kernel *kernel;
    Text *out;
    int indent;
} Printer;

// Indents by the braces that open and close the lines.
PRINTF_LIKE(2) void print_line(Printer *p, const char *format, ...);
// The C type of an argument's elements, such as "mem_f32".
const char *arg_type(const KernelArg *arg);
// A C expression for the layout's offset at `index`.
const char *layout_expression(const Layout *layout, const char *index, Arena *arena);
// `sweep` prints the target's loop along the row around print_sweep_body. The rest of a row is printed here.
void print_row(Printer *p, void (*sweep)(Printer *, int stage));
void print_sweep_body(Printer *p, int stage);
// The initialiser of the templates' AttentionShape.
void print_attention_shape(Printer *p);
// The initialiser of the templates' SelectionShape.
void print_selection_shape(Printer *p);
// The templates' Format of an argument, such as "FORMAT_bf16".
Phrase arg_format(const KernelArg *arg);
