// Text is fed as its bytes, which is right only for a model of bytes.
#pragma once

#include "frontend/model.h"

// Given that `path` is text: refuses it if the weights come with a tokenizer, and otherwise warns unless the
// model's tokens are bytes. Each of `weights` is PATH or PREFIX=PATH.
MUST_USE bool check_text_suits(const Model *model, const char *path, const Strings *weights, Sink warnings,
                               Error *error);
