// The CPU's loop skeletons. A kernel's body handles a rectangle of the domain, a vector of columns at a time.
#include "codegen/cpu/cpu.h"
#include "codegen/cpu/templates/blocking.h"

static void print_vector_step(Printer *p, int stage) {
    if (p->kernel->kind != KERNEL_LOOP)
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

static void print_rows(Printer *p) {
    print_line(p, "for (u64 row = top; row < bottom; row++) {");
    print_line(p, "const u64 run = row * %" PRId64 ";", p->kernel->columns / p->kernel->run);
    print_row(p, print_sweep);
    print_line(p, "}");
}

// What a scan carries from row to row then fits on the stack.
static void print_rows_in_strips(Printer *p) {
    print_line(p, "float low[%d];", SCAN_COLUMNS);
    print_line(p, "for (const i64 last = right; left < last; left = right) {");
    print_line(p, "right = smaller(left + %d, last);", SCAN_COLUMNS);
    print_rows(p);
    print_line(p, "}");
}

void print_body(Printer *p) {
    const Kernel *k = p->kernel;
    print_line(p, "static void " SYMBOL_MARK "_body(void *const *args, i64 top, i64 bottom, i64 left, i64 "
                  "right, const float *tile, i64 tile_stride) {");
    for (int i = 0; i < k->args.count; i++)
        print_line(p, "%s *const a%d = args[%d];", arg_type(&k->args.items[i]), i, i);
    if (k->reduces_rows) print_line(p, "left = 0, right = %" PRId64 ";", k->columns);
    bool scans_floats = false;
    for (int i = 0; i < k->body.count; i++) scans_floats |= instr_scans_floats(&k->body.items[i]);
    (scans_floats ? print_rows_in_strips : print_rows)(p);
    print_line(p, "}");
}

void print_template_call(Printer *p, KernelInfo *info, const char *name, const char *variant) {
    info->template = name;
    print_line(p, "KERNEL " SYMBOL_MARK "(void *const *args, int part, int parts, float *scratch) {");
    print_line(p, "run_%s%s%s(&" SYMBOL_MARK "_shape, args, part, parts, scratch);", name, variant ? "_" : "",
               variant ? variant : "");
    print_line(p, "}");
}

static void print_loop(Printer *p, KernelInfo *info) {
    const Kernel *k = p->kernel;
    int64_t strips = k->reduces_rows ? 1 : ceil_div(k->columns, STRIP_COLUMNS);
    info->pieces = ceil_div(k->rows, k->block) * strips;
    info->nanoseconds = k->bytes / FROM_CACHE + k->flops / LOOP_FLOPS;
    print_body(p);
    print_line(p,
               "static const LoopShape " SYMBOL_MARK "_shape = {%" PRId64 ", %" PRId64 ", %" PRId64
               ", %" PRId64 ", " SYMBOL_MARK "_body};",
               k->rows, k->columns, k->block, strips);
    print_template_call(p, info, "loop", NULL);
}

static void print_by_rows(Printer *p, KernelInfo *info) {
    const Node *node = group_anchor(p->kernel->group);
    const LibraryOp *library = &node->op->library;
    info->pieces = library->pieces ? library->pieces(node) : p->kernel->rows;
    info->nanoseconds =
        p->kernel->bytes / FROM_CACHE + p->kernel->flops / (library->multiplies ? ATTENTION_FLOPS : 1);
    info->multiplies = library->multiplies;
    if (library->multiplies) info->multiplier = choose_multiplier(p->kernel, false).name;
    info->scratch_bytes = library->scratch_bytes ? library->scratch_bytes(node) : 0;
    print_line(p, "LibraryKernel run_%s;", library->kernel);
    print_line(p, "static const LibraryCall " SYMBOL_MARK "_shape = {");
    print_library_call(p);
    print_line(p, "};");
    print_template_call(p, info, library->kernel, NULL);
}

void cpu_print(const Kernel *kernel, KernelInfo *info, Text *out) {
    static void (*const printers[])(Printer *,
                                    KernelInfo *) = {[KERNEL_LOOP] = print_loop,
                                                     [KERNEL_MATMUL] = print_matmul_kernel,
                                                     [KERNEL_ATTENTION] = print_attention_kernel,
                                                     [KERNEL_MASK_BLOCKS] = print_mask_blocks_kernel,
                                                     [KERNEL_CONVOLUTION] = print_convolution_kernel,
                                                     [KERNEL_GROUPED] = print_grouped_kernel,
                                                     [KERNEL_BY_ROWS] = print_by_rows};
    info->parts_each = 8;
    printers[kernel->kind](&(Printer){kernel, out}, info);
}
