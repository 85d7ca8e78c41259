// The CPU's loop skeletons. A kernel's body handles a rectangle of the domain, a vector of columns at a time.
#include "codegen/cpu/cpu.h"
#include "codegen/cpu/templates/blocking.h"

static void print_vector_step(Printer *p, int stage) {
    if (p->kernel->kind == KERNEL_MATMUL)
        print_line(
            p, "const vf32 product = load_f32(tile + (row - top) * tile_stride + column - left, 1, LANES);");
    print_sweep_body(p, stage);
    print_line(p, "}");
}

// A long row's sum is set aside every so often. Otherwise, once it has met one large term, as a softmax's
// has, it would round away tens of thousands of small ones.
enum { LONG_ROW = 2048, SUMMED_TOGETHER = 128 };
typedef enum { BEFORE_SWEEP, WITHIN_SWEEP, AFTER_SWEEP } Moment;

static void print_long_sums(Printer *p, int stage, Moment moment) {
    const Kernel *k = p->kernel;
    for (int i = 0; i < k->body.count && k->columns > LONG_ROW; i++) {
        const Instr *instr = &k->body.items[i];
        if (!instr_accumulates_in(instr, stage) || instr->op != &op_sum || instr->dtype != F32) continue;
        if (moment == BEFORE_SWEEP)
            print_line(p, "vf32 aside%d = v%d;", i, i);
        else if (moment == AFTER_SWEEP)
            print_line(p, "v%d += aside%d;", i, i);
        else
            print_line(p, "if ((u64)column %% %d < LANES) v%d = set_aside(&aside%d, v%d);", SUMMED_TOGETHER,
                       i, i, i);
    }
}

static void print_sweep(Printer *p, int stage) {
    print_long_sums(p, stage, BEFORE_SWEEP);
    const Kernel *k = p->kernel;
    bool one_run = k->run == k->columns;
    if (one_run) {
        print_line(p, "{");
        print_line(p, "const i64 start = 0, end = right;");
        print_line(p, "i64 at = left;");
    } else {
        print_line(p, "for (i64 start = left - left %% %" PRId64 "; start < right; start += %" PRId64 ") {",
                   k->run, k->run);
        print_line(p, "const u64 run = row * %" PRId64 " + (u64)start / %" PRId64 ";", k->columns / k->run,
                   k->run);
        print_line(p, "const i64 end = smaller(right - start, %" PRId64 ");", k->run);
        print_line(p, "i64 at = larger(left - start, 0);");
    }
    print_line(p, "for (; at + LANES <= end; at += LANES) {");
    print_line(p, "const i64 column = start + at, lanes = LANES;");
    print_long_sums(p, stage, WITHIN_SWEEP);
    print_vector_step(p, stage);
    // Rectangles start and end on whole vectors, so only the end of a run can leave some lanes over.
    if (k->run % WIDEST_LANES) {
        print_line(p, "if (%" PRId64 " %% LANES && at < end) {", k->run);
        if (one_run)
            print_line(p, "const i64 column = start + at, lanes = %" PRId64 " %% LANES;", k->run);
        else
            print_line(p, "const i64 column = start + at, lanes = end - at;");
        print_vector_step(p, stage);
    }
    print_line(p, "}");
    print_long_sums(p, stage, AFTER_SWEEP);
}

static void print_body(Printer *p) {
    const Kernel *k = p->kernel;
    print_line(p, "static void " SYMBOL_MARK "_body(void *const *args, i64 top, i64 bottom, i64 left, i64 "
                  "right, const float *tile, i64 tile_stride) {");
    for (int i = 0; i < k->args.count; i++)
        print_line(p, "%s *const a%d = args[%d];", arg_type(&k->args.items[i]), i, i);
    if (k->reduces_rows) print_line(p, "left = 0, right = %" PRId64 ";", k->columns);
    print_line(p, "for (u64 row = top; row < bottom; row++) {");
    print_line(p, "const u64 run = row * %" PRId64 ";", k->columns / k->run);
    print_row(p, print_sweep);
    print_line(p, "}");
    print_line(p, "}");
}

static void print_entry(Printer *p, const char *library_function) {
    print_line(p, "KERNEL " SYMBOL_MARK "(void *const *args, int part, int parts, float *scratch) {");
    print_line(p, "%s(&" SYMBOL_MARK "_shape, args, part, parts, scratch);", library_function);
    print_line(p, "}");
}

static void print_loop(Printer *p, KernelInfo *info) {
    const Kernel *k = p->kernel;
    int64_t strips = k->reduces_rows ? 1 : ceil_div(k->columns, STRIP_COLUMNS);
    info->pieces = ceil_div(k->rows, k->block) * strips;
    print_body(p);
    print_line(p,
               "static const LoopShape " SYMBOL_MARK "_shape = {%" PRId64 ", %" PRId64 ", %" PRId64
               ", %" PRId64 ", " SYMBOL_MARK "_body};",
               k->rows, k->columns, k->block, strips);
    print_entry(p, "run_loop");
}

// The epilogue's operands that lie in rows like the product's. The matmul prefetches them while it
// multiplies.
static int print_streams(Printer *p) {
    const Kernel *k = p->kernel;
    int count = 0;
    print_line(p, "static const Stream " SYMBOL_MARK "_streams[] = {");
    for (const Instr *instr = k->body.items; instr < END_OF(k->body); instr++) {
        int64_t strides[2], bytes = dtype_bytes(instr->dtype);
        if (instr->kind != INSTR_LOAD && instr->kind != INSTR_STORE) continue;
        if (!layout_strides(&instr->layout, SHAPE(k->rows, k->columns), strides) || !strides[0] ||
            strides[1] != 1)
            continue;
        print_line(p, "{%d, {%" PRId64 ", %" PRId64 "}},", instr->arg, strides[0] * bytes, bytes);
        count++;
    }
    print_line(p, "};");
    return count;
}

static bool is_thin(const Product *m) {
    return m->batch == 1 && m->rows <= THIN_ROWS && m->columns * m->depth >= THIN_LEAST_B &&
           (m->b.row_stride == 1 || m->b.column_stride == 1);
}

static void print_matmul(Printer *p, KernelInfo *info) {
    const Product *m = &p->kernel->product;
    info->pieces =
        m->batch * ceil_div(m->rows, max64(p->kernel->block, TILE_ROWS)) * ceil_div(m->columns, WIDEST_TILE);
    info->scratch_bytes = matmul_scratch(m->rows, m->columns, m->depth).end * (int64_t)sizeof(float);
    if (is_thin(m)) {
        info->pieces = ceil_div(m->columns, WIDEST_TILE);
        info->scratch_bytes =
            m->rows * (THIN_COLUMNS + padded(m->depth, WIDEST_LANES)) * (int64_t)sizeof(float);
    }
    Arena arena = {0};
    print_body(p);
    print_line(p,
               "static void " SYMBOL_MARK "_operands(void *const *args, u64 batch, Matrix *a, Matrix *b) {");
    const MatrixOperand *operands[] = {&m->a, &m->b};
    for (int i = 0; i < 2; i++)
        print_line(p, "%c->data = (const %s *)args[%d] + (%s);", "ab"[i],
                   arg_type(&p->kernel->args.items[operands[i]->arg]), operands[i] -> arg,
                   layout_expression(&operands[i]->batch, "batch", &arena));
    print_line(p, "}");
    int streams = print_streams(p);
    print_line(p, "static const MatmulShape " SYMBOL_MARK "_shape = {");
    print_line(p, "%" PRId64 ", %" PRId64 ", %" PRId64 ", %" PRId64 ", %" PRId64 ",", m->batch, m->rows,
               m->columns, m->depth, p->kernel->block);
    for (int i = 0; i < 2; i++)
        print_line(p, "{0, %s, {%" PRId64 ", %" PRId64 "}},",
                   arg_format(&p->kernel->args.items[operands[i]->arg]).text, operands[i]->row_stride,
                   operands[i]->column_stride);
    print_line(p, SYMBOL_MARK "_operands, " SYMBOL_MARK "_body, %d, " SYMBOL_MARK "_streams,", streams);
    print_line(p, "};");
    print_entry(p, is_thin(m) ? "run_thin_matmul" : "run_matmul");
    arena_free(&arena);
}

static void print_attention(Printer *p, KernelInfo *info) {
    const Attention *a = &p->kernel->attention;
    info->pieces = a->batch * a->heads * (a->backward ? 1 : ceil_div(a->queries, WIDEST_TILE));
    info->scratch_bytes =
        attention_scratch(a->keys, a->size, a->value_size, a->backward).end * (int64_t)sizeof(float);
    print_line(p, "static const AttentionShape " SYMBOL_MARK "_shape = {");
    print_attention_shape(p);
    print_line(p, "};");
    print_entry(p, a->backward                    ? "run_attention_backward"
                   : a->cached && a->queries == 1 ? "run_one_query"
                                                  : "run_attention");
}

static void print_selection(Printer *p, KernelInfo *info) {
    info->pieces = p->kernel->rows;
    info->scratch_bytes = p->kernel->selection.count * (int64_t)sizeof(int64_t);
    print_line(p, "static const SelectionShape " SYMBOL_MARK "_shape = {");
    print_selection_shape(p);
    print_line(p, "};");
    print_entry(p, "run_selection");
}

void cpu_print(const Kernel *kernel, KernelInfo *info, Text *out) {
    enum { FROM_CACHE = 40, FROM_MEMORY = 10 }; // bytes a nanosecond
    static const struct {
        void (*print)(Printer *, KernelInfo *);
        int64_t flops_per_nanosecond;
    } kinds[] = {[KERNEL_LOOP] = {print_loop, 20},
                 [KERNEL_MATMUL] = {print_matmul, 80},
                 [KERNEL_ATTENTION] = {print_attention, 50},
                 [KERNEL_SELECTION] = {print_selection, 1}};
    // Each part of a matmul packs for itself, so small ones cost more than they balance.
    info->parts_each = kernel->kind == KERNEL_MATMUL ? 2 : 8;
    kinds[kernel->kind].print(&(Printer){kernel, out}, info);
    bool streams = kernel->kind == KERNEL_MATMUL ? is_thin(&kernel->product) : kernel->attention.cached;
    info->nanoseconds = kernel->bytes / (streams ? FROM_MEMORY : FROM_CACHE) +
                        kernel->flops / kinds[kernel->kind].flops_per_nanosecond;
}
