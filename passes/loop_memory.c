// What loops ask of the memory plan: values that outlive a turn, and sums that grow in place.
#include "passes/loop_memory.h"

#include "ir/sections.h"
#include "passes/buffer_reuse.h"

bool stays_in_rows(const Fusion *f, const Node *node) {
    if (!is_in_place(node) || section_turns(f->graph, node->section) < 2) return false;
    if (node->op == &op_part) return true;
    const Node *value = node->in[0]->base;
    return value->section == node->section && value->op->kind != KIND_LOOP && !f->of[value->id].buffer;
}

const Node *rows_around(const Fusion *f, const Node *value) {
    if (value->op == &op_part) return stays_in_rows(f, value) ? value : NULL;
    const Node *owner = f->of[value->id].buffer->owner;
    return owner->op == &op_stack && owner != value && owner->section == value->section ? owner : NULL;
}

typedef struct {
    int first, last; // times
} Period;

static Period *find_periods(Fusion *f) {
    Period *periods = NEW_ARRAY(&f->arena, Period, last_section(f->graph) + 1);
    for (int section = 0; section <= last_section(f->graph); section++) periods[section] = (Period){0, -1};
    for (int g = 0; g < f->groups.count; g++) {
        const Group *group = f->groups.items[g];
        Period *period = &periods[group_section(group)];
        if (period->last < 0) period->first = group->time;
        period->last = group->time;
    }
    return periods;
}

void extend_over_loops(Fusion *f) {
    const Period *periods = find_periods(f);
    for (int g = 0; g < f->groups.count; g++) {
        const Node *node = group_anchor(f->groups.items[g]);
        if (node->op == &op_stack) touch_buffer(f->of[node->id].buffer, periods[node->section].first);
    }
    for (int section = 1; section < last_section(f->graph); section += 2) {
        Period loop = periods[section];
        for (int i = 0; i < f->buffers.count && loop.last >= 0; i++) {
            Buffer *buffer = f->buffers.items[i];
            if (buffer->first < loop.first && buffer->last >= loop.first) touch_buffer(buffer, loop.last);
        }
    }
}

// Whether the group, which reads the carry, may write the value's buffer over it as it goes.
static bool may_write_over(const Fusion *f, const Group *group, const Node *carry, const Buffer *buffer) {
    const Node *writer = NULL;
    for (int m = 0; m < group->members.count; m++) {
        if (f->of[group->members.items[m]->id].buffer != buffer) continue;
        if (writer) return false;
        writer = group->members.items[m];
    }
    if (!writer) return false;
    if (!writer->op->library.writes_over) return overwrites_in_step(f, group, carry, writer);
    for (int i = 0; i < writer->count; i++)
        if (beneath_views(writer->in[i]) == carry && !writer->op->library.writes_over(writer, i))
            return false;
    return true;
}

static bool may_replace_carry(const Fusion *f, const Node *carry, const Buffer *buffer) {
    const Groups *readers = &f->of[carry->id].group->users;
    for (int i = 0; i < readers->count; i++) {
        const Group *reader = readers->items[i];
        if (group_anchor(reader)->op == &op_next || reader->time < buffer->first) continue;
        if (reader->time > buffer->first || !may_write_over(f, reader, carry, buffer)) return false;
    }
    return true;
}

void carry_in_place(Fusion *f) {
    for (int g = 0; g < f->groups.count; g++) {
        const Node *next = group_anchor(f->groups.items[g]);
        if (next->op != &op_next) continue;
        const Node *value = view_of(&f->views, next->in[NEXT_VALUE])->base;
        Buffer *own = f->of[value->id].buffer, *carried = f->of[next->id].buffer;
        if (value->section != next->section || !own->in_arena || own->bytes != carried->bytes ||
            !may_replace_carry(f, next->in[NEXT_CARRY], own))
            continue;
        own->in_arena = false;
        own->host = carried;
    }
}
