#include "diagnose/random_batch.h"

#include "runtime/random.h"

static void fill_input(const Port *port, void *data) {
    const TensorSpec *tensor = &port->tensor;
    uint64_t stream = random_stream(0, tensor->name);
    if (dtype_is_float(tensor->dtype) && !port->bound) {
        fill_normal(data, tensor->dtype, 0, shape_size(tensor->shape), 1, stream);
        return;
    }
    uint64_t bound = port->bound && tensor->dtype != BOOL ? (uint64_t)port->bound : 2;
    for (int64_t i = 0; i < shape_size(tensor->shape); i++) {
        int64_t whole = (int64_t)(hash_combine(stream, (uint64_t)i) % bound);
        scalar_store(tensor->dtype, data, i,
                     dtype_is_float(tensor->dtype) ? (Scalar){.f = (double)whole + 0.25}
                                                   : (Scalar){.i = whole});
    }
}

void fill_random_batch(Executable *executable) {
    for (int i = 0; i < executable->program->inputs.count; i++)
        fill_input(&executable->program->inputs.items[i], executable_input(executable, i));
}
