// NVRTC as it behaves behind a real driver, where from CUDA 12.9 it has a cache of its own. The real NVRTC
// does the work, and any compilation that could be a hit is one: it has no log.
#include <dlfcn.h>
#include <nvrtc.h>
#include <string.h>

#include "codegen/cuda/nvrtc.h"
#include "model/toolkit.h"
#include "sim/sim.h"

enum { FIRST_WITH_CACHE = 12090, MOST_OPTIONS = 32 };

static _Thread_local bool has_log;

// The first that tpcc would find, other than this stand-in.
static const Nvrtc *real(void) {
    static Nvrtc nvrtc;
    if (nvrtc.library) return &nvrtc;
    Arena arena = {0};
    Strings paths = toolkit_paths(nvrtc_names, &arena);
    void *library = NULL;
    for (int i = 0; !library && i < paths.count; i++) {
        library = dlopen(paths.items[i], RTLD_NOW);
        if (library && dlsym(library, "cuInit")) library = NULL;
    }
    arena_free(&arena);
    Error error = {0};
    REQUIRE(nvrtc_adopt(&nvrtc, library, &error), "%s", error.message);
    return &nvrtc;
}

static int real_version(void) { return 1000 * real()->major + 10 * real()->minor; }
static int version(void) { return (int)sim_option("NVRTC", real_version()); }

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): the header's names are not in our style
nvrtcResult nvrtcVersion(int *major, int *minor) {
    *major = version() / 1000;
    *minor = version() % 1000 / 10;
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int count, const char *const *options) {
    REQUIRE(count <= MOST_OPTIONS, "NVRTC: too many options");
    const char *passed[MOST_OPTIONS];
    int passed_count = 0;
    bool hit = version() >= FIRST_WITH_CACHE;
    for (int i = 0; i < count; i++) {
        bool no_cache = !strcmp(options[i], "--no-cache");
        if (no_cache && version() < FIRST_WITH_CACHE) return NVRTC_ERROR_INVALID_OPTION;
        if (no_cache) hit = false;
        if (!no_cache || real_version() >= FIRST_WITH_CACHE) passed[passed_count++] = options[i];
    }
    int result = real()->compile(program, passed_count, passed);
    has_log = result || (!hit && sim_option("PTXAS_REPORT", 1));
    return (nvrtcResult)result;
}

nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram program, size_t *bytes) {
    *bytes = 1;
    return has_log ? (nvrtcResult)real()->log.size(program, bytes) : NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetProgramLog(nvrtcProgram program, char *log) {
    *log = '\0';
    return has_log ? (nvrtcResult)real()->log.get(program, log) : NVRTC_SUCCESS;
}

const char *nvrtcGetErrorString(nvrtcResult result) { return real()->error_string((int)result); }

nvrtcResult nvrtcCreateProgram(nvrtcProgram *program, const char *source, const char *name, int count,
                               const char *const *headers, const char *const *names) {
    return (nvrtcResult)real()->create((void **)program, source, name, count, headers, names);
}

nvrtcResult nvrtcDestroyProgram(nvrtcProgram *program) {
    return (nvrtcResult)real()->destroy((void **)program);
}

nvrtcResult nvrtcGetPTXSize(nvrtcProgram program, size_t *bytes) {
    return (nvrtcResult)real()->ptx.size(program, bytes);
}

nvrtcResult nvrtcGetPTX(nvrtcProgram program, char *ptx) {
    return (nvrtcResult)real()->ptx.get(program, ptx);
}

nvrtcResult nvrtcGetCUBINSize(nvrtcProgram program, size_t *bytes) {
    return (nvrtcResult)real()->cubin.size(program, bytes);
}

nvrtcResult nvrtcGetCUBIN(nvrtcProgram program, char *cubin) {
    return (nvrtcResult)real()->cubin.get(program, cubin);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
