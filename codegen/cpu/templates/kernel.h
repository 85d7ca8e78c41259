// What a generated kernel includes. A kernel does part `part` of `parts`; how the work is divided never
// changes the order in which any one result is summed.
#pragma once

#include "blocking.h"
#include "blocks.h"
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
    i64 first;       // the element of `data` that it starts at
    Format rounding; // what its elements are rounded to as they are read
} Matrix;

// a b, where b has `depth` rows.
typedef struct {
    i64 depth;
    Matrix a, b;
} Factors;

typedef struct Multiplier Multiplier;
extern const Multiplier by_floats, by_pairs;

// A matrix that the epilogue reads or writes, with strides in bytes.
typedef struct {
    int arg;
    Strides bytes;
} Stream;

typedef struct {
    i64 batch, rows, columns;
    i64 block; // rows that stay together
    const Multiplier *multiplier;
    Factors main, addend; // the second product is shallow, or has no depth
    // Says where their matrices are.
    void (*operands)(void *const *args, u64 batch, Factors *main, Factors *addend);
    Body *epilogue;
    int stream_count;
    const Stream *streams;
} MatmulShape;

typedef struct {
    i64 first, end;
} Range;

// Adds the bias of those keys to vectors of scores, which are `stride` apart. A vector has `lanes` queries
// from `query` on and one key; or, in the kernel for one query, as many keys as fit.
typedef void MaskFunction(void *const *args, i64 batch, i64 head, i64 query, Range keys, i64 lanes,
                          float *scores, i64 stride);

typedef struct {
    const Multiplier *multiplier;
    int has_amx; // which then takes the whole squares of a product of pairs
    MaskFunction *add_mask;
    float hiding; // for finding blocks: a bias of at most this hides its score
    AttentionShape shape;
} AttentionCall;

// A score that takes its share of the softmax, and has no value.
INLINE float sink_of(const AttentionShape *s, void *const *args, i64 batch, i64 head) {
    const i64 *strides = s->strides[ARG_SINKS];
    return args[ARG_SINKS] ? ((const float *)args[ARG_SINKS])[batch * strides[0] + head * strides[2]]
                           : -INFINITE;
}

typedef void LibraryKernel(const LibraryCall *call, void *const *args, int part, int parts, float *scratch);

void run_loop(const LoopShape *shape, void *const *args, int part, int parts, float *scratch);
void run_matmul(const MatmulShape *shape, void *const *args, int part, int parts, float *scratch);
void run_amx_matmul(const MatmulShape *shape, void *const *args, int part, int parts, float *scratch);
void run_thin_matmul(const MatmulShape *shape, void *const *args, int part, int parts, float *scratch);
void run_short_matmul(const MatmulShape *shape, void *const *args, int part, int parts, float *scratch);
void run_byte_matmul(const MatmulShape *shape, void *const *args, int part, int parts, float *scratch);
void run_one_query(const AttentionCall *call, void *const *args, int part, int parts, float *scratch);
void run_mask_blocks(const AttentionCall *call, void *const *args, int part, int parts, float *scratch);
void run_peak_floats(float *scratch);
void run_peak_pairs(float *scratch);
void run_peak_amx(float *scratch);
void run_attention(const AttentionCall *call, void *const *args, int part, int parts, float *scratch);
void run_attention_backward(const AttentionCall *call, void *const *args, int part, int parts,
                            float *scratch);

// Piece `piece` of `pieces` nearly equal ones, cut at multiples of `unit`.
INLINE Range share(i64 count, i64 unit, i64 piece, i64 pieces) {
    if (pieces == 1) return (Range){0, count};
    i64 units = units_in(count, unit);
    return (Range){smaller(units * piece / pieces * unit, count),
                   smaller(units * (piece + 1) / pieces * unit, count)};
}
