// A module as an optimizer: its settings, its state, and the rule that it gives for a parameter.
#pragma once

#include "frontend/lowering.h"
#include "ir/update_rule.h"

// That of `train`, or of one of its groups.
typedef struct Optimizer {
    const Json *module;
    const Map *modules;           // that it may call
    const Json *given;            // the object that has its settings; may be NULL
    const struct Optimizer *base; // which has those that `given` lacks; may be NULL
    SourcePos pos;
    double lr, weight_decay;
    double lr_scale;       // of the scheduled rate
    bool own_weight_decay; // so it is a constant, and not the step's setting
    Map rules;             // by shape
} Optimizer;

bool is_optimizer(const Json *module);
bool optimizer_takes(const Json *module, const char *input);
// The settings other than lr and weight_decay, with their values.
MUST_USE bool list_settings(Lowering *l, const Optimizer *optimizer, OptimizerSettings *settings);
// The model owns it. NULL after an error.
const UpdateRule *rule_for(Lowering *l, Optimizer *optimizer, const Variable *param);
