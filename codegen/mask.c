#include "codegen/mask.h"

enum { COORDINATES = 4 };

static void find_strides(const Kernel *k, const Instr *instr, int64_t *strides) {
    const Attention *a = &k->attention;
    Shape scores = SHAPE(a->batch, a->heads, a->queries, a->keys);
    bool strided = !instr->layout.count || layout_strides(&instr->layout, scores, strides);
    INVARIANT(strided); // the masks pass saw to it
}

static const char *offset_at_score(const Instr *instr, const int64_t *strides, Arena *arena) {
    static const char *const names[] = {"batch", "head", "query", "key"};
    Text text = {0};
    text_printf(&text, "%" PRId64, instr->layout.offset);
    for (int i = 0; i < COORDINATES; i++)
        if (strides[i]) text_printf(&text, " + %s * %" PRId64 "LL", names[i], strides[i]);
    return text_finish(&text, arena).data;
}

static const char *expression(const Kernel *k, const Instr *instr, MaskLanes lanes, Arena *arena) {
    int64_t strides[MAX_RANK] = {0};
    find_strides(k, instr, strides);
    const char *type = dtype_names[instr->dtype], *offset = offset_at_score(instr, strides, arena);
    const char *access = arena_format(arena, "a%d%s (%s), %" PRId64 ", lanes", instr->arg,
                                      dtype_has_blocks(instr->dtype) ? "," : " +", offset, strides[lanes]);
    switch (instr->kind) {
    case INSTR_INDEX: return arena_format(arena, "index_%s(%s, %" PRId64 ")", type, offset, strides[lanes]);
    case INSTR_LOAD: return arena_format(arena, "load_%s(%s)", type, access);
    case INSTR_GATHER:
        return arena_format(arena, "gather_%s(%s, v%d, %" PRId64 ")", type, access, instr->in[0],
                            instr->extent);
    default: return value_expression(k, instr, arena);
    }
}

static void print_values(Printer *p, MaskLanes lanes, bool by_key) {
    const Kernel *k = p->kernel;
    Arena arena = {0};
    bool *varies = NEW_ARRAY(&arena, bool, k->body.count);
    for (int i = 0; i < k->body.count; i++) {
        const Instr *instr = &k->body.items[i];
        int64_t strides[MAX_RANK] = {0};
        find_strides(k, instr, strides);
        varies[i] = strides[LANES_BY_KEY];
        for (int j = 0; j < instr->count; j++) varies[i] |= varies[instr->in[j]];
        if (varies[i] == by_key)
            print_line(p, "const v%s v%d = %s;", register_type(instr->dtype), i,
                       expression(k, instr, lanes, &arena));
    }
    arena_free(&arena);
}

void print_mask_before_keys(Printer *p, MaskLanes lanes) {
    const Kernel *k = p->kernel;
    for (int i = ATTENTION_ARGS; i < k->args.count; i++) {
        const KernelArg *arg = &k->args.items[i];
        if (arg->node)
            print_line(p, "const %s *const a%d = (const %s *)args[%d];", arg_type(arg), i, arg_type(arg), i);
    }
    print_values(p, lanes, false);
}

void print_mask_at_key(Printer *p, MaskLanes lanes) {
    print_values(p, lanes, true);
    print_line(p, "const vf32 bias = v%d;", p->kernel->body.count - 1);
}
