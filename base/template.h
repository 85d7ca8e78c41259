// Templates: text with blanks, each written as ${name}.
#pragma once

#include "base/map.h"

// Neither string is copied.
void fill_blank(Arena *arena, Map *blanks, const char *name, const char *filling);
// Every blank of the template must have been filled.
void expand_template(Text *out, const char *template, const Map *blanks);
