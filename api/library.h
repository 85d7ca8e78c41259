// What the files behind tpcc.h share.
#pragma once

#include <locale.h>
#include <setjmp.h>

#include "engine/flags.h"
#include "engine/generate.h"
#include "tpcc.h"

struct tpcc_plan {
    tpcc_context *context;
    Engine engine;
    StepSettings settings;
    VEC(tpcc_tensor) inputs; // the latest bound last
    Map executables;         // by what was asked for
};

struct tpcc_context {
    Arena arena;
    Error error;
    Sink warnings;
    Poll poll;
    VEC(tpcc_plan *) plans; // the first owns the device
    Strings sources;        // that the weights were loaded from
    bool has_weights, has_state;
    bool broken; // a call was abandoned halfway
    int64_t steps;
    LossScaler scaler;
    // During a call.
    Arena scratch;
    jmp_buf escape;
    FatalHandler callers_handler;
    locale_t plain_locale, callers_locale;
};

// The body of a public function. Running out of memory, or a fault in tpcc, comes back here as a status.
#define RETURN_STATUS(context, succeeded)                                                                    \
    do {                                                                                                     \
        if (!(context)) return TPCC_BAD_INPUT;                                                               \
        if (!enter_call(context)) return (tpcc_status)(context)->error.status;                               \
        if (setjmp((context)->escape)) return leave_call(context, false);                                    \
        return leave_call(context, succeeded);                                                               \
    } while (0)

bool enter_call(tpcc_context *context);
tpcc_status leave_call(tpcc_context *context, bool succeeded);
static inline tpcc_context *context_of(const tpcc_plan *plan) { return plan ? plan->context : NULL; }

// The rest report to the context's error.
MUST_USE bool given(tpcc_context *context, const void *pointer, const char *what);
// The caller frees the arguments' arena.
MUST_USE bool read_flags(tpcc_context *context, CommandId id, const char *function, const char *const *flags,
                         Arguments *arguments);
// The engine that owns the device. With `loaded`, the weights must have values.
Engine *owner_of(tpcc_context *context, bool loaded);
MUST_USE bool allocate_state(tpcc_context *context);

// tensors.c
MUST_USE bool read_spec(tpcc_context *context, const tpcc_tensor *tensor, TensorSpec *spec);
void write_spec(TensorSpec spec, tpcc_tensor *tensor);
// Checks that the caller's tensor is valid, and has that shape.
MUST_USE bool fit_tensor(tpcc_context *context, const tpcc_tensor *tensor, Shape shape, TensorSpec *spec);
StoredTensor as_stored(TensorSpec spec, const void *data);
