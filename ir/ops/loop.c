// The ops that move values into a loop, from one turn to the next, and out. graph.h describes loops.
#include "ir/ops/rules.h"

// Reversed rows count from the last. In place, which is only for a CPU, kernels read or write the turn's row
// where it lies, and nothing is copied.
#define ROWS_ATTRS                                                                                           \
    {"reversed", ATTR_BOOL}, { "in_place", ATTR_BOOL }

static bool infer_carry(Builder *b, Node *y) { return set_type(y, y->in[0]->dtype, y->in[0]->shape); }

// Its operand in the first turn, and then what its `next` was given in the turn before.
const Op op_carry = {"carry",
                     KIND_LOOP,
                     .operands = "first",
                     .infer = infer_carry,
                     .gradient = not_differentiable,
                     .factor = every_axis,
                     .owns_memory = true};

// An empty carry is simplified to a constant.
static bool infer_next(Builder *b, Node *y) {
    const Node *carry = y->in[NEXT_CARRY], *value = y->in[NEXT_VALUE];
    if (carry->op != &op_carry && node_size(carry)) return REJECT(b, "the first operand must be a carry");
    if (value->dtype != carry->dtype || !shape_equal(value->shape, carry->shape))
        return REJECT(b, "a carried value must keep its type and shape");
    return set_type(y, value->dtype, value->shape);
}

// After the loop, it is the last turn's value.
const Op op_next = {"next",
                    KIND_LOOP,
                    .operands = "carry, value",
                    .infer = infer_next,
                    .gradient = not_differentiable,
                    .factor = every_axis,
                    .linear = true,
                    .leaves_loop = true};

static bool infer_part(Builder *b, Node *y) {
    if (!y->in[0]->shape.rank) return REJECT(b, "the operand needs an axis of turns");
    return set_type(y, y->in[0]->dtype, shape_remove(y->in[0]->shape, 0));
}

static Node *simplify_part(Builder *b, const Node *y) {
    return y->in[0]->op == &op_full ? ir_full_scalar(b, y->shape, y->dtype, full_value(y->in[0])) : NULL;
}

// In turn t, row t of a value from before the loop.
const Op op_part = {"part",
                    KIND_LOOP,
                    TAKES(ROWS_ATTRS),
                    .operands = "rows",
                    .infer = infer_part,
                    .gradient = not_differentiable,
                    .simplify = simplify_part,
                    .passes_values = true};

static bool infer_stack(Builder *b, Node *y) {
    if (y->in[0]->shape.rank == MAX_RANK) return REJECT(b, "the operand has too many axes");
    return set_type(y, y->in[0]->dtype, shape_insert(y->in[0]->shape, 0, y->attrs[0].i));
}

// After the loop, each turn's value as one row.
const Op op_stack = {"stack",
                     KIND_LOOP,
                     TAKES({"turns"}, ROWS_ATTRS),
                     .operands = "x",
                     .infer = infer_stack,
                     .gradient = not_differentiable,
                     .leaves_loop = true};

void ir_open_loop(Builder *b, int64_t turns) {
    Graph *graph = b->graph;
    VEC_PUSH(&graph->arena, graph->loop_turns, turns);
    b->section = last_section(graph) - 1;
}

void ir_close_loop(Builder *b) { b->section = last_section(b->graph); }

Node *ir_carry(Builder *b, Node *first) { return emit(b, (Call){&op_carry, OPERANDS(first)}); }
Node *ir_next(Builder *b, Node *carry, Node *value) {
    return emit(b, (Call){&op_next, OPERANDS(carry, value)});
}
Node *ir_part(Builder *b, Node *rows) { return emit(b, (Call){&op_part, OPERANDS(rows)}); }

Node *ir_stack(Builder *b, Node *x) {
    return emit(b, (Call){&op_stack, OPERANDS(x), ATTRS(int_attr(section_turns(b->graph, b->section)))});
}

Node *ir_turn(Builder *b) { return ir_part(b, ir_positions(b, SHAPE(section_turns(b->graph, b->section)))); }

const Op *const loop_ops[] = {&op_carry, &op_next, &op_part, &op_stack, NULL};
