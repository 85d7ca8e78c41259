// Lets collectives run beside the kernels. They start, and finish, in the order of the graph, which is the
// same on every rank.
#include <string.h>

#include "passes/fusion.h"

static bool communicates(const Group *group) { return group_anchor(group)->op->kind == KIND_COLLECTIVE; }

static bool is_long(const Group *group) {
    return group_anchor(group)->op->kind == KIND_MATMUL || group_anchor(group)->op->kind == KIND_LIBRARY;
}

static bool needs(const Group *group, const Group *other) {
    for (int i = 0; i < group->needs.count; i++)
        if (group->needs.items[i] == other) return true;
    return false;
}

static bool may_precede(Group *const *order, int place, const Group *gather) {
    return place && group_section(order[place - 1]) == group_section(gather);
}

// Moves a gather, with the casts that only prepare its operand, to before the last product.
void prefetch_gathers(Fusion *f) {
    Group **order = f->groups.items;
    for (int at = 0; at < f->groups.count; at++) {
        Group *gather = order[at];
        if (!communicates(gather) || collective_of(group_anchor(gather)).kind != ALL_GATHER) continue;
        int first = at;
        while (may_precede(order, first, gather) && needs(gather, order[first - 1]) &&
               !order[first - 1]->needs.count && !communicates(order[first - 1]) &&
               !is_long(order[first - 1]))
            first--;
        int to = first;
        while (may_precede(order, to, gather) && !needs(gather, order[to - 1]) &&
               (to == first || !is_long(order[to])))
            to--;
        for (; first <= at; first++, to++) {
            Group *moved = order[first];
            memmove(order + to + 1, order + to, (size_t)(first - to) * sizeof(Group *));
            order[to] = moved;
        }
    }
    for (int i = 0; i < f->groups.count; i++) order[i]->time = i;
}

// A collective is awaited by its first reader. So that its buffers are not held for long, it is also awaited
// before the next but one starts; before any update, which might overwrite what it sends; and by the end of
// its section.
void place_waits(Fusion *f) {
    int end = f->groups.count, update = end, next = end, next_but_one = end;
    for (int i = f->groups.count - 1; i >= 0; i--) {
        Group *group = f->groups.items[i];
        if (i + 1 < end && group_section(f->groups.items[i + 1]) != group_section(group))
            update = f->groups.items[i + 1]->time;
        if (!communicates(group)) {
            if (group_anchor(group)->phase == PHASE_UPDATE || group_anchor(group)->op == &op_next)
                update = group->time;
            continue;
        }
        group->awaited = (int)min64(update, next_but_one);
        for (int u = 0; u < group->users.count; u++) {
            const Group *user = group->users.items[u];
            for (int r = 0; r < user->reads.count; r++)
                if (user->reads.items[r].view->base == group_anchor(group))
                    group->awaited = (int)min64(group->awaited, user->time);
        }
        next_but_one = next;
        next = group->time;
    }
}
