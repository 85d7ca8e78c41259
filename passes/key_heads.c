// Under --cp, ranks share out attention by its key heads. Where there are too few for even shares, this
// repeats them, so that the query heads of one group can go to several ranks.
#include "ir/build.h"
#include "ir/ops/attention.h"
#include "passes/pipeline.h"

typedef struct {
    Rewriter r; // first, so that the rule can reach the rest
    Mesh mesh;
} Repeater;

// The fewest with which the busiest rank has the fewest query heads.
static int64_t count_repeats(int64_t key_heads, int64_t group, int ranks) {
    int64_t best = 1;
    for (int64_t repeats = 2; repeats <= group; repeats++)
        if (group % repeats == 0 &&
            ceil_div(key_heads * repeats, ranks) * best < ceil_div(key_heads * best, ranks) * repeats)
            best = repeats;
    return best;
}

static Node *repeat_heads(Builder *b, Node *x, int64_t repeats) {
    Node *apart = ir_reshape(b, x, shape_insert(x->shape, SIZE, 1));
    return ir_reshape(b, ir_broadcast(b, apart, shape_insert(x->shape, SIZE, repeats)),
                      shape_with(x->shape, HEADS, x->shape.dims[HEADS] * repeats));
}

static Node *repeat_for_ranks(Rewriter *r, const Node *old, Node **in) {
    Mesh mesh = ((Repeater *)r)->mesh;
    int tp = peers_count(mesh, PEERS_TP);
    int64_t key_heads = old->op == &op_flash_attention ? in[FLASH_K]->shape.dims[HEADS] : 1;
    if (key_heads > 1 && key_heads % tp == 0) {
        int64_t repeats =
            count_repeats(key_heads / tp, old->shape.dims[HEADS] / key_heads, peers_count(mesh, PEERS_CP));
        for (int i = FLASH_K; repeats > 1 && i <= FLASH_V; i++) in[i] = repeat_heads(&r->b, in[i], repeats);
    }
    return emit_like(&r->b, old, in);
}

Graph *repeat_key_heads(const Graph *graph, const PassContext *context) {
    Repeater repeater = {rewriter_new(graph, context->error), context->signature->mesh};
    rewrite_nodes(&repeater.r, repeat_for_ranks);
    rewrite_roots(&repeater.r);
    return rewriter_finish(&repeater.r);
}
