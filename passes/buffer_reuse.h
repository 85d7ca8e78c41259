// How long a buffer lives, and when one value may be written over another.
#pragma once

#include "passes/fusion.h"

// Extends its life to that time. It accepts NULL.
void touch_buffer(Buffer *buffer, int time);
// Whether the group reads each element of `value` only where its member `with` would overwrite it.
bool overwrites_in_step(const Fusion *f, const Group *group, const Node *value, const Node *with);
