// Tiled attention, which holds only one block of scores at a time.
//
// Scores are kept transposed, [keys][queries]. The softmax then runs down the columns, one query to a lane,
// with no work across lanes, and the head's size never has to be a multiple of anything.
#include "tile.h"

enum { QUERIES = TILE_COLUMNS < 32 ? 32 : TILE_COLUMNS, QUERY_VECTORS = QUERIES / LANES };
enum { BATCH, POSITION, HEAD, SIZE };

// One head of one example, and the block of its queries in hand.
typedef struct {
    const AttentionShape *shape;
    void *const *args;
    float *scratch;
    AttentionScratch at;
    i64 wide, value_wide; // the sizes, in whole vectors
    i64 batch, head;
    i64 start;                         // the position of its first query among the keys
    i64 first_query, queries, columns; // `columns` is `queries` in whole vectors
} Head;

static Head new_head(const AttentionShape *shape, void *const *args, float *scratch, int backward) {
    return (Head){shape,
                  args,
                  scratch,
                  attention_scratch(shape->keys, shape->size, shape->value_size, backward),
                  padded(shape->size, LANES),
                  padded(shape->value_size, LANES),
                  .batch = -1};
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

static void read_rows(const Head *h, i64 to, int arg, i64 first, i64 count, i64 size) {
    pack(h->scratch + to, padded(size, LANES), rows_of(h, arg, first), count, size);
}

static void read_queries_transposed(const Head *h, float *to, int arg, i64 size) {
    Matrix m = rows_of(h, arg, h->first_query);
    pack(to, QUERIES, (Matrix){m.data, m.format, {m.strides.column, m.strides.row}}, size, h->queries);
}

INLINE void write_vector(Matrix to, i64 stride, i64 lanes, vf32 x) {
    if (to.format == FORMAT_f32)
        store_f32((mem_f32 *)to.data, stride, lanes, x);
    else if (to.format == FORMAT_bf16)
        store_bf16((mem_bf16 *)to.data, stride, lanes, round_bf16(x));
    else
        store_f16((mem_f16 *)to.data, stride, lanes, round_f16(x));
}

static void write_rows(const Head *h, int arg, i64 first, i64 count, i64 size, const float *from,
                       Strides layout) {
    const Matrix to = rows_of(h, arg, first), source = {from, FORMAT_f32, layout};
    if (to.format == FORMAT_f32 && to.strides.column == 1 && size % LANES == 0) {
        pack((float *)to.data, to.strides.row, source, count, size);
        return;
    }
    float staged[QUERIES * LANES] __attribute__((aligned(64)));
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
    read_rows(h, h->at.k, ARG_K, 0, filled, s->size);
    read_rows(h, h->at.v, ARG_V, 0, filled, s->value_size);
}

// Returns how many keys the block can see.
static i64 enter_queries(Head *h, i64 first) {
    const AttentionShape *s = h->shape;
    h->first_query = first;
    h->queries = smaller(s->queries - first, QUERIES);
    h->columns = padded(h->queries, LANES);
    read_queries_transposed(h, h->scratch + h->at.q_t, ARG_Q, s->size);
    return s->causal ? smaller(h->start + first + h->queries, s->keys) : s->keys;
}

static float *bias_at(const Head *h, int arg, i64 query, i64 key) {
    const i64 *strides = h->shape->strides[arg];
    return (float *)h->args[arg] + h->batch * strides[0] + h->head * strides[1] +
           (h->first_query + query) * strides[2] + key * strides[3];
}

// Scaled and masked, for keys [first, first + count).
static void compute_scores(const Head *h, i64 first, i64 count) {
    const AttentionShape *s = h->shape;
    float *scores = h->scratch + h->at.weights_t;
    multiply((Product){h->scratch + h->at.k + first * h->wide, h->scratch + h->at.q_t, scores, h->wide, 1,
                       QUERIES, QUERIES, s->size},
             count, h->columns);
    const float scale = s->scale;
    for (i64 j = 0; j < h->columns; j += LANES) {
        for (i64 i = 0; i < count; i++)
            store_vector(scores + i * QUERIES + j, load_vector(scores + i * QUERIES + j) * scale);
        for (i64 i = 0; i < count && h->args[ARG_BIAS]; i++) {
            vf32 bias = load_f32(bias_at(h, ARG_BIAS, j, first + i), s->strides[ARG_BIAS][2],
                                 smaller(h->queries - j, LANES));
            store_vector(scores + i * QUERIES + j, load_vector(scores + i * QUERIES + j) + bias);
        }
        const i64 last_seen = h->start + h->first_query + j - first; // by the first lane
        for (i64 i = larger(last_seen + 1, 0); i < count && s->causal; i++)
            store_vector(scores + i * QUERIES + j,
                         where_f32(lanes_in_use(i - last_seen), splat_f32(-INFINITE),
                                   load_vector(scores + i * QUERIES + j)));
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

static void scale_column(float *column, i64 rows, vf32 factor) {
    for (i64 i = 0; i < rows; i++)
        store_vector(column + i * QUERIES, load_vector(column + i * QUERIES) * factor);
}

// A query that has seen no key yet has the peak -inf, which must not be subtracted from itself.
static vf32 finite_peak(vf32 peak) { return where_f32(peak == -INFINITE, splat_f32(0), peak); }

// Turns a vector of queries' scores into weights, and rescales what earlier blocks summed.
static void update_softmax(const Head *h, i64 j, i64 first, i64 count, vf32 *peak, vf32 *total) {
    float *weights = h->scratch + h->at.weights_t + j;
    vf32 highest = *peak, sum = splat_f32(0);
    for (i64 i = 0; i < count; i++) highest = max_or_second(load_vector(weights + i * QUERIES), highest);
    const vf32 shift = finite_peak(highest), shrink = exp_f32(*peak - shift);
    for (i64 i = 0; i < count; i++) {
        vf32 weight = exp_f32(load_vector(weights + i * QUERIES) - shift);
        sum += weight;
        store_vector(weights + i * QUERIES, weight);
    }
    for (i64 i = 0; i < count && h->shape->dropout > 0; i++)
        scale_column(weights + i * QUERIES, 1, dropout_factor(h, j, first + i));
    if (first) scale_column(h->scratch + h->at.sums_t + j, h->shape->value_size, shrink);
    *peak = highest;
    *total = *total * shrink + sum;
}

static void attend(Head *h, i64 first_query) {
    const AttentionShape *s = h->shape;
    const i64 visible = enter_queries(h, first_query);
    float *sums = h->scratch + h->at.sums_t, statistics[2][QUERIES];
    vf32 peak[QUERY_VECTORS], total[QUERY_VECTORS];
    for (int v = 0; v < QUERY_VECTORS; v++) {
        peak[v] = splat_f32(-INFINITE);
        total[v] = splat_f32(0);
    }
    if (visible <= 0) __builtin_memset(sums, 0, s->value_size * QUERIES * sizeof(float));
    for (i64 first = 0; first < visible; first += KEY_BLOCK) {
        const i64 count = smaller(visible - first, KEY_BLOCK);
        compute_scores(h, first, count);
        for (i64 j = 0; j < h->columns; j += LANES)
            update_softmax(h, j, first, count, &peak[j / LANES], &total[j / LANES]);
        multiply((Product){h->scratch + h->at.v + first * h->value_wide, h->scratch + h->at.weights_t, sums,
                           1, h->value_wide, QUERIES, QUERIES, count, first > 0},
                 s->value_size, h->columns);
    }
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

void run_attention(const AttentionShape *shape, void *const *args, int part, int parts, float *scratch) {
    Head h = new_head(shape, args, scratch, 0);
    const i64 blocks = units_in(shape->queries, QUERIES);
    const Range own = share(shape->batch * shape->heads * blocks, 1, part, parts);
    for (i64 i = own.first; i < own.end; i++) {
        enter_head(&h, i / blocks);
        attend(&h, i % blocks * QUERIES);
    }
}

// For each query in hand: the forward pass's two statistics, and the dot product of its output and gradient.
typedef struct {
    float statistics[2][QUERIES], average[QUERIES];
} QueryFacts;

static void read_facts(const Head *h, QueryFacts *facts) {
    const i64 size = h->shape->value_size;
    float *out = h->scratch + h->at.sums_t, *out_grad = h->scratch + h->at.out_grad_t;
    read_queries_transposed(h, facts->statistics[0], ARG_STATS, 2);
    read_queries_transposed(h, out, ARG_OUT, size);
    read_queries_transposed(h, out_grad, ARG_OUT_GRAD, size);
    for (i64 j = 0; j < h->columns; j += LANES) {
        vf32 sum = splat_f32(0);
        for (i64 i = 0; i < size; i++)
            sum = multiply_add(load_vector(out + i * QUERIES + j), load_vector(out_grad + i * QUERIES + j),
                               sum);
        store_vector(facts->average + j, sum);
    }
}

// From scores and the weights' gradients to weights and the gradients of the unscaled scores.
static void differentiate_softmax(const Head *h, const QueryFacts *facts, i64 j, i64 first, i64 count) {
    float *weights = h->scratch + h->at.weights_t + j, *slopes = h->scratch + h->at.slopes_t + j;
    const vf32 peak = load_vector(facts->statistics[0] + j), inverse = load_vector(facts->statistics[1] + j),
               average = load_vector(facts->average + j);
    const float scale = h->shape->scale;
    const int plain = !h->args[ARG_KEY] && !h->args[ARG_BIAS_GRAD];
    for (i64 i = 0; i < count && plain; i++) {
        vf32 weight = exp_f32(load_vector(weights + i * QUERIES) - peak) * inverse;
        store_vector(weights + i * QUERIES, weight);
        store_vector(slopes + i * QUERIES, weight * ((load_vector(slopes + i * QUERIES) - average) * scale));
    }
    for (i64 i = 0; i < count && !plain; i++) {
        vf32 weight = exp_f32(load_vector(weights + i * QUERIES) - peak) * inverse;
        vf32 kept = h->args[ARG_KEY] ? dropout_factor(h, j, first + i) : splat_f32(1);
        vf32 slope = weight * (load_vector(slopes + i * QUERIES) * kept - average);
        store_vector(weights + i * QUERIES, weight * kept);
        store_vector(slopes + i * QUERIES, slope * scale);
        if (h->args[ARG_BIAS_GRAD])
            store_f32(bias_at(h, ARG_BIAS_GRAD, j, first + i), h->shape->strides[ARG_BIAS_GRAD][2],
                      smaller(h->queries - j, LANES), slope);
    }
}

static void attend_backward(Head *h, i64 first_query) {
    const AttentionShape *s = h->shape;
    const AttentionScratch at = h->at;
    const i64 visible = enter_queries(h, first_query), wide = h->wide, value_wide = h->value_wide;
    float *const m = h->scratch;
    QueryFacts facts;
    read_facts(h, &facts);
    read_rows(h, at.q, ARG_Q, first_query, h->queries, s->size);
    read_rows(h, at.out_grad, ARG_OUT_GRAD, first_query, h->queries, s->value_size);
    if (visible <= 0) __builtin_memset(m + at.sums_t, 0, s->size * QUERIES * sizeof(float));
    for (i64 first = 0; first < visible; first += KEY_BLOCK) {
        const i64 count = smaller(visible - first, KEY_BLOCK);
        compute_scores(h, first, count);
        multiply((Product){m + at.v + first * value_wide, m + at.out_grad_t, m + at.slopes_t, value_wide, 1,
                           QUERIES, QUERIES, s->value_size},
                 count, h->columns);
        for (i64 j = 0; j < h->columns; j += LANES) differentiate_softmax(h, &facts, j, first, count);
        multiply((Product){m + at.weights_t, m + at.out_grad, m + at.v_grad + first * value_wide, QUERIES, 1,
                           value_wide, value_wide, h->queries, 1},
                 count, value_wide);
        multiply((Product){m + at.slopes_t, m + at.q, m + at.k_grad + first * wide, QUERIES, 1, wide, wide,
                           h->queries, 1},
                 count, wide);
        multiply((Product){m + at.k + first * wide, m + at.slopes_t, m + at.sums_t, 1, wide, QUERIES, QUERIES,
                           count, first > 0},
                 s->size, h->columns);
    }
    write_rows(h, ARG_Q_GRAD, first_query, h->queries, s->size, m + at.sums_t, (Strides){1, QUERIES});
    for (i64 j = 0; j < h->queries && h->args[ARG_BIAS_GRAD]; j++)
        for (i64 key = larger(visible, 0); key < s->keys; key++) *bias_at(h, ARG_BIAS_GRAD, j, key) = 0;
}

// A head is the unit of work, so that its keys' gradients are summed in one order.
void run_attention_backward(const AttentionShape *shape, void *const *args, int part, int parts,
                            float *scratch) {
    Head h = new_head(shape, args, scratch, 1);
    const Range own = share(shape->batch * shape->heads, 1, part, parts);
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
}
