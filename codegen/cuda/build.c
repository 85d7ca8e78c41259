// Compiles printed kernels with NVRTC into one cubin, and keeps the PTX that it came from for newer cards.
#include <stdlib.h>
#include <string.h>

#include "base/cache.h"
#include "base/embedded.h"
#include "base/files.h"
#include "codegen/cuda/cuda.h"
#include "codegen/cuda/nvrtc.h"

const Backend cuda_backend = {cuda_print, cuda_build, cuda_adapt, cuda_print_batch};

// What one compilation gives.
enum { CUBIN, PTX, LOG, OUTPUTS };

static bool compile(const Nvrtc *nvrtc, const char *source, Strings options, Program *program, Bytes *outputs,
                    Arena *scratch, Error *error) {
    Strings headers = {0}, names = {0};
    for (const EmbeddedFile *file = embedded_files; file->name; file++) {
        if (!starts_with(file->name, "cuda/") && !starts_with(file->name, "shared/")) continue;
        VEC_PUSH(scratch, headers, file->contents.data);
        VEC_PUSH(scratch, names, path_name(file->name));
    }
    void *unit;
    int result = nvrtc->create(&unit, source, "kernels.cu", headers.count, headers.items, names.items);
    if (result) return FAIL_ENVIRONMENT(error, "NVRTC could not start: %s", nvrtc->error_string(result));
    result = nvrtc->compile(unit, options.count, options.items);
    outputs[CUBIN] = nvrtc_fetch(nvrtc->cubin, unit, &program->arena);
    outputs[PTX] = nvrtc_fetch(nvrtc->ptx, unit, &program->arena);
    outputs[LOG] = nvrtc_fetch(nvrtc->log, unit, scratch);
    bool ok = (!result && outputs[CUBIN].length && outputs[PTX].length) ||
              FAIL_ENVIRONMENT(error, "NVRTC %d.%d could not compile for %s: %s\n%.2000s", nvrtc->major,
                               nvrtc->minor, program->target, nvrtc->error_string(result), outputs[LOG].data);
    nvrtc->destroy(&unit);
    return ok;
}

// ptxas reports, under "Function properties for NAME", "N bytes spill stores" and then "Used N registers".
// The kernels run without the report, so one that it leaves out keeps 0 registers, for "unknown".
static void read_resources(Program *program, const char *log, Arena *scratch) {
    for (int i = 0; i < program->kernels.count; i++) {
        KernelInfo *kernel = &program->kernels.items[i];
        if (!kernel->cuda.block_threads) continue;
        const char *report = strstr(log, arena_format(scratch, "properties for %s\n", kernel->symbol));
        const char *spills = report ? strstr(report, "stack frame, ") : NULL,
                   *registers = report ? strstr(report, "Used ") : NULL;
        if (!spills || !registers) continue;
        kernel->cuda.spilled_bytes = strtoll(spills + strlen("stack frame, "), NULL, 10);
        kernel->cuda.registers = strtoll(registers + strlen("Used "), NULL, 10);
    }
}

static Strings choose_flags(const Nvrtc *nvrtc, Target target, Arena *arena) {
    // Contraction is off so that a recomputed value has the same bits in every kernel.
    static const char *const always[] = {"--std=c++17", "--fmad=false", "-default-device", "-w",
                                         "--ptxas-options=-v"};
    Strings flags = {0};
    VEC_PUSH(arena, flags, arena_format(arena, "--gpu-architecture=sm_%d", target.sm));
    for (int i = 0; i < COUNT_OF(always); i++) VEC_PUSH(arena, flags, always[i]);
    // A hit in NVRTC's own cache skips ptxas, and so its report. Versions without a cache refuse the flag.
    bool has_cache = nvrtc->major > 12 || (nvrtc->major == 12 && nvrtc->minor >= 9);
    if (has_cache) VEC_PUSH(arena, flags, "--no-cache");
    return flags;
}

static bool build_through_cache(const Nvrtc *nvrtc, const Strings *sources, Target target, Program *program,
                                Arena *scratch, Error *error) {
    const char *cache = cache_folder(scratch, error);
    if (!cache) return false;
    Text text = {0};
    text_put(&text, "#include \"kernel.cuh\"\n\n");
    for (int i = 0; i < sources->count; i++) text_put(&text, sources->items[i]);
    Bytes source = text_finish(&text, scratch);

    Strings flags = choose_flags(nvrtc, target, scratch);
    Digest key = digest_templates("cuda/"), keys[OUTPUTS];
    digest_add(&key, source);
    digest_add_string(&key, arena_format(scratch, "%d.%d", nvrtc->major, nvrtc->minor));
    for (int i = 0; i < flags.count; i++) digest_add_string(&key, flags.items[i]);

    Bytes outputs[OUTPUTS];
    bool cached = true;
    for (int i = 0; i < OUTPUTS; i++) {
        digest_add_string(&key, "next");
        keys[i] = key;
        cached = cached && cache_get(cache, key, i == LOG ? scratch : &program->arena, &outputs[i]);
    }
    if (!cached && !compile(nvrtc, source.data, flags, program, outputs, scratch, error)) return false;
    for (int i = 0; i < OUTPUTS && !cached; i++)
        if (!cache_put(cache, keys[i], outputs[i], error)) return false;
    if (!cached) cache_trim(cache);
    program->image = outputs[CUBIN];
    program->ptx = outputs[PTX];
    program->toolkit = nvrtc->major;
    read_resources(program, outputs[LOG].data, scratch);
    return true;
}

bool cuda_build(const Strings *sources, Target target, Program *program, Error *error) {
    Arena scratch = {0};
    Nvrtc nvrtc;
    bool ok =
        nvrtc_open(&nvrtc, error) && build_through_cache(&nvrtc, sources, target, program, &scratch, error);
    arena_free(&scratch);
    return ok;
}
