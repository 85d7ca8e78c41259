// One model, from a JSON file or a plan, with the programs compiled for it and the device that they run on.
#pragma once

#include "model/target.h"
#include "frontend/model.h"
#include "passes/pipeline.h"
#include "runtime/loss_scale.h"
#include "runtime/plan.h"

// These add to a plan's own flags, or override them.
typedef struct {
    const char *path;
    DimSettings dims;
    const char *target; // NULL for the plan's, or else this machine's GPU or processor
    bool inference;
    int threads;      // 0 for one on each processor
    bool will_run;    // so the target must be one that this machine can run
    const char *dump; // the pass to dump, for the first program
    DumpSink dumps;
    Sink warnings;
    const char *autocast, *param_dtype, *state_dtype; // names of types, or "none"
    bool tf32, keep_gathered;
    int64_t fsdp, tp, dp, micro_batches, memory_limit; // each 0 if not given
    const char *recompute;
    double timeout;        // for other ranks, in seconds; 0 for ten minutes
    Adaptation adaptation; // its rank and alpha are not positive if not given
    bool alone;            // so the plan's mesh is ignored
    bool embedded;         // in a caller's program, which by default shards over all the tasks of its job
    struct Engine *owner;  // whose device and weights to share, if any; it must be settled
} EngineOptions;

typedef struct Engine {
    Plan plan;
    int programs_read; // from the plan's file
    Sources sources;
    Target target;
    Precision precision;
    Adaptation adaptation;
    MemoryChoices memory; // as the flags give them
    int64_t memory_limit;
    Model *partitioned; // whose parameters' splits all programs use
    LossScaler scaler;
    const char *dump;
    DumpSink dumps;
    Sink warnings;
    Strings warned;
    struct Engine *owner;
    Device *device, own_device;
    Model
        *resident; // whose parameters the device's stores hold; set by engine_settle or the first engine_load
} Engine;

// Which specialisation of the model is wanted.
typedef struct {
    Goal goal;
    bool summary;      // only the loss and the metrics, as f32; training implies it
    Strings outputs;   // none for the model's outputs and loss
    DimSettings bound; // dims taken from a file's shapes
    int64_t batch;     // 0 for the model's own batch size
    int64_t window;    // if not 0, a step of generation that takes this many positions
} Request;

#define TOKENS_INPUT "input_ids"

// Close it after a failure too, and before any that share its device.
MUST_USE bool engine_open(Engine *engine, const EngineOptions *options, Error *error);
void engine_close(Engine *engine);
// Whether it is to run on several ranks that no launcher has started.
static inline bool engine_needs_ranks(const Engine *engine) {
    return mesh_size(engine->device->mesh) > 1 && !engine->device->ranks;
}
// Whether this rank is the one that writes files and reports.
static inline bool engine_leads(const Engine *engine) { return !engine->device->mesh.rank; }
// Call it before closing, once every rank has done all its work.
void engine_leave_ranks(Engine *engine);
// Allocates the weights for the model at its own dims, before any program is loaded.
MUST_USE bool engine_settle(Engine *engine, Error *error);
// For a step of generation.
void add_positions_input(Signature *signature, int64_t window, Arena *arena);
bool has_same_params(const Signature *a, const Signature *b);
// The model at the request's dims, with its results as roots. The caller frees it.
Model *engine_lower(Engine *engine, const Request *request, Error *error);
// How the passes are set up for that model.
PassContext engine_pass_context(const Engine *engine, const Model *model, Goal goal, Error *error);
// From the plan if it is there, and compiled into the plan if not.
const Program *engine_program(Engine *engine, const Request *request, Error *error);
Executable *engine_load(Engine *engine, const Request *request, Error *error);
// A training step, or a forward pass for a model that has no loss or an inference plan.
MUST_USE bool engine_main_request(Engine *engine, Request *request, Error *error);
// Compiles the training step and the forward pass, as far as the model has them, and writes the plan.
MUST_USE bool engine_write_plan(Engine *engine, const Counts *more_batches, const char *path, Error *error);
// Runs, with loss scaling if need be, and turns an index out of range into a message.
MUST_USE bool engine_step(Engine *engine, Executable *executable, StepSettings *settings, Error *error);
// Whether a flag, or -D with that dim, was given now or when the plan was compiled.
bool engine_has_flag(const Engine *engine, const char *name);
