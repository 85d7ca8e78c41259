// Products of a vector or two of rows with a large matrix, as in decoding several prompts.
#include "multiplier.h"
#include "short.h"

typedef struct {
    const Multiplier *m;
    i64 rows, depth;
    const float *a_t; // for each vector of rows, its words as [depth][LANES]
    float *lines;
} Short;

// Up to TALL_ROWS columns of B, which are rows of `lines`. The next ones are fetched meanwhile.
static void multiply_lines(const Short *s, Matrix lines, i64 count, float *sums_t) {
    const i64 terms = s->m->terms, words = words_in(s->m, s->depth), most = (SHORT_WORDS - LANES) * terms;
    const i64 deep = padded(units_in(s->depth, units_in(s->depth, most)), LANES * terms);
    const i64 bytes_a_step = bytes_of(lines.format, (i64)TALL_ROWS * BLOCK_SIZE * terms) / BLOCK_SIZE;
    const char *next = first_byte(matrix_from(lines, TALL_ROWS, 0));
    for (i64 k = 0; k < s->depth; k += deep) {
        const i64 length = smaller(s->depth - k, deep), first_word = words_in(s->m, k);
        s->m->pack_along(s->lines, SHORT_WORDS, matrix_from(lines, 0, k), count, length);
        for (i64 top = 0; top < s->rows; top += LANES) {
            const Product tile = {.a = s->lines,
                                  .b = s->a_t + top * words + first_word * LANES,
                                  .c = sums_at(sums_t, top, 0),
                                  .depth = words_in(s->m, length),
                                  .accumulate = k > 0};
            s->m->tall_tile(&tile, next + first_word * bytes_a_step, bytes_a_step);
        }
    }
}

void run_short_matmul(const MatmulShape *shape, void *const *args, int part, int parts, float *scratch) {
    const Range own = share(shape->columns, WIDEST_LANES, part, parts);
    const Multiplier *m = shape->multiplier;
    Factors f = shape->main;
    shape->operands(args, 0, &f, 0);
    const ShortScratch at = short_scratch(shape->rows, f.depth);
    const Short s = {m, shape->rows, f.depth, scratch + at.packed_a, scratch + at.floats};
    for (i64 top = 0; top < s.rows; top += LANES)
        m->pack_down(scratch + at.packed_a + top * words_in(m, f.depth), LANES,
                     transposed(matrix_from(f.a, top, 0)), f.depth, smaller(s.rows - top, LANES));
    for (i64 left = own.first; left < own.end; left += SHORT_COLUMNS) {
        const i64 columns = smaller(own.end - left, SHORT_COLUMNS);
        for (i64 j = 0; j < columns; j += TALL_ROWS)
            multiply_lines(&s, transposed(matrix_from(f.b, 0, left + j)), smaller(columns - j, TALL_ROWS),
                           sums_at(scratch + at.sums_t, 0, j));
        finish_columns(shape, args, scratch + at.sums, scratch + at.sums_t, left, columns);
    }
}
