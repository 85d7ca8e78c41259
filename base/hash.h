// Hashes: for tables and random streams, for naming cache entries, and for detecting damage.
#pragma once

#include "base/text.h"

// The SplitMix64 finaliser: a bijection in which every input bit reaches every output bit.
static inline uint64_t hash_mix(uint64_t x) {
    x = (x ^ (x >> 30)) * UINT64_C(0xbf58476d1ce4e5b9);
    x = (x ^ (x >> 27)) * UINT64_C(0x94d049bb133111eb);
    return x ^ (x >> 31);
}

// Also the n-th number of the random stream `state`.
static inline uint64_t hash_combine(uint64_t state, uint64_t n) {
    return hash_mix(state + (n + 1) * UINT64_C(0x9e3779b97f4a7c15));
}

uint64_t hash_string(const char *string);

// 128-bit FNV-1a over a sequence of pieces. A zeroed Digest is ready.
typedef struct {
    uint64_t high, low;
} Digest;

void digest_add(Digest *digest, Bytes piece);
void digest_add_string(Digest *digest, const char *piece);
Phrase digest_hex(Digest digest);

// CRC-32, continuing from `running` (0 to start).
uint32_t checksum(uint32_t running, const void *data, size_t length);
// The exclusive or of its pieces' terms is the CRC-32 of a whole, in whatever order they are found.
uint32_t checksum_term(const void *piece, size_t length, int64_t bytes_after);
