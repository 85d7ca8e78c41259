// GPT-2. The fallbacks are GPT2Config's defaults.
#include <math.h>

#include "frontend/import/importer.h"

// transformers also accepts the generic name `alias`, and lets it win.
static double copy_either(Importer *im, const char *key, const char *alias, double fallback) {
    return fill_number(im, key, copy_size(im, alias, copy_size(im, key, fallback)));
}

static void read_config(Importer *im) {
    double width = copy_either(im, "n_embd", "hidden_size", 768);
    require_multiple(im, width, "width", copy_either(im, "n_head", "num_attention_heads", 12), "heads");
    copy_size(im, "n_inner", 4 * width);
    copy_size(im, "vocab_size", 50257);
    copy_either(im, "n_layer", "num_hidden_layers", 12);
    fill_number(im, "T", fmin(copy_either(im, "n_positions", "max_position_embeddings", 1024), 128));
    copy_number(im, "layer_norm_epsilon", 1e-5);
    copy_number(im, "initializer_range", 0.02);
    copy_number(im, "embd_pdrop", 0.1);
    copy_number(im, "attn_pdrop", 0.1);
    copy_number(im, "resid_pdrop", 0.1);
    choose_activation(im, "activation_function", "gelu_new");
    fill(im, "scale",
         arena_format(&im->arena, "1%s%s", flag(im, "scale_attn_weights", true) ? "/sqrt(D/H)" : "",
                      flag(im, "scale_attn_by_inverse_layer_idx", false) ? "/(layer+1)" : ""));
}

const Family gpt2_family = {"gpt2", "gpt2.json", {"GPT2LMHeadModel", "GPT2Model"}, "transformer.", "wte",
                            true,   read_config};
