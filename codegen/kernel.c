// From a fusion group to the kernel IR.
#include "codegen/kernel.h"

#include <string.h>

#include "ir/ops/convolve.h"
#include "ir/ops/experts.h"

typedef struct {
    Fusion *f;
    const Group *group;
    Kernel *kernel;
    Arena *arena;
    int64_t domain;   // the elements that the body runs over
    VEC(int) members; // each member's instruction
} Lowerer;

static int add_arg(Lowerer *l, KernelArg arg) {
    Kernel *k = l->kernel;
    bool by_position = group_anchor(l->group)->op->kind == KIND_LIBRARY && !l->members.count;
    for (int i = 0; i < k->args.count && !by_position; i++)
        if (k->args.items[i].node == arg.node && k->args.items[i].offset == arg.offset &&
            k->args.items[i].fault == arg.fault)
            return i;
    VEC_PUSH(l->arena, k->args, arg);
    return k->args.count - 1;
}

int64_t layout_bytes(const Layout *layout, DType dtype) {
    int64_t count = 1;
    for (int i = 0; i < layout->count; i++) count *= layout->digits[i].stride ? layout->digits[i].extent : 1;
    return dtype_size(dtype, count);
}

// Moves the layout's offset into the argument, as far as an address can say it, and counts the traffic.
static int memory_arg(Lowerer *l, const Node *node, Layout *layout) {
    int64_t within_block = dtype_has_blocks(node->dtype) ? layout->offset % BLOCK_ELEMENTS : 0;
    int known = l->kernel->args.count, arg = add_arg(l, (KernelArg){node, layout->offset - within_block});
    if (arg == known) l->kernel->bytes += layout_bytes(layout, node->dtype);
    layout->offset = within_block;
    return arg;
}

static bool same_instr(const Instr *a, const Instr *b) {
    return a->kind == b->kind && a->dtype == b->dtype && a->op == b->op &&
           !memcmp(a->in, b->in, sizeof a->in) && a->arg == b->arg && a->extent == b->extent &&
           a->value.i == b->value.i && layout_equal(&a->layout, &b->layout);
}

static int add_instr(Lowerer *l, Instr instr) {
    Kernel *k = l->kernel;
    for (int i = 0; i < k->body.count; i++)
        if (same_instr(&k->body.items[i], &instr)) return i;
    VEC_PUSH(l->arena, k->body, instr);
    return k->body.count - 1;
}

// A layout over the whole domain. A node that has one element for each row repeats it along the row.
static Layout over_domain(const Lowerer *l, Layout layout, const Node *node) {
    return layout_repeated(layout, l->domain / node_size(node));
}

static int lower_value(Lowerer *l, const Node *node);

static int lower_operand(Lowerer *l, const Node *operand) {
    const View *view = view_of(&l->f->views, operand);
    const Node *base = view->base;
    Instr instr = {INSTR_LOAD, base->dtype, .layout = over_domain(l, view->layout, operand)};
    if (base->op->kind == KIND_FULL)
        return add_instr(l, (Instr){INSTR_CONSTANT, base->dtype, .value = full_value(base)});
    if (base->op->kind == KIND_IOTA) {
        instr.kind = INSTR_INDEX;
        return add_instr(l, instr);
    }
    if (base->count && !l->f->of[base->id].placed) return lower_value(l, base);
    for (int i = 0; i < l->members.count; i++)
        if (l->group->members.items[i] == base) return l->members.items[i];
    instr.arg = memory_arg(l, base, &instr.layout);
    return add_instr(l, instr);
}

// The layout of `tensor` over the shape of `index`, leaving out the indexed axis, whose stride goes to
// `extent`.
static void address_indexed(Lowerer *l, Instr *instr, const Node *node, const Node *tensor, Layout layout) {
    const Node *index = node->in[1];
    int64_t strides[MAX_RANK];
    bool strided = layout_strides(&layout, tensor->shape, strides);
    INVARIANT(strided); // legalize saw to it
    instr->extent = strides[node_axis(node)];
    strides[node_axis(node)] = 0;
    instr->layout = over_domain(l, layout_strided(index->shape, strides, layout.offset), index);
    instr->arg = memory_arg(l, view_of(&l->f->views, tensor)->base, &instr->layout);
    l->kernel->bytes += node_size(index) * dtype_bytes(node->dtype);
}

// The graph decides this, and not the kernel, so that the value has the same bits wherever it is recomputed.
static bool is_exp_from_peak(const Node *node) {
    if (node->op != &op_exp || node->in[0]->op != &op_sub) return false;
    const Node *peak = beneath_views(node->in[0]->in[1]);
    while (peak->op->is_identity) peak = beneath_views(peak->in[0]);
    return peak->op == &op_amax;
}

static int lower_value(Lowerer *l, const Node *node) {
    Instr instr = {INSTR_APPLY, node->dtype, node->op, .from_peak = is_exp_from_peak(node)};
    for (int i = 0; i < node->count; i++)
        if (operand_is_inline(node, i)) instr.in[instr.count++] = lower_operand(l, node->in[i]);
    Layout home = l->f->of[node->id].home;
    switch (takes_epilogue(node) ? KIND_MATMUL : node->op->kind) {
    case KIND_MATMUL: instr.kind = INSTR_PRODUCT; break;
    case KIND_GATHER:
        instr.kind = INSTR_GATHER;
        instr.dtype = node->in[0]->dtype;
        address_indexed(l, &instr, node, node->in[0], view_of(&l->f->views, node->in[0])->layout);
        break;
    case KIND_SCATTER:
        instr.kind = INSTR_SCATTER;
        address_indexed(l, &instr, node, node, home);
        l->kernel->bytes += node_bytes(node->in[2]); // it reads what it adds to
        break;
    case KIND_SCAN:
        instr.kind = INSTR_SCAN;
        instr.arg = memory_arg(l, node, &home);
        break;
    case KIND_REDUCE:
        instr.kind = reduces_a_row(node) ? INSTR_REDUCE_ROW : INSTR_REDUCE_COLUMNS;
        if (reduces_columns(node)) instr.arg = memory_arg(l, node, &home);
        break;
    default:
        if (node->op->is_identity) return instr.in[0];
        if (node->op != &op_check_index) break;
        instr.kind = INSTR_CHECK;
        instr.extent = node->attrs[0].i;
        instr.arg = add_arg(l, (KernelArg){node, .fault = true});
    }
    return add_instr(l, instr);
}

static void lower_members(Lowerer *l) {
    for (int i = 0; i < l->group->members.count; i++) {
        const Node *node = l->group->members.items[i];
        const Placement *own = &l->f->of[node->id];
        int value = lower_value(l, node);
        VEC_PUSH(l->arena, l->members, value);
        if (!own->stored || instr_is_effect(&l->kernel->body.items[value])) continue;
        Instr store = {INSTR_STORE,
                       node->dtype,
                       .count = 1,
                       .in = {value},
                       .layout = over_domain(l, own->home, node),
                       .varies = !own->per_row};
        store.arg = memory_arg(l, node, &store.layout);
        add_instr(l, store);
    }
}

static int64_t common_divisor(int64_t a, int64_t b) { return b ? common_divisor(b, a % b) : a; }

static void choose_domain(Kernel *k, const Group *group) {
    k->run = group->columns ? group->columns : group->size;
    for (int i = 0; i < k->body.count; i++)
        if (k->body.items[i].layout.count)
            k->run = common_divisor(k->run, layout_innermost(&k->body.items[i].layout).extent);
    k->columns = group->columns ? group->columns : k->run;
    k->rows = group->size / k->columns;
    k->block = max64(group->block, 1);
    k->reduces_rows = group->reduces_rows;
}

static void assign_stages(Kernel *k) {
    for (Instr *instr = k->body.items; instr < END_OF(k->body); instr++) {
        Digit inner = layout_innermost(&instr->layout);
        if (instr->kind != INSTR_STORE)
            instr->varies = instr->kind == INSTR_PRODUCT || instr_is_effect(instr) ||
                            (instr->layout.count && (inner.stride || inner.extent % k->columns));
        for (int i = 0; i < instr->count; i++) {
            instr->varies |= k->body.items[instr->in[i]].varies;
            instr->stage = (int)max64(instr->stage, k->body.items[instr->in[i]].stage);
        }
        if (instr->count && !instr_is_effect(instr)) k->flops += k->rows * (instr->varies ? k->columns : 1);
        if (instr->kind == INSTR_REDUCE_ROW) {
            instr->varies = false;
            instr->stage++;
        }
        k->stages = (int)max64(k->stages, instr->stage + 1);
    }
}

static void lower_body(Lowerer *l) {
    lower_members(l);
    choose_domain(l->kernel, l->group);
    assign_stages(l->kernel);
}

static MatrixOperand matrix_operand(Lowerer *l, const Node *operand) {
    View view = *view_of(&l->f->views, operand);
    MatrixOperand matrix = {.arg = memory_arg(l, view.base, &view.layout)};
    matrix.batch.offset = view.layout.offset;
    Layout axes[MAX_RANK];
    int batch_axes = operand->shape.rank - 2;
    bool split = layout_split(&view.layout, operand->shape, axes);
    INVARIANT(split); // legalize saw to it
    for (int i = 0; i < batch_axes; i++)
        for (int d = 0; d < axes[i].count; d++) layout_append(&matrix.batch, axes[i].digits[d]);
    matrix.row_stride = layout_innermost(&axes[batch_axes]).stride;
    matrix.column_stride = layout_innermost(&axes[batch_axes + 1]).stride;
    return matrix;
}

static Factors lower_factors(Lowerer *l, Node *const *in) {
    Factors factors = {shape_last(in[0]->shape)};
    factors.a = matrix_operand(l, in[0]);
    factors.b = matrix_operand(l, in[1]);
    return factors;
}

static void lower_product(Lowerer *l, const Node *node) {
    Shape a = node->in[0]->shape;
    Product *p = &l->kernel->product;
    *p = (Product){shape_span(a, 0, a.rank - 2), a.dims[a.rank - 2], shape_last(node->shape)};
    p->main = lower_factors(l, node->in);
    if (node->count > FUSED_ADDEND) p->addend = lower_factors(l, node->in + FUSED_ADDEND);
    p->rounding = node->op == &op_fused_matmul ? (DType)node->attrs[FUSED_ROUNDING].i : F32;
    p->coarse = node->op == &op_fused_matmul && node->attrs[FUSED_COARSE].i;
    l->kernel->flops = capped(2.0 * (double)node_size(node) * (double)(p->main.depth + p->addend.depth));
}

static GemmType gemm_type(DType dtype) {
    static const GemmType types[DTYPE_COUNT] = {
        [F32] = GEMM_F32, [BF16] = GEMM_BF16, [F16] = GEMM_F16, [E4M3] = GEMM_E4M3, [E5M2] = GEMM_E5M2};
    return types[dtype];
}

static void lower_gemm(Lowerer *l, const Node *node) {
    Shape left = node->in[GEMM_LEFT]->shape;
    Gemm *g = &l->kernel->gemm;
    *g = (Gemm){
        shape_span(left, 0, left.rank - 2),
        left.dims[left.rank - 2],
        shape_last(node->shape),
        shape_last(left),
        .operand_types = {gemm_type(node->in[GEMM_LEFT]->dtype), gemm_type(node->in[GEMM_RIGHT]->dtype)},
        gemm_type(node->dtype),
        (Activation)node->attrs[GEMM_ACTIVATION].i,
        (int)node->attrs[GEMM_TF32].i,
        (GemmSums)node->attrs[GEMM_SUMMED].i};
    const Node *tensors[GEMM_ARGS] = {[GEMM_RESULT] = node};
    for (int i = 0; i < node->count; i++) tensors[i] = node->in[i];
    for (int i = 1; i < l->group->members.count; i++)
        tensors[GEMM_RESULT + l->group->members.items[i]->attrs[0].i] = l->group->members.items[i];
    for (int i = 0; i < GEMM_ARGS; i++) {
        const Node *tensor = tensors[i];
        if (!tensor || tensor->op->kind == KIND_FULL) {
            add_arg(l, (KernelArg){0});
            continue;
        }
        View view = *view_of(&l->f->views, tensor);
        memory_arg(l, view.base, &view.layout);
        Shape matrices = i ? SHAPE(g->batch, g->depth, g->columns) : SHAPE(g->batch, g->rows, g->depth);
        bool suits = i > GEMM_RIGHT || layout_as_gemm_operand(&view.layout, matrices, &g->operands[i]);
        INVARIANT(suits); // legalize saw to it
    }
}

// A tensor that is absent, or a constant that stands for none, becomes a null argument.
static void add_library_arg(Lowerer *l, const Node *tensor, bool result) {
    LibraryArg arg = {0};
    if (!tensor || tensor->op->kind == KIND_FULL) {
        add_arg(l, (KernelArg){0});
    } else {
        View view =
            result ? (View){(Node *)tensor, l->f->of[tensor->id].home} : *view_of(&l->f->views, tensor);
        arg.shape = tensor->shape;
        bool strided = layout_strides(&view.layout, tensor->shape, arg.strides);
        INVARIANT(strided); // legalize saw to it
        memory_arg(l, view.base, &view.layout);
        arg.first = view.layout.offset;
    }
    VEC_PUSH(l->arena, l->kernel->library_args, arg);
}

// With places for that many operands and results, whether or not the node has them all.
static void add_library_args(Lowerer *l, const Node *node, int operands, int results) {
    const Node **wanted = NEW_ARRAY(l->arena, const Node *, results);
    wanted[0] = node;
    for (int i = 1; i < l->group->members.count; i++)
        wanted[l->group->members.items[i]->attrs[0].i] = l->group->members.items[i];
    for (int i = 0; i < operands; i++)
        add_library_arg(l, i < node->count && !is_mask_operand(node, i) ? node->in[i] : NULL, false);
    for (int i = 0; i < results; i++) add_library_arg(l, wanted[i], true);
}

// The body's last instruction is then the bias.
static void lower_mask(Lowerer *l, const Node *bias) {
    if (is_absent(bias)) return;
    l->domain = node_size(bias);
    int last = lower_operand(l, bias);
    INVARIANT(last == l->kernel->body.count - 1);
}

static void lower_attention(Lowerer *l, const Node *node) {
    const int64_t *q = node->in[FLASH_Q]->shape.dims, *v = node->in[FLASH_V]->shape.dims;
    l->kernel->attention = (Attention){.backward = node->op == &op_flash_attention_grad,
                                       .cached = node->op == &op_cached_attention,
                                       .causal = node->attrs[FLASH_CAUSAL].i,
                                       .scale = node->attrs[FLASH_SCALE].f,
                                       .dropout = node->attrs[FLASH_DROPOUT].f,
                                       .softcap = node->attrs[FLASH_SOFTCAP].f,
                                       .window = node->attrs[FLASH_WINDOW].i,
                                       .batch = q[0],
                                       .heads = q[2],
                                       .key_heads = v[2],
                                       .queries = q[1],
                                       .keys = v[1],
                                       .size = q[3],
                                       .value_size = v[3]};
    add_library_args(l, node, ATTENTION_FIRST_RESULT, ATTENTION_ARGS - ATTENTION_FIRST_RESULT);
    lower_mask(l, node->in[FLASH_BIAS]);
}

// Its result is in the place where attention reads it.
static void lower_mask_blocks(Lowerer *l, const Node *node) {
    const int64_t *scores = node->in[0]->shape.dims;
    l->kernel->attention = (Attention){.causal = node->attrs[BLOCKS_CAUSAL].i,
                                       .hiding = node->attrs[BLOCKS_HIDING].f,
                                       .window = node->attrs[BLOCKS_WINDOW].i,
                                       .batch = scores[0],
                                       .heads = scores[1],
                                       .key_heads = scores[1],
                                       .queries = scores[2],
                                       .keys = scores[3]};
    for (int i = 0; i < ATTENTION_ARGS; i++) add_library_arg(l, i == FLASH_BLOCKS ? node : NULL, true);
    lower_mask(l, node->in[0]);
}

static void lower_by_rows(Lowerer *l, const Node *node) {
    l->kernel->rows = node->shape.dims[0];
    add_library_args(l, node, node->count, 1 + node->op->library.further_results);
}

// Its first arguments are the three tensors, in the order of their roles. An epilogue stores the result
// itself.
static void lower_convolution(Lowerer *l, const Node *node) {
    const Convolution c = convolution_of(node);
    for (int role = 0, operand = 0; role < CONV_ROLES; role++) {
        if (role == (int)c.result)
            add_library_arg(l, c.has_epilogue ? NULL : node, true);
        else
            add_library_arg(l, node->in[operand++], false);
    }
    if (c.has_epilogue) lower_body(l);
}

// It reads no more experts' weights than there are choices.
static void lower_grouped(Lowerer *l, const Node *node) {
    add_library_args(l, node, node->count, 1);
    if (node->op != &op_grouped_matmul) return;
    const Node *weights = node->in[ROUTED_WEIGHTS];
    int64_t experts = weights->shape.dims[0], unread = max64(experts - node_size(node->in[GROUPED_ORDER]), 0);
    l->kernel->bytes -=
        layout_bytes(&view_of(&l->f->views, weights)->layout, weights->dtype) / experts * unread;
}

static void lower_library_op(Lowerer *l, const Node *node) {
    static const struct {
        KernelKind kind;
        void (*lower)(Lowerer *, const Node *);
    } launches[] = {[LAUNCH_BY_ROWS] = {KERNEL_BY_ROWS, lower_by_rows},
                    [LAUNCH_AS_ATTENTION] = {KERNEL_ATTENTION, lower_attention},
                    [LAUNCH_OVER_MASK] = {KERNEL_MASK_BLOCKS, lower_mask_blocks},
                    [LAUNCH_AS_CONVOLUTION] = {KERNEL_CONVOLUTION, lower_convolution},
                    [LAUNCH_AS_GROUPED] = {KERNEL_GROUPED, lower_grouped},
                    [LAUNCH_AS_GEMM] = {KERNEL_GEMM, lower_gemm}};
    const LibraryOp *library = &node->op->library;
    l->kernel->kind = launches[library->launch].kind;
    l->kernel->flops = library->flops(node);
    launches[library->launch].lower(l, node);
}

Kernel *kernel_from_group(Fusion *fusion, const Group *group, Arena *arena) {
    const Node *anchor = group_anchor(group);
    Kernel *k = NEW(arena, Kernel);
    Lowerer l = {fusion, group, k, arena, group->size};
    k->group = group;
    if (anchor->op->kind == KIND_LIBRARY) {
        lower_library_op(&l, anchor);
        return k;
    }
    k->kind = anchor->op->kind == KIND_MATMUL ? KERNEL_MATMUL : KERNEL_LOOP;
    if (k->kind == KERNEL_MATMUL) lower_product(&l, anchor);
    lower_body(&l);
    return k;
}
