#include "ir/op.h"

#include <limits.h>
#include <string.h>

#include "ir/ops/rules.h"

static const Op *const *const families[] = {
    source_ops,  unary_ops,     binary_ops,   logic_ops,  activation_ops,  view_ops,   cat_ops,
    reduce_ops,  scan_ops,      index_ops,    select_ops, precision_ops,   matmul_ops, norm_ops,
    dropout_ops, attention_ops, sequence_ops, loss_ops,   convolution_ops, gemm_ops,   collective_ops,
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

int op_attr_count(const Op *op) {
    int count = 0;
    while (count < MAX_ATTRS && op->attrs[count].name) count++;
    return count;
}

void op_operand_range(const Op *op, int *least, int *most) {
    int listed = *op->operands != '\0', optional = 0;
    for (const char *c = op->operands; *c; c++) {
        listed += *c == ',';
        optional += *c == '?';
    }
    bool open = ends_with(op->operands, "...");
    *least = listed - optional - open;
    *most = open ? INT_MAX : listed;
}

Call op_default_call(const Op *op) {
    Call call = {.op = op};
    for (int i = 0; i < op_attr_count(op); i++) {
        call.attrs[i] = number_attr(op->attrs[i].fallback);
        call.attrs[i].given = false;
    }
    return call;
}
