#include "codegen/convolution.h"

bool multiplies_in(const Kernel *k, DType dtype) {
    const Node *node = group_anchor(k->group);
    return node->in[0]->dtype == dtype && node->in[1]->dtype == dtype;
}

static void print_axis(Printer *p, WindowAxis a) {
    print_line(p, "{%" PRId64 ", %" PRId64 ", %" PRId64 ", %" PRId64 ", %" PRId64 ", %" PRId64 "},",
               a.positions, a.taps, a.windows, a.stride, a.dilation, a.padding);
}

void print_convolution_shape(Printer *p) {
    static const char *const roles[] = {"CONV_IMAGE", "CONV_WEIGHTS", "CONV_RESPONSE"};
    const WindowAxis unit = {.positions = 1, .taps = 1, .windows = 1, .stride = 1, .dilation = 1};
    const Convolution c = kernel_convolution(p->kernel);
    const KernelArg *args = p->kernel->args.items;
    print_line(p, "%s, %" PRId64 ", %" PRId64 ", %" PRId64 ", %" PRId64 ", %" PRId64 ",", roles[c.result],
               c.batch, c.groups, c.inputs, c.outputs, c.pieces);
    print_line(p, "%" PRId64 ", %" PRId64 ", %" PRId64 ",", convolution_extent(&c, CONV_IMAGE),
               convolution_extent(&c, CONV_WEIGHTS), convolution_extent(&c, CONV_RESPONSE));
    print_line(p, "{");
    print_axis(p, c.axes[0]);
    print_axis(p, c.axis_count > 2 ? c.axes[1] : unit);
    print_axis(p, c.axis_count > 1 ? c.axes[c.axis_count - 1] : unit);
    print_line(p, "},");
    print_line(p, "{%s, %s, %s},", arg_format(&args[CONV_IMAGE]).text, arg_format(&args[CONV_WEIGHTS]).text,
               arg_format(&args[CONV_RESPONSE]).text);
}
