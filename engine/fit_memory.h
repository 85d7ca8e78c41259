#pragma once

#include "engine/engine.h"

MUST_USE bool fit_memory(const Engine *engine, Model *model, Goal goal, MemoryChoices *choices, Error *error);
