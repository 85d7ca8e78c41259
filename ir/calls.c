#include "ir/calls.h"

#include "base/hash.h"
#include "ir/build.h"

static uint64_t with_number(uint64_t hash, double number) {
    return hash_combine(hash, (uint64_t)(Scalar){.f = number}.i);
}

// These only say how large the result is, which is compared by itself.
static bool is_size(const AttrSpec *spec) {
    return word_index((const char *const[]){"shape", "sizes", "end", NULL}, spec->name) >= 0;
}

static uint64_t hash_numbers(const Call *call) {
    uint64_t hash = 0;
    for (int i = 0; i < call->count; i++) {
        const Node *operand = beneath_views(call->in[i]);
        if (operand->op == &op_full) hash = hash_combine(hash, (uint64_t)full_value(operand).i);
    }
    for (int i = 0; i < call->op->attr_count; i++) {
        const Attr *attr = &call->attrs[i];
        if (is_size(&call->op->attrs[i])) continue;
        hash = with_number(hash_combine(hash, (uint64_t)attr->i), attr->f);
        for (int k = 0; k < attr->count; k++)
            hash = attr->ints ? hash_combine(hash, (uint64_t)attr->ints[k])
                              : with_number(hash, attr->numbers[k]);
    }
    return hash;
}

void note_call(Builder *b, const Call *call, const void *source, int first_made, const Node *result) {
    ModelCall note = {.source = source,
                      .origin = b->origin,
                      .numbers = hash_numbers(call),
                      .reshapes = call->op == &op_reshape,
                      .count = call->count,
                      .in = arena_copy(&b->graph->arena, call->in, (size_t)call->count * sizeof(Node *)),
                      .result = result,
                      .first_made = first_made,
                      .end_made = b->graph->nodes.count};
    VEC_PUSH(&b->graph->arena, b->graph->calls, note);
}

// Unless its record says otherwise, a library op may mix everything along the axes that do not divide.
static int64_t library_reach(const Node *node) {
    int64_t reach = 0;
    for (int i = 0; i < node->count; i++) {
        Shape shape = node->in[i]->shape;
        for (int axis = 0; axis < shape.rank; axis++)
            if (factor_of(node, i, axis) == WHOLE) reach += shape.dims[axis];
    }
    return reach;
}

// How many elements go into each one of the result, or how far they are moved. It is 0 where neither happens.
static int64_t reach_of(const Node *node) {
    if (node->op->reach) return node->op->reach(node);
    if (node->op->kind == KIND_LIBRARY) return library_reach(node);
    if (node->op->kind == KIND_REDUCE) return node_size(node) ? node_size(node->in[0]) / node_size(node) : 0;
    if (node->op->kind == KIND_SCATTER) return node->in[1]->shape.dims[node_axis(node)];
    if (node->op->mixes_elements && node->op->attrs[0].kind == ATTR_INT && node->shape.rank)
        return node->shape.dims[node_axis(node)];
    bool mixes_last_axis = node->op->mixes_elements || node->op->kind == KIND_MATMUL;
    return mixes_last_axis ? shape_last(node->in[0]->shape) : 0;
}

static uint64_t hash_reaches(const Graph *graph, const ModelCall *call) {
    uint64_t hash = 0;
    for (int id = call->first_made; id < call->end_made; id++) {
        int64_t reach = reach_of(graph->nodes.items[id]);
        if (reach) hash = hash_combine(hash, (uint64_t)reach);
    }
    return hash;
}

// The axes in which a value's two sizes differ.
typedef struct {
    int count;
    int64_t outside; // the elements before the first of them
    uint64_t places; // a hash of the same for each
} GrownAxes;

static GrownAxes grown_axes(const Node *x, const Node *y) {
    GrownAxes grown = {0};
    for (int axis = 0; axis < x->shape.rank; axis++) {
        if (x->shape.dims[axis] == y->shape.dims[axis]) continue;
        int64_t outside = shape_span(x->shape, 0, axis);
        if (!grown.count++) grown.outside = outside;
        grown.places = hash_combine(grown.places, (uint64_t)outside);
    }
    return grown;
}

static bool *find_input_dependence(const Graph *graph, Arena *arena) {
    bool *depends = NEW_ARRAY(arena, bool, graph->nodes.count);
    for (int id = 0; id < graph->nodes.count; id++) {
        const Node *node = graph->nodes.items[id];
        depends[id] = node->op == &op_input;
        for (int i = 0; i < node->count; i++) depends[id] |= depends[node->in[i]->id];
    }
    return depends;
}

// By id: whether the value is used for more than attention's masks.
static bool *find_uses_beyond_masks(const Graph *graph, Arena *arena) {
    bool *is_used = NEW_ARRAY(arena, bool, graph->nodes.count),
         *in_mask = NEW_ARRAY(arena, bool, graph->nodes.count);
    for (int i = 0; i < graph->roots.count; i++) is_used[graph->roots.items[i].value->id] = true;
    for (int id = graph->nodes.count - 1; id >= 0; id--) {
        const Node *node = graph->nodes.items[id];
        if (!is_used[id] && !in_mask[id]) continue;
        bool mixes = node->op->kind != KIND_VIEW && reach_of(node);
        for (int i = 0; i < node->count; i++)
            *(is_mask_operand(node, i) || !(is_used[id] || mixes) ? &in_mask[node->in[i]->id]
                                                                  : &is_used[node->in[i]->id]) = true;
    }
    return is_used;
}

typedef struct {
    const Graph *a, *b;
    Growth growth;
    const bool *depends_on_input; // this and the rest are by id in `a`
    const bool *is_beyond_masks;
    int64_t *runs; // into which the grown axis falls, as B for [B * T] and T; 0 stands for 1
} Comparison;

static int64_t runs_of(const Comparison *c, const Node *node) {
    while (!c->runs[node->id] && (node->op == &op_cast || node->op == &op_convert)) node = node->in[0];
    return max64(c->runs[node->id], 1);
}

// The runs of the call's result, or 0 if which elements meet, or where they go, depends on the dim.
static int64_t runs_of_result(const Comparison *c, const ModelCall *x, const ModelCall *y, GrownAxes grown) {
    int64_t runs = 0;
    for (int i = 0; i < x->count; i++) {
        GrownAxes operand = grown_axes(x->in[i], y->in[i]);
        if (!operand.count || beneath_views(x->in[i])->op == &op_full) continue;
        int64_t own = runs_of(c, x->in[i]);
        if (x->reshapes && (operand.count != 1 || grown.count != 1))
            return operand.places == grown.places ? own : 0;
        if (x->reshapes)
            return grown.outside && own * operand.outside % grown.outside == 0
                       ? own * operand.outside / grown.outside
                       : 0;
        if (runs && runs != own) return 0;
        runs = own;
    }
    return max64(runs, 1);
}

// NULL if the calls agree.
static const char *how_calls_differ(const Comparison *c, const ModelCall *x, const ModelCall *y) {
    if (x->numbers != y->numbers) return "takes a number that depends on";
    if (x->result->dtype != y->result->dtype || x->result->shape.rank != y->result->shape.rank)
        return "has a type that depends on";
    GrownAxes grown = grown_axes(x->result, y->result);
    bool depends_on_input = c->depends_on_input[x->result->id];
    if (depends_on_input && c->growth == ONE_AXIS && grown.count > 1 && c->is_beyond_masks[x->result->id])
        return "has several axes that depend on";
    if (!depends_on_input && hash_reaches(c->a, x) != hash_reaches(c->b, y))
        return "mixes or moves elements along";
    c->runs[x->result->id] = runs_of_result(c, x, y, grown);
    return c->runs[x->result->id] ? NULL : "arranges elements in a way that depends on";
}

static bool is_needed(const Graph *graph, const int *uses, int call) {
    return call < graph->calls.count && uses[graph->calls.items[call].result->id];
}

// How many calls there are, up to the last one that the roots need.
static int needed_calls(const Graph *graph, const int *uses) {
    int count = graph->calls.count;
    while (count && !is_needed(graph, uses, count - 1)) count--;
    return count;
}

bool check_same_model(const Graph *a, const Graph *b, const char *dim, Growth growth, Error *error) {
    Arena scratch = {0};
    const int *uses_in_a = graph_count_uses(a, &scratch), *uses_in_b = graph_count_uses(b, &scratch);
    Comparison c = {a,
                    b,
                    growth,
                    find_input_dependence(a, &scratch),
                    find_uses_beyond_masks(a, &scratch),
                    NEW_ARRAY(&scratch, int64_t, a->nodes.count)};
    int count = (int)max64(needed_calls(a, uses_in_a), needed_calls(b, uses_in_b));
    const char *difference = NULL;
    for (int i = 0; i < count && !difference; i++) {
        const ModelCall *x = i < a->calls.count ? &a->calls.items[i] : NULL,
                        *y = i < b->calls.count ? &b->calls.items[i] : NULL, *named = x ? x : y;
        if (!x || !y || x->source != y->source)
            difference = "has a place in the model that depends on";
        else if (is_needed(a, uses_in_a, i) || is_needed(b, uses_in_b, i))
            difference = how_calls_differ(&c, x, y);
        if (difference && named)
            error_set_at(error, named->origin.pos, "%s %s %s", named->origin.label, difference, dim);
    }
    arena_free(&scratch);
    return !difference;
}
