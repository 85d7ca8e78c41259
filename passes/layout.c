#include "passes/layout.h"

#include <string.h>

bool layout_append(Layout *layout, Digit digit) {
    if (digit.extent == 1) return true;
    Digit *last = layout->count ? &layout->digits[layout->count - 1] : NULL;
    if (last && last->stride == digit.extent * digit.stride)
        *last = (Digit){last->extent * digit.extent, digit.stride};
    else if (layout->count < MAX_DIGITS)
        layout->digits[layout->count++] = digit;
    else
        return false;
    return true;
}

Layout layout_dense(int64_t size) { return layout_strided(SHAPE(size), (int64_t[]){1}, 0); }

Layout layout_strided(Shape shape, const int64_t *strides, int64_t offset) {
    Layout layout = {.offset = offset};
    for (int i = 0; i < shape.rank; i++) layout_append(&layout, (Digit){shape.dims[i], strides[i]});
    return layout;
}

Layout layout_repeated(Layout layout, int64_t times) {
    bool fits = layout_append(&layout, (Digit){times, 0});
    INVARIANT(fits);
    return layout;
}

bool layout_equal(const Layout *a, const Layout *b) {
    return a->count == b->count && a->offset == b->offset &&
           !memcmp(a->digits, b->digits, (size_t)a->count * sizeof(Digit));
}

int64_t layout_offset(const Layout *layout, int64_t index) {
    int64_t offset = layout->offset;
    for (int i = layout->count - 1; i >= 0; index /= layout->digits[i--].extent)
        offset += index % layout->digits[i].extent * layout->digits[i].stride;
    return offset;
}

Digit layout_innermost(const Layout *layout) {
    return layout->count ? layout->digits[layout->count - 1] : (Digit){1, 0};
}

bool layout_split(const Layout *layout, Shape shape, Layout *axes) {
    int next = 0;
    Digit digit = {1, 0};
    for (int axis = 0; axis < shape.rank; axis++) {
        axes[axis] = (Layout){0};
        for (int64_t left = shape.dims[axis]; left > 1;) {
            if (digit.extent == 1) digit = layout->digits[next++];
            int64_t taken = min64(left, digit.extent);
            if (left % taken || digit.extent % taken) return false;
            digit.extent /= taken;
            left /= taken;
            layout_append(&axes[axis], (Digit){taken, digit.stride * digit.extent});
        }
    }
    return true;
}

bool layout_strides(const Layout *layout, Shape shape, int64_t *strides) {
    Layout axes[MAX_RANK];
    if (!layout_split(layout, shape, axes)) return false;
    for (int i = 0; i < shape.rank; i++) {
        if (axes[i].count > 1) return false;
        strides[i] = layout_innermost(&axes[i]).stride;
    }
    return true;
}

bool layout_as_gemm_operand(const Layout *layout, Shape shape, struct GemmOperand *operand) {
    int64_t strides[MAX_RANK] = {0};
    if (!layout_strides(layout, shape, strides) || strides[0] < 0) return false;
    for (int transposed = 0; transposed < 2; transposed++) {
        int along = 2 - transposed, across = 1 + transposed;
        *operand = (struct GemmOperand){
            transposed, shape.dims[across] > 1 ? strides[across] : shape.dims[along], strides[0]};
        if ((strides[along] == 1 || shape.dims[along] == 1) && operand->leading >= shape.dims[along])
            return true;
    }
    return false;
}

static bool apply_strides(Layout *layout, const Node *view) {
    Digit only = layout_innermost(layout);
    if (layout->count > 1 || (layout->count && only.stride != 1)) return false;
    *layout = layout_strided(view->shape, view->attrs[STRIDED_STRIDES].ints,
                             layout->offset + view->attrs[STRIDED_OFFSET].i);
    return true;
}

bool layout_apply(Layout *layout, const Node *view) {
    if (view->op == &op_strided) return apply_strides(layout, view);
    if (!view->op->axis_source) return true;
    Layout axes[MAX_RANK], result = {.offset = layout->offset};
    if (!layout_split(layout, view->in[0]->shape, axes)) return false;
    for (int i = 0; i < view->shape.rank; i++) {
        AxisSource source = view->op->axis_source(view, i);
        Layout *axis = &axes[source.from];
        if (view->shape.dims[i] != view->in[0]->shape.dims[source.from] || source.step != 1) {
            if (axis->count > 1) return false;
            int64_t stride = layout_innermost(axis).stride;
            result.offset += source.start * stride;
            *axis = (Layout){1, {{view->shape.dims[i], source.step * stride}}};
        }
        for (int d = 0; d < axis->count; d++)
            if (!layout_append(&result, axis->digits[d])) return false;
    }
    // One digit is kept spare, for a kernel to repeat a row's value along the row.
    if (result.count == MAX_DIGITS) return false;
    *layout = result;
    return true;
}

const View *view_of(Views *views, const Node *node) {
    while (views->known.count <= node->id) {
        Node *next = views->graph->nodes.items[views->known.count];
        View *view = NEW(views->arena, View);
        *view = (View){next, layout_dense(node_size(next))};
        if (next->op->kind == KIND_VIEW) {
            *view = *views->known.items[next->in[0]->id];
            bool expressible = layout_apply(&view->layout, next);
            INVARIANT(expressible); // legalize saw to it
        }
        VEC_PUSH(views->arena, views->known, view);
    }
    return views->known.items[node->id];
}

bool view_is_whole(const View *view) {
    Layout dense = layout_dense(node_size(view->base));
    return layout_equal(&view->layout, &dense);
}
