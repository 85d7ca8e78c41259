// A mask for one step of generation: the same terms, at the positions of that step's queries and keys. Its
// cost is that of the scores, where picking rows from the whole mask would compute all of it for each token.
#include "ir/ops/rules.h"
#include "passes/decode/decoder.h"

typedef struct {
    Decoder *d;
    const Mask *mask;
    Node *coordinates[COORDINATES]; // each has four axes, and broadcasts to the step's scores
    Node **built;                   // by term
} Picker;

static Node *index_at(Builder *b, Node *const *coordinates, Access access, DType dtype) {
    Node *index = ir_full(b, SHAPE(1, 1, 1, 1), dtype, access.first);
    for (int c = 0; c < COORDINATES; c++)
        if (access.steps[c])
            index = ir_add(b, index, ir_with(b, &op_mul, ir_cast(b, coordinates[c], dtype), access.steps[c]));
    return index;
}

static Node *elements_at(Builder *b, Node *x, Node *index) {
    if (node_size(x) > INT32_MAX)
        return reject(b, "to generate, no part of a mask may be stored with 2^31 elements");
    Node *picked =
        ir_gather(b, ir_reshape(b, x, SHAPE(node_size(x))), ir_reshape(b, index, SHAPE(node_size(index))), 0);
    return ir_reshape(b, picked, index->shape);
}

// Sees the leaf as [before, factor, after].
static bool split_around(const Picker *p, const Term *leaf, int factor, Shape *around, Access *by_axis) {
    Split split = p->d->factors[leaf->node->id].of[factor];
    int64_t after = stride_of(split, leaf->node->shape);
    *around = SHAPE(node_size(leaf->node) / split.units / after, split.units, after);
    return split_access(leaf->access, p->mask->scores, *around, by_axis);
}

static bool is_coordinate(Access access, int coordinate) {
    for (int c = 0; c < COORDINATES; c++)
        if (access.steps[c] != (c == coordinate)) return false;
    return !access.first;
}

// All its positions so far, and one more that takes what padding writes.
static Node *history_of(Decoder *d, const Node *old, Shape around) {
    Builder *b = &d->r.b;
    Shape fresh = shape_with(around, 1, d->window.length);
    Node *slot = ir_where(b, d->is_token, d->positions, ir_like(b, d->positions, d->capacity));
    Node *index = ir_reshape(b, over_window(d, slot, old->shape, d->factors[old->id]), fresh);
    Node *cache = new_cache(d, shape_with(around, 1, d->capacity + 1), old->dtype);
    Node *next = ir_write_cache(b, cache, index, ir_reshape(b, d->r.map[old->id], fresh), 1);
    update_cache(d, cache, next);
    return next;
}

// A leaf that depends on the tokens is at hand for the step's queries, and needs a cache for the keys.
static Node *pick_from_tokens(Picker *p, const Term *leaf) {
    Decoder *d = p->d;
    Builder *b = &d->r.b;
    Shape around;
    Access by_axis[MAX_RANK];
    if (d->factors[leaf->node->id].of[EXAMPLES].over &&
        !(split_around(p, leaf, EXAMPLES, &around, by_axis) && is_coordinate(by_axis[1], BY_EXAMPLE)))
        return refuse_mixing(d, EXAMPLES);
    if (!split_around(p, leaf, TIME, &around, by_axis)) return refuse_mixing(d, TIME);
    bool by_key = is_coordinate(by_axis[1], BY_KEY);
    if (!by_key && !is_coordinate(by_axis[1], BY_QUERY)) return refuse_mixing(d, TIME);
    Node *x = by_key ? history_of(d, leaf->node, around) : d->r.map[leaf->node->id];
    int64_t length = by_key ? d->capacity + 1 : d->window.length;
    Access others = add_access(by_axis[2], by_axis[0], length * around.dims[2]);
    Node *time = by_key ? p->coordinates[BY_KEY] : ir_positions(b, SHAPE(length, 1));
    return elements_at(
        b, x, ir_add(b, index_at(b, p->coordinates, others, I32), ir_with(b, &op_mul, time, around.dims[2])));
}

static Node *pick_leaf(Picker *p, const Term *leaf) {
    Builder *b = &p->d->r.b;
    const Node *node = leaf->node;
    if (has_time(p->d, node)) return pick_from_tokens(p, leaf);
    if (node->op->kind == KIND_FULL)
        return ir_full_scalar(b, SHAPE(1, 1, 1, 1), node->dtype, full_value(node));
    if (node->op->kind == KIND_IOTA) return index_at(b, p->coordinates, leaf->access, node->dtype);
    return elements_at(b, p->d->r.map[node->id], index_at(b, p->coordinates, leaf->access, I32));
}

static Node *pick(Picker *p, int index);

static Node *pick_step(Picker *p, const Term *term) {
    Builder *b = &p->d->r.b;
    const Node *node = term->node;
    if (node->op == &op_check_index)
        return ir_check_index(b, pick(p, term->in[1]), node->attrs[CHECK_BOUND].i);
    if (node->op->kind == KIND_GATHER) {
        Node *start = index_at(b, p->coordinates, p->mask->terms.items[term->in[0]].access, I32);
        return elements_at(b, p->d->r.map[node->in[0]->id],
                           ir_add(b, start, ir_with(b, &op_mul, pick(p, term->in[1]), term->stride)));
    }
    Node *in[3];
    for (int i = 0; i < term->count; i++) in[i] = pick(p, term->in[i]);
    return lower_pointwise(b, &(Call){node->op, term->count, in, node->op->attr_count, node->attrs});
}

static Node *pick(Picker *p, int index) {
    const Term *term = &p->mask->terms.items[index];
    if (!p->built[index]) p->built[index] = is_step(term) ? pick_step(p, term) : pick_leaf(p, term);
    return p->built[index];
}

Node *bias_in_window(Decoder *d, const Mask *mask, Node *key_positions) {
    Builder *b = &d->r.b;
    Picker p = {d, mask, .built = NEW_ARRAY(&d->r.scratch, Node *, mask->terms.count)};
    p.coordinates[BY_EXAMPLE] = ir_positions(b, SHAPE(d->examples, 1, 1, 1));
    p.coordinates[BY_HEAD] = ir_positions(b, SHAPE(1, mask->scores.dims[BY_HEAD], 1, 1));
    p.coordinates[BY_QUERY] = ir_reshape(b, d->positions, SHAPE(d->examples, 1, d->window.length, 1));
    p.coordinates[BY_KEY] = key_positions;
    return pick(&p, mask->terms.count - 1);
}
