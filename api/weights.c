// Loading, saving, reading and writing a context's weights.
#include "base/files.h"
#include "api/library.h"
#include "runtime/checkpoint.h"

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
    context->steps = 0;
    context->scaler = FIRST_LOSS_SCALER;
    context->has_state =
        device_clear(owner->device, SPACE_STATE, owner->resident->signature.state_bytes, &context->error);
    return context->has_state;
}

// A load that fails may have changed some parameters, so all count as having no value.
static bool load(tpcc_context *context, const char *const *flags) {
    Arguments arguments;
    Engine *owner =
        read_flags(context, LIBRARY_LOAD, "tpcc_load", flags, &arguments) ? owner_of(context, false) : NULL;
    if (owner) {
        WeightSource source = weight_source(&arguments);
        context->has_state = false;
        context->has_weights = weights_load(&owner->resident->signature, &source, owner->device,
                                            owner->warnings, &context->error);
        context->sources.count = 0;
        for (int i = 0; i < source.paths.count; i++)
            VEC_PUSH(&context->arena, context->sources, arena_string(&context->arena, source.paths.items[i]));
    }
    arena_free(&arguments.arena);
    return !context->error.status;
}

tpcc_status tpcc_load(tpcc_context *context, const char *const *flags) {
    RETURN_STATUS(context, load(context, flags));
}

// No rank goes on until the files are there.
static bool wait_for_leader(Engine *owner, Error *error) {
    return ranks_largest(owner->device->ranks, &(int64_t){0}, error);
}

static bool save(tpcc_context *context, const char *folder) {
    Engine *owner = owner_of(context, true);
    Error *error = &context->error;
    return owner && given(context, folder, "the folder") && make_folders(folder, 0777, error) &&
           weights_save(&owner->resident->signature, owner->device,
                        path_join(&context->scratch, folder, "model.safetensors"), error) &&
           (!engine_leads(owner) || copy_hugging_face_files(&context->sources, folder, error)) &&
           wait_for_leader(owner, error);
}

tpcc_status tpcc_save(tpcc_context *context, const char *folder) {
    RETURN_STATUS(context, save(context, folder));
}

static bool save_checkpoint(tpcc_context *context, const char *path) {
    Engine *owner = owner_of(context, true);
    return owner && given(context, path, "the path") && allocate_state(context) &&
           checkpoint_save(path, &owner->resident->signature, owner->device,
                           &(Progress){context->steps, .scaler = &context->scaler}, &context->error) &&
           wait_for_leader(owner, &context->error);
}

tpcc_status tpcc_save_checkpoint(tpcc_context *context, const char *path) {
    RETURN_STATUS(context, save_checkpoint(context, path));
}

static bool load_checkpoint(tpcc_context *context, const char *path) {
    Engine *owner = owner_of(context, false);
    Progress progress = {.scaler = &context->scaler};
    if (!owner || !given(context, path, "the path") || !allocate_state(context)) return false;
    context->has_weights =
        checkpoint_load(path, &owner->resident->signature, owner->device, &progress, NULL, &context->error);
    context->steps = progress.step;
    return context->has_weights;
}

tpcc_status tpcc_load_checkpoint(tpcc_context *context, const char *path) {
    RETURN_STATUS(context, load_checkpoint(context, path));
}

const char *tpcc_param_name(const tpcc_context *context, int index) {
    if (!context || !context->plans.count) return NULL;
    const Signature *signature = &context->plans.items[0]->engine.resident->signature;
    return index >= 0 && index < signature->params.count ? signature->params.items[index].tensor.name : NULL;
}

static Engine *find_entry(tpcc_context *context, const tpcc_tensor *tensor, StoreEntry *entry,
                          TensorSpec *spec) {
    Engine *owner = owner_of(context, true);
    if (!owner || !read_spec(context, tensor, spec)) return NULL;
    const Signature *signature = &owner->resident->signature;
    int index = signature_find_param(signature, tensor->name);
    if (index >= 0) {
        *entry = param_entry(signature, index);
        return fit_tensor(context, tensor, entry->tensor.shape, spec) ? owner : NULL;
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

static bool copy_piece(void *context, const StoreEntry *entry, Piece piece, Error *error) {
    const Copy *to = context;
    StoredTensor from = as_stored(entry->tensor, piece.data);
    return tensor_read(&from, 0, piece.count, to->spec.dtype,
                       to->data + piece.first * dtype_bytes(to->spec.dtype), error);
}

static bool read_param(tpcc_context *context, const tpcc_tensor *to) {
    StoreEntry entry;
    TensorSpec spec;
    Engine *owner = find_entry(context, to, &entry, &spec);
    return owner &&
           store_visit(owner->device, entry, (PieceHandler){copy_piece, &(Copy){spec, to->data}},
                       &context->error) &&
           ranks_broadcast(owner->device->ranks, to->data, tensor_bytes(&spec), &context->error);
}

tpcc_status tpcc_read(tpcc_context *context, const tpcc_tensor *to) {
    RETURN_STATUS(context, read_param(context, to));
}

static bool write_param(tpcc_context *context, const tpcc_tensor *from) {
    StoreEntry entry;
    TensorSpec spec;
    Engine *owner = find_entry(context, from, &entry, &spec);
    if (!owner) return false;
    StoredTensor stored = as_stored(spec, from->data);
    return store_fill(owner->device, entry, false, (PieceHandler){read_piece, &stored}, &context->error);
}

tpcc_status tpcc_write(tpcc_context *context, const tpcc_tensor *from) {
    RETURN_STATUS(context, write_param(context, from));
}
