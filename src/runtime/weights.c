#include "runtime/weights.h"

#include <fnmatch.h>
#include <string.h>

#include "runtime/random.h"

static bool initialize(void *seed, const StoreEntry *entry, Piece piece, Error *error) {
    const ParamSpec *param = entry->param;
    DType dtype = param->tensor.dtype;
    uint64_t stream = random_stream(*(const uint64_t *)seed, param->tensor.name);
    if (param->init == INIT_UNSPECIFIED || param->init == INIT_NORMAL)
        fill_normal(piece.data, dtype, piece.first, piece.count, param->init ? param->init_value : 0.02,
                    stream);
    else if (param->init == INIT_UNIFORM)
        fill_uniform(piece.data, dtype, piece.first, piece.count, param->init_value, stream);
    else
        for (int64_t i = 0; i < piece.count; i++)
            scalar_store(dtype, piece.data, i, (Scalar){.f = param->init_value});
    return true;
}

bool read_piece(void *stored_tensor, const StoreEntry *entry, Piece piece, Error *error) {
    if (!tensor_read(stored_tensor, piece.first, piece.count, entry->tensor.dtype, piece.data, error))
        return false;
    tensor_release(stored_tensor, piece.first, piece.count);
    return true;
}

typedef struct {
    TensorWriter *writer;
    int number;
} Destination;

static bool write_piece(void *context, const StoreEntry *entry, Piece piece, Error *error) {
    const Destination *to = context;
    int64_t width = dtype_bytes(entry->tensor.dtype);
    return writer_put(to->writer, to->number, piece.first * width, piece.data, piece.count * width, error);
}

bool write_entries(Device *device, const StoreEntry *entries, int count, TensorWriter *writer,
                   const char *path, Error *error) {
    bool writes = !device->mesh.rank;
    for (int i = 0; i < count; i++) writer_declare(writer, entries[i].tensor);
    bool ok = !writes || writer_begin(writer, path, error);
    for (int i = 0; ok && i < count; i++)
        ok = store_visit(device, entries[i], (PieceHandler){write_piece, &(Destination){writer, i}}, error);
    return writer_finish(writer, ok && new_file_sync(&writer->file, error), error);
}

// A list for a message: its first few items, and how many there were.
typedef struct {
    Text text;
    int count;
} Listing;

static void list(Listing *listing, const char *item) {
    enum { SHOWN = 8 };
    if (listing->count <= SHOWN) text_printf(&listing->text, "\n  %s", listing->count < SHOWN ? item : "...");
    listing->count++;
}

// transformers saves a model with a head under a prefix, and the same model without a head under none.
static const StoredTensor *find_param(TensorFile *file, const char *name, int param_count) {
    static const char *const prefixes[] = {"transformer.", "model."};
    if (file->unnamed) name = param_count == 1 ? file->tensors.items[0]->name : NULL;
    if (!name) return NULL;
    const StoredTensor *found = tensor_find(file, name);
    for (int i = 0; i < COUNT_OF(prefixes) && !found; i++)
        found = tensor_find(file, starts_with(name, prefixes[i])
                                      ? name + strlen(prefixes[i])
                                      : arena_format(&file->arena, "%s%s", prefixes[i], name));
    return found;
}

static bool matches_any(const Strings *patterns, const char *name) {
    for (int i = 0; i < patterns->count; i++)
        if (!fnmatch(patterns->items[i], name, 0)) return true;
    return false;
}

static void warn_of_unused(const TensorFile *file, const Map *used, Sink warnings) {
    // Masks and tables that older versions of transformers saved beside the parameters.
    Strings buffers = {(const char *[]){"*.attn.bias", "*.attn.masked_bias", "*.inv_freq", "*.position_ids"},
                       4};
    Listing unused = {0};
    for (int i = 0; i < file->tensors.count; i++) {
        const char *name = file->tensors.items[i]->name;
        if (!map_get(used, name) && !matches_any(&buffers, name)) list(&unused, name);
    }
    if (unused.count)
        sink_printf(warnings, "%s holds %d tensor%s that the model does not use:%s", file->path, unused.count,
                    plural(unused.count), unused.text.data);
    text_free(&unused.text);
}

// Finds each parameter's tensor, or NULL for one to initialise, and reports every mismatch at once.
static bool match_params(const Signature *signature, const WeightSource *source, TensorFile *file,
                         const StoredTensor **tensors, Sink warnings, Error *error) {
    Listing faults = {0};
    Map used = {0};
    bool missing = false;
    for (int i = 0; i < signature->params.count; i++) {
        const ParamSpec *param = &signature->params.items[i];
        const char *name = param->tensor.name;
        const StoredTensor *tensor = tensors[i] =
            source->path ? find_param(file, name, signature->params.count) : NULL;
        if (tensor) {
            map_put(&file->arena, &used, tensor->name, file);
            if (!shape_equal(tensor->shape, param->tensor.shape))
                list(&faults,
                     arena_format(&file->arena, "'%s' is %s in the file, but %s in the model", name,
                                  phrase_shape(tensor->shape).text, phrase_shape(param->tensor.shape).text));
        } else if (source->path && !matches_any(&source->init_missing, name)) {
            Suggestion near = {.wanted = name};
            if (!missing) suggest_keys(&near, &file->by_name);
            missing = true;
            list(&faults, arena_format(&file->arena, "'%s' is missing%s", name, did_you_mean(&near).text));
        } else if (param->init == INIT_UNSPECIFIED && !source->lenient) {
            list(&faults, arena_format(&file->arena, "'%s' has no \"init\"", name));
        }
    }
    if (faults.count)
        error_set(error, STATUS_BAD_INPUT, "%s leaves %d parameter%s without a value:%s%s",
                  source->path ? source->path : "running without --weights", faults.count,
                  plural(faults.count), faults.text.data,
                  missing ? "\nto initialise a missing parameter, name it with --init-missing" : "");
    else if (source->path)
        warn_of_unused(file, &used, warnings);
    text_free(&faults.text);
    return !error->status;
}

bool weights_load(const Signature *signature, const WeightSource *source, Device *device, Sink warnings,
                  Error *error) {
    TensorFile file = {0};
    bool ok = !source->path || tensor_file_open(&file, source->path, false, error);
    const StoredTensor **tensors = NEW_ARRAY(&file.arena, const StoredTensor *, signature->params.count);
    ok = ok && match_params(signature, source, &file, tensors, warnings, error);
    for (int i = 0; ok && i < signature->params.count; i++)
        ok = store_fill(device, param_entry(signature, i), false,
                        tensors[i] ? (PieceHandler){read_piece, (void *)tensors[i]}
                                   : (PieceHandler){initialize, (void *)&source->seed},
                        error);
    tensor_file_close(&file);
    return ok;
}

bool weights_save(const Signature *signature, Device *device, const char *path, Error *error) {
    TensorWriter writer = {0};
    StoreEntry *entries = NEW_ARRAY(&writer.arena, StoreEntry, signature->params.count);
    for (int i = 0; i < signature->params.count; i++) entries[i] = param_entry(signature, i);
    return write_entries(device, entries, signature->params.count, &writer, path, error);
}

// transformers loads weights in the type that the config names, so an old half type there would round ours.
static Bytes with_f32_dtype(Bytes config, Arena *arena) {
    static const char *const stale[] = {"dtype\": \"float16", "dtype\": \"bfloat16"};
    for (int i = 0; i < COUNT_OF(stale); i++)
        for (const char *at; (at = strstr(config.data, stale[i]));)
            config.data = arena_format(arena, "%.*sdtype\": \"float32%s", (int)(at - config.data),
                                       config.data, at + strlen(stale[i]));
    return (Bytes){config.data, strlen(config.data)};
}

bool copy_hugging_face_files(const char *source, const char *folder, Error *error) {
    static const char *const names[] = {"config.json",       "generation_config.json",
                                        "tokenizer.json",    "tokenizer_config.json",
                                        "tokenizer.model",   "vocab.json",
                                        "merges.txt",        "special_tokens_map.json",
                                        "added_tokens.json", "chat_template.jinja"};
    Arena scratch = {0};
    bool ok = true, has_config = path_exists(path_join(&scratch, source, names[0]));
    for (int i = 0; ok && has_config && i < COUNT_OF(names); i++) {
        const char *from = path_join(&scratch, source, names[i]);
        Bytes contents;
        ok = !path_exists(from) || (read_file(&scratch, from, &contents, error) &&
                                    write_file(path_join(&scratch, folder, names[i]),
                                               i ? contents : with_f32_dtype(contents, &scratch), error));
    }
    arena_free(&scratch);
    return ok;
}
