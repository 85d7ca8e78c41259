// From a Hugging Face folder to a model file.
#pragma once

#include "base/error.h"

// `source` is the folder or its config.json.
MUST_USE bool import_model(const char *source, const char *output, Error *error);
