// CUDA's loop skeletons. Grids are one-dimensional, and neighbouring threads take neighbouring columns.
#include "codegen/body.h"
#include "codegen/cuda/cuda.h"
#include "codegen/cuda/templates/geometry.h"

static void print_entry(Printer *p, const KernelInfo *info) {
    const Kernel *k = p->kernel;
    print_line(p, "KERNEL(%" PRId64 ") " SYMBOL_MARK "(", info->block_threads);
    for (int i = 0; i < k->args.count; i++)
        print_line(p, "    %s *const a%d%s", arg_type(&k->args.items[i]), i,
                   i + 1 < k->args.count ? "," : ") {");
}

static void print_element(Printer *p, int stage) {
    const Kernel *k = p->kernel;
    print_line(p, "const u64 run = row * %" PRId64 " + (u64)column / %" PRId64 ";", k->columns / k->run,
               k->run);
    print_line(p, "const i64 at = (u64)column %% %" PRId64 ";", k->run);
    print_sweep_body(p, stage);
    print_line(p, "}");
}

static void print_own_column(Printer *p, int stage) {
    print_line(p, "{");
    print_element(p, stage);
}

static void print_shared_row(Printer *p, int stage) {
    print_line(p, "for (i64 column = threadIdx.x; column < %" PRId64 "; column += blockDim.x) {",
               p->kernel->columns);
    print_element(p, stage);
}

static void print_one_row(Printer *p) {
    print_line(p, "const u64 run = row * %" PRId64 ";", p->kernel->columns / p->kernel->run);
    print_row(p, p->kernel->reduces_rows ? print_shared_row : print_own_column);
}

// A thread block shares each row that is reduced. Otherwise a thread has one column of a block of rows.
static void print_loop(Printer *p, KernelInfo *info) {
    const Kernel *k = p->kernel;
    int64_t blocks = ceil_div(k->rows, k->block), width = k->reduces_rows ? k->columns : blocks * k->columns;
    info->block_threads = min64(round_up(width, WARP), BLOCK_THREADS);
    info->pieces = k->reduces_rows ? blocks : ceil_div(width, info->block_threads);
    print_entry(p, info);
    if (k->reduces_rows) {
        print_line(p, "const u64 top = (u64)blockIdx.x * %" PRId64 ";", k->block);
    } else {
        print_line(p, "const u64 top = thread_index() / %" PRId64 " * %" PRId64 ";", k->columns, k->block);
        print_line(p, "const i64 column = thread_index() %% %" PRId64 ";", k->columns);
    }
    print_line(p, "for (u64 row = top; row < top + %" PRId64 " && row < %" PRId64 "; row++) {", k->block,
               k->rows);
    print_one_row(p);
    print_line(p, "}");
}

static void print_matmul(Printer *p, KernelInfo *info) {
    const Product *m = &p->kernel->product;
    int64_t block = p->kernel->block, tall = block * max64(MATMUL_TILE / block, 1);
    int64_t per_batch = ceil_div(m->rows, tall) * ceil_div(m->columns, MATMUL_TILE);
    info->block_threads = BLOCK_THREADS;
    info->pieces = m->batch * per_batch;
    Arena arena = {0};
    print_entry(p, info);
    print_line(p, "const u64 batch = blockIdx.x / %" PRId64 ";", per_batch);
    const MatrixOperand *operands[] = {&m->a, &m->b};
    for (int i = 0; i < 2; i++)
        print_line(p, "const Matrix %c = {a%d + (%s), %s, %" PRId64 ", %" PRId64 "};", "ab"[i],
                   operands[i] -> arg, layout_expression(&operands[i]->batch, "batch", &arena),
                   arg_format(&p->kernel->args.items[operands[i]->arg]).text, operands[i]->row_stride,
                   operands[i]->column_stride);
    print_line(p,
               "matmul<%" PRId64 ", %" PRId64 ", %" PRId64 ", %" PRId64 ", %" PRId64
               ">(a, b, batch, blockIdx.x %% %" PRId64 ", [=](u64 row, i64 column, float product) {",
               m->rows, m->columns, m->depth, block, tall, per_batch);
    print_one_row(p);
    print_line(p, "});");
    arena_free(&arena);
}

// A warp for each query, and in the backward pass one for each key as well.
static void print_attention(Printer *p, KernelInfo *info) {
    const Kernel *k = p->kernel;
    const Attention *a = &k->attention;
    info->block_threads = BLOCK_THREADS;
    info->pieces =
        ceil_div(a->batch * a->heads * (a->queries + (a->backward ? a->keys : 0)) * WARP, BLOCK_THREADS);
    print_entry(p, info);
    print_line(p, "const AttentionShape shape = {");
    print_attention_shape(p);
    print_line(p, "};");
    print_line(p, "void *const args[] = {");
    for (int i = 0; i < k->args.count; i++) {
        if (k->args.items[i].node)
            print_line(p, "a%d,", i);
        else
            print_line(p, "nullptr,");
    }
    print_line(p, "};");
    print_line(p, "attention%s<%" PRId64 ", %" PRId64 ">(shape, args);", a->backward ? "_backward" : "",
               a->size, a->value_size);
}

static void print_selection(Printer *p, KernelInfo *info) {
    info->block_threads = BLOCK_THREADS;
    info->pieces = p->kernel->rows;
    print_entry(p, info);
    print_line(p, "const SelectionShape shape = {");
    print_selection_shape(p);
    print_line(p, "};");
    print_line(p, "selection(shape, a0, a1);");
}

void cuda_print(const Kernel *kernel, KernelInfo *info, Text *out) {
    static void (*const printers[])(Printer *, KernelInfo *) = {[KERNEL_LOOP] = print_loop,
                                                                [KERNEL_MATMUL] = print_matmul,
                                                                [KERNEL_ATTENTION] = print_attention,
                                                                [KERNEL_SELECTION] = print_selection};
    Printer p = {kernel, out};
    printers[kernel->kind](&p, info);
    print_line(&p, "}");
}
