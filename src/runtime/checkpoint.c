#include "runtime/checkpoint.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/hash.h"
#include "runtime/files/safetensors.h"
#include "runtime/weights.h"

// A parameter or a piece of optimizer state, under its name in the file.
typedef struct {
    TensorSpec tensor;
    Space space;
    int64_t offset;
} Piece;

typedef VEC(Piece) Pieces;

static Pieces list_pieces(const Signature *signature, Arena *arena) {
    Pieces pieces = {0};
    for (int i = 0; i < signature->params.count; i++) {
        const ParamSpec *param = &signature->params.items[i];
        Piece piece = {param->tensor, SPACE_WEIGHTS, param->offset};
        piece.tensor.name = arena_format(arena, "param/%s", param->tensor.name);
        VEC_PUSH(arena, pieces, piece);
    }
    for (int i = 0; i < signature->states.count; i++)
        VEC_PUSH(arena, pieces,
                 (Piece){signature->states.items[i].tensor, SPACE_STATE, signature->states.items[i].offset});
    return pieces;
}

static const struct {
    const char *key;
    size_t offset;
} counters[] = {
    {"step", offsetof(Progress, step)}, {"epoch", offsetof(Progress, epoch)},
    {"row", offsetof(Progress, row)},   {"data_rows", offsetof(Progress, data_rows)},
    {"seed", offsetof(Progress, seed)}, {"shuffle", offsetof(Progress, shuffle)},
};

static int64_t *counter(const Progress *progress, int i) {
    return (int64_t *)((const char *)progress + counters[i].offset);
}

static uint32_t counters_checksum(const Progress *progress) {
    uint32_t sum = 0;
    for (int i = 0; i < COUNT_OF(counters); i++) sum = checksum(sum, counter(progress, i), sizeof(int64_t));
    return sum;
}

static uint32_t piece_checksum(const Piece *piece, const char *data) {
    return checksum(0, data, (size_t)tensor_bytes(&piece->tensor));
}

static const char *piece_data(const Piece *piece, Device *device, Error *error) {
    return device_read(device, piece->space, piece->offset, tensor_bytes(&piece->tensor), error);
}

bool checkpoint_save(const char *path, const Signature *signature, Device *device, const Progress *progress,
                     Error *error) {
    TensorWriter writer = {0};
    Pieces pieces = list_pieces(signature, &writer.arena);
    writer_note(&writer, "tpcc_checkpoint", "%d", CHECKPOINT_FORMAT_VERSION);
    writer_note(&writer, "optimizer", "%s", optimizer_names[signature->train.optimizer]);
    for (int i = 0; i < COUNT_OF(counters); i++)
        writer_note(&writer, counters[i].key, "%" PRId64, *counter(progress, i));
    writer_note(&writer, "loss_scale", "%.17g", progress->scaler->scale);
    writer_note(&writer, "clean_steps", "%" PRId64, progress->scaler->clean_steps);
    writer_note(&writer, "crc32", "%" PRIu32, counters_checksum(progress));
    for (int i = 0; i < progress->sum_names.count; i++)
        writer_note(&writer, arena_format(&writer.arena, "sum/%s", progress->sum_names.items[i]), "%.17g",
                    progress->sums[i]);
    bool ok = true;
    for (const Piece *piece = pieces.items; ok && piece < pieces.items + pieces.count; piece++) {
        const char *data = piece_data(piece, device, error);
        ok = data;
        writer_declare(&writer, piece->tensor);
        writer_note(&writer, arena_format(&writer.arena, "crc32/%s", piece->tensor.name), "%" PRIu32,
                    ok ? piece_checksum(piece, data) : 0);
    }
    ok = ok && writer_begin(&writer, path, error);
    for (int i = 0; ok && i < pieces.count; i++) {
        const char *data = piece_data(&pieces.items[i], device, error);
        ok = data && writer_put(&writer, i, 0, data, tensor_bytes(&pieces.items[i].tensor), error);
    }
    return writer_finish(&writer, ok && new_file_sync(&writer.file, error), error);
}

// -1 when it is absent.
static int64_t noted_number(const TensorFile *file, const char *key) {
    const char *text = json_get_string(file->metadata, key);
    return text ? strtoll(text, NULL, 10) : -1;
}

static bool read_progress(TensorFile *file, const Signature *signature, Progress *progress, Error *error) {
    int64_t version = noted_number(file, "tpcc_checkpoint");
    if (version < 1) return FAIL(error, "%s is not a tpcc checkpoint", file->path);
    if (version > CHECKPOINT_FORMAT_VERSION)
        return FAIL(error,
                    "%s has checkpoint format %" PRId64 ", but this tpcc reads up to %d; use a newer tpcc",
                    file->path, version, CHECKPOINT_FORMAT_VERSION);
    for (int i = 0; i < COUNT_OF(counters); i++) *counter(progress, i) = noted_number(file, counters[i].key);
    const char *optimizer = json_get_string(file->metadata, "optimizer"),
               *wanted = optimizer_names[signature->train.optimizer];
    if (!optimizer || noted_number(file, "crc32") != counters_checksum(progress))
        return FAIL(error, "%s is damaged: its header fails its checksum", file->path);
    if (strcmp(optimizer, wanted) != 0)
        return FAIL(error, "%s was trained with %s, but the model now uses %s", file->path, optimizer,
                    wanted);
    const char *scale = json_get_string(file->metadata, "loss_scale");
    if (scale) *progress->scaler = (LossScaler){strtod(scale, NULL), noted_number(file, "clean_steps")};
    if (!isnormal(progress->scaler->scale))
        return FAIL(error, "%s is damaged: its loss scale is %s", file->path, scale);
    for (int i = 0; i < progress->sum_names.count; i++) {
        // A metric that was added since has no mean for this epoch.
        const char *sum = json_get_string(file->metadata,
                                          arena_format(&file->arena, "sum/%s", progress->sum_names.items[i]));
        progress->sums[i] = sum ? strtod(sum, NULL) : progress->row ? NAN : 0;
    }
    return true;
}

static bool read_piece(TensorFile *file, const Piece *piece, Device *device, Error *error) {
    const char *name = piece->tensor.name;
    const StoredTensor *tensor = tensor_find(file, name);
    if (!tensor) return FAIL(error, "%s is from another model: it has no '%s'", file->path, name);
    if (!shape_equal(tensor->shape, piece->tensor.shape) || tensor->width != dtype_bytes(piece->tensor.dtype))
        return FAIL(error, "%s is from another model: '%s' is %s %s there, but %s %s now", file->path, name,
                    tensor->type_name, phrase_shape(tensor->shape).text, dtype_names[piece->tensor.dtype],
                    phrase_shape(piece->tensor.shape).text);
    char *data = device_write(device, piece->space, piece->offset, tensor_bytes(&piece->tensor), error);
    return data && read_whole_tensor(tensor, piece->tensor.dtype, data, error) &&
           device_write_back(device, error) &&
           (noted_number(file, arena_format(&file->arena, "crc32/%s", name)) == piece_checksum(piece, data) ||
            FAIL(error, "%s is damaged: '%s' fails its checksum", file->path, name));
}

bool checkpoint_load(const char *path, const Signature *signature, Device *device, Progress *progress,
                     Error *error) {
    TensorFile file;
    bool ok = tensor_file_open(&file, path, false, error) && read_progress(&file, signature, progress, error);
    Pieces pieces = list_pieces(signature, &file.arena);
    for (int i = 0; ok && i < pieces.count; i++) ok = read_piece(&file, &pieces.items[i], device, error);
    ok = ok && (file.tensors.count == pieces.count ||
                FAIL(error, "%s is from another model: it has %d tensors, not %d", path, file.tensors.count,
                     pieces.count));
    tensor_file_close(&file);
    return ok;
}
