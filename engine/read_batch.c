// From a data file to the inputs of one rank's program. No rank reads more of the file than its own rows.
#include <string.h>

#include "engine/feeder.h"

// One input of one batch.
typedef struct {
    Feeder *feeder;
    int input;
    DType dtype;
    const int64_t *rows;
    int64_t count, row_size;
} Reading;

static bool read_rows(const Reading *r, Span rows, char *to, Error *error) {
    return dataset_read(&r->feeder->data, r->input, r->dtype, r->rows + rows.first, rows.count, r->row_size,
                        to, error);
}

static bool read_own_rows(const Reading *r, const Port *port, char *to, Error *error) {
    for (int64_t row = 0; row < port->tensor.shape.dims[0]; row += port->rows.run)
        if (!read_rows(r, (Span){row_in_batch(port->rows, row), port->rows.run},
                       to + dtype_size(r->dtype, row * r->row_size), error))
            return false;
    return true;
}

// Each rank reads its share and passes it on. If one cannot, they all read every row, and so fail alike. `to`
// is null on a rank whose program does not take the input whole.
static bool read_whole(const Reading *r, char *to, Error *error) {
    const Device *device = r->feeder->engine->device;
    int peers = peers_count(device->mesh, PEERS_DATA);
    int64_t alone = !device->ranks || peers == 1 || !r->feeder->data.columns[r->input].batched,
            each = ceil_div(r->count, peers), bytes = dtype_size(r->dtype, r->row_size);
    if (!alone) {
        Span own = share_of(r->count, each, peers_place(device->mesh, PEERS_DATA));
        alone = !to || !read_rows(r, own, to + own.first * bytes, &(Error){0});
        if (!ranks_largest(device->ranks, &alone, error)) return false;
    }
    return alone ? !to || read_rows(r, (Span){0, r->count}, to, error)
                 : ranks_pool(device->ranks, PEERS_DATA, to, r->count * bytes, each * bytes, error);
}

// As the rows have been cut.
static int64_t size_of_row(const Feeder *feeder, int input) {
    const char *dim = feeder->model->signature.inputs.items[input].axis_dims[1];
    int64_t size = feeder->data.columns[input].row_size;
    bool is_cut = feeder->buckets.dim && feeder->length && dim && !strcmp(dim, feeder->buckets.dim);
    return is_cut ? size / feeder->buckets.longest * feeder->length : size;
}

static bool check_size(const Reading *r, const Port *port, Error *error) {
    int64_t rows = r->feeder->data.columns[r->input].batched ? r->count : 1;
    return shape_size(whole_shape(port)) == rows * r->row_size ||
           FAIL(error,
                "the input '%s' depends on the batch size beyond its first axis, so the rows must fill whole "
                "batches",
                port->tensor.name);
}

// A rank that has failed still takes its part in what the others do.
bool feeder_read(Feeder *feeder, Executable *executable, const int64_t *rows, int64_t count, Error *error) {
    const Signature *signature = &feeder->model->signature;
    bool ok = true;
    for (int input = 0; input < signature->inputs.count; input++) {
        const TensorSpec *tensor = &signature->inputs.items[input].tensor;
        const Reading reading = {feeder, input, tensor->dtype, rows, count, size_of_row(feeder, input)};
        char *whole = NULL;
        for (int i = 0; ok && i < executable->program->inputs.count; i++) {
            const Port *port = &executable->program->inputs.items[i];
            if (strcmp(port->tensor.name, tensor->name) != 0) continue;
            ok = check_size(&reading, port, error);
            if (ok && port->rows.batch)
                ok = read_own_rows(&reading, port, executable_input(executable, i), error);
            else if (ok)
                whole = executable_input(executable, i);
        }
        ok &= read_whole(&reading, whole, error);
    }
    return all_ranks_succeed(feeder->engine->device->ranks, ok, error);
}
