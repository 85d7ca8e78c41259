// The geometry of decoding's kernels. The compiler reads this file too.
#pragma once

enum {
    EIGHT = 8,     // neighbouring elements that a thread loads together
    KEY_SPAN = 64, // the keys that one block attends to
    SPAN_THREADS = 128,
    SPAN_FACTS = 2, // after a span's weighted values: its highest score, and the sum of its weights
};
