#include "diagnose/masks.h"

#include <string.h>

#include "passes/masks/mask.h"
#include "passes/pipeline.h"

static bool has_mask(const Node *node) {
    return node->op == &op_flash_attention && !is_absent(node->in[FLASH_BIAS]);
}

// A call with no name has values that only its caller's name tells apart.
static const char *label_of(const Node *node, Arena *arena) {
    Origin origin = node->origin;
    if (!origin.module || !*origin.module || starts_with(origin.assigns, origin.module)) return origin.label;
    return arena_format(arena, "%s in %.*s", origin.label, (int)strlen(origin.module) - 1, origin.module);
}

static const char *why_not_fused(const Mask *mask, Arena *arena) {
    const bool *in_use = terms_in_use(mask, arena);
    for (int t = 0; t < mask->terms.count; t++) {
        const Term *term = &mask->terms.items[t];
        const Node *node = term->node;
        if (!in_use[t] || is_step(term) || !varies_with_both(term) || is_generated(node)) continue;
        if (!term->why_leaf)
            return arena_format(arena, "'%s' is a whole tensor", node->name ? node->name : node->op->name);
        return arena_format(arena, "%s is stored, because %s", label_of(node, arena), term->why_leaf);
    }
    return NULL;
}

static MaskFacts study(const Node *attention, Arena *arena) {
    Mask mask = read_fusable_mask(attention->in[FLASH_BIAS], arena);
    Band band = find_band(&mask, attention->attrs[FLASH_CAUSAL].i);
    return (MaskFacts){.label = label_of(attention, arena),
                       .causal = band.causal,
                       .window = band.window,
                       .skipped = hidden_share(&mask, band),
                       .finds_blocks = wants_blocks(&mask, band),
                       .why_not = band.is_all ? NULL : why_not_fused(&mask, arena)};
}

static void study_all(const Graph *graph, const bool *varies, MaskReport *report, Arena *arena) {
    const int *uses = graph_count_uses(graph, arena);
    Nodes first_users = {0};
    for (int id = 0; id < graph->nodes.count; id++) {
        Node *node = graph->nodes.items[id];
        if (!uses[id] || !has_mask(node)) continue;
        int m = 0;
        while (m < first_users.count &&
               (first_users.items[m]->in[FLASH_BIAS] != node->in[FLASH_BIAS] ||
                first_users.items[m]->attrs[FLASH_CAUSAL].i != node->attrs[FLASH_CAUSAL].i))
            m++;
        if (m == first_users.count) {
            VEC_PUSH(arena, first_users, node);
            VEC_PUSH(arena, *report, study(node, arena));
        }
        report->items[m].layers++;
        report->items[m].stores_gradient = varies && varies[node->in[FLASH_BIAS]->id];
    }
}

// The forward graph has the masks that the masks pass will see, and takes far less time to reach.
bool report_masks(const Model *model, bool trains, MaskReport *report, Arena *arena, Error *error) {
    const Graph *lowered = model->builder.graph;
    bool any = false;
    for (int id = 0; id < lowered->nodes.count; id++) any |= has_mask(lowered->nodes.items[id]);
    if (!any) return true;
    Graph *plain = graph_decompose(lowered, error),
          *simple = plain ? simplify(plain, &(PassContext){.error = error}) : NULL;
    if (simple)
        study_all(simple, trains ? find_varying(simple, &model->signature, arena) : NULL, report, arena);
    graph_free(plain);
    graph_free(simple);
    return !error->status;
}
