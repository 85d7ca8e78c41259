// Matrix products. Each part owns a rectangle of the result and packs for itself, so threads never wait for
// each other. Sums build up in scratch memory; the epilogue takes each finished strip while it is in L1.
#include "grid.h"
#include "lookahead.h"

enum { SMALL_OPERAND_FLOATS = 4096 };
enum { BAND = 8 }; // contiguous lines are packed this many at a time, so that memory is read in order

typedef struct {
    const MatmulShape *shape;
    const Multiplier *m;
    void *const *args;
    Factors main, addend;
    i64 first_row; // of this batch element, as the epilogue counts rows
    float *packed_a, *packed_b, *addend_b, *sums;
    i64 deep, wide; // of a packed block of B
    int packs_a;
} Task;

// Where strips of A, or panels of B, are found, packed or not.
typedef struct {
    const float *first;
    i64 next, row, step;
} Panels;

// A transposed A becomes strips of [depth][TILE_ROWS].
static Panels pack_a(const Task *t, Range rows, Range depth) {
    const i64 count = length(rows), deep = words_in(t->m, length(depth)),
              next = TILE_ROWS * deep + PANEL_SLACK;
    float words[BAND * BLOCK_ROWS] ALIGNED;
    for (i64 first = 0; first < deep; first += BAND) {
        const i64 band = smaller(deep - first, BAND), first_term = depth.first + first * t->m->terms;
        Matrix m = matrix_from(t->main.a, rows.first, first_term);
        if (!is_in_words(t->m, m, length(depth))) {
            t->m->pack_down(words, BLOCK_ROWS, transposed(m),
                            smaller(band * t->m->terms, depth.end - first_term), count);
            m = transposed(float_rows(words, BLOCK_ROWS));
        }
        const float *from = (const float *)first_byte(m);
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

// Any other A is read where it lies if it can be. If not, it has no `first`, and is packed a strip at a time.
static Panels unpacked_a(const Task *t, Matrix a, i64 depth) {
    if (!is_in_words(t->m, a, depth)) return (Panels){0, 0, padded(words_in(t->m, depth), LANES), 1};
    const i64 row = a.strides.row / t->m->terms;
    return (Panels){(const float *)first_byte(a), TILE_ROWS * row, row, a.strides.column};
}

// Panels of [depth][TILE_COLUMNS] in `room`, unless B is small, hardly reused or one panel already.
static Panels prepare_b(const Task *t, float *room, Matrix b, i64 rows, i64 columns, i64 depth) {
    if (t->m->terms == 1 && is_in_words(t->m, b, depth) && b.strides.column == 1 && columns % LANES == 0 &&
        (rows <= TILE_ROWS || b.strides.row == WIDEST_TILE ||
         depth * b.strides.row <= 2 * (i64)SMALL_OPERAND_FLOATS))
        return (Panels){(const float *)first_byte(b), TILE_COLUMNS, 0, b.strides.row};

    const i64 band = b.strides.column == 1 ? (i64)BAND * t->m->terms : depth, deep = words_in(t->m, depth);
    for (i64 k = 0; k < depth; k += band)
        for (i64 j = 0; j < columns; j += TILE_COLUMNS)
            t->m->pack_down(room + j * deep + words_in(t->m, k) * TILE_COLUMNS, TILE_COLUMNS,
                            matrix_from(b, k, j), smaller(band, depth - k),
                            smaller(columns - j, TILE_COLUMNS));
    return (Panels){room, TILE_COLUMNS * deep, 0, TILE_COLUMNS};
}

// The factors of one block of the result, and the tile that is walking over it.
typedef struct {
    Matrix a;
    i64 depth;
    Panels strips, panels;
    float *room; // for a strip
    Product tile;
} Walk;

INLINE void start_walk(const Task *t, Walk *w, i64 width) {
    w->tile = (Product){.a_row = w->strips.row,
                        .a_step = w->strips.step,
                        .b_step = w->panels.step,
                        .c_row = width,
                        .depth = words_in(t->m, w->depth)};
}

INLINE void enter_strip(const Task *t, Walk *w, i64 strip, i64 height) {
    w->tile.a = w->strips.first ? w->strips.first + strip * w->strips.next : w->room;
    if (!w->strips.first)
        t->m->pack_along(w->room, w->strips.row, matrix_from(w->a, strip * TILE_ROWS, 0), height, w->depth);
}

INLINE void enter_panel(Walk *w, i64 column, float *sums) {
    w->tile.b = w->panels.first + column / TILE_COLUMNS * w->panels.next;
    w->tile.c = sums + column;
    w->tile.wanted_count = 0;
}

// The running sums of a tile, and what the epilogue will touch for it, then arrive while it is multiplied.
INLINE void want_results(const Task *t, Product *tile, i64 top, i64 left, int finishes) {
    if (t->deep < t->main.depth)
        want_all(tile, lines_of(tile->c, TILE_COLUMNS * sizeof(float), TILE_ROWS,
                                tile->c_row * (i64)sizeof(float)));
    for (const Stream *s = t->shape->streams; finishes && s < t->shape->streams + t->shape->stream_count;
         s++) {
        const char *at = (const char *)t->args[s->arg] + top * s->bytes.row + left * s->bytes.column;
        want_all(tile, lines_of(at, TILE_COLUMNS * s->bytes.column, TILE_ROWS, s->bytes.row));
    }
}

// The block of B that is packed after this one.
static Lines following_block(const Task *t, Range all_columns, Range columns, Range depth) {
    const int wraps = columns.end == all_columns.end;
    if (wraps) depth = next_block(depth.end, t->deep, t->main.depth);
    columns = next_block(wraps ? all_columns.first : columns.end, t->wide, all_columns.end);
    return matrix_lines(matrix_from(t->main.b, depth.first, columns.first), length(depth), length(columns));
}

static Walk walk_addend(const Task *t, Range rows, Range columns, float *room) {
    Walk w = {matrix_from(t->addend.a, rows.first, 0), t->addend.depth, .room = room};
    w.strips = unpacked_a(t, w.a, w.depth);
    w.panels = prepare_b(t, t->addend_b, matrix_from(t->addend.b, 0, columns.first), length(rows),
                         length(columns), w.depth);
    start_walk(t, &w, padded(length(columns), LANES));
    w.tile.accumulate = 1;
    return w;
}

// All strips of A against one packed block of B. `sums` is the block's own place in the running sums.
static void multiply_block(const Task *t, Panels strips, Range rows, Range columns, Range depth, float *sums,
                           Lines next_b) {
    const i64 width = padded(length(columns), LANES);
    const i64 lines_each =
        units_in(next_b.left, units_in(length(rows), TILE_ROWS) * units_in(width, TILE_COLUMNS));
    const int finishes = depth.end == t->main.depth, adds = finishes && t->addend.depth;
    const char *wanted[BLOCK_DEPTH / STEPS_PER_FETCH];
    float addend_strip[TILE_ROWS * DEEPEST_ADDEND] ALIGNED;
    Walk addend = adds ? walk_addend(t, rows, columns, addend_strip) : (Walk){0};
    Walk main = {matrix_from(t->main.a, rows.first, depth.first), length(depth), strips, .room = t->packed_a};
    main.panels = prepare_b(t, t->packed_b, matrix_from(t->main.b, depth.first, columns.first), length(rows),
                            length(columns), main.depth);
    start_walk(t, &main, width);
    main.tile.accumulate = depth.first > 0;
    main.tile.wanted = wanted;
    for (i64 strip = 0, top = rows.first; top < rows.end; strip++, top += TILE_ROWS) {
        const i64 height = smaller(rows.end - top, TILE_ROWS), row = t->first_row + top;
        enter_strip(t, &main, strip, height);
        if (adds) enter_strip(t, &addend, strip, height);
        for (i64 j = 0; j < width; j += TILE_COLUMNS) {
            TileFunction *multiply = tile_for(t->m, height, width - j);
            enter_panel(&main, j, sums);
            want_results(t, &main.tile, row, columns.first + j, finishes);
            want(&main.tile, &next_b, lines_each);
            multiply(&main.tile);
            if (!adds) continue;
            enter_panel(&addend, j, sums);
            multiply(&addend.tile);
        }
        if (finishes) t->shape->epilogue(t->args, row, row + height, columns.first, columns.end, sums, width);
        if (t->deep < t->main.depth) sums += TILE_ROWS * width;
    }
}

static void multiply_rectangle(const Task *t, Range rows, Range columns) {
    const i64 total_depth = t->main.depth, wide = even_block(length(columns), t->wide, TILE_COLUMNS);
    for (i64 k = 0; k < total_depth; k += t->deep) {
        const Range depth = next_block(k, t->deep, total_depth);
        const Panels strips = t->packs_a
                                  ? pack_a(t, rows, depth)
                                  : unpacked_a(t, matrix_from(t->main.a, rows.first, k), length(depth));
        for (i64 j = columns.first; j < columns.end; j += wide) {
            const Range block = next_block(j, wide, columns.end);
            float *sums = t->sums + (t->deep < total_depth ? (j - columns.first) * length(rows) : 0);
            multiply_block(t, strips, rows, block, depth, sums, following_block(t, columns, block, depth));
        }
    }
}

void run_matmul(const MatmulShape *shape, void *const *args, int part, int parts, float *scratch) {
    const Multiplier *m = shape->multiplier;
    const MatmulScratch at = matmul_scratch(shape->rows, shape->columns, words_in(m, shape->main.depth),
                                            words_in(m, shape->addend.depth));
    Task t = {.shape = shape,
              .m = m,
              .args = args,
              .main = shape->main,
              .addend = shape->addend,
              .packed_a = scratch + at.packed_a,
              .packed_b = scratch + at.packed_b,
              .addend_b = scratch + at.addend_b,
              .sums = scratch + at.sums};
    t.deep = even_block(t.main.depth, (i64)BLOCK_DEPTH * m->terms, (i64)WIDEST_LANES * m->terms);
    t.wide = smaller(PACKED_B_FLOATS / words_in(m, t.deep), WIDEST_PACKED_B) / TILE_COLUMNS * TILE_COLUMNS;
    const i64 a_step = t.main.a.strides.column;
    t.packs_a = a_step != 1 && (!is_in_words(m, t.main.a, t.main.depth) ||
                                t.deep * __builtin_llabs(a_step) > SMALL_OPERAND_FLOATS);

    const Cell cell =
        cell_of(shape, part, parts, (Costs){.row_unit = 2, .a_row = t.packs_a ? 16 : 4, .b_column = 16});
    const Range batches = cell.batches, rows = cell.rows, columns = cell.columns;
    if (!length(rows) || !length(columns)) return;
    const i64 tall = even_block(length(rows), BLOCK_ROWS, TILE_ROWS);
    const i64 wide =
        t.deep < t.main.depth ? even_block(length(columns), BLOCK_COLUMNS, TILE_COLUMNS) : length(columns);
    for (i64 batch = batches.first; batch < batches.end; batch++) {
        shape->operands(args, batch, &t.main, &t.addend);
        t.first_row = batch * shape->rows;
        for (i64 i = rows.first; i < rows.end; i += tall)
            for (i64 j = columns.first; j < columns.end; j += wide)
                multiply_rectangle(&t, next_block(i, tall, rows.end), next_block(j, wide, columns.end));
    }
}
