// Recurrent layers. Each is one node, which ranks and micro-batches divide by its batch, until
// ir/recurrent_loops.c makes a loop of it.
#pragma once

#include "ir/build.h"

extern const Op op_recurrence, op_recurrence_grad;

typedef enum { CELL_PLAIN, CELL_LSTM, CELL_GRU } Cell;

enum { RECUR_CELL, RECUR_ACTIVATION, RECUR_REVERSE }; // the attributes of both ops
enum { RECUR_TANH, RECUR_RELU };

// The operands of `recurrence`. The weight is [gates × size, size], and the inputs, which their own weight
// has multiplied already, are [steps, batch, gates × size]. The last is [batch, ...], and depends on the
// cell.
enum { RECUR_WEIGHT, RECUR_INPUTS, RECUR_FIRST_HIDDEN, LSTM_FIRST_MEMORY, GRU_BIAS = LSTM_FIRST_MEMORY };

// Those of its gradient, after the weight, are all [steps, batch, ...]. What a step *kept* is the state that
// it began with: an LSTM's memory, or a GRU's hidden state.
enum { GRAD_SUMS = 1, GRAD_OF_HIDDEN, GRAD_KEPT, LSTM_GRAD_OF_MEMORY, GRU_GRAD_INPUTS = LSTM_GRAD_OF_MEMORY };

// Both ops give these for each step and example, side by side. A step's *sums* are its product with the
// weight, plus the inputs or, in a GRU, the bias. The gradient's states are those that the step began with.
typedef enum {
    FIELD_HIDDEN,
    FIELD_MEMORY, // only of an LSTM
    FIELD_SUMS,
    FIELD_INPUTS, // only of a GRU's gradient; in any other they are the sums
    FIELD_COUNT,
} Field;

static inline bool is_recurrence(const Node *node) {
    return node->op == &op_recurrence || node->op == &op_recurrence_grad;
}
static inline Cell cell_of(const Node *node) { return (Cell)node->attrs[RECUR_CELL].i; }
static inline int64_t hidden_size(const Node *node) { return shape_last(node->in[RECUR_WEIGHT]->shape); }

bool has_recurrence(const Graph *graph);
// It is [steps, batch, ...]. `record` is that node's result, or a value of its shape.
Node *recurrence_field(Builder *b, const Node *node, Node *record, Field field);
// Replaces each recurrence, and each gradient of one, by a loop.
Graph *graph_with_recurrent_loops(const Graph *graph, bool for_cpu, Error *error);
