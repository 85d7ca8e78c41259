// What a checkpoint remembers of its model and data, to notice when a run resumes with others.
#pragma once

#include "engine/feeder.h"
#include "runtime/checkpoint.h"

MUST_USE bool gather_facts(Feeder *feeder, Arena *arena, Facts *facts, Error *error);
