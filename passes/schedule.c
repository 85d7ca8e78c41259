// Orders the groups. They keep the graph's order, with two exceptions within each section: a group that frees
// more memory than it takes runs as soon as it can, and what replaces a parameter or a carry comes last,
// after everything that reads the old value.
#include "passes/fusion.h"

typedef struct {
    Group **groups;
    int count;
    const int64_t *rank; // by group index; lowest first
} Heap;

static bool before(const Heap *heap, const Group *a, const Group *b) {
    return heap->rank[a->index] < heap->rank[b->index];
}

static void heap_push(Heap *heap, Group *group) {
    int at = heap->count++;
    for (; at && before(heap, group, heap->groups[(at - 1) / 2]); at = (at - 1) / 2)
        heap->groups[at] = heap->groups[(at - 1) / 2];
    heap->groups[at] = group;
}

static Group *heap_pop(Heap *heap) {
    Group *top = heap->groups[0], *last = heap->groups[--heap->count];
    int at = 0;
    for (int child; (child = 2 * at + 1) < heap->count; at = child) {
        child += child + 1 < heap->count && before(heap, heap->groups[child + 1], heap->groups[child]);
        if (!before(heap, heap->groups[child], last)) break;
        heap->groups[at] = heap->groups[child];
    }
    heap->groups[at] = last;
    return top;
}

// Counts what the group reads, not only what it reads last: shrinking a tensor while it is in cache pays too.
static bool shrinks(const Fusion *f, const Group *group) {
    int64_t balance = 0;
    OpKind kind = group_anchor(group)->op->kind;
    if (kind == KIND_MATMUL || kind == KIND_LIBRARY || kind == KIND_COLLECTIVE || kind == KIND_LOOP ||
        stands_apart(group_anchor(group)))
        return false;
    for (int i = 0; i < group->reads.count; i++) {
        const Node *base = group->reads.items[i].view->base;
        if (base->op->kind == KIND_COLLECTIVE) return false; // hurrying would mean waiting for it
        if (f->of[base->id].placed) balance = max64(balance, node_bytes(base));
    }
    for (int i = 0; i < group->members.count; i++)
        if (f->of[group->members.items[i]->id].stored) balance -= 2 * node_bytes(group->members.items[i]);
    return balance > 0;
}

typedef enum { AT_ONCE, IN_ORDER, AT_THE_END, TIER_COUNT } Tier;

static Tier tier_of(const Fusion *f, const Group *group) {
    const Node *anchor = group_anchor(group);
    if (anchor->phase == PHASE_UPDATE || anchor->op == &op_next) return AT_THE_END;
    return group_refreshes(group) || shrinks(f, group) ? AT_ONCE : IN_ORDER;
}

void schedule(Fusion *f) {
    int count = f->groups.count;
    int64_t *rank = NEW_ARRAY(&f->arena, int64_t, count);
    int *waiting = NEW_ARRAY(&f->arena, int, count);
    Heap ready = {NEW_ARRAY(&f->arena, Group *, count), 0, rank};
    for (int i = 0; i < count; i++) {
        Group *group = f->groups.items[i];
        int64_t tier = (int64_t)group_section(group) * TIER_COUNT + tier_of(f, group);
        rank[i] = tier * count + i;
        waiting[i] = group->needs.count;
        if (!waiting[i]) heap_push(&ready, group);
    }
    for (int i = 0; i < count; i++) {
        INVARIANT(ready.count > 0); // fusion makes no cycles
        Group *group = f->groups.items[i] = heap_pop(&ready);
        group->time = i;
        for (int u = 0; u < group->users.count; u++)
            if (!--waiting[group->users.items[u]->index]) heap_push(&ready, group->users.items[u]);
    }
}
