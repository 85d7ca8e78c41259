// Matrix products of bf16 on Intel's matrix unit. It multiplies some twenty times as fast as the vector
// units, so the work here is to feed it: both operands are packed in the order that it loads them.
//
// A *slab* is AMX_WORDS words of the depth, for AMX_SIDE rows of A or columns of B. A strip of A, or a panel
// of B, is its slabs one after another, and then the addend's.
#include "amx.h"
#include "grid.h"
#include "lookahead.h"

enum { SLAB_TERMS = 2 * AMX_WORDS, SLAB = AMX_SIDE * AMX_WORDS };
enum { FINISHED_TOGETHER = 4 * AMX_SIDE }; // columns; the epilogue finds that many sums in L1

typedef struct {
    const MatmulShape *shape;
    void *const *args;
    Factors main, addend;
    i64 first_row; // of this batch element, as the epilogue counts rows
    float *packed_a, *packed_b, *sums;
    i64 deep; // terms in a block of the depth
} Task;

// A range of the depth, and what follows from it.
typedef struct {
    Range terms;
    int finishes;
    i64 main_slabs, slabs;
} Layer;

static Layer layer_from(const Task *t, i64 first) {
    Layer layer = {next_block(first, t->deep, t->main.depth)};
    layer.finishes = layer.terms.end == t->main.depth;
    layer.main_slabs = units_in(length(layer.terms), SLAB_TERMS);
    layer.slabs = layer.main_slabs + (layer.finishes ? units_in(t->addend.depth, SLAB_TERMS) : 0);
    return layer;
}

// What lies past the last term must be zero. What lies past the last row or column only makes sums that are
// not used.
static void clear_last_slabs(float *to, i64 apart, i64 count, i64 depth) {
    for (i64 i = 0; depth % SLAB_TERMS && i < count; i++)
        __builtin_memset(to + i * apart + depth / SLAB_TERMS * SLAB, 0, SLAB * sizeof(float));
}

static void pack_strip(float *to, Matrix a, i64 rows, i64 depth) {
    i64 done = 0;
    if (a.format == FORMAT_bf16 && a.strides.column == 1) {
        done = depth / SLAB_TERMS * SLAB_TERMS;
        for (i64 i = 0; i < rows; i++) {
            const char *row = first_byte(matrix_from(a, i, 0));
            for (i64 slab = 0; slab < done / SLAB_TERMS; slab++)
                __builtin_memcpy(to + slab * SLAB + i * AMX_WORDS, row + slab * LINE_BYTES, LINE_BYTES);
        }
    }
    for (i64 k = done; k < depth; k += SLAB_TERMS)
        by_pairs.pack_along(to + k / SLAB_TERMS * SLAB, AMX_WORDS, matrix_from(a, 0, k), rows,
                            smaller(depth - k, SLAB_TERMS));
}

// An A that lies by columns is read in that order, paired, and then transposed a slab at a time.
static void pack_strips_across(float *to, i64 apart, Matrix a, i64 rows, i64 depth) {
    enum { STAGED = 8 * AMX_SIDE, STAGED_ROW = STAGED + AMX_WORDS };
    float words[AMX_WORDS * STAGED_ROW] ALIGNED;
    for (i64 k = 0; k < depth; k += SLAB_TERMS)
        for (i64 top = 0; top < rows; top += STAGED) {
            const i64 terms = smaller(depth - k, SLAB_TERMS), tall = smaller(rows - top, STAGED);
            by_pairs.pack_down(words, STAGED_ROW, transposed(matrix_from(a, top, k)), terms, tall);
            for (i64 i = 0; i < tall; i += AMX_SIDE)
                pack(to + (top + i) / AMX_SIDE * apart + k / SLAB_TERMS * SLAB, AMX_WORDS,
                     transposed(float_rows(words + i, STAGED_ROW)), smaller(tall - i, AMX_SIDE),
                     units_in(terms, 2));
        }
}

static int lies_by_columns(Matrix a) { return a.strides.row == 1 && a.strides.column != 1; }

static void pack_strips(float *to, i64 apart, Matrix a, i64 rows, i64 depth) {
    clear_last_slabs(to, apart, units_in(rows, AMX_SIDE), depth);
    if (lies_by_columns(a)) pack_strips_across(to, apart, a, rows, depth);
    for (i64 i = 0; !lies_by_columns(a) && i < rows; i += AMX_SIDE)
        pack_strip(to + i / AMX_SIDE * apart, matrix_from(a, i, 0), smaller(rows - i, AMX_SIDE), depth);
}

// A B that lies by rows is taken a slab's worth of them at a time, so that memory is read in order.
static void pack_panels(float *to, i64 apart, Matrix b, i64 columns, i64 depth) {
    const i64 band = b.strides.column == 1 ? SLAB_TERMS : depth;
    clear_last_slabs(to, apart, units_in(columns, AMX_SIDE), depth);
    for (i64 k = 0; k < depth; k += band)
        for (i64 j = 0; j < columns; j += AMX_SIDE)
            by_pairs.pack_down(to + j / AMX_SIDE * apart + k / SLAB_TERMS * SLAB, AMX_SIDE,
                               matrix_from(b, k, j), smaller(depth - k, band),
                               smaller(columns - j, AMX_SIDE));
}

static void pack_a(const Task *t, const Layer *layer, float *to, Range rows) {
    const i64 apart = layer->slabs * SLAB;
    pack_strips(to, apart, matrix_from(t->main.a, rows.first, layer->terms.first), length(rows),
                length(layer->terms));
    if (layer->slabs > layer->main_slabs)
        pack_strips(to + layer->main_slabs * SLAB, apart, matrix_from(t->addend.a, rows.first, 0),
                    length(rows), t->addend.depth);
}

static void pack_b(const Task *t, const Layer *layer, Range columns) {
    const i64 apart = layer->slabs * SLAB;
    pack_panels(t->packed_b, apart, matrix_from(t->main.b, layer->terms.first, columns.first),
                length(columns), length(layer->terms));
    if (layer->slabs > layer->main_slabs)
        pack_panels(t->packed_b + layer->main_slabs * SLAB, apart, matrix_from(t->addend.b, 0, columns.first),
                    length(columns), t->addend.depth);
}

// Memory that is fetched a few lines with each slab, while the unit works.
typedef struct {
    Lines lines;
    i64 each;
} Wish;

INLINE Wish spread_over(Lines lines, i64 slabs) { return (Wish){lines, units_in(lines.left, slabs)}; }

INLINE void fetch_some(Wish *wish) {
    Lines *lines = &wish->lines;
    for (i64 count = smaller(wish->each, lines->left); count; count--, lines->left--) {
        __builtin_prefetch(lines->run + lines->at, 0, 2);
        lines->at += LINE_BYTES;
        if (lines->at < lines->run_bytes) continue;
        lines->at = 0;
        lines->run += lines->stride;
    }
}

enum { NEXT_A, NEXT_B, FIRST_STREAM, MOST_WISHES = FIRST_STREAM + 3 };

typedef struct {
    Wish all[MOST_WISHES];
    int count;
} Wishes;

// What the epilogue will read and write for those results.
static void want_streams(const Task *t, Wishes *wishes, Range rows, Range columns, i64 slabs) {
    wishes->count = FIRST_STREAM;
    for (const Stream *s = t->shape->streams;
         s < t->shape->streams + t->shape->stream_count && wishes->count < MOST_WISHES; s++) {
        const char *at = (const char *)t->args[s->arg] + (t->first_row + rows.first) * s->bytes.row +
                         columns.first * s->bytes.column;
        wishes->all[wishes->count++] =
            spread_over(lines_of(at, length(columns) * s->bytes.column, length(rows), s->bytes.row), slabs);
    }
}

// One strip against the packed block of B. `kept` has its sums from earlier layers, if there are several.
static void multiply_strip(const Task *t, const Layer *layer, const float *strip, Range rows, Range columns,
                           float *kept, Wishes *wishes) {
    float finished[AMX_SIDE * FINISHED_TOGETHER] ALIGNED;
    Square square;
    const float *panel = t->packed_b;
    for (i64 left = columns.first; left < columns.end; left += FINISHED_TOGETHER) {
        const Range together = next_block(left, FINISHED_TOGETHER, columns.end);
        if (layer->finishes)
            want_streams(t, wishes, rows, together, layer->slabs * units_in(length(together), AMX_SIDE));
        for (i64 j = 0; j < length(together); j += AMX_SIDE, kept += (i64)AMX_SIDE * AMX_SIDE) {
            if (layer->terms.first)
                load_square(&square, kept, AMX_SIDE);
            else
                clear_square(&square);
            for (const float *a = strip; a < strip + layer->slabs * SLAB; a += SLAB, panel += SLAB) {
                add_to_square(&square, a, AMX_WORDS, panel, AMX_SIDE);
                for (int i = 0; i < wishes->count; i++) fetch_some(&wishes->all[i]);
            }
            if (layer->finishes)
                store_square(&square, finished + j, FINISHED_TOGETHER);
            else
                store_square(&square, kept, AMX_SIDE);
        }
        if (layer->finishes)
            t->shape->epilogue(t->args, t->first_row + rows.first, t->first_row + rows.end, together.first,
                               together.end, finished, FINISHED_TOGETHER);
    }
}

// The block of B that is packed after this one.
static Lines following_block(const Task *t, const Layer *layer, Range all_columns, Range columns) {
    const int wraps = columns.end == all_columns.end;
    const Range terms = wraps ? next_block(layer->terms.end, t->deep, t->main.depth) : layer->terms;
    const Range next = next_block(wraps ? all_columns.first : columns.end, length(columns), all_columns.end);
    return matrix_lines(matrix_from(t->main.b, terms.first, next.first), length(terms), length(next));
}

// A is packed as the first block of B meets it, and is kept only if more will follow.
static void multiply_block(const Task *t, const Layer *layer, Range rows, Range all_columns, Range columns) {
    const int is_alone = length(columns) == length(all_columns),
              is_first = columns.first == all_columns.first;
    const int packs_by_strip = is_first && !lies_by_columns(t->main.a);
    const i64 strip_floats = layer->slabs * SLAB,
              slabs_a_strip = layer->slabs * units_in(length(columns), AMX_SIDE);
    if (is_first && !packs_by_strip) pack_a(t, layer, t->packed_a, rows);
    pack_b(t, layer, columns);
    Wishes wishes = {.count = FIRST_STREAM};
    wishes.all[NEXT_B] = spread_over(following_block(t, layer, all_columns, columns),
                                     slabs_a_strip * units_in(length(rows), AMX_SIDE));
    float *strip = t->packed_a;
    for (i64 top = rows.first; top < rows.end; top += AMX_SIDE) {
        const Range own = next_block(top, AMX_SIDE, rows.end), next = next_block(own.end, AMX_SIDE, rows.end);
        if (packs_by_strip) pack_a(t, layer, strip, own);
        const Lines next_a =
            packs_by_strip
                ? matrix_lines(matrix_from(t->main.a, next.first, layer->terms.first), length(next),
                               length(layer->terms))
                : lines_of(strip + strip_floats, strip_floats * (i64)sizeof(float), length(next) > 0, 0);
        wishes.all[NEXT_A] = spread_over(next_a, slabs_a_strip);
        const i64 kept = (top - rows.first) * padded(length(all_columns), AMX_SIDE) +
                         (columns.first - all_columns.first) * AMX_SIDE;
        multiply_strip(t, layer, strip, own, columns, t->sums + (t->deep < t->main.depth ? kept : 0),
                       &wishes);
        if (!is_alone || !packs_by_strip) strip += strip_floats;
    }
}

static void multiply_rectangle(const Task *t, Range rows, Range columns) {
    for (i64 k = 0; k < t->main.depth; k += t->deep) {
        const Layer layer = layer_from(t, k);
        const i64 widest = AMX_PACKED_B_FLOATS / (layer.slabs * AMX_WORDS) / WIDEST_TILE * WIDEST_TILE;
        const i64 wide = even_block(length(columns), widest, WIDEST_TILE);
        for (i64 j = columns.first; j < columns.end; j += wide)
            multiply_block(t, &layer, rows, columns, next_block(j, wide, columns.end));
    }
}

void run_amx_matmul(const MatmulShape *shape, void *const *args, int part, int parts, float *scratch) {
    const AmxScratch at = amx_scratch(shape->rows, shape->columns, shape->main.depth, shape->addend.depth);
    Task t = {.shape = shape,
              .args = args,
              .main = shape->main,
              .addend = shape->addend,
              .packed_a = scratch + at.packed_a,
              .packed_b = scratch + at.packed_b,
              .sums = scratch + at.sums,
              .deep = even_block(shape->main.depth, AMX_DEPTH, SLAB_TERMS)};
    const Cell cell = cell_of(
        shape, part, parts,
        (Costs){.row_unit = AMX_SIDE, .a_row = lies_by_columns(t.main.a) ? 400 : 100, .b_column = 300});
    if (!length(cell.rows) || !length(cell.columns)) return;
    const i64 tall = even_block(length(cell.rows), AMX_ROWS, AMX_SIDE);
    const i64 wide = t.deep < t.main.depth ? even_block(length(cell.columns), AMX_COLUMNS, WIDEST_TILE)
                                           : length(cell.columns);
    claim_unit();
    for (i64 batch = cell.batches.first; batch < cell.batches.end; batch++) {
        shape->operands(args, batch, &t.main, &t.addend);
        t.first_row = batch * shape->rows;
        for (i64 i = cell.rows.first; i < cell.rows.end; i += tall)
            for (i64 j = cell.columns.first; j < cell.columns.end; j += wide)
                multiply_rectangle(&t, next_block(i, tall, cell.rows.end),
                                   next_block(j, wide, cell.columns.end));
    }
    release_unit();
}
