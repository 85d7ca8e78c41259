// From words to Arguments, for the command and the library alike.
#pragma once

#include "engine/flags.h"
#include "runtime/weights.h"

// `name` is the command's or the function's, for messages. A word that is no flag is a path.
MUST_USE bool parse_arguments(CommandId command, const char *name, const char *const *words,
                              Arguments *arguments, Error *error);
// It leaves the sinks empty.
MUST_USE bool engine_options(const Arguments *arguments, EngineOptions *options, Error *error);
WeightSource weight_source(const Arguments *arguments);
// The items between commas, each once. It accepts NULL.
Strings split_list(const char *list, Arena *arena);
