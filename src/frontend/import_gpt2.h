// From a GPT-2 config.json to the text of a model file.
#pragma once

#include "base/json.h"

// What the checkpoint beside the config shows.
typedef struct {
    const char *prefix;                                                // of every name but the head's
    enum { HEAD_UNKNOWN, HEAD_ABSENT, HEAD_SAME, HEAD_DISTINCT } head; // against the embedding
} CheckpointFacts;

MUST_USE bool import_gpt2(const Json *config, const CheckpointFacts *facts, Text *model, Error *error);
