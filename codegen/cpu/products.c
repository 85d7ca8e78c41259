// The CPU's matmuls: which template and multiplier each takes, and what it tells them.
#include "codegen/cpu/cpu.h"
#include "codegen/cpu/templates/blocking.h"

_Static_assert((int)FEWEST_FUSED_ROWS > MOST_SHORT_ROWS, "a short product takes no addend");
_Static_assert((int)DEEPEST_FUSED_ADDEND == DEEPEST_ADDEND, "the template has room for any addend");

Multiplier choose_multiplier(const Kernel *k, bool operands_are_bf16) {
    return operands_are_bf16 && k->cpu->multiplies_pairs ? BY_PAIRS : (Multiplier){"floats", 1};
}

static bool has_bf16_factors(const Kernel *k, const Factors *f) {
    return !f->depth || k->product.rounding == BF16 || (is_bf16(k, f->a.arg) && is_bf16(k, f->b.arg));
}

int print_streams(Printer *p) {
    const Kernel *k = p->kernel;
    int count = 0;
    print_line(p, "static const Stream " SYMBOL_MARK "_streams[] = {");
    for (const Instr *instr = k->body.items; instr < END_OF(k->body); instr++) {
        int64_t strides[2], bytes = dtype_bytes(instr->dtype);
        if ((instr->kind != INSTR_LOAD && instr->kind != INSTR_STORE) || dtype_has_blocks(instr->dtype))
            continue;
        if (!layout_strides(&instr->layout, SHAPE(k->rows, k->columns), strides) || !strides[0] ||
            strides[1] != 1)
            continue;
        print_line(p, "{%d, {%" PRId64 ", %" PRId64 "}},", instr->arg, strides[0] * bytes, bytes);
        count++;
    }
    print_line(p, "};");
    return count;
}

static void print_places(Printer *p, const char *name, const Factors *f) {
    Arena arena = {0};
    const MatrixOperand *operands[] = {&f->a, &f->b};
    for (int i = 0; f->depth && i < COUNT_OF(operands); i++) {
        print_line(p, "%s->%c.data = args[%d];", name, "ab"[i], operands[i] -> arg);
        print_line(p, "%s->%c.first = %s;", name, "ab"[i],
                   layout_expression(&operands[i]->batch, "batch", &arena));
    }
    arena_free(&arena);
}

static void print_factors(Printer *p, const char *name, const Factors *f) {
    const MatrixOperand *operands[] = {&f->a, &f->b};
    if (!f->depth) return;
    print_line(p, ".%s = {", name);
    print_line(p, ".depth = %" PRId64 ",", f->depth);
    for (int i = 0; i < COUNT_OF(operands); i++)
        print_line(p, ".%c = {.format = %s, .strides = {%" PRId64 ", %" PRId64 "}, .rounding = FORMAT_%s},",
                   "ab"[i], arg_format(&p->kernel->args.items[operands[i]->arg]).text,
                   operands[i]->row_stride, operands[i]->column_stride,
                   dtype_names[p->kernel->product.rounding]);
    print_line(p, "},");
}

// Products of a few rows, whose speed is that at which B can be read.
static bool has_few_rows(const Product *m, int64_t most) {
    const Factors *f = &m->main;
    int64_t serial_terms = f->b.column_stride == 1 ? f->depth : f->depth / WIDEST_LANES;
    return m->batch == 1 && m->rows <= most && !m->addend.depth && serial_terms <= THIN_LONGEST_SUM &&
           m->columns * f->depth >= THIN_LEAST_B && (f->b.row_stride == 1 || f->b.column_stride == 1);
}

static bool suits_bytes(const Kernel *k) {
    const Factors *f = &k->product.main;
    bool in_whole_blocks = (f->depth | f->b.column_stride | f->b.batch.offset) % BLOCK_ELEMENTS == 0;
    return k->product.coarse && k->cpu->multiplies_bytes &&
           dtype_has_blocks(k->args.items[f->b.arg].node->dtype) &&
           has_few_rows(&k->product, MOST_BYTE_ROWS) && f->b.row_stride == 1 && in_whole_blocks &&
           f->depth >= WIDEST_GROUP;
}

static void plan_streaming(const Kernel *k, const char *template, int64_t scratch_floats, KernelInfo *info) {
    info->template = template;
    info->streams = true;
    info->pieces = ceil_div(k->product.columns, WIDEST_LANES);
    info->scratch_bytes = scratch_floats * (int64_t)sizeof(float);
    info->nanoseconds = k->bytes / FROM_MEMORY + k->flops / MATMUL_FLOPS;
}

static void plan_tiled(const Kernel *k, KernelInfo *info) {
    const Product *m = &k->product;
    Multiplier by = choose_multiplier(k, has_bf16_factors(k, &m->main) && has_bf16_factors(k, &m->addend));
    MatmulScratch scratch = matmul_scratch(m->rows, m->columns, ceil_div(m->main.depth, by.terms),
                                           ceil_div(m->addend.depth, by.terms));
    info->template = "matmul";
    info->multiplier = by.name;
    info->pieces =
        m->batch * ceil_div(m->rows, max64(k->block, TILE_ROWS)) * ceil_div(m->columns, WIDEST_TILE);
    info->scratch_bytes = scratch.end * (int64_t)sizeof(float);
    info->nanoseconds = k->bytes / FROM_CACHE + k->flops / MATMUL_FLOPS / by.terms;
}

// A batch of tiny products would spend its time on the unit's padding.
static bool suits_amx(const Kernel *k) {
    const Product *m = &k->product;
    return k->cpu->multiplies_tiles && has_bf16_factors(k, &m->main) && has_bf16_factors(k, &m->addend) &&
           m->rows * m->columns * m->main.depth >= (int64_t)AMX_SIDE * AMX_SIDE * AMX_WORDS;
}

static void plan_amx(const Kernel *k, KernelInfo *info) {
    const Product *m = &k->product;
    info->template = "amx_matmul";
    info->multiplier = BY_PAIRS.name; // for its packing
    info->pieces =
        m->batch * ceil_div(m->rows, max64(k->block, AMX_SIDE)) * ceil_div(m->columns, WIDEST_TILE);
    info->scratch_bytes =
        amx_scratch(m->rows, m->columns, m->main.depth, m->addend.depth).end * (int64_t)sizeof(float);
    info->nanoseconds = k->bytes / FROM_MEMORY + k->flops / AMX_FLOPS;
}

static void plan_matmul(const Kernel *k, KernelInfo *info) {
    const Product *m = &k->product;
    const Factors *f = &m->main;
    if (suits_bytes(k)) {
        plan_streaming(k, "byte_matmul", short_scratch(m->rows, f->depth).end, info);
    } else if (m->rows >= FEWEST_SHORT_ROWS && has_few_rows(m, MOST_SHORT_ROWS) && f->b.row_stride == 1) {
        plan_streaming(k, "short_matmul", short_scratch(m->rows, f->depth).end, info);
        info->multiplier =
            choose_multiplier(k, has_bf16_factors(k, f) || (m->coarse && is_bf16(k, f->b.arg))).name;
    } else if (has_few_rows(m, THIN_ROWS)) {
        plan_streaming(k, "thin_matmul", m->rows * (THIN_COLUMNS + padded(f->depth, WIDEST_LANES)), info);
    } else if (suits_amx(k)) {
        plan_amx(k, info);
    } else {
        plan_tiled(k, info);
    }
}

void print_matmul_kernel(Printer *p, KernelInfo *info) {
    const Product *m = &p->kernel->product;
    plan_matmul(p->kernel, info);
    info->parts_each = 2; // each packs for itself, so small ones cost more than they balance
    print_body(p);
    print_line(p, "static void " SYMBOL_MARK
                  "_operands(void *const *args, u64 batch, Factors *main, Factors *addend) {");
    print_places(p, "main", &m->main);
    print_places(p, "addend", &m->addend);
    print_line(p, "}");
    int streams = print_streams(p);
    print_line(p, "static const MatmulShape " SYMBOL_MARK "_shape = {");
    print_line(p, ".batch = %" PRId64 ", .rows = %" PRId64 ", .columns = %" PRId64 ", .block = %" PRId64 ",",
               m->batch, m->rows, m->columns, p->kernel->block);
    if (info->multiplier) print_line(p, ".multiplier = &by_%s,", info->multiplier);
    print_factors(p, "main", &m->main);
    print_factors(p, "addend", &m->addend);
    print_line(p, ".operands = " SYMBOL_MARK "_operands, .epilogue = " SYMBOL_MARK "_body,");
    print_line(p, ".stream_count = %d, .streams = " SYMBOL_MARK "_streams,", streams);
    print_line(p, "};");
    print_template_call(p, info, info->template, NULL);
}
