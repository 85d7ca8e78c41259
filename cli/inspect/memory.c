// The memory map: each buffer of the arena, and the launches between which it lives.
#include "cli/inspect/inspect.h"

typedef struct {
    const char *name, *type, *kind;
    int first, last;
} BufferFacts;

static bool is_gathered(const Node *value) {
    return value->op->kind == KIND_COLLECTIVE && collective_of(value).kind == ALL_GATHER;
}

static const char *name_of(Inspection *in, const Node *value) {
    const Node *named = value->op->kind == KIND_COLLECTIVE ? beneath_views(value->in[0]) : value;
    if (named->name) return named->name;
    if (!value->origin.label) return in->anatomy.names[value->id];
    bool is_gradient = value->phase == PHASE_BACKWARD && !is_gathered(value);
    return arena_format(&in->arena, "%s%s", is_gradient ? "gradient of " : "", value->origin.label);
}

static const char *kind_of(const Node *value) {
    static const char *const by_phase[] = {[PHASE_FORWARD] = "activation",
                                           [PHASE_BACKWARD] = "gradient",
                                           [PHASE_CLIP] = "gradient",
                                           [PHASE_UPDATE] = "update"};
    if (is_gathered(value)) return "gathered";
    return value->count ? by_phase[value->phase] : "input";
}

static BufferFacts facts_of(Inspection *in, const Buffer *buffer) {
    const Node *owner = buffer->owner;
    return (BufferFacts){
        .name = name_of(in, owner),
        .type = arena_format(&in->arena, "%s%s", dtype_names[owner->dtype], phrase_shape(owner->shape).text),
        .kind = kind_of(owner),
        .first = launch_at(&in->anatomy, buffer->first),
        .last = launch_at(&in->anatomy, buffer->last),
    };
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

void buffers_as_json(Inspection *in, JsonTree *object) {
    const Fusion *fusion = in->anatomy.fusion;
    int peak;
    json_add_integer(object, "most_alive_bytes", find_peak(in, &peak));
    json_add_integer(object, "peak_launch", peak);
    JsonTree *list = json_add_list(object, "buffers");
    for (int i = 0; i < fusion->buffers.count; i++) {
        const Buffer *buffer = fusion->buffers.items[i];
        BufferFacts facts = facts_of(in, buffer);
        JsonTree *entry = json_add_object(list, NULL);
        json_add_string(entry, "name", facts.name);
        json_add_string(entry, "type", facts.type);
        json_add_string(entry, "kind", facts.kind);
        json_add_integer(entry, "offset", buffer->offset);
        json_add_integer(entry, "bytes", buffer->bytes);
        json_add_integer(entry, "first", facts.first);
        json_add_integer(entry, "last", facts.last);
    }
}
