#include "passes/buffer_reuse.h"

void touch_buffer(Buffer *buffer, int time) {
    if (!buffer) return;
    buffer->first = (int)min64(buffer->first, time);
    buffer->last = (int)max64(buffer->last, time);
}

bool overwrites_in_step(const Fusion *f, const Group *group, const Node *value, const Node *with) {
    const Placement *own = &f->of[with->id];
    if (with->op->kind != KIND_POINTWISE || own->per_row || own->stage < group->last_stage ||
        dtype_bytes(value->dtype) != dtype_bytes(with->dtype))
        return false;
    for (int i = 0; i < group->reads.count; i++) {
        Read read = group->reads.items[i];
        if (read.view->base == value && !(read.aligned && layout_equal(&read.view->layout, &own->home)))
            return false;
    }
    return true;
}
