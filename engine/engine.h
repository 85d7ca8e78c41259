// One model, from a JSON file or a plan, with the programs compiled for it and the device that they run on.
#pragma once

#include "engine/how.h"
#include "model/target.h"
#include "runtime/loss_scale.h"

typedef struct Engine {
    Plan plan;
    int programs_read; // from the plan's file
    Sources sources;
    Target target;
    How how; // the plan's own flags, and those that were given
    DimSettings dims;
    Intent intent;
    bool inherits_patterns;          // of what trains, from its owner
    Model *partitioned;              // whose parameters' splits all programs use
    const struct MeshSearch *search; // if --ranks chose the mesh
    LossScaler scaler;
    const char *dump;
    DumpSink dumps;
    Sink warnings;
    bool mutes_passes; // so their warnings are dropped
    Strings warned, weights;
    struct Engine *owner;
    Device *device, own_device;
    Model
        *resident; // whose parameters the device's stores hold; set by engine_settle or the first engine_load
} Engine;

// Which specialisation of the model is wanted.
typedef struct {
    Goal goal;
    bool summary;               // only the loss and the metrics, as f32; training implies it
    Strings outputs;            // none for the model's outputs and loss
    DimSettings bound;          // dims taken from a file's shapes
    int64_t batch;              // 0 for the model's own batch size
    int64_t window;             // if not 0, a step of generation that takes this many positions
    bool samples, penalises;    // its results are tokens and not logits; with a penalty for repetition
    bool pooled, counts_tokens; // a summary with the further results of pooling.h
    bool averaged;              // with the averages of the resident model's weights in their place
} Request;

static inline bool is_summary(const Request *request) {
    return request->summary || request->goal == GOAL_TRAIN;
}

#define TOKENS_INPUT "input_ids"

// engine_open.c
// Close it after a failure too, and before any that share its device.
MUST_USE bool engine_open(Engine *engine, const EngineOptions *options, Error *error);
// False as from device_close.
bool engine_close(Engine *engine);
// Whether it is to run on several ranks that no launcher has started.
static inline bool engine_needs_ranks(const Engine *engine) {
    return mesh_size(engine->device->mesh) > 1 && !engine->device->ranks;
}
// Whether this rank is the one that writes files and reports.
static inline bool engine_leads(const Engine *engine) { return !engine->device->mesh.rank; }
// Call it before closing, once every rank has done all its work.
void engine_leave_ranks(Engine *engine);

// lower.c
// For a step of generation.
void add_positions_input(Signature *signature, int64_t window, Arena *arena);
bool has_same_params(const Signature *a, const Signature *b);
// The model at the request's dims, with its results as roots. The caller frees it.
Model *engine_lower(Engine *engine, const Request *request, Error *error);
// How the passes are set up for that model.
PassContext engine_pass_context(const Engine *engine, const Model *model, Goal goal, Error *error);
// A training step, or a forward pass for a model that has no loss or an inference plan.
MUST_USE bool engine_main_request(Engine *engine, Request *request, Error *error);
// Each text is passed on once, however many programs it is true of.
void engine_warn(Engine *engine, const char *text);
// Whether -D set that dim, now or when the plan was compiled.
bool engine_sets_dim(const Engine *engine, const char *name);

// engine.c
// Allocates the weights for the model at its own dims, before any program is loaded.
MUST_USE bool engine_settle(Engine *engine, Error *error);
// From the plan if it is there, and compiled into the plan if not.
const Program *engine_program(Engine *engine, const Request *request, Error *error);
Executable *engine_load(Engine *engine, const Request *request, Error *error);
// Runs, with loss scaling if need be, and turns an index out of range into a message.
MUST_USE bool engine_step(Engine *engine, Executable *executable, StepSettings *settings, Error *error);

// write_plan.c
// Compiles the training step and the forward pass, as far as the model has them, and writes the plan.
MUST_USE bool engine_write_plan(Engine *engine, const Counts *more_batches, const char *path, Error *error);
