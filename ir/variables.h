// The nodes that stand for a signature's variables.
#pragma once

#include "ir/op.h"
#include "model/signature.h"

static inline bool is_variable(const Node *node) { return node->op == &op_param || node->op == &op_state; }

static inline const Variable *variable_of(const Signature *signature, const Node *node) {
    const Variables *list = node->op == &op_param ? &signature->params : &signature->states;
    return &list->items[node->attrs[SOURCE_VALUE].i];
}
