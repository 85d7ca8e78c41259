// CUDA's products for experts. A block of threads has a tile of one expert's result.
#include "codegen/grouped.h"

#include "codegen/cuda/cuda.h"

// The grid is that of the worst routing, which leaves the last tile of every expert short.
static int64_t count_tiles(Grouped g) {
    int64_t choices = g.rows * g.choices;
    int64_t down = g.is_outer ? g.experts * ceil_div(g.inputs, STAGED_TILE)
                              : min64(choices / STAGED_TILE + g.experts + 1, choices);
    return down * ceil_div(g.outputs, STAGED_TILE);
}

void print_grouped(Printer *p, KernelInfo *info) {
    const Grouped g = kernel_grouped(p->kernel);
    info->cuda = (CudaKernel){STAGED_THREADS};
    info->pieces = count_tiles(g);
    info->multiplies = true;
    model_time(info, g.factors == F32 ? H100_F32 : H100_HALF);
    print_line(p, "#include \"grouped.cuh\"");
    print_line(p, "struct " SYMBOL_MARK "_problem {");
    print_line(p, "static constexpr Format FACTORS = FORMAT_%s;", dtype_names[g.factors]);
    print_line(p, "static constexpr __device__ GroupedShape shape() {");
    print_line(p, "return {");
    print_grouped_shape(p);
    print_line(p, "};");
    print_line(p, "}");
    print_line(p, "};");
    print_entry(p, info);
    print_line(p, "Grouped<" SYMBOL_MARK "_problem>{a0, a1, a2, a3, a4}.%s();",
               g.is_outer ? "outer" : "matmul");
    print_line(p, "}");
}
