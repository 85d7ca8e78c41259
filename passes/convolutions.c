// Decides how each convolution is computed.
#include "ir/ops/convolve.h"
#include "passes/pipeline.h"

// These fix the order of summation, so they must not depend on the machine.
enum { MOST_CPU_PIECES = 32, MOST_GPU_PIECES = 1024, FEWEST_TERMS = 256 };

typedef struct {
    Rewriter r; // first, so that the rule can reach the rest
    const TargetTraits *target;
} Planner;

// A weight's gradient is a few very long sums, so it is cut into pieces that threads can share. Their results
// stay small beside the operands.
static int64_t count_pieces(const Planner *p, const Node *node, int64_t terms) {
    int64_t affordable = (node_size(node->in[0]) + node_size(node->in[1])) / (8 * node_size(node));
    int64_t most = p->target->is_accelerator ? MOST_GPU_PIECES : MOST_CPU_PIECES;
    int64_t pieces = 1;
    while (2 * pieces <= min64(min64(most, affordable), terms / FEWEST_TERMS)) pieces *= 2;
    return pieces;
}

static Node *sum_of_pieces(Builder *b, Node *pieces, Shape shape) {
    pieces = ir_reshape(b, pieces, SHAPE(node_size(pieces) / shape_size(shape), shape_size(shape)));
    return ir_reshape(b, ir_sum(b, pieces, axis_bit(0)), shape);
}

// As patches are, and any kernel of one tap.
static bool is_plain_product(const Convolution *c) {
    const WindowAxis *axis = &c->axes[0];
    return c->groups == 1 && c->axis_count == 1 && axis->positions == 1 && axis->taps == 1 &&
           axis->windows == 1 && !axis->padding;
}

// A matmul has an epilogue, and on CUDA a library. But a CPU's takes a long sum on one thread, and packs it.
static bool suits_matmul(const Planner *p, const Node *node, const Convolution *c) {
    bool is_long_sum =
        c->result == CONV_WEIGHTS && node->in[0]->dtype == F32 && count_pieces(p, node, c->batch) > 1;
    return is_plain_product(c) && (p->target->multiplies_by_library || !is_long_sum);
}

static Node *as_matmul(Builder *b, const Convolution *c, Node *const *in) {
    Shape image = SHAPE(c->batch, c->inputs), weights = SHAPE(c->outputs, c->inputs),
          response = SHAPE(c->batch, c->outputs);
    if (c->result == CONV_RESPONSE)
        return ir_matmul(b, ir_reshape(b, in[0], image), ir_mt(b, ir_reshape(b, in[1], weights)));
    if (c->result == CONV_IMAGE)
        return ir_matmul(b, ir_reshape(b, in[1], response), ir_reshape(b, in[0], weights));
    return ir_matmul(b, ir_mt(b, ir_reshape(b, in[1], response)), ir_reshape(b, in[0], image));
}

static Node *plan_convolution(Rewriter *r, const Node *old, Node **in) {
    const Planner *p = (Planner *)r;
    if (!is_convolution(old) || !node_size(old) || !node_size(in[0])) return emit_like(&r->b, old, in);
    Convolution c = convolution_of(old);
    if (suits_matmul(p, old, &c)) return ir_reshape(&r->b, as_matmul(&r->b, &c, in), old->shape);
    if (c.result != CONV_WEIGHTS) {
        c.has_epilogue = is_depthwise(&c) && !p->target->is_accelerator;
        return ir_convolve(&r->b, &c, in[0], in[1]);
    }
    c.pieces = count_pieces(p, old, c.batch * convolution_extent(&c, CONV_RESPONSE));
    return sum_of_pieces(&r->b, ir_convolve(&r->b, &c, in[0], in[1]), old->shape);
}

Graph *plan_convolutions(const Graph *graph, const PassContext *context) {
    Planner p = {rewriter_new(graph, context->error), traits_of(context)};
    rewrite_nodes(&p.r, plan_convolution);
    rewrite_roots(&p.r);
    return rewriter_finish(&p.r);
}
