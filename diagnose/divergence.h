// Names the node at which a training step stopped being finite.
#pragma once

#include "engine/engine.h"

// Appends that to the error. It is for TrainHooks.
void explain_divergence(Engine *engine, const Request *request, const Executable *ran,
                        const StepSettings *settings, Error *error);
