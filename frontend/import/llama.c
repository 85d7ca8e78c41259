// Llama, and Qwen2, which differs in its biases. The fallbacks are the defaults of their config classes.
#include <math.h>
#include <string.h>

#include "frontend/import/importer.h"

enum { LARGEST_HEAD = 1 << 12 };

// Older configs have rope_theta beside rope_scaling, and newer ones have everything under rope_parameters.
static const Json *rope_setting(Importer *im, const char *key, JsonKind kind) {
    const Json *found = NULL, *const places[] = {im->config, setting(im, "rope_parameters", JSON_OBJECT),
                                                 setting(im, "rope_scaling", JSON_OBJECT)};
    for (int i = 0; i < COUNT_OF(places); i++)
        if (setting_in(im, places[i], key, kind)) found = json_get(places[i], key);
    return found;
}

// A fallback of 0 means that it is required.
static double rope_number(Importer *im, const char *key, double fallback) {
    const Json *value = rope_setting(im, key, JSON_NUMBER);
    double number = value ? value->number : fallback;
    if (number <= 0)
        error_set_at(im->error, (value ? value : im->config)->pos, "rope needs a positive '%s'", key);
    return number;
}

static void refuse_other_rope_settings(Importer *im, const char *key) {
    static const char *const known[] = {"rope_theta",
                                        "rope_type",
                                        "type",
                                        "factor",
                                        "low_freq_factor",
                                        "high_freq_factor",
                                        "original_max_position_embeddings",
                                        "partial_rotary_factor",
                                        NULL};
    const Json *object = setting(im, key, JSON_OBJECT);
    for (int i = 0; object && i < object->count; i++)
        if (object->items[i].kind != JSON_NULL && word_index(known, object->items[i].key) < 0)
            refuse_setting(im, &object->items[i]);
}

// Llama 3 slows the pairs that turn few times in its first context, keeps those that turn often, and blends
// the rest.
static double kept_share(Importer *im, double frequency, double positions) {
    double turns = rope_number(im, "original_max_position_embeddings", positions) * frequency / (2 * M_PI),
           low = rope_number(im, "low_freq_factor", 0), high = rope_number(im, "high_freq_factor", 0);
    return turns <= low ? 0 : turns >= high ? 1 : (turns - low) / (high - low);
}

static void choose_rope(Importer *im, double size, double positions) {
    enum { PLAIN, LINEAR, LLAMA3 };
    static const char *const kinds[] = {"default", "linear", "llama3", NULL};
    const Json *named = rope_setting(im, "rope_type", JSON_STRING),
               *share = rope_setting(im, "partial_rotary_factor", JSON_NUMBER);
    int kind = PLAIN;
    if (!named) named = rope_setting(im, "type", JSON_STRING);
    if (named && !json_expect_word(named, kinds, "for import, the type of rope scaling", &kind, im->error))
        return;
    if (share && share->number != 1) refuse_setting(im, share);
    if (fmod(size, 2) != 0 || size > LARGEST_HEAD)
        error_set_at(im->error, im->config->pos, "rope needs an even head size of at most %d, not %g",
                     LARGEST_HEAD, size);
    refuse_other_rope_settings(im, "rope_parameters");
    refuse_other_rope_settings(im, "rope_scaling");
    double theta = rope_number(im, "rope_theta", 10000);
    JsonTree *rope = json_new_object();
    if (kind == PLAIN) {
        json_add_double(rope, "theta", theta);
    } else {
        json_add_string(
            rope, "comment",
            arena_format(&im->arena, "theta %s, with %s scaling", phrase_double(theta).text, kinds[kind]));
        JsonTree *frequencies = json_add_list(rope, "frequencies");
        for (int j = 0; 2 * j < size && !im->error->status; j++) {
            double frequency = pow(theta, -2 * j / size);
            double kept = kind == LLAMA3 ? kept_share(im, frequency, positions) : 0;
            json_add_f32(frequencies, NULL, frequency * (kept + (1 - kept) / rope_number(im, "factor", 0)));
        }
    }
    fill_members(im, "rope", rope);
}

static void read_shared(Importer *im, double vocabulary, double inner, double key_heads, double positions) {
    double width = copy_size(im, "hidden_size", 4096), heads = copy_size(im, "num_attention_heads", 32);
    if (!setting(im, "head_dim", JSON_NUMBER)) require_multiple(im, width, "width", heads, "heads");
    require_multiple(
        im, heads, "number of heads",
        copy_size(im, "num_key_value_heads",
                  key_heads == 0 || json_get(im->config, "num_key_value_heads") ? heads : key_heads),
        "key heads");
    copy_size(im, "intermediate_size", inner);
    copy_padding(im, copy_size(im, "vocab_size", vocabulary), -1);
    copy_number(im, "rms_norm_eps", 1e-6);
    copy_number(im, "initializer_range", 0.02);
    copy_number(im, "attention_dropout", 0);
    choose_activation(im, "hidden_act", "silu");
    positions = copy_size(im, "max_position_embeddings", positions);
    fill_number(im, "T", fmin(positions, 128));
    choose_rope(im, copy_size(im, "head_dim", width / heads), positions);
    const Json *kinds = setting(im, "layer_types", JSON_ARRAY);
    for (int i = 0; kinds && i < kinds->count; i++)
        if (!json_expect_word(&kinds->items[i], (const char *const[]){"full_attention", NULL},
                              "for import, each of 'layer_types'", &(int){0}, im->error))
            return;
}

static void read_llama(Importer *im) {
    copy_size(im, "num_hidden_layers", 32);
    fill_number(im, "out_bias", copy_flag(im, "attention_bias", false));
    copy_flag(im, "mlp_bias", false);
    read_shared(im, 32000, 11008, 0, 2048);
}

// Its configs name a window whether or not any layer uses it.
static void read_qwen2(Importer *im) {
    bool has_window = setting(im, "sliding_window", JSON_NUMBER) || !json_get(im->config, "sliding_window"),
         has_late_layers = copy_number(im, "max_window_layers", 28) < copy_size(im, "num_hidden_layers", 32);
    if (flag(im, "use_sliding_window", false) && has_window && has_late_layers)
        refuse_setting(im, json_get(im->config, "use_sliding_window"));
    fill_number(im, "attention_bias", 1);
    fill_number(im, "out_bias", 0);
    fill_number(im, "mlp_bias", 0);
    read_shared(im, 151936, 22016, 32, 32768);
}

const Family llama_family = {
    "llama", "llama.json", {"LlamaForCausalLM", "LlamaModel"}, "model.", "embed_tokens", false, read_llama};
const Family qwen2_family = {
    "qwen2", "llama.json", {"Qwen2ForCausalLM", "Qwen2Model"}, "model.", "embed_tokens", false, read_qwen2};
