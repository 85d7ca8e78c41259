// From a Hugging Face folder to a model file.
#pragma once

#include "frontend/import/importer.h"

// `source` is the folder or its config.json.
MUST_USE bool import_model(const char *source, ImportedLoss loss, const char *output, Sink warnings,
                           Error *error);
