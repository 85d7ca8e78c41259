#include "runtime/checkpoint.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/hash.h"
#include "runtime/weights.h"

typedef VEC(StoreEntry) Entries;

// Under their names in the file.
static Entries list_entries(const Signature *signature, Arena *arena) {
    Entries entries = {0};
    for (int i = 0; i < signature->params.count; i++) {
        VEC_PUSH(arena, entries, param_entry(signature, i));
        entries.items[i].tensor.name =
            arena_format(arena, "param/%s", signature->params.items[i].tensor.name);
    }
    for (int i = 0; i < signature->states.count; i++) VEC_PUSH(arena, entries, state_entry(signature, i));
    return entries;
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

// All that format 1 protects of its header.
static uint32_t counters_checksum(const Progress *progress) {
    uint32_t sum = 0;
    for (int i = 0; i < COUNT_OF(counters); i++) sum = checksum(sum, counter(progress, i), sizeof(int64_t));
    return sum;
}

typedef struct {
    const StoredTensor *source; // if the pieces are to be read first
    uint32_t sum;
} Summing;

static bool sum_piece(void *context, const StoreEntry *entry, Piece piece, Error *error) {
    Summing *s = context;
    if (s->source && !read_piece((void *)s->source, entry, piece, error)) return false;
    s->sum = checksum(s->sum, piece.data, (size_t)(piece.count * dtype_bytes(entry->tensor.dtype)));
    return true;
}

bool checkpoint_save(const char *path, const Signature *signature, Device *device, const Progress *progress,
                     Error *error) {
    TensorWriter writer = {0};
    Entries entries = list_entries(signature, &writer.arena);
    writer_seal(&writer);
    writer_note(&writer, "tpcc_checkpoint", "%d", CHECKPOINT_FORMAT_VERSION);
    writer_note(&writer, "optimizer", "%s", optimizer_names[signature->train.optimizer]);
    for (int i = 0; i < COUNT_OF(counters); i++)
        writer_note(&writer, counters[i].key, "%" PRId64, *counter(progress, i));
    writer_note(&writer, "loss_scale", "%.17g", progress->scaler->scale);
    writer_note(&writer, "clean_steps", "%" PRId64, progress->scaler->clean_steps);
    Text curve = {0};
    curve_encode(&progress->curve, &curve);
    writer_long_note(&writer, "curve", text_finish(&curve, &writer.arena).data);
    writer_note(&writer, "best", "%" PRId64 " %.17g", progress->best_step, progress->best_loss);
    for (const Fact *fact = progress->facts.items; fact < END_OF(progress->facts); fact++)
        writer_long_note(&writer, fact->key, fact->value);
    for (int i = 0; i < progress->sum_names.count; i++)
        writer_note(&writer, arena_format(&writer.arena, "sum/%s", progress->sum_names.items[i]), "%.17g",
                    progress->sums[i]);
    for (int i = 0; i < entries.count; i++) {
        Summing summing = {0};
        if (!store_visit(device, entries.items[i], (PieceHandler){sum_piece, &summing}, error))
            return writer_finish(&writer, false, error);
        writer_note(&writer, arena_format(&writer.arena, "crc32/%s", entries.items[i].tensor.name),
                    "%" PRIu32, summing.sum);
    }
    return write_entries(device, entries.items, entries.count, &writer, path, error);
}

// -1 when it is absent.
static int64_t noted_number(const TensorFile *file, const char *key) {
    const char *text = json_get_string(file->metadata, key);
    return text ? strtoll(text, NULL, 10) : -1;
}

static bool check_header(const TensorFile *file, const Progress *progress, Error *error) {
    Seal seal = check_seal(file->header);
    int64_t version = noted_number(file, "tpcc_checkpoint");
    if (seal != SEAL_BROKEN && version < 1)
        return FAIL(error, "%s is not a tpcc checkpoint, or is damaged", file->path);
    if (seal != SEAL_BROKEN && version > CHECKPOINT_FORMAT_VERSION)
        return FAIL(error,
                    "%s has checkpoint format %" PRId64 ", but this tpcc reads up to %d; use a newer tpcc",
                    file->path, version, CHECKPOINT_FORMAT_VERSION);
    if (version == 1 ? noted_number(file, "crc32") != counters_checksum(progress) : seal != SEAL_INTACT)
        return FAIL(error, "%s is damaged: its header fails its checksum", file->path);
    bool sound = json_get_string(file->metadata, "optimizer") &&
                 progress->row <= max64(progress->data_rows - 1, 0) && progress->step <= INT32_MAX &&
                 progress->epoch <= progress->step;
    for (int i = 0; i < COUNT_OF(counters); i++) sound &= *counter(progress, i) >= 0;
    return sound || FAIL(error, "%s is damaged: its counters make no sense", file->path);
}

static void list_changes(const TensorFile *file, const Facts *facts, Text *changes) {
    for (const Fact *fact = facts->items; fact < END_OF(*facts); fact++) {
        const char *saved = json_get_string(file->metadata, fact->key);
        if (!saved || !strcmp(saved, fact->value)) continue;
        if (fact->what)
            text_printf(changes, "\n  %s", fact->what);
        else
            text_printf(changes, "\n  %s was %s, but is now %s", path_name(fact->key), saved, fact->value);
    }
}

static bool read_progress(TensorFile *file, const Signature *signature, Progress *progress, Error *error) {
    for (int i = 0; i < COUNT_OF(counters); i++) *counter(progress, i) = noted_number(file, counters[i].key);
    if (!check_header(file, progress, error)) return false;
    const char *optimizer = json_get_string(file->metadata, "optimizer"),
               *wanted = optimizer_names[signature->train.optimizer];
    char *best = (char *)json_get_string(file->metadata, "best");
    if (best) progress->best_step = strtoll(best, &best, 10);
    if (best) progress->best_loss = strtod(best, NULL);
    if (strcmp(optimizer, wanted) != 0)
        return FAIL(error, "%s was trained with %s, but the model now uses %s", file->path, optimizer,
                    wanted);
    if (json_get_string(file->metadata, "curve"))
        curve_decode(&progress->curve, json_get_string(file->metadata, "curve"));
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

static bool read_entry(TensorFile *file, const StoreEntry *entry, Device *device, Error *error) {
    const char *name = entry->tensor.name;
    const StoredTensor *tensor = tensor_find(file, name);
    if (!tensor) return FAIL(error, "%s is from another model: it has no '%s'", file->path, name);
    if (!shape_equal(tensor->shape, entry->tensor.shape) || tensor->width != dtype_bytes(entry->tensor.dtype))
        return FAIL(error, "%s is from another model: '%s' is %s %s there, but %s %s now", file->path, name,
                    tensor->type_name, phrase_shape(tensor->shape).text, dtype_names[entry->tensor.dtype],
                    phrase_shape(entry->tensor.shape).text);
    Summing summing = {tensor};
    return store_fill(device, *entry, true, (PieceHandler){sum_piece, &summing}, error) &&
           (noted_number(file, arena_format(&file->arena, "crc32/%s", name)) == summing.sum ||
            FAIL(error, "%s is damaged: '%s' fails its checksum", file->path, name));
}

static bool has_no_others(TensorFile *file, Entries entries, Error *error) {
    Map wanted = {0};
    for (int i = 0; i < entries.count; i++)
        map_put(&file->arena, &wanted, entries.items[i].tensor.name, file);
    for (int i = 0; i < file->tensors.count; i++)
        if (!map_get(&wanted, file->tensors.items[i]->name))
            return FAIL(error, "%s is from another model: it has '%s', which this one lacks", file->path,
                        file->tensors.items[i]->name);
    return true;
}

bool checkpoint_load(const char *path, const Signature *signature, Device *device, Progress *progress,
                     Text *changes, Error *error) {
    TensorFile file;
    bool ok =
        tensor_file_open(&file, path, AS_TENSORS, error) && read_progress(&file, signature, progress, error);
    if (ok && changes) list_changes(&file, &progress->facts, changes);
    Entries entries = list_entries(signature, &file.arena);
    for (int i = 0; ok && i < entries.count; i++) ok = read_entry(&file, &entries.items[i], device, error);
    ok = ok && has_no_others(&file, entries, error);
    tensor_file_close(&file);
    return ok;
}
