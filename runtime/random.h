// Seeded randomness. Every number is a function of a stream and an index, so nothing depends on who asks
// first.
#pragma once

#include "base/hash.h"
#include "model/dtype.h"

uint64_t random_stream(uint64_t seed, const char *purpose);
// Elements [first, first + count) of the stream; `first` is even.
void fill_normal(void *data, DType dtype, int64_t first, int64_t count, double deviation, uint64_t stream);
void fill_uniform(void *data, DType dtype, int64_t first, int64_t count, double bound, uint64_t stream);
// Where `index` goes in a random permutation of [0, count), which is never stored.
int64_t shuffled_index(int64_t index, int64_t count, uint64_t stream);
