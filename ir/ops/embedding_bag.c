// embedding_bag: the sum, mean or largest of the table's rows in each bag of ids.
#include <math.h>

#include "ir/ops/index.h"

enum { IDS, TABLE, OFFSETS, WEIGHTS };
enum { MODE, PADDING_IDX, INCLUDE_LAST_OFFSET };
enum { MEAN, SUM, MAX };
static const char *const modes[] = {"mean", "sum", "max", NULL};

// A value *by id* is a matrix with a row for each id, and one *by bag* has a row for each bag.
typedef struct {
    int64_t count, ids;
    int64_t size; // of each, if they are the rows of a matrix of ids; those divide with the batch
    Node *owners; // otherwise, the bag of each id
} Bags;

// An id's bag is the number of later offsets that it has reached.
static Bags bags_from_offsets(Builder *b, int64_t ids, Node *offsets) {
    Bags bags = {node_size(offsets), ids};
    Node *starts =
        ir_scatter_add(b, ir_full(b, SHAPE(ids + 1), I32, 0), ir_checked_places(b, offsets, ids + 1),
                       ir_full(b, offsets->shape, I32, 1), 0);
    Node *reached = ir_slice(b, ir_scan(b, starts, ir_like(b, starts, 1), 0), 0, 0, ids);
    bags.owners = ir_checked_places(b, ir_shift(b, reached, -1), bags.count);
    return bags;
}

static Node *join_by_bag(Builder *b, const Bags *bags, const Op *reduction, Node *by_id) {
    int64_t width = shape_last(by_id->shape);
    Shape shape = SHAPE(bags->count, width);
    if (!bags->owners) {
        Node *grouped = ir_reshape(b, by_id, SHAPE(bags->count, bags->size, width));
        return ir_reshape(b, ir_reduce(b, reduction, grouped, axis_bit(1)), shape);
    }
    const Op *scatter = reduction == &op_sum    ? &op_scatter_add
                        : reduction == &op_amax ? &op_scatter_max
                                                : &op_scatter_min;
    Node *neutral = ir_full_scalar(b, shape, by_id->dtype, reduction_neutral(reduction, by_id->dtype));
    return ir_scatter(b, scatter, neutral, ir_spread_places(b, bags->owners, by_id->shape, 0), by_id, 0);
}

static Node *spread_by_id(Builder *b, const Bags *bags, Node *by_bag) {
    if (bags->owners) return ir_take_slices(b, by_bag, bags->owners, 0);
    int64_t width = shape_last(by_bag->shape);
    Node *grouped = ir_reshape(b, by_bag, SHAPE(bags->count, 1, width));
    return ir_reshape(b, ir_broadcast(b, grouped, SHAPE(bags->count, bags->size, width)),
                      SHAPE(bags->ids, width));
}

// Where a counted row is the first of its bag to hold the largest value. It alone gets the gradient.
static Node *is_first_peak(Builder *b, const Bags *bags, Node *rows, Node *counted) {
    Node *values = ir_where(b, counted, ir_detach(b, rows), ir_like(b, rows, -INFINITY));
    Node *peak = spread_by_id(b, bags, join_by_bag(b, bags, &op_amax, values));
    Node *is_peak =
        ir_binary(b, &op_or, ir_binary(b, &op_eq, values, peak), ir_binary(b, &op_ne, values, values));
    Node *place = ir_coordinates(b, rows->shape, 0);
    Node *candidate =
        ir_where(b, ir_binary(b, &op_and, is_peak, counted), place, ir_like(b, place, bags->ids));
    return ir_binary(b, &op_eq, place, spread_by_id(b, bags, join_by_bag(b, bags, &op_amin, candidate)));
}

static bool read_bags(Builder *b, const Call *call, Bags *bags) {
    Node *ids = call->in[IDS];
    Node *offsets = call->count > OFFSETS && !is_absent(call->in[OFFSETS]) ? call->in[OFFSETS] : NULL;
    if (ids->shape.rank == 2 && !offsets) {
        *bags = (Bags){ids->shape.dims[0], node_size(ids), ids->shape.dims[1]};
        return true;
    }
    if (ids->shape.rank != 1 || !offsets || offsets->shape.rank != 1)
        return REJECT(
            b, "the ids must be a matrix with a row for each bag, or a vector with a vector of offsets");
    if (!require_integer(b, offsets, "the offsets")) return false;
    if (call->attrs[INCLUDE_LAST_OFFSET].i && !node_size(offsets))
        return REJECT(b, "there is no last offset");
    *bags = bags_from_offsets(b, node_size(ids), offsets);
    return true;
}

static bool check_operands(Builder *b, const Call *call) {
    const Node *table = call->in[TABLE];
    if (!require_integer(b, call->in[IDS], "the ids, which come first,") ||
        !require_float(b, table, "the table"))
        return false;
    if (table->shape.rank != 2) return REJECT(b, "the table must have two axes");
    int64_t padding = call->attrs[PADDING_IDX].i;
    if (call->attrs[PADDING_IDX].given &&
        (padding < -table->shape.dims[0] || padding >= table->shape.dims[0]))
        return REJECT(b, "padding_idx %" PRId64 " is outside the table", padding);
    if (call->count <= WEIGHTS) return true;
    return (call->attrs[MODE].i == SUM && shape_equal(call->in[WEIGHTS]->shape, call->in[IDS]->shape)) ||
           REJECT(b, "the weights must have the shape of the ids, and the mode must be sum");
}

static Node *lower_embedding_bag(Builder *b, const Call *call) {
    Bags bags;
    if (!check_operands(b, call) || !read_bags(b, call, &bags)) return &b->placeholder;
    Node *table = call->in[TABLE];
    const Attr *padding = &call->attrs[PADDING_IDX];
    int64_t height = table->shape.dims[0], mode = call->attrs[MODE].i;
    Shape column = SHAPE(bags.ids, 1);
    Node *ids = ir_reshape(b, ir_checked_places(b, call->in[IDS], height), column);
    Node *counted = padding->given ? ir_with(b, &op_ne, ids, (padding->i + height) % height)
                                   : ir_full(b, column, BOOL, true);
    Node *rows = ir_take_slices(b, table, ids, 0);
    if (call->count > WEIGHTS)
        rows = ir_mul(b, rows, ir_reshape(b, ir_cast(b, call->in[WEIGHTS], F32), column));
    if (mode == MAX) counted = is_first_peak(b, &bags, rows, counted);
    Node *y = join_by_bag(b, &bags, &op_sum, ir_keep_if(b, counted, rows));
    if (mode == MEAN)
        y = ir_div(b, y,
                   ir_with(b, &op_maximum, join_by_bag(b, &bags, &op_sum, ir_cast(b, counted, F32)), 1));
    // A last offset has opened one more bag, for any ids that follow it.
    return bags.owners && call->attrs[INCLUDE_LAST_OFFSET].i ? ir_slice(b, y, 0, 0, bags.count - 1) : y;
}

static const Op op_embedding_bag = {
    "embedding_bag",
    TAKES({"mode", ATTR_WORD, MEAN, .words = modes}, {"padding_idx"}, {"include_last_offset", ATTR_BOOL}),
    .operands = "ids, table, offsets?, weights?", .lower = lower_embedding_bag};

const Op *const embedding_bag_ops[] = {&op_embedding_bag, NULL};
