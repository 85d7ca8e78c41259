// Tiled attention, which holds only one block of scores at a time.
//
// Scores are kept transposed, [keys][queries]. The softmax then runs down the columns, one query to a lane,
// with no work across lanes, and the head's size never has to be a multiple of anything.
#include "amx_product.h"

enum { QUERIES = TILE_COLUMNS < 32 ? 32 : TILE_COLUMNS, QUERY_VECTORS = QUERIES / LANES };
enum { BATCH, POSITION, HEAD, SIZE };
_Static_assert(KEY_BLOCK % MASK_BLOCK == 0 && QUERIES % MASK_BLOCK == 0,
               "tiles are made of the mask's blocks");

// One head of one example, and the block of its queries in hand.
typedef struct {
    const AttentionShape *shape;
    const Multiplier *m;
    int has_amx;
    MaskFunction *add_mask;
    void *const *args;
    float *scratch;
    AttentionScratch at;
    int backward;
    i64 wide, value_wide; // the sizes, in whole vectors
    float late_scale;     // that scores still lack when the softmax reads them
    i64 batch, head;
    i64 start;                         // the position of its first query among the keys
    i64 first_query, queries, columns; // `columns` is `queries` in whole vectors
    Range band;                        // the keys that those may see
} Head;

static Head new_head(const AttentionCall *call, void *const *args, float *scratch, int backward) {
    const AttentionShape *s = &call->shape;
    return (Head){.shape = s,
                  .m = call->multiplier,
                  .has_amx = call->has_amx,
                  .add_mask = call->add_mask,
                  .args = args,
                  .scratch = scratch,
                  .at = attention_scratch(s->keys, s->size, s->value_size, backward, call->multiplier->terms),
                  .backward = backward,
                  .wide = padded(s->size, LANES),
                  .value_wide = padded(s->value_size, LANES),
                  .late_scale = s->scale > 0 && !s->biased && s->softcap == 0 ? s->scale : 1,
                  .batch = -1};
}

static void multiply_tiles(const Head *h, Product product, i64 rows, i64 columns) {
    Product tile = product;
    for (i64 i = 0, height; i < rows; i += height) {
        // Two rows cannot hide the latency of an FMA, so eight go as four and four.
        height = rows - i == 8 ? 4 : smaller(rows - i, TILE_ROWS);
        tile.a = product.a + i * product.a_row;
        for (i64 j = 0; j < columns; j += TILE_COLUMNS) {
            tile.b = product.b + j;
            tile.c = product.c + i * product.c_row + j;
            tile_for(h->m, height, columns - j)(&tile);
        }
    }
}

// The part of it from that row, column and word of the depth on.
static Product product_from(Product p, i64 row, i64 column, i64 word) {
    p.a += row * p.a_row + word * p.a_step;
    p.b += word * p.b_step + column;
    p.c += row * p.c_row + column;
    p.depth -= word;
    p.accumulate |= word > 0;
    return p;
}

// Any number of rows, and whole vectors of columns. The depth is in terms. A matrix unit leaves the edges to
// the tiles.
static void multiply(const Head *h, Product product, i64 rows, i64 columns) {
    product.depth = words_in(h->m, product.depth);
    Product whole = product;
    whole.depth -= whole.depth % AMX_WORDS;
    const i64 tall = rows - rows % AMX_SIDE, wide = columns - columns % AMX_SIDE;
    if (!h->has_amx || !whole.depth || !tall || !wide) {
        multiply_tiles(h, product, rows, columns);
        return;
    }
    multiply_squares(&whole, tall, wide);
    if (whole.depth < product.depth) multiply_tiles(h, product_from(product, 0, 0, whole.depth), tall, wide);
    multiply_tiles(h, product_from(product, 0, wide, 0), tall, columns - wide);
    multiply_tiles(h, product_from(product, tall, 0, 0), rows - tall, columns);
}

// A block of [keys][queries] as words, with the same stride. They last until the next call.
static const float *in_words(const Head *h, Packer *packer, i64 block, i64 keys) {
    if (h->m->terms == 1) return h->scratch + block;
    packer(h->scratch + h->at.words, QUERIES, float_rows(h->scratch + block, QUERIES), keys, h->queries);
    return h->scratch + h->at.words;
}

// The head's [positions][size] of an argument, from `position` on.
static Matrix rows_of(const Head *h, int arg, i64 position) {
    const i64 *strides = h->shape->strides[arg];
    i64 head = arg == ARG_K || arg == ARG_V ? h->head / (h->shape->heads / h->shape->key_heads) : h->head;
    Matrix m = matrix_from((Matrix){h->args[arg], h->shape->formats[arg], {strides[BATCH], strides[HEAD]}},
                           h->batch, head);
    m.strides = (Strides){strides[POSITION], strides[SIZE]};
    return matrix_from(m, position, 0);
}

static void read_rows(const Head *h, Packer *packer, i64 to, int arg, i64 first, i64 count, i64 size) {
    packer(h->scratch + to, padded(size, LANES), rows_of(h, arg, first), count, size);
}

static void read_queries_transposed(const Head *h, Packer *packer, float *to, int arg, i64 size) {
    packer(to, QUERIES, transposed(rows_of(h, arg, h->first_query)), size, h->queries);
}

INLINE void write_vector(Matrix to, i64 stride, i64 lanes, vf32 x) {
    if (to.format == FORMAT_f32)
        store_f32((mem_f32 *)first_byte(to), stride, lanes, x);
    else if (to.format == FORMAT_bf16)
        store_bf16((mem_bf16 *)first_byte(to), stride, lanes, round_bf16(x));
    else
        store_f16((mem_f16 *)first_byte(to), stride, lanes, round_f16(x));
}

static void write_rows(const Head *h, int arg, i64 first, i64 count, i64 size, const float *from,
                       Strides layout) {
    const Matrix to = rows_of(h, arg, first), source = {from, FORMAT_f32, layout};
    if (to.format == FORMAT_f32 && to.strides.column == 1 && size % LANES == 0) {
        pack((float *)first_byte(to), to.strides.row, source, count, size);
        return;
    }
    float staged[QUERIES * LANES] ALIGNED;
    for (i64 top = 0; top < count; top += QUERIES)
        for (i64 j = 0; j < size; j += LANES) {
            const i64 tall = smaller(count - top, QUERIES), lanes = smaller(size - j, LANES);
            pack(staged, LANES, matrix_from(source, top, j), tall, lanes);
            for (i64 i = 0; i < tall; i++) {
                if (to.strides.column == 1 && lanes == LANES)
                    write_vector(matrix_from(to, top + i, j), 1, LANES, load_vector(staged + i * LANES));
                else
                    write_vector(matrix_from(to, top + i, j), to.strides.column, lanes,
                                 load_vector(staged + i * LANES));
            }
        }
}

// Keys and values are copied because, where they lie, their rows often fall in the same few cache sets.
static void enter_head(Head *h, i64 index) {
    const AttentionShape *s = h->shape;
    const i64 batch = index / s->heads, head = index % s->heads, group = s->heads / s->key_heads;
    const int same_keys = batch == h->batch && head / group == h->head / group;
    h->batch = batch;
    h->head = head;
    if (same_keys) return;
    h->start = s->cached ? ((const int *)h->args[ARG_START])[batch * s->strides[ARG_START][BATCH]]
                         : s->keys - s->queries;
    const i64 filled = smaller(h->start + s->queries, s->keys);
    read_rows(h, h->m->pack_along, h->at.k, ARG_K, 0, filled, s->size);
    read_rows(h, h->backward ? h->m->pack_along : h->m->pack_down, h->at.v, ARG_V, 0, filled, s->value_size);
    if (h->backward && h->m->terms > 1)
        read_rows(h, h->m->pack_down, h->at.k_down, ARG_K, 0, filled, s->size);
}

static void enter_queries(Head *h, i64 first) {
    const AttentionShape *s = h->shape;
    h->first_query = first;
    h->queries = smaller(s->queries - first, QUERIES);
    h->columns = padded(h->queries, LANES);
    const i64 oldest = s->window ? larger(h->start + first - s->window + 1, 0) : 0;
    const i64 end = h->start + (s->causal ? first + h->queries : s->queries);
    h->band = (Range){oldest - oldest % MASK_BLOCK, smaller(end, s->keys)};
    read_queries_transposed(h, h->m->pack_down, h->scratch + h->at.q_t, ARG_Q, s->size);
}

// The table's entry for that key, and the query in column j.
static int block_at(const Head *h, i64 j, i64 key) {
    const i64 *strides = h->shape->strides[ARG_BLOCKS];
    if (!h->args[ARG_BLOCKS]) return BLOCK_VISIBLE | BLOCK_BIASED;
    return ((const int *)h->args[ARG_BLOCKS])[h->batch * strides[0] + h->head * strides[1] +
                                              (h->first_query + j) / MASK_BLOCK * strides[2] +
                                              key / MASK_BLOCK * strides[3]];
}

static int is_hidden(const Head *h, i64 key) {
    for (i64 j = 0; j < h->queries; j += MASK_BLOCK)
        if (block_at(h, j, key) & BLOCK_VISIBLE) return 0;
    return 1;
}

// The next run of at most KEY_BLOCK keys that the queries in hand may see. It is empty after the last.
static Range keys_from(const Head *h, i64 first) {
    while (first < h->band.end && is_hidden(h, first)) first += MASK_BLOCK;
    i64 end = first;
    while (end < h->band.end && end - first < KEY_BLOCK && !is_hidden(h, end)) end += MASK_BLOCK;
    return (Range){first, smaller(end, h->band.end)};
}

static float *bias_gradient_at(const Head *h, i64 query, i64 key) {
    const i64 *strides = h->shape->strides[ARG_BIAS_GRAD];
    return (float *)h->args[ARG_BIAS_GRAD] + h->batch * strides[0] + h->head * strides[1] +
           (h->first_query + query) * strides[2] + key * strides[3];
}

// How many of keys [first, first + count) any query sees, of the vector that starts at column j.
static i64 keys_seen(const Head *h, i64 j, i64 first, i64 count) {
    return h->shape->causal ? larger(smaller(h->start + h->first_query + j + LANES - first, count), 0)
                            : count;
}

static void clear_column(float *column, i64 first, i64 end) {
    for (i64 i = first; i < end; i++) store_vector(column + i * QUERIES, splat_f32(0));
}

static void scale_column(float *column, i64 rows, vf32 factor) {
    for (i64 i = 0; i < rows; i++)
        store_vector(column + i * QUERIES, load_vector(column + i * QUERIES) * factor);
}

// The backward pass keeps the cap's slopes.
static void cap_scores(const Head *h, i64 j, i64 seen) {
    float *scores = h->scratch + h->at.weights_t + j;
    const float cap = h->shape->softcap, shrink = h->shape->scale / cap;
    for (i64 i = 0; i < seen; i++) {
        const vf32 bent = tanh_f32(load_vector(scores + i * QUERIES) * shrink);
        store_vector(scores + i * QUERIES, bent * cap);
        if (h->backward) store_vector(h->scratch + h->at.cap_slopes_t + i * QUERIES + j, 1 - bent * bent);
    }
}

static void add_bias(const Head *h, i64 j, i64 first, i64 seen) {
    for (i64 i = 0; i < seen; i += MASK_BLOCK)
        if (block_at(h, j, first + i) & BLOCK_BIASED)
            h->add_mask(h->args, h->batch, h->head, h->first_query + j,
                        (Range){first + i, first + smaller(i + MASK_BLOCK, seen)},
                        smaller(h->queries - j, LANES), h->scratch + h->at.weights_t + i * QUERIES + j,
                        QUERIES);
}

// Hides the keys that come after their query, and those before its window.
static void trim_to_band(const Head *h, i64 j, i64 first, i64 seen) {
    const AttentionShape *s = h->shape;
    float *scores = h->scratch + h->at.weights_t + j;
    const i64 own = h->start + h->first_query + j - first; // the first lane's key
    const vf32 hidden = splat_f32(-INFINITE);
    for (i64 i = larger(own + 1, 0); i < seen && s->causal; i++)
        store_vector(scores + i * QUERIES,
                     where_f32(lanes_in_use(i - own), hidden, load_vector(scores + i * QUERIES)));
    for (i64 i = 0; i < smaller(own - s->window + LANES, seen) && s->window; i++)
        store_vector(scores + i * QUERIES,
                     where_f32(lanes_in_use(i - own + s->window), load_vector(scores + i * QUERIES), hidden));
}

// For keys [first, first + count). They are masked as far as keys_seen.
static void compute_scores(const Head *h, i64 first, i64 count) {
    const AttentionShape *s = h->shape;
    float *scores = h->scratch + h->at.weights_t;
    multiply(h,
             (Product){h->scratch + h->at.k + first * h->wide, h->scratch + h->at.q_t, scores, h->wide, 1,
                       QUERIES, QUERIES, s->size},
             count, h->columns);
    for (i64 j = 0; j < h->columns; j += LANES) {
        const i64 seen = keys_seen(h, j, first, count);
        if (s->softcap > 0)
            cap_scores(h, j, seen);
        else if (h->late_scale != s->scale)
            scale_column(scores + j, seen, splat_f32(s->scale));
        if (s->biased) add_bias(h, j, first, seen);
        trim_to_band(h, j, first, seen);
    }
}

// 0 or 1 / (1 - p), for a vector of queries and one key.
static vf32 dropout_factor(const Head *h, i64 query, i64 key) {
    const AttentionShape *s = h->shape;
    const i64 first = (h->first_query + query) * s->keys + key, *strides = s->strides[ARG_KEY];
    const vi32 seed =
        splat_i32(((const int *)h->args[ARG_KEY])[h->batch * strides[0] + h->head * strides[2]]);
    vf32 draw = first + LANES * s->keys <= 0x7fffffff ? random_i32(seed, index_i32(first, s->keys))
                                                      : random_i64(seed, index_i64(first, s->keys));
    return where_f32(draw >= s->dropout, splat_f32(1 / (1 - s->dropout)), splat_f32(0));
}

// A query that has seen no key yet has the peak -inf, which must not be subtracted from itself.
static vf32 finite_peak(vf32 peak) { return where_f32(peak == -INFINITE, splat_f32(0), peak); }

// Turns a vector of queries' scores into weights, and returns the factor for what earlier keys summed to.
static vf32 update_softmax(const Head *h, i64 j, i64 first, i64 count, vf32 *peak, vf32 *total) {
    float *weights = h->scratch + h->at.weights_t + j;
    const i64 seen = keys_seen(h, j, first, count);
    const float scale = h->late_scale;
    vf32 highest = splat_f32(-INFINITE), sum = splat_f32(0);
    for (i64 i = 0; i < seen; i++) highest = max_or_second(load_vector(weights + i * QUERIES), highest);
    highest = max_or_second(highest * scale, *peak);
    const vf32 shift = finite_peak(highest), shrink = exp_f32(*peak - shift);
    for (i64 i = 0; i < seen; i++) {
        vf32 weight = exp_f32(load_vector(weights + i * QUERIES) * scale - shift);
        sum += weight;
        store_vector(weights + i * QUERIES, weight);
    }
    clear_column(weights, seen, count);
    for (i64 i = 0; i < seen && h->shape->dropout > 0; i++)
        scale_column(weights + i * QUERIES, 1, dropout_factor(h, j, first + i));
    *peak = highest;
    *total = *total * shrink + sum;
    return shrink;
}

static void attend(Head *h, i64 first_query) {
    const AttentionShape *s = h->shape;
    enter_queries(h, first_query);
    float *sums = h->scratch + h->at.sums_t, statistics[2][QUERIES];
    vf32 peak[QUERY_VECTORS], total[QUERY_VECTORS];
    for (int v = 0; v < QUERY_VECTORS; v++) {
        peak[v] = splat_f32(sink_of(s, h->args, h->batch, h->head));
        total[v] = splat_f32(h->args[ARG_SINKS] ? 1 : 0);
    }
    int has_sums = 0;
    for (Range keys = keys_from(h, h->band.first); keys.first < keys.end;
         keys = keys_from(h, keys.end), has_sums = 1) {
        const i64 first = keys.first, count = keys.end - first;
        compute_scores(h, first, count);
        for (i64 j = 0; j < h->columns; j += LANES) {
            const vf32 shrink = update_softmax(h, j, first, count, &peak[j / LANES], &total[j / LANES]);
            if (has_sums) scale_column(sums + j, s->value_size, shrink);
        }
        const float *v = h->scratch + h->at.v + words_in(h->m, first) * h->value_wide;
        multiply(h,
                 (Product){v, in_words(h, h->m->pack_down, h->at.weights_t, count), sums, 1, h->value_wide,
                           QUERIES, QUERIES, count, has_sums},
                 s->value_size, h->columns);
    }
    if (!has_sums) __builtin_memset(sums, 0, s->value_size * QUERIES * sizeof(float));
    for (i64 j = 0; j < h->columns; j += LANES) {
        vf32 inverse = where_f32(total[j / LANES] == 0, splat_f32(0), 1 / total[j / LANES]);
        scale_column(sums + j, s->value_size, inverse);
        store_vector(statistics[0] + j, finite_peak(peak[j / LANES]));
        store_vector(statistics[1] + j, inverse);
    }
    write_rows(h, ARG_NEW_OUT, first_query, h->queries, s->value_size, sums, (Strides){1, QUERIES});
    if (h->args[ARG_NEW_STATS])
        write_rows(h, ARG_NEW_STATS, first_query, h->queries, 2, statistics[0], (Strides){1, QUERIES});
}

void run_attention(const AttentionCall *call, void *const *args, int part, int parts, float *scratch) {
    const AttentionShape *shape = &call->shape;
    Head h = new_head(call, args, scratch, 0);
    const i64 blocks = units_in(shape->queries, QUERIES);
    const Range own = share(shape->batch * shape->heads * blocks, 1, part, parts);
    if (h.has_amx) claim_unit();
    for (i64 i = own.first; i < own.end; i++) {
        enter_head(&h, i / blocks);
        attend(&h, i % blocks * QUERIES);
    }
    if (h.has_amx) release_unit();
}

// For each query in hand: the forward pass's two statistics, and the dot product of its output and gradient.
typedef struct {
    float statistics[2][QUERIES], average[QUERIES];
} QueryFacts;

static void read_facts(const Head *h, QueryFacts *facts) {
    const i64 size = h->shape->value_size;
    float *out = h->scratch + h->at.sums_t, *out_grad = h->scratch + h->at.out_grad_t;
    read_queries_transposed(h, pack, facts->statistics[0], ARG_STATS, 2);
    read_queries_transposed(h, pack, out, ARG_OUT, size);
    read_queries_transposed(h, pack, out_grad, ARG_OUT_GRAD, size);
    for (i64 j = 0; j < h->columns; j += LANES) {
        vf32 sum = splat_f32(0);
        for (i64 i = 0; i < size; i++)
            sum = multiply_add(load_vector(out + i * QUERIES + j), load_vector(out_grad + i * QUERIES + j),
                               sum);
        store_vector(facts->average + j, sum);
    }
    if (h->m->terms > 1) read_queries_transposed(h, h->m->pack_down, out_grad, ARG_OUT_GRAD, size);
}

// From scores and the weights' gradients to weights and the gradients of the unscaled scores.
static void differentiate_softmax(const Head *h, const QueryFacts *facts, i64 j, i64 first, i64 count) {
    float *weights = h->scratch + h->at.weights_t + j, *slopes = h->scratch + h->at.slopes_t + j;
    const vf32 peak = load_vector(facts->statistics[0] + j), inverse = load_vector(facts->statistics[1] + j),
               average = load_vector(facts->average + j);
    const float scale = h->shape->scale, late_scale = h->late_scale;
    const i64 seen = keys_seen(h, j, first, count);
    const int plain = !h->args[ARG_KEY] && !h->args[ARG_BIAS_GRAD] && h->shape->softcap == 0;
    for (i64 i = 0; i < seen && plain; i++) {
        vf32 weight = exp_f32(load_vector(weights + i * QUERIES) * late_scale - peak) * inverse;
        store_vector(weights + i * QUERIES, weight);
        store_vector(slopes + i * QUERIES, weight * ((load_vector(slopes + i * QUERIES) - average) * scale));
    }
    for (i64 i = 0; i < seen && !plain; i++) {
        vf32 weight = exp_f32(load_vector(weights + i * QUERIES) * late_scale - peak) * inverse;
        vf32 kept = h->args[ARG_KEY] ? dropout_factor(h, j, first + i) : splat_f32(1);
        vf32 slope = weight * (load_vector(slopes + i * QUERIES) * kept - average);
        store_vector(weights + i * QUERIES, weight * kept);
        vf32 cap_slope = h->shape->softcap > 0
                             ? load_vector(h->scratch + h->at.cap_slopes_t + i * QUERIES + j)
                             : splat_f32(1);
        store_vector(slopes + i * QUERIES, slope * scale * cap_slope);
        if (h->args[ARG_BIAS_GRAD])
            store_f32(bias_gradient_at(h, j, first + i), h->shape->strides[ARG_BIAS_GRAD][2],
                      smaller(h->queries - j, LANES), slope);
    }
    clear_column(weights, seen, count);
    clear_column(slopes, seen, count);
}

static void attend_backward(Head *h, i64 first_query) {
    const AttentionShape *s = h->shape;
    const AttentionScratch at = h->at;
    enter_queries(h, first_query);
    const i64 wide = h->wide, value_wide = h->value_wide;
    float *const m = h->scratch;
    QueryFacts facts;
    read_facts(h, &facts);
    read_rows(h, h->m->pack_down, at.q, ARG_Q, first_query, h->queries, s->size);
    read_rows(h, h->m->pack_down, at.out_grad, ARG_OUT_GRAD, first_query, h->queries, s->value_size);
    for (i64 j = 0; j < h->queries && h->args[ARG_BIAS_GRAD]; j++)
        for (i64 key = 0; key < s->keys; key++) *bias_gradient_at(h, j, key) = 0;
    int has_sums = 0;
    for (Range keys = keys_from(h, h->band.first); keys.first < keys.end;
         keys = keys_from(h, keys.end), has_sums = 1) {
        const i64 first = keys.first, count = keys.end - first;
        compute_scores(h, first, count);
        multiply(h,
                 (Product){m + at.v + first * value_wide, m + at.out_grad_t, m + at.slopes_t, value_wide, 1,
                           QUERIES, QUERIES, s->value_size},
                 count, h->columns);
        for (i64 j = 0; j < h->columns; j += LANES) differentiate_softmax(h, &facts, j, first, count);
        multiply(h,
                 (Product){in_words(h, h->m->pack_along, at.weights_t, count), m + at.out_grad,
                           m + at.v_grad + first * value_wide, QUERIES, 1, value_wide, value_wide, h->queries,
                           1},
                 count, value_wide);
        multiply(h,
                 (Product){in_words(h, h->m->pack_along, at.slopes_t, count), m + at.q,
                           m + at.k_grad + first * wide, QUERIES, 1, wide, wide, h->queries, 1},
                 count, wide);
        const float *k = m + (h->m->terms > 1 ? at.k_down : at.k) + words_in(h->m, first) * wide;
        multiply(h,
                 (Product){k, in_words(h, h->m->pack_down, at.slopes_t, count), m + at.sums_t, 1, wide,
                           QUERIES, QUERIES, count, has_sums},
                 s->size, h->columns);
    }
    if (!has_sums) __builtin_memset(m + at.sums_t, 0, s->size * QUERIES * sizeof(float));
    write_rows(h, ARG_Q_GRAD, first_query, h->queries, s->size, m + at.sums_t, (Strides){1, QUERIES});
}

// A head is the unit of work, so that its keys' gradients are summed in one order.
void run_attention_backward(const AttentionCall *call, void *const *args, int part, int parts,
                            float *scratch) {
    const AttentionShape *shape = &call->shape;
    Head h = new_head(call, args, scratch, 1);
    const Range own = share(shape->batch * shape->heads, 1, part, parts);
    if (h.has_amx) claim_unit();
    for (i64 i = own.first; i < own.end; i++) {
        enter_head(&h, i);
        __builtin_memset(scratch + h.at.k_grad, 0, (h.at.q - h.at.k_grad) * sizeof(float));
        for (i64 first = 0; first < shape->queries; first += QUERIES) attend_backward(&h, first);
        if (args[ARG_K_GRAD])
            write_rows(&h, ARG_K_GRAD, 0, shape->keys, shape->size, scratch + h.at.k_grad,
                       (Strides){h.wide, 1});
        if (args[ARG_V_GRAD])
            write_rows(&h, ARG_V_GRAD, 0, shape->keys, shape->value_size, scratch + h.at.v_grad,
                       (Strides){h.value_wide, 1});
    }
    if (h.has_amx) release_unit();
}
