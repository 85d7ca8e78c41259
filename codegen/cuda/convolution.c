// CUDA's convolutions. A block of threads has a tile of the result, or if it is depthwise a thread has an
// element.
#include "codegen/convolution.h"

#include "codegen/cuda/cuda.h"

static int64_t count_tiles(const Convolution *c) {
    int64_t rows = c->result == CONV_WEIGHTS ? c->outputs : c->batch * convolution_extent(c, c->result);
    int64_t columns = c->result == CONV_RESPONSE ? c->outputs : c->inputs;
    if (c->result == CONV_WEIGHTS) columns *= convolution_extent(c, CONV_WEIGHTS);
    return c->pieces * c->groups * ceil_div(rows, STAGED_TILE) * ceil_div(columns, STAGED_TILE);
}

void print_convolution(Printer *p, KernelInfo *info) {
    const Kernel *k = p->kernel;
    const Convolution c = kernel_convolution(k);
    bool depthwise = is_depthwise(&c), halves = multiplies_in(k, BF16) || multiplies_in(k, F16);
    info->cuda = (CudaKernel){STAGED_THREADS};
    info->pieces = depthwise ? ceil_div(node_size(group_anchor(k->group)), STAGED_THREADS) : count_tiles(&c);
    info->multiplies = !depthwise;
    model_time(info, halves && !depthwise ? H100_HALF : H100_F32);
    print_line(p, "#include \"convolution.cuh\"");
    print_line(p, "struct " SYMBOL_MARK "_problem {");
    print_line(p, "static constexpr __device__ ConvolutionShape shape() {");
    print_line(p, "return {");
    print_convolution_shape(p);
    print_line(p, "};");
    print_line(p, "}");
    print_line(p, "};");
    print_entry(p, info);
    print_line(p, "Convolution<" SYMBOL_MARK "_problem>{{a0, a1, a2}}.%s();",
               depthwise ? "depthwise" : "by_tiles");
    print_line(p, "}");
}
