// Mixed precision. Matmuls and attention take narrow operands and accumulate in f32; everything else stays
// f32.
//
// A product is rounded too, so that whatever the backward pass keeps of it is narrow. Since this runs before
// autodiff, the backward products follow suit, while a parameter's gradient is never rounded.
#include "ir/ops/experts.h"
#include "ir/ops/fp8.h"
#include "ir/ops/recurrence.h"
#include "passes/pipeline.h"

enum { FROM_INPUT = 1, FROM_PARAM = 2, AFTER_PRODUCT = 4, BEFORE_PRODUCT = 8 };

typedef struct {
    Rewriter r; // first, so that the rule can reach the rest
    DType dtype;
    uint8_t *lineage; // by old id; only for FP8
} Autocaster;

// Dead nodes count too, so that a value does not depend on which results are asked for.
static uint8_t *find_lineage(Rewriter *r) {
    const Nodes nodes = r->from->nodes;
    uint8_t *lineage = NEW_ARRAY(&r->scratch, uint8_t, nodes.count);
    for (int id = 0; id < nodes.count; id++) {
        const Node *node = nodes.items[id];
        lineage[id] = node->op == &op_input ? FROM_INPUT : node->op == &op_param ? FROM_PARAM : 0;
        for (int i = 0; i < node->count; i++)
            lineage[id] |= lineage[node->in[i]->id] | (node->in[i]->op->narrow_operands ? AFTER_PRODUCT : 0);
    }
    for (int id = nodes.count - 1; id >= 0; id--) {
        const Node *node = nodes.items[id];
        bool leads_on = node->op->narrow_operands || lineage[id] & BEFORE_PRODUCT;
        for (int i = 0; leads_on && i < node->count; i++) lineage[node->in[i]->id] |= BEFORE_PRODUCT;
    }
    return lineage;
}

static bool is_weight(const Autocaster *a, const Node *x) {
    return (a->lineage[x->id] & (FROM_INPUT | FROM_PARAM)) == FROM_PARAM;
}

// A linear layer does, unless it is so narrow that most of it would be padding, or is the model's head, whose
// errors would go straight into the loss.
static bool takes_fp8(const Autocaster *a, const Node *node) {
    if (!a->lineage || node->op != &op_matmul || node->shape.rank != 2 || node->origin.precision)
        return false;
    const Node *weight = node->in[is_weight(a, node->in[1]) ? 1 : 0];
    bool is_head = (a->lineage[node->id] & (AFTER_PRODUCT | BEFORE_PRODUCT)) == AFTER_PRODUCT;
    return is_weight(a, weight) && !is_head &&
           min64(weight->shape.dims[0], weight->shape.dims[1]) >= FP8_MULTIPLE;
}

static Node *autocast_node(Rewriter *r, const Node *old, Node **in) {
    const Autocaster *a = (Autocaster *)r;
    Builder *b = &r->b;
    DType dtype = old->origin.precision ? old->origin.precision : a->dtype;
    if (!old->op->narrow_operands || !dtype_is_half(dtype)) return emit_like(b, old, in);
    for (int i = 0; i < old->op->narrow_operands; i++) in[i] = ir_convert(b, in[i], dtype);
    if (is_recurrence(old)) return emit_like(b, old, in); // whose states stay f32 from step to step
    if (sums_choices(old)) return emit_like(b, old, in);  // which no backward pass keeps
    Node *product = takes_fp8(a, old) ? ir_fp8_matmul(b, in[0], in[1]) : emit_like(b, old, in);
    return ir_convert(b, ir_convert(b, product, dtype), F32);
}

Graph *autocast(const Graph *graph, const PassContext *context) {
    Autocaster a = {rewriter_new(graph, context->error), context->autocast};
    if (context->fp8) a.lineage = find_lineage(&a.r);
    rewrite_nodes(&a.r, autocast_node);
    rewrite_roots(&a.r);
    return rewriter_finish(&a.r);
}
