// Rotary position embedding and retention, both built from primitives.
#include <math.h>

#include "ir/ops/gated.h"
#include "ir/ops/rules.h"

enum { ROPE_THETA, ROPE_FREQUENCIES, ROPE_OFFSET, ROPE_INTERLEAVED, ROPE_WIDTH, ROPE_SCALE };

static Node *rope_frequencies(Builder *b, const Call *call, int half) {
    const Attr *listed = &call->attrs[ROPE_FREQUENCIES];
    if (listed->given && listed->count != half)
        return reject(b, "frequencies must list %d numbers, one for each pair, not %d", half, listed->count);
    if (listed->given) return ir_constant(b, listed->numbers, half);
    if (call->attrs[ROPE_THETA].f <= 0) return reject(b, "theta must be positive");
    double *values = NEW_ARRAY(&b->graph->arena, double, half);
    for (int j = 0; j < half; j++) values[j] = pow(call->attrs[ROPE_THETA].f, -(double)j / half);
    return ir_constant(b, values, half);
}

// Shaped to broadcast against [..., positions, pairs].
static Node *rope_angles(Builder *b, const Call *call, int half) {
    Shape x = call->in[0]->shape;
    Node *positions = call->count > 1 ? call->in[1] : ir_positions(b, SHAPE(x.dims[x.rank - 2]));
    Shape shape = shape_insert(positions->shape, positions->shape.rank, 1);
    if (positions->shape.rank == 2 && x.rank == 4) shape = shape_insert(shape, 1, 1);
    while (shape.rank < x.rank) shape = shape_insert(shape, 0, 1);
    Shape both;
    if (!shape_broadcast(shape, x, &both) || !shape_equal(both, x))
        return reject(b, "positions must be [positions] or [batch, positions]");
    Node *shifted = ir_shift(b, ir_cast(b, ir_reshape(b, positions, shape), F32), call->attrs[ROPE_OFFSET].f);
    return ir_mul(b, shifted, rope_frequencies(b, call, half));
}

static Node *rotate(Builder *b, Node *x, Node *angle, bool interleaved, double scale) {
    Shape shape = x->shape;
    int axis = shape.rank - 1;
    int64_t width = shape_last(shape) / 2;
    if (interleaved) {
        x = ir_reshape(b, x, shape_insert(shape_with(shape, axis, width), axis + 1, 2));
        angle = ir_reshape(b, angle, shape_insert(angle->shape, ++axis, 1));
        width = 1;
    }
    Node *cosine = ir_unary(b, &op_cos, angle), *sine = ir_unary(b, &op_sin, angle);
    if (scale != 1) {
        cosine = ir_scale(b, cosine, scale);
        sine = ir_scale(b, sine, scale);
    }
    Node *first = ir_slice(b, x, axis, 0, width), *second = ir_slice(b, x, axis, width, 2 * width);
    Node *turned[2];
    turned[0] = ir_sub(b, ir_mul(b, first, cosine), ir_mul(b, second, sine));
    turned[1] = ir_add(b, ir_mul(b, first, sine), ir_mul(b, second, cosine));
    return ir_reshape(b, ir_cat(b, turned, 2, axis), shape);
}

static Node *lower_rope(Builder *b, const Call *call) {
    enum { LARGEST_SIZE = 1 << 20 };
    Node *x = call->in[0];
    int64_t whole = shape_last(x->shape),
            size = call->attrs[ROPE_WIDTH].given ? call->attrs[ROPE_WIDTH].i : whole;
    if (size < 0 || size > whole) return reject(b, "width must be from 2 to the size, %" PRId64, whole);
    if (!require_float(b, x, "the operand")) return &b->placeholder;
    if (x->shape.rank < 2 || size % 2 || !size || size > LARGEST_SIZE)
        return reject(b, "rope takes [..., positions, size] with an even size");
    Node *angle = rope_angles(b, call, (int)size / 2);
    if (builder_failed(b)) return angle;
    // Working in attention's own order of axes lets the transposes on both sides cancel.
    int heads = x->shape.rank == 4 ? 1 : 0, positions = 2 * heads;
    int last = x->shape.rank - 1;
    x = ir_transpose(b, x, heads, positions);
    Node *y = rotate(b, ir_slice(b, x, last, 0, size), ir_transpose(b, angle, heads, positions),
                     call->attrs[ROPE_INTERLEAVED].i, call->attrs[ROPE_SCALE].f);
    if (size < whole) y = ir_cat(b, (Node *[]){y, ir_slice(b, x, last, size, whole)}, 2, last);
    return ir_transpose(b, y, heads, positions);
}

static const Op op_rope = {"rope",
                           TAKES({"theta", ATTR_NUMBER, 10000}, {"frequencies", ATTR_NUMBERS},
                                 {"offset", ATTR_NUMBER}, {"interleaved", ATTR_BOOL},
                                 {"width", .computed = true}, {"scale", ATTR_NUMBER, 1}),
                           .operands = "x, positions?", .lower = lower_rope};

// Retention runs in chunks: directly within one, and through a decayed state from one to the next.
// Time and memory are then linear in the length. Its decay is constant, so unlike a gated recurrence's, all
// its chunks are a few batched matmuls.

enum { RETENTION_DECAY, RETENTION_SCALE };
enum { LONGEST_CHUNK = 64, CHUNK_AXIS = 2 };

// Shaped [heads, 1, 1, 1].
static Node *retention_decay(Builder *b, const Attr *listed, int64_t heads) {
    if (listed->given && listed->count != heads && listed->count != 1)
        return reject(b, "decay must list %" PRId64 " numbers, one for each head, not %d", heads,
                      listed->count);
    double *values = NEW_ARRAY(&b->graph->arena, double, heads);
    for (int h = 0; h < heads; h++)
        values[h] = listed->given ? listed->numbers[h % listed->count] : 1 - ldexp(1, -5 - h);
    return ir_reshape(b, ir_constant(b, values, (int)heads), SHAPE(heads, 1, 1, 1));
}

// From [batch, heads, positions, size] to [batch, heads, chunks, chunk, size].
static Node *in_chunks(Builder *b, Node *x, Shape leading, int64_t chunk) {
    int64_t length = leading.dims[2], size = shape_last(x->shape), chunks = ceil_div(length, chunk);
    x = ir_pad(b, ir_broadcast(b, x, shape_insert(leading, 3, size)), 2, 0, chunks * chunk - length);
    return ir_reshape(b, x, SHAPE(leading.dims[0], leading.dims[1], chunks, chunk, size));
}

static Node *retain(Builder *b, Node *q, Node *k, Node *v, Node *decay, double scale) {
    int64_t chunks = q->shape.dims[CHUNK_AXIS], chunk = q->shape.dims[CHUNK_AXIS + 1];
    Node *place = ir_cast(b, ir_positions(b, SHAPE(chunk, 1)), F32);
    Node *distance = ir_sub(b, place, ir_cast(b, ir_positions(b, SHAPE(1, chunk)), F32));
    Node *weight = ir_keep_if(b, ir_from(b, 0, &op_le, distance),
                              ir_scale(b, ir_binary(b, &op_pow, decay, distance), scale));
    Node *within = ir_matmul(b, ir_mul(b, ir_matmul(b, q, ir_mt(b, k)), weight), v);
    if (chunks <= 1) return within;

    Node *to_chunk_end = ir_binary(b, &op_pow, decay, ir_from(b, (double)chunk - 1, &op_sub, place));
    Node *added = ir_matmul(b, ir_mt(b, ir_mul(b, k, to_chunk_end)), v);
    Node *earlier = ir_pad(b, ir_slice(b, added, CHUNK_AXIS, 0, chunks - 1), CHUNK_AXIS, 1, 0);
    Node *state = ir_scan(b, earlier, ir_with(b, &op_pow, decay, (double)chunk), CHUNK_AXIS);
    Node *from_chunk_start = ir_scale(b, ir_binary(b, &op_pow, decay, ir_shift(b, place, 1)), scale);
    return ir_add(b, within, ir_mul(b, ir_matmul(b, q, state), from_chunk_start));
}

static double retention_scale(const Attr *scale, const Node *q) {
    return scale->given ? scale->f : 1 / sqrt((double)shape_last(q->shape));
}

// The same as a gated recurrence, which keeps its state from one step of generation to the next. A negative
// decay's signs go into q and k.
static Node *as_gated_recurrence(Builder *b, const Call *call, Shape leading) {
    const Attr *listed = &call->attrs[RETENTION_DECAY];
    Node *decay = ir_reshape(b, retention_decay(b, listed, leading.dims[1]), SHAPE(leading.dims[1], 1)),
         *in[3];
    for (int i = 0; i < 3; i++)
        in[i] = ir_broadcast(b, call->in[i], shape_insert(leading, 3, shape_last(call->in[i]->shape)));
    bool alternates = false;
    for (int h = 0; h < listed->count; h++) alternates |= listed->numbers[h] < 0;
    if (alternates) {
        Node *sign = ir_where(b, ir_with(b, &op_lt, decay, 0), ir_like(b, decay, -1), ir_like(b, decay, 1));
        sign = ir_binary(b, &op_pow, sign, ir_cast(b, ir_positions(b, SHAPE(leading.dims[2])), F32));
        sign = ir_reshape(b, sign, shape_insert(sign->shape, 2, 1));
        for (int i = 0; i < 2; i++) in[i] = ir_mul(b, in[i], sign);
    }
    Node *q = ir_scale(b, in[0], retention_scale(&call->attrs[RETENTION_SCALE], in[0]));
    return ir_gated_recurrence(b, q, in[1], in[2], ir_log(b, ir_unary(b, &op_abs, decay)), NULL);
}

static Node *lower_retention(Builder *b, const Call *call) {
    enum { MOST_HEADS = 1 << 20 };
    Shape leading = SCALAR_SHAPE;
    for (int i = 0; i < 3; i++) {
        Shape shape = call->in[i]->shape;
        if (shape.rank != 4 || shape.dims[1] > MOST_HEADS)
            return reject(b, "q, k and v must be [batch, heads, positions, size]");
        if (shape.dims[2] != call->in[0]->shape.dims[2] ||
            !shape_broadcast(leading, shape_remove(shape, 3), &leading))
            return reject(b, "q, k and v must agree in batch, heads and positions");
    }
    int64_t size = shape_last(call->in[0]->shape), length = leading.dims[2];
    if (size != shape_last(call->in[1]->shape)) return reject(b, "q and k must have the same last size");
    Shape result = shape_insert(leading, 3, shape_last(call->in[2]->shape));
    if (!size || !shape_size(result)) return ir_full(b, result, call->in[0]->dtype, 0);
    if (b->generating) return as_gated_recurrence(b, call, leading);
    int64_t chunk = ceil_div(length, ceil_div(length, LONGEST_CHUNK));
    Node *in[3];
    for (int i = 0; i < 3; i++) in[i] = in_chunks(b, call->in[i], leading, chunk);
    Node *decay = retention_decay(b, &call->attrs[RETENTION_DECAY], leading.dims[1]);
    Node *y = retain(b, in[0], in[1], in[2], decay, retention_scale(&call->attrs[RETENTION_SCALE], in[0]));
    return ir_slice(b, ir_reshape(b, y, shape_with(result, 2, round_up(length, chunk))), 2, 0, length);
}

static const Op op_retention = {
    "retention", TAKES({"decay", ATTR_NUMBERS, .computed = true}, {"scale", ATTR_NUMBER, .computed = true}),
    .operands = "q, k, v", .promotion = PROMOTE_TO_FLOAT, .lower = lower_retention};

const Op *const sequence_ops[] = {&op_rope, &op_retention, NULL};
