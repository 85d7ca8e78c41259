// cuBLASLt's products. The only code is that of an epilogue, for the runtime to use in place of the
// library's.
#include "codegen/cuda/cuda.h"

static int64_t summed_length(const Gemm *g) { return g->sums == SUMS_LEFT ? g->rows : g->columns; }

int adapt_gemm(Kernel *k, Arena *arena) {
    enum { SHORTEST_STRETCH = 32 };
    Gemm *g = &k->gemm;
    if (!k->args.items[GEMM_SUMS].node) g->sums = SUMS_NOTHING;
    if (!g->sums) return 1;
    int64_t row_bytes = summed_length(g) * (int64_t)sizeof(float);
    int64_t room = min64(MOST_SUM_STRETCHES, GEMM_WORKSPACE_BYTES / row_bytes);
    g->sum_stretches = max64(1, min64(room, g->depth / SHORTEST_STRETCH));
    VEC_PUSH(arena, k->args,
             (KernelArg){.fixed = {SPACE_SCRATCH, .bytes = GEMM_WORKSPACE_BYTES, .use = USE_WRITE}});
    return 1;
}

static const char *type_of(const Kernel *k, int arg) { return dtype_names[k->args.items[arg].node->dtype]; }

static void print_finish(Printer *p) {
    const Gemm *g = &p->kernel->gemm;
    print_line(p, "KERNEL(BLOCK_THREADS) " SYMBOL_MARK
                  "(const void *bias, const void *saved, void *result, void *before) {");
    print_line(p, "finish_gemm<as_%s, (Activation)%d>(%ld, %ld, bias, saved, result, before);",
               type_of(p->kernel, GEMM_RESULT), g->activation, g->batch * g->rows * g->columns, g->columns);
    print_line(p, "}");
}

// It is launched twice: for the sums of the stretches, and for theirs.
static void print_sums(Printer *p) {
    const Gemm *g = &p->kernel->gemm;
    int side = g->sums == SUMS_LEFT ? GEMM_LEFT : GEMM_RIGHT;
    int64_t length = summed_length(g), leading = g->operands[side].leading;
    bool across = sums_across_lines(g);
    bool aligned = across && (leading | p->kernel->args.items[side].offset) % EPILOGUE_LANES == 0;
    print_line(p, "KERNEL(BLOCK_THREADS) " SYMBOL_MARK "(const void *terms, float *sums, int are_sums) {");
    print_line(p,
               "if (are_sums) sum_stretches<as_f32, %d>(terms, %ld, %" PRId64 ", %" PRId64 ", 1, 1, sums);",
               length % EPILOGUE_LANES == 0, g->sum_stretches, length, length);
    print_line(p,
               "else sum_stretches<as_%s, %d>(terms, %ld, %" PRId64 ", %" PRId64 ", %" PRId64 ", %ld, sums);",
               type_of(p->kernel, side), aligned, g->depth, length, across ? leading : 1,
               across ? 1 : leading, g->sum_stretches);
    print_line(p, "}");
}

static int64_t peak_teraflops(const Gemm *g) {
    GemmType type = g->operand_types[GEMM_LEFT];
    if (type == GEMM_F32) return g->tf32 ? H100_TF32 : H100_F32;
    return type == GEMM_BF16 || type == GEMM_F16 ? H100_HALF : H100_FP8;
}

// The comment tells it from other products.
void print_gemm(Printer *p, KernelInfo *info) {
    const Gemm *g = &p->kernel->gemm;
    const KernelArg *args = p->kernel->args.items;
    Arena arena = {0};
    info->cuda.gemm = *g;
    info->scratch_bytes = GEMM_WORKSPACE_BYTES;
    model_time(info, peak_teraflops(g));
    print_line(p, "// cuBLASLt: %s, into %s%s; strides %ld %ld and %ld %ld",
               kernel_summary(p->kernel, &arena), type_of(p->kernel, GEMM_RESULT),
               args[GEMM_BEFORE].node ? ", twice" : "", g->operands[0].leading, g->operands[0].next,
               g->operands[1].leading, g->operands[1].next);
    arena_free(&arena);
    if (!g->sums && !g->activation && !args[GEMM_BIAS].node) return;
    info->cuda.block_threads = BLOCK_THREADS;
    print_line(p, "#include \"epilogue.cuh\"");
    if (g->sums)
        print_sums(p);
    else
        print_finish(p);
}
