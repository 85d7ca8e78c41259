// Linked into a second tpcc, which miscompiles wherever $PLANTED says, for `tpcc test --bisect` to find.
#include <stdlib.h>
#include <string.h>

#include "codegen/cpu/cpu.h"
#include "ir/builder.h"
#include "passes/pipeline.h"

// NOLINTBEGIN(bugprone-reserved-identifier): these are the linker's names
Graph *__real_simplify(const Graph *graph, const PassContext *context),
    *__wrap_simplify(const Graph *graph, const PassContext *context);
void __real_cpu_print(const Kernel *kernel, KernelInfo *info, Text *out),
    __wrap_cpu_print(const Kernel *kernel, KernelInfo *info, Text *out);
void __real_plan_memory(Fusion *fusion, bool reuses), __wrap_plan_memory(Fusion *fusion, bool reuses);

static bool is_planted(const char *where) {
    const char *planted = getenv("PLANTED");
    return planted && !strcmp(planted, where);
}

// A maximum becomes a minimum, or in an update a square root becomes nothing.
Graph *__wrap_simplify(const Graph *graph, const PassContext *context) {
    Graph *simpler = __real_simplify(graph, context);
    for (Node **node = simpler->nodes.items; node < END_OF(simpler->nodes); node++) {
        if (is_planted("simplify") && (*node)->op == &op_maximum && (*node)->dtype == F32)
            (*node)->op = &op_minimum;
        if (is_planted("update") && (*node)->op == &op_sqrt && (*node)->phase == PHASE_UPDATE)
            (*node)->op = &op_abs;
    }
    return simpler;
}

void __wrap_cpu_print(const Kernel *kernel, KernelInfo *info, Text *out) {
    __real_cpu_print(kernel, info, out);
    for (char *call = out->data; is_planted("kernel") && (call = strstr(call, "exp_f32"));)
        memcpy(call, (char[]){'a', 'b', 's'}, 3);
}

// Gradients are put on top of each other.
void __wrap_plan_memory(Fusion *fusion, bool reuses) {
    __real_plan_memory(fusion, reuses);
    for (int i = 0; reuses && is_planted("memory") && i < fusion->buffers.count; i++)
        if (fusion->buffers.items[i]->owner->op->kind == KIND_POINTWISE &&
            dtype_is_float(fusion->buffers.items[i]->owner->dtype) &&
            fusion->buffers.items[i]->owner->phase == PHASE_BACKWARD)
            fusion->buffers.items[i]->offset = 0;
}
// NOLINTEND(bugprone-reserved-identifier)
