// What lets the losses and metrics of several batches be pooled into those of the whole file.
//
// A mean over targets is a total divided by a count that the data decides, so a batch must weigh as much as
// its count. Each result is therefore split into such ratios, and a rest, which is weighted by examples.
#pragma once

#include "frontend/model.h"

// The roots that follow the loss and the metrics. Each result that has ratios gets its rest, and then each
// ratio followed by its count; they are named by these formats, with the result's place and the ratio's.
#define POOLED_PREFIX "tpcc.pooled."
#define POOLED_REST POOLED_PREFIX "rest/%d"
#define POOLED_RATIO POOLED_PREFIX "ratio/%d/%d"
#define POOLED_COUNT POOLED_PREFIX "count/%d/%d"
// Totals over the targets of a language model.
#define POOLED_TOKENS POOLED_PREFIX "tokens"
#define POOLED_TOKEN_LOSS POOLED_PREFIX "token_loss"
#define POOLED_TOKENS_RIGHT POOLED_PREFIX "tokens_right"

// With one example, a count for each example looks like a count for the batch. The same model with a larger
// batch tells them apart; `larger` is NULL if the batch is larger already, or cannot be.
void add_ratio_results(Model *model, const Model *larger);
// Adds nothing unless it is a language model.
void add_token_results(Model *model);
