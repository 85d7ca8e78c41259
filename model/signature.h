// What a model shows the outside: the compiler derives it, and the runtime feeds and stores by it.
#pragma once

#include "model/variable.h"

typedef struct {
    TensorSpec tensor;
    bool batched;
    const char *axis_dims[MAX_RANK]; // the dim that each axis names, if it is just a name
    const char *sets_dim;            // of an optional input: the dim that is 1 when it is given
} InputSpec;

typedef enum { OPTIMIZER_SGD, OPTIMIZER_ADAM, OPTIMIZER_ADAMW } Optimizer;
typedef enum { SCHEDULE_CONSTANT, SCHEDULE_LINEAR, SCHEDULE_COSINE, SCHEDULE_WSD } LrSchedule;

extern const char *const optimizer_names[], *const schedule_names[];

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
    Optimizer optimizer;
    double momentum, betas[2], eps;
    double clip_norm; // infinite for no clipping
    Rates rates;
    bool eps_first; // before Adam's bias correction, as in Keras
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

void signature_add_state(Signature *signature, Arena *arena);
// Gives this rank's parts of the parameters and the state their places.
void signature_lay_out(Signature *signature);
int64_t signature_parameter_count(const Signature *signature);
// Its place, or -1.
int signature_find_param(const Signature *signature, const char *name);
int signature_find_input(const Signature *signature, const char *name);
