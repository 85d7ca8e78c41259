// What a generated kernel includes. A kernel does part `part` of `parts`; how the work is divided never
// changes the order in which any one result is summed.
#pragma once

#include "access.h"
#include "blocking.h"
#include "functions.h"

#define KERNEL __attribute__((visibility("default"))) void

// Runs the fused ops on rows [top, bottom) and columns [left, right). An epilogue reads the product in
// `tile`.
typedef void Body(void *const *args, i64 top, i64 bottom, i64 left, i64 right, const float *tile,
                  i64 tile_stride);

typedef struct {
    i64 rows, columns;
    i64 block;  // rows that stay together
    i64 strips; // the most pieces that a row may be cut into
    Body *body;
} LoopShape;

typedef struct {
    i64 row, column;
} Strides;

typedef struct {
    const void *data;
    Format format;
    Strides strides;
} Matrix;

// A matrix that the epilogue reads or writes, with strides in bytes.
typedef struct {
    int arg;
    Strides bytes;
} Stream;

typedef struct {
    i64 batch, rows, columns, depth;
    i64 block;   // rows that stay together
    Matrix a, b; // `operands` gives their data
    void (*operands)(void *const *args, u64 batch, Matrix *a, Matrix *b);
    Body *epilogue;
    int stream_count;
    const Stream *streams;
} MatmulShape;

void run_loop(const LoopShape *shape, void *const *args, int part, int parts, float *scratch);
void run_matmul(const MatmulShape *shape, void *const *args, int part, int parts, float *scratch);
void run_thin_matmul(const MatmulShape *shape, void *const *args, int part, int parts, float *scratch);
void run_one_query(const AttentionShape *shape, void *const *args, int part, int parts, float *scratch);
void run_peak(void *const *args, int part, int parts, float *scratch);
void run_selection(const SelectionShape *shape, void *const *args, int part, int parts, float *scratch);
void run_attention(const AttentionShape *shape, void *const *args, int part, int parts, float *scratch);
void run_attention_backward(const AttentionShape *shape, void *const *args, int part, int parts,
                            float *scratch);

typedef struct {
    i64 first, end;
} Range;

// Piece `piece` of `pieces` nearly equal ones, cut at multiples of `unit`.
INLINE Range share(i64 count, i64 unit, i64 piece, i64 pieces) {
    if (pieces == 1) return (Range){0, count};
    i64 units = units_in(count, unit);
    return (Range){smaller(units * piece / pieces * unit, count),
                   smaller(units * (piece + 1) / pieces * unit, count)};
}
