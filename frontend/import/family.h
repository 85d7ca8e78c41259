// A family of Hugging Face models, as a file of models/families describes it. docs/families.md has the
// format.
#pragma once

#include "base/json.h"

typedef struct {
    Json definition;     // with all that it inherits
    const Json *config;  // of the language model
    const Json *wrapper; // the multimodal config around that one, or NULL
    const char *model_type;
    const char *prefix;    // of every name but the head's, as transformers would save this config
    const char *embedding; // the token embedding's module, after that
} Family;

// `own` is a user's definition, which comes before the built-in ones; it may be NULL.
MUST_USE bool find_family(const Json *config, const Json *own, Family *family, Arena *arena, Error *error);
