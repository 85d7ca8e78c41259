// For CUDA: gathers light, independent groups into batches, each of which is one launch. A launch costs as
// much as moving a few megabytes, and a step has hundreds of casts, partial sums and updates of that size.
//
// Light groups wait until a heavy one needs them. Then all that can run do, the later ones too.
#include "passes/fusion.h"

enum { LIGHT_ELEMENTS = 1 << 20 };

typedef struct {
    Fusion *f;
    Groups light, order;
    int *waiting;       // by group index: its needs that have not been ordered
    int before_updates; // groups that are not updates, and have not been ordered
    int launches;
} Batcher;

static bool is_update(const Group *group) { return group_anchor(group)->phase == PHASE_UPDATE; }

static bool reads_only_params(const Group *group) {
    for (int i = 0; i < group->reads.count; i++)
        if (group->reads.items[i].view->base->op != &op_param) return false;
    return group->reads.count;
}

// Moving it must not keep much more in memory: what updates read lives to the end of the step anyway.
static bool holds_little(const Group *group, const bool *outlives_backward) {
    for (int i = 0; i < group->reads.count; i++) {
        const Node *base = group->reads.items[i].view->base;
        if (node_size(base) > LIGHT_ELEMENTS && base->count && !outlives_backward[base->id]) return false;
    }
    for (int i = 0; i < group->users.count; i++)
        if (group_anchor(group->users.items[i])->op->kind == KIND_CAT &&
            group->users.items[i]->size > LIGHT_ELEMENTS)
            return false;
    return group->size <= LIGHT_ELEMENTS ||
           (group->reads.count && group->reduces_rows && group->members.count == 1);
}

static bool is_light(const Group *group, const bool *outlives_backward) {
    OpKind kind = group_anchor(group)->op->kind;
    if ((kind == KIND_SCAN || kind == KIND_SCATTER) && group->block > LONGEST_WALK) return false;
    return kind != KIND_LIBRARY && kind != KIND_COLLECTIVE && kind != KIND_LOOP &&
           !stands_apart(group_anchor(group)) &&
           (is_update(group) || group_refreshes(group) || reads_only_params(group) ||
            holds_little(group, outlives_backward));
}

static void append(Batcher *b, Group *group) {
    group->time = b->launches;
    b->before_updates -= !is_update(group);
    for (int i = 0; i < group->users.count; i++) b->waiting[group->users.items[i]->index]--;
    VEC_PUSH(&b->f->arena, b->order, group);
}

// Orders one batch: the light groups that wait for nothing.
static void run_ready(Batcher *b) {
    Groups ready = {0};
    int left = 0;
    for (int i = 0; i < b->light.count; i++) {
        Group *group = b->light.items[i];
        if (b->waiting[group->index] || (is_update(group) && b->before_updates))
            b->light.items[left++] = group;
        else
            VEC_PUSH(&b->f->arena, ready, group);
    }
    INVARIANT(ready.count > 0);
    b->light.count = left;
    for (int i = 0; i < ready.count; i++) {
        ready.items[i]->batched = ready.count > 1;
        append(b, ready.items[i]);
    }
    b->launches++;
}

// A carry is replaced only once all else in its turn has run.
static void order_section(Batcher *b, Group *const *groups, int count, const bool *outlives_backward) {
    Arena *arena = &b->f->arena;
    Groups heavy = {0};
    for (int i = 0; i < count; i++) {
        Groups *list = is_light(groups[i], outlives_backward) ? &b->light : &heavy;
        VEC_PUSH(arena, *list, groups[i]);
        b->before_updates += !is_update(groups[i]);
    }
    for (int i = 0; i < heavy.count; i++) {
        bool ends_turn = group_anchor(heavy.items[i])->op == &op_next;
        while (b->waiting[heavy.items[i]->index] || (ends_turn && b->light.count)) run_ready(b);
        append(b, heavy.items[i]);
        b->launches++;
    }
    while (b->light.count) run_ready(b);
}

// What refreshes the copies of weights comes first, and shares no launch with the step.
void batch_light_groups(Fusion *f) {
    Batcher b = {f, .waiting = NEW_ARRAY(&f->arena, int, f->groups.count)};
    bool *outlives_backward = NEW_ARRAY(&f->arena, bool, f->graph->nodes.count);
    Groups refresh = {0}, step = {0};
    for (int i = 0; i < f->groups.count; i++) {
        Group *group = f->groups.items[i];
        Groups *list = group_refreshes(group) ? &refresh : &step;
        VEC_PUSH(&f->arena, *list, group);
        b.waiting[group->index] = group->needs.count;
        for (int r = 0; r < group->reads.count && is_update(group); r++)
            outlives_backward[group->reads.items[r].view->base->id] = true;
    }
    order_section(&b, refresh.items, refresh.count, outlives_backward);
    Group *const *groups = step.items;
    int count = step.count;
    for (int first = 0, end = 0; first < count; first = end) {
        while (end < count && group_section(groups[end]) == group_section(groups[first])) end++;
        order_section(&b, groups + first, end - first, outlives_backward);
    }
    f->groups = b.order;
}
