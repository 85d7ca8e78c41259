// The table that tells attention which blocks of its scores a mask hides. Kernels read this file too.
#pragma once

enum { MASK_BLOCK = 32 }; // queries, and keys

// A block's entry has these bits.
enum {
    BLOCK_VISIBLE = 1, // some score in it counts
    BLOCK_BIASED = 2,  // the mask is not zero all over it
};
