#!/usr/bin/env python3
"""Hold `tpcc import` against small random checkpoints from transformers, one for each kind of config.

import_variants.py [NAME...]
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
import transformers

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "python"))
from compare_transformers import TPCC, Setup, compare_generation, compare_gradients, conclude, load_model

SIZES = {
    "vocab_size": 67,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 60,
}
LLAMA = {"model_type": "llama", "intermediate_size": 40}
QWEN2 = {"model_type": "qwen2", "intermediate_size": 40, "num_key_value_heads": 2}
OPT = {"model_type": "opt", "ffn_dim": 40}
LLAMA3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 48,
}

# Each has a config as it would be spelled in a file, and how to save the weights.
VARIANTS = {
    "llama2": (LLAMA | {"pad_token_id": 0}, {"dtype": torch.float16}),
    "llama-grouped-tied": (
        LLAMA | {"num_key_value_heads": 2, "tie_word_embeddings": True, "head_dim": 6, "rope_theta": 500.0},
        {"dtype": torch.bfloat16, "shard": "10KB"},
    ),
    "llama-biases": (
        LLAMA | {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 1, "hidden_act": "gelu"},
        {},
    ),
    "linear-rope-old": (LLAMA | {"rope_theta": 500.0, "rope_scaling": {"type": "linear", "factor": 3.0}}, {}),
    "linear-rope-new": (
        LLAMA | {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 500.0}},
        {},
    ),
    "llama3-rope-old": (LLAMA | {"rope_theta": 500.0, "rope_scaling": {"rope_type": "llama3"} | LLAMA3}, {}),
    "llama3-rope-new": (
        LLAMA | {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0} | LLAMA3},
        {},
    ),
    "qwen2": (
        QWEN2 | {"sliding_window": 8, "use_sliding_window": False, "max_window_layers": 1},
        {"shard": "10KB"},
    ),
    "qwen2-tied": (
        QWEN2 | {"tie_word_embeddings": True, "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
        {"dtype": torch.bfloat16},
    ),
    "opt": (OPT, {"dtype": torch.float16}),
    "opt-350m-layout": (OPT | {"do_layer_norm_before": False, "word_embed_proj_dim": 16}, {"headless": True}),
    "opt-no-final-norm": (
        OPT | {"_remove_final_layer_norm": True, "tie_word_embeddings": False},
        {"shard": "10KB"},
    ),
    "opt-bare": (
        OPT | {"enable_bias": False, "layer_norm_elementwise_affine": False, "activation_function": "gelu"},
        {},
    ),
}


def save_checkpoint(folder, config, dtype=torch.float32, shard="1GB", headless=False):
    text = json.dumps(SIZES | config)
    (folder / "config.json").write_text(text)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    for name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, mean=float(name.endswith("norm.weight")), std=0.25)
    (model.model if headless else model).to(dtype).save_pretrained(folder, max_shard_size=shard)
    if "rope_scaling" in config or "rope_theta" in config:  # transformers saves only the new spelling
        (folder / "config.json").write_text(text)


def main():
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    results = []
    for name in sys.argv[1:] or VARIANTS:
        print(name, flush=True)
        torch.manual_seed(0)
        tokens = torch.randint(SIZES["vocab_size"], (2, 4, 24))
        tokens[0, 0, 3:5] = torch.tensor([0, 1])  # the padding tokens
        with tempfile.TemporaryDirectory() as weights, tempfile.TemporaryDirectory() as scratch:
            save_checkpoint(Path(weights), VARIANTS[name][0], **VARIANTS[name][1])
            setup = Setup(TPCC, Path(weights), Path(scratch), {"input_ids": tokens[0], "targets": tokens[1]})
            model = load_model(Path(weights))
            results += compare_gradients(setup, model, with_f32=False) + compare_generation(setup, model)
    return conclude(results)


if __name__ == "__main__":
    sys.exit(main())
