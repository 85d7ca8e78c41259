// For a CPU: gives each matmul the work that its packing and its tiles can do at no cost.
// - It rounds a weight for autocast as it packs it, so no step makes a narrow copy.
// - It adds a shallow product, such as an adapter's, while its own sums are in the nearest cache.
// - In generation, it may round its input as coarsely as its quantised weight, for faster instructions.
// It runs before decompose, while autocast's rounding can still be told from the model's.
#include <stdlib.h>

#include "ir/build.h"
#include "passes/pipeline.h"

enum {
    FARTHEST = 64,      // nodes between the two products, since the earlier one's operands wait for the later
    DEEPEST_SEARCH = 2, // additions to look through for a term
};

typedef struct {
    Rewriter r;           // first, so that the rule can reach the rest
    const Node **partner; // by old id: the product that it is added to
    DType coarse;         // the type of weight whose products are coarse, or NO_DTYPE
} Matcher;

static int64_t depth_of(const Node *product) { return shape_last(product->in[0]->shape); }

// A product that is a term of x and of nothing else, and that has no partner yet.
static const Node *lone_term(const Matcher *m, const Node *x, int additions) {
    while (m->r.uses[x->id] == 1 && (x->op == &op_reshape || x->op == &op_convert)) x = x->in[0];
    if (m->r.uses[x->id] != 1) return NULL;
    if (x->op == &op_matmul) return m->partner[x->id] ? NULL : x;
    if (x->op != &op_add || !additions) return NULL;
    const Node *last = lone_term(m, x->in[1], additions - 1);
    return last ? last : lone_term(m, x->in[0], additions - 1);
}

static bool has_one_type(const Node *product, DType dtype) {
    return product->in[0]->dtype == dtype && product->in[1]->dtype == dtype;
}

static bool can_fuse(const Node *x, const Node *y) {
    int64_t shallower = min64(depth_of(x), depth_of(y));
    bool alike = shape_equal(x->shape, y->shape) && has_one_type(x, y->in[0]->dtype) &&
                 has_one_type(y, x->in[0]->dtype);
    bool near = x->section == y->section && x->phase == y->phase && abs(x->id - y->id) <= FARTHEST;
    return alike && near && x->shape.rank == 2 && x->shape.dims[0] >= FEWEST_FUSED_ROWS && shallower > 0 &&
           shallower <= DEEPEST_FUSED_ADDEND;
}

static void find_partners(Matcher *m) {
    const Nodes nodes = m->r.from->nodes;
    for (int id = 0; id < nodes.count; id++) {
        const Node *sum = nodes.items[id];
        if (!m->r.uses[id] || sum->op != &op_add) continue;
        const Node *x = lone_term(m, sum->in[0], DEEPEST_SEARCH),
                   *y = lone_term(m, sum->in[1], DEEPEST_SEARCH);
        if (!x || !y || !can_fuse(x, y)) continue;
        m->partner[x->id] = y;
        m->partner[y->id] = x;
    }
}

// The weight that autocast rounded x from, viewed alike; or x itself.
static Node *unrounded(Builder *b, Node *x) {
    Node *base = beneath_views(x);
    if (base->op != &op_convert || !dtype_is_half(base->dtype)) return x;
    const Node *source = is_widening(base->in[0]) ? base->in[0]->in[0] : base->in[0];
    return source->op == &op_param || dtype_has_blocks(source->dtype) ? viewed_like(b, x, base->in[0]) : x;
}

static DType stored_type(const Node *x) {
    const Node *base = beneath_views(x);
    return is_widening(base) || is_unpacking(base) ? base->in[0]->dtype : base->dtype;
}

static Node *fuse_product(Rewriter *r, const Node *old, Node **in) {
    const Node *partner = ((Matcher *)r)->partner[old->id];
    if (old->op != &op_matmul || !has_one_type(old, old->in[0]->dtype)) return emit_like(&r->b, old, in);
    if (partner && partner->id > old->id)
        return ir_like(&r->b, old, -0.0); // which simplify drops from its sum

    bool leads = !partner || depth_of(old) >= depth_of(partner);
    const Node *products[] = {leads ? old : partner, leads ? partner : old};
    Node *operands[2 * FUSED_ADDEND];
    int count = partner ? 2 * FUSED_ADDEND : FUSED_ADDEND;
    for (int i = 0; i < count; i++) operands[i] = unrounded(&r->b, r->map[products[i / 2]->in[i % 2]->id]);
    bool coarse = stored_type(operands[1]) == ((Matcher *)r)->coarse && old->origin.precision != F32;
    if (!partner && !coarse && operands[0] == in[0] && operands[1] == in[1]) return emit_like(&r->b, old, in);
    return emit(&r->b, (Call){&op_fused_matmul, count, operands,
                              ATTRS(int_attr(old->in[0]->dtype), int_attr(coarse))});
}

Graph *fuse_products(const Graph *graph, const PassContext *context) {
    Matcher m = {rewriter_new(graph, context->error)};
    m.partner = NEW_ARRAY(&m.r.scratch, const Node *, graph->nodes.count);
    if (context->window.length)
        m.coarse = context->signature->precision.frozen;
    else
        find_partners(&m);
    rewrite_nodes(&m.r, fuse_product);
    rewrite_roots(&m.r);
    return rewriter_finish(&m.r);
}
