#include "runtime/checkpoint_changes.h"

#include <stdlib.h>
#include <string.h>

#include "base/hash.h"

static Fact trainable_fact(const Signature *signature, Arena *arena) {
    uint64_t sum = 0; // so that their order does not matter
    for (const Variable *param = signature->params.items; param < END_OF(signature->params); param++)
        if (is_trained(param)) sum += hash_string(param->tensor.name);
    return (Fact){"model/trainable", arena_format(arena, "%" PRIx64, sum), "other parameters are trained"};
}

static const char *describe_groups(const TrainSpec *train, Arena *arena) {
    Text text = {0};
    for (const OptimizerSpec *group = train->groups.items; group < END_OF(train->groups); group++) {
        text_printf(&text, "%s%s", text.length ? "; " : "", group->name);
        for (const OptimizerSetting *it = group->settings.items; it < END_OF(group->settings); it++)
            text_printf(&text, " %s=%s", it->name, it->value);
        for (int i = 0; i < group->patterns.count; i++) text_printf(&text, " %s", group->patterns.items[i]);
    }
    if (!text.length) text_put(&text, "none");
    return text_finish(&text, arena).data;
}

// What the saved state means depends on these. The rates are free to change.
static Facts optimizer_facts(const TrainSpec *train, Arena *arena) {
    Facts facts = {0};
    const OptimizerSettings *settings = &train->optimizer.settings;
    for (const OptimizerSetting *setting = settings->items; setting < END_OF(*settings); setting++)
        VEC_PUSH(arena, facts, (Fact){arena_format(arena, "train/%s", setting->name), setting->value});
    VEC_PUSH(arena, facts, (Fact){"model/groups", describe_groups(train, arena), "the groups have changed"});
    if (train->averages)
        VEC_PUSH(arena, facts, (Fact){"model/ema", arena_format(arena, "%.15g", train->average_decay)});
    return facts;
}

// An export of the adapters must bring these too, and they may have no optimizer state to show it.
static void note_others_that_change(TensorWriter *writer, const Variables *params) {
    bool has_adapters = false;
    for (const Variable *param = params->items; param < END_OF(*params); param++)
        has_adapters |= param->adapter;
    for (const Variable *param = params->items; has_adapters && param < END_OF(*params); param++)
        if (!param->adapter && param->role != VARIABLE_FROZEN)
            writer_note(writer, arena_format(&writer->arena, "changes/%s", param->tensor.name), "1");
}

void note_training(TensorWriter *writer, const Signature *signature) {
    note_adapters(writer, signature);
    note_others_that_change(writer, &signature->params);
    Facts facts = optimizer_facts(&signature->train, &writer->arena);
    VEC_PUSH(&writer->arena, facts, trainable_fact(signature, &writer->arena));
    for (int i = 0; i < facts.count; i++) writer_long_note(writer, facts.items[i].key, facts.items[i].value);
}

void borrow_lora_notes(TensorFile *checkpoint) {
    Arena *arena = &checkpoint->arena;
    if (json_get(checkpoint->metadata, "model/trainable")) return;
    VEC(Json) notes = {0};
    for (int i = 0; i < checkpoint->metadata->count; i++)
        VEC_PUSH(arena, notes, checkpoint->metadata->items[i]);
    TensorFile beside;
    const char *path = path_join(arena, path_folder(arena, checkpoint->path), "model.safetensors");
    if (tensor_file_open(&beside, path, AS_TENSORS, &(Error){0}) && beside.metadata)
        for (const Json *note = beside.metadata->items; note < END_OF(*beside.metadata); note++) {
            if (!note->key || !note->string || !starts_with(note->key, "lora/")) continue;
            const char *adapter = adapter_name(arena, note->key + strlen("lora/"), 'A');
            if (tensor_find(checkpoint, arena_format(arena, PARAM_PREFIX "%s", adapter)))
                VEC_PUSH(arena, notes,
                         (Json){JSON_STRING, .key = arena_string(arena, note->key),
                                .string = arena_string(arena, note->string)});
        }
    tensor_file_close(&beside);
    Json all = {JSON_OBJECT, .items = notes.items, .count = notes.count};
    checkpoint->metadata = arena_copy(arena, &all, sizeof all);
}

void list_rescaled_adapters(TensorFile *checkpoint, const Signature *signature, Text *changes) {
    for (const Variable *param = signature->params.items; param < END_OF(signature->params); param++) {
        double scale = noted_lora(checkpoint, param->tensor.name).scale;
        if (scale == 0 || scale == param->lora.scale) continue;
        text_printf(changes, "\n  --lora-alpha / --lora-rank was %g, but is now %g", scale,
                    param->lora.scale);
        return;
    }
}

static void list_fact(const TensorFile *checkpoint, Fact fact, Text *changes) {
    const char *saved = json_get_string(checkpoint->metadata, fact.key);
    if (!saved && fact.former_key) saved = json_get_string(checkpoint->metadata, fact.former_key);
    if (!saved || !strcmp(saved, fact.value)) return;
    if (fact.what)
        text_printf(changes, "\n  %s", fact.what);
    else
        text_printf(changes, "\n  %s was %s, but is now %s", path_name(fact.key), saved, fact.value);
}

// As the model now holds it. True if that cannot be told.
static bool has_checksum(TensorFile *checkpoint, const Variable *param, int64_t wanted) {
    const StoredTensor *tensor =
        tensor_find(checkpoint, arena_format(&checkpoint->arena, PARAM_PREFIX "%s", param->tensor.name));
    const char *noted =
        json_get_string(checkpoint->metadata,
                        arena_format(&checkpoint->arena, "crc32/" PARAM_PREFIX "%s", param->tensor.name));
    if (noted && strtoll(noted, NULL, 10) == wanted) return true;
    uint32_t sum;
    return !tensor || !checksum_tensor(tensor, param->tensor.dtype, &sum, &(Error){0}) || sum == wanted;
}

// The checkpoint's values replace those of --weights, so another base would be passed over. One that cannot
// be read any longer does not matter.
static void list_other_base(TensorFile *checkpoint, const Signature *signature, const Strings *base,
                            Text *changes) {
    int64_t *sums = NEW_ARRAY(&checkpoint->arena, int64_t, signature->params.count);
    if (!base->count || !checksum_frozen_weights(signature, base, sums, &(Error){0})) return;
    for (int i = 0; i < signature->params.count; i++) {
        const char *name = signature->params.items[i].tensor.name;
        if (sums[i] < 0 || has_checksum(checkpoint, &signature->params.items[i], sums[i])) continue;
        text_printf(changes,
                    "\n  --weights has other values for the frozen '%s'; the checkpoint's are the ones used",
                    name);
        return;
    }
}

void list_other_changes(TensorFile *checkpoint, const Signature *signature, const Facts *facts,
                        Text *changes) {
    list_fact(checkpoint, trainable_fact(signature, &checkpoint->arena), changes);
    for (int i = 0; i < facts->count; i++) list_fact(checkpoint, facts->items[i], changes);
    list_other_base(checkpoint, signature, &facts->base_weights, changes);
}

void list_optimizer_changes(TensorFile *checkpoint, const Signature *signature, Text *changes) {
    Facts facts = optimizer_facts(&signature->train, &checkpoint->arena);
    for (int i = 0; i < facts.count; i++) list_fact(checkpoint, facts.items[i], changes);
}
