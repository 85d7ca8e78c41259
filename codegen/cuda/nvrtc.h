// NVRTC, loaded when first needed, so that tpcc builds and runs without the CUDA toolkit.
#pragma once

#include "base/error.h"
#include "base/text.h"

// The part of nvrtc.h that is used. Every call returns 0 for success.
typedef struct {
    void *library, *builtins;
    int major, minor;
    int (*version)(int *major, int *minor);
    const char *(*error_string)(int result);
    int (*create)(void **program, const char *source, const char *name, int header_count,
                  const char *const *headers, const char *const *header_names);
    int (*destroy)(void **program);
    int (*compile)(void *program, int option_count, const char *const *options);
    struct NvrtcOutput {
        int (*size)(void *program, size_t *bytes);
        int (*get)(void *program, char *to);
    } log, ptx, cubin;
} Nvrtc;

extern const char *const nvrtc_names[];

MUST_USE bool nvrtc_open(Nvrtc *nvrtc, Error *error);
// The same, for a library that the caller has tried to open.
MUST_USE bool nvrtc_adopt(Nvrtc *nvrtc, void *library, Error *error);
// Empty if NVRTC has none to give.
Bytes nvrtc_fetch(struct NvrtcOutput output, void *program, Arena *arena);
