// From the graph alone: which parameters the loss's gradient cannot reach, and why.
#pragma once

#include "frontend/model.h"

// By parameter: NULL if a gradient can reach it, and otherwise the reason. The loss must be a root.
const char **explain_unreachable(const Model *model, const Node *loss, Arena *arena);
