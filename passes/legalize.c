// Brings every node into a form that a kernel can run. Afterwards:
// - every view is expressible as strides, and so is every operand that a kernel indexes by axis;
// - a reduction is over the rows or the columns of a matrix, in pieces that divide well among threads;
// - each part of a cat, and the base of a scatter, is a value that can be computed straight into place;
// - each root is a whole computed value.
// Where needed, a `copy` makes it so. Fusion usually turns that into one more store.
#include "ir/build.h"
#include "passes/pipeline.h"

// These fix the order of summation, so they must not depend on the machine.
enum {
    LONGEST_ROW = 1 << 17, // a longer reduction is split, for parallelism and accuracy
    ROW_PIECE = 1 << 13,   // into pieces of about this length
    SHORTEST_BLOCK = 32,   // rows summed into one row of column partials
    MOST_BLOCKS = 128,
    MOST_CUDA_BLOCKS = 256, // two for each multiprocessor of a large GPU
    LONGEST_MIDDLE = 1024,  // a longer reduction between kept axes is moved to the front first
    FEWEST_COLUMNS = 8,     // narrower than this, a column reduction wastes its vectors
};

typedef struct {
    Rewriter r; // first, so that a rule can reach the rest
    Views views;
    bool cuda;
} Legalizer;

static Node *copy(Legalizer *l, Node *x) { return ir_unary(&l->r.b, &op_copy, x); }
static const View *view(Legalizer *l, const Node *x) { return view_of(&l->views, x); }

static Node *emit_view(Legalizer *l, const Node *like, Node *x) {
    Node moved = *like;
    moved.in = &x;
    Layout layout = view(l, x)->layout;
    if (!layout_apply(&layout, &moved)) x = copy(l, x);
    return emit_like(&l->r.b, like, &x);
}

// Backs x with memory, with one stride for each of `axes`.
static Node *addressable(Legalizer *l, Node *x, Axes axes) {
    Builder *b = &l->r.b;
    if (x->op == &op_full)
        return ir_broadcast(b, copy(l, ir_full_scalar(b, SCALAR_SHAPE, x->dtype, full_value(x))), x->shape);
    Layout split[MAX_RANK];
    if (view(l, x)->base->op == &op_iota || !layout_split(&view(l, x)->layout, x->shape, split))
        return copy(l, x);
    for (int i = 0; i < x->shape.rank; i++)
        if (axes & axis_bit(i) && split[i].count > 1) return copy(l, x);
    return x;
}

// A library takes matrices whose rows or columns are contiguous and apart, with one stride between matrices.
static Node *library_matrix(Legalizer *l, Node *x) {
    Shape shape = SHAPE(shape_span(x->shape, 0, x->shape.rank - 2), x->shape.dims[x->shape.rank - 2],
                        shape_last(x->shape));
    const View *stored = view(l, x);
    bool in_memory = stored->base->op != &op_full && stored->base->op != &op_iota;
    return in_memory && layout_as_gemm_operand(&stored->layout, shape, &(struct GemmOperand){0}) ? x
                                                                                                 : copy(l, x);
}

static Node *dense(Legalizer *l, Node *x) {
    const View *stored = view(l, x);
    return view_is_whole(stored) && stored->base->op != &op_full && stored->base->op != &op_iota ? x
                                                                                                 : copy(l, x);
}

static Node *legalize_gemm(Legalizer *l, const Node *old, Node **in) {
    for (int i = 0; i < old->count; i++)
        if (in[i]->shape.rank) in[i] = (i <= GEMM_RIGHT ? library_matrix : dense)(l, in[i]);
    return emit_like(&l->r.b, old, in);
}

// Reductions

static Node *reduce_columns(Legalizer *l, const Op *op, Node *x, int64_t rows, int64_t columns, bool finish) {
    int64_t block = SHORTEST_BLOCK;
    while (block * (l->cuda ? MOST_CUDA_BLOCKS : MOST_BLOCKS) < rows) block *= 2;
    if (rows <= 2 * block) block = rows;
    x = ir_reduce_blocks(&l->r.b, op, ir_reshape(&l->r.b, x, SHAPE(rows, columns)), block);
    return finish && block < rows ? ir_reduce_blocks(&l->r.b, op, x, x->shape.dims[0]) : x;
}

static Node *reduce_rows(Legalizer *l, const Op *op, Node *x, int64_t rows, int64_t columns) {
    Builder *b = &l->r.b;
    x = ir_reshape(b, x, SHAPE(rows, columns));
    if (columns <= LONGEST_ROW) return ir_reduce(b, op, x, axis_bit(1));
    for (int64_t piece = ROW_PIECE; piece >= ROW_PIECE / 16; piece--)
        if (columns % piece == 0)
            return reduce_rows(l, op, reduce_rows(l, op, x, rows * (columns / piece), piece), rows,
                               columns / piece);
    int64_t even = columns - columns % ROW_PIECE;
    x = addressable(l, x, all_axes(x));
    Node *most = reduce_rows(l, op, ir_slice(b, x, 1, 0, even), rows, even);
    return ir_binary(b, op->combine, most,
                     reduce_rows(l, op, ir_slice(b, x, 1, even, columns), rows, columns - even));
}

// On a CPU it goes down the columns first, because that fuses into whatever makes the tensor, even a matmul.
static Node *reduce_everything(Legalizer *l, const Op *op, Node *x) {
    int64_t columns = shape_last(x->shape), rows = node_size(x) / columns;
    if (!l->cuda && rows > 2 * (int64_t)SHORTEST_BLOCK && columns >= 4 * (int64_t)FEWEST_COLUMNS)
        x = reduce_columns(l, op, x, rows, columns, false);
    return reduce_rows(l, op, x, 1, node_size(x));
}

// Moves the `leading` axes to the front.
static Node *reorder(Legalizer *l, Node *x, Axes leading) {
    int64_t order[MAX_RANK];
    int count = 0;
    for (int pass = 0; pass < 2; pass++, leading = ~leading)
        for (int i = 0; i < x->shape.rank; i++)
            if (leading & axis_bit(i)) order[count++] = i;
    return ir_permute(&l->r.b, addressable(l, x, all_axes(x)), order);
}

static Node *legalize_reduction(Legalizer *l, const Node *old, Node *x) {
    const Op *op = old->op;
    Axes axes = reduced_axes(old);
    int first = 0, end = x->shape.rank;
    while (first < end && (!(axes & axis_bit(first)) || x->shape.dims[first] == 1)) first++;
    while (end > first && (!(axes & axis_bit(end - 1)) || x->shape.dims[end - 1] == 1)) end--;
    int64_t kept = node_size(old), reduced = node_size(x) / kept,
            after = shape_span(x->shape, end, x->shape.rank);
    bool adjacent = shape_span(x->shape, first, end) == reduced;

    if (kept == 1) return reduce_everything(l, op, x);
    if (adjacent && after == 1) return reduce_rows(l, op, x, kept, reduced);
    if (adjacent && after == kept) return reduce_columns(l, op, x, reduced, kept, true);
    if (after < FEWEST_COLUMNS) return reduce_rows(l, op, reorder(l, x, ~axes), kept, reduced);
    if (!adjacent || reduced > LONGEST_MIDDLE)
        return reduce_columns(l, op, reorder(l, x, axes), reduced, kept, true);
    return ir_reduce_blocks(&l->r.b, op, ir_reshape(&l->r.b, x, SHAPE(node_size(x) / after, after)), reduced);
}

// Concatenation

// Whether each axis of `fine` lies within one axis of `coarse`.
static bool refines(Shape fine, Shape coarse) {
    for (int i = 0, j = 0; i < coarse.rank; i++) {
        while (j < fine.rank && shape_span(fine, 0, j) < shape_span(coarse, 0, i)) j++;
        if (shape_span(fine, 0, j) != shape_span(coarse, 0, i)) return false;
    }
    return true;
}

// Attention and inner cats can write into any strides, provided that nothing else reads the value.
static bool writes_anywhere(const Legalizer *l, const Node *part) {
    const Node *base = part->op == &op_reshape ? part->in[0] : part;
    OpKind kind = base->op->kind;
    if ((kind == KIND_RESULT ? base->in[0] : base)->op == &op_gemm) return false;
    return (kind == KIND_CAT || kind == KIND_LIBRARY || kind == KIND_RESULT) && l->r.uses[part->id] == 1 &&
           l->r.uses[base->id] == 1 && refines(base->shape, part->shape);
}

static Node *legalize_node(Rewriter *r, const Node *old, Node **in) {
    Legalizer *l = (Legalizer *)r;
    switch (old->op->kind) {
    case KIND_VIEW: return emit_view(l, old, in[0]);
    case KIND_REDUCE: return ir_reshape(&r->b, legalize_reduction(l, old, in[0]), old->shape);
    case KIND_GATHER: in[0] = addressable(l, in[0], all_axes(in[0])); break;
    case KIND_SCATTER:
        if (!writes_cache(old) && (in[0]->op != &op_gemm || r->uses[old->in[0]->id] > 1))
            in[0] = copy(l, in[0]);
        break;
    case KIND_MATMUL:
        for (int i = 0; i < old->count; i++)
            in[i] = addressable(l, in[i], last_axis(old) | last_axis(old) >> 1);
        break;
    case KIND_LIBRARY:
        if (old->op == &op_gemm) return legalize_gemm(l, old, in);
        for (int i = 0; i < old->count; i++)
            if (in[i]->op != &op_full || in[i]->shape.rank) in[i] = addressable(l, in[i], all_axes(in[i]));
        break;
    case KIND_COLLECTIVE: in[0] = dense(l, in[0]); break;
    case KIND_CAT:
        for (int i = 0; i < old->count; i++)
            if (!writes_anywhere(l, old->in[i])) in[i] = copy(l, in[i]);
        break;
    default: break;
    }
    return emit_like(&r->b, old, in);
}

static void legalize_root(Legalizer *l, Root root) {
    l->r.b.origin = root.value->origin;
    l->r.b.phase = root.kind == ROOT_UPDATE ? PHASE_UPDATE : root.value->phase;
    bool empty = !node_size(root.value);
    if (empty && root.kind == ROOT_UPDATE) return;
    const View *value = view(l, root.value);
    bool in_place = writes_cache(root.value) ||
                    (root.value->op->kind == KIND_POINTWISE && root.value->phase == PHASE_UPDATE);
    bool storable = root.kind == ROOT_UPDATE ? in_place : value->base->count && view_is_whole(value);
    if (!empty && !storable) root.value = copy(l, root.value);
    graph_add_root(l->r.b.graph, root);
}

Graph *legalize(const Graph *graph, const PassContext *context) {
    Legalizer l = {rewriter_new(graph, context->error), .cuda = context->cuda};
    l.views = (Views){l.r.b.graph, &l.r.scratch};
    // Taking a further result of a library op does not read its first. One use must remain, to keep it live.
    for (int id = 0; id < graph->nodes.count; id++) {
        const Node *node = graph->nodes.items[id];
        if (node->op == &op_result && l.r.uses[id] && l.r.uses[node->in[0]->id] > 1)
            l.r.uses[node->in[0]->id]--;
    }
    rewrite_nodes(&l.r, legalize_node);
    for (int i = 0; i < graph->roots.count; i++) legalize_root(&l, rewritten_root(&l.r, i));
    return rewriter_finish(&l.r);
}
