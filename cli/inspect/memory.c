// The memory map: each buffer of the arena, and the launches between which it lives.
#include "cli/inspect/inspect.h"

typedef struct {
    const char *name, *type, *kind;
    int first, last;
} BufferFacts;

static BufferFacts facts_of(Inspection *in, const Buffer *buffer) {
    static const char *const kinds[] = {"activation", "gradient", "gradient", "update"};
    const Node *owner = buffer->owner;
    bool travels = owner->op->kind == KIND_COLLECTIVE,
         gathers = travels && collective_of(owner).kind == ALL_GATHER;
    const Node *named = travels ? beneath_views(owner->in[0]) : owner;
    const char *name = named->name ? named->name
                       : owner->origin.label
                           ? arena_format(&in->arena, "%s%s",
                                          owner->phase == PHASE_BACKWARD && !gathers ? "gradient of " : "",
                                          owner->origin.label)
                           : NULL;
    return (BufferFacts){
        name ? name : in->anatomy.names[owner->id],
        arena_format(&in->arena, "%s%s", dtype_names[owner->dtype], phrase_shape(owner->shape).text),
        gathers        ? "gathered"
        : owner->count ? kinds[owner->phase]
                       : "input",
        launch_at(&in->anatomy, buffer->first), launch_at(&in->anatomy, buffer->last)};
}

// Sets the launch at which the most bytes are alive, and returns them.
static int64_t find_peak(Inspection *in, int *peak) {
    const Fusion *fusion = in->anatomy.fusion;
    int64_t *change = NEW_ARRAY(&in->arena, int64_t, fusion->groups.count + 2), alive = 0, most = 0;
    for (int i = 0; i < fusion->buffers.count; i++) {
        const Buffer *buffer = fusion->buffers.items[i];
        change[min64(buffer->first, fusion->groups.count)] += buffer->bytes;
        change[min64(buffer->last, fusion->groups.count) + 1] -= buffer->bytes;
    }
    *peak = 0;
    for (int time = 0; time <= fusion->groups.count; time++) {
        alive += change[time];
        if (alive > most) *peak = launch_at(&in->anatomy, time);
        most = max64(most, alive);
    }
    return most;
}

void describe_memory(Inspection *in, Text *out) {
    const Fusion *fusion = in->anatomy.fusion;
    int peak;
    int64_t alive = find_peak(in, &peak);
    text_printf(out,
                "\nThe arena has %s. At launch %d, %s of it is alive, in the buffers with a *.\n\n%14s %11s  "
                "%-14s first value\n",
                phrase_bytes(fusion->arena_bytes).text, peak, phrase_bytes(alive).text, "offset", "size",
                "launches");
    for (int i = 0; i < fusion->buffers.count; i++) {
        const Buffer *buffer = fusion->buffers.items[i];
        BufferFacts b = facts_of(in, buffer);
        text_printf(out, "%14" PRId64 " %11s %c%5d..%-6d  %s: %s\n", buffer->offset,
                    phrase_bytes(buffer->bytes).text, b.first <= peak && peak <= b.last ? '*' : ' ', b.first,
                    b.last, b.name, b.type);
    }
}

void buffers_as_json(Inspection *in, Text *out) {
    const Fusion *fusion = in->anatomy.fusion;
    int peak;
    put_count(out, "most_alive_bytes", find_peak(in, &peak));
    put_count(out, "peak_launch", peak);
    text_put(out, ", \"buffers\": [");
    for (int i = 0; i < fusion->buffers.count; i++) {
        BufferFacts b = facts_of(in, fusion->buffers.items[i]);
        put_string(out, i ? ", {" : "{", "name", b.name);
        put_string(out, ", ", "type", b.type);
        put_string(out, ", ", "kind", b.kind);
        put_count(out, "offset", fusion->buffers.items[i]->offset);
        put_count(out, "bytes", fusion->buffers.items[i]->bytes);
        put_count(out, "first", b.first);
        put_count(out, "last", b.last);
        text_put(out, "}");
    }
    text_put(out, "]");
}
