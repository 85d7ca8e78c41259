#include "codegen/cuda/nvrtc.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

// Returns the prefix that it was found under, or NULL. The library stays loaded: it is slow to start.
static const char *find_library(Nvrtc *nvrtc, Arena *arena) {
    static const char *const names[] = {"libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so"};
    const char *const toolkits[] = {getenv("CUDA_HOME"), getenv("CUDA_PATH"), "", "/usr/local/cuda",
                                    "/opt/cuda"};
    for (int t = 0; t < COUNT_OF(toolkits); t++)
        for (int n = 0; toolkits[t] && n < COUNT_OF(names); n++) {
            const char *prefix = *toolkits[t] ? arena_format(arena, "%s/lib64/", toolkits[t]) : "";
            nvrtc->library = dlopen(arena_format(arena, "%s%s", prefix, names[n]), RTLD_NOW);
            if (nvrtc->library) return prefix;
        }
    return NULL;
}

static bool find_functions(Nvrtc *nvrtc, Error *error) {
    const struct {
        const char *name;
        void *pointer;
    } functions[] = {
        {"nvrtcVersion", &nvrtc->version},        {"nvrtcGetErrorString", &nvrtc->error_string},
        {"nvrtcCreateProgram", &nvrtc->create},   {"nvrtcDestroyProgram", &nvrtc->destroy},
        {"nvrtcCompileProgram", &nvrtc->compile}, {"nvrtcGetProgramLogSize", &nvrtc->log.size},
        {"nvrtcGetProgramLog", &nvrtc->log.get},  {"nvrtcGetPTXSize", &nvrtc->ptx.size},
        {"nvrtcGetPTX", &nvrtc->ptx.get},         {"nvrtcGetCUBINSize", &nvrtc->cubin.size},
        {"nvrtcGetCUBIN", &nvrtc->cubin.get},
    };
    for (int i = 0; i < COUNT_OF(functions); i++) {
        void *symbol = dlsym(nvrtc->library, functions[i].name);
        if (!symbol) return FAIL_ENVIRONMENT(error, "this NVRTC is too old: it lacks %s", functions[i].name);
        memcpy(functions[i].pointer, &symbol, sizeof symbol);
    }
    return !nvrtc->version(&nvrtc->major, &nvrtc->minor) ||
           FAIL_ENVIRONMENT(error, "NVRTC does not report its version");
}

bool nvrtc_open(Nvrtc *nvrtc, Error *error) {
    Arena arena = {0};
    *nvrtc = (Nvrtc){0};
    const char *prefix = find_library(nvrtc, &arena);
    bool ok = prefix ? find_functions(nvrtc, error)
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
