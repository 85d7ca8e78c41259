// What an optimizer does to one parameter, as a graph of its own. The front end makes one for each group and
// shape, and the optimizer pass copies it into the step for each parameter.
#pragma once

#include "ir/op.h"

// The indices of its inputs, which are all f32. The gradient is clipped already.
enum { RULE_WEIGHT, RULE_GRADIENT, RULE_LR, RULE_WEIGHT_DECAY, RULE_STEP, RULE_FIRST_STATE };

typedef struct UpdateRule {
    Graph *graph;           // its results are the next weight, and then each state's next value
    VEC(TensorSpec) states; // as they are stored
} UpdateRule;

// On a mesh, one rank does a rule's matrix products for all. Both ops are identities. The first takes its
// operand whole, and the second's is computed only by the rank that its attribute names.
extern const Op op_to_owner, op_from_owner;
