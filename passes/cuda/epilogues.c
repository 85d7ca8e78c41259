// For CUDA: turns each matmul into a gemm, which takes along what cuBLASLt can do to a product: rounding, a
// bias or a tensor to add to, ReLU, GELU or GELU's slope, and a bias's gradient. It runs before decompose,
// while those are still recognisable.
//
// Under autocast, the gradients of activations also leave products and attention in low precision.
#include "ir/ops/fp8.h"
#include "passes/cuda/operands.h"

// Sixteen bytes of halves. A product with a shorter side than SHORTEST_PADDED is not worth padding.
enum { FAST_MULTIPLE = 8, PADDED_MULTIPLE = 64, SHORTEST_PADDED = 1000 };

typedef struct {
    const Node *product;
    const Node *rounded;    // the last node that only changes the product's type
    const Node *sum, *term; // an addition, and what it adds
    const Node *activated;  // of `sum`, or failing that of `rounded`
    const Node *summed;     // the sums of one operand, which are a bias's gradient
    GemmSums sums;
    bool by_row; // the term is a bias
    DType dtype;
    Activation activation;
    Node *gemm;
} Match;

typedef struct {
    Rewriter r; // first, so that the rule can reach the rest
    bool tf32;
    Readers readers;
    bool *feeds_product; // this and the next are by old id
    Match **match;       // at the nodes that a gemm replaces
} Matcher;

static void find_feeders(Matcher *m) {
    const Graph *graph = m->r.from;
    m->feeds_product = NEW_ARRAY(&m->r.scratch, bool, graph->nodes.count);
    for (int id = graph->nodes.count - 1; id >= 0; id--) {
        Node *node = graph->nodes.items[id];
        for (int i = 0; m->r.uses[id] && i < node->count; i++)
            m->feeds_product[node->in[i]->id] |= m->feeds_product[id] || node->op->narrow_operands;
    }
}

// Unless another gemm has it.
static const Node *only_user(const Matcher *m, const Node *node, const Op *op) {
    const Node *user = only_reader(&m->readers, node, op);
    return user && !m->match[user->id] ? user : NULL;
}

// The type that the kernel will read: a widened value is read where it was narrow.
static DType stored_type(const Node *x) {
    const Node *base = beneath_views(x);
    return is_widening(base) ? base->in[0]->dtype : x->dtype;
}

static DType operand_type(const Node *product) {
    DType dtype = stored_type(product->in[0]);
    return dtype == stored_type(product->in[1]) ? dtype : F32;
}

// Whether it is the gradient of an activation, from narrow operands. A parameter's is never rounded.
static bool may_round(const Matcher *m, const Node *node) {
    return node->phase == PHASE_BACKWARD && dtype_is_half(node->in[0]->dtype) && m->feeds_product[node->id];
}

static void match_rounding(const Matcher *m, Match *match) {
    const Node *product = match->product, *narrow = only_user(m, product, &op_convert);
    DType half = operand_type(product);
    match->rounded = product;
    match->dtype = may_round(m, product) ? half : F32;
    if (!narrow || narrow->dtype != half) return;
    const Node *wide = only_user(m, narrow, &op_convert);
    match->dtype = half;
    match->rounded = wide ? wide : narrow;
}

// A narrow result can take only a bias: the residual stream must stay in f32.
static void match_sum(const Matcher *m, Match *match) {
    const Node *sum = match->rounded->dtype == F32 ? only_user(m, match->rounded, &op_add) : NULL;
    if (!sum) return;
    const Node *term = sum->in[sum->in[0] == last_shape_of(&m->readers, match->rounded)];
    match->by_row = is_bias(term, match->product);
    bool is_tensor = beneath_views(term)->count && node_size(beneath_views(term)) == node_size(term);
    if (match->by_row && match->product->op == &op_fp8_matmul && match->dtype != BF16) {
        match->by_row = false; // FP8's bias is bf16, whatever its result is
        return;
    }
    if (!match->by_row && (match->dtype != F32 || !is_tensor || term->op == &op_scatter_add)) return;
    match->sum = sum;
    match->term = term;
}

// cuBLASLt's GELU has no promised accuracy, so it takes only values that are rounded to a half anyway.
static void match_activation(const Matcher *m, Match *match) {
    const Node *value = last_shape_of(&m->readers, match->sum ? match->sum : match->rounded);
    if (match->product->shape.rank != 2 || value->dtype != F32) return;
    match->activated = only_user(m, value, &op_relu);
    match->activation = match->activated ? ACTIVATION_RELU : ACTIVATION_NONE;
    if (match->activated || match->dtype == F32 || shape_last(match->product->shape) % FAST_MULTIPLE) return;
    const Nodes users = readers_of(&m->readers, value);
    for (int i = 0; i < users.count; i++) {
        const Node *user = users.items[i];
        const Node *narrow =
            user->op == &op_gelu && user->attrs[0].i ? only_user(m, user, &op_convert) : NULL;
        if (!narrow || narrow->dtype != match->dtype) continue;
        match->activated = user;
        match->activation = ACTIVATION_GELU;
    }
}

// The bias's gradient is left to the weight's product: here it would be rounded to the result's type.
static bool match_slope(Matcher *m, Match *match) {
    const Node *slope = only_user(m, match->product, &op_gelu_backward);
    if (!slope || !slope->attrs[0].i || match->dtype == F32 || match->product->shape.rank != 2 ||
        shape_last(match->product->shape) % FAST_MULTIPLE)
        return false;
    const Node *saved = beneath_views(slope->in[0]);
    const Match *forward = m->match[saved->id];
    if (!forward || forward->dtype != match->dtype || node_size(saved) != node_size(slope)) return false;
    match->activated = slope;
    match->activation = ACTIVATION_GELU_SLOPE;
    m->match[slope->id] = match;
    return true;
}

// The gradients of a split's parts are padded and added, which simplify will make one cat of.
static bool is_joined_from_parts(const Node *x) {
    while (x->op == &op_add && x->in[1]->op == &op_cat) x = x->in[0];
    return x->op == &op_cat;
}

// Whether no kernel of ours holds the matrix whole, and so could sum its columns without reading it again.
static bool is_written_by_others(const Matcher *m, const Node *matrix) {
    const Node *source = beneath_views(beneath_views(matrix)->in[0]);
    const Match *match = m->match[source->id];
    OpKind kind = source->op->kind;
    return kind == KIND_LIBRARY || kind == KIND_RESULT || is_joined_from_parts(source) ||
           (match && match->dtype != F32);
}

static bool can_multiply_at(const Matcher *m, const Match *match, const Node *now) {
    const Node *product = match->product;
    return now->section == product->section && can_rewrite_early(&m->r, product->in[GEMM_LEFT], now) &&
           can_rewrite_early(&m->r, product->in[GEMM_RIGHT], now) &&
           (!match->term || can_rewrite_early(&m->r, match->term, now));
}

// A weight's gradient reads its layer's gradient anyway, and has the f32 result that the bias's needs.
static void match_bias_gradient(Matcher *m, Match *match) {
    const Node *product = match->product;
    if (product->shape.rank != 2 || match->dtype != F32 || match->by_row || match->activated ||
        !dtype_is_half(product->in[0]->dtype) || product->in[0]->dtype != product->in[1]->dtype)
        return;
    for (int side = GEMM_LEFT; side <= GEMM_RIGHT && !match->summed; side++) {
        const Node *gradient = without_transposes(product->in[side]);
        if (is_transpose(product->in[side]) != (side == GEMM_LEFT)) continue;
        const Node *summed = find_column_sums(&m->readers, gradient);
        if (!summed || m->match[summed->id] || !is_written_by_others(m, gradient) ||
            !can_multiply_at(m, match, summed))
            continue;
        match->summed = summed;
        match->sums = side == GEMM_LEFT ? SUMS_LEFT : SUMS_RIGHT;
        m->match[summed->id] = match;
    }
}

static void match_product(Matcher *m, const Node *product) {
    Match *match = NEW(&m->r.scratch, Match);
    match->product = product;
    match_rounding(m, match);
    bool takes_any = product->op != &op_fp8_matmul; // cuBLASLt has few epilogues for FP8
    if (takes_any && match_slope(m, match)) return;
    match_sum(m, match);
    if (takes_any) match_activation(m, match);
    if (takes_any) match_bias_gradient(m, match);
    m->match[(match->sum ? match->sum : match->rounded)->id] = match;
    if (match->activated) m->match[match->activated->id] = match;
}

// Pads the tensor as it is stored, so that all its uses share one padded copy.
static Node *padded(Builder *b, Node *x, int axis, int64_t size) {
    if (x->shape.dims[axis] == size) return x;
    if (x->shape.rank == 2) {
        Node *stored = without_transposes(x);
        if (is_transpose(x)) return ir_mt(b, padded(b, stored, 1 - axis, size));
        x = stored;
    }
    return ir_pad(b, x, axis, 0, size - x->shape.dims[axis]);
}

// Tensor cores want rows of whole 16-byte pieces, which a vocabulary of 50,257 does not give.
static int64_t fast_size(int64_t size) {
    return size % FAST_MULTIPLE && size >= SHORTEST_PADDED ? round_up(size, PADDED_MULTIPLE) : size;
}

// The rows, depth and columns to compute with. Only a side that is contiguous in memory needs padding.
static Shape fast_shape(Node *const *in) {
    const Node *left = in[GEMM_LEFT], *right = in[GEMM_RIGHT];
    int64_t rows = left->shape.dims[0], depth = right->shape.dims[0], columns = right->shape.dims[1];
    return SHAPE(is_transpose(left) ? fast_size(rows) : rows,
                 !is_transpose(left) || is_transpose(right) ? fast_size(depth) : depth, fast_size(columns));
}

// What is added to the padding is cut off again, so a product that was padded alike serves as it is.
static Node *uncut(Node *x, Shape shape) {
    Node *whole = x;
    while (whole->op == &op_slice && !whole->attrs[SLICE_START].i && whole->attrs[SLICE_STEP].i == 1)
        whole = whole->in[0];
    return shape_equal(whole->shape, shape) ? whole : x;
}

static void pad_operands(Builder *b, Node **in, Shape fast) {
    in[GEMM_ADDEND] = uncut(in[GEMM_ADDEND], SHAPE(fast.dims[0], fast.dims[2]));
    in[GEMM_LEFT] = padded(b, padded(b, in[GEMM_LEFT], 0, fast.dims[0]), 1, fast.dims[1]);
    in[GEMM_RIGHT] = padded(b, padded(b, in[GEMM_RIGHT], 0, fast.dims[1]), 1, fast.dims[2]);
    if (in[GEMM_BIAS]->shape.rank) in[GEMM_BIAS] = padded(b, in[GEMM_BIAS], 0, fast.dims[2]);
    for (int i = GEMM_ADDEND; i <= GEMM_SAVED; i++)
        if (in[i]->shape.rank) in[i] = padded(b, padded(b, in[i], 0, fast.dims[0]), 1, fast.dims[2]);
}

// Each matrix is packed once, both ways round, and a product takes the one whose depth is contiguous. Returns
// the rows, depth and columns that this pads it to.
static Shape pack_in_fp8(Builder *b, const Node *product, Node **in) {
    for (int side = GEMM_LEFT; side <= GEMM_RIGHT; side++) {
        DType format = fp8_operand_format(product, side);
        Node *matrix = without_transposes(in[side]);
        Node *scale = in[GEMM_LEFT_SCALE + side] = ir_fp8_scale(b, matrix, format);
        bool depth_is_across = is_transpose(in[side]) == (side == GEMM_LEFT);
        Node *packed = ir_result(b, ir_pack_fp8(b, matrix, scale, format), depth_is_across);
        in[side] = side == GEMM_LEFT ? packed : ir_mt(b, packed);
    }
    return shape_insert(in[GEMM_LEFT]->shape, 2, shape_last(in[GEMM_RIGHT]->shape));
}

static Node *emit_gemm(Matcher *m, const Match *match) {
    Builder *b = &m->r.b;
    const Node *product = match->product;
    Node *none = ir_full(b, SCALAR_SHAPE, F32, 0), *in[GEMM_RESULT] = {[GEMM_BIAS] = none, none, none};
    DType dtype = operand_type(product);
    for (int i = GEMM_LEFT; i <= GEMM_RIGHT; i++)
        in[i] = ir_convert(b, rewrite_early(&m->r, product->in[i]), dtype);
    if (match->term && match->by_row)
        in[GEMM_BIAS] =
            ir_convert(b, ir_reshape(b, m->r.map[match->term->in[0]->id], SHAPE(shape_last(product->shape))),
                       match->dtype);
    else if (match->term)
        in[GEMM_ADDEND] = ir_reshape(b, rewrite_early(&m->r, match->term), product->shape);
    if (match->activation == ACTIVATION_GELU_SLOPE)
        in[GEMM_SAVED] =
            ir_convert(b, ir_reshape(b, m->r.map[match->activated->in[0]->id], product->shape), match->dtype);
    bool in_fp8 = product->op == &op_fp8_matmul;
    if (product->shape.rank == 2) pad_operands(b, in, in_fp8 ? pack_in_fp8(b, product, in) : fast_shape(in));
    b->origin = product->origin;
    return emit(b, (Call){&op_gemm, in_fp8 ? GEMM_RESULT : GEMM_LEFT_SCALE, in,
                          ATTRS(int_attr(match->dtype), int_attr(match->activation),
                                int_attr(m->tf32 && dtype == F32), int_attr(match->sums))});
}

static Node *replace_with_gemm(Matcher *m, Match *match, const Node *old) {
    Builder *b = &m->r.b;
    if (!match->gemm) match->gemm = emit_gemm(m, match);
    if (old == match->summed) {
        Node *sums = ir_result(b, match->gemm, GEMM_SUMS - GEMM_RESULT);
        return ir_reshape(b, ir_slice(b, sums, 0, 0, node_size(old)), old->shape);
    }
    Node *value = ir_result(b, match->gemm, match->activated && old != match->activated);
    for (int axis = 0; axis < value->shape.rank; axis++)
        value = ir_slice(b, value, axis, 0, match->product->shape.dims[axis]);
    return ir_cast(b, ir_reshape(b, value, old->shape), old->dtype);
}

static bool is_attention_gradient(const Matcher *m, const Node *node) {
    return node->op == &op_flash_attention_grad && may_round(m, node);
}

static Node *rewrite(Rewriter *r, const Node *old, Node **in) {
    Matcher *m = (Matcher *)r;
    Builder *b = &r->b;
    if (m->match[old->id]) return replace_with_gemm(m, m->match[old->id], old);
    if (old->op == &op_pin && !stands_apart(old) && m->match[old->in[0]->id]) return in[0]; // stored anyway
    if (is_attention_gradient(m, old)) {
        Node narrow =
            node_with_attr(old, FLASH_GRADIENT_DTYPE, int_attr(old->in[FLASH_Q]->dtype), &r->scratch);
        return ir_cast(b, emit_like(b, &narrow, in), F32);
    }
    if (old->op == &op_result && is_attention_gradient(m, old->in[0]))
        return ir_cast(b, emit_like(b, old, in[0]->in), F32);
    return emit_like(b, old, in);
}

Graph *add_epilogues(const Graph *graph, const PassContext *context) {
    Matcher m = {rewriter_new(graph, context->error), context->tf32};
    m.match = NEW_ARRAY(&m.r.scratch, Match *, graph->nodes.count);
    m.readers = find_readers(&m.r);
    find_feeders(&m);
    for (int id = 0; id < graph->nodes.count; id++) {
        const Node *node = graph->nodes.items[id];
        // An empty product is left for simplify.
        if (m.r.uses[id] && is_product(node) && node_size(node) && node_size(node->in[0]))
            match_product(&m, node);
    }
    rewrite_nodes(&m.r, rewrite);
    rewrite_roots(&m.r);
    return rewriter_finish(&m.r);
}
