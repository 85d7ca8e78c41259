// Library ops that are launched by rows. A block of threads has each row, except in the ops that sort and
// those that count their own pieces.
#include <string.h>

#include "codegen/cuda/sort.h"

static const char *template_of(const Kernel *k) { return group_anchor(k->group)->op->library.kernel; }

static bool sorts(const Kernel *k) {
    return !strcmp(template_of(k), "order") || !strcmp(template_of(k), "selection");
}

// A key has an element and its position.
static Sorting sorting_of(const Kernel *k) {
    const Node *positions = group_anchor(k->group), *x = positions->in[0];
    return (Sorting){k->rows, shape_last(x->shape), shape_last(positions->shape), 2 * dtype_bytes(x->dtype)};
}

// Blocks that each have scratch memory are only enough to fill the card, and take the pieces in turn.
static int64_t count_blocks(const Kernel *k) {
    enum { MOST_WITH_SCRATCH = 512 };
    const Node *node = group_anchor(k->group);
    int64_t pieces = node->op->library.pieces ? node->op->library.pieces(node) : k->rows;
    return node->op->library.multiplies ? min64(pieces, MOST_WITH_SCRATCH) : pieces;
}

static int64_t scratch_of_block(const Kernel *k) {
    const Node *node = group_anchor(k->group);
    return node->op->library.multiplies ? node->op->library.scratch_bytes(node) : 0;
}

int adapt_by_rows(Kernel *k, Arena *arena) {
    if (scratch_of_block(k)) add_scratch_arg(k, count_blocks(k) * scratch_of_block(k), arena);
    if (!sorts(k)) return 1;
    add_scratch_arg(k, sorting_scratch_bytes(sorting_of(k), false), arena);
    return sorting_launches(sorting_of(k));
}

void print_by_rows(Printer *p, KernelInfo *info) {
    const Kernel *k = p->kernel;
    info->pieces = count_blocks(k);
    info->scratch_bytes = info->pieces * scratch_of_block(k);
    info->multiplies = group_anchor(k->group)->op->library.multiplies;
    info->cuda = (CudaKernel){BLOCK_THREADS, 2 * (int64_t)EXCHANGE_BYTES};
    print_line(p, "#include \"%s.cuh\"", template_of(k));
    print_entry(p, info);
    if (sorts(k)) {
        print_sorting(p, sorting_of(k), k->launch, info);
        info->scratch_bytes = sorting_scratch_bytes(sorting_of(k), false);
    }
    model_time(info, H100_F32);
    print_line(p, "const LibraryCall call = {");
    print_library_call(p);
    print_line(p, "};");
    print_line(p, "%s%s(call,", template_of(k), sorts(k) ? "<S>" : "");
    int last = k->args.count - 1;
    for (int i = 0; i < last; i++) print_line(p, "    a%d,", i);
    if (scratch_of_block(k))
        print_line(p, "    (char *)a%d + blockIdx.x * %" PRId64 "LL);", last, scratch_of_block(k));
    else
        print_line(p, "    a%d);", last);
    print_line(p, "}");
}
