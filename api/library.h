// What the files behind tpcc.h share.
#pragma once

#include <locale.h>
#include <setjmp.h>

#include "api/tpcc.h"
#include "engine/arguments.h"
#include "engine/generate.h"
#include "engine/paths.h"
#include "train/train.h"

struct tpcc_plan {
    tpcc_context *context;
    Engine engine;
    StepSettings settings;
    bool has_length, has_seed; // so tpcc_train keeps those of the settings
    VEC(tpcc_tensor) inputs;   // the latest bound last
    Map executables;           // by what was asked for
    uint64_t runs;             // outside training, so that each has random draws of its own
    Tally evaluation;
    Arena scores; // of the last one
    KeptCache kept;
};

// Where the weights were loaded from.
typedef struct {
    Arena arena;
    Strings sources; // as --weights gave them
    Strings files;   // their real paths
    HuggingFaceFiles companions;
} Provenance;

// What a public function sets up, and undoes as it returns.
typedef struct {
    jmp_buf escape;
    FatalHandler callers_handler;
    locale_t callers_locale;
} OpenCall;

struct tpcc_context {
    Arena arena;
    Error error;
    Sink warnings;
    Poll poll;
    VEC(tpcc_plan *) plans; // the first owns the device
    Strings model_files;    // the real paths of those that were read
    Provenance provenance;
    bool has_weights, has_state;
    bool broken;     // a call was abandoned halfway
    bool training;   // so any other call comes from a callback
    bool keeps_base; // that run leaves the frozen parameters out of its saves
    Standing standing;
    locale_t plain_locale;
    OpenCall call;
    Arena scratch; // until the call ends, or calls back
};

// The body of a public function. Running out of memory, or a fault in tpcc, comes back here as a status.
#define RETURN_STATUS(context, succeeded)                                                                    \
    do {                                                                                                     \
        if (!(context)) return TPCC_BAD_INPUT;                                                               \
        if (!enter_call(context)) return (tpcc_status)(context)->error.status;                               \
        if (setjmp((context)->call.escape)) return leave_call(context, false);                               \
        return leave_call(context, succeeded);                                                               \
    } while (0)

bool enter_call(tpcc_context *context);
tpcc_status leave_call(tpcc_context *context, bool succeeded);
// Between these two the caller's own code may run, and make further calls.
void suspend_call(tpcc_context *context, OpenCall *suspended);
void resume_call(tpcc_context *context, const OpenCall *suspended);
static inline tpcc_context *context_of(const tpcc_plan *plan) { return plan ? plan->context : NULL; }

// The rest report to the context's error.
MUST_USE bool given(tpcc_context *context, const void *pointer, const char *what);
// The caller frees the arguments' arena.
MUST_USE bool read_flags(tpcc_context *context, CommandId id, const char *function, const char *const *flags,
                         Arguments *arguments);
// The engine that owns the device. With `loaded`, the weights must have values.
Engine *owner_of(tpcc_context *context, bool loaded);
MUST_USE bool allocate_state(tpcc_context *context);
// Refuses a function that would disturb the run whose callback has called it.
MUST_USE bool outside_training(tpcc_context *context, const char *function);

// run.c
// The input's place in the model, or -1.
int find_input(tpcc_plan *plan, const char *name);
// With the dims of the bound inputs.
Request request_for(const tpcc_plan *plan, Goal goal);
// Adds the dims of the bound inputs to the request, loads that program, and copies them into it.
Executable *load_bound_batch(tpcc_plan *plan, Request *request);
typedef VEC(tpcc_score) ScoreList;
ScoreList list_scores(const Scores *scores, Arena *arena);

// weights.c
MUST_USE bool check_files(tpcc_context *context, const tpcc_file *files, size_t count);
// What goes into a folder with the weights, and what stays out. Each part is optional.
typedef struct {
    const char *note;
    const tpcc_file *files;
    size_t file_count;
    const Base *left_out;
    const Signature *weights; // NULL for the model's own
} Saving;
MUST_USE bool save_folder(tpcc_context *context, const char *folder, Saving saving);

// inputs.c
// Adds the file's real path to the list, if it exists.
void remember_file(Arena *arena, Strings *files, const char *path);
MUST_USE bool spares_files(const Strings *inputs, const char *output, Error *error);
// Refuses an output that is a model file of the context's, or a file that its weights came from.
MUST_USE bool spares_inputs(tpcc_context *context, const char *output);

// tensors.c
MUST_USE bool read_spec(tpcc_context *context, const tpcc_tensor *tensor, TensorSpec *spec);
void write_spec(TensorSpec spec, tpcc_tensor *tensor);
// Checks that the caller's tensor is valid, and has that shape.
MUST_USE bool fit_tensor(tpcc_context *context, const tpcc_tensor *tensor, Shape shape, TensorSpec *spec);
StoredTensor as_stored(TensorSpec spec, const void *data);
