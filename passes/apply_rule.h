// Copies a parameter's update rule into the step.
#pragma once

#include "ir/build.h"
#include "ir/update_rule.h"
#include "model/signature.h"

// What all parameters' updates share.
typedef struct {
    Builder *b;
    const Signature *signature;
    Arena *scratch;
    Node *lr, *weight_decay, *number;
    Node *healthy; // false when the loss or the norm is not finite; the step then changes nothing
    Node *gradient_scale;
} Step;

typedef struct {
    Node *weight, *gradient;
    Node *next_weight; // as f32, once its rule has been applied
} ParamUpdate;

// Makes `value` the variable's next, unless the step is skipped. Returns it as it will be stored, in f32.
Node *update_variable(const Step *step, Node *variable, Node *value);
// On a mesh, the matrix products of each parameter's rule are one rank's work.
void apply_rules(const Step *step, ParamUpdate *updates, int count);
