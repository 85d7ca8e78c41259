// Turns a causal model's forward pass into a step that takes a few positions, and keeps what later ones need.
//
// The graph is lowered at the longest length. Positions are then followed from the tokens as a factor, by the
// rules that sharding uses, and everything that has them shrinks to a window. Where such a value meets one
// that does not depend on the tokens, such as rope's angles or a table of positions, the window is picked
// from it.
#include "ir/ops/gated.h"
#include "ir/ops/generation.h"
#include "ir/ops/recurrence.h"
#include "passes/decode/decoder.h"

static Node *emit_in_window(Decoder *d, const Node *old, Node **in) {
    Builder *b = &d->r.b;
    Factors f = d->factors[old->id];
    Shape shape = in_window(d, old->shape, f);
    if (old->op->resize) return old->op->resize(b, old, in, shape);
    if (old->op == &op_check_index) return ir_check_index(b, in[1], old->attrs[CHECK_BOUND].i);
    if (old->op != &op_slice || node_axis(old) != f.of[TIME].axis) return emit_like(b, old, in);
    int64_t start = old->attrs[SLICE_START].i / d->capacity * d->window.length;
    return ir_slice(b, in[0], node_axis(old), start, start + shape.dims[node_axis(old)]);
}

static Node *narrow_to_window(Decoder *d, const Node *old, Node **in, int slot) {
    Division by[FACTORS] = {0};
    for (int factor = 0; factor < FACTORS; factor++) {
        Split split = d->factors[old->in[slot]->id].of[factor];
        if (split.over && !(divide(old, slot, split, &d->r.scratch, &by[factor]) && is_split(by[factor].out)))
            return refuse_mixing(d, factor);
        d->factors[old->id].of[factor] = by[factor].out.split;
    }
    for (int i = 0; i < old->count; i++)
        in[i] = operand_with(d, old->in[i],
                             (Factors){{spread_at(&by[TIME], i).split, spread_at(&by[EXAMPLES], i).split}});
    return builder_failed(&d->r.b) ? &d->r.b.placeholder : emit_in_window(d, old, in);
}

static Node *decode_node(Rewriter *r, const Node *old, Node **in) {
    Decoder *d = (Decoder *)r;
    if (builder_failed(&r->b) || !d->is_needed[old->id]) return &r->b.placeholder;
    if (old->op == &op_input && old->attrs[SOURCE_VALUE].i != d->window.tokens)
        return reject(
            &r->b, "cannot generate from this model, because its logits need this input besides the tokens");
    if (old->op == &op_input) {
        d->factors[old->id] = on_axes(d, 0, 1);
        return ir_stored(&r->b, &op_input, d->window.tokens,
                         (TensorSpec){old->name, old->dtype, d->positions->shape});
    }
    if (old->op == &op_gated_chunks) return resume_gated_chunks(d, old, in);
    if (old->op == &op_causal_taps) return resume_causal_taps(d, old, in);
    if (old->op == &op_recurrence) return resume_recurrence(d, old, in);
    int slot = 0;
    while (slot < old->count && !has_time(d, old->in[slot])) slot++;
    if (slot == old->count) return emit_like(&r->b, old, in);
    return old->op == &op_flash_attention ? attend_to_cache(d, old) : narrow_to_window(d, old, in, slot);
}

static Node *input_or_absent(Builder *b, const Signature *signature, const char *name) {
    int index = signature_find_input(signature, name);
    return index < 0 ? ir_absent(b, I32)
                     : ir_stored(b, &op_input, index, signature->inputs.items[index].tensor);
}

static void add_samples(Builder *b, const Signature *signature, Node *logits) {
    Node *rates = input_or_absent(b, signature, RATES_INPUT),
         *draws = input_or_absent(b, signature, DRAWS_INPUT),
         *seen = input_or_absent(b, signature, SEEN_INPUT);
    Node *tokens = emit(b, (Call){&op_sample, OPERANDS(logits, rates, draws, seen)});
    graph_add_root(b->graph, (Root){ROOT_RESULT, "tokens", tokens});
    graph_add_root(b->graph, (Root){ROOT_RESULT, "logprobs", ir_result(b, tokens, 1)});
}

// The logits become [examples, vocabulary], or what is sampled from them.
static void add_results(Decoder *d, const Signature *signature) {
    Builder *b = &d->r.b;
    const Node *old = d->r.from->roots.items[0].value;
    Root root = rewritten_root(&d->r, 0);
    int64_t vocabulary = shape_last(old->shape);
    b->origin = old->origin;
    if (!has_time(d, old) || node_size(old) != d->examples * d->capacity * vocabulary ||
        old->shape.rank < 2 || d->factors[old->id].of[TIME].axis == old->shape.rank - 1) {
        reject(b, "to generate, the logits must depend on the tokens, and be [batch, positions, vocabulary]");
    } else if (d->window.length == 1) {
        root.value = ir_reshape(b, ir_cast(b, root.value, F32), SHAPE(d->examples, vocabulary));
        if (signature_find_input(signature, DRAWS_INPUT) < 0)
            graph_add_root(b->graph, root);
        else
            add_samples(b, signature, root.value);
    }
}

Graph *decode(const Graph *whole, const PassContext *context) {
    Graph *graph = expand_mixing_ops(whole, context);
    if (!graph) return NULL;
    Window window = context->window;
    const InputSpec *inputs = context->signature->inputs.items;
    Shape tokens = inputs[window.tokens].tensor.shape;
    Decoder d = {rewriter_new(graph, context->error), window, context->autocast, .examples = tokens.dims[0],
                 .capacity = tokens.dims[1]};
    Builder *b = &d.r.b;
    d.factors = NEW_ARRAY(&d.r.scratch, Factors, graph->nodes.count);
    Node *given = ir_stored(b, &op_input, window.positions, inputs[window.positions].tensor);
    d.is_token = ir_from(b, 0, &op_le, given);
    d.positions = ir_with(b, &op_maximum, given, 0);
    d.cached = NEW_ARRAY(&d.r.scratch, Node *, graph->nodes.count);
    read_masks(&d);
    rewrite_nodes(&d.r, decode_node);
    if (!builder_failed(b)) add_results(&d, context->signature);
    graph_free(graph);
    return rewriter_finish(&d.r);
}
