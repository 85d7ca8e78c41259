// From a Hugging Face folder to a model file.
#pragma once

#include "frontend/import/importer.h"

typedef struct {
    ImportedLoss loss;
    const char *family; // a file that describes one; may be NULL
} ImportOptions;

// `source` is the folder or its config.json.
MUST_USE bool import_model(const char *source, ImportOptions options, const char *output, Sink warnings,
                           Error *error);
