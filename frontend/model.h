// The front end: from JSON to a forward graph.
#pragma once

#include "frontend/dims.h"
#include "frontend/sources.h"
#include "ir/builder.h"
#include "model/signature.h"

// A dim's value from outside the file, as an expression.
typedef struct {
    const char *name, *value;
} DimSetting;

typedef VEC(DimSetting) DimSettings;

// The flags that choose what trains. Each list is of patterns.
typedef struct {
    Strings freeze, unfreeze, lora;
    int64_t rank;
    double alpha;
    bool inherited; // from another model, so a pattern may match nothing here
} Adaptation;

// What is known of whether the model will be trained, which decides what --quantize takes.
typedef enum { MAY_TRAIN, WILL_TRAIN, NEVER_TRAINS } Intent;

typedef struct {
    DimSettings dims; // a later setting of a dim wins
    Precision precision;
    Adaptation adaptation;
    Intent intent;
    bool training, differentiating, generating;
    const Variables *held; // optional: the types and roles that the parameters must have
} LowerOptions;

typedef VEC(int32_t) Tokens;

typedef struct {
    Arena arena;
    Signature signature;
    Builder builder; // its graph has no roots until results are chosen
    DimScope dims;
    Map values;   // every value that the model names
    Nodes params; // in the signature's order
    VEC(Root) updates;
    VEC(Graph *) rules; // the optimizers'
    Strings outputs, metrics;
    const char *loss; // may be NULL
    Tokens stop;
    int64_t refill;     // the length past which it is another model, whose cache starts afresh; or 0
    bool quantizes_all; // of its matrices, so that it cannot train
    Strings warnings;
} Model;

// `error` must outlive calls to model_add_result.
Model *model_lower(Sources *sources, const LowerOptions *options, Error *error);
// One with no nodes, which gives these parameters the rules and state that `train.source` asks for.
Model *model_of_signature(const Signature *signature, Error *error);
void model_free(Model *model);
// NULL if there is none of that name.
const Node *model_value(const Model *model, const char *name);
// Makes the named value a root of the graph, in its own type or as f32.
MUST_USE bool model_add_result(Model *model, const char *name, bool as_f32);
// Makes roots of the values that a training step gives to untrainable parameters.
void model_add_updates(Model *model);
