// Library ops that only passes make, for generating on a GPU.
#pragma once

#include "ir/builder.h"

// The operands of `sample`:
// - logits, f32[examples, vocabulary];
// - rates, f32[SAMPLE_RATES];
// - draws, i64[examples, SAMPLE_DRAWS];
// - seen, i32[examples, words], with a bit for each token that the penalty applies to; or absent.
// Its results are each example's token, or -1 if its logits have a NaN or no finite maximum, and that token's
// log-probability under the logits as they are.
enum { SAMPLE_LOGITS, SAMPLE_RATES_GIVEN, SAMPLE_DRAWS_GIVEN, SAMPLE_SEEN, SAMPLE_OPERANDS };
// The sharpness is 1 / temperature, or 0 for the likeliest token.
enum { SAMPLE_SHARPNESS, SAMPLE_MIN_P, SAMPLE_PENALTY, SAMPLE_RATES };
// The uniform draw, and the share 1 - top_p that is spare, count in 2^-63. A top-k of 0 keeps all.
enum { SAMPLE_UNIFORM, SAMPLE_TOP_K, SAMPLE_SPARE, SAMPLE_DRAWS };
enum { SEEN_BITS = 32 };

// The inputs that a step of generation has for the operands after the logits, if it samples.
#define RATES_INPUT "tpcc.rates"
#define DRAWS_INPUT "tpcc.draws"
#define SEEN_INPUT "tpcc.seen"

extern const Op op_sample;

enum { MOST_THIN_ROWS = 16 };

// x times a matrix of any floating type, or times its transpose, in f32. If x is of a half type, the weights
// are rounded to it.
Node *ir_thin_product(Builder *b, Node *x, Node *weights, bool transposed);
