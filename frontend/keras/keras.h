// From the JSON of a Keras 3 model to the text of a model file.
#pragma once

#include "base/json.h"
#include "base/json_writer.h"
#include "base/map.h"
#include "model/shape.h"

bool is_keras_model(const Json *file);
MUST_USE bool import_keras(const Json *file, Text *model, Sink warnings, Error *error);

// The rest is for the files of this folder. The first error sticks, so they need few checks between steps.

#define WORDS(...) ((const char *const[]){__VA_ARGS__, NULL})

// An axis that the model leaves open: the batch, or below that the first, second... length.
enum { BATCH_AXIS = -1 };

// What a node reads or gives.
typedef struct {
    const char *name; // NULL for a number
    double number;
} Value;

typedef VEC(Value) Values;
#define IN(...) ((Values){.items = (Value[]){__VA_ARGS__}, .count = COUNT_OF(((Value[]){__VA_ARGS__}))})
static inline Value named(const char *name) { return (Value){.name = name}; }
static inline Value literal(double number) { return (Value){.number = number}; }

typedef struct {
    Value value;
    Shape shape;
    Value logits; // has a name if the tensor is the softmax or sigmoid of that value
    bool is_sigmoid;
} Tensor;

typedef VEC(Tensor) Tensors;

// A term of the loss: l1 × Σ|value| + l2 × Σ value².
typedef struct {
    Value value;
    double l1, l2;
    bool per_example; // so it is divided by the batch size
} Penalty;

// A moving statistic, and its latest value.
typedef struct {
    Value param, value;
} Update;

// Whether `"training": false` on a call turns its dropout off. Before 3.16, Keras writes it on every Dropout,
// and overrides it while fitting.
typedef enum { TRAINING_UNCLEAR, TRAINING_HONOURED, TRAINING_OVERRIDDEN } TrainingRule;

typedef struct {
    Arena arena;
    Error *error;
    Sink warnings;
    JsonTree *model, *dims, *inputs, *params, *nodes, *outputs; // the file, and its sections
    Strings input_names;
    Strings lengths; // the definition of each open one
    int calls;
    VEC(Penalty) penalties;
    VEC(Update *) updates;
    Map updates_by_param;
    const char *condition; // the "if" of the nodes to come, or NULL
    bool includes_recurrent;
    Map declared;             // parameters, since a layer may be called twice
    const Json *live_weights; // what from_keras knows of each parameter, and to_json() leaves out; or NULL
    TrainingRule training_rule;
    const char *inference_call; // the last layer that was called with training=False
} Keras;

enum { MOST_ARGUMENTS = 10 };

typedef struct Layer Layer;

// Each list ends with NULL.
typedef struct {
    const char *name;
    Tensor (*apply)(Keras *, const Layer *, Tensor); // NULL for a model
    const char *const *settings;                     // the keys of its config that are imported
    const char *const *arguments;                    // those of its call, in order
    const char *const *lacking;                      // keys and arguments that must not be set
    bool is_activation;
    Tensors (*apply_several)(Keras *, const Layer *, Tensor); // in place of `apply`
} LayerKind;

// One call of a layer.
struct Layer {
    const Json *entry, *config;
    const LayerKind *kind;
    const char *path;                 // its name, after those of the models around it
    const Json *call;                 // NULL in a Sequential
    Tensors in;                       // of its first argument, or both of an op's
    Tensors operands[MOST_ARGUMENTS]; // by argument
    bool frozen, inference;
};

// config.c: reading what Keras wrote.
PRINTF_LIKE(3) void refuse(Keras *k, const Json *where, const char *format, ...);
// NULL for an absent or null key, and after an error.
const Json *option(Keras *k, const Json *config, const char *key, JsonKind kind);
double number_option(Keras *k, const Json *config, const char *key, double fallback);
bool flag_option(Keras *k, const Json *config, const char *key, bool fallback);
int64_t size_option(Keras *k, const Layer *layer, const char *key, int64_t fallback);
// False for what Keras writes when a feature is off: nothing, null, false, 0, or a list or dict of those.
bool is_set(const Json *value);
// Refuses any of the keys that is set.
void refuse_options(Keras *k, const Json *config, const char *const *keys);
// Refuses any other key that is set, and warns of one that is not.
void expect_options(Keras *k, const Json *config, const char *const *keys, const char *owner);
// A name such as "MeanSquaredError" or "mean_squared_error", however it was serialised, as
// "meansquarederror".
const char *plain_name(Keras *k, const Json *object);
bool is_of_class(const Json *entry, const char *name);
// False for a user's class or function, whatever it is called.
bool is_keras_own(const Json *object);
// True for what keras.ops has, as opposed to a layer or activation of the same name.
bool is_keras_op(const Json *object);
// What the call gives, by position or by keyword; or NULL.
const Json *call_argument(const LayerKind *kind, const Json *call, const char *name);
// The number that an operand stands for, or NULL.
const Json *constant_number(const Json *operand);

// writer.c: the parts of a model file.
// A new open length, which is as the formula says unless the data or -D sets it.
int64_t new_length(Keras *k, const char *formula);
// floor((size × times + plus) / over)
typedef struct {
    int64_t times, plus, over;
} Linear;
// It is open if `size` is.
int64_t derived_size(Keras *k, int64_t size, Linear rule);
// The name of an open size's dim.
const char *size_text(Keras *k, int64_t size);
void add_size(Keras *k, JsonTree *parent, const char *key, int64_t size);
void add_shape(Keras *k, JsonTree *parent, Shape shape);
JsonTree *add_input(Keras *k, const char *name, Shape shape, const char *dtype);
// A name that no other value has: the layer's path and then `part`.
Value new_value(Keras *k, const Layer *layer, const char *part);
// These return the node, for its other attributes.
JsonTree *add_node(Keras *k, Value out, const char *op, Values operands);
JsonTree *add_node_with_results(Keras *k, Values out, const char *op, Values operands);
JsonTree *add_along(Keras *k, Value out, const char *op, Values operands, int dim);
void add_reshape(Keras *k, Value out, Value x, Shape shape);
void add_conversion(Keras *k, Value out, Value x, const char *dtype);
// These give a new value.
Value add_cast(Keras *k, const Layer *layer, const char *part, Value x, const char *dtype);
Tensor new_result(Keras *k, const Layer *layer, Shape shape);

// survey.c: refuses, in one message, every layer that cannot be imported. It also finds the training rule.
void survey_model(Keras *k, const Json *model);

// weights.c: declares PATH.NAME, with the layer's initialiser and regulariser for that kind, and returns it.
enum { OVER_WINDOWS = -1 }; // in place of `input_axes`, for a kernel of [taps..., in, out]
Value add_weight(Keras *k, const Layer *layer, const char *name, const char *kind, Shape shape,
                 int input_axes);

// penalties.c
bool has_regularizer(const Json *given);
void penalise_weight(Keras *k, const Json *regularizer, Value weight);
void penalise_activity(Keras *k, const Layer *layer, Tensors outputs);
void add_penalties(Keras *k, Value loss);

// layers.c
extern const LayerKind layer_kinds[]; // ends with a nameless one
// NULL if tpcc lacks it.
const LayerKind *find_kind(const Json *entry);
// The tensor that the call gives for that argument, or NULL; also if the layer takes none.
const Tensor *layer_operand(const Layer *layer, const char *argument);
// The config's rate, or 0 in a call that is not for training.
double dropout_rate(Keras *k, const Layer *layer, const char *key);
bool is_last_axis(const Json *axis, int rank);
// Dropout at the config's rate, with one draw for all the positions of a channel.
Tensor drop_whole_channels(Keras *k, const Layer *layer, Tensor x, const char *key);
// Adds any bias to the layer's own result y, and applies its activation.
Tensor biased_and_activated(Keras *k, const Layer *layer, Tensor y);
Tensors apply_layer(Keras *k, const Layer *layer);

// activations.c
bool has_activation(const char *plain_name);
Tensor apply_activation(Keras *k, const Layer *layer, Tensor x); // the one that the config names
Tensor apply_relu(Keras *k, const Layer *layer, Tensor x);
Tensor apply_leaky_relu(Keras *k, const Layer *layer, Tensor x);
Tensor apply_elu(Keras *k, const Layer *layer, Tensor x);
Tensor apply_softmax(Keras *k, const Layer *layer, Tensor x);

// attention.c
Tensor apply_attention(Keras *k, const Layer *layer, Tensor query);

// norms.c
Tensor apply_layer_norm(Keras *k, const Layer *layer, Tensor x);
Tensor apply_group_norm(Keras *k, const Layer *layer, Tensor x);
Tensor apply_batch_norm(Keras *k, const Layer *layer, Tensor x);
void add_updates(Keras *k);

// spatial.c
Tensor apply_convolution(Keras *k, const Layer *layer, Tensor x);
Tensor apply_depthwise(Keras *k, const Layer *layer, Tensor x);
Tensor apply_separable(Keras *k, const Layer *layer, Tensor x);
Tensor apply_transposed(Keras *k, const Layer *layer, Tensor x);
Tensor apply_pooling(Keras *k, const Layer *layer, Tensor x);
Tensor apply_global_pooling(Keras *k, const Layer *layer, Tensor x);
Tensor apply_zero_padding(Keras *k, const Layer *layer, Tensor x);
Tensor apply_cropping(Keras *k, const Layer *layer, Tensor x);
Tensor apply_upsampling(Keras *k, const Layer *layer, Tensor x);
Tensor apply_spatial_dropout(Keras *k, const Layer *layer, Tensor x);

// recurrent.c
Tensors apply_recurrent(Keras *k, const Layer *layer, Tensor x);
Tensors apply_bidirectional(Keras *k, const Layer *layer, Tensor x);

// schedules.c: the rate at each step is `lr` times the formula.
typedef struct {
    double lr;
    const char *factor;
} Schedule;
Schedule read_schedule(Keras *k, const Json *given);

// optimizers.c
void add_optimizer_settings(Keras *k, const Json *optimizer);

// training.c: the loss, the metrics and the optimizer.
void add_training(Keras *k, const Json *compiled, Tensors outputs);
