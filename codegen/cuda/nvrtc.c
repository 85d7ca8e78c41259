#include "codegen/cuda/nvrtc.h"

#include <dlfcn.h>

#include "base/library.h"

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

bool nvrtc_open(Nvrtc *nvrtc, Error *error) {
    Arena arena = {0};
    *nvrtc = (Nvrtc){0};
    static const char *const names[] = {"libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so", NULL};
    const char *prefix = NULL;
    nvrtc->library = open_toolkit_library(names, &arena, &prefix);
    bool ok = nvrtc->library
                  ? load_functions(nvrtc, error)
                  : FAIL_ENVIRONMENT(error, "cannot load NVRTC (libnvrtc.so); install the CUDA toolkit 12 "
                                            "or later, or set CUDA_HOME to its folder");
    // NVRTC opens this by its bare name, which fails off the library path unless it is loaded already.
    if (ok)
        nvrtc->builtins =
            dlopen(arena_format(&arena, "%slibnvrtc-builtins.so.%d.%d", prefix, nvrtc->major, nvrtc->minor),
                   RTLD_NOW);
    arena_free(&arena);
    return ok;
}

Bytes nvrtc_fetch(struct NvrtcOutput output, void *program, Arena *arena) {
    size_t bytes = 0;
    if (output.size(program, &bytes)) return (Bytes){"", 0};
    char *data = arena_alloc(arena, bytes + 1);
    return (Bytes){data, output.get(program, data) ? 0 : bytes};
}
