#include "codegen/body.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>

void print_line(Printer *p, const char *format, ...) {
    char line[4096];
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    INVARIANT(length < (int)sizeof line);
    p->indent -= line[0] == '}';
    text_printf(p->out, "%*s%s\n", 4 * p->indent, "", line);
    p->indent += ends_with(line, "{");
}

const char *arg_type(const KernelArg *arg) {
    static const char *const types[] = {"mem_bool", "mem_i32",  "mem_i64",  "mem_f16",  "mem_bf16",
                                        "mem_f32",  "mem_q8_0", "mem_q4_0", "mem_e4m3", "mem_e5m2"};
    return arg->fault ? "Fault" : types[arg->node ? arg->node->dtype : F32];
}

const char *layout_expression(const Layout *layout, const char *index, Arena *arena) {
    Text text = {0};
    if (layout->offset) text_printf(&text, "%" PRId64, layout->offset);
    int64_t below = 1;
    for (int i = layout->count - 1; i >= 0; below *= layout->digits[i--].extent) {
        Digit digit = layout->digits[i];
        if (!digit.stride) continue;
        text_printf(&text, "%s(i64)(%s", text.length ? " + " : "", index);
        if (below > 1) text_printf(&text, " / %" PRId64, below);
        if (i) text_printf(&text, " %% %" PRId64, digit.extent);
        text_put(&text, ")");
        if (digit.stride != 1) text_printf(&text, " * %" PRId64, digit.stride);
    }
    return text.length ? text_finish(&text, arena).data : "0";
}

const char *offset_of(const Kernel *k, const Instr *instr, Arena *arena) {
    Layout by_run = instr->layout;
    Digit inner = layout_innermost(&by_run);
    if (by_run.count) by_run.digits[by_run.count - 1] = (Digit){inner.extent / k->run, inner.stride * k->run};
    if (by_run.count && inner.extent == k->run) by_run.count--;
    const char *start = layout_expression(&by_run, "run", arena);
    if (!inner.stride || !instr->varies) return start;
    return inner.stride == 1 ? arena_format(arena, "%s + at", start)
                             : arena_format(arena, "%s + at * %" PRId64, start, inner.stride);
}

const char *constant_of(Scalar value, DType dtype, Arena *arena) {
    if (!dtype_is_float(dtype))
        return value.i == INT64_MIN ? "-9223372036854775807 - 1" : arena_format(arena, "%" PRId64, value.i);
    float number = (float)value.f;
    if (!isfinite(number)) return isnan(number) ? "NOT_A_NUMBER" : number > 0 ? "INFINITE" : "-INFINITE";
    return arena_format(arena, "%#.9gf", (double)number);
}

const char *register_type(DType dtype) { return dtype_names[dtype_widened(dtype)]; }

static const char *apply_expression(const Kernel *k, const Instr *instr, Arena *arena) {
    const char *from = register_type(k->body.items[instr->in[instr->count - 1]].dtype),
               *to = register_type(instr->dtype);
    if (instr->op == &op_cast) {
        const char *value = from == to ? arena_format(arena, "v%d", instr->in[0])
                                       : arena_format(arena, "%s_from_%s(v%d)", to, from, instr->in[0]);
        return dtype_is_half(instr->dtype)
                   ? arena_format(arena, "round_%s(%s)", dtype_names[instr->dtype], value)
                   : value;
    }
    if (instr->from_peak && !k->cpu) return arena_format(arena, "exp_from_peak_f32(v%d)", instr->in[0]);
    const char *call = arena_format(arena, "%s_%s(v%d", instr->op->name, from, instr->in[0]);
    for (int i = 1; i < instr->count; i++) call = arena_format(arena, "%s, v%d", call, instr->in[i]);
    return arena_format(arena, "%s)", call);
}

const char *access_of(const Kernel *k, const Instr *instr, const char *more_offset, Arena *arena) {
    const char *joint = dtype_has_blocks(instr->dtype) ? "," : " +"; // no pointer reaches into a block
    return arena_format(arena, "a%d%s (%s)%s, %" PRId64 ", %s", instr->arg, joint, offset_of(k, instr, arena),
                        more_offset, layout_innermost(&instr->layout).stride,
                        instr->varies ? "lanes" : "ONCE");
}

const char *row_index_offset(const Kernel *k, const Instr *instr, Arena *arena) {
    return k->body.items[instr->in[0]].varies
               ? NULL
               : arena_format(arena, " + (i64)first_lane(v%d) * %" PRId64, instr->in[0], instr->extent);
}

const char *value_expression(const Kernel *k, const Instr *instr, Arena *arena) {
    const char *type = dtype_names[instr->dtype];
    switch (instr->kind) {
    case INSTR_CONSTANT:
        return arena_format(arena, "splat_%s(%s)", register_type(instr->dtype),
                            constant_of(instr->value, instr->dtype, arena));
    case INSTR_INDEX:
        return arena_format(arena, "index_%s(%s, %" PRId64 ")", type, offset_of(k, instr, arena),
                            layout_innermost(&instr->layout).stride);
    case INSTR_LOAD: return arena_format(arena, "load_%s(%s)", type, access_of(k, instr, "", arena));
    case INSTR_GATHER: {
        const char *moved = row_index_offset(k, instr, arena);
        if (moved) return arena_format(arena, "load_%s(%s)", type, access_of(k, instr, moved, arena));
        return arena_format(arena, "gather_%s(%s, v%d, %" PRId64 ")", type, access_of(k, instr, "", arena),
                            instr->in[0], instr->extent);
    }
    case INSTR_PRODUCT: return "product";
    case INSTR_CHECK:
        return arena_format(arena, "check_index_%s(a%d, v%d, v%d, %" PRId64 ", %s)",
                            register_type(k->body.items[instr->in[1]].dtype), instr->arg, instr->in[0],
                            instr->in[1], instr->extent, instr->varies ? "lanes" : "ONCE");
    default: return apply_expression(k, instr, arena);
    }
}

bool is_purpose_of(const Instr *instr, int stage) {
    return instr_accumulates_in(instr, stage) ||
           (instr_is_effect(instr) && instr->varies && instr->stage == stage);
}

bool *sweep_needs(const Kernel *k, int stage, Arena *arena) {
    bool *needed = NEW_ARRAY(arena, bool, k->body.count);
    for (int i = k->body.count - 1; i >= 0; i--) {
        const Instr *instr = &k->body.items[i];
        for (int j = 0; j < instr->count && (needed[i] || is_purpose_of(instr, stage)); j++)
            needed[instr->in[j]] = k->body.items[instr->in[j]].varies;
    }
    return needed;
}

void print_attention_shape(Printer *p) {
    const Attention *a = &p->kernel->attention;
    Arena arena = {0};
    const int64_t sizes[] = {a->batch,
                             a->heads,
                             a->key_heads,
                             a->queries,
                             a->keys,
                             a->size,
                             a->value_size,
                             a->window,
                             a->causal,
                             a->cached,
                             p->kernel->body.count > 0};
    const double numbers[] = {a->scale, a->dropout, a->softcap};
    Text line = {0};
    for (int i = 0; i < COUNT_OF(sizes); i++) text_printf(&line, "%" PRId64 ", ", sizes[i]);
    for (int i = 0; i < COUNT_OF(numbers); i++)
        text_printf(&line, "%s, ", constant_of((Scalar){.f = numbers[i]}, F32, &arena));
    print_line(p, "%s", text_finish(&line, &arena).data);
    print_line(p, "{");
    for (int i = 0; i < ATTENTION_ARGS; i++) {
        const int64_t *s = p->kernel->library_args.items[i].strides;
        print_line(p, "{%" PRId64 ", %" PRId64 ", %" PRId64 ", %" PRId64 "},", s[0], s[1], s[2], s[3]);
    }
    print_line(p, "},");
    print_line(p, "{");
    for (int i = 0; i < ATTENTION_ARGS; i++) print_line(p, "%s,", arg_format(&p->kernel->args.items[i]).text);
    print_line(p, "},");
    arena_free(&arena);
}

static const char *listed(const int64_t *numbers, int count, Arena *arena) {
    Text text = {0};
    for (int i = 0; i < count; i++) text_printf(&text, "%" PRId64 ", ", numbers[i]);
    return arena_format(arena, "{%s}", text_finish(&text, arena).data);
}

void print_library_call(Printer *p) {
    const Kernel *k = p->kernel;
    const Node *node = group_anchor(k->group);
    Arena arena = {0};
    print_line(p, "{");
    for (int i = 0; i < k->library_args.count; i++) {
        const LibraryArg *arg = &k->library_args.items[i];
        const Node *tensor = k->args.items[i].node;
        print_line(p, "{%s, %s, %d},", listed(arg->shape.dims, arg->shape.rank, &arena),
                   listed(arg->strides, arg->shape.rank, &arena), tensor && dtype_is_float(tensor->dtype));
    }
    print_line(p, "},");
    int64_t *attributes = NEW_ARRAY(&arena, int64_t, node->op->attr_count);
    for (int i = 0; i < node->op->attr_count; i++) attributes[i] = node->attrs[i].i;
    print_line(p, "%s,", listed(attributes, node->op->attr_count, &arena));
    arena_free(&arena);
}

Phrase arg_format(const KernelArg *arg) {
    Phrase format;
    snprintf(format.text, sizeof format.text, "FORMAT_%s",
             dtype_names[arg->node && dtype_is_float(arg->node->dtype) ? arg->node->dtype : F32]);
    return format;
}
