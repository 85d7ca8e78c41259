#include "diagnose/anatomy.h"

#include <stdlib.h>
#include <string.h>

#include "codegen/emit.h"
#include "ir/text.h"

// A floating value is computed in every launch that needs it.
static void collect(Fusion *f, Node *node, int stamp, int *stamps, Nodes *contents) {
    stamps[node->id] = stamp;
    for (int i = 0; i < node->count; i++) {
        Node *base = view_of(&f->views, node->in[i])->base;
        if (base->count && !f->of[base->id].placed && stamps[base->id] != stamp)
            collect(f, base, stamp, stamps, contents);
    }
    VEC_PUSH(&f->arena, *contents, node);
}

static void list_contents(Anatomy *a) {
    Fusion *f = a->fusion;
    int *stamps = NEW_ARRAY(&f->arena, int, f->graph->nodes.count);
    a->contents = NEW_ARRAY(&f->arena, Nodes, a->notes.times.count);
    for (int launch = 0, first = 0; launch < a->notes.times.count; launch++) {
        int time = a->notes.times.items[launch];
        while (f->groups.items[first]->time < time) first++;
        for (int g = first; g < f->groups.count && f->groups.items[g]->time == time; g++)
            for (int m = 0; m < f->groups.items[g]->members.count; m++)
                collect(f, f->groups.items[g]->members.items[m], launch + 1, stamps, &a->contents[launch]);
    }
}

// The passes are deterministic, so running them again describes a program that came from a plan.
bool anatomy_open(Anatomy *a, Engine *engine, bool in_depth, Error *error) {
    Request request;
    *a = (Anatomy){0};
    if (!engine_main_request(engine, &request, error) ||
        !(a->program = engine_program(engine, &request, error)) ||
        !(a->model = engine_lower(engine, &request, error)))
        return false;
    a->trains = request.goal == GOAL_TRAIN;
    if (!in_depth) return true;
    PassContext context = engine_pass_context(engine, a->model, request.goal, error);
    context.memory.micro_batches = (int)a->program->micro_batches;
    context.memory = recomputing(context.memory, (int)a->program->recomputed_quarters);
    context.only_sizes = true;
    context.notes = &a->notes;
    Program *again = program_new();
    bool ok = (a->fusion = run_pipeline(a->model->builder.graph, &context)) &&
              emit_program(a->fusion, engine->target, &context, again) &&
              ((again->launches.count == a->program->launches.count &&
                again->kernels.count == a->program->kernels.count) ||
               FAIL(error, "another version of tpcc made this plan, so compile it again to look inside"));
    program_free(again);
    if (!ok) return false;
    a->names = graph_names(a->fusion->graph, &a->fusion->arena);
    list_contents(a);
    return true;
}

void anatomy_free(Anatomy *anatomy) {
    fusion_free(anatomy->fusion);
    model_free(anatomy->model);
}

int launch_at(const Anatomy *anatomy, int time) {
    int low = 0, high = anatomy->notes.times.count - 1;
    while (low < high) {
        int middle = (low + high) / 2;
        if (anatomy->notes.times.items[middle] < time)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

Strings nodes_of_launch(const Anatomy *anatomy, int launch, Arena *arena) {
    static const char *const roles[] = {"", "gradient of ", "norm of ", "update of "};
    Strings all = {0};
    Map seen = {0};
    for (int i = 0; i < anatomy->contents[launch].count; i++) {
        const Node *node = anatomy->contents[launch].items[i];
        const char *label = node->origin.label ? node->origin.label : "the step's scalars",
                   *entry = arena_format(arena, "%s%s", node->origin.label ? roles[node->phase] : "", label);
        if (!map_get(&seen, entry)) VEC_PUSH(arena, all, entry);
        map_put(arena, &seen, entry, arena);
    }
    return all;
}

// A name is a value's in a dump, with its percent sign, or else one that the model assigns.
static bool is_named(const Anatomy *a, const Node *node, const char *name) {
    if (*name == '%') return !strcmp(a->names[node->id], name);
    if (node->name && !strcmp(node->name, name)) return true;
    return node->phase == PHASE_FORWARD && node->origin.assigns && !strcmp(node->origin.assigns, name);
}

static bool computes(const Anatomy *a, int launch, const char *name) {
    for (int i = 0; i < a->contents[launch].count; i++)
        if (is_named(a, a->contents[launch].items[i], name)) return true;
    return false;
}

static bool check_name(const Anatomy *a, const char *name, Error *error) {
    Suggestion near = {.wanted = name};
    for (int launch = 0; launch < a->notes.times.count; launch++)
        if (computes(a, launch, name)) return true;
    if (model_value(a->model, name))
        return FAIL(
            error,
            "no kernel computes '%s': it is an input, a parameter or a view, or the step does not need it",
            name);
    suggest_keys(&near, &a->model->values);
    return FAIL(error, "the step has no value named '%s'%s", name, did_you_mean(&near).text);
}

static const Node *placed_from(const Anatomy *a, int launch, const char *name) {
    const Nodes *contents = &a->contents[launch];
    int i = 0;
    while (!is_named(a, contents->items[i], name)) i++;
    while (!a->fusion->of[contents->items[i]->id].placed) i++;
    return contents->items[i];
}

// Two launches that compute the two names, and a placed node of each.
typedef struct {
    int launches[2];
    const char *names[2];
    const Node *nodes[2];
    int distance;
} Pair;

// A name may be assigned several times. One launch that has both is best, then one that reads the other's,
// then the nearest.
static void consider(const Anatomy *a, int later, const char *name, const char *other, Pair *best) {
    for (int earlier = later; earlier >= 0; earlier--) {
        if (!computes(a, earlier, other)) continue;
        Pair pair = {{earlier, later},
                     {other, name},
                     {placed_from(a, earlier, other), placed_from(a, later, name)},
                     later - earlier};
        const Nodes *contents = &a->contents[later];
        for (int i = 0; pair.distance && i < contents->count; i++)
            for (int k = 0; k < contents->items[i]->count && pair.distance > 0; k++) {
                const Node *value = view_of(&a->fusion->views, contents->items[i]->in[k])->base;
                if (a->fusion->of[value->id].group != a->fusion->of[pair.nodes[0]->id].group) continue;
                int placed = i;
                while (!a->fusion->of[contents->items[placed]->id].placed) placed++;
                pair.nodes[1] = contents->items[placed];
                pair.distance = -1;
            }
        if (earlier == later) pair.distance = -2;
        if (pair.distance < best->distance) *best = pair;
    }
}

bool explain_fusion(const Anatomy *a, const char *first, const char *second, Text *out, Error *error) {
    if (!check_name(a, first, error) || !check_name(a, second, error)) return false;
    Pair pair = {.distance = INT32_MAX};
    for (int launch = 0; launch < a->notes.times.count; launch++) {
        if (computes(a, launch, second)) consider(a, launch, second, first, &pair);
        if (computes(a, launch, first)) consider(a, launch, first, second, &pair);
    }
    if (pair.launches[0] == pair.launches[1]) {
        text_printf(out, "'%s' and '%s' are fused, in launch %d: %s\n", first, second, pair.launches[0],
                    launch_kernel(a->program, pair.launches[0])->summary);
        return true;
    }
    for (int i = 0; i < 2; i++)
        text_printf(out, "'%s' is in launch %d: %s\n", pair.names[i], pair.launches[i],
                    launch_kernel(a->program, pair.launches[i])->summary);
    text_printf(out, "They are not fused, because %s.\n",
                explain_apart(a->fusion, a->fusion->of[pair.nodes[0]->id].group, pair.nodes[1]));
    return true;
}
