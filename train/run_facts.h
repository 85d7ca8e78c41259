// What a checkpoint remembers of its model and data, to notice when a run resumes with others.
#pragma once

#include "runtime/checkpoint.h"
#include "train/batches.h"

// Of the model alone, for a caller whose inputs may have any shape.
void gather_model_facts(const Engine *engine, Arena *arena, Facts *facts);
// Of the data too, unless a maker makes it.
MUST_USE bool gather_facts(const Batches *batches, Arena *arena, Facts *facts, Error *error);
