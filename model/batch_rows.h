// The rows of a batch that one rank holds of an input.
#pragma once

#include "model/shape.h"

// Runs of neighbouring rows, one for each turn of a loop. A zeroed one stands for the whole input.
typedef struct {
    int64_t batch; // rows in the whole input
    int64_t first, run, stride;
} BatchRows;

// Where the rank's row `i` lies in the batch.
static inline int64_t row_in_batch(BatchRows rows, int64_t i) {
    return rows.batch ? rows.first + i / rows.run * rows.stride + i % rows.run : i;
}
