#pragma once

#include "api/engine.h"

MUST_USE bool fit_memory(const Engine *engine, Model *model, Goal goal, MemoryChoices *choices, Error *error);
