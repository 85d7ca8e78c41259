// From the JSON of a Keras 3 model to the text of a model file.
#pragma once

#include "base/json.h"
#include "base/map.h"
#include "model/shape.h"

bool is_keras_model(const Json *file);
MUST_USE bool import_keras(const Json *file, Text *model, Sink warnings, Error *error);

// The rest is for the files of this folder. The first error sticks, so they need few checks between steps.

// An axis that the model leaves open: the batch, or below that the first, second... length.
enum { BATCH_AXIS = -1 };

typedef struct {
    const char *name; // in quotes; or a number
    Shape shape;
    const char *logits; // if it is the softmax or sigmoid of that value
    bool is_sigmoid;
} Tensor;

typedef VEC(Tensor) Tensors;

typedef struct {
    Arena arena;
    Error *error;
    Sink warnings;
    Text inputs, params, nodes, ending;
    int lengths, calls;
    Map declared; // parameters, since a layer may be called twice
} Keras;

// One call of a layer.
typedef struct {
    const Json *entry, *config;
    const char *path; // its name, after those of the models around it
    Tensors in;
    const Json *keywords;             // may be NULL
    const Tensor *value, *key, *mask; // given by keyword; each may be NULL
    bool frozen;
} Layer;

// writer.c
const char *quoted(Keras *k, const char *name);
const char *number_as_text(Keras *k, double number);
const char *shape_as_text(Keras *k, Shape shape);
// `attributes` is empty, or begins with a comma.
void add_node(Keras *k, const char *out, const char *op, const char *operands, const char *attributes);
PRINTF_LIKE(3) void refuse(Keras *k, const Json *where, const char *format, ...);
// NULL for an absent or null key, and after an error.
const Json *option(Keras *k, const Json *config, const char *key, JsonKind kind);
double number_option(Keras *k, const Json *config, const char *key, double fallback);
bool flag_option(Keras *k, const Json *config, const char *key, bool fallback);
// Refuses any of the NULL-terminated keys that is set.
void refuse_options(Keras *k, const Json *config, const char *const *keys);
// A name such as "MeanSquaredError" or "mean_squared_error", however it was serialised, as
// "meansquarederror".
const char *plain_name(Keras *k, const Json *object);

// weights.c: declares PATH.NAME, with the layer's initialiser for that kind, and returns its quoted name.
const char *add_weight(Keras *k, const Layer *layer, const char *name, const char *kind, Shape shape,
                       int input_axes);

// layers.c
Tensor apply_layer(Keras *k, const Layer *layer);

// training.c: the loss, the metrics and the optimizer.
void add_training(Keras *k, const Json *compiled, Tensors outputs);
