// Fuses masks into attention. A causal band or a window becomes an attribute. What remains of the bias is
// rebuilt in the shape of the scores, over strided leaves, so that it floats into the kernel. If it may hide
// whole blocks, a table of them is computed first; layers that have one mask share it, as any equal nodes do.
#include "passes/masks/mask.h"
#include "passes/pipeline.h"

typedef struct {
    Rewriter *r;
    const Mask *mask;
    Shape shape;  // of the scores, or with one example or head standing for all
    Node **built; // by term
} Rebuilder;

static Node *rebuild(Rebuilder *m, int index);

// An axis of the scores that the table is the same along can be the one that is indexed.
static Node *rebuild_gather(Rebuilder *m, const Term *gather) {
    Builder *b = &m->r->b;
    const Term *table = &m->mask->terms.items[gather->in[0]];
    Node *x = m->r->map[gather->node->in[0]->id];
    if (is_generated(x->base)) x = ir_unary(b, &op_copy, x);
    Access access = table->access;
    int axis = BY_KEY;
    while (access.steps[axis]) axis--;
    access.steps[axis] = gather->stride;
    Shape shape = shape_with(m->shape, axis, x->shape.dims[node_axis(gather->node)]);
    return ir_gather(b, ir_strided(b, x, shape, access.steps, access.first), rebuild(m, gather->in[1]), axis);
}

static Node *rebuild_term(Rebuilder *m, const Term *term) {
    Builder *b = &m->r->b;
    const Node *node = term->node;
    if (node->op->kind == KIND_FULL) return ir_full_scalar(b, m->shape, node->dtype, full_value(node));
    if (!is_step(term))
        return ir_strided(b, m->r->map[node->id], m->shape, term->access.steps, term->access.first);
    if (node->op == &op_check_index) return ir_cast(b, rebuild(m, term->in[1]), I32);
    if (node->op->kind == KIND_GATHER) return rebuild_gather(m, term);
    Node *in[3];
    for (int i = 0; i < term->count; i++) in[i] = rebuild(m, term->in[i]);
    return emit_like(b, node, in);
}

static Node *rebuild(Rebuilder *m, int index) {
    if (!m->built[index]) m->built[index] = rebuild_term(m, &m->mask->terms.items[index]);
    return m->built[index];
}

static Node *rebuild_bias(Rewriter *r, const Mask *mask, Shape shape) {
    Rebuilder m = {r, mask, shape, NEW_ARRAY(&r->scratch, Node *, mask->terms.count)};
    return rebuild(&m, mask->terms.count - 1);
}

static bool varies_along(const Mask *mask, int coordinate) {
    for (const Term *term = mask->terms.items; term < END_OF(mask->terms); term++)
        if (term->node->op->kind != KIND_FULL && !is_step(term) && term->access.steps[coordinate])
            return true;
    return false;
}

static Node *find_blocks(Rewriter *r, const Mask *mask, Band band) {
    Builder *b = &r->b;
    Shape shape = mask->scores;
    for (int c = BY_EXAMPLE; c <= BY_HEAD; c++)
        if (!varies_along(mask, c)) shape.dims[c] = 1;
    Node *table =
        emit(b, (Call){&op_mask_blocks, OPERANDS(rebuild_bias(r, mask, shape)),
                       ATTRS(int_attr(band.causal), int_attr(band.window), number_attr(band.hiding))});
    return ir_broadcast(b, table,
                        SHAPE(mask->scores.dims[BY_EXAMPLE], mask->scores.dims[BY_HEAD],
                              table->shape.dims[BY_QUERY], table->shape.dims[BY_KEY]));
}

// The queries of a cache are not at their own numbers, so nothing is proved about those.
static Node *fuse_mask(Rewriter *r, const Node *old, Node **in) {
    Builder *b = &r->b;
    if (old->op->library.launch != LAUNCH_AS_ATTENTION || is_absent(old->in[FLASH_BIAS]))
        return emit_like(b, old, in);
    Mask mask = read_fusable_mask(old->in[FLASH_BIAS], &r->scratch);
    if (old->op == &op_cached_attention) {
        in[FLASH_BIAS] = rebuild_bias(r, &mask, mask.scores);
        return emit_like(b, old, in);
    }
    Band band = find_band(&mask, old->attrs[FLASH_CAUSAL].i);
    if (wants_blocks(&mask, band)) in[FLASH_BLOCKS] = find_blocks(r, &mask, band);
    in[FLASH_BIAS] = band.is_all ? ir_absent(b, F32) : rebuild_bias(r, &mask, mask.scores);
    Node banded = node_with_attr(old, FLASH_CAUSAL, int_attr(band.causal), &r->scratch);
    if (band.window) banded = node_with_attr(&banded, FLASH_WINDOW, int_attr(band.window), &r->scratch);
    return emit_like(b, &banded, in);
}

// Blocks are skipped, so an index in a mask is checked beforehand, unless it cannot be wrong.
Mask read_fusable_mask(const Node *bias, Arena *arena) {
    Mask mask = read_mask(bias, NULL, arena);
    for (int t = 0; t < mask.terms.count; t++) {
        Term *term = &mask.terms.items[t];
        if (term->node->op != &op_check_index || !is_step(term) || is_proved_in_range(&mask, t)) continue;
        term->count = 0;
        term->why_leaf = "an index may be out of range, which a clamp would rule out";
    }
    return mask;
}

Graph *fuse_masks(const Graph *graph, const PassContext *context) {
    Rewriter r = rewriter_new(graph, context->error);
    rewrite_nodes(&r, fuse_mask);
    rewrite_roots(&r);
    return rewriter_finish(&r);
}
