// A variable's next value is written over its old one, which other updates may still need.
#include "ir/build.h"
#include "ir/variables.h"
#include "passes/fusion.h"

// By node id: the groups of the update phase that read that variable. All others run earlier anyway.
static Groups *find_late_readers(const Fusion *f, Arena *arena) {
    Groups *readers = NEW_ARRAY(arena, Groups, f->graph->nodes.count);
    for (Group *const *group = f->groups.items; group < END_OF(f->groups); group++) {
        if (group_anchor(*group)->phase != PHASE_UPDATE) continue;
        for (const Read *read = (*group)->reads.items; read < END_OF((*group)->reads); read++)
            if (is_variable(read->view->base)) VEC_PUSH(arena, readers[read->view->base->id], *group);
    }
    return readers;
}

// Whether its own kernel reads each element only just before it writes that one.
static bool overwrites_as_it_reads(const Fusion *f, const Root *root) {
    const Placement *own = &f->of[root->value->id];
    if (own->per_row || own->stage < own->group->last_stage) return false;
    for (const Read *read = own->group->reads.items; read < END_OF(own->group->reads); read++)
        if (read->view->base == root->target && !(read->aligned && view_is_whole(read->view))) return false;
    return true;
}

static bool write_after_readers(Fusion *f, const Root *root, Groups readers) {
    Group *writer = f->of[root->value->id].group;
    for (int i = 0; i < readers.count; i++) {
        Group *reader = readers.items[i];
        if (reader == writer ? !overwrites_as_it_reads(f, root)
                             : !order_groups_if_possible(f, reader, writer))
            return false;
    }
    return true;
}

// Sets `waits` for each root that cannot be written in place. Returns whether there was none.
static bool order_updates(Fusion *f, bool *waits, Arena *arena) {
    const Groups *readers = find_late_readers(f, arena);
    bool safe = true;
    for (int i = 0; i < f->graph->roots.count; i++) {
        const Root *root = &f->graph->roots.items[i];
        if (root->kind != ROOT_UPDATE || !is_variable(root->target)) continue;
        waits[i] = !write_after_readers(f, root, readers[root->target->id]);
        safe &= !waits[i];
    }
    return safe;
}

// The copies come last and stand apart, so nothing needs them, and they can follow any reader.
static Graph *with_copies(const Graph *graph, const bool *waits) {
    Error error = {0};
    Rewriter r = rewriter_new(graph, &error);
    rewrite_nodes(&r, NULL);
    rewrite_roots(&r);
    Root *roots = r.b.graph->roots.items;
    for (int apart = 0; apart < 2; apart++)
        for (int i = 0; i < graph->roots.count; i++) {
            if (!waits[i]) continue;
            builder_follow(&r.b, roots[i].value);
            roots[i].value = ir_pin(&r.b, roots[i].value, apart);
        }
    INVARIANT(!error.status);
    return rewriter_finish(&r);
}

Fusion *fuse(Graph *legal) {
    for (Graph *graph = legal;;) {
        Arena scratch = {0};
        Fusion *f = group_nodes(graph);
        bool *waits = NEW_ARRAY(&scratch, bool, graph->roots.count);
        graph = order_updates(f, waits, &scratch) ? NULL : with_copies(graph, waits);
        arena_free(&scratch);
        if (!graph) return f;
        fusion_free(f);
    }
}
