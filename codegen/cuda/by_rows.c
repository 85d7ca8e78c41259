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

int adapt_by_rows(Kernel *k, Arena *arena) {
    if (!sorts(k)) return 1;
    add_scratch_arg(k, sorting_scratch_bytes(sorting_of(k), false), arena);
    return sorting_launches(sorting_of(k));
}

void print_by_rows(Printer *p, KernelInfo *info) {
    const Kernel *k = p->kernel;
    const Node *node = group_anchor(k->group);
    info->pieces = node->op->library.pieces ? node->op->library.pieces(node) : k->rows;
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
    for (int i = 0; i < k->args.count; i++) print_line(p, "    a%d%s", i, i + 1 < k->args.count ? "," : ");");
    print_line(p, "}");
}
