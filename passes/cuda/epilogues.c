// For CUDA: turns each matmul into a gemm, which takes along what cuBLASLt can do to a product: rounding, a
// bias or a tensor to add to, and ReLU, GELU or GELU's slope. It runs before decompose, while those are still
// recognisable.
//
// Under autocast, the gradients of activations also leave products and attention in low precision.
#include "ir/build.h"
#include "passes/pipeline.h"

// Sixteen bytes of halves. A product with a shorter side than SHORTEST_PADDED is not worth padding.
enum { FAST_MULTIPLE = 8, PADDED_MULTIPLE = 64, SHORTEST_PADDED = 1000 };

typedef struct {
    const Node *product;
    const Node *rounded;    // the last node that only changes the product's type
    const Node *sum, *term; // an addition, and what it adds
    const Node *activated;  // of `sum`, or failing that of `rounded`
    bool by_row;            // the term is a bias
    DType dtype;
    Activation activation;
    Node *gemm;
} Match;

typedef struct {
    Rewriter r; // first, so that the rule can reach the rest
    bool tf32;
    Nodes *users; // this and the next two are by old id
    bool *feeds_product;
    Match **match; // at the nodes that a gemm replaces
} Matcher;

static void find_users(Matcher *m) {
    const Graph *graph = m->r.from;
    m->users = NEW_ARRAY(&m->r.scratch, Nodes, graph->nodes.count);
    m->feeds_product = NEW_ARRAY(&m->r.scratch, bool, graph->nodes.count);
    for (int id = graph->nodes.count - 1; id >= 0; id--) {
        Node *node = graph->nodes.items[id];
        for (int i = 0; m->r.uses[id] && i < node->count; i++) {
            VEC_PUSH(&m->r.scratch, m->users[node->in[i]->id], node);
            m->feeds_product[node->in[i]->id] |= m->feeds_product[id] || node->op->narrow_operands;
        }
    }
}

// Moves past reshapes for as long as nothing else needs the value.
static const Node *last_shape_of(const Matcher *m, const Node *node) {
    while (m->r.uses[node->id] == 1 && m->users[node->id].count &&
           m->users[node->id].items[0]->op == &op_reshape)
        node = m->users[node->id].items[0];
    return node;
}

static const Node *only_user(const Matcher *m, const Node *node, const Op *op) {
    node = last_shape_of(m, node);
    const Node *user =
        m->r.uses[node->id] == 1 && m->users[node->id].count ? m->users[node->id].items[0] : NULL;
    return user && user->op == op && !m->match[user->id] ? user : NULL;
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

static bool is_bias(const Node *term, const Node *product) {
    return product->shape.rank == 2 && term->op == &op_expand &&
           shape_last(term->shape) == shape_last(product->shape) &&
           shape_last(term->in[0]->shape) == shape_last(term->shape) &&
           node_size(term->in[0]) == shape_last(term->shape);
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
    const Node *term = sum->in[sum->in[0] == last_shape_of(m, match->rounded)];
    match->by_row = is_bias(term, match->product);
    bool is_tensor = beneath_views(term)->count && node_size(beneath_views(term)) == node_size(term);
    if (!match->by_row && (match->dtype != F32 || !is_tensor || term->op == &op_scatter_add)) return;
    match->sum = sum;
    match->term = term;
}

// cuBLASLt's GELU has no promised accuracy, so it takes only values that are rounded to a half anyway.
static void match_activation(const Matcher *m, Match *match) {
    const Node *value = last_shape_of(m, match->sum ? match->sum : match->rounded);
    if (match->product->shape.rank != 2 || value->dtype != F32) return;
    match->activated = only_user(m, value, &op_relu);
    match->activation = match->activated ? ACTIVATION_RELU : ACTIVATION_NONE;
    if (match->activated || match->dtype == F32 || shape_last(match->product->shape) % FAST_MULTIPLE) return;
    for (int i = 0; i < m->users[value->id].count; i++) {
        const Node *user = m->users[value->id].items[i];
        const Node *narrow =
            user->op == &op_gelu && user->attrs[0].i ? only_user(m, user, &op_convert) : NULL;
        if (!narrow || narrow->dtype != match->dtype) continue;
        match->activated = user;
        match->activation = ACTIVATION_GELU;
    }
}

// The library's own bias gradient is of no use here: it would be rounded to the result's type.
static bool match_slope(Matcher *m, Match *match) {
    const Node *slope = only_user(m, match->product, &op_gelu_backward);
    if (!slope || !slope->attrs[0].i || match->dtype == F32 || match->product->shape.rank != 2 ||
        shape_last(match->product->shape) % FAST_MULTIPLE)
        return false;
    const Match *forward = m->match[beneath_views(slope->in[0])->id];
    if (!forward || forward->dtype != match->dtype) return false;
    match->activated = slope;
    match->activation = ACTIVATION_GELU_SLOPE;
    m->match[slope->id] = match;
    return true;
}

static void match_product(Matcher *m, const Node *product) {
    Match *match = NEW(&m->r.scratch, Match);
    match->product = product;
    match_rounding(m, match);
    if (match_slope(m, match)) return;
    match_sum(m, match);
    match_activation(m, match);
    m->match[(match->sum ? match->sum : match->rounded)->id] = match;
    if (match->activated) m->match[match->activated->id] = match;
}

static bool swaps_axes(const Node *x) { return x->op == &op_permute && x->attrs[0].ints[0]; }
static bool is_transpose(const Node *x) { return swaps_axes(x) && !is_transpose(x->in[0]); }

// Pads the tensor as it is stored, so that all its uses share one padded copy.
static Node *padded(Builder *b, Node *x, int axis, int64_t size) {
    if (x->shape.dims[axis] == size) return x;
    if (x->shape.rank == 2 && swaps_axes(x)) return ir_mt(b, padded(b, x->in[0], 1 - axis, size));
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

static Node *emit_gemm(Matcher *m, const Match *match) {
    Builder *b = &m->r.b;
    const Node *product = match->product;
    Node *none = ir_full(b, SCALAR_SHAPE, F32, 0), *in[GEMM_RESULT] = {[GEMM_BIAS] = none, none, none};
    DType dtype = operand_type(product);
    for (int i = GEMM_LEFT; i <= GEMM_RIGHT; i++) in[i] = ir_convert(b, m->r.map[product->in[i]->id], dtype);
    if (match->term && match->by_row)
        in[GEMM_BIAS] =
            ir_convert(b, ir_reshape(b, m->r.map[match->term->in[0]->id], SHAPE(shape_last(product->shape))),
                       match->dtype);
    else if (match->term)
        in[GEMM_ADDEND] = ir_reshape(b, m->r.map[match->term->id], product->shape);
    if (match->activation == ACTIVATION_GELU_SLOPE)
        in[GEMM_SAVED] =
            ir_convert(b, ir_reshape(b, m->r.map[match->activated->in[0]->id], product->shape), match->dtype);
    if (product->shape.rank == 2) pad_operands(b, in, fast_shape(in));
    b->origin = product->origin;
    return emit(b, (Call){&op_gemm, COUNT_OF(in), in,
                          ATTRS(int_attr(match->dtype), int_attr(match->activation),
                                int_attr(m->tf32 && dtype == F32))});
}

static Node *replace_with_gemm(Matcher *m, Match *match, const Node *old) {
    Builder *b = &m->r.b;
    if (!match->gemm) match->gemm = emit_gemm(m, match);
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
    find_users(&m);
    for (int id = 0; id < graph->nodes.count; id++) {
        const Node *node = graph->nodes.items[id];
        // An empty product is left for simplify.
        if (m.r.uses[id] && node->op == &op_matmul && node_size(node) && node_size(node->in[0]))
            match_product(&m, node);
    }
    rewrite_nodes(&m.r, rewrite);
    rewrite_roots(&m.r);
    return rewriter_finish(&m.r);
}
