#include "cli/inspect/inspect.h"

#include "engine/plan_cost.h"

#include <string.h>

static void print_as_json(Inspection *in, const Arguments *arguments, Text *out) {
    JsonTree *object = json_new_object();
    summary_as_json(in, arguments->launches, object);
    if (arguments->memory_map) buffers_as_json(in, object);
    if (arguments->kernels) kernels_as_json(in, object);
    json_print_line(out, object);
    json_free(object);
}

static bool show(Inspection *in, const Arguments *arguments, Text *out, Error *error) {
    const char *comma = arguments->why ? strchr(arguments->why, ',') : NULL;
    if (arguments->why && !comma)
        return FAIL(error, "--why takes the names of two values, as in --why h,logits");
    if (arguments->json) {
        print_as_json(in, arguments, out);
    } else if (comma) {
        const char *first = arena_substring(&in->arena, arguments->why, (size_t)(comma - arguments->why));
        if (!explain_fusion(&in->anatomy, first, comma + 1, out, error)) return false;
    } else if (arguments->kernel) {
        if (!describe_kernels(in, arguments->kernel, out, error)) return false;
    } else if (arguments->dot) {
        write_dot(in, out);
    } else {
        describe_summary(in, out);
        if (arguments->launches) list_launches(in->program, out);
        if (arguments->memory_map) describe_memory(in, out);
        if (arguments->kernels) list_kernels(in, out);
    }
    return !arguments->html || write_page(in, arguments->html, error);
}

// The program is the first stage's.
static void find_memory(Inspection *in) {
    in->memory = in->stages[0] = program_footprint(in->program, in->engine->device->threads);
    if (in->signature->mesh.pp < 2) return;
    MemoryChoices choices = {(int)in->program->micro_batches,
                             .keeps_gathered = in->engine->how.keep_gathered};
    PlanCost cost = plan_cost(in->engine, in->anatomy.model, in->anatomy.trains ? GOAL_TRAIN : GOAL_FORWARD,
                              recomputing(choices, (int)in->program->recomputed_quarters), NULL);
    memcpy(in->stages, cost.stages, sizeof in->stages);
    in->memory = cost.need;
}

bool inspect_plan(Engine *engine, Arguments *arguments, Text *out, Error *error) {
    int alone = !!arguments->why + !!arguments->kernel + arguments->dot;
    if (alone + (arguments->json || arguments->launches || arguments->memory_map || arguments->kernels) > 1)
        return FAIL(error, "each of --why, --kernel and --dot is a view of its own, and goes with no other");
    Inspection in = {.engine = engine};
    bool ok = anatomy_open(&in.anatomy, engine,
                           alone || arguments->memory_map || arguments->kernels || arguments->html, error);
    if (ok) {
        in.signature = &in.anatomy.model->signature;
        in.program = in.anatomy.program;
        find_memory(&in);
        ok = report_masks(in.anatomy.model, in.anatomy.trains, &in.masks, &in.arena, error) &&
             show(&in, arguments, out, error);
    }
    anatomy_free(&in.anatomy);
    arena_free(&in.arena);
    return ok;
}
