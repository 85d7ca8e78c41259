#include "runtime/weights.h"

#include <fnmatch.h>
#include <stdlib.h>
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

// One --weights. Those that name the same path share its file.
typedef struct {
    const char *prefix;
    TensorFile *file;
    Map *used; // its tensors
    bool repeats;
} Mount;

typedef struct {
    Arena arena;
    VEC(Mount) mounts;
    Listing faults;
    bool missing;
} Loader;

// A path that exists is never taken apart.
static bool mount(Loader *l, const char *given, Error *error) {
    const char *equals = path_exists(given) ? NULL : strchr(given, '='), *path = equals ? equals + 1 : given;
    Mount m = {arena_substring(&l->arena, given, equals ? (size_t)(equals - given) : 0),
               NEW(&l->arena, TensorFile), NEW(&l->arena, Map)};
    if (*m.prefix && !ends_with(m.prefix, ".")) m.prefix = arena_format(&l->arena, "%s.", m.prefix);
    for (const Mount *other = l->mounts.items; other < END_OF(l->mounts); other++)
        if (!strcmp(other->file->path, path)) m = (Mount){m.prefix, other->file, other->used, true};
    VEC_PUSH(&l->arena, l->mounts, m);
    return m.repeats || tensor_file_open(m.file, path, AS_TENSORS, error);
}

Lora noted_lora(TensorFile *file, const char *weight) {
    const char *note = json_get_string(file->metadata, arena_format(&file->arena, "lora/%s", weight));
    return note ? (Lora){strtod(note, NULL), ends_with(note, "transposed")} : (Lora){0};
}

// Running without the adapter that a weight was trained with, or with it scaled otherwise, would be quietly
// wrong.
static void check_tensor(Loader *l, const ParamSpec *param, TensorFile *file, const StoredTensor *tensor) {
    double scale = noted_lora(file, tensor->name).scale;
    if (!shape_equal(tensor->shape, param->tensor.shape))
        list(&l->faults,
             arena_format(&l->arena, "'%s' is %s in the file, but %s in the model", param->tensor.name,
                          phrase_shape(tensor->shape).text, phrase_shape(param->tensor.shape).text));
    else if (scale != 0 && scale != param->lora.scale)
        list(&l->faults, arena_format(&l->arena,
                                      "'%s' has an adapter with alpha / rank = %g; repeat the run's --lora "
                                      "flags, or use `tpcc merge`",
                                      param->tensor.name, scale));
}

// NULL for one to initialise.
static const StoredTensor *match_param(Loader *l, const ParamSpec *param, const WeightSource *source,
                                       int param_count) {
    const char *name = param->tensor.name;
    const StoredTensor *tensor = NULL;
    Suggestion near = {.wanted = name};
    for (int i = l->mounts.count - 1; i >= 0; i--) {
        const Mount *m = &l->mounts.items[i];
        if (!starts_with(name, m->prefix)) continue;
        const StoredTensor *found = find_param(m->file, name + strlen(m->prefix), param_count);
        if (found) map_put(&l->arena, m->used, found->name, l);
        if (found && !tensor) check_tensor(l, param, m->file, tensor = found);
        if (!tensor && !l->missing && !param->adapter && !*m->prefix) suggest_keys(&near, &m->file->by_name);
    }
    if (tensor || param->adapter) return tensor;
    if (l->mounts.count && !matches_any(&source->init_missing, name)) {
        l->missing = true;
        list(&l->faults, arena_format(&l->arena, "'%s' is missing%s", name, did_you_mean(&near).text));
    } else if (param->init == INIT_UNSPECIFIED && !source->lenient) {
        list(&l->faults, arena_format(&l->arena, "'%s' has no \"init\"", name));
    }
    return NULL;
}

static bool report_faults(const Loader *l, const Strings *paths, Error *error) {
    return !l->faults.count ||
           FAIL(error, "%s leaves %d parameter%s without a value:%s%s",
                !paths->count      ? "running without --weights"
                : paths->count > 1 ? "--weights"
                                   : paths->items[0],
                l->faults.count, plural(l->faults.count), l->faults.text.data,
                l->missing ? "\nto initialise a missing parameter, name it with --init-missing" : "");
}

bool weights_load(const Signature *signature, const WeightSource *source, Device *device, Sink warnings,
                  Error *error) {
    Loader l = {0};
    int count = signature->params.count;
    const StoredTensor **tensors = NEW_ARRAY(&l.arena, const StoredTensor *, count);
    bool ok = true;
    for (int i = 0; ok && i < source->paths.count; i++) ok = mount(&l, source->paths.items[i], error);
    for (int i = 0; ok && i < count; i++)
        tensors[i] = match_param(&l, &signature->params.items[i], source, count);
    ok = ok && report_faults(&l, &source->paths, error);
    for (int i = 0; ok && i < count; i++)
        ok = store_fill(device, param_entry(signature, i), false,
                        tensors[i] ? (PieceHandler){read_piece, (void *)tensors[i]}
                                   : (PieceHandler){initialize, (void *)&source->seed},
                        error);
    for (const Mount *m = l.mounts.items; m < END_OF(l.mounts); m++) {
        if (ok && !m->repeats) warn_of_unused(m->file, m->used, warnings);
        if (!m->repeats) tensor_file_close(m->file);
    }
    text_free(&l.faults.text);
    arena_free(&l.arena);
    return ok;
}

bool weights_save(const Signature *signature, Device *device, const char *path, Error *error) {
    TensorWriter writer = {0};
    StoreEntry *entries = NEW_ARRAY(&writer.arena, StoreEntry, signature->params.count);
    for (int i = 0; i < signature->params.count; i++) {
        entries[i] = param_entry(signature, i);
        Lora lora = entries[i].param->lora;
        if (lora.scale != 0)
            writer_note(&writer, arena_format(&writer.arena, "lora/%s", entries[i].tensor.name), "%.17g%s",
                        lora.scale, lora.transposed ? " transposed" : "");
    }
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

bool copy_hugging_face_files(const Strings *sources, const char *folder, Error *error) {
    static const char *const names[] = {"config.json",       "generation_config.json",
                                        "tokenizer.json",    "tokenizer_config.json",
                                        "tokenizer.model",   "vocab.json",
                                        "merges.txt",        "special_tokens_map.json",
                                        "added_tokens.json", "chat_template.jinja"};
    Arena scratch = {0};
    const char *source = NULL;
    for (int i = sources->count - 1; i >= 0; i--)
        if (path_exists(path_join(&scratch, sources->items[i], names[0]))) source = sources->items[i];
    bool ok = true;
    for (int i = 0; ok && source && i < COUNT_OF(names); i++) {
        const char *from = path_join(&scratch, source, names[i]);
        Bytes contents;
        ok = !path_exists(from) || (read_file(&scratch, from, &contents, error) &&
                                    write_file(path_join(&scratch, folder, names[i]),
                                               i ? contents : with_f32_dtype(contents, &scratch), error));
    }
    arena_free(&scratch);
    return ok;
}
