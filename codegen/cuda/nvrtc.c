#include "codegen/cuda/nvrtc.h"

#include <stdio.h>

#include "model/toolkit.h"

static bool load_functions(Nvrtc *nvrtc, Error *error) {
    const LibraryFunction functions[] = {
        {"nvrtcVersion", &nvrtc->version},        {"nvrtcGetErrorString", &nvrtc->error_string},
        {"nvrtcCreateProgram", &nvrtc->create},   {"nvrtcDestroyProgram", &nvrtc->destroy},
        {"nvrtcCompileProgram", &nvrtc->compile}, {"nvrtcGetProgramLogSize", &nvrtc->log.size},
        {"nvrtcGetProgramLog", &nvrtc->log.get},  {"nvrtcGetPTXSize", &nvrtc->ptx.size},
        {"nvrtcGetPTX", &nvrtc->ptx.get},         {"nvrtcGetCUBINSize", &nvrtc->cubin.size},
        {"nvrtcGetCUBIN", &nvrtc->cubin.get},
    };
    const char *missing = find_functions(nvrtc->library, functions, COUNT_OF(functions));
    if (missing) return FAIL_ENVIRONMENT(error, "this NVRTC is too old: it lacks %s", missing);
    return !nvrtc->version(&nvrtc->major, &nvrtc->minor) ||
           FAIL_ENVIRONMENT(error, "NVRTC does not report its version");
}

const char *const nvrtc_names[] = {"libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so", NULL};

bool nvrtc_adopt(Nvrtc *nvrtc, void *library, Error *error) {
    *nvrtc = (Nvrtc){.library = library};
    if (!library) return FAIL_ENVIRONMENT(error, "cannot load NVRTC (libnvrtc.so); " TOOLKIT_ADVICE);
    if (!load_functions(nvrtc, error)) return false;
    // NVRTC opens this by its bare name, which fails off the library path unless it is loaded already.
    char builtins[64];
    snprintf(builtins, sizeof builtins, "libnvrtc-builtins.so.%d.%d", nvrtc->major, nvrtc->minor);
    nvrtc->builtins = open_library_beside(library, builtins);
    return true;
}

bool nvrtc_open(Nvrtc *nvrtc, Error *error) {
    return nvrtc_adopt(nvrtc, open_toolkit_library(nvrtc_names), error);
}

Bytes nvrtc_fetch(struct NvrtcOutput output, void *program, Arena *arena) {
    size_t bytes = 0;
    if (output.size(program, &bytes)) return (Bytes){"", 0};
    char *data = arena_alloc(arena, bytes + 1);
    return (Bytes){data, output.get(program, data) ? 0 : bytes};
}
