// From a bias's nodes to its terms.
#include <string.h>

#include "passes/masks/mask.h"

typedef struct {
    Mask mask;
    const bool *opaque;
    Arena *arena;
    int steps;
} Reader;

Access add_access(Access total, Access part, int64_t factor) {
    total.first += factor * part.first;
    for (int c = 0; c < COORDINATES; c++) total.steps[c] += factor * part.steps[c];
    return total;
}

// Each axis takes its own digit of every number, and that is right as long as no digit carries.
bool split_access(Access access, Shape scores, Shape shape, Access *by_axis) {
    for (int axis = 0; axis < shape.rank; axis++) {
        int64_t place = shape_span(shape, axis + 1, shape.rank), size = shape.dims[axis];
        Access own = {access.first / place % size};
        int64_t lowest = own.first, highest = own.first;
        for (int c = 0; c < COORDINATES; c++) {
            own.steps[c] = access.steps[c] / place % size;
            *(own.steps[c] < 0 ? &lowest : &highest) += own.steps[c] * (scores.dims[c] - 1);
        }
        if (lowest < 0 || highest >= size) return false;
        by_axis[axis] = own;
    }
    return true;
}

// From an element of a view to the same element of its operand.
static bool follow_view(const Reader *r, const Node *view, Access *access) {
    if (view->op == &op_reshape) return true;
    Access by_axis[MAX_RANK], beneath = {0};
    Shape from = view->in[0]->shape;
    if (!split_access(*access, r->mask.scores, view->shape, by_axis)) return false;
    if (view->op == &op_strided) beneath.first = view->attrs[STRIDED_OFFSET].i;
    for (int axis = 0; axis < view->shape.rank; axis++) {
        if (view->op == &op_strided) {
            beneath = add_access(beneath, by_axis[axis], view->attrs[STRIDED_STRIDES].ints[axis]);
            continue;
        }
        AxisSource source = view->op->axis_source(view, axis);
        int64_t place = shape_span(from, source.from + 1, from.rank);
        beneath = add_access(beneath, by_axis[axis], source.step * place);
        beneath.first += source.start * place;
    }
    *access = beneath;
    return true;
}

static int add_term(Reader *r, Term term) {
    VEC_PUSH(r->arena, r->mask.terms, term);
    return r->mask.terms.count - 1;
}

static bool varies_with_all(Access access) {
    for (int c = 0; c < COORDINATES; c++)
        if (!access.steps[c]) return false;
    return true;
}

// Where a gather finds the element of index 0.
static bool find_table(const Reader *r, const Term *gather, Access *table) {
    const Node *node = gather->node;
    Shape shape = node->in[0]->shape;
    Access by_axis[MAX_RANK];
    *table = (Access){0};
    if (!split_access(gather->access, r->mask.scores, node->shape, by_axis)) return false;
    for (int axis = 0; axis < shape.rank; axis++)
        if (axis != node_axis(node))
            *table = add_access(*table, by_axis[axis], shape_span(shape, axis + 1, shape.rank));
    return !varies_with_all(*table);
}

static int read_term(Reader *r, const Node *node, Access access);

static int read_gather(Reader *r, Term term) {
    const Node *table = term.node->in[0];
    Access start;
    if (!find_table(r, &term, &start)) {
        term.why_leaf = "it picks from a table that differs for every score";
        return add_term(r, term);
    }
    term.count = 2;
    term.stride = shape_span(table->shape, node_axis(term.node) + 1, table->shape.rank);
    term.in[0] = add_term(r, (Term){table, start});
    term.in[1] = read_term(r, term.node->in[1], term.access);
    return add_term(r, term);
}

static const char *why_not_a_step(const Reader *r, const Node *node) {
    if (node->op->kind == KIND_VIEW) return "it is rearranged in a way that strides cannot follow";
    bool is_pointwise =
        node->op->kind == KIND_POINTWISE || (node->op->decompose && !node->op->mixes_elements);
    if (!is_pointwise && node->op->kind != KIND_GATHER)
        return arena_format(r->arena, "%s is not pointwise", node->op->name);
    if (dtype_has_blocks(node->in[0]->dtype)) return "it reads quantised blocks";
    if (r->opaque && r->opaque[node->id]) return "it depends on the tokens";
    return r->steps < MOST_STEPS ? NULL : "the mask has too many ops";
}

static int read_term(Reader *r, const Node *node, Access access) {
    while (node->op->is_identity || (node->op->kind == KIND_VIEW && follow_view(r, node, &access)))
        node = node->in[0];
    for (int i = 0; i < r->mask.terms.count; i++) {
        const Term *known = &r->mask.terms.items[i];
        if (known->node == node && !memcmp(&known->access, &access, sizeof access)) return i;
    }
    Term term = {node, access, .why_leaf = node->count ? why_not_a_step(r, node) : NULL};
    if (!node->count || term.why_leaf) return add_term(r, term);
    r->steps++;
    if (node->op->kind == KIND_GATHER) return read_gather(r, term);
    for (; term.count < node->count; term.count++)
        term.in[term.count] = read_term(r, node->in[term.count], access);
    return add_term(r, term);
}

Mask read_mask(const Node *bias, const bool *opaque, Arena *arena) {
    Reader r = {{bias->shape}, opaque, arena};
    Shape *scores = &r.mask.scores;
    while (scores->rank < COORDINATES) *scores = shape_insert(*scores, 0, 1);
    Access whole = {0};
    for (int c = 0; c < COORDINATES; c++)
        whole.steps[c] = scores->dims[c] > 1 ? shape_span(*scores, c + 1, COORDINATES) : 0;
    read_term(&r, bias, whole);
    return r.mask;
}

bool *terms_in_use(const Mask *mask, Arena *arena) {
    bool *in_use = NEW_ARRAY(arena, bool, mask->terms.count);
    in_use[mask->terms.count - 1] = true;
    for (int t = mask->terms.count - 1; t >= 0; t--) {
        const Term *term = &mask->terms.items[t];
        if (!in_use[t] || !is_step(term)) continue;
        bool checks = term->node->op == &op_check_index; // whose first operand is only for its report
        for (int i = checks; i < term->count; i++) in_use[term->in[i]] = true;
    }
    return in_use;
}
