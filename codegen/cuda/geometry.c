// Deals a loop out to threads. The choice fixes the order of sums, so it depends on shapes alone, not on the
// card.
#include "codegen/cuda/loop.h"

enum {
    BUSY_THREADS = 1 << 18,  // about as many as a large GPU holds at once
    MOST_HELD_WORDS = 56,    // registers that a thread spends on a row, leaving room for two or more blocks
    MOST_HELD_ELEMENTS = 32, // of a row, by one thread
    LONG_ROW = 1 << 14,      // gets a larger block, so that fewer rows are under way and they stay in L2
    FEWEST_ACROSS = 8,       // packs side by side that fill a 128-byte line
    SHORTEST_SEARCH = 64,    // rows of a scatter, under which one thread may as well walk them all
    MOST_OWNERS = 1024,
    SHORTEST_SHARED_SUM = 32, // rows of a running sum, under which one thread may as well walk them all
    STRETCH_ROWS = 8,         // of one, for each thread: a sector of f32
};

bool moves_packs(const Kernel *k, const Instr *instr) {
    if (dtype_has_blocks(instr->dtype)) return false;
    if (instr->kind == INSTR_GATHER || instr->kind == INSTR_SCATTER)
        return instr->varies && !k->body.items[instr->in[0]].varies;
    return instr->varies && (instr->kind == INSTR_LOAD || instr_is_effect(instr));
}

bool reads_each_row(const Kernel *k, const Instr *instr) {
    return moves_packs(k, instr) && !instr_is_effect(instr) &&
           (instr->kind == INSTR_GATHER || k->rows == 1 || layout_bytes(&instr->layout, BOOL) > k->columns);
}

bool is_aligned(const Kernel *k, const Instr *instr, int lanes) {
    int64_t width = dtype_bytes(instr->dtype), unit = min64(lanes, WIDEST_ACCESS / width);
    if (lanes * width < 4 || k->args.items[instr->arg].offset % unit) return false;
    if (instr->kind == INSTR_REDUCE_COLUMNS || instr->kind == INSTR_SCAN) return k->columns % unit == 0;
    Digit inner = layout_innermost(&instr->layout);
    bool aligned =
        inner.stride == 1 && (k->run % unit == 0 || inner.extent == k->run) && instr->extent % unit == 0;
    for (int i = 0; i + 1 < instr->layout.count; i++) aligned &= instr->layout.digits[i].stride % unit == 0;
    return aligned;
}

// Packs pay if most of the bytes move in wide accesses. Otherwise neighbouring threads should take
// neighbours.
static bool suits_lanes(const Kernel *k, int lanes) {
    int64_t balance = 0;
    for (const Instr *instr = k->body.items; instr < END_OF(k->body); instr++)
        if (moves_packs(k, instr) && instr->layout.count)
            balance += (is_aligned(k, instr, lanes) ? 1 : -1) *
                       (instr->extent ? k->rows * k->columns * dtype_bytes(instr->dtype)
                                      : layout_bytes(&instr->layout, instr->dtype));
    return balance > 0 && (k->run % lanes == 0 || (k->run == k->columns && k->columns > lanes));
}

// Twice the lanes are twice the code, which one half among many floats, as in an optimizer, is not worth.
static bool moves_enough_halves(const Kernel *k) {
    enum { LEAST_SHARE = 8 };
    int64_t all = 0, halves = 0;
    for (const Instr *instr = k->body.items; instr < END_OF(k->body); instr++) {
        if (!moves_packs(k, instr)) continue;
        all += dtype_bytes(instr->dtype);
        if (dtype_is_half(instr->dtype)) halves += dtype_bytes(instr->dtype);
    }
    return halves && halves * LEAST_SHARE >= all;
}

static int choose_lanes(const Kernel *k) {
    int lanes = WIDEST_ACCESS / (int)dtype_bytes(moves_enough_halves(k) ? BF16 : F32);
    while (lanes > 1 && !suits_lanes(k, lanes)) lanes /= 2;
    return lanes;
}

const Instr *find_instr(const Kernel *k, InstrKind kind) {
    for (int i = 0; i < k->body.count; i++)
        if (k->body.items[i].kind == kind) return &k->body.items[i];
    return NULL;
}

// Whether what a thread keeps of a row, its loads and its column sums, fits in registers.
static bool can_hold(const Kernel *k, int64_t elements) {
    int64_t bytes = 0;
    for (const Instr *instr = k->body.items; instr < END_OF(k->body); instr++)
        if (reads_each_row(k, instr) || instr->kind == INSTR_REDUCE_COLUMNS)
            bytes += dtype_bytes(instr->dtype);
    return elements <= MOST_HELD_ELEMENTS && bytes * elements <= 4 * (int64_t)MOST_HELD_WORDS;
}

// The narrowest team that can hold its row, since a warp needs no barrier to reduce it.
static void deal_rows(const Kernel *k, Geometry *g) {
    int threads = BLOCK_THREADS;
    g->deal = DEAL_ROWS;
    g->across = 1;
    while (g->across < min64(g->packs, threads) &&
           (g->across < WARP || k->rows * g->across < BUSY_THREADS / 4 ||
            !can_hold(k, ceil_div(g->packs, g->across) * g->lanes)))
        g->across *= 2;
    g->holds_row = can_hold(k, ceil_div(g->packs, g->across) * g->lanes);
    if (!g->holds_row && g->across < threads) g->across = threads;
    if (!g->holds_row && k->columns >= LONG_ROW && !k->group->batched)
        g->across = threads = MOST_BLOCK_THREADS;
    g->down = threads / g->across;
    g->chunks = ceil_div(g->packs, g->across);
    g->tall = find_instr(k, INSTR_REDUCE_COLUMNS) ? k->block : g->down;
    g->blocks = ceil_div(k->rows, g->tall);
    g->round_trips = ceil_div(g->tall, g->down) * k->stages * (g->holds_row ? 1 : ceil_div(g->chunks, 2));
    if (g->across > WARP) g->shared_bytes = 2 * (int64_t)k->body.count * EXCHANGE_BYTES;
}

static void deal_destinations(const Kernel *k, Geometry *g) {
    g->deal = DEAL_DESTINATIONS;
    g->across = WARP;
    g->down = BLOCK_THREADS / WARP;
    g->owners = 1;
    while (g->owners < MOST_OWNERS && g->owners * WARP / 2 < k->block) g->owners *= 2;
    g->blocks = ceil_div(k->rows / k->block * g->owners * ceil_div(g->packs, WARP), g->down);
    g->round_trips = k->block; // if all have one destination
}

// Its launches differ, so segments.c sizes them.
static void deal_segments(Geometry *g) {
    g->deal = DEAL_SEGMENTS;
    g->across = BLOCK_THREADS;
    g->down = 1;
}

// A batch is one launch, so in one a block of threads has all of a column.
static void deal_stretches(const Kernel *k, Geometry *g) {
    *g = (Geometry){DEAL_STRETCHES, .lanes = 1, .down = 1, .packs = k->columns, .chunks = 1};
    while (g->down * (int64_t)STRETCH_ROWS < k->block &&
           BLOCK_THREADS / g->down / 2 >= min64(k->columns, FEWEST_ACROSS))
        g->down *= 2;
    g->across = BLOCK_THREADS / g->down;
    g->tiles = k->group->batched ? 1 : min64(ceil_div(k->block, g->down * (int64_t)STRETCH_ROWS), g->down);
    g->stretch = ceil_div(k->block, g->tiles * g->down);
    g->blocks = ceil_div(k->rows / k->block * k->columns, g->across) * g->tiles;
    g->shared_bytes = BLOCK_THREADS * (int64_t)sizeof(int64_t);
    g->round_trips = 2 * g->stretch;
}

// A column's rows are shared among teams while that is what it takes to keep the card busy.
static void deal_packs(const Kernel *k, Geometry *g) {
    int64_t slots = ceil_div(k->rows, k->block) * g->packs;
    g->down = 1;
    while (find_instr(k, INSTR_REDUCE_COLUMNS) && slots * g->down < BUSY_THREADS &&
           8 * (int64_t)g->down <= k->block && BLOCK_THREADS / g->down > min64(slots, FEWEST_ACROSS))
        g->down *= 2;
    g->across = BLOCK_THREADS / g->down;
    g->blocks = ceil_div(slots, g->across);
    g->round_trips = ceil_div(k->block, g->down);
}

static bool wants_segments(const Kernel *k) {
    const Instr *scatter = find_instr(k, INSTR_SCATTER);
    bool moves_whole_rows = scatter && (moves_packs(k, scatter) || k->columns == 1);
    return moves_whole_rows && scatters_float_sums(scatter) && k->block > LONGEST_WALK && !k->group->batched;
}

// A plain running sum, whose columns are too few to fill the card or a line of its memory.
static bool wants_stretches(const Kernel *k) {
    const Instr *scan = find_instr(k, INSTR_SCAN), *decay = scan ? &k->body.items[scan->in[1]] : NULL;
    if (!decay || decay->kind != INSTR_CONSTANT || scalar_number(decay->value, decay->dtype) != 1)
        return false;
    return k->block >= SHORTEST_SHARED_SUM &&
           (k->columns < FEWEST_ACROSS || k->rows / k->block * k->columns < BUSY_THREADS);
}

Geometry loop_geometry(const Kernel *k) {
    Geometry g = {.lanes = choose_lanes(k), .chunks = 1};
    g.packs = ceil_div(k->columns, g.lanes);
    const Instr *scatter = find_instr(k, INSTR_SCATTER);
    if (k->reduces_rows)
        deal_rows(k, &g);
    else if (wants_stretches(k))
        deal_stretches(k, &g);
    else if (wants_segments(k))
        deal_segments(&g);
    else if (scatter && moves_packs(k, scatter) && k->block >= SHORTEST_SEARCH)
        deal_destinations(k, &g);
    else
        deal_packs(k, &g);
    for (const Instr *instr = k->body.items; instr < END_OF(k->body); instr++)
        if (instr->kind == INSTR_REDUCE_COLUMNS && g.down > 1)
            g.shared_bytes = max64(g.shared_bytes, dtype_bytes(instr->dtype) * g.lanes * g.across * g.down);
    return g;
}
