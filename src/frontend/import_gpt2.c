#include "frontend/import_gpt2.h"

#include <math.h>
#include <string.h>

#include "base/embedded.h"
#include "base/map.h"

typedef struct {
    Arena arena;
    const Json *config;
    Error *error;
    Map blanks; // the template's, by name
} Importer;

static void fill(Importer *im, const char *blank, const char *text) {
    map_put(&im->arena, &im->blanks, blank, (void *)text);
}

// NULL for an absent or null key, and after an error.
static const Json *setting(Importer *im, const char *key, JsonKind kind) {
    const Json *value = json_get(im->config, key);
    return value && value->kind != JSON_NULL &&
                   json_expect(value, kind, arena_format(&im->arena, "'%s'", key), im->error)
               ? value
               : NULL;
}

static bool flag(Importer *im, const char *key, bool fallback) {
    const Json *value = setting(im, key, JSON_BOOL);
    return value ? value->number != 0 : fallback;
}

static double fill_number(Importer *im, const char *blank, double number) {
    Text text = {0};
    text_json_number(&text, number);
    fill(im, blank, text_finish(&text, &im->arena).data);
    return number;
}

// transformers also accepts the generic name `alias`, and lets it win.
static double copy_size(Importer *im, const char *key, const char *alias, double fallback) {
    const Json *value = setting(im, json_get(im->config, alias) ? alias : key, JSON_NUMBER);
    int64_t size;
    if (value && (!json_count(value, &size) || !size))
        error_set_at(im->error, value->pos, "'%s' must be a positive whole number", value->key);
    return fill_number(im, key, value ? value->number : fallback);
}

// The fallbacks are GPT2Config's defaults.
static void copy_numbers(Importer *im) {
    static const struct {
        const char *key;
        double fallback;
    } reals[] = {{"layer_norm_epsilon", 1e-5},
                 {"initializer_range", 0.02},
                 {"embd_pdrop", 0.1},
                 {"attn_pdrop", 0.1},
                 {"resid_pdrop", 0.1}};
    for (int i = 0; i < COUNT_OF(reals); i++) {
        const Json *value = setting(im, reals[i].key, JSON_NUMBER);
        fill_number(im, reals[i].key, value ? value->number : reals[i].fallback);
    }
    double width = copy_size(im, "n_embd", "hidden_size", 768),
           heads = copy_size(im, "n_head", "num_attention_heads", 12);
    if (fmod(width, heads) != 0)
        error_set_at(im->error, im->config->pos, "the width %g is not a multiple of the %g heads", width,
                     heads);
    copy_size(im, "n_inner", "n_inner", 4 * width);
    copy_size(im, "n_layer", "num_hidden_layers", 12);
    copy_size(im, "vocab_size", "vocab_size", 50257);
    fill_number(im, "T", fmin(copy_size(im, "n_positions", "max_position_embeddings", 1024), 128));
}

static void choose_activation(Importer *im) {
    static const char *const names[] = {"gelu_new", "gelu_fast", "gelu_pytorch_tanh", "gelu", "relu", "silu",
                                        "swish",    "tanh",      "sigmoid",           NULL};
    static const char *const ops[] = {"gelu", "gelu", "gelu", "gelu",   "relu",
                                      "silu", "silu", "tanh", "sigmoid"};
    enum { TANH_FORMS = 3 };
    const Json *value = setting(im, "activation_function", JSON_STRING);
    int index = 0;
    if (value && !json_expect_word(value, names, "'activation_function'", &index, im->error)) return;
    fill(im, "activation", arena_format(&im->arena, "\"%s\"", ops[index]));
    fill(im, "approximate", index < TANH_FORMS ? ", \"approximate\": \"tanh\"" : "");
}

static void choose_head(Importer *im, const CheckpointFacts *facts) {
    bool tied = flag(im, "tie_word_embeddings", true);
    if (facts->head == (tied ? HEAD_DISTINCT : HEAD_ABSENT))
        error_set_at(im->error, im->config->pos,
                     "tie_word_embeddings is %s, but the checkpoint has %s; correct the config",
                     tied ? "true" : "false",
                     tied ? "an lm_head.weight that differs from the embedding" : "no lm_head.weight");
    fill(im, "head",
         tied ? arena_format(&im->arena, "\"op\": \"linear\", \"in\": [\"x\", \"%swte.weight\"]",
                             facts->prefix)
              : "\"op\": \"Linear\", \"name\": \"lm_head\", \"in\": [\"x\"], \"Out\": \"V\", \"bias\": "
                "false, \"std\": \"std\"");
}

static void refuse_unsupported(Importer *im) {
    static const char *const architectures[] = {"GPT2LMHeadModel", "GPT2Model", NULL};
    const Json *listed = setting(im, "architectures", JSON_ARRAY),
               *pruned = json_get(im->config, "pruned_heads");
    int which;
    if (listed && listed->count &&
        !json_expect_word(listed->items, architectures, "for import, the architecture", &which, im->error))
        return;
    const char *feature = flag(im, "add_cross_attention", false)            ? "add_cross_attention"
                          : pruned && pruned->count                         ? "pruned_heads"
                          : setting(im, "quantization_config", JSON_OBJECT) ? "quantization_config"
                                                                            : NULL;
    if (feature)
        error_set_at(im->error, json_get(im->config, feature)->key_pos, "tpcc does not implement '%s'",
                     feature);
}

static void expand_template(Importer *im, const char *text, Text *out) {
    for (const char *blank; (blank = strstr(text, "${")); text = strchr(blank, '}') + 1) {
        text_append(out, text, (size_t)(blank - text));
        text_put(out, map_get(&im->blanks, arena_substring(&im->arena, blank + 2, strcspn(blank + 2, "}"))));
    }
    text_put(out, text);
}

bool import_gpt2(const Json *config, const CheckpointFacts *facts, Text *model, Error *error) {
    Importer im = {.config = config, .error = error};
    refuse_unsupported(&im);
    copy_numbers(&im);
    choose_activation(&im);
    choose_head(&im, facts);
    fill(&im, "prefix", facts->prefix);
    fill(&im, "scale",
         arena_format(&im.arena, "1%s%s", flag(&im, "scale_attn_weights", true) ? "/sqrt(D/H)" : "",
                      flag(&im, "scale_attn_by_inverse_layer_idx", false) ? "/(layer+1)" : ""));
    if (!error->status) expand_template(&im, embedded_find("import/gpt2.json.in")->contents.data, model);
    arena_free(&im.arena);
    return !error->status;
}
