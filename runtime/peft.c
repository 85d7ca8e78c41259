#include "runtime/peft.h"

#include <math.h>
#include <string.h>

#include "base/json_edit.h"

#define PREFIX "base_model.model."
#define DOWN ".lora_A.weight"

static const char *config_beside(const TensorFile *file, Arena *arena) {
    return path_join(arena, path_folder(arena, file->path), "adapter_config.json");
}

bool is_peft(TensorFile *file) {
    return !strcmp(path_name(file->path), PEFT_WEIGHTS_NAME) &&
           path_exists(config_beside(file, &file->arena));
}

static bool is_set(const Json *value) {
    return value && (value->number != 0 || value->count || (value->string && *value->string));
}

// Some ways to start an adapter take it out of the base, which then differs from the published one.
static bool changes_the_base(const Json *start) {
    static const char *const harmless[] = {"gaussian", "eva", "orthogonal", NULL};
    return start && start->string && word_index(harmless, start->string) < 0;
}

// The settings that are not read either show in the tensors, or matter only to peft's own training.
static bool is_plain_lora(const Json *config, Error *error) {
    static const char *const known[] = {"r",
                                        "lora_alpha",
                                        "use_rslora",
                                        "peft_type",
                                        "init_lora_weights",
                                        "fan_in_fan_out",
                                        "target_modules",
                                        "exclude_modules",
                                        "layers_to_transform",
                                        "layers_pattern",
                                        "modules_to_save",
                                        "bias",
                                        "ensure_weight_tying",
                                        "lora_dropout",
                                        "inference_mode",
                                        "task_type",
                                        "auto_mapping",
                                        "base_model_name_or_path",
                                        "revision",
                                        "peft_version",
                                        "megatron_core",
                                        "qalora_group_size",
                                        "eva_config",
                                        NULL};
    const Json *kind = json_get(config, "peft_type"), *start = json_get(config, "init_lora_weights");
    if (kind && kind->string && strcmp(kind->string, "LORA") != 0)
        return FAIL_AT(error, kind->pos, "tpcc reads LoRA adapters, not %s", kind->string);
    if (changes_the_base(start))
        return FAIL_AT(error, start->pos,
                       "'%s' changes the base model; have peft convert this adapter to plain LoRA",
                       start->string);
    for (const Json *setting = config->items; setting < END_OF(*config); setting++)
        if (is_set(setting) && word_index(known, setting->key) < 0)
            return FAIL_AT(error, setting->key_pos,
                           "tpcc's adapters lack '%s'; have peft merge this one into its base", setting->key);
    return true;
}

static bool read_scale(const Json *config, double *scale, Error *error) {
    const Json *rank = json_require(config, "r", "an adapter's config", error),
               *alpha = json_require(config, "lora_alpha", "an adapter's config", error);
    if (!rank || !alpha) return false;
    if (!(rank->number >= 1 && alpha->number > 0))
        return FAIL_AT(error, rank->pos, "'r' and 'lora_alpha' must be positive numbers");
    *scale = alpha->number / (is_set(json_get(config, "use_rslora")) ? sqrt(rank->number) : rank->number);
    return true;
}

// A layer that peft has wrapped keeps its own tensors in a "base_layer".
static const char *own_name(const char *name, Arena *arena) {
    static const char wrapper[] = ".base_layer";
    if (starts_with(name, PREFIX)) name += strlen(PREFIX);
    const char *at = strstr(name, wrapper);
    return at ? arena_format(arena, "%.*s%s", (int)(at - name), name, at + strlen(wrapper)) : name;
}

bool peft_as_weights(TensorFile *file, Error *error) {
    Arena *arena = &file->arena;
    const Json *config = json_read(arena, config_beside(file, arena), error);
    double scale;
    if (!config || !json_expect(config, JSON_OBJECT, "an adapter's config", error) ||
        !is_plain_lora(config, error) || !read_scale(config, &scale, error))
        return false;
    Json notes = {JSON_OBJECT}, scale_note = json_string(arena_format(arena, "%.17g", scale));
    file->by_name = (Map){0};
    for (int i = 0; i < file->tensors.count; i++) {
        StoredTensor *tensor = file->tensors.items[i];
        if (strstr(tensor->name, ".lora_embedding_"))
            return FAIL(error, "%s adapts an embedding, in '%s', and tpcc adapts only linear layers",
                        file->path, tensor->name);
        tensor->name_in_file = tensor->name;
        tensor->name = own_name(tensor->name, arena);
        map_put(arena, &file->by_name, tensor->name, tensor);
        if (!ends_with(tensor->name, DOWN)) continue;
        int layer = (int)(strlen(tensor->name) - strlen(DOWN));
        json_set(arena, &notes, arena_format(arena, "lora/%.*s.weight", layer, tensor->name), scale_note);
    }
    file->metadata = arena_copy(arena, &notes, sizeof notes);
    return true;
}
