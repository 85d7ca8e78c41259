#include "runtime/checkpoint.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/hash.h"
#include "runtime/checkpoint_changes.h"

// Under their names in the file.
static Variables list_variables(const Signature *signature, const Base *left_out, Arena *arena) {
    Variables variables = {0};
    for (int i = 0; i < signature->params.count; i++) {
        Variable param = signature->params.items[i];
        if (base_has(left_out, param.tensor.name)) continue;
        param.tensor.name = arena_format(arena, PARAM_PREFIX "%s", param.tensor.name);
        VEC_PUSH(arena, variables, param);
    }
    for (int i = 0; i < signature->states.count; i++) VEC_PUSH(arena, variables, signature->states.items[i]);
    return variables;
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

bool checkpoint_save(const char *path, const Signature *signature, Device *device, const Progress *progress,
                     Error *error) {
    TensorWriter writer = {0};
    Variables variables = list_variables(signature, progress->base, &writer.arena);
    writer_seal(&writer);
    writer_note(&writer, "tpcc_checkpoint", "%d", CHECKPOINT_FORMAT_VERSION);
    writer_note(&writer, "optimizer", "%s", signature->train.optimizer.name);
    for (int i = 0; i < COUNT_OF(counters); i++)
        writer_note(&writer, counters[i].key, "%" PRId64, *counter(progress, i));
    if (progress->first_step) writer_note(&writer, "first_step", "%" PRId64, progress->first_step);
    if (progress->first_epoch) writer_note(&writer, "first_epoch", "%" PRId64, progress->first_epoch);
    writer_note(&writer, "loss_scale", "%.17g", progress->scaler->scale);
    writer_note(&writer, "clean_steps", "%" PRId64, progress->scaler->clean_steps);
    Text curve = {0};
    curve_encode(&progress->curve, &curve);
    writer_long_note(&writer, "curve", text_finish(&curve, &writer.arena).data);
    writer_note(&writer, "best", "%" PRId64 " %.17g", progress->best_step, progress->best_loss);
    note_training(&writer, signature);
    note_base(&writer, progress->base);
    choices_note(&device->choices, &writer);
    for (const Fact *fact = progress->facts.items; fact < END_OF(progress->facts); fact++)
        writer_long_note(&writer, fact->key, fact->value);
    for (int i = 0; i < progress->sum_names.count; i++)
        writer_note(&writer, arena_format(&writer.arena, "sum/%s", progress->sum_names.items[i]), "%.17g",
                    progress->sums[i]);
    uint32_t *sums = NEW_ARRAY(&writer.arena, uint32_t, variables.count);
    if (!checksum_variables(device, variables.items, variables.count, sums, error))
        return writer_finish(&writer, false, error);
    for (int i = 0; i < variables.count; i++)
        writer_note(&writer, arena_format(&writer.arena, "crc32/%s", variables.items[i].tensor.name),
                    "%" PRIu32, sums[i]);
    return write_variables(device, variables.items, variables.count, &writer, path, error);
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
                 progress->epoch <= progress->step && progress->first_step <= progress->step &&
                 progress->first_epoch <= progress->epoch;
    for (int i = 0; i < COUNT_OF(counters); i++) sound &= *counter(progress, i) >= 0;
    return sound || FAIL(error, "%s is damaged: its counters make no sense", file->path);
}

static bool read_counters(TensorFile *file, Progress *progress, Error *error) {
    for (int i = 0; i < COUNT_OF(counters); i++) *counter(progress, i) = noted_number(file, counters[i].key);
    progress->first_step = max64(noted_number(file, "first_step"), 0);
    progress->first_epoch = max64(noted_number(file, "first_epoch"), 0);
    if (!check_header(file, progress, error)) return false;
    borrow_lora_notes(file);
    return true;
}

static bool read_progress(TensorFile *file, const Signature *signature, Progress *progress, Error *error) {
    if (!read_counters(file, progress, error)) return false;
    const char *optimizer = json_get_string(file->metadata, "optimizer"),
               *wanted = signature->train.optimizer.name;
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
    return true;
}

static void read_sums(TensorFile *file, const Progress *progress) {
    for (int i = 0; i < progress->sum_names.count; i++) {
        // A metric that was added since has no mean for this epoch.
        const char *sum = json_get_string(file->metadata,
                                          arena_format(&file->arena, "sum/%s", progress->sum_names.items[i]));
        progress->sums[i] = sum ? strtod(sum, NULL) : progress->row ? NAN : 0;
    }
}

// NO_DTYPE unless it is one that parameters have.
static DType stored_dtype(const StoredTensor *tensor) {
    if (tensor->kind == STORED_BF16) return BF16;
    if (tensor->kind != STORED_FLOAT || tensor->width > 4) return NO_DTYPE;
    return tensor->width == 4 ? F32 : F16;
}

static bool is_intact(TensorFile *file, const StoredTensor *tensor, Error *error) {
    uint32_t sum = 0;
    DType dtype = stored_dtype(tensor);
    if (dtype != NO_DTYPE && !checksum_tensor(tensor, dtype, &sum, error)) return false;
    int64_t noted = noted_number(file, arena_format(&file->arena, "crc32/%s", tensor->name));
    return (dtype != NO_DTYPE && noted == sum) ||
           FAIL(error, "%s is damaged: '%s' fails its checksum", file->path, tensor->name);
}

static bool check_variable(TensorFile *file, const Variable *variable, Error *error) {
    const char *name = variable->tensor.name;
    const StoredTensor *tensor = tensor_find(file, name);
    if (!tensor) return FAIL(error, "%s is from another model: it has no '%s'", file->path, name);
    bool is_of_base = tensor->is_of_base; // so it has been checked, and converts as it did at first
    if (!shape_equal(tensor->shape, variable->tensor.shape) ||
        (!is_of_base && stored_dtype(tensor) != dtype_unpacked(variable->tensor.dtype)))
        return FAIL(error, "%s is from another model: '%s' is %s %s there, but %s %s now", file->path, name,
                    tensor->type_name, phrase_shape(tensor->shape).text, dtype_names[variable->tensor.dtype],
                    phrase_shape(variable->tensor.shape).text);
    return is_of_base || is_intact(file, tensor, error);
}

static bool has_no_others(TensorFile *file, Variables variables, Error *error) {
    Map wanted = {0};
    for (int i = 0; i < variables.count; i++)
        map_put(&file->arena, &wanted, variables.items[i].tensor.name, file);
    for (int i = 0; i < file->tensors.count; i++)
        if (!map_get(&wanted, file->tensors.items[i]->name) && !file->tensors.items[i]->is_of_base)
            return FAIL(error, "%s is from another model: it has '%s', which this one lacks", file->path,
                        file->tensors.items[i]->name);
    return true;
}

static bool review_changes(TensorFile *file, const Signature *signature, const Progress *progress,
                           Text *changes, Sink warnings, Error *error) {
    Text refused = {0}, allowed = {0};
    list_rescaled_adapters(file, signature, changes ? changes : &refused);
    list_other_changes(file, signature, &progress->facts, changes ? changes : &allowed);
    list_optimizer_changes(file, signature, &allowed);
    bool ok = !refused.length ||
              FAIL(error, "since %s was saved,%s\nrepeat the run's --lora flags", file->path, refused.data);
    if (ok && allowed.length) sink_printf(warnings, "since %s was saved:%s", file->path, allowed.data);
    text_free(&refused);
    text_free(&allowed);
    return ok;
}

// All but any parameter that is now to change.
static void take_base(const TensorFile *file, const Signature *signature, Base *base) {
    for (int i = 0; i < file->tensors.count; i++) {
        const StoredTensor *tensor = file->tensors.items[i];
        if (!tensor->is_of_base) continue;
        const char *name = tensor->name + strlen(PARAM_PREFIX);
        int param = signature_find_param(signature, name);
        if (param < 0 || signature->params.items[param].role == VARIABLE_FROZEN) base_add(base, name, tensor);
    }
}

bool checkpoint_load(const char *path, const Signature *signature, Device *device, Progress *progress,
                     Text *changes, Error *error) {
    return checkpoint_load_if(path, signature, device, progress, changes, (CheckpointJudge){0}, error);
}

bool checkpoint_load_if(const char *path, const Signature *signature, Device *device, Progress *progress,
                        Text *changes, CheckpointJudge judge, Error *error) {
    TensorFile file;
    LossScaler scaler = *progress->scaler;
    Progress saved = *progress;
    saved.scaler = &scaler;
    bool ok = tensor_file_open(&file, path, AS_TENSORS, error) &&
              read_progress(&file, signature, &saved, error) &&
              attach_base(&file, PARAM_PREFIX, &progress->facts.base_weights, error);
    Variables variables = list_variables(signature, NULL, &file.arena);
    for (int i = 0; ok && i < variables.count; i++) ok = check_variable(&file, &variables.items[i], error);
    ok = ok && has_no_others(&file, variables, error) &&
         review_changes(&file, signature, &saved, changes, device->warnings, error);
    ok = ok && (!judge.accepts || judge.accepts(judge.context, &saved, changes));
    ok = all_ranks_can_load(device, ok, error);
    for (const Variable *variable = variables.items; ok && variable < END_OF(variables); variable++)
        ok = store_fill(device, variable,
                        (PieceHandler){read_piece, (void *)tensor_find(&file, variable->tensor.name)}, error);
    ok = ok && device_adopt_choices(device, file.metadata, error);
    if (ok) {
        read_sums(&file, &saved);
        if (progress->base) take_base(&file, signature, progress->base);
        saved.scaler = progress->scaler;
        *saved.scaler = scaler;
        *progress = saved;
    }
    tensor_file_close(&file);
    return ok;
}

bool is_checkpoint(const TensorFile *file) { return json_get(file->metadata, "tpcc_checkpoint"); }

bool checkpoint_as_weights(TensorFile *file, Error *error) {
    if (!read_counters(file, &(Progress){0}, error)) return false;
    int kept = 0;
    file->by_name = (Map){0};
    for (int i = 0; i < file->tensors.count; i++) {
        StoredTensor *tensor = file->tensors.items[i];
        if (!starts_with(tensor->name, PARAM_PREFIX)) continue;
        if (!is_intact(file, tensor, error)) return false;
        tensor->name_in_file = tensor->name;
        tensor->name += strlen(PARAM_PREFIX);
        map_put(&file->arena, &file->by_name, tensor->name, tensor);
        file->tensors.items[kept++] = tensor;
    }
    file->tensors.count = kept;
    return true;
}
