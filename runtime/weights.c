#include "runtime/weights.h"

#include <fnmatch.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/hash.h"
#include "runtime/checkpoint.h"
#include "runtime/files/assembled.h"
#include "runtime/hugging_face_files.h"
#include "runtime/peft.h"
#include "runtime/random.h"

static bool initialize(void *seed, const Variable *param, Piece piece, Error *error) {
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

bool read_piece(void *stored_tensor, const Variable *variable, Piece piece, Error *error) {
    if (!tensor_read(stored_tensor, piece.first, piece.count, variable->tensor.dtype, piece.data, error))
        return false;
    tensor_release(stored_tensor, piece.first, piece.count);
    return true;
}

static void round_to_blocks(DType dtype, float *values, int64_t count) {
    for (int64_t i = 0; i + BLOCK_ELEMENTS <= count; i += BLOCK_ELEMENTS) {
        float block[BLOCK_ELEMENTS]; // more room than any type needs
        pack_blocks(dtype, block, values + i, BLOCK_ELEMENTS);
        unpack_blocks(dtype, block, values + i, BLOCK_ELEMENTS);
    }
}

bool checksum_tensor(const StoredTensor *tensor, DType held, uint32_t *sum, Error *error) {
    enum { PIECE_ELEMENTS = 1 << 18 };
    DType dtype = dtype_unpacked(held);
    int64_t size = shape_size(tensor->shape), width = dtype_bytes(dtype);
    char *piece = must_realloc(NULL, (size_t)(min64(size + 1, PIECE_ELEMENTS) * width));
    bool ok = true;
    *sum = 0;
    for (int64_t first = 0; ok && first < size; first += PIECE_ELEMENTS) {
        int64_t count = min64(PIECE_ELEMENTS, size - first);
        ok = tensor_read(tensor, first, count, dtype, piece, error);
        if (ok && held != dtype) round_to_blocks(held, (float *)piece, count);
        if (ok) *sum = checksum(*sum, piece, (size_t)(count * width));
        tensor_release(tensor, first, count);
    }
    free(piece);
    return ok;
}

static bool sum_piece(void *context, const Variable *variable, Piece piece, Error *error) {
    uint32_t *sum = context;
    int64_t width = dtype_bytes(variable->tensor.dtype),
            after = shape_size(variable->tensor.shape) - piece.first - piece.count;
    *sum ^= checksum_term(piece.data, (size_t)(piece.count * width), after * width);
    return true;
}

bool checksum_variables(Device *device, const Variable *variables, int count, uint32_t *sums, Error *error) {
    for (int i = 0; i < count; i++) {
        sums[i] = 0;
        if (!store_visit(device, &variables[i], A_HOLDER, (PieceHandler){sum_piece, &sums[i]}, error))
            return false;
    }
    return ranks_merge_bits(device->ranks, BITS_XOR, sums, count * (int64_t)sizeof *sums, error);
}

bool all_ranks_can_load(Device *device, bool this_one_can, Error *error) {
    int64_t any_cannot = !this_one_can;
    return ranks_largest(device->ranks, &any_cannot, error) && this_one_can &&
           (!any_cannot || FAIL(error, "another rank cannot load its copy of the file"));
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
    const StoredTensor *found = weight_find(file, name);
    for (int i = 0; i < COUNT_OF(prefixes) && !found; i++)
        found = weight_find(file, starts_with(name, prefixes[i])
                                      ? name + strlen(prefixes[i])
                                      : arena_format(&file->arena, "%s%s", prefixes[i], name));
    // It saves some multimodal models under other names than they have in memory, where peft takes its own.
    static const char as_saved[] = "language_model.model.";
    if (!found && starts_with(name, as_saved))
        found =
            tensor_find(file, arena_format(&file->arena, "model.language_model.%s", name + strlen(as_saved)));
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
    double adapters_scale; // the model's, which all of them have
} Loader;

// A run that was killed during its first save has only its checkpoint.
static const char *file_to_open(const char *path, Arena *arena) {
    const char *checkpoint = path_join(arena, path, CHECKPOINT_NAME),
               *peft = path_join(arena, path, PEFT_WEIGHTS_NAME);
    bool has_weights = path_exists(path_join(arena, path, "model.safetensors")) ||
                       path_exists(path_join(arena, path, "model.safetensors.index.json"));
    return has_weights ? path : path_exists(checkpoint) ? checkpoint : path_exists(peft) ? peft : path;
}

static bool open_as_stored(TensorFile *file, const char *path, Error *error) {
    Arena scratch = {0};
    bool ok = tensor_file_open(file, file_to_open(path, &scratch), AS_TENSORS, error);
    arena_free(&scratch);
    return ok;
}

static bool view_as_weights(TensorFile *file, Error *error) {
    if (is_checkpoint(file)) return checkpoint_as_weights(file, error);
    return !is_peft(file) || peft_as_weights(file, error);
}

bool open_if_adapters_alone(TensorFile *file, const char *path) {
    Error ignored = {0};
    return open_as_stored(file, path, &ignored) && (has_base(file) || is_peft(file)) &&
           view_as_weights(file, &ignored);
}

static bool open_among(TensorFile *file, const char *path, const Strings *sources, Error *error) {
    return open_as_stored(file, path, error) && view_as_weights(file, error) &&
           attach_base(file, "", sources, error);
}

bool weights_open(TensorFile *file, const char *path, Error *error) {
    return open_among(file, path, &(Strings){0}, error);
}

static bool mount(Loader *l, const char *given, const Strings *all, Error *error) {
    const char *path = weights_path(given);
    Mount m = {arena_substring(&l->arena, given, path > given ? (size_t)(path - given - 1) : 0),
               NEW(&l->arena, TensorFile), NEW(&l->arena, Map)};
    if (*m.prefix && !ends_with(m.prefix, ".")) m.prefix = arena_format(&l->arena, "%s.", m.prefix);
    for (const Mount *other = l->mounts.items; other < END_OF(l->mounts); other++)
        if (!strcmp(other->file->path, path)) m = (Mount){m.prefix, other->file, other->used, true};
    VEC_PUSH(&l->arena, l->mounts, m);
    return m.repeats || open_among(m.file, path, all, error);
}

static bool loader_open(Loader *l, const Strings *paths, Error *error) {
    *l = (Loader){0};
    for (int i = 0; i < paths->count; i++)
        if (!mount(l, paths->items[i], paths, error)) return false;
    return true;
}

static void loader_close(Loader *l) {
    for (const Mount *m = l->mounts.items; m < END_OF(l->mounts); m++)
        if (!m->repeats) tensor_file_close(m->file);
    text_free(&l->faults.text);
    arena_free(&l->arena);
}

Lora noted_lora(TensorFile *file, const char *weight) {
    const char *note = json_get_string(file->metadata, arena_format(&file->arena, "lora/%s", weight));
    return note ? (Lora){strtod(note, NULL), ends_with(note, "transposed")} : (Lora){0};
}

// The scale that a file notes for an adapter's matrix, or 0.
static double scale_of_adapter(TensorFile *file, const char *name) {
    const char *ending = strstr(name, ".lora_");
    if (!ending) return 0;
    const char *layer = arena_substring(&file->arena, name, (size_t)(ending - name));
    return fmax(noted_lora(file, arena_format(&file->arena, "%s.weight", layer)).scale,
                noted_lora(file, layer).scale);
}

static bool scales_differ(double noted, double wanted) {
    return noted != 0 && fabs(noted - wanted) > 1e-9 * noted;
}

// Running without the adapter that a weight was trained with, or with it scaled otherwise, would be quietly
// wrong.
static void check_tensor(Loader *l, const Variable *param, TensorFile *file, const StoredTensor *tensor) {
    double scale = noted_lora(file, tensor->name).scale;
    if (!shape_equal(tensor->shape, param->tensor.shape))
        list(&l->faults,
             arena_format(&l->arena, "'%s' is %s in the file, but %s in the model", param->tensor.name,
                          phrase_shape(tensor->shape).text, phrase_shape(param->tensor.shape).text));
    else if (tensor->kind == STORED_UNSUPPORTED)
        list(&l->faults, arena_format(&l->arena, "'%s' has the type %s, which tpcc does not read%s",
                                      param->tensor.name, tensor->type_name,
                                      strcmp(tensor->type_name, "F8_E4M3")
                                          ? ""
                                          : " without a NAME_scale_inv for each square of 128"));
    else if (scales_differ(scale, param->lora.scale))
        list(&l->faults, arena_format(&l->arena,
                                      "'%s' has an adapter with alpha / rank = %g; repeat the run's --lora "
                                      "flags, or use `tpcc merge`",
                                      param->tensor.name, scale));
    else if (param->adapter && scales_differ(scale_of_adapter(file, tensor->name), l->adapters_scale))
        list(&l->faults,
             arena_format(&l->arena, "'%s' was trained with alpha / rank = %g, not %g", param->tensor.name,
                          scale_of_adapter(file, tensor->name), l->adapters_scale));
}

static void mark_used(Loader *l, const Mount *m, const StoredTensor *tensor) {
    map_put(&l->arena, m->used, tensor->name, l);
    for (int i = 0; tensor->assembly && i < tensor->assembly->parts.count; i++)
        mark_used(l, m, tensor->assembly->parts.items[i]);
}

// NULL for one to initialise.
static const StoredTensor *match_param(Loader *l, const Variable *param, const WeightSource *source,
                                       int param_count) {
    const char *name = param->tensor.name;
    const StoredTensor *tensor = NULL;
    Suggestion near = {.wanted = name};
    for (int i = l->mounts.count - 1; i >= 0; i--) {
        const Mount *m = &l->mounts.items[i];
        if (!starts_with(name, m->prefix)) continue;
        m->file->why_unassembled = NULL;
        const StoredTensor *found = find_param(m->file, name + strlen(m->prefix), param_count);
        if (!found && !tensor && m->file->why_unassembled) {
            list(&l->faults,
                 arena_format(&l->arena, "'%s' cannot be put together: %s", name, m->file->why_unassembled));
            return NULL;
        }
        if (found) mark_used(l, m, found);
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

static bool is_adapter_name(const char *name) { return strstr(name, ".lora_A") || strstr(name, ".lora_B"); }

// The model would run untuned, or tuned in part.
static bool uses_its_adapters(const Mount *m, Error *error) {
    const char *unused = NULL;
    bool uses_any = false;
    for (int i = m->file->tensors.count - 1; i >= 0; i--) {
        const char *name = m->file->tensors.items[i]->name;
        if (!is_adapter_name(name)) continue;
        if (map_get(m->used, name))
            uses_any = true;
        else
            unused = name;
    }
    if (unused && uses_any)
        return !is_peft(m->file) || FAIL(error,
                                         "%s has the adapter '%s', which the model does not use; leave "
                                         "--lora out, to have them all",
                                         m->file->path, unused);
    return !unused || FAIL(error,
                           "%s holds adapters, such as '%s', and the model uses none of them; it needs the "
                           "run's --lora flags, and names of the form LAYER.lora_A.weight",
                           m->file->path, unused);
}

static void warn_of_random_base(const Signature *signature, const StoredTensor *const *tensors,
                                Sink warnings) {
    for (int i = 0; i < signature->params.count; i++) {
        const Variable *param = &signature->params.items[i];
        if (tensors[i] || param->lora.scale == 0 || is_trained(param)) continue;
        sink_printf(
            warnings,
            "--lora adapts '%s', which is frozen at its random initial values; give the model to tune "
            "with --weights",
            param->tensor.name);
        return;
    }
}

static void report_on_file(const Mount *m, Sink warnings) {
    TensorFile *file = m->file;
    warn_of_unused(file, m->used, warnings);
    const char *peft = path_join(&file->arena, file->path, PEFT_WEIGHTS_NAME);
    if (path_exists(peft))
        sink_printf(warnings, "the adapters in %s are not loaded, unless that file is one more --weights",
                    peft);
}

bool weights_load(const Signature *signature, const WeightSource *source, Device *device, Sink warnings,
                  Error *error) {
    Loader l;
    bool ok = loader_open(&l, &source->paths, error);
    int count = signature->params.count;
    for (int i = 0; i < count; i++)
        l.adapters_scale = fmax(l.adapters_scale, signature->params.items[i].lora.scale);
    const StoredTensor **tensors = NEW_ARRAY(&l.arena, const StoredTensor *, count);
    for (int i = 0; ok && i < count; i++)
        tensors[i] = match_param(&l, &signature->params.items[i], source, count);
    ok = ok && report_faults(&l, &source->paths, error);
    for (int i = 0; ok && i < l.mounts.count; i++) ok = uses_its_adapters(&l.mounts.items[i], error);
    ok = all_ranks_can_load(device, ok, error);
    for (int i = 0; ok && i < count; i++)
        ok = store_fill(device, &signature->params.items[i],
                        tensors[i] ? (PieceHandler){read_piece, (void *)tensors[i]}
                                   : (PieceHandler){initialize, (void *)&source->seed},
                        error);
    for (const Mount *m = l.mounts.items; ok && m < END_OF(l.mounts); m++)
        if (!m->repeats) report_on_file(m, warnings);
    if (ok && !source->lenient) warn_of_random_base(signature, tensors, warnings);
    loader_close(&l);
    return ok;
}

static const StoredTensor *match_frozen(Loader *l, const Variable *param, const Signature *signature) {
    return param->role == VARIABLE_FROZEN ? match_param(l, param, &(WeightSource){0}, signature->params.count)
                                          : NULL;
}

bool checksum_frozen_weights(const Signature *signature, const Strings *paths, int64_t *sums, Error *error) {
    Loader l;
    bool ok = loader_open(&l, paths, error);
    for (int i = 0; ok && i < signature->params.count; i++) {
        const Variable *param = &signature->params.items[i];
        const StoredTensor *tensor = match_frozen(&l, param, signature);
        uint32_t sum = 0;
        ok = !tensor || checksum_tensor(tensor, param->tensor.dtype, &sum, error);
        sums[i] = tensor ? (int64_t)sum : -1;
    }
    loader_close(&l);
    return ok;
}

static bool lies_in(const StoredTensor *tensor, const char *folder, Arena *scratch) {
    const char *around = path_resolve(scratch, path_folder(scratch, tensor->file));
    return starts_with(arena_format(scratch, "%s/", around),
                       arena_format(scratch, "%s/", path_resolve(scratch, folder)));
}

// A library's caller may have changed it since it was loaded.
static bool is_as_stored(Device *device, const Variable *param, const StoredTensor *tensor, bool *same,
                         Error *error) {
    uint32_t held, stored = 0;
    if (!checksum_variables(device, param, 1, &held, error) ||
        (!device->mesh.rank && !checksum_tensor(tensor, param->tensor.dtype, &stored, error)))
        return false;
    *same = held == stored;
    return ranks_broadcast(device->ranks, same, sizeof *same, error);
}

bool find_base(const Signature *signature, Device *device, const Strings *sources, const char *run_folder,
               Base *base, Error *error) {
    Loader l;
    bool ok = all_ranks_can_load(device, loader_open(&l, sources, error), error);
    for (const Variable *param = signature->params.items; ok && param < END_OF(signature->params); param++) {
        const StoredTensor *tensor = match_frozen(&l, param, signature);
        if (!tensor || !shape_equal(tensor->shape, param->tensor.shape) ||
            lies_in(tensor, run_folder, &l.arena))
            continue;
        bool same;
        ok = is_as_stored(device, param, tensor, &same, error);
        if (ok && same) base_add(base, param->tensor.name, tensor);
    }
    TensorFile source;
    StoredTensors towers = find_other_towers(sources, signature, &source);
    for (const StoredTensor *tower = towers.items; ok && tower < END_OF(towers); tower++)
        if (!lies_in(tower, run_folder, &l.arena)) base_add(base, tower->name, tower);
    tensor_file_close(&source);
    loader_close(&l);
    return ok;
}
