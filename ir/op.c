#include "ir/op.h"

#include <limits.h>
#include <string.h>

#include "ir/ops/rules.h"

static const Op *const *const families[] = {
    source_ops,        unary_ops,    binary_ops,      logic_ops,     activation_ops,       view_ops,
    cat_ops,           reduce_ops,   scan_ops,        index_ops,     select_ops,           precision_ops,
    matmul_ops,        norm_ops,     dropout_ops,     attention_ops, sequence_ops,         loss_ops,
    convolution_ops,   gemm_ops,     collective_ops,  loop_ops,      custom_gradient_ops,  fp8_ops,
    window_ops,        pooling_ops,  interpolate_ops, pad_ops,       channel_norm_ops,     recurrence_ops,
    generation_ops,    rounding_ops, scatter_ops,     slices_ops,    rearrange_ops,        running_ops,
    embedding_bag_ops, draws_ops,    experts_ops,     grouped_ops,   gated_recurrence_ops, causal_conv_ops,
};

const Op *op_at(int i) {
    for (int family = 0; family < COUNT_OF(families); family++)
        for (const Op *const *op = families[family]; *op; op++)
            if (!i--) return *op;
    return NULL;
}

const Op *op_find(const char *name) {
    for (int family = 0; family < COUNT_OF(families); family++)
        for (const Op *const *op = families[family]; *op; op++)
            if ((*op)->lower && !strcmp((*op)->name, name)) return *op;
    return NULL;
}

void op_operand_range(const Op *op, int *least, int *most) {
    int listed = *op->operands != '\0', optional = 0;
    for (const char *c = op->operands; *c; c++) {
        listed += *c == ',';
        optional += *c == '?';
    }
    bool open = strstr(op->operands, "...");
    *least = listed - optional - open;
    *most = open ? INT_MAX : listed;
}

Attr *op_default_attrs(const Op *op, Arena *arena) {
    Attr *attrs = NEW_ARRAY(arena, Attr, op->attr_count);
    for (int i = 0; i < op->attr_count; i++) {
        attrs[i] = number_attr(op->attrs[i].fallback);
        attrs[i].given = false;
    }
    return attrs;
}

Shape slot_shape(const Node *node, int slot) {
    if (slot < RESULT) return node->op->library.result_type(node, RESULT - slot).shape;
    return slot == RESULT ? node->shape : node->in[slot]->shape;
}

static bool is_elementwise(const Node *node) {
    const Op *op = node->op;
    return !node->count || op->kind == KIND_POINTWISE || (op->kind == KIND_COMPOSITE && !op->mixes_elements);
}

int factor_of(const Node *node, int slot, int axis) {
    if (node->op->factor) return node->op->factor(node, slot, axis);
    return is_elementwise(node) ? axis : WHOLE;
}
