// OPT, with its norms before or after each branch, and with or without a narrower embedding. The fallbacks
// are OPTConfig's defaults.
#include <math.h>

#include "frontend/import/importer.h"

static void read_config(Importer *im) {
    double width = copy_size(im, "hidden_size", 768);
    require_multiple(im, width, "width", copy_size(im, "num_attention_heads", 12), "heads");
    copy_size(im, "word_embed_proj_dim", width);
    copy_size(im, "ffn_dim", 3072);
    copy_size(im, "num_hidden_layers", 12);
    copy_padding(im, copy_size(im, "vocab_size", 50272), 1);
    fill_number(im, "T", fmin(copy_size(im, "max_position_embeddings", 2048), 128));
    copy_number(im, "dropout", 0.1);
    copy_number(im, "attention_dropout", 0);
    copy_number(im, "init_std", 0.02);
    copy_flag(im, "enable_bias", true);
    copy_flag(im, "layer_norm_elementwise_affine", true);
    bool before = copy_flag(im, "do_layer_norm_before", true),
         removed = flag(im, "_remove_final_layer_norm", false);
    fill_number(im, "final_norm", before && !removed);
    choose_activation(im, "activation_function", "relu");
}

const Family opt_family = {
    "opt", "opt.json", {"OPTForCausalLM", "OPTModel"}, "model.", "decoder.embed_tokens", true, read_config};
