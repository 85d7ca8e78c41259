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
// The offset of the first lane. The part that depends on `run` is hoisted out of the inner loop.
const char *offset_of(const Kernel *k, const Instr *instr, Arena *arena);
// The address, stride and lane count that every memory function starts with.
const char *access_of(const Kernel *k, const Instr *instr, const char *more_offset, Arena *arena);
// An index that is the same along the row just moves the address, by this much. NULL for any other index.
const char *row_index_offset(const Kernel *k, const Instr *instr, Arena *arena);
const char *constant_of(Scalar value, DType dtype, Arena *arena);
const char *register_type(DType dtype);
const char *value_expression(const Kernel *k, const Instr *instr, Arena *arena);
// Whether the instruction is a reduction or an effect that the sweep exists for.
bool is_purpose_of(const Instr *instr, int stage);
// By instruction: whether the sweep must compute that value, afresh, for each element.
bool *sweep_needs(const Kernel *k, int stage, Arena *arena);
// The initialiser of the templates' AttentionShape.
void print_attention_shape(Printer *p);
// The initialiser of the templates' LibraryCall.
void print_library_call(Printer *p);
// The templates' Format of an argument, such as "FORMAT_bf16".
Phrase arg_format(const KernelArg *arg);
