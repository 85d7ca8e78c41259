// Products of a few rows with a large matrix, as in decoding. Memory sets their speed, so B is not packed: it
// is read once, in the order that it lies in.
#include "matrix.h"

enum { LINES = 4, ROWS_AT_ONCE = LANES == 16 ? 4 : 2 }; // lines of B, and rows of A, that fit the registers

// A is packed, with zeros up to a whole vector. Sums have rows of THIN_COLUMNS.
typedef struct {
    const float *a;
    i64 a_row, rows, columns, depth;
    Matrix b;
    i64 b_line; // elements from one line to the next
    float *sums;
} Thin;

INLINE vf32 load_b(const Thin *t, Format format, i64 at, i64 lanes) {
    const vf32 b = load_as(format, t->b.data, at, 1, lanes);
    return needs_rounding(t->b) ? round_to(t->b.rounding, b) : b;
}

INLINE void dot_vectors(const Thin *t, Format format, int rows, const float *a, const i64 *lines, i64 at,
                        i64 lanes, vf32 sums[][LINES]) {
    UNROLLED for (int j = 0; j < LINES; j++) {
        const vf32 b = load_b(t, format, lines[j] + at, lanes);
        UNROLLED for (int i = 0; i < rows; i++) sums[i][j] =
            multiply_add(load_vector(a + i * t->a_row + at), b, sums[i][j]);
    }
}

INLINE void dot_lines(const Thin *t, Format format, int rows, i64 top, i64 left) {
    const float *a = t->a + top * t->a_row;
    i64 lines[LINES];
    vf32 sums[ROWS_AT_ONCE][LINES] = {0};
    UNROLLED for (int j = 0; j < LINES; j++) lines[j] =
        t->b.first + smaller(left + j, t->columns - 1) * t->b_line;
    i64 at = 0;
    const char *ahead = (const char *)t->b.data + bytes_of(format, lines[0]) +
                        larger(FETCH_AHEAD, bytes_of(format, LINES * t->b_line));
    for (; at + LANES <= t->depth; at += LANES) {
        ahead = fetch(ahead, bytes_of(format, (i64)LINES * LANES));
        dot_vectors(t, format, rows, a, lines, at, LANES, sums);
    }
    if (at < t->depth) dot_vectors(t, format, rows, a, lines, at, t->depth - at, sums);
    UNROLLED for (int i = 0; i < rows; i++)
        store_four_sums(t->sums + (top + i) * THIN_COLUMNS + left, sums[i]);
}

// Each line of B is one column.
INLINE void multiply_by_columns(const Thin *t, Format format) {
    for (i64 left = 0; left < t->columns; left += LINES) {
        i64 top = 0;
        for (; top + ROWS_AT_ONCE <= t->rows; top += ROWS_AT_ONCE)
            dot_lines(t, format, ROWS_AT_ONCE, top, left);
        for (; top < t->rows; top++) dot_lines(t, format, 1, top, left);
    }
}

INLINE void add_lines(const Thin *t, Format format, int count, i64 first, i64 at, i64 lanes) {
    vf32 b[LINES];
    UNROLLED for (int k = 0; k < count; k++) fetch(
        (const char *)t->b.data + bytes_of(format, t->b.first + (first + k + LINES) * t->b_line + at), 1);
    UNROLLED for (int k = 0; k < count; k++) b[k] =
        load_b(t, format, t->b.first + (first + k) * t->b_line + at, lanes);
    for (i64 i = 0; i < t->rows; i++) {
        vf32 sum = first ? load_vector(t->sums + i * THIN_COLUMNS + at) : splat_f32(0);
        UNROLLED for (int k = 0; k < count; k++) sum =
            multiply_add(splat_f32(t->a[i * t->a_row + first + k]), b[k], sum);
        store_vector(t->sums + i * THIN_COLUMNS + at, sum);
    }
}

INLINE void sweep_lines(const Thin *t, Format format, int count, i64 first) {
    i64 at = 0;
    for (; at + LANES <= t->columns; at += LANES) add_lines(t, format, count, first, at, LANES);
    if (at < t->columns) add_lines(t, format, count, first, at, t->columns - at);
}

// Each line of B is one row.
INLINE void multiply_by_rows(const Thin *t, Format format) {
    i64 first = 0;
    for (; first + LINES <= t->depth; first += LINES) sweep_lines(t, format, LINES, first);
    for (; first < t->depth; first++) sweep_lines(t, format, 1, first);
}

#define DEFINE_FORMAT(name)                                                                                  \
    static void multiply_##name(Thin t, int by_rows) {                                                       \
        if (by_rows)                                                                                         \
            multiply_by_rows(&t, FORMAT_##name);                                                             \
        else                                                                                                 \
            multiply_by_columns(&t, FORMAT_##name);                                                          \
    }
#define NAME_FORMAT(name) [FORMAT_##name] = multiply_##name,
EACH_FORMAT(DEFINE_FORMAT)

void run_thin_matmul(const MatmulShape *shape, void *const *args, int part, int parts, float *scratch) {
    static void (*const by_format[])(Thin, int) = {EACH_FORMAT(NAME_FORMAT)};
    const Range own = share(shape->columns, WIDEST_LANES, part, parts);
    Factors f = shape->main;
    shape->operands(args, 0, &f, 0);
    const int by_rows = f.b.strides.column == 1;
    float *packed_a = scratch + shape->rows * THIN_COLUMNS;
    Thin t = {.a = packed_a,
              .a_row = padded(f.depth, LANES),
              .rows = shape->rows,
              .depth = f.depth,
              .b_line = by_rows ? f.b.strides.row : f.b.strides.column,
              .sums = scratch};
    pack(packed_a, t.a_row, f.a, t.rows, t.depth);
    for (i64 left = own.first; left < own.end; left += THIN_COLUMNS) {
        t.columns = smaller(own.end - left, THIN_COLUMNS);
        t.b = matrix_from(f.b, 0, left);
        by_format[f.b.format](t, by_rows);
        shape->epilogue(args, 0, t.rows, left, left + t.columns, t.sums, THIN_COLUMNS);
    }
}
