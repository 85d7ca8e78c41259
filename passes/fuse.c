// Groups the placed nodes. In graph order, each joins the group of something that it reads, or of a node
// that reads the same tensor, if it fits that group's loop; otherwise it starts a group.
#include <stdlib.h>

#include "ir/ops/convolve.h"
#include "ir/text.h"
#include "passes/fusion.h"

enum {
    MOST_MEMBERS = 32,
    MOST_READS = 32,
    MOST_OPS = 512,       // since a compiler's time grows faster than a loop's length
    RECENT_GROUPS = 48,   // an older group is never delayed for a new member, which keeps fusion linear
    RECENT_SIBLINGS = 8,  // sharing a load is worth less, and can keep more tensors alive
    LONGEST_SEARCH = 512, // for a cycle; past it, assume that there is one
};

typedef struct {
    Fusion *f;
    Group **last_reader; // by node id
    Group *last_collective;
} Fuser;

static void add_read(Arena *arena, Reads *reads, Read read) {
    for (int i = 0; i < reads->count; i++) {
        const Read *known = &reads->items[i];
        if (known->view->base == read.view->base && known->aligned == read.aligned &&
            layout_equal(&known->view->layout, &read.view->layout))
            return;
    }
    VEC_PUSH(arena, *reads, read);
}

// Looks through floating nodes.
static void collect_reads(Fusion *f, const Node *node, Reads *reads) {
    for (int i = 0; i < node->count; i++) {
        const View *view = view_of(&f->views, node->in[i]);
        Read read = {view, operand_is_inline(node, i)};
        if (node->op->kind == KIND_CAT)
            VEC_PUSH(&f->arena, *reads, read); // distinct, and perhaps very many
        else if (f->of[view->base->id].placed || view->base->op->kind == KIND_STORED)
            add_read(&f->arena, reads, read);
        else
            collect_reads(f, view->base, reads);
    }
}

static int64_t domain_of(const Node *node) {
    if (node->op->kind == KIND_REDUCE) return node_size(node->in[0]);
    return node_size(node->op->kind == KIND_SCATTER ? node->in[1] : node);
}

static bool is_joinable(const Node *node) {
    OpKind kind = node->op->kind;
    return kind == KIND_POINTWISE || kind == KIND_GATHER || kind == KIND_REDUCE;
}

// These return NULL if nothing stands in the way. `inspect --why` shows their words.
static const char *why_not_in_loop(const Group *group, const Node *node) {
    static const char other_size[] = "they loop over different numbers of elements";
    const Node *anchor = group_anchor(group);
    bool product = takes_epilogue(anchor);
    if (!product && !is_joinable(anchor))
        return "the first one's kernel has a loop of its own, which takes no more work";
    if (anchor->section != node->section) return "a loop begins or ends between them";
    if (is_lasting_copy(anchor) != is_lasting_copy(node)) return "a copy of a weight lasts between steps";
    if ((anchor->phase == PHASE_UPDATE) != (node->phase == PHASE_UPDATE))
        return "updates wait until all else has read the old values";
    if (node->op->kind != KIND_REDUCE)
        return node_size(node) == group->size ||
                       (group->reduces_rows && node_size(node) == group->size / group->columns)
                   ? NULL
                   : other_size;
    if (domain_of(node) != group->size) return other_size;
    if (group->columns && group->columns != node->in[0]->shape.dims[1])
        return "their rows have different lengths";
    if (reduces_a_row(node))
        return product ? "the second reduces whole rows, and a matmul hands its epilogue only tiles" : NULL;
    return (!group->block || group->block == node->attrs[REDUCE_BLOCK].i) &&
                   (anchor->op->kind != KIND_MATMUL || anchor->shape.rank == 2)
               ? NULL
               : "they take their rows in different blocks";
}

// Whether a member's value is at hand at the point of the loop where `node` wants it.
static bool at_hand(const Fusion *f, const Group *group, const Node *node, Read read) {
    const Node *member = read.view->base;
    if (!read.aligned || reduces_columns(member)) return false;
    if (!f->of[member->id].per_row || domain_of(node) != group->size) return view_is_whole(read.view);
    Layout along_rows = layout_repeated(layout_dense(node_size(member)), group->columns);
    return layout_equal(&read.view->layout, &along_rows);
}

static bool may_need(Fusion *f, Group *from, const Group *wanted) {
    Group *stack[LONGEST_SEARCH] = {from};
    int count = 1, pushed = 1, search = ++f->searches;
    while (count) {
        const Group *group = stack[--count];
        if (group == wanted) return true;
        for (int i = 0; group->depth > wanted->depth && i < group->needs.count; i++) {
            Group *next = group->needs.items[i];
            if (next->visited == search) continue;
            if (++pushed > LONGEST_SEARCH) return true;
            next->visited = search;
            stack[count++] = next;
        }
    }
    return false;
}

static const char *why_not_join(Fuser *u, const Group *group, const Node *node, Reads reads, int oldest) {
    const char *reason = why_not_in_loop(group, node);
    for (int i = 0; !reason && i < reads.count; i++) {
        Group *source = u->f->of[reads.items[i].view->base->id].group;
        if (source == group && !at_hand(u->f, group, node, reads.items[i]))
            return "the second reads the first in another order, or only once it is complete";
        if (source && source != group && source->depth >= group->depth &&
            (group->index < oldest || may_need(u->f, source, group)))
            return "another kernel must run between them";
    }
    return !reason && (group->members.count >= MOST_MEMBERS || group->reads.count >= MOST_READS ||
                       group->ops >= MOST_OPS)
               ? "the first one's kernel is full"
               : reason;
}

// The latest producer's group that will do, or failing that the latest sibling's.
static Group *choose_group(Fuser *u, const Node *node, Reads reads) {
    Group *best = NULL;
    for (int siblings = 0; siblings < 2 && !best; siblings++) {
        int oldest = siblings ? u->f->groups.count - RECENT_SIBLINGS : 0;
        for (int i = 0; i < reads.count; i++) {
            const Node *base = reads.items[i].view->base;
            Group *group = siblings ? u->last_reader[base->id] : u->f->of[base->id].group;
            if (!group || group->index < oldest || (best && group->index <= best->index)) continue;
            if (siblings && (node_size(base) < domain_of(node) || !is_joinable(group_anchor(group))))
                continue;
            if (!why_not_join(u, group, node, reads, u->f->groups.count - RECENT_GROUPS)) best = group;
        }
    }
    return best;
}

static Group *new_group(Fusion *f, const Node *node) {
    Group *group = NEW(&f->arena, Group);
    *group = (Group){.index = f->groups.count, .size = domain_of(node)};
    if (node->op->kind == KIND_MATMUL) group->columns = shape_last(node->shape);
    if (is_convolution(node) && takes_epilogue(node))
        group->columns = shape_span(node->shape, node->shape.rank - 2, node->shape.rank);
    if (node->op->kind == KIND_SCAN || node->op->kind == KIND_SCATTER) {
        group->columns = shape_span(node->shape, node_axis(node) + 1, node->shape.rank);
        group->block = node->in[1]->shape.dims[node_axis(node)];
    }
    VEC_PUSH(&f->arena, f->groups, group);
    return group;
}

static void deepen(Group *group, int depth) {
    if (group->depth >= depth) return;
    group->depth = depth;
    for (int i = 0; i < group->users.count; i++) deepen(group->users.items[i], depth + 1);
}

static void add_need(Fusion *f, Group *group, Group *needed) {
    VEC_PUSH(&f->arena, group->needs, needed);
    VEC_PUSH(&f->arena, needed->users, group);
    deepen(group, needed->depth + 1);
}

static void add_outside_read(Fuser *u, Group *group, Read read) {
    Fusion *f = u->f;
    Placement *source = &f->of[read.view->base->id];
    if (group_anchor(group)->op->kind == KIND_CAT)
        VEC_PUSH(&f->arena, group->reads, read);
    else
        add_read(&f->arena, &group->reads, read);
    u->last_reader[read.view->base->id] = group;
    if (!source->group) return;
    source->stored = true;
    add_need(f, group, source->group);
}

static void join(Fuser *u, Group *group, Node *node, Reads reads) {
    Placement *own = &u->f->of[node->id];
    own->group = group;
    group->ops += own->ops;
    own->per_row = reduces_a_row(node) || (is_joinable(node) && domain_of(node) != group->size);
    own->stored |= !is_joinable(node) && !takes_epilogue(node);
    VEC_PUSH(&u->f->arena, group->members, node);
    for (int i = 0; i < reads.count; i++) {
        const Placement *source = &u->f->of[reads.items[i].view->base->id];
        if (source->group == group)
            own->stage = (int)max64(own->stage, source->stage);
        else
            add_outside_read(u, group, reads.items[i]);
    }
    if (domain_of(node) == group->size) group->last_stage = (int)max64(group->last_stage, own->stage);
    if (node->op->kind == KIND_REDUCE) group->columns = node->in[0]->shape.dims[1];
    if (reduces_columns(node)) group->block = node->attrs[REDUCE_BLOCK].i;
    group->reduces_rows |= reduces_a_row(node);
    own->stage += reduces_a_row(node);
}

bool order_groups_if_possible(Fusion *f, Group *first, Group *then) {
    if (may_need(f, first, then)) return false;
    add_need(f, then, first);
    return true;
}

Fusion *group_nodes(Graph *graph) {
    Fusion *f = must_realloc(NULL, sizeof *f);
    *f = (Fusion){.graph = graph, .views = {graph, &f->arena}};
    f->uses = graph_count_uses(graph, &f->arena);
    f->of = NEW_ARRAY(&f->arena, Placement, graph->nodes.count);
    place_nodes(f);

    Fuser u = {f, NEW_ARRAY(&f->arena, Group *, graph->nodes.count)};
    for (int id = 0; id < graph->nodes.count; id++) {
        Node *node = graph->nodes.items[id];
        if (!f->of[id].placed) continue;
        Reads reads = {0};
        collect_reads(f, node, &reads);
        Group *group = node->op->kind == KIND_RESULT              ? f->of[node->in[0]->id].group
                       : is_joinable(node) && !stands_apart(node) ? choose_group(&u, node, reads)
                                                                  : NULL;
        join(&u, group ? group : new_group(f, node), node, reads);
        if (node->op->kind != KIND_COLLECTIVE) continue;
        // Ranks fuse differently, but must start their collectives in one order.
        if (u.last_collective) add_need(f, f->of[id].group, u.last_collective);
        u.last_collective = f->of[id].group;
    }
    return f;
}

void fusion_free(Fusion *fusion) {
    if (!fusion) return;
    graph_free(fusion->graph);
    arena_free(&fusion->arena);
    free(fusion);
}

const char *explain_apart(Fusion *f, const Group *group, const Node *reader) {
    Reads reads = {0};
    collect_reads(f, reader, &reads);
    bool is_read = false;
    for (int i = 0; i < reads.count; i++) is_read |= f->of[reads.items[i].view->base->id].group == group;
    const char *reason =
        !is_joinable(reader) || stands_apart(reader)
            ? arena_format(&f->arena, "a %s starts a kernel of its own, and reads its operands from memory",
                           reader->op->name)
            : why_not_join(&(Fuser){f}, group, reader, reads, 0);
    return reason    ? reason
           : is_read ? "the second could join only one kernel, and another that it reads came later"
                     : "the second does not read the first directly, and they share no large operand while "
                       "near each other";
}

void fusion_print(const Fusion *fusion, Text *out) {
    Arena scratch = {0};
    const char **names = graph_names(fusion->graph, &scratch);
    for (int i = 0; i < fusion->groups.count; i++) {
        const Group *group = fusion->groups.items[i];
        text_printf(out, "group %d: %" PRId64 " elements", group->index, group->size);
        if (group->columns) text_printf(out, " in rows of %" PRId64, group->columns);
        if (group->batched) text_printf(out, ", in batch %d", group->time);
        text_put(out, "\n  reads");
        for (int r = 0; r < group->reads.count; r++)
            text_printf(out, " %s", names[group->reads.items[r].view->base->id]);
        text_put(out, "\n  stores");
        for (int m = 0; m < group->members.count; m++)
            if (fusion->of[group->members.items[m]->id].stored)
                text_printf(out, " %s", names[group->members.items[m]->id]);
        text_put(out, "\n");
        for (int m = 0; m < group->members.count; m++) node_print(group->members.items[m], names, out);
    }
    arena_free(&scratch);
}
