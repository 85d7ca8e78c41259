// Running passes on the IR's text.
#pragma once

#include "passes/pipeline.h"

// Sends the dump after the last of `passes`, or with none the same dump again. `text` ends with a NUL.
MUST_USE bool run_passes_on_text(const char *file, const char *text, const Strings *passes, DumpSink dumps,
                                 Sink warnings, Error *error);
