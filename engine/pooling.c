#include "engine/pooling.h"

#include <string.h>

#include "ir/build.h"

// Each array is by node id.
typedef struct {
    const Graph *graph;
    bool *from_batch; // it depends on a batched input
    Node **count;     // it is something divided by this count; or NULL
    Nodes divisions;  // the nodes that divide by a count
} Counting;

static bool varies(const Counting *c, const Node *node) { return c->from_batch[node->id]; }

// The one operand from `first` on that depends on the batch, or NULL.
static Node *only_varying(const Counting *c, const Node *node, int first) {
    Node *found = NULL;
    for (int i = first; i < node->count; i++) {
        if (varies(c, node->in[i]) && found) return NULL;
        if (varies(c, node->in[i])) found = node->in[i];
    }
    return found;
}

static bool keeps_value(const Node *node) {
    const Op *op = node->op;
    return op->kind == KIND_VIEW || op == &op_cast || op == &op_convert || op == &op_detach;
}

// Looks through what keeps a divisor from being 0, and through constant factors, which weigh no batch more
// than another.
static Node *beneath_guards(const Counting *c, Node *node) {
    const Op *op = node->op;
    Node *inner = NULL;
    if (keeps_value(node) || op == op_find("clamp") || (op == &op_div && !varies(c, node->in[1])))
        inner = node->in[0];
    else if (op == &op_maximum || op == &op_add || op == &op_mul)
        inner = only_varying(c, node, 0);
    else if (op == &op_where)
        inner = only_varying(c, node, 1);
    return inner ? beneath_guards(c, inner) : node;
}

static bool is_total(const Counting *c, const Node *node) {
    if (node->op != &op_add) return node->op == &op_sum;
    return beneath_guards(c, node->in[0])->op == &op_sum || beneath_guards(c, node->in[1])->op == &op_sum;
}

static bool has_origin_among(const Node *node, const Nodes *others) {
    for (int i = 0; i < others->count; i++) {
        Origin own = node->origin, other = others->items[i]->origin;
        if (own.pos.line == other.pos.line && own.pos.column == other.pos.column &&
            !strcmp(own.label, other.label))
            return true;
    }
    return false;
}

static Node *count_in_divisor(const Counting *c, const Node *division, const Nodes *known_divisions) {
    Node *count = beneath_guards(c, division->in[1]);
    if (node_size(count) != 1 || !varies(c, count)) return NULL;
    bool counts = known_divisions ? has_origin_among(division, known_divisions) : is_total(c, count);
    return counts ? count : NULL;
}

// A value stays "something divided by a count" through whatever is linear in it.
static Node *inherited_count(const Counting *c, const Node *node) {
    const Op *op = node->op;
    if (keeps_value(node) || op == &op_neg || op == &op_sum || op == &op_div)
        return c->count[node->in[0]->id];
    if (op == &op_where) {
        const Node *branch = only_varying(c, node, 1);
        return branch ? c->count[branch->id] : NULL;
    }
    if (op != &op_mul && op != &op_add && op != &op_sub) return NULL;
    Node *left = c->count[node->in[0]->id], *right = c->count[node->in[1]->id];
    if (op != &op_mul) return left == right ? left : NULL;
    return !left ? right : !right ? left : NULL;
}

static Counting find_counts(const Model *model, const Nodes *known_divisions, Arena *arena) {
    const Graph *graph = model->builder.graph;
    Counting c = {.graph = graph,
                  .from_batch = NEW_ARRAY(arena, bool, graph->nodes.count),
                  .count = NEW_ARRAY(arena, Node *, graph->nodes.count)};
    for (int id = 0; id < graph->nodes.count; id++) {
        Node *node = graph->nodes.items[id];
        if (node->op == &op_input)
            c.from_batch[id] = model->signature.inputs.items[node->attrs[SOURCE_VALUE].i].batched;
        for (int i = 0; i < node->count; i++) c.from_batch[id] |= varies(&c, node->in[i]);
        if (node->op == &op_div) c.count[id] = count_in_divisor(&c, node, known_divisions);
        if (c.count[id])
            VEC_PUSH(arena, c.divisions, node);
        else
            c.count[id] = inherited_count(&c, node);
    }
    return c;
}

// A scalar in f32, with the count that it was divided by, or NULL.
typedef struct {
    Node *value, *count;
} Term;

typedef VEC(Term) Terms;

typedef struct {
    Builder *b;
    Arena *arena;
    Counting counting;
    Terms terms;
    int budget; // a sum that reuses its parts would otherwise unfold exponentially
} Splitter;

static Node *as_scalar(Builder *b, Node *x) { return ir_reshape(b, ir_cast(b, x, F32), SCALAR_SHAPE); }

// Appends terms whose sum is `factor` times `node`.
static void split(Splitter *s, Node *node, Node *factor) {
    const Counting *c = &s->counting;
    const Op *op = node->op;
    Builder *b = s->b;
    bool may_split = !c->count[node->id] && varies(c, node) && dtype_is_float(node->dtype) && s->budget-- > 0;
    Node *varying = may_split ? only_varying(c, node, 0) : NULL;
    if (may_split && keeps_value(node) && node_size(node->in[0]) == 1) {
        split(s, node->in[0], factor);
    } else if (may_split && op == &op_neg) {
        split(s, node->in[0], ir_neg(b, factor));
    } else if (may_split && (op == &op_add || op == &op_sub)) {
        split(s, node->in[0], factor);
        split(s, node->in[1], op == &op_sub ? ir_neg(b, factor) : factor);
    } else if (varying && op == &op_mul) {
        split(s, varying, ir_mul(b, factor, as_scalar(b, node->in[varying == node->in[0]])));
    } else if (varying && op == &op_div && varying == node->in[0]) {
        split(s, varying, ir_div(b, factor, as_scalar(b, node->in[1])));
    } else {
        VEC_PUSH(s->arena, s->terms, (Term){ir_mul(b, as_scalar(b, node), factor), c->count[node->id]});
    }
}

static void add_result(Model *model, const char *name, Node *value) {
    graph_add_root(model->builder.graph, (Root){ROOT_RESULT, name, as_scalar(&model->builder, value)});
}

static void add_terms(Model *model, int result, const Terms *terms) {
    Builder *b = &model->builder;
    Node *rest = ir_full(b, SCALAR_SHAPE, F32, 0);
    int ratios = 0;
    for (const Term *term = terms->items; term < END_OF(*terms); term++) {
        if (!term->count) {
            rest = ir_add(b, rest, term->value);
            continue;
        }
        add_result(model, arena_format(&model->arena, POOLED_RATIO, result, ratios), term->value);
        add_result(model, arena_format(&model->arena, POOLED_COUNT, result, ratios), term->count);
        ratios++;
    }
    if (ratios) add_result(model, arena_format(&model->arena, POOLED_REST, result), rest);
}

void add_ratio_results(Model *model, const Model *larger) {
    enum { MOST_SPLITS = 4096 };
    Arena scratch = {0};
    Builder *b = &model->builder;
    Nodes known_divisions = larger ? find_counts(larger, NULL, &scratch).divisions : (Nodes){0};
    Counting counting = find_counts(model, larger ? &known_divisions : NULL, &scratch);
    for (int i = 0, results = b->graph->roots.count; i < results && counting.divisions.count; i++) {
        Node *value = b->graph->roots.items[i].value;
        Splitter s = {.b = b, .arena = &scratch, .counting = counting, .budget = MOST_SPLITS};
        b->origin = value->origin;
        split(&s, value, ir_full(b, SCALAR_SHAPE, F32, 1));
        add_terms(model, i, &s.terms);
    }
    arena_free(&scratch);
}

static Node *apply(Builder *b, const char *op, Call call) {
    call.op = op_find(op);
    call.attrs = call_attrs(&call, &b->graph->arena);
    return call.op->lower(b, &call);
}

// Its one cross-entropy if that has labels for positions and not for examples, which also covers labels that
// the model shifts itself. Failing that, `logits` for its `targets`.
static bool find_tokens(Model *model, LabelLoss *tokens) {
    const Graph *graph = model->builder.graph;
    const Signature *signature = &model->signature;
    Node *logits = (Node *)model_value(model, "logits"), *targets = (Node *)model_value(model, "targets");
    bool by_name = logits && targets && dtype_is_integer(targets->dtype) && targets->shape.rank >= 2 &&
                   shape_equal(logits->shape,
                               shape_insert(targets->shape, targets->shape.rank, shape_last(logits->shape)));
    if (graph->label_losses.count == 1 && (by_name || signature_find_input(signature, "input_ids") >= 0)) {
        *tokens = graph->label_losses.items[0];
        if (by_name || node_size(tokens->labels) > signature->batch_size) return true;
    }
    if (by_name) *tokens = (LabelLoss){logits, targets, ir_from(&model->builder, 0, &op_le, targets)};
    return by_name;
}

void add_token_results(Model *model) {
    Builder *b = &model->builder;
    LabelLoss tokens;
    if (!find_tokens(model, &tokens)) return;
    Node *logits = tokens.logits, *counted = tokens.counted;
    b->origin = logits->origin;
    Node *labels = ir_where(b, counted, tokens.labels, ir_like(b, tokens.labels, -1));
    Node *guess = apply(b, "argmax", (Call){OPERANDS(logits), ATTRS(ints_attr((int64_t[]){-1}, 1))});
    Node *right = ir_binary(b, &op_eq, guess, ir_cast(b, labels, I64));
    Node *loss =
        apply(b, "cross_entropy", (Call){OPERANDS(logits, labels), ATTRS(int_attr(1), int_attr(-1))});
    add_result(model, POOLED_TOKENS, ir_total(b, ir_cast(b, counted, I32)));
    add_result(model, POOLED_TOKENS_RIGHT, ir_total(b, ir_cast(b, right, I32)));
    add_result(model, POOLED_TOKEN_LOSS, loss);
}
