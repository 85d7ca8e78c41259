// CUDA kernels' entry points: alone, or as a batch of loops that share a launch. Grids are one-dimensional.
#include "base/map.h"
#include "codegen/cuda/loop.h"

void add_scratch_arg(Kernel *k, int64_t bytes, Arena *arena) {
    Address scratch = {SPACE_SCRATCH, .bytes = bytes, USE_WRITE};
    VEC_PUSH(arena, k->args, (KernelArg){.fixed = bytes ? scratch : (Address){0}});
}

int cuda_adapt(Kernel *k, Arena *arena) {
    switch (k->kind) {
    case KERNEL_LOOP: return adapt_loop(k, arena);
    case KERNEL_GEMM: return adapt_gemm(k, arena);
    case KERNEL_ATTENTION: return adapt_attention(k, arena);
    case KERNEL_BY_ROWS: return adapt_by_rows(k, arena);
    default: return 1;
    }
}

void print_entry(Printer *p, const KernelInfo *info) {
    const Kernel *k = p->kernel;
    print_line(p, "KERNEL(%" PRId64 ") " SYMBOL_MARK "(", info->cuda.block_threads);
    for (int i = 0; i < k->args.count; i++)
        print_line(p, "    %s *const a%d%s", arg_type(&k->args.items[i]), i,
                   i + 1 < k->args.count ? "," : ") {");
}

static void print_loop(Printer *p, KernelInfo *info) {
    Geometry g = loop_geometry(p->kernel);
    info->cuda.block_threads = (int64_t)g.across * g.down;
    print_entry(p, info);
    print_line(p, "const u32 block = blockIdx.x;");
    print_loop_body(p, info);
    print_line(p, "}");
}

void cuda_print(const Kernel *kernel, KernelInfo *info, Text *out) {
    static void (*const printers[])(Printer *, KernelInfo *) = {[KERNEL_LOOP] = print_loop,
                                                                [KERNEL_GEMM] = print_gemm,
                                                                [KERNEL_ATTENTION] = print_attention,
                                                                [KERNEL_MASK_BLOCKS] = print_mask_blocks,
                                                                [KERNEL_CONVOLUTION] = print_convolution,
                                                                [KERNEL_GROUPED] = print_grouped,
                                                                [KERNEL_BY_ROWS] = print_by_rows};
    printers[kernel->kind](&(Printer){kernel, out}, info);
}

// The members of a batch that have the same code.
typedef struct {
    const char *code;
    KernelInfo alone; // of one of them
    VEC(Kernel *) members;
} Variant;

typedef VEC(Variant *) Variants;

static Variants find_variants(Kernel *const *kernels, int count, Arena *arena) {
    Variants variants = {0};
    Map by_code = {0};
    for (int i = 0; i < count; i++) {
        KernelInfo alone = {.bytes = kernels[i]->bytes, .flops = kernels[i]->flops};
        Text text = {0};
        Printer p = {kernels[i], &text, 2};
        for (int a = 0; a < kernels[i]->args.count; a++)
            print_line(&p, "auto *const a%d = (%s *)Own::arg(table, %d);", a,
                       arg_type(&kernels[i]->args.items[a]), a);
        print_loop_body(&p, &alone);
        const char *code = text_finish(&text, arena).data;
        Variant *variant = map_get(&by_code, code);
        if (!variant) {
            variant = arena_copy(arena, &(Variant){code, alone}, sizeof *variant);
            map_put(arena, &by_code, code, variant);
            VEC_PUSH(arena, variants, variant);
        }
        VEC_PUSH(arena, variant->members, kernels[i]);
    }
    return variants;
}

static void print_variant(Printer *p, const Variant *variant, int64_t first_block, int first_arg) {
    print_line(p, "if (typedef Alike<%d, %" PRId64 ", %" PRId64 ", %d, %d> Own; Own::have_this_block()) {",
               variant->members.count, first_block, variant->alone.pieces, first_arg,
               variant->members.items[0]->args.count);
    print_line(p, "const u32 block = Own::block();");
    text_put(p->out, variant->code);
    print_line(p, "return;");
    print_line(p, "}");
}

// It takes no less time than its slowest member would alone.
void cuda_print_batch(Kernel **kernels, int count, KernelInfo *info, Text *out) {
    Arena arena = {0};
    Variants variants = find_variants(kernels, count, &arena);
    Printer p = {.out = out};
    *info = (KernelInfo){.cuda = {BLOCK_THREADS, .by_table = true}};
    print_line(&p, "KERNEL(%d) " SYMBOL_MARK "(const u64 *const table) {", BLOCK_THREADS);
    for (int v = 0, args = 0; v < variants.count; v++) {
        const Variant *variant = variants.items[v];
        print_variant(&p, variant, info->pieces, args);
        info->pieces += variant->alone.pieces * variant->members.count;
        info->cuda.shared_bytes = max64(info->cuda.shared_bytes, variant->alone.cuda.shared_bytes);
        info->nanoseconds = max64(info->nanoseconds, variant->alone.nanoseconds);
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
