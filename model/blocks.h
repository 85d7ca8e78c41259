// GGUF's blocks, bit for bit as the gguf package makes them. Each holds BLOCK_ELEMENTS multiples of one
// scale. A block with a NaN or an infinity, or too large for its f16 scale, comes back as those.
#pragma once

#include "model/dtype.h"

typedef struct {
    uint16_t scale;
    int8_t steps[BLOCK_ELEMENTS];
} BlockQ8;

// Steps are from -8 to 7, and stored with 8 added. The low halves of the bytes hold the first sixteen.
typedef struct {
    uint16_t scale;
    uint8_t steps[BLOCK_ELEMENTS / 2];
} BlockQ4;

void pack_q8(void *block, const float *values);
void unpack_q8(const void *block, float *values);
void pack_q4(void *block, const float *values);
void unpack_q4(const void *block, float *values);
