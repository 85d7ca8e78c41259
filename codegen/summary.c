// A few words on what a kernel does, for reports and comments.
#include "codegen/convolution.h"
#include "codegen/grouped.h"

static void describe_product(Text *text, Shape sizes, bool a_transposed, bool b_transposed) {
    text_printf(text, "matmul %s %c%c", phrase_shape(sizes.dims[0] > 1 ? sizes : shape_remove(sizes, 0)).text,
                "NT"[a_transposed], "NT"[b_transposed]);
}

static void describe_gemm(Text *text, const Kernel *k) {
    static const char *const activations[] = {"", " + relu", " + gelu", " + gelu slope"};
    const Gemm *g = &k->gemm;
    const KernelArg *args = k->args.items;
    describe_product(text, SHAPE(g->batch, g->rows, g->columns, g->depth), g->operands[0].transposed,
                     g->operands[1].transposed);
    DType left = args[GEMM_LEFT].node->dtype, right = args[GEMM_RIGHT].node->dtype;
    text_printf(text, " %s", g->tf32 ? "tf32" : dtype_names[left]);
    if (right != left) text_printf(text, " by %s", dtype_names[right]);
    text_printf(text, "%s%s%s", args[GEMM_BIAS].node ? " + bias" : "",
                args[GEMM_ADDEND].node ? " + tensor" : "", activations[g->activation]);
    if (args[GEMM_SUMS].node) text_put(text, " + bias gradient");
}

static void describe_convolution(Text *text, const Kernel *k) {
    const Convolution c = kernel_convolution(k);
    Shape image = SHAPE(c.batch, c.groups * c.inputs), taps = SCALAR_SHAPE;
    for (int i = 0; i < c.axis_count; i++) {
        image = shape_insert(image, 1 + i, c.axes[i].positions);
        taps = shape_insert(taps, i, c.axes[i].taps);
    }
    text_printf(text, "%s %s by %s", group_anchor(k->group)->op->name, phrase_shape(image).text,
                phrase_shape(taps).text);
    if (c.axes[0].stride > 1) text_printf(text, " stride %" PRId64, c.axes[0].stride);
    if (is_depthwise(&c))
        text_put(text, " depthwise");
    else
        text_printf(text, " to %" PRId64, c.groups * c.outputs);
}

static void describe_grouped(Text *text, const Kernel *k) {
    const Grouped g = kernel_grouped(k);
    text_printf(text, "%s %s among %" PRId64 " experts", group_anchor(k->group)->op->name,
                phrase_shape(SHAPE(g.rows * g.choices, g.outputs, g.inputs)).text, g.experts);
}

static void describe_work(Text *text, const Kernel *k) {
    const Product *p = &k->product;
    const Attention *a = &k->attention;
    switch (k->kind) {
    case KERNEL_ATTENTION:
        text_printf(text, "attention%s %s", a->backward ? " backward" : "",
                    phrase_shape(SHAPE(a->batch, a->heads, a->queries, a->keys, a->size)).text);
        if (a->window) text_printf(text, " in a window of %" PRId64, a->window);
        break;
    case KERNEL_MASK_BLOCKS:
        text_printf(text, "mask blocks %s",
                    phrase_shape(SHAPE(a->batch, a->heads, a->queries, a->keys)).text);
        break;
    case KERNEL_BY_ROWS:
        text_printf(text, "%s %s", group_anchor(k->group)->op->name,
                    phrase_shape(k->library_args.items[0].shape).text);
        break;
    case KERNEL_MATMUL:
        describe_product(text, SHAPE(p->batch, p->rows, p->columns, p->main.depth),
                         p->main.a.column_stride != 1, p->main.b.column_stride != 1);
        if (p->addend.depth) text_printf(text, " + rank %" PRId64, p->addend.depth);
        break;
    case KERNEL_CONVOLUTION: describe_convolution(text, k); break;
    case KERNEL_GROUPED: describe_grouped(text, k); break;
    case KERNEL_GEMM: describe_gemm(text, k); break;
    case KERNEL_LOOP:
        text_printf(text, "%s %s",
                    k->reduces_rows ? "rows"
                    : k->block > 1  ? "columns"
                                    : "map",
                    phrase_shape(SHAPE(k->rows, k->columns)).text);
    }
}

const char *kernel_summary(const Kernel *k, Arena *arena) {
    Text text = {0};
    describe_work(&text, k);
    Strings ops = {0};
    for (const Instr *instr = k->body.items; instr < END_OF(k->body); instr++) {
        if (!instr->op || instr->kind == INSTR_PRODUCT || strings_find(&ops, instr->op->name) >= 0) continue;
        text_printf(&text, "%s%s", ops.count ? " " : ": ", instr->op->name);
        VEC_PUSH(arena, ops, instr->op->name);
    }
    return text_finish(&text, arena).data;
}
