// What all families share: the head, the loss, the stop tokens, and the settings that none of them reads.
#include "frontend/import/importer.h"

#include <fnmatch.h>
#include <string.h>

#include "base/embedded.h"
#include "base/template.h"

const char *const imported_loss_names[] = {"cross-entropy", "grpo", NULL};

const Family *find_family(const Json *config, Error *error) {
    static const Family *const families[] = {&gpt2_family, &llama_family, &qwen2_family, &opt_family};
    const char *types[COUNT_OF(families) + 1] = {0};
    for (int i = 0; i < COUNT_OF(families); i++) types[i] = families[i]->model_type;
    const Json *type = json_require(config, "model_type", "a Hugging Face config", error);
    int which;
    return type && json_expect_word(type, types, "for import, 'model_type'", &which, error) ? families[which]
                                                                                            : NULL;
}

static void choose_head(Importer *im, const Family *family, const CheckpointFacts *facts) {
    bool tied = flag(im, "tie_word_embeddings", family->tied);
    if (facts->head == (tied ? HEAD_DISTINCT : HEAD_ABSENT))
        error_set_at(im->error, im->config->pos,
                     "tie_word_embeddings is %s, but the checkpoint has %s; correct the config",
                     tied ? "true" : "false",
                     tied ? "an lm_head.weight that differs from the embedding" : "no lm_head.weight");
    const char *table = tied && facts->head == HEAD_ALONE
                            ? "lm_head"
                            : arena_format(&im->arena, "%s%s", facts->prefix, family->table);
    fill(im, "table", table);

    JsonTree *head = json_new_object();
    json_add_string(head, "op", tied ? "linear" : "Linear");
    JsonTree *operands = json_add_list(head, "in");
    json_add_string(operands, NULL, "x");
    if (tied) {
        json_add_string(operands, NULL, arena_format(&im->arena, "%s.weight", table));
    } else {
        json_add_string(head, "name", "lm_head");
        json_add_string(head, "Out", "V");
        json_add_bool(head, "bias", false);
        json_add_string(head, "std", "std");
    }
    fill_members(im, "head", head);
}

static void choose_stop_tokens(Importer *im, const CheckpointFacts *facts) {
    const Json *stop = json_get(facts->generation_config, "eos_token_id");
    if (!stop) stop = json_get(im->config, "eos_token_id");
    bool several = stop && stop->kind == JSON_ARRAY;
    JsonTree *list = json_new_list();
    for (int i = 0; stop && i < (several ? stop->count : 1); i++) {
        int64_t token;
        if (json_count(several ? &stop->items[i] : stop, &token) && token <= INT32_MAX)
            json_add_integer(list, NULL, token);
    }
    fill_members(im, "stop", list);
}

static bool is_among(const char *patterns, const char *key, Arena *arena) {
    for (size_t length; *patterns; patterns += length + (patterns[length] != '\0')) {
        length = strcspn(patterns, " ");
        if (!fnmatch(arena_substring(arena, patterns, length), key, 0)) return true;
    }
    return false;
}

static bool is_set(const Json *value) { return value->string || value->count || value->number != 0; }

static void review_unread_settings(Importer *im, Sink warnings) {
    static const char features[] =
        "add_cross_attention is_encoder_decoder pruned_heads quantization_config compression_config auto_map "
        "sliding_window attention_chunk_size *softcapping partial_rotary_factor rope_interleave* "
        "no_rope_layer* use_mrope "
        "alibi use_qk_norm qk_layernorm clip_qkv *_multiplier logit*_scal* num_*experts* layerdrop "
        "activation_dropout "
        "dual_chunk_attention_config use_bidirectional_attention";
    static const char harmless[] =
        "model_type tie_word_embeddings _* *_version transformers* *dtype *_token_id use_cache "
        "is_llama_config pretraining_tp is_decoder "
        "max_position_embeddings n_ctx summary_* task_specific_params "
        "reorder_and_upcast_attn gradient_checkpointing "
        "id2label label2id prefix return_dict* output_* chunk_size_feed_forward "
        "tokenizer_class do_sample early_stopping "
        "m??_length max_sequence_length num_beam* num_return_sequences top_? "
        "typical_p temperature *_penalty *ngram_size";
    for (const Json *value = im->config->items; value < END_OF(*im->config); value++) {
        bool whole_rotation = !strcmp(value->key, "partial_rotary_factor") && value->number == 1;
        if (!is_set(value) || whole_rotation || map_get(&im->read, value->key) ||
            is_among(harmless, value->key, &im->arena))
            continue;
        if (is_among(features, value->key, &im->arena))
            refuse_setting(im, value);
        else
            sink_printf(warnings, "the config's '%s' means nothing to a %s model, in tpcc or in transformers",
                        value->key, json_get_string(im->config, "model_type"));
    }
}

static const char *template_text(Importer *im, const char *name) {
    Bytes text = embedded_find(arena_format(&im->arena, "import/%s.in", name))->contents;
    return arena_substring(&im->arena, text.data, text.length - 1); // without its last newline
}

// A loss's template has the parts of a model file that depend on it, each after a line with its blank's name.
static void choose_loss(Importer *im, ImportedLoss loss) {
    for (const char *part = template_text(im, imported_loss_names[loss]), *end; part;
         part = end ? end + 1 : NULL) {
        size_t heading = strcspn(part, "\n");
        const char *body = part + heading + 1;
        end = strstr(body, "\n#");
        fill(im, arena_substring(&im->arena, part + 2, heading - 2),
             arena_substring(&im->arena, body, end ? (size_t)(end - body) : strlen(body)));
    }
}

bool import_config(const Json *config, const Family *family, const CheckpointFacts *facts, ImportedLoss loss,
                   Text *model, Sink warnings, Error *error) {
    Importer im = {.config = config, .error = error};
    const Json *listed = setting(&im, "architectures", JSON_ARRAY);
    if (!listed || !listed->count ||
        json_expect_word(listed->items, family->architectures, "for import, the architecture", &(int){0},
                         error))
        family->read_config(&im);
    if (!error->status) review_unread_settings(&im, warnings);
    choose_head(&im, family, facts);
    choose_stop_tokens(&im, facts);
    choose_loss(&im, loss);
    fill(&im, "name", family->model_type);
    fill(&im, "prefix", facts->prefix);
    if (!error->status) {
        expand_template(model, template_text(&im, family->template), &im.blanks);
        text_put(model, "\n");
    }
    arena_free(&im.arena);
    return !error->status;
}
