// Compiles printed kernels with NVRTC into one cubin, and keeps the PTX that it came from for newer cards.
#include "base/embedded.h"
#include "base/files.h"
#include "codegen/cache.h"
#include "codegen/cuda/cuda.h"
#include "codegen/cuda/nvrtc.h"

const Backend cuda_backend = {cuda_print, cuda_build};

static bool compile(const Nvrtc *nvrtc, const char *source, Strings options, Program *program, Arena *scratch,
                    Error *error) {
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
    program->image = nvrtc_fetch(nvrtc->cubin, unit, &program->arena);
    program->ptx = nvrtc_fetch(nvrtc->ptx, unit, &program->arena);
    bool ok = (!result && program->image.length && program->ptx.length) ||
              FAIL_ENVIRONMENT(error, "NVRTC %d.%d could not compile for %s: %s\n%.2000s", nvrtc->major,
                               nvrtc->minor, program->target, nvrtc->error_string(result),
                               nvrtc_fetch(nvrtc->log, unit, scratch).data);
    nvrtc->destroy(&unit);
    return ok;
}

static bool build_through_cache(const Nvrtc *nvrtc, const Strings *sources, Target target, Program *program,
                                Arena *scratch, Error *error) {
    const char *cache = cache_folder(scratch, error);
    if (!cache) return false;
    Text text = {0};
    text_put(&text, "#include \"kernel.cuh\"\n\n");
    for (int i = 0; i < sources->count; i++) text_put(&text, sources->items[i]);
    Bytes source = text_finish(&text, scratch);

    // Contraction is off so that a recomputed value has the same bits in every kernel.
    const char *flags[] = {arena_format(scratch, "--gpu-architecture=sm_%d", target.sm), "--std=c++17",
                           "--fmad=false", "-w"};
    Digest cubin_key = digest_templates("cuda/");
    digest_add(&cubin_key, source);
    digest_add_string(&cubin_key, arena_format(scratch, "%d.%d", nvrtc->major, nvrtc->minor));
    for (int i = 0; i < COUNT_OF(flags); i++) digest_add_string(&cubin_key, flags[i]);
    Digest ptx_key = cubin_key;
    digest_add_string(&ptx_key, "ptx");

    if (cache_get(cache, cubin_key, &program->arena, &program->image) &&
        cache_get(cache, ptx_key, &program->arena, &program->ptx))
        return true;
    return compile(nvrtc, source.data, (Strings){flags, COUNT_OF(flags)}, program, scratch, error) &&
           cache_put(cache, cubin_key, program->image, error) &&
           cache_put(cache, ptx_key, program->ptx, error);
}

bool cuda_build(const Strings *sources, Target target, Program *program, Error *error) {
    Arena scratch = {0};
    Nvrtc nvrtc;
    bool ok =
        nvrtc_open(&nvrtc, error) && build_through_cache(&nvrtc, sources, target, program, &scratch, error);
    arena_free(&scratch);
    return ok;
}
