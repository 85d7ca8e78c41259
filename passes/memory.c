// Gives every stored value a home, and every temporary buffer an offset in the one arena.
#include <limits.h>
#include <stdlib.h>

#include "ir/text.h"
#include "passes/buffer_reuse.h"
#include "passes/loop_memory.h"
#include "passes/occupancy.h"

static Placement *placement_under(Fusion *f, const Node *node) {
    return &f->of[view_of(&f->views, node)->base->id];
}

// Inputs stay for the whole step, so that a step can be repeated on them.
static void give_own_buffer(Fusion *f, const Node *node) {
    Buffer *buffer = NEW(&f->arena, Buffer);
    *buffer = (Buffer){node, node->op->kind != KIND_STORED || node->op == &op_input, node_bytes(node),
                       .first = INT_MAX};
    if (node->op == &op_input) {
        buffer->first = 0;
        buffer->last = INT_MAX;
    }
    if (is_lasting_copy(node)) {
        buffer->in_arena = false;
        buffer->offset = f->copy_bytes;
        f->copy_bytes += round_up(buffer->bytes, TENSOR_ALIGNMENT);
    }
    f->of[node->id].buffer = buffer;
    f->of[node->id].home = layout_dense(node_size(node));
    VEC_PUSH(&f->arena, f->buffers, buffer);
}

static void house_parts(Fusion *f, const Node *cat) {
    const Placement *whole = &f->of[cat->id];
    int64_t strides[MAX_RANK], offset = whole->home.offset;
    bool strided = layout_strides(&whole->home, cat->shape, strides);
    INVARIANT(strided); // legalize saw to it
    for (int i = 0; i < cat->count; i++) {
        Placement *part = placement_under(f, cat->in[i]);
        part->buffer = whole->buffer;
        part->home = layout_strided(cat->in[i]->shape, strides, offset);
        offset += cat->in[i]->shape.dims[node_axis(cat)] * strides[node_axis(cat)];
    }
}

static void share_home(Placement *guest, const Placement *host) {
    guest->buffer = host->buffer;
    guest->home = host->home;
}

static void house_in_row(Fusion *f, const Node *value, Buffer *rows) {
    f->of[value->id].buffer = rows;
    f->of[value->id].home = layout_dense(node_size(value));
}

static void house(Fusion *f, const Node *node) {
    if (node->op == &op_part && stays_in_rows(f, node)) return; // until its rows have a home
    if (!f->of[node->id].buffer) give_own_buffer(f, node);
    if (node->op == &op_stack && stays_in_rows(f, node))
        house_in_row(f, node->in[0]->base, f->of[node->id].buffer);
    if (node->op->kind == KIND_CAT) house_parts(f, node);
    if (node->op->kind == KIND_SCATTER || node->op == &op_carry || node->op == &op_next)
        share_home(placement_under(f, node->in[0]), &f->of[node->id]);
}

// Last node first, so that a cat has its home before its parts ask for theirs. What lasts has its home before
// its next value moves in.
static void assign_homes(Fusion *f) {
    const Graph *graph = f->graph;
    Node *const *nodes = graph->nodes.items;
    for (int id = 0; id < graph->nodes.count; id++)
        if (f->uses[id] && nodes[id]->op->kind == KIND_STORED) give_own_buffer(f, nodes[id]);
    for (int id = graph->nodes.count - 1; id >= 0; id--)
        if (f->of[id].stored && is_lasting_copy(nodes[id])) house(f, nodes[id]);
    for (int i = 0; i < graph->roots.count; i++) {
        const Root *root = &graph->roots.items[i];
        if (root->kind == ROOT_UPDATE) share_home(&f->of[root->value->id], &f->of[root->target->id]);
    }
    for (int id = graph->nodes.count - 1; id >= 0; id--)
        if (f->of[id].stored && !is_lasting_copy(nodes[id])) house(f, nodes[id]);
    for (int id = 0; id < graph->nodes.count; id++)
        if (f->of[id].stored && nodes[id]->op == &op_part && stays_in_rows(f, nodes[id]))
            house_in_row(f, nodes[id], placement_under(f, nodes[id]->in[0])->buffer);
}

static void find_lifetimes(Fusion *f) {
    for (int g = 0; g < f->groups.count; g++) {
        const Group *group = f->groups.items[g];
        for (int i = 0; i < group->members.count; i++)
            touch_buffer(f->of[group->members.items[i]->id].buffer, group->time);
        for (int i = 0; i < group->reads.count; i++)
            touch_buffer(f->of[group->reads.items[i].view->base->id].buffer, group->time);
        if (!group->awaited) continue;
        touch_buffer(f->of[group_anchor(group)->id].buffer, group->awaited);
        touch_buffer(f->of[group->reads.items[0].view->base->id].buffer, group->awaited);
    }
    for (int i = 0; i < f->graph->roots.count; i++)
        touch_buffer(placement_under(f, f->graph->roots.items[i].value)->buffer, INT_MAX);
}

static Buffer *memory_of(Buffer *buffer) { return buffer->host ? memory_of(buffer->host) : buffer; }

// By the next turn of the group's loop.
static bool is_needed_again(const Group *group, const Node *value) {
    return is_loop(group_section(group)) &&
           (value->section != group_section(group) || value->op == &op_carry);
}

// Whether the group is the last to need `value`, and `with` can take its place.
static bool can_overwrite(const Fusion *f, const Group *group, const Node *value, const Node *with) {
    const Buffer *buffer = memory_of(f->of[value->id].buffer);
    return buffer->in_arena && buffer->last == group->time &&
           buffer->bytes == f->of[with->id].buffer->bytes && !is_needed_again(group, value) &&
           overwrites_in_step(f, group, value, with);
}

static bool shares_buffer(const Fusion *f, const Group *group, const Node *member) {
    for (int i = 0; i < group->members.count; i++)
        if (group->members.items[i] != member &&
            f->of[group->members.items[i]->id].buffer == f->of[member->id].buffer)
            return true;
    return false;
}

// The first part of a cat to be computed can bring the whole cat along, as a padded gradient does.
static void reuse_in_place(Fusion *f, const Group *group) {
    for (int m = 0; m < group->members.count && !group->batched; m++) {
        const Node *member = group->members.items[m];
        const Placement *own = &f->of[member->id];
        if (!own->stored || !own->buffer->in_arena || own->buffer->first != group->time ||
            shares_buffer(f, group, member))
            continue;
        for (int i = 0; i < group->reads.count; i++) {
            const Node *value = group->reads.items[i].view->base;
            if (!can_overwrite(f, group, value, member)) continue;
            own->buffer->in_arena = false;
            own->buffer->host = memory_of(f->of[value->id].buffer);
            touch_buffer(own->buffer->host, own->buffer->last);
            break;
        }
    }
}

static void lengthen(Fusion *f, const Node *value, int64_t elements) {
    Buffer *buffer = placement_under(f, value)->buffer;
    INVARIANT(buffer->in_arena); // legalize saw to it
    buffer->bytes = max64(buffer->bytes, dtype_size(value->dtype, elements));
}

// Makes room for full shares after the tensors' ends, so that nothing large is copied to pad it. A gather's
// operand may be a weight, so a short one is sent from its place in the result.
static void pad_collective(Fusion *f, const Node *node) {
    Collective c = collective_of(node);
    int64_t padding = collective_padding(c, *f->padded_for);
    if (!padding) return;
    lengthen(f, c.kind == ALL_GATHER ? node : node->in[0], c.total + padding);
    if (c.kind == REDUCE_SCATTER) lengthen(f, node, c.each);
}

static int by_size(const void *left, const void *right) {
    const Buffer *a = *(Buffer *const *)left, *b = *(Buffer *const *)right;
    if (a->bytes != b->bytes) return a->bytes > b->bytes ? -1 : 1;
    return a->first != b->first ? a->first - b->first : a->owner->id - b->owner->id;
}

static int by_offset(const void *left, const void *right) {
    const Buffer *a = *(Buffer *const *)left, *b = *(Buffer *const *)right;
    return a->offset != b->offset ? (a->offset < b->offset ? -1 : 1) : by_size(left, right);
}

// Largest first, since small buffers then fill the gaps. Leaves the arena's buffers, by offset.
static void assign_offsets(Fusion *f) {
    Buffer **buffers = f->buffers.items;
    int count = 0;
    for (int i = 0; i < f->buffers.count; i++)
        if (buffers[i]->in_arena) buffers[count++] = buffers[i];
    f->buffers.count = count;
    if (!count) return;
    qsort(buffers, (size_t)count, sizeof(Buffer *), by_size);
    int end = f->groups.count;
    Occupancy taken = occupancy_new(end + 1);
    for (int i = 0; i < count; i++) {
        int64_t bytes = round_up(buffers[i]->bytes, TENSOR_ALIGNMENT);
        Extent life = {min64(buffers[i]->first, end), min64(buffers[i]->last, end) + 1};
        buffers[i]->offset = occupancy_take(&taken, life, bytes);
        f->arena_bytes = max64(f->arena_bytes, buffers[i]->offset + bytes);
    }
    arena_free(&taken.arena);
    qsort(buffers, (size_t)count, sizeof(Buffer *), by_offset);
}

void plan_memory(Fusion *f, bool reuses) {
    assign_homes(f);
    find_lifetimes(f);
    extend_over_loops(f);
    if (reuses) carry_in_place(f);
    for (int i = 0; !reuses && i < f->buffers.count; i++) touch_buffer(f->buffers.items[i], INT_MAX);
    for (int i = 0; i < f->groups.count; i++) reuse_in_place(f, f->groups.items[i]);
    for (int id = 0; id < f->graph->nodes.count; id++)
        if (f->of[id].buffer) f->of[id].buffer = memory_of(f->of[id].buffer);
    for (int i = 0; f->padded_for && i < f->groups.count; i++)
        if (group_anchor(f->groups.items[i])->op->kind == KIND_COLLECTIVE)
            pad_collective(f, group_anchor(f->groups.items[i]));
    assign_offsets(f);
}

void memory_print(const Fusion *fusion, Text *out) {
    Arena scratch = {0};
    const char **names = graph_names(fusion->graph, &scratch);
    text_printf(out, "arena: %" PRId64 " bytes\n%14s %14s  %-14s first value\n", fusion->arena_bytes,
                "offset", "bytes", "live");
    for (int i = 0; i < fusion->buffers.count; i++) {
        const Buffer *buffer = fusion->buffers.items[i];
        text_printf(out, "%14" PRId64 " %14" PRId64 "  %6d..%-6d ", buffer->offset, buffer->bytes,
                    buffer->first, (int)min64(buffer->last, fusion->groups.count));
        text_printf(out, "%s: %s%s\n", names[buffer->owner->id], dtype_names[buffer->owner->dtype],
                    phrase_shape(buffer->owner->shape).text);
    }
    arena_free(&scratch);
}
