// What a model shows the outside: the compiler derives it, and the runtime feeds and stores by it.
#pragma once

#include "base/json.h"
#include "model/variable.h"

typedef struct {
    TensorSpec tensor;
    bool batched;
    const char *axis_dims[MAX_RANK]; // the dim that each axis names, if it is just a name
    const char *sets_dim;            // of an optional input: the dim that is 1 when it is given
} InputSpec;

typedef enum { SCHEDULE_CONSTANT, SCHEDULE_LINEAR, SCHEDULE_COSINE, SCHEDULE_WSD } LrSchedule;

extern const char *const schedule_names[];

// These are data to a compiled step, so they change without recompiling.
typedef struct {
    double lr, weight_decay;
    int64_t warmup;      // in steps,
    double warmup_share; // or of the run, if this is not 0
    LrSchedule schedule;
    double floor;       // the share of `lr` that decay ends at
    double decay_share; // of the run, for SCHEDULE_WSD
} Rates;

typedef struct {
    const char *name, *value;
} OptimizerSetting;

typedef VEC(OptimizerSetting) OptimizerSettings;

// For people and for checkpoints. What it computes is in each parameter's rule.
typedef struct {
    const char *name;
    Strings patterns; // of a group
    double lr_scale;
    OptimizerSettings settings;
} OptimizerSpec;

// The state that holds a parameter's exponential average, as in weight_ema/NAME.
#define WEIGHT_AVERAGE "weight_ema"

typedef struct {
    const Json *source; // the model's `train`; may be NULL
    OptimizerSpec optimizer;
    VEC(OptimizerSpec) groups;
    double clip_norm; // infinite for no clipping
    Rates rates;
    bool takes_weight_decay; // so Rates' has an effect
    bool averages;
    double average_decay;
} TrainSpec;

// The flags that choose types. Each may be NO_DTYPE.
typedef struct {
    DType autocast;
    DType params; // how they are stored, in place of their declared types
    DType state;  // how optimizer state is stored, in place of f32
    DType frozen; // how matrices that do not train are stored
    bool fp8;     // linear layers multiply in it, and autocast is bf16
} Precision;

// As the flag has it.
static inline const char *autocast_name(Precision precision) {
    return precision.fp8 ? "fp8" : precision.autocast ? dtype_names[precision.autocast] : "none";
}

typedef struct Signature {
    const char *name;
    const char *batch_dim; // NULL when the model has none
    int64_t batch_size;
    VEC(InputSpec) inputs;
    Variables params; // the model's
    Variables states; // the optimizer's; those of one parameter are adjacent
    int64_t weight_bytes, state_bytes;
    TrainSpec train;
    Precision precision;
    Mesh mesh;
    const struct Signature *lender; // if not NULL, the parameters and the state lie where it has them
} Signature;

// The four-byte cells that the runtime fills before each step. The keys for random draws follow them.
typedef enum {
    SETTING_STEP, // from 1
    SETTING_LR,   // as scheduled
    SETTING_WEIGHT_DECAY,
    SETTING_LOSS_SCALE,
    SETTING_HALT, // 0, until a CUDA kernel finds an index out of range
    SETTING_FIRST_RANDOM_KEY,
} Setting;

// The places of a training step's results. The model's metrics follow them.
enum { STEP_LOSS, STEP_GRAD_NORM, STEP_LR, STEP_FIRST_METRIC };

enum { TENSOR_ALIGNMENT = 256 };

// Gives this rank's parts of the parameters and the state their places.
void signature_lay_out(Signature *signature);
// The same, but each trained parameter is its average, where that lies among the state.
Signature signature_of_averages(const Signature *signature, Arena *arena);
int64_t signature_parameter_count(const Signature *signature);
// Its place, or -1.
int signature_find_param(const Signature *signature, const char *name);
int signature_find_input(const Signature *signature, const char *name);
