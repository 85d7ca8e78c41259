// CUDA kernels' entry points: alone, or as a batch of loops that share a launch. Grids are one-dimensional.
#include "base/map.h"
#include "codegen/cuda/cuda.h"
#include "model/signature.h"

// A roofline: the data sheet's peaks, which real kernels fall short of, and a guess at what a launch costs.
void model_time(KernelInfo *info, int64_t teraflops) {
    enum { H100_BYTES_PER_NANOSECOND = 3350, LAUNCH_NANOSECONDS = 2000 };
    info->nanoseconds =
        LAUNCH_NANOSECONDS + max64(info->bytes / H100_BYTES_PER_NANOSECOND, info->flops / (1000 * teraflops));
}

static bool is_update(const Kernel *k) { return group_anchor(k->group)->phase == PHASE_UPDATE; }

static bool needs_halt(const Kernel *k) {
    for (int i = 0; i < k->args.count; i++)
        if (k->args.items[i].fault) return true;
    return is_update(k);
}

int cuda_adapt(Kernel *k, Arena *arena) {
    if (k->kind == KERNEL_ATTENTION) return adapt_attention(k, arena);
    if (k->kind == KERNEL_GEMM) return adapt_gemm(k, arena);
    if (k->kind != KERNEL_LOOP) return 1;
    if (k->reduces_rows && !loop_geometry(k).holds_row) merge_sweeps(k, arena);
    int64_t cell = SETTING_HALT * (int64_t)sizeof(int32_t);
    if (needs_halt(k))
        VEC_PUSH(arena, k->args,
                 (KernelArg){.fixed = {SPACE_SETTINGS, cell, cell, sizeof(int32_t),
                                       is_update(k) ? USE_READ : USE_WRITE}});
    return 1;
}

void print_entry(Printer *p, const KernelInfo *info) {
    const Kernel *k = p->kernel;
    print_line(p, "KERNEL(%" PRId64 ") " SYMBOL_MARK "(", info->cuda.block_threads);
    for (int i = 0; i < k->args.count; i++)
        print_line(p, "    %s *const a%d%s", arg_type(&k->args.items[i]), i,
                   i + 1 < k->args.count ? "," : ") {");
}

static void print_guarded_body(Printer *p, const Geometry *g) {
    if (needs_halt(p->kernel)) print_line(p, "int *const halt = (int *)a%d;", p->kernel->args.count - 1);
    if (is_update(p->kernel)) print_line(p, "if (*halt) return;");
    print_loop_body(p, g);
}

static void print_loop(Printer *p, KernelInfo *info) {
    Geometry g = loop_geometry(p->kernel);
    info->pieces = g.blocks;
    info->cuda = (CudaKernel){(int64_t)g.across * g.down, g.shared_bytes};
    model_time(info, H100_F32);
    print_entry(p, info);
    print_line(p, "const u32 block = blockIdx.x;");
    print_guarded_body(p, &g);
    print_line(p, "}");
}

// A block of threads has each row.
static void print_by_rows(Printer *p, KernelInfo *info) {
    const char *name = group_anchor(p->kernel->group)->op->library.kernel;
    info->pieces = p->kernel->rows;
    info->cuda = (CudaKernel){BLOCK_THREADS, 2 * (int64_t)EXCHANGE_BYTES};
    model_time(info, H100_F32);
    print_line(p, "#include \"%s.cuh\"", name);
    print_entry(p, info);
    print_line(p, "const LibraryCall call = {");
    print_library_call(p);
    print_line(p, "};");
    print_line(p, "%s(call,", name);
    for (int i = 0; i < p->kernel->args.count; i++)
        print_line(p, "    a%d%s", i, i + 1 < p->kernel->args.count ? "," : ");");
    print_line(p, "}");
}

void cuda_print(const Kernel *kernel, KernelInfo *info, Text *out) {
    static void (*const printers[])(Printer *, KernelInfo *) = {[KERNEL_LOOP] = print_loop,
                                                                [KERNEL_GEMM] = print_gemm,
                                                                [KERNEL_ATTENTION] = print_attention,
                                                                [KERNEL_MASK_BLOCKS] = print_mask_blocks,
                                                                [KERNEL_BY_ROWS] = print_by_rows};
    printers[kernel->kind](&(Printer){kernel, out}, info);
}

// The members of a batch that have the same code.
typedef struct {
    const char *code;
    Geometry geometry;
    VEC(Kernel *) members;
} Variant;

typedef VEC(Variant *) Variants;

static Variants find_variants(Kernel *const *kernels, int count, Arena *arena) {
    Variants variants = {0};
    Map by_code = {0};
    for (int i = 0; i < count; i++) {
        Geometry g = loop_geometry(kernels[i]);
        Text text = {0};
        Printer p = {kernels[i], &text, 2};
        for (int a = 0; a < kernels[i]->args.count; a++)
            print_line(&p, "auto *const a%d = (%s *)FROM_TABLE(first_arg + %d);", a,
                       arg_type(&kernels[i]->args.items[a]), a);
        print_guarded_body(&p, &g);
        const char *code = text_finish(&text, arena).data;
        Variant *variant = map_get(&by_code, code);
        if (!variant) {
            variant = arena_copy(arena, &(Variant){code, g}, sizeof *variant);
            map_put(arena, &by_code, code, variant);
            VEC_PUSH(arena, variants, variant);
        }
        VEC_PUSH(arena, variant->members, kernels[i]);
    }
    return variants;
}

void cuda_print_batch(Kernel **kernels, int count, KernelInfo *info, Text *out) {
    Arena arena = {0};
    Variants variants = find_variants(kernels, count, &arena);
    Printer p = {.out = out};
    *info = (KernelInfo){.cuda = {BLOCK_THREADS, .by_table = true}};
    print_line(&p, "KERNEL(%d) " SYMBOL_MARK "(const u64 *const table) {", BLOCK_THREADS);
    for (int v = 0, args = 0; v < variants.count; v++) {
        const Variant *variant = variants.items[v];
        int64_t each = variant->geometry.blocks, all = each * variant->members.count;
        print_line(&p, "if (const u32 place = blockIdx.x - %" PRId64 "U; place < %" PRId64 "U) {",
                   info->pieces, all);
        print_line(&p, "const u32 block = place %% %" PRId64 "U, first_arg = %d + place / %" PRId64 "U * %d;",
                   each, args, each, variant->members.items[0]->args.count);
        text_put(out, variant->code);
        print_line(&p, "return;");
        print_line(&p, "}");
        info->pieces += all;
        info->cuda.shared_bytes = max64(info->cuda.shared_bytes, variant->geometry.shared_bytes);
        for (int i = 0; i < variant->members.count; i++) {
            Kernel *member = *kernels++ = variant->members.items[i];
            args += member->args.count;
            info->bytes += member->bytes;
            info->flops += member->flops;
        }
    }
    print_line(&p, "}");
    model_time(info, H100_F32);
    arena_free(&arena);
}
