// The chunks of a gated recurrence, and the scratch memory that one takes. Kernels read this file too.
#pragma once

enum { GATED_CHUNK = 64 }; // positions

// The operands of the op gated_chunks, and then its results. Its gradient has the chunks' states in place of
// the first one, one more operand, and a result for each of the first five.
enum { GATED_Q, GATED_K, GATED_V, GATED_LOG_DECAY, GATED_BETA, GATED_STATE, GATED_OPERANDS };
enum { GATED_OUT, GATED_CHUNK_STATES, GATED_LAST_STATE };
enum { GATED_OF_OUT = GATED_OPERANDS, GATED_GRAD_OPERANDS };

// Floats between rows: whole vectors, and not a power of two, so that rows fall in different cache sets.
#define GATED_STRIDE(columns) (((columns) + 15) / 16 * 16 + 16)

// How many matrices of each shape a chunk has.
enum { LIKE_KEYS = 6, LIKE_VALUES = 4, LIKE_SCORES = 5, LIKE_STATES = 2, LIKE_GATES = 8 };
