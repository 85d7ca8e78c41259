// Brings every node into a form that a kernel can run. Afterwards:
// - every view is expressible as strides, and so is every operand that a kernel indexes by axis;
// - a reduction is over the rows or the columns of a matrix, in pieces that divide well among threads;
// - each part of a cat, and the base of a scatter, is a value that can be computed straight into place;
// - what enters or leaves a loop is dense, and each carry starts in memory of its own;
// - each root is a whole computed value.
// Where needed, a `copy` makes it so. Fusion usually turns that into one more store.
#include "ir/build.h"
#include "passes/pipeline.h"

// These fix the order of summation, so they must not depend on the machine.
enum {
    LONGEST_ROW = 1 << 17,      // a longer reduction is split, for parallelism and accuracy,
    ROW_PIECE = 1 << 13,        // into pieces of about this length,
    BUSY_ROWS = 128,            // unless a GPU has this many rows to keep it busy,
    LONGEST_BUSY_ROW = 1 << 19, // and they are no longer than the largest vocabularies
    SHORTEST_BLOCK = 32,        // rows summed into one row of column partials
    LONGEST_BLOCK = 1024,       // since a block is summed serially, and a longer one would drift
    LONGEST_MIDDLE = 1024,      // a longer reduction between kept axes is moved to the front first
    FEWEST_COLUMNS = 8,         // narrower than this, a column reduction wastes its vectors
    LONGEST_SCATTER = 1 << 13,  // a longer one is summed in pieces, for the same reason as a block
    SPARE_ELEMENTS = 1 << 22,   // that the pieces' sums may always take
};

typedef struct {
    Rewriter r; // first, so that a rule can reach the rest
    Views views;
    const TargetTraits *target;
} Legalizer;

// No kernel writes blocks.
static Node *copy(Legalizer *l, Node *x) {
    return ir_unary(&l->r.b, &op_copy, ir_cast(&l->r.b, x, dtype_unpacked(x->dtype)));
}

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
    if (x->op->kind == KIND_FULL)
        return ir_broadcast(b, copy(l, ir_full_scalar(b, SCALAR_SHAPE, x->dtype, full_value(x))), x->shape);
    Layout split[MAX_RANK];
    if (view(l, x)->base->op->kind == KIND_IOTA || !layout_split(&view(l, x)->layout, x->shape, split))
        return copy(l, x);
    for (int i = 0; i < x->shape.rank; i++)
        if (axes & axis_bit(i) && split[i].count > 1) return copy(l, x);
    return x;
}

// A library cannot widen a weight as it reads it. Each use gets a wide copy of its own, just in time, or all
// the weights would be alive in that form from the forward pass to the backward one.
static Node *widened_afresh(Legalizer *l, Node *x) {
    Node *base = beneath_views(x);
    bool widens =
        base->op == &op_cast && base->in[0]->op == &op_param && node_bytes(base) > node_bytes(base->in[0]);
    return widens ? viewed_like(&l->r.b, x, ir_pin(&l->r.b, copy(l, base), true)) : x;
}

// A library takes matrices whose rows or columns are contiguous and apart, with one stride between matrices.
static Node *library_matrix(Legalizer *l, Node *x) {
    Shape shape = SHAPE(shape_span(x->shape, 0, x->shape.rank - 2), x->shape.dims[x->shape.rank - 2],
                        shape_last(x->shape));
    x = widened_afresh(l, x);
    const View *stored = view(l, x);
    bool in_memory = !is_generated(stored->base);
    return in_memory && layout_as_gemm_operand(&stored->layout, shape, &(struct GemmOperand){0}) ? x
                                                                                                 : copy(l, x);
}

static Node *dense(Legalizer *l, Node *x) {
    const View *stored = view(l, x);
    return view_is_whole(stored) && !is_generated(stored->base) ? x : copy(l, x);
}

static Node *library_operand(Legalizer *l, Node *x, Arrangement arrangement) {
    if (is_absent(x)) return x;
    if (arrangement == ANY_STRIDES) return addressable(l, x, all_axes(x));
    return arrangement == DENSE ? dense(l, x) : library_matrix(l, x);
}

// What a scatter sends may be padded where it lies, which a variable cannot be.
static Node *collective_operand(Legalizer *l, const Node *collective, Node *x) {
    bool is_stored = view(l, x)->base->op->kind == KIND_STORED;
    return is_stored && collective_of(collective).kind == REDUCE_SCATTER ? copy(l, x) : dense(l, x);
}

// Reductions

static Node *reduce_columns(Legalizer *l, const Op *op, Node *x, int64_t rows, int64_t columns, bool finish) {
    int64_t block = SHORTEST_BLOCK;
    while (block * l->target->most_column_blocks < rows && block < LONGEST_BLOCK) block *= 2;
    if (rows <= 2 * block) block = rows;
    x = ir_reduce_blocks(&l->r.b, op, ir_reshape(&l->r.b, x, SHAPE(rows, columns)), block);
    if (!finish || block == rows) return x;
    int64_t partials = x->shape.dims[0];
    return partials > LONGEST_BLOCK ? reduce_columns(l, op, x, partials, columns, true)
                                    : ir_reduce_blocks(&l->r.b, op, x, partials);
}

static Node *reduce_rows(Legalizer *l, const Op *op, Node *x, int64_t rows, int64_t columns) {
    Builder *b = &l->r.b;
    x = ir_reshape(b, x, SHAPE(rows, columns));
    bool rows_suffice = l->target->is_accelerator && rows >= BUSY_ROWS && columns <= LONGEST_BUSY_ROW;
    if (columns <= LONGEST_ROW || rows_suffice) return ir_reduce(b, op, x, axis_bit(1));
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
    if (!l->target->multiplies_by_library && rows > 2 * (int64_t)SHORTEST_BLOCK &&
        columns >= 4 * (int64_t)FEWEST_COLUMNS)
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

// Scatter-add

// Each piece needs a whole set of sums, so there are no more than take the memory that the values would.
static int64_t scatter_pieces(const Node *scatter) {
    const Node *index = scatter->in[1];
    int64_t length = index->shape.dims[node_axis(scatter)];
    if (length <= LONGEST_SCATTER || scatter->op != &op_scatter_add || scatter->dtype != F32) return 1;
    int64_t room = min64(max64(node_size(index), SPARE_ELEMENTS), INT32_MAX);
    return min64(ceil_div(length, LONGEST_BLOCK), room / node_size(scatter));
}

// The pieces' sums lie end to end along the axis, and each index is moved to its own piece's.
static Node *scatter_in_pieces(Legalizer *l, const Node *old, Node **in, int64_t pieces) {
    Builder *b = &l->r.b;
    int axis = node_axis(old);
    int64_t size = old->shape.dims[axis], length = in[1]->shape.dims[axis];
    Node *place = ir_cast(b, ir_coordinates(b, in[1]->shape, axis), F32);
    Node *piece = ir_cast(b, ir_scale(b, place, (double)pieces / (double)length), I32);
    piece = ir_with(b, &op_minimum, piece, pieces - 1);
    Node *index = ir_add(b, in[1], ir_with(b, &op_mul, piece, size));
    Node *zeros = copy(l, ir_full(b, shape_with(old->shape, axis, pieces * size), F32, 0));
    Node *sums = ir_scatter_add(b, zeros, index, in[2], axis);
    sums = ir_reshape(
        b, sums,
        SHAPE(shape_span(old->shape, 0, axis), pieces, shape_span(old->shape, axis, old->shape.rank)));
    Node *total = ir_reshape(b, legalize_reduction(l, ir_sum(b, sums, axis_bit(1)), sums), old->shape);
    return is_full_of(in[0], 0) ? total : ir_add(b, in[0], total);
}

// Whether the base needs no copy. One of a library's dense result could not fuse into what makes it.
static bool scatters_in_place(const Legalizer *l, const Node *old, const Node *base) {
    return writes_cache(old) || (arrangement_of(base->op, RESULT) == DENSE &&
                                 l->r.uses[old->in[0]->id] == 1 && base->section == old->section);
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

// Most library ops and inner cats can write into any strides, provided that nothing else reads the value.
static bool writes_anywhere(const Legalizer *l, const Node *cat, const Node *part) {
    const Node *base = part->op == &op_reshape ? part->in[0] : part;
    OpKind kind = base->op->kind;
    const Op *writer = (kind == KIND_RESULT ? base->in[0] : base)->op;
    if (arrangement_of(writer, RESULT) != ANY_STRIDES || base->section != cat->section) return false;
    return (kind == KIND_CAT || kind == KIND_LIBRARY || kind == KIND_RESULT) && l->r.uses[part->id] == 1 &&
           l->r.uses[base->id] == 1 && refines(base->shape, part->shape);
}

// Loops

static Node *copy_before_loop(Legalizer *l, Node *x) {
    l->r.b.section--;
    x = copy(l, x);
    l->r.b.section++;
    return x;
}

// The turns may leave the end of a tensor, as they do for a shorter last micro-batch.
static bool starts_densely(Legalizer *l, const Node *x) {
    const View *stored = view(l, x);
    Layout layout = layout_dense(node_size(x));
    return !is_generated(stored->base) && layout_equal(&stored->layout, &layout);
}

// One carry may be another's next value, and is then copied before either changes.
static Node *legalize_loop_op(Legalizer *l, const Node *old, Node **in) {
    Node **value = &in[old->count - 1];
    if (old->op == &op_carry || (old->op == &op_part && !starts_densely(l, *value)))
        *value = copy_before_loop(l, *value);
    else if (leaves_loop(old))
        *value = old->op == &op_next && view(l, *value)->base->op == &op_carry ? copy(l, *value)
                                                                               : dense(l, *value);
    return emit_like(&l->r.b, old, in);
}

static Node *legalize_node(Rewriter *r, const Node *old, Node **in) {
    Legalizer *l = (Legalizer *)r;
    switch (old->op->kind) {
    case KIND_VIEW: return emit_view(l, old, in[0]);
    case KIND_REDUCE: return ir_reshape(&r->b, legalize_reduction(l, old, in[0]), old->shape);
    case KIND_GATHER: in[0] = addressable(l, in[0], all_axes(in[0])); break;
    case KIND_SCATTER:
        if (scatter_pieces(old) > 1) return scatter_in_pieces(l, old, in, scatter_pieces(old));
        if (!scatters_in_place(l, old, in[0])) in[0] = copy(l, in[0]);
        break;
    case KIND_MATMUL:
        for (int i = 0; i < old->count; i++)
            in[i] = addressable(l, in[i], last_axis(old) | last_axis(old) >> 1);
        break;
    case KIND_LIBRARY:
        for (int i = 0; i < old->count; i++)
            if (!is_mask_operand(old, i)) in[i] = library_operand(l, in[i], arrangement_of(old->op, i));
        break;
    case KIND_LOOP: return legalize_loop_op(l, old, in);
    case KIND_COLLECTIVE: in[0] = collective_operand(l, old, in[0]); break;
    case KIND_CAT:
        for (int i = 0; i < old->count; i++)
            if (!writes_anywhere(l, old, old->in[i])) in[i] = copy(l, in[i]);
        break;
    default: break;
    }
    return emit_like(&r->b, old, in);
}

static void legalize_root(Legalizer *l, Root root) {
    l->r.b.origin = root.value->origin;
    l->r.b.in_chunk = false;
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
    Legalizer l = {rewriter_new(graph, context->error), .target = traits_of(context)};
    l.views = (Views){l.r.b.graph, &l.r.scratch};
    // Taking a further result of a library op does not read its first. One use must remain, to keep it live.
    for (int id = 0; id < graph->nodes.count; id++) {
        const Node *node = graph->nodes.items[id];
        if (node->op->kind == KIND_RESULT && l.r.uses[id] && l.r.uses[node->in[0]->id] > 1)
            l.r.uses[node->in[0]->id]--;
    }
    rewrite_nodes(&l.r, legalize_node);
    for (int i = 0; i < graph->roots.count; i++) legalize_root(&l, rewritten_root(&l.r, i));
    return rewriter_finish(&l.r);
}
