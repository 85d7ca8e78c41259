#include <stdio.h>

#include "model/toolkit.h"
#include "runtime/cuda/gpu.h"

void nvtx_open(Nvtx *nvtx) {
    static const char *const names[] = {"libnvtx3interop.so.1", "libnvToolsExt.so.1", NULL};
    const LibraryFunction functions[] = {
        {"nvtxRangePushA", &nvtx->push}, {"nvtxRangePop", &nvtx->pop}, {"nvtxMarkA", &nvtx->mark}};
    void *library = open_toolkit_library(names);
    if (!library || find_functions(library, functions, COUNT_OF(functions))) *nvtx = (Nvtx){0};
}

void nvtx_push(const Nvtx *nvtx, const char *name) {
    if (nvtx->push) nvtx->push(name);
}

void nvtx_pop(const Nvtx *nvtx) {
    if (nvtx->pop) nvtx->pop();
}

void nvtx_mark_tensors(const Nvtx *nvtx, const Launch *launch, const GpuAddress *bases) {
    static const char *const uses[] = {[USE_READ] = "reads", [USE_WRITE] = "writes", [USE_FILL] = "fills"};
    for (int i = 0; nvtx->mark && i < launch->args.count; i++) {
        Address arg = launch->args.items[i];
        if (arg.space == SPACE_NONE) continue;
        char text[128];
        snprintf(text, sizeof text, "%s %" PRId64 " bytes at %#llx through %#llx", uses[arg.use], arg.bytes,
                 bases[arg.space] + (GpuAddress)arg.start, bases[arg.space] + (GpuAddress)arg.offset);
        nvtx->mark(text);
    }
}
