// Ops that only the passes make, for sharding and recomputation.
#include "ir/ops/rules.h"
#include "ir/update_rule.h"

enum { OVER, JOIN, SIZES, SERIAL };
enum { TOTAL, EACH, OWN, OTHER }; // only a transfer has the last
static const char *const joins[] = {"sum", "amax", "amin", NULL};

static int count_sizes(const Op *op);

static bool infer_collective(Builder *b, Node *y) {
    if (y->attrs[SIZES].count != count_sizes(y->op) || !y->attrs[OVER].i)
        return REJECT(b, "a collective needs peers, and three sizes; a transfer also its peer's place");
    return set_type(y, y->in[0]->dtype, SHAPE(max64(y->attrs[SIZES].ints[OWN], 1)));
}

static bool always(const Node *y) { return true; }

// The serial number keeps two from merging, as a gather for the backward pass would with the forward's.
#define COLLECTIVE(name)                                                                                     \
    {                                                                                                        \
        name, KIND_COLLECTIVE,                                                                               \
            TAKES({"over", ATTR_WORD, .words = peers_names}, {"join", ATTR_WORD, .words = joins},            \
                  {"sizes", ATTR_INTS}, {"serial"}),                                                         \
            .operands = "x", .gradient = not_differentiable, .infer = infer_collective, .has_effect = always \
    }

static const Op collectives[] = {COLLECTIVE("all_gather"), COLLECTIVE("reduce_scatter"),
                                 COLLECTIVE("all_reduce"), COLLECTIVE("all_to_all"),
                                 COLLECTIVE("send"),       COLLECTIVE("receive")};

static CollectiveKind kind_of(const Op *op) { return (CollectiveKind)(op - collectives); }
static int count_sizes(const Op *op) { return is_transfer(kind_of(op)) ? OTHER + 1 : OWN + 1; }

// A rank with no share still takes part, so both sides have at least one element.
Node *ir_collective(Builder *b, Collective c, int place, Node *x) {
    int64_t own = c.kind == REDUCE_SCATTER ? share_of(c.total, c.each, place).count : c.total;
    int64_t sizes[] = {c.total, c.each, c.kind == SEND ? 0 : own, c.other};
    if (!c.total) return ir_full(b, SHAPE(0), x->dtype, 0);
    x = node_size(x) ? ir_reshape(b, x, SHAPE(node_size(x))) : ir_full(b, SHAPE(1), x->dtype, 0);
    Node *y = emit(b, (Call){&collectives[c.kind], OPERANDS(x),
                             ATTRS(int_attr(c.over), int_attr(c.join),
                                   ints_attr(sizes, count_sizes(&collectives[c.kind])),
                                   int_attr(b->graph->nodes.count))});
    return ir_slice(b, y, 0, 0, sizes[OWN]);
}

Collective collective_of(const Node *node) {
    const int64_t *sizes = node->attrs[SIZES].ints;
    return (Collective){kind_of(node->op),
                        (Peers)node->attrs[OVER].i,
                        (Join)node->attrs[JOIN].i,
                        node->dtype,
                        sizes[TOTAL],
                        sizes[EACH],
                        is_transfer(kind_of(node->op)) ? sizes[OTHER] : 0};
}

static bool infer_pin(Builder *b, Node *y) { return set_type(y, y->in[0]->dtype, y->in[0]->shape); }
static Scalar unchanged(const Scalar *x, DType dtype) { return x[0]; }

const Op op_pin = {"pin",
                   KIND_POINTWISE,
                   TAKES({"apart", ATTR_BOOL}),
                   .operands = "x",
                   .infer = infer_pin,
                   .gradient = pass_gradient,
                   .scalar = unchanged,
                   .linear = true,
                   .is_identity = true};

Node *ir_pin(Builder *b, Node *x, bool apart) {
    return emit(b, (Call){&op_pin, OPERANDS(x), ATTRS(int_attr(apart))});
}

static Node *to_its_operand(Builder *b, const Node *y) { return y->in[0]; }
static int never_divides(const Node *y, int slot, int axis) { return WHOLE; }

#define BORDER                                                                                               \
    .operands = "x", .infer = infer_pin, .gradient = not_differentiable, .decompose = to_its_operand,        \
    .factor = never_divides

const Op op_to_owner = {"to_owner", BORDER};
const Op op_from_owner = {"from_owner", TAKES({"rank"}), BORDER};

const Op *const collective_ops[] = {&collectives[ALL_GATHER],
                                    &collectives[REDUCE_SCATTER],
                                    &collectives[ALL_REDUCE],
                                    &collectives[ALL_TO_ALL],
                                    &collectives[SEND],
                                    &collectives[RECEIVE],
                                    &op_pin,
                                    &op_to_owner,
                                    &op_from_owner,
                                    NULL};
