// The doctor's report, and its judgement: which figures are worth a finding, and which flags to use.
#pragma once

#include <math.h>

#include "diagnose/gradient_facts.h"

enum { SETUP_F32, SETUP_BF16_PARAMS, SETUP_BF16_PARAMS_AUTOCAST, SETUP_AUTOCAST, SETUP_COUNT };

typedef struct {
    const char *name, *flags;
    double loss, grad_norm;
    double loss_scale; // 0 unless the loss is scaled
} SetupReport;

typedef struct {
    const char *name;
    int64_t size;
    const char *unreachable; // why, or NULL
    GradientFacts in[SETUP_COUNT];
} ParamReport;

typedef enum {
    // These four mean that gradients do not flow.
    FINDING_UNREACHABLE,
    FINDING_ZERO,
    FINDING_UNDERFLOW,
    FINDING_NON_FINITE,
    FINDING_ZERO_AT_FIRST, // because another parameter starts at zero
    FINDING_SOME_UNDERFLOW,
    FINDING_INACCURATE,
    FINDING_LOST_UPDATES,
} FindingKind;

typedef struct {
    FindingKind kind;
    const char *message;
    Strings params;
    unsigned setups; // bit by set-up
} Finding;

typedef struct {
    Arena arena;
    const char *model_name, *autocast;
    SetupReport setups[SETUP_COUNT];
    VEC(ParamReport) params; // the trainable ones
    VEC(Finding) findings;
    bool gradients_flow;
    const char *flags;  // to use; empty for plain f32
    const char *advice; // the same, with its reason
} CheckReport;

void add_finding(CheckReport *report, FindingKind kind, const char *message, const char *param, int setup);
// Adds what the figures show, and the advice.
void diagnose(CheckReport *report);
// Relative L2 distance from the f32 gradient, with a floor for a gradient that is truly zero.
double gradient_error(const CheckReport *report, const ParamReport *param, int setup);
// NaN if it is not known.
static inline double lost_share(const GradientFacts *facts) {
    if (facts->update_unknown) return NAN;
    return facts->update > 0 ? facts->lost_update / facts->update : 0;
}
static inline bool finding_is_fatal(const Finding *finding) { return finding->kind <= FINDING_NON_FINITE; }
