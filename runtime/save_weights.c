// From the device's stores to a file.
#include "runtime/weights.h"

typedef struct {
    TensorWriter *writer;
    int number;
} Destination;

static bool write_piece(void *context, const Variable *variable, Piece piece, Error *error) {
    const Destination *to = context;
    int64_t width = dtype_bytes(variable->tensor.dtype);
    return writer_put(to->writer, to->number, piece.first * width, piece.data, piece.count * width, error);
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
    bool writes = !device->mesh.rank;
    for (int i = 0; i < count; i++) writer_declare(writer, unpacked(variables[i]).tensor);
    for (int i = 0; i < copied.count; i++) writer_declare(writer, as_copied(&copied.items[i]));
    bool ok = !writes || writer_begin(writer, path, error);
    for (int i = 0; ok && i < count; i++)
        ok =
            store_visit(device, &variables[i], (PieceHandler){write_piece, &(Destination){writer, i}}, error);
    for (int i = 0; ok && writes && i < copied.count; i++)
        ok = copy_tensor(&copied.items[i], (Destination){writer, count + i}, error);
    return writer_finish(writer, ok && new_file_sync(&writer->file, error), error);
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
