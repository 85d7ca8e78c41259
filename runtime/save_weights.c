// From the device's stores to a file. Each rank writes what it holds, in its place in the one file.
#include <limits.h>
#include <stdio.h>

#include "runtime/weights.h"

typedef struct {
    TensorWriter *writer;
    int number;
} Destination;

typedef struct {
    Destination to;
    bool ok;
} PieceWriter;

// A rank that cannot write goes on taking pieces, so that no other is left waiting.
static bool write_piece(void *context, const Variable *variable, Piece piece, Error *error) {
    PieceWriter *w = context;
    int64_t width = dtype_bytes(variable->tensor.dtype);
    w->ok = w->ok && writer_put(w->to.writer, w->to.number, piece.first * width, piece.data,
                                piece.count * width, error);
    return true;
}

// The other ranks open the file that the first has begun. Unless all can, as when it lies on the first one's
// own disk, that one has to write everything.
static bool share_file(Device *device, TensorWriter *writer, int count, const char *path, Visitor *visitor,
                       Error *error) {
    char name[NAME_MAX + 1] = "";
    snprintf(name, sizeof name, "%s", path_name(text_string(&writer->file.temporary)));
    int64_t *offsets = NEW_ARRAY(&writer->arena, int64_t, count);
    for (int i = 0; i < count; i++) offsets[i] = writer->tensors.items[i].offset;
    if (!ranks_broadcast(device->ranks, name, sizeof name, error) ||
        !ranks_broadcast(device->ranks, offsets, count * (int64_t)sizeof *offsets, error))
        return false;
    for (int i = 0; i < count; i++) writer->tensors.items[i].offset = offsets[i];
    int64_t any_cannot = device->mesh.rank && !(*name && new_file_join(&writer->file, path, name));
    if (!ranks_largest(device->ranks, &any_cannot, error)) return false;
    *visitor = any_cannot ? FIRST_RANK : A_HOLDER;
    return true;
}

static TensorSpec as_copied(const StoredTensor *tensor) {
    bool is_float = tensor->kind == STORED_FLOAT || tensor->kind == STORED_BF16;
    return (TensorSpec){tensor->name, is_float ? F32 : I64, tensor->shape};
}

static bool copy_tensor(const StoredTensor *tensor, Destination to, Error *error) {
    enum { PIECE = 4096 };
    int64_t piece[PIECE], size = shape_size(tensor->shape);
    DType dtype = as_copied(tensor).dtype;
    for (int64_t first = 0; first < size; first += PIECE) {
        int64_t count = min64(PIECE, size - first);
        if (!tensor_read(tensor, first, count, dtype, piece, error) ||
            !writer_put(to.writer, to.number, dtype_size(dtype, first), piece, dtype_size(dtype, count),
                        error))
            return false;
    }
    tensor_release(tensor, 0, size);
    return true;
}

// The first rank adds `copied` from their files.
static bool write_all(Device *device, const Variable *variables, int count, StoredTensors copied,
                      TensorWriter *writer, const char *path, Error *error) {
    bool leads = !device->mesh.rank;
    for (int i = 0; i < count; i++) writer_declare(writer, unpacked(variables[i]).tensor);
    for (int i = 0; i < copied.count; i++) writer_declare(writer, as_copied(&copied.items[i]));
    bool begun =
        !leads || (writer_begin(writer, path, error) && (!device->ranks || writer_set_size(writer, error)));
    Visitor visitor = FIRST_RANK;
    if (!all_ranks_succeed(device->ranks, begun, error) ||
        !share_file(device, writer, count, path, &visitor, error))
        return writer_finish(writer, false, error);

    PieceWriter own = {{writer}, .ok = true};
    for (; own.to.number < count; own.to.number++)
        if (!store_visit(device, &variables[own.to.number], visitor, (PieceHandler){write_piece, &own},
                         error))
            return writer_finish(writer, false, error);
    for (int i = 0; own.ok && leads && i < copied.count; i++)
        own.ok = copy_tensor(&copied.items[i], (Destination){writer, count + i}, error);
    bool complete = all_ranks_succeed(device->ranks, own.ok && new_file_sync(&writer->file, error), error);
    return writer_finish(writer, complete, error);
}

bool write_variables(Device *device, const Variable *variables, int count, TensorWriter *writer,
                     const char *path, Error *error) {
    return write_all(device, variables, count, (StoredTensors){0}, writer, path, error);
}

void note_adapters(TensorWriter *writer, const Signature *signature) {
    for (const Variable *param = signature->params.items; param < END_OF(signature->params); param++)
        if (param->lora.scale != 0)
            writer_note(writer, arena_format(&writer->arena, "lora/%s", param->tensor.name), "%.17g%s",
                        param->lora.scale, param->lora.transposed ? " transposed" : "");
}

bool weights_write(const Signature *signature, Device *device, const Strings *sources, const Base *base,
                   TensorWriter *writer, const char *path, Error *error) {
    TensorFile source;
    StoredTensors all_towers = find_other_towers(sources, signature, &source), towers = {0};
    for (const StoredTensor *tower = all_towers.items; tower < END_OF(all_towers); tower++)
        if (!base_has(base, tower->name)) VEC_PUSH(&writer->arena, towers, *tower);
    Variables params = {0};
    for (const Variable *param = signature->params.items; param < END_OF(signature->params); param++)
        if (!base_has(base, param->tensor.name)) VEC_PUSH(&writer->arena, params, *param);
    note_adapters(writer, signature);
    note_base(writer, base);
    bool ok = write_all(device, params.items, params.count, towers, writer, path, error);
    tensor_file_close(&source);
    return ok;
}

bool weights_save(const Signature *signature, Device *device, const char *path, Error *error) {
    return weights_write(signature, device, &(Strings){0}, NULL, &(TensorWriter){0}, path, error);
}
