// A matrix product that another kernel makes, on its own thread, of operands that it has put in place.
#pragma once

#include "kernel.h"

// The epilogue's arguments are `context` and `to`.
typedef struct {
    Body *epilogue;
    void *context;
    float *to;
    i64 row_stride;
    int prefetches; // rows of `to`, which the epilogue must then write in their order
} Delivery;

static void operands_are_in_place(void *const *args, u64 batch, Factors *main, Factors *addend) {}

INLINE void multiply_within(void run(const MatmulShape *, void *const *, int, int, float *),
                            const Multiplier *multiplier, i64 rows, i64 columns, Factors factors, Delivery d,
                            float *scratch) {
    const Stream results = {1, {d.row_stride * (i64)sizeof(float), sizeof(float)}};
    const MatmulShape shape = {.batch = 1,
                               .rows = rows,
                               .columns = columns,
                               .block = 1,
                               .multiplier = multiplier,
                               .main = factors,
                               .operands = operands_are_in_place,
                               .epilogue = d.epilogue,
                               .stream_count = d.prefetches,
                               .streams = &results};
    run(&shape, (void *[]){d.context, d.to}, 0, 1, scratch);
}
