// The CPU's attention: which template and multiplier it takes, and what it tells them.
#include "codegen/cpu/cpu.h"
#include "codegen/cpu/templates/blocking.h"
#include "codegen/mask.h"

// The templates' MaskFunction.
static void print_mask(Printer *p, MaskLanes by) {
    print_line(p, "static void " SYMBOL_MARK
                  "_mask(void *const *args, i64 batch, i64 head, i64 query, Range keys, "
                  "i64 lanes, float *scores, i64 stride) {");
    print_mask_before_keys(p, by);
    print_line(p, "for (i64 key = keys.first; key < keys.end; key += %s, scores += stride) {",
               by == LANES_BY_KEY ? "LANES" : "1");
    if (by == LANES_BY_KEY) print_line(p, "lanes = smaller(keys.end - key, LANES);");
    print_mask_at_key(p, by);
    print_line(p, "store_vector(scores, load_vector(scores) + bias);");
    print_line(p, "}");
    print_line(p, "}");
}

static bool is_in_bf16(const Kernel *k) {
    return is_bf16(k, FLASH_Q) && is_bf16(k, FLASH_K) && is_bf16(k, FLASH_V);
}

static bool takes_amx(const Kernel *k) {
    return k->cpu->multiplies_tiles && is_in_bf16(k) && k->attention.queries >= AMX_SIDE;
}

static void print_call(Printer *p, const KernelInfo *info, MaskLanes by) {
    const Kernel *k = p->kernel;
    Arena arena = {0};
    if (k->body.count) print_mask(p, by);
    print_line(p, "static const AttentionCall " SYMBOL_MARK "_shape = {");
    if (info->multiplier) print_line(p, ".multiplier = &by_%s,", info->multiplier);
    if (info->multiplier && takes_amx(k)) print_line(p, ".has_amx = 1,");
    if (k->body.count) print_line(p, ".add_mask = " SYMBOL_MARK "_mask,");
    if (k->kind == KERNEL_MASK_BLOCKS)
        print_line(p, ".hiding = %s,", constant_of((Scalar){.f = k->attention.hiding}, F32, &arena));
    print_line(p, ".shape = {");
    print_attention_shape(p);
    print_line(p, "},");
    print_line(p, "};");
    arena_free(&arena);
}

void print_attention_kernel(Printer *p, KernelInfo *info) {
    const Kernel *k = p->kernel;
    const Attention *a = &k->attention;
    bool has_one_query = a->cached && a->queries == 1;
    Multiplier by = takes_amx(k) ? BY_PAIRS : choose_multiplier(k, is_in_bf16(k));
    info->streams = a->cached;
    info->multiplier = has_one_query ? NULL : by.name;
    info->pieces = a->batch * a->heads * (a->backward ? 1 : ceil_div(a->queries, WIDEST_TILE));
    info->scratch_bytes = attention_scratch(a->keys, a->size, a->value_size, a->backward, by.terms).end *
                          (int64_t)sizeof(float);
    info->nanoseconds = k->bytes / (a->cached ? FROM_MEMORY : FROM_CACHE) + k->flops / ATTENTION_FLOPS;
    print_call(p, info, has_one_query ? LANES_BY_KEY : LANES_BY_QUERY);
    print_template_call(p, info, has_one_query ? "one_query" : "attention", a->backward ? "backward" : NULL);
}

void print_mask_blocks_kernel(Printer *p, KernelInfo *info) {
    const Attention *a = &p->kernel->attention;
    info->pieces = a->batch * a->heads * ceil_div(a->queries, MASK_BLOCK);
    info->nanoseconds = p->kernel->flops / LOOP_FLOPS;
    print_call(p, info, LANES_BY_QUERY);
    print_template_call(p, info, "mask_blocks", NULL);
}
