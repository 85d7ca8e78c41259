// Text as editors save it.
#pragma once

#include "base/error.h"
#include "base/text.h"

// From UTF-8, UTF-16 or UTF-32, with or without a byte order mark, to UTF-8 without one, and then a NUL.
// Without a mark, the text must begin with an ASCII character.
MUST_USE bool decode_text(Arena *arena, const char *file, Bytes raw, Bytes *text, Error *error);
