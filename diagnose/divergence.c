#include "diagnose/divergence.h"

#include "diagnose/trace.h"

static const Node *find_culprit(Trace *trace) {
    const Node *culprit = NULL;
    for (int i = 0; i < trace->step->roots.count && !culprit; i++) {
        const Root *root = &trace->step->roots.items[i];
        if (i == STEP_LOSS || root->kind == ROOT_GRADIENT) culprit = trace_non_finite(trace, root->value);
    }
    return culprit;
}

// The step changed no weight, so running it again shows where things went wrong.
void explain_divergence(Engine *engine, const Request *request, const Executable *ran,
                        const StepSettings *settings, Error *error) {
    Error obstacle = {0};
    Arena scratch = {0};
    Trace trace;
    if (trace_step(engine, request, ran, settings, &trace, &obstacle)) {
        const Node *culprit = find_culprit(&trace);
        error_append(error, "\n%s",
                     culprit ? describe_non_finite(&trace, culprit, &scratch)
                             : "every gradient is finite, but the sum of their squares overflows f32");
    } else {
        error_append(error, "\nthe cause could not be traced: %s", obstacle.message);
    }
    trace_free(&trace);
    arena_free(&scratch);
}
