// For CUDA: makes one product of the linear layers that share an input, such as q, k and v. With their
// weights joined, the backward pass too needs one product for the input's gradient and one for the weights'.
//
// Only weights that autocast narrows are joined, since they are copied anyway. It runs on one rank's graph,
// and never changes the order of its collectives.
#include "ir/ops/fp8.h"
#include "passes/cuda/operands.h"

enum {
    MOST_SIBLINGS = 8,
    MOST_PRODUCTS_BETWEEN = 4, // two siblings, as an adapter's are. A farther one would hold memory for long.
    ALIGNED_WIDTH = 8,         // so that each layer's share of a row starts at a multiple of 16 bytes
};

// One layer's nodes in the old graph.
typedef struct {
    const Node *param;
    const Node *product;         // by the weight: of the input, or in the backward pass of the gradient
    const Node *weight_gradient; // optional
    int gradient_side;           // the operand of that which is the layer's gradient; the first is transposed
    const Node *bias;            // optional: the vector that is added, or in the backward pass its gradient
    int64_t start, width;        // among the joined outputs
} Layer;

typedef struct {
    Layer layers[MOST_SIBLINGS];
    int count;
    bool all_biased;
    bool joins_weight_gradients;
} Siblings;

typedef struct Joiner Joiner;

// What stands in for an old node.
typedef struct {
    Node *(*make)(Joiner *j, const Siblings *siblings, const Layer *layer, const Node *old);
    const Siblings *siblings;
    const Layer *layer;
} Replacement;

struct Joiner {
    Rewriter r; // first, so that the rule can reach the rest
    Readers readers;
    Replacement *replacements; // this and the next two are by old id
    const Siblings **forward;  // of a parameter: the layers that it was last joined with
    bool *taken;               // of a product
};

// Operands

static bool is_padding(const Node *x) { return x->op == &op_cat && x->count == 2 && is_full_of(x->in[1], 0); }

// The parameter that x is a narrowed view of, here or gathered from its shards; or NULL.
static const Node *param_behind(const Node *x) {
    while (x->op->kind == KIND_VIEW || x->op->kind == KIND_COLLECTIVE || x->op->is_identity || is_padding(x))
        x = x->in[0];
    bool narrows = x->op == &op_convert && dtype_is_half(x->dtype) && x->in[0]->dtype == F32;
    return narrows && beneath_views(x->in[0])->op == &op_param ? beneath_views(x->in[0]) : NULL;
}

static bool multiplies_by_weight(const Joiner *j, const Node *node) {
    return j->r.uses[node->id] && !j->taken[node->id] && is_product(node) && node->shape.rank == 2 &&
           node_size(node) && node_size(node->in[0]) && node->in[0]->dtype == node->in[1]->dtype &&
           !node->in_chunk && param_behind(node->in[1]);
}

static bool is_forward(const Node *node) { return node->phase == PHASE_FORWARD || node->recomputed; }

// The layers' weights as one [depth, columns] operand, in the order that they are stored in.
static Node *joined_weights(Joiner *j, const Siblings *s, int axis) {
    Node *parts[MOST_SIBLINGS];
    for (int i = 0; i < s->count; i++) {
        Node *weight = rewrite_early(&j->r, s->layers[i].product->in[1]);
        parts[i] = without_transposes(weight);
    }
    bool transposed = is_transpose(s->layers[0].product->in[1]);
    Node *joined = ir_cat(&j->r.b, parts, s->count, transposed ? 1 - axis : axis);
    return transposed ? ir_mt(&j->r.b, joined) : joined;
}

// In the same formats, if it is in FP8.
static Node *product_like(Builder *b, const Node *product, Node *x, Node *y) {
    return emit_like(b, product, (Node *[]){x, y});
}

static Node *layer_part(Builder *b, Node *joined, int axis, const Layer *layer) {
    return ir_slice(b, joined, axis, layer->start, layer->start + layer->width);
}

// The forward pass

// Autocast rounds each product, and widens it again.
static const Node *rounded_product(const Joiner *j, const Node *product) {
    return only_reader(&j->readers, product, &op_convert);
}

static const Node *biased_product(const Joiner *j, const Node *product) {
    const Node *wide = only_reader(&j->readers, rounded_product(j, product), &op_convert);
    return wide ? only_reader(&j->readers, wide, &op_add) : NULL;
}

static Node *joined_biases(Joiner *j, const Siblings *s) {
    Node *parts[MOST_SIBLINGS];
    for (int i = 0; i < s->count; i++)
        parts[i] = ir_reshape(&j->r.b, rewrite_early(&j->r, s->layers[i].bias), SHAPE(s->layers[i].width));
    return ir_cat(&j->r.b, parts, s->count, 0);
}

static Node *output_of(Joiner *j, const Siblings *s, const Layer *layer, const Node *old) {
    Builder *b = &j->r.b;
    const Node *first = s->layers[0].product;
    builder_follow(b, first);
    Node *joined = product_like(b, first, j->r.map[first->in[0]->id], joined_weights(j, s, 1));
    joined = ir_convert(b, joined, first->in[0]->dtype);
    if (s->all_biased) joined = ir_add(b, ir_convert(b, joined, F32), joined_biases(j, s));
    builder_follow(b, old);
    return ir_reshape(b, layer_part(b, joined, 1, layer), old->shape);
}

static bool can_join(const Joiner *j, const Node *first, const Node *node) {
    if (!multiplies_by_weight(j, node) || !is_forward(node)) return false;
    const Node *rounded = rounded_product(j, node);
    return node->op == first->op && node->in[0] == first->in[0] && rounded &&
           rounded->dtype == node->in[0]->dtype && is_transpose(node->in[1]) == is_transpose(first->in[1]) &&
           node->origin.precision == first->origin.precision && shape_last(node->shape) % ALIGNED_WIDTH == 0;
}

static void add_layer(const Joiner *j, Siblings *s, const Node *product) {
    const Layer *last = s->count ? &s->layers[s->count - 1] : NULL;
    const Node *sum = biased_product(j, product);
    const Node *bias = sum && is_bias(sum->in[1], product) ? sum->in[1]->in[0] : NULL;
    s->layers[s->count++] = (Layer){.param = param_behind(product->in[1]),
                                    .product = product,
                                    .bias = bias,
                                    .start = last ? last->start + last->width : 0,
                                    .width = shape_last(product->shape)};
    s->all_biased &= bias && can_rewrite_early(&j->r, bias, s->layers[0].product);
}

// Later weights are needed early, and so is any collective before theirs, which must then be a weight's too.
static Siblings find_siblings(const Joiner *j, const Node *first) {
    const Nodes nodes = j->r.from->nodes;
    Siblings s = {.all_biased = true};
    int products_between = 0;
    for (int id = first->id; id < nodes.count && s.count < MOST_SIBLINGS; id++) {
        const Node *node = nodes.items[id];
        if (!j->r.uses[id]) continue;
        if (node->section != first->section || products_between > MOST_PRODUCTS_BETWEEN) break;
        if (node->op->kind == KIND_COLLECTIVE && !param_behind(node)) break;
        if (can_join(j, first, node)) {
            add_layer(j, &s, node);
            products_between = 0;
        } else if (node->op->narrow_operands) {
            products_between++;
        }
    }
    return s;
}

// Gathered weights must be copied together in every step, which only many rows pay for.
static bool is_worth_joining(const Siblings *s) {
    if (s->count < 2) return false;
    const Layer *last = &s->layers[s->count - 1];
    bool is_gathered = beneath_views(last->product->in[1])->op != &op_convert;
    return !is_gathered || last->product->shape.dims[0] >= last->start + last->width;
}

static void join_forward(Joiner *j, const Node *first) {
    Siblings found = find_siblings(j, first);
    if (!is_worth_joining(&found)) return;
    const Siblings *s = arena_copy(&j->r.scratch, &found, sizeof found);
    for (const Layer *layer = s->layers; layer < s->layers + s->count; layer++) {
        const Node *output =
            s->all_biased ? biased_product(j, layer->product) : rounded_product(j, layer->product);
        j->replacements[output->id] = (Replacement){output_of, s, layer};
        j->taken[layer->product->id] = true;
        j->forward[layer->param->id] = s;
    }
}

// The backward pass

// The layer's gradient before it was rounded, as a matrix of the old graph.
static const Node *unrounded_gradient(const Layer *layer) {
    return beneath_views(layer->product->in[0])->in[0];
}

// Joined before they are rounded, so that what makes each part can write it into place.
static Node *joined_gradients(Joiner *j, const Siblings *s) {
    Builder *b = &j->r.b;
    Node *parts[MOST_SIBLINGS];
    for (int i = 0; i < s->count; i++) {
        const Layer *layer = &s->layers[i];
        parts[i] = viewed_like(b, layer->product->in[0], rewrite_early(&j->r, unrounded_gradient(layer)));
    }
    return ir_cat(b, parts, s->count, 1);
}

static Node *rounded_gradients(Joiner *j, const Siblings *s) {
    return ir_convert(&j->r.b, joined_gradients(j, s), s->layers[0].product->in[0]->dtype);
}

static const Node *last_product(const Siblings *s) {
    const Node *last = s->layers[0].product;
    for (int i = 1; i < s->count; i++)
        if (s->layers[i].product->id > last->id) last = s->layers[i].product;
    return last;
}

// The last term of the input's gradient stands for them all, and simplify drops the others from their sum.
static Node *input_gradient_of(Joiner *j, const Siblings *s, const Layer *layer, const Node *old) {
    Builder *b = &j->r.b;
    if (old != last_product(s)) return ir_like(b, old, -0.0);
    return product_like(b, old, rounded_gradients(j, s), joined_weights(j, s, 0));
}

static Node *weight_gradient_of(Joiner *j, const Siblings *s, const Layer *layer, const Node *old) {
    Builder *b = &j->r.b;
    int side = layer->gradient_side;
    Node *input = j->r.map[old->in[1 - side]->id], *gradient = rounded_gradients(j, s);
    if (!s->joins_weight_gradients) gradient = layer_part(b, gradient, 1, layer);
    Node *product =
        side ? product_like(b, old, input, gradient) : product_like(b, old, ir_mt(b, gradient), input);
    return s->joins_weight_gradients ? layer_part(b, product, side, layer) : product;
}

static Node *bias_gradient_of(Joiner *j, const Siblings *s, const Layer *layer, const Node *old) {
    Builder *b = &j->r.b;
    Node *sums = ir_sum(b, joined_gradients(j, s), axis_bit(0));
    return ir_reshape(b, layer_part(b, sums, 1, layer), old->shape);
}

// The whole sum that the node is a term of, or the node itself.
static const Node *sum_around(const Joiner *j, const Node *node) {
    for (const Node *sum; (sum = only_reader(&j->readers, node, &op_add));) node = sum;
    return node;
}

static void find_terms(const Joiner *j, const Node *node, const Node *sum, Siblings *s) {
    if (node != sum && j->r.uses[node->id] != 1) return;
    for (int i = 0; i < node->count && (node->op == &op_add || node->op == &op_reshape); i++)
        find_terms(j, node->in[i], sum, s);
    if (!multiplies_by_weight(j, node) || is_forward(node)) return;
    for (int i = 0; i < s->count; i++)
        if (s->layers[i].param == param_behind(node->in[1]) && !s->layers[i].product) {
            s->layers[i].product = node;
            return;
        }
}

static bool fits_layer(const Layer *layer, const Node *like) {
    const Node *product = layer->product;
    if (!product || product->op != like->op || !shape_equal(product->shape, like->shape) ||
        product->section != like->section)
        return false;
    const Node *rounded = beneath_views(product->in[0]);
    return rounded->op == &op_convert && rounded->in[0]->dtype == F32 &&
           rounded->dtype == like->in[0]->dtype && shape_last(product->in[0]->shape) == layer->width &&
           is_transpose(product->in[1]) == is_transpose(like->in[1]);
}

static const Node *product_reading(const Joiner *j, const Node *x, int side) {
    Nodes readers = readers_of(&j->readers, x);
    for (int i = 0; i < readers.count; i++)
        if (is_product(readers.items[i]) && readers.items[i]->in[side] == x) return readers.items[i];
    return NULL;
}

// It is x times the gradient, or the gradient's transpose times x.
static const Node *find_weight_gradient(const Joiner *j, const Node *gradient, int *side) {
    const Node *found = product_reading(j, gradient, 1);
    Nodes readers = readers_of(&j->readers, gradient);
    *side = found ? 1 : 0;
    for (int i = 0; i < readers.count && !found; i++) {
        const Node *view = readers.items[i];
        if (view->op == &op_permute && is_transpose(view) != is_transpose(gradient))
            found = product_reading(j, view, 0);
    }
    return found;
}

// Whether every layer's gradient can be had by then.
static bool has_gradients_at(const Joiner *j, const Siblings *s, const Node *reader) {
    bool has = reader && reader->section == s->layers[0].product->section;
    for (int i = 0; has && i < s->count; i++)
        has = can_rewrite_early(&j->r, unrounded_gradient(&s->layers[i]), reader);
    return has;
}

static bool is_sent(const Joiner *j, const Node *node) {
    Nodes readers = readers_of(&j->readers, node);
    for (int i = 0; i < readers.count; i++) {
        OpKind kind = readers.items[i]->op->kind;
        if (kind == KIND_COLLECTIVE || (kind == KIND_VIEW && is_sent(j, readers.items[i]))) return true;
    }
    return false;
}

// A product can be added to something as its epilogue, and sent from where it lies. A part of one cannot.
static bool can_join_weight_gradients(const Joiner *j, const Siblings *s) {
    const Layer *first = &s->layers[0];
    for (const Layer *layer = first; layer < first + s->count; layer++) {
        const Node *product = layer->weight_gradient;
        if (!product || sum_around(j, product) != product || is_sent(j, product)) return false;
        int side = layer->gradient_side;
        if (side != first->gradient_side || product->in[1 - side] != first->weight_gradient->in[1 - side])
            return false;
    }
    return true;
}

static void join_parameter_gradients(Joiner *j, Siblings *s) {
    for (Layer *layer = s->layers; layer < s->layers + s->count; layer++) {
        const Node *product = find_weight_gradient(j, layer->product->in[0], &layer->gradient_side);
        const Node *sums = find_column_sums(&j->readers, layer->product->in[0]);
        layer->weight_gradient = has_gradients_at(j, s, product) ? product : NULL;
        layer->bias = s->all_biased && has_gradients_at(j, s, sums) ? sums : NULL;
        if (layer->weight_gradient)
            j->replacements[product->id] = (Replacement){weight_gradient_of, s, layer};
        if (layer->bias) j->replacements[sums->id] = (Replacement){bias_gradient_of, s, layer};
    }
    s->joins_weight_gradients = can_join_weight_gradients(j, s);
}

static void join_backward(Joiner *j, const Node *product) {
    const Siblings *forward = j->forward[param_behind(product->in[1])->id];
    if (!forward) return;
    Siblings *s = arena_copy(&j->r.scratch, forward, sizeof *forward);
    for (int i = 0; i < s->count; i++) s->layers[i].product = NULL;
    const Node *sum = sum_around(j, product);
    find_terms(j, sum, sum, s);
    for (int i = 0; i < s->count; i++)
        if (!fits_layer(&s->layers[i], product)) return;
    for (const Layer *layer = s->layers; layer < s->layers + s->count; layer++) {
        j->replacements[layer->product->id] = (Replacement){input_gradient_of, s, layer};
        j->taken[layer->product->id] = true;
    }
    join_parameter_gradients(j, s);
}

static Node *replace(Rewriter *r, const Node *old, Node **in) {
    Joiner *j = (Joiner *)r;
    Replacement by = j->replacements[old->id];
    Node *fresh = by.make ? by.make(j, by.siblings, by.layer, old) : emit_like(&r->b, old, in);
    INVARIANT(builder_failed(&r->b) || (fresh->dtype == old->dtype && shape_equal(fresh->shape, old->shape)));
    return fresh;
}

Graph *join_siblings(const Graph *graph, const PassContext *context) {
    Joiner j = {rewriter_new(graph, context->error)};
    Arena *scratch = &j.r.scratch;
    j.readers = find_readers(&j.r);
    j.replacements = NEW_ARRAY(scratch, Replacement, graph->nodes.count);
    j.forward = NEW_ARRAY(scratch, const Siblings *, graph->nodes.count);
    j.taken = NEW_ARRAY(scratch, bool, graph->nodes.count);
    for (int id = 0; id < graph->nodes.count; id++) {
        const Node *node = graph->nodes.items[id];
        if (!multiplies_by_weight(&j, node)) continue;
        if (!is_forward(node))
            join_backward(&j, node);
        else if (can_join(&j, node, node))
            join_forward(&j, node);
    }
    rewrite_nodes(&j.r, replace);
    rewrite_roots(&j.r);
    return rewriter_finish(&j.r);
}
