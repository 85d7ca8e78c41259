// What becomes of a model's attention masks.
#pragma once

#include "frontend/model.h"

// Of one mask, however many layers use it.
typedef struct {
    const char *label; // of the first
    int layers;
    bool causal;
    int64_t window;
    double skipped;      // the share of blocks, as far as the positions alone prove it
    bool finds_blocks;   // at each step, so it may skip more
    const char *why_not; // it is fused; NULL if no part of it is stored for every score
    bool stores_gradient;
} MaskFacts;

typedef VEC(MaskFacts) MaskReport;

MUST_USE bool report_masks(const Model *model, bool trains, MaskReport *report, Arena *arena, Error *error);
