// Loading, saving, reading and writing a context's weights.
#include <string.h>

#include "api/library.h"
#include "base/files.h"
#include "runtime/checkpoint.h"
#include "train/run_facts.h"
#include "train/run_folder.h"

Engine *owner_of(tpcc_context *context, bool loaded) {
    if (!context->plans.count)
        error_set(&context->error, STATUS_BAD_INPUT,
                  "the context has no parameters yet; call tpcc_compile first");
    else if (loaded && !context->has_weights && context->plans.items[0]->engine.resident->params.count)
        error_set(&context->error, STATUS_BAD_INPUT, "the parameters have no values; call tpcc_load first");
    return context->error.status ? NULL : &context->plans.items[0]->engine;
}

bool allocate_state(tpcc_context *context) {
    Engine *owner = &context->plans.items[0]->engine;
    if (context->has_state) return true;
    context->standing = (Standing){.scaler = FIRST_LOSS_SCALER};
    context->has_state =
        device_clear(owner->device, SPACE_STATE, owner->resident->signature.state_bytes, &context->error);
    return context->has_state;
}

// The config and the tokenizer are read now, since their folder may be gone by the time of a save.
static bool study_provenance(Provenance *provenance, const Strings *sources, Error *error) {
    FileUses files = {0};
    for (int i = 0; i < sources->count; i++) {
        VEC_PUSH(&provenance->arena, provenance->sources,
                 arena_string(&provenance->arena, sources->items[i]));
        will_read_weights(&files, weights_path(sources->items[i]), "the weights");
    }
    for (int i = 0; i < files.read.count; i++)
        remember_file(&provenance->arena, &provenance->files, files.read.items[i].path);
    arena_free(&files.arena);
    return read_hugging_face_files(sources, &provenance->arena, &provenance->companions, error);
}

static bool load_from(tpcc_context *context, Engine *owner, WeightSource source) {
    Error *error = &context->error;
    Provenance provenance = {0};
    bool ok = all_ranks_can_load(owner->device, study_provenance(&provenance, &source.paths, error), error) &&
              weights_load(&owner->resident->signature, &source, owner->device, owner->warnings, error);
    arena_free(ok ? &context->provenance.arena : &provenance.arena);
    if (!ok) return false;
    context->provenance = provenance;
    context->has_weights = true;
    context->has_state = false;
    return true;
}

static bool load(tpcc_context *context, const char *const *flags) {
    Arguments arguments;
    Engine *owner =
        read_flags(context, LIBRARY_LOAD, "tpcc_load", flags, &arguments) ? owner_of(context, false) : NULL;
    bool ok = owner && outside_training(context, "tpcc_load") &&
              load_from(context, owner, weight_source(&arguments));
    arena_free(&arguments.arena);
    return ok;
}

tpcc_status tpcc_load(tpcc_context *context, const char *const *flags) {
    RETURN_STATUS(context, load(context, flags));
}

// No rank goes on until the files are there.
static bool wait_for_leader(Engine *owner, Error *error) {
    return ranks_largest(owner->device->ranks, &(int64_t){0}, error);
}

bool check_files(tpcc_context *context, const tpcc_file *files, size_t count) {
    if (count && !given(context, files, "the list of files")) return false;
    for (size_t i = 0; i < count; i++) {
        if (!given(context, files[i].name, "a file's name") ||
            !given(context, files[i].data, "a file's data"))
            return false;
        if (strchr(files[i].name, '/') || !strcmp(files[i].name, WEIGHTS_NAME))
            return FAIL(&context->error, "'%s' cannot be the name of a file beside the weights",
                        files[i].name);
    }
    return true;
}

static bool write_companions(tpcc_context *context, const char *folder, const tpcc_file *files,
                             size_t count) {
    bool ok = write_hugging_face_files(&context->provenance.companions, folder, &context->error);
    for (size_t i = 0; ok && i < count; i++)
        ok = write_file(path_join(&context->scratch, folder, files[i].name),
                        (Bytes){files[i].data, files[i].size}, &context->error);
    return ok;
}

// The folder may be the one that the weights came from. They go first, as the likeliest to find the disk
// full.
bool save_folder(tpcc_context *context, const char *folder, Saving saving) {
    Engine *owner = owner_of(context, true);
    Error *error = &context->error;
    if (!owner || !given(context, folder, "the folder") ||
        !check_files(context, saving.files, saving.file_count))
        return false;
    const char *path = path_join(&context->scratch, folder, WEIGHTS_NAME);
    if (!spares_files(&context->model_files, path, error) || !make_folders(folder, 0777, error)) return false;
    const Signature *weights = saving.weights ? saving.weights : &owner->resident->signature;
    TensorWriter writer = {0};
    if (saving.note) writer_long_note(&writer, "tpcc/note", saving.note);
    return weights_write(weights, owner->device, &context->provenance.sources, saving.left_out, &writer, path,
                         error) &&
           (!engine_leads(owner) || write_companions(context, folder, saving.files, saving.file_count)) &&
           wait_for_leader(owner, error);
}

static bool save_with_average(tpcc_context *context, const char *folder, Saving saving) {
    if (!save_folder(context, folder, saving)) return false;
    const Signature *signature = &owner_of(context, true)->resident->signature;
    if (!signature->train.averages || !context->has_state || !context->standing.steps) return true;
    Signature averages = signature_of_averages(signature, &context->scratch);
    saving.weights = &averages;
    return save_folder(context, path_join(&context->scratch, folder, AVERAGE_FOLDER), saving);
}

tpcc_status tpcc_save(tpcc_context *context, const char *folder) {
    RETURN_STATUS(context, save_with_average(context, folder, (Saving){0}));
}

tpcc_status tpcc_save_with(tpcc_context *context, const char *folder, const char *note,
                           const tpcc_file *files, size_t count) {
    RETURN_STATUS(context, save_with_average(context, folder, ((Saving){note, files, count})));
}

static Progress progress_of(tpcc_context *context, const Engine *owner) {
    Standing *standing = &context->standing;
    Progress progress = {.step = standing->steps, .epoch = standing->epochs, .scaler = &standing->scaler};
    progress.facts.base_weights = context->provenance.sources;
    gather_model_facts(owner, &context->scratch, &progress.facts);
    return progress;
}

static bool save_checkpoint(tpcc_context *context, const char *path) {
    Engine *owner = owner_of(context, true);
    if (!owner || !given(context, path, "the path") || !spares_inputs(context, path) ||
        !allocate_state(context))
        return false;
    Progress progress = progress_of(context, owner);
    return checkpoint_save(path, &owner->resident->signature, owner->device, &progress, &context->error) &&
           wait_for_leader(owner, &context->error);
}

tpcc_status tpcc_save_checkpoint(tpcc_context *context, const char *path) {
    RETURN_STATUS(context, save_checkpoint(context, path));
}

static bool load_checkpoint(tpcc_context *context, const char *path) {
    Engine *owner = owner_of(context, false);
    if (!owner || !outside_training(context, "tpcc_load_checkpoint") || !given(context, path, "the path") ||
        !allocate_state(context))
        return false;
    Progress progress = progress_of(context, owner);
    if (!checkpoint_load(path, &owner->resident->signature, owner->device, &progress, NULL, &context->error))
        return false;
    context->has_weights = true;
    context->standing = standing_at(&progress);
    return true;
}

tpcc_status tpcc_load_checkpoint(tpcc_context *context, const char *path) {
    RETURN_STATUS(context, load_checkpoint(context, path));
}

const char *tpcc_param_name(const tpcc_context *context, int index) {
    if (!context || !context->plans.count) return NULL;
    const Signature *signature = &context->plans.items[0]->engine.resident->signature;
    return index >= 0 && index < signature->params.count ? signature->params.items[index].tensor.name : NULL;
}

static Engine *find_param(tpcc_context *context, const tpcc_tensor *tensor, const Variable **param,
                          TensorSpec *spec) {
    Engine *owner = owner_of(context, true);
    if (!owner || !read_spec(context, tensor, spec)) return NULL;
    const Signature *signature = &owner->resident->signature;
    int index = signature_find_param(signature, tensor->name);
    if (index >= 0) {
        *param = &signature->params.items[index];
        return fit_tensor(context, tensor, (*param)->tensor.shape, spec) ? owner : NULL;
    }
    Suggestion near = {.wanted = tensor->name};
    for (int i = 0; i < signature->params.count; i++) suggest(&near, signature->params.items[i].tensor.name);
    error_set(&context->error, STATUS_BAD_INPUT, "there is no parameter '%s'%s", tensor->name,
              did_you_mean(&near).text);
    return NULL;
}

typedef struct {
    TensorSpec spec;
    char *data;
} Copy;

static bool copy_piece(void *context, const Variable *param, Piece piece, Error *error) {
    const Copy *to = context;
    StoredTensor from = as_stored(param->tensor, piece.data);
    return tensor_read(&from, 0, piece.count, to->spec.dtype,
                       to->data + piece.first * dtype_bytes(to->spec.dtype), error);
}

static bool read_param(tpcc_context *context, const tpcc_tensor *to) {
    const Variable *param;
    TensorSpec spec;
    Engine *owner = find_param(context, to, &param, &spec);
    return owner &&
           store_visit(owner->device, param, FIRST_RANK, (PieceHandler){copy_piece, &(Copy){spec, to->data}},
                       &context->error) &&
           ranks_broadcast(owner->device->ranks, to->data, tensor_bytes(&spec), &context->error);
}

tpcc_status tpcc_read(tpcc_context *context, const tpcc_tensor *to) {
    RETURN_STATUS(context, read_param(context, to));
}

static bool write_param(tpcc_context *context, const tpcc_tensor *from) {
    const Variable *param;
    TensorSpec spec;
    Engine *owner = find_param(context, from, &param, &spec);
    if (!owner) return false;
    if (context->keeps_base && param->role == VARIABLE_FROZEN)
        return FAIL(&context->error,
                    "'%s' is frozen, so a run with --adapters-only would not save a change to it",
                    from->name);
    StoredTensor stored = as_stored(spec, from->data);
    return store_fill(owner->device, param, (PieceHandler){read_piece, &stored}, &context->error);
}

tpcc_status tpcc_write(tpcc_context *context, const tpcc_tensor *from) {
    RETURN_STATUS(context, write_param(context, from));
}
