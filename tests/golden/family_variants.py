"""Configs for import_variants.py, as files would spell them, each with how to save and check it."""

import torch

SIZES = {
    "vocab_size": 67,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 60,
}
ODD = {
    "hidden_size": 36,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "intermediate_size": 41,
    "pad_token_id": 1,
}
LLAMA = {"model_type": "llama", "intermediate_size": 40}
QWEN2 = {"model_type": "qwen2", "intermediate_size": 40, "num_key_value_heads": 2}
OPT = {"model_type": "opt", "ffn_dim": 40}
PHI3 = ODD | {"model_type": "phi3"}
GEMMA = ODD | {"head_dim": 10, "sliding_window": 5, "num_hidden_layers": 3}
GEMMA2 = GEMMA | {"model_type": "gemma2", "query_pre_attn_scalar": 7}
GEMMA3 = GEMMA | {"model_type": "gemma3_text", "query_pre_attn_scalar": 7, "sliding_window_pattern": 2}
FULL, SLIDING = "full_attention", "sliding_attention"
GEMMA4 = GEMMA | {
    "model_type": "gemma4_text",
    "global_head_dim": 16,
    "vocab_size_per_layer_input": 67,
    "hidden_size_per_layer_input": 7,
}
LLAMA3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 48,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 15, "rope_theta": 50.0}
VISION = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 8,
    "patch_size": 2,
}
EXPERTS = ODD | {"num_local_experts": 5, "num_experts_per_tok": 2}
DEEPSEEK = ODD | {
    "model_type": "deepseek_v3",
    "num_key_value_heads": 6,
    "q_lora_rank": 11,
    "kv_lora_rank": 9,
    "qk_nope_head_dim": 5,
    "qk_rope_head_dim": 4,
    "v_head_dim": 7,
    "n_routed_experts": 9,
    "n_group": 3,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 13,
    "first_k_dense_replace": 1,
}
QWEN3_5 = ODD | {
    "model_type": "qwen3_5_text",
    "head_dim": 16,
    "layer_types": ["linear_attention", FULL],
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 7,
    "linear_value_head_dim": 5,
}
LFM2 = ODD | {"model_type": "lfm2", "block_multiple_of": 7}
MAMBA2 = {"model_type": "mamba2", "hidden_size": 21, "num_heads": 6, "head_dim": 7, "state_size": 5}
HALF, BRAIN = {"dtype": torch.float16}, {"dtype": torch.bfloat16}
OLD = {"as_written": True}  # transformers saves only its newest spelling
# Also packed on a mesh, trained and merged.
THOROUGH = {"thorough": True}
CHUNKS = {"stretch": 6}  # rows and documents that end inside a recurrence's chunks


def longrope(first_context, pairs, **more):
    factors = {
        "short_factor": [1 + i / 4 for i in range(pairs)],
        "long_factor": [2.0 + i for i in range(pairs)],
    }
    return PHI3 | {
        "original_max_position_embeddings": first_context,
        "rope_scaling": {"type": "longrope"} | factors | more,
    }


def multimodal(kind, text, **more):
    return {"model_type": kind, "text_config": SIZES | text, "vision_config": VISION} | more


def classifier(config, classes, **more):
    return config | {"num_labels": classes} | more, {"classifies": True}


VARIANTS = {
    "gpt2": ({"model_type": "gpt2", "scale_attn_by_inverse_layer_idx": True, "n_inner": 41}, THOROUGH),
    "llama2": (LLAMA | {"pad_token_id": 0}, HALF),
    "llama-grouped-tied": (
        LLAMA | {"num_key_value_heads": 2, "tie_word_embeddings": True, "head_dim": 6, "rope_theta": 500.0},
        BRAIN | OLD | {"shard": "10KB"},
    ),
    "llama-biases": (
        LLAMA | {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 1, "hidden_act": "gelu"},
        {},
    ),
    "linear-rope-old": (
        LLAMA | {"rope_theta": 500.0, "rope_scaling": {"type": "linear", "factor": 3.0}},
        OLD,
    ),
    "linear-rope-new": (
        LLAMA | {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 500.0}},
        {},
    ),
    "llama3-rope-old": (LLAMA | {"rope_theta": 500.0, "rope_scaling": {"rope_type": "llama3"} | LLAMA3}, OLD),
    "llama3-rope-new": (
        LLAMA | {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0} | LLAMA3},
        {},
    ),
    "yarn": (LLAMA | {"rope_parameters": YARN | {"beta_fast": 2}}, {}),
    "yarn-untruncated": (
        LLAMA | {"rope_parameters": YARN | {"truncate": False, "mscale": 2.0, "mscale_all_dim": 0.5}},
        {},
    ),
    "yarn-over-parameters": (
        LLAMA
        | {
            "rope_parameters": {"rope_type": "default", "rope_theta": 9.0},
            "rope_scaling": {k: v for k, v in YARN.items() if k != "rope_theta"},
        },
        OLD,
    ),
    "qwen2": (
        QWEN2 | {"sliding_window": 8, "use_sliding_window": False, "max_window_layers": 1},
        {"shard": "10KB"},
    ),
    "qwen2-tied": (
        QWEN2 | {"tie_word_embeddings": True, "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
        BRAIN,
    ),
    "qwen2-window": (QWEN2 | {"sliding_window": 8, "use_sliding_window": True, "max_window_layers": 1}, OLD),
    "qwen3": (ODD | {"model_type": "qwen3", "head_dim": 10, "tie_word_embeddings": True}, BRAIN | THOROUGH),
    "qwen3-window-yarn": (
        ODD
        | {
            "model_type": "qwen3",
            "head_dim": 8,
            "attention_bias": True,
            "use_sliding_window": True,
            "sliding_window": 6,
            "layer_types": [SLIDING, FULL],
            "rope_parameters": YARN | {"attention_factor": 1.3},
        },
        {},
    ),
    "mistral": (ODD | {"model_type": "mistral", "sliding_window": 7}, THOROUGH),
    "mistral-no-window": (ODD | {"model_type": "mistral", "sliding_window": None, "head_dim": 4}, {}),
    "gemma2": (GEMMA2 | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.5}, THOROUGH),
    "gemma2-no-caps": (
        GEMMA2 | {"attn_logit_softcapping": None, "final_logit_softcapping": None, "attention_bias": True},
        OLD,
    ),
    "gemma3": (GEMMA3 | {"final_logit_softcapping": 3.0, "attn_logit_softcapping": 1.0}, THOROUGH),
    "gemma3-old": (
        GEMMA3
        | {
            "rope_theta": 900.0,
            "rope_local_base_freq": 20.0,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
        OLD,
    ),
    "gemma3-multimodal": (multimodal("gemma3", GEMMA3, mm_tokens_per_image=4), THOROUGH),
    "gemma4": (
        GEMMA4
        | {
            "num_hidden_layers": 5,
            "layer_types": [SLIDING, FULL, SLIDING, SLIDING, FULL],
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "final_logit_softcapping": 3.0,
        },
        THOROUGH,
    ),
    "gemma4-k-is-v": (
        GEMMA4
        | {
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "hidden_size_per_layer_input": 0,
            "attention_bias": True,
        },
        {},
    ),
    "gemma4-old": (GEMMA4 | {"num_global_key_value_heads": 1, "tie_word_embeddings": False}, OLD),
    "gemma4-multimodal": (
        multimodal("gemma4", GEMMA4 | {"use_bidirectional_attention": "vision"}, vision_config=None),
        {},
    ),
    "llava": (multimodal("llava", LLAMA, vision_config=VISION | {"model_type": "clip_vision_model"}), {}),
    "mistral3": (
        multimodal(
            "mistral3",
            ODD | {"model_type": "mistral", "head_dim": 8},
            vision_config=VISION | {"model_type": "pixtral", "head_dim": 4},
        ),
        OLD,
    ),
    "phi3": (PHI3 | {"sliding_window": 9}, {}),
    "phi3-partial-long": (longrope(12, 2) | {"partial_rotary_factor": 0.75}, OLD | THOROUGH),
    "phi3-short": (longrope(30, 3, factor=3.0), {}),
    "smollm3": (
        ODD | {"model_type": "smollm3", "no_rope_layer_interval": 2, "bos_token_id": 2, "eos_token_id": 3},
        THOROUGH,
    ),
    "smollm3-window": (
        ODD
        | {
            "model_type": "smollm3",
            "no_rope_layers": [0, 1],
            "use_sliding_window": True,
            "sliding_window": 4,
            "mlp_bias": True,
        },
        OLD,
    ),
    "olmo2": (ODD | {"model_type": "olmo2", "attention_bias": True}, THOROUGH),
    "granite": (
        ODD
        | {
            "model_type": "granite",
            "embedding_multiplier": 3,
            "attention_multiplier": 0.3,
            "residual_multiplier": 0.6,
            "logits_scaling": 2.5,
            "mlp_bias": True,
        },
        THOROUGH,
    ),
    "mixtral": (EXPERTS | {"model_type": "mixtral", "sliding_window": 9}, THOROUGH | {"shard": "40KB"}),
    "qwen3-moe": (
        EXPERTS
        | {"model_type": "qwen3_moe", "head_dim": 10, "moe_intermediate_size": 13, "mlp_only_layers": [0]},
        BRAIN | THOROUGH,
    ),
    "gpt-oss": (
        EXPERTS | {"model_type": "gpt_oss", "head_dim": 10, "sliding_window": 5, "swiglu_limit": 1.5},
        THOROUGH,
    ),
    "deepseek": (
        DEEPSEEK | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}},
        THOROUGH,
    ),
    "deepseek-plain": (
        DEEPSEEK
        | {
            "q_lora_rank": None,
            "rope_interleave": False,
            "norm_topk_prob": False,
            "n_shared_experts": 2,
            "attention_bias": True,
        },
        {"stacked": True},
    ),
    "qwen3.5": (QWEN3_5, CHUNKS | THOROUGH),
    "qwen3.5-multimodal": (
        multimodal(
            "qwen3_5",
            QWEN3_5,
            vision_config={
                "depth": 1,
                "hidden_size": 8,
                "intermediate_size": 8,
                "num_heads": 2,
                "out_hidden_size": 36,
            },
        ),
        {},
    ),
    "lfm2": (LFM2 | {"full_attn_idxs": [1], "block_ff_dim": 50, "conv_bias": True}, OLD | THOROUGH),
    "mamba2": (MAMBA2 | {"n_groups": 3, "chunk_size": 16, "use_bias": True}, CHUNKS | THOROUGH),
    "opt": (OPT, HALF | THOROUGH),
    "opt-350m-layout": (OPT | {"do_layer_norm_before": False, "word_embed_proj_dim": 16}, {"headless": True}),
    "opt-no-final-norm": (
        OPT | {"_remove_final_layer_norm": True, "tie_word_embeddings": False},
        {"shard": "10KB"},
    ),
    "opt-bare": (
        OPT | {"enable_bias": False, "layer_norm_elementwise_affine": False, "activation_function": "gelu"},
        {},
    ),
    "qwen3-classifier": classifier(ODD | {"model_type": "qwen3", "head_dim": 4}, 3),
    "gemma2-reward": classifier(GEMMA2, 1),
    "gpt2-multi-label": classifier(
        {"model_type": "gpt2", "pad_token_id": 1}, 3, problem_type="multi_label_classification"
    ),
    "opt-regression": classifier(OPT, 2, problem_type="regression"),
}
