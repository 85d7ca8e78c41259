// Reading a config's settings, and accounting for those that nothing read.
#include <fnmatch.h>
#include <string.h>

#include "frontend/import/importer.h"

const Json *setting_in(Importer *im, const Json *object, const char *key, JsonKind kind) {
    const Json *value = json_get(object, key);
    if (object == im->config) map_put(&im->arena, &im->read, key, im);
    return value && value->kind != JSON_NULL &&
                   json_expect(value, kind, arena_format(&im->arena, "'%s'", key), im->error)
               ? value
               : NULL;
}

const Json *setting(Importer *im, const char *key, JsonKind kind) {
    const Json *value = setting_in(im, im->config, key, kind);
    return value ? value : setting_in(im, family_part(im, "defaults"), key, kind);
}

void refuse_setting(Importer *im, const Json *value) {
    error_set_at(im->error, value->key_pos, "tpcc does not implement '%s' in %s models", value->key,
                 im->family->model_type);
}

static bool is_among(const char *patterns, const char *key, Arena *arena) {
    for (size_t length; *patterns; patterns += length + (patterns[length] != '\0')) {
        length = strcspn(patterns, " ");
        if (!fnmatch(arena_substring(arena, patterns, length), key, 0)) return true;
    }
    return false;
}

static bool is_set(const Json *value) { return value->string || value->count || value->number != 0; }

// What changes a model, in some family.
static const char features[] =
    "add_cross_attention is_encoder_decoder pruned_heads quantization_config compression_config auto_map "
    "sliding_window attention_chunk_size *softcapping partial_rotary_factor rope_interleave* no_rope_layer* "
    "use_mrope alibi use_qk_norm qk_layernorm clip_qkv *_multiplier logit*_scal* num_*experts* layerdrop "
    "activation_dropout dual_chunk_attention_config use_bidirectional_attention enable_moe_block "
    "rope_scaling per_layer_config layer_types lm_head_bias";

static const char harmless[] =
    "model_type architectures tie_word_embeddings _* *_version transformers* *dtype *_token_id use_cache "
    "is_llama_config pretraining_tp is_decoder max_position_embeddings original_max_position_embeddings "
    "n_ctx "
    "summary_* task_specific_params reorder_and_upcast_attn gradient_checkpointing cache_implementation "
    "id2label label2id problem_type prefix return_dict* output_* chunk_size_feed_forward tokenizer_class "
    "do_sample "
    "early_stopping m??_length max_sequence_length num_beam* num_return_sequences top_? typical_p "
    "temperature "
    "*_penalty *ngram_size";

bool lists_key(const Json *list, const char *key) {
    for (int i = 0; list && i < list->count; i++)
        if (list->items[i].string && !strcmp(list->items[i].string, key)) return true;
    return false;
}

// Such weights are widened as they are loaded.
static bool is_known_quantization(const Importer *im, const Json *value) {
    enum { FP8_SQUARE = 128 };
    const char *known = json_get_string(&im->family->definition, "quantization"),
               *method = json_get_string(value, "quant_method");
    const Json *square = json_get(value, "weight_block_size");
    for (int i = 0; square && i < square->count; i++)
        if (square->items[i].number != FP8_SQUARE) return false;
    return !strcmp(value->key, "quantization_config") && known && method && !strcmp(known, method);
}

static void review_wrapper(Importer *im, const Json *wrapper) {
    Text left = {0};
    for (const Json *value = wrapper->items; value < END_OF(*wrapper); value++) {
        if (!is_set(value) || value == im->config) continue;
        if (is_among(features, value->key, &im->arena))
            refuse_setting(im, value);
        else if (ends_with(value->key, "_config"))
            text_printf(&left, "%s%.*s", left.length ? " and " : "",
                        (int)(strlen(value->key) - strlen("_config")), value->key);
    }
    sink_printf(im->warnings,
                "only the language model of this %s checkpoint is imported; its %s parts are left out",
                json_get_string(wrapper, "model_type"), left.length ? left.data : "other");
    text_free(&left);
}

void review_unread_settings(Importer *im) {
    if (im->family->wrapper) review_wrapper(im, im->family->wrapper);
    for (const Json *value = im->config->items; value < END_OF(*im->config); value++) {
        if (!strcmp(value->key, "is_causal") && value->kind == JSON_BOOL && value->number == 0)
            refuse_setting(im, value);
        if (!is_set(value) || map_get(&im->read, value->key) || is_among(harmless, value->key, &im->arena) ||
            lists_key(family_part(im, "ignores"), value->key) || is_known_quantization(im, value))
            continue;
        if (is_among(features, value->key, &im->arena)) {
            refuse_setting(im, value);
            const char *known = json_get_string(&im->family->definition, "quantization");
            if (known && !strcmp(value->key, "quantization_config"))
                error_append(im->error, ", but for %s%s", known,
                             strcmp(known, "fp8") ? "" : " in squares of 128");
            return;
        }
        sink_printf(im->warnings, "the config's '%s' means nothing to a %s model, in tpcc or in transformers",
                    value->key, im->family->model_type);
    }
}
