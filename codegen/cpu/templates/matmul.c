// Matrix products. Each part owns a rectangle of the result and packs for itself, so threads never wait for
// each other. Sums build up in scratch memory; the epilogue takes each finished strip while it is in L1.
#include "lookahead.h"

enum { SMALL_OPERAND_FLOATS = 4096 };
enum { BAND = 8 }; // contiguous lines are packed this many at a time, so that memory is read in order

typedef struct {
    const MatmulShape *shape;
    void *const *args;
    Matrix a, b;
    i64 first_row; // of this batch element, as the epilogue counts rows
    float *packed_a, *packed_b, *sums;
    i64 deep, wide; // of a packed block of B
    int packs_a;
} Task;

// Where strips of A, or panels of B, are found, packed or not.
typedef struct {
    const float *first;
    i64 next, row, step;
} Panels;

static i64 length(Range range) { return range.end - range.first; }
static Range next_block(i64 first, i64 size, i64 end) { return (Range){first, smaller(first + size, end)}; }

// The size that cuts `count` into the fewest blocks of at most `limit`, evenly.
static i64 even_block(i64 count, i64 limit, i64 unit) {
    return count <= limit ? padded(count, unit) : padded(units_in(count, units_in(count, limit)), unit);
}

// A transposed A becomes strips of [depth][TILE_ROWS].
static Panels pack_a(const Task *t, Range rows, Range depth) {
    const i64 count = length(rows), deep = length(depth), next = TILE_ROWS * deep + PANEL_SLACK;
    float widened[BAND * BLOCK_ROWS] __attribute__((aligned(64)));
    for (i64 first = 0; first < deep; first += BAND) {
        const i64 band = smaller(deep - first, BAND);
        Matrix m = matrix_from(t->a, rows.first, depth.first + first);
        if (m.format != FORMAT_f32) {
            pack(widened, BLOCK_ROWS, (Matrix){m.data, m.format, {m.strides.column, m.strides.row}}, band,
                 count);
            m = (Matrix){widened, FORMAT_f32, {1, BLOCK_ROWS}};
        }
        const float *from = m.data;
        float *to = t->packed_a + first * TILE_ROWS;
        // Eight floats are copied for six, and the next copy or the slack takes the excess.
        i64 i = 0;
        for (; m.strides.row == 1 && i + 8 <= count; i += TILE_ROWS, to += next)
            for (i64 k = 0; k < band; k++)
                __builtin_memcpy(to + k * TILE_ROWS, from + k * m.strides.column + i, 8 * sizeof(float));
        for (i64 rest = 0; i + rest < count; rest++)
            for (i64 k = 0; k < band; k++)
                to[rest / TILE_ROWS * next + rest % TILE_ROWS + k * TILE_ROWS] =
                    from[(i + rest) * m.strides.row + k * m.strides.column];
    }
    return (Panels){t->packed_a, next, 1, TILE_ROWS};
}

// Any other A is read where it lies, or if it is a half type, widened a strip at a time into one place.
static Panels prepare_a(const Task *t, Range rows, Range depth) {
    if (t->packs_a) return pack_a(t, rows, depth);
    if (t->a.format != FORMAT_f32) return (Panels){t->packed_a, 0, padded(length(depth), LANES), 1};
    const Strides strides = t->a.strides;
    return (Panels){matrix_from(t->a, rows.first, depth.first).data, TILE_ROWS * strides.row, strides.row,
                    strides.column};
}

// Panels of [depth][TILE_COLUMNS], unless B is small or hardly reused.
static Panels prepare_b(const Task *t, i64 rows, Range columns, Range depth) {
    const Matrix b = matrix_from(t->b, depth.first, columns.first);
    const i64 count = length(columns), deep = length(depth);
    if (b.format == FORMAT_f32 && b.strides.column == 1 && count % LANES == 0 &&
        (rows <= TILE_ROWS || deep * b.strides.row <= 2 * (i64)SMALL_OPERAND_FLOATS))
        return (Panels){b.data, TILE_COLUMNS, 0, b.strides.row};

    const i64 band = b.strides.column == 1 ? BAND : deep;
    for (i64 k = 0; k < deep; k += band)
        for (i64 j = 0; j < count; j += TILE_COLUMNS)
            pack(t->packed_b + j * deep + k * TILE_COLUMNS, TILE_COLUMNS, matrix_from(b, k, j),
                 smaller(band, deep - k), smaller(count - j, TILE_COLUMNS));
    return (Panels){t->packed_b, TILE_COLUMNS * deep, 0, TILE_COLUMNS};
}

// The running sums of a tile, and what the epilogue will touch for it, then arrive while it is multiplied.
INLINE void want_results(const Task *t, Product *tile, i64 top, i64 left, int finishes) {
    if (tile->depth < t->shape->depth)
        want_all(tile, lines_of(tile->c, (Strides){tile->c_row * 4, 4}, TILE_ROWS, TILE_COLUMNS, 4));
    for (const Stream *s = t->shape->streams; finishes && s < t->shape->streams + t->shape->stream_count;
         s++) {
        const char *at = (const char *)t->args[s->arg] + top * s->bytes.row + left * s->bytes.column;
        want_all(tile, lines_of(at, s->bytes, TILE_ROWS, TILE_COLUMNS, s->bytes.column));
    }
}

// The block of B that is packed after this one.
static Lines following_block(const Task *t, Range all_columns, Range columns, Range depth) {
    const int wraps = columns.end == all_columns.end;
    if (wraps) depth = next_block(depth.end, t->deep, t->shape->depth);
    return matrix_lines(t->b, depth,
                        next_block(wraps ? all_columns.first : columns.end, t->wide, all_columns.end));
}

// All strips of A against one packed block of B. `sums` is the block's own place in the running sums.
static void multiply_block(const Task *t, Panels a, Range rows, Range columns, Range depth, float *sums,
                           Lines next_b) {
    const Panels b = prepare_b(t, length(rows), columns, depth);
    const i64 width = padded(length(columns), LANES), deep = length(depth);
    const i64 lines_each =
        units_in(next_b.left, units_in(length(rows), TILE_ROWS) * units_in(width, TILE_COLUMNS));
    const int finishes = depth.end == t->shape->depth;
    const char *wanted[BLOCK_DEPTH / STEPS_PER_FETCH];
    Product tile = {.a = a.first,
                    .a_row = a.row,
                    .a_step = a.step,
                    .b_step = b.step,
                    .c_row = width,
                    .depth = deep,
                    .accumulate = depth.first > 0,
                    .wanted = wanted};
    for (i64 top = rows.first; top < rows.end; top += TILE_ROWS, tile.a += a.next) {
        const i64 height = smaller(rows.end - top, TILE_ROWS);
        if (!a.next && t->a.format != FORMAT_f32)
            pack(t->packed_a, a.row, matrix_from(t->a, top, depth.first), height, deep);
        tile.b = b.first;
        tile.c = sums;
        for (i64 j = 0; j < width; j += TILE_COLUMNS, tile.b += b.next, tile.c += TILE_COLUMNS) {
            tile.wanted_count = 0;
            want_results(t, &tile, t->first_row + top, columns.first + j, finishes);
            want(&tile, &next_b, lines_each);
            tile_functions[height - 1][smaller(width - j, TILE_COLUMNS) / LANES - 1](&tile);
        }
        if (finishes)
            t->shape->epilogue(t->args, t->first_row + top, t->first_row + top + height, columns.first,
                               columns.end, sums, width);
        if (deep < t->shape->depth) sums += TILE_ROWS * width;
    }
}

static void multiply_rectangle(const Task *t, Range rows, Range columns) {
    const i64 total_depth = t->shape->depth, wide = even_block(length(columns), t->wide, TILE_COLUMNS);
    for (i64 k = 0; k < total_depth; k += t->deep) {
        const Range depth = next_block(k, t->deep, total_depth);
        const Panels a = prepare_a(t, rows, depth);
        for (i64 j = columns.first; j < columns.end; j += wide) {
            const Range block = next_block(j, wide, columns.end);
            float *sums = t->sums + (t->deep < total_depth ? (j - columns.first) * length(rows) : 0);
            multiply_block(t, a, rows, block, depth, sums, following_block(t, columns, block, depth));
        }
    }
}

typedef struct {
    i64 batch, down, across;
} Grid;

static i64 row_unit(const MatmulShape *shape) { return shape->block > 1 ? shape->block : 2; }

// The grid whose largest cell is quickest, counting what each cell must fetch and pack.
static Grid choose_grid(const MatmulShape *shape, int parts, int packs_a) {
    Grid best = {1, 1, parts};
    i64 best_cost = -1;
    for (int batch = 1; batch <= smaller(parts, shape->batch) && parts > 1; batch++)
        for (int down = 1; down <= parts / batch && parts % batch == 0; down++) {
            if (parts / batch % down) continue;
            Grid grid = {batch, down, parts / batch / down};
            i64 rows = padded(units_in(shape->rows, down), row_unit(shape)),
                columns = padded(units_in(shape->columns, grid.across), TILE_COLUMNS);
            i64 cost =
                units_in(shape->batch, batch) * (rows * columns + 16 * columns + (packs_a ? 16 : 4) * rows);
            if (best_cost >= 0 && cost >= best_cost) continue;
            best = grid;
            best_cost = cost;
        }
    return best;
}

void run_matmul(const MatmulShape *shape, void *const *args, int part, int parts, float *scratch) {
    const MatmulScratch at = matmul_scratch(shape->rows, shape->columns, shape->depth);
    Task t = {shape,
              args,
              shape->a,
              shape->b,
              .packed_a = scratch + at.packed_a,
              .packed_b = scratch + at.packed_b,
              .sums = scratch + at.sums};
    t.deep = even_block(shape->depth, BLOCK_DEPTH, 4);
    t.wide = smaller(PACKED_B_FLOATS / t.deep, WIDEST_PACKED_B) / TILE_COLUMNS * TILE_COLUMNS;
    const i64 a_step = shape->a.strides.column;
    t.packs_a = a_step != 1 &&
                (shape->a.format != FORMAT_f32 || t.deep * __builtin_llabs(a_step) > SMALL_OPERAND_FLOATS);

    const Grid grid = choose_grid(shape, parts, t.packs_a);
    const Range batches = share(shape->batch, 1, part / (grid.down * grid.across), grid.batch);
    const Range rows = share(shape->rows, row_unit(shape), part / grid.across % grid.down, grid.down);
    const Range columns = share(shape->columns, TILE_COLUMNS, part % grid.across, grid.across);
    if (!length(rows) || !length(columns)) return;
    const i64 tall = even_block(length(rows), BLOCK_ROWS, TILE_ROWS);
    const i64 wide =
        t.deep < shape->depth ? even_block(length(columns), BLOCK_COLUMNS, TILE_COLUMNS) : length(columns);
    for (i64 batch = batches.first; batch < batches.end; batch++) {
        shape->operands(args, batch, &t.a, &t.b);
        t.first_row = batch * shape->rows;
        for (i64 i = rows.first; i < rows.end; i += tall)
            for (i64 j = columns.first; j < columns.end; j += wide)
                multiply_rectangle(&t, next_block(i, tall, rows.end), next_block(j, wide, columns.end));
    }
}
