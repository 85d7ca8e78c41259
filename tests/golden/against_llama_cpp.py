#!/usr/bin/env python3
"""Hold `tpcc export --format gguf` against llama.cpp, whose llama-debug must be on the PATH.

On a small random checkpoint of each family, llama.cpp must find the same ids in text of many scripts,
and give tpcc's logits after them.
"""

import argparse
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import torch
import tpcc
import transformers
from family_variants import FULL, SLIDING, VARIANTS, YARN
from import_variants import save_checkpoint
from made_tokenizers import MIXED, SIZE, save_tokenizer
from tpcc.deploy import command as export

# llama.cpp takes GELU from a table of halves.
LIMITS = {"f32": 1.5e-3, "f16": 1e-2, "bf16": 5e-2, "q8_0": 0.1, "q4_0": 0.1}
LONG = {"max_position_embeddings": 256}
WIDE = {"hidden_size": 64, "num_attention_heads": 4, "intermediate_size": 96}
FAMILIES = {
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": False}),
    "llama2": ("llama2", {}),
    "llama-grouped-tied": ("smollm", {}),
    "llama-biases": ("smollm", {"hidden_act": "silu"}),
    "linear-rope-old": ("llama2", {}),
    "llama3-rope-new": ("llama3", {}),
    "yarn": ("llama3", {}),
    "mistral-no-window": ("tekken", {}),
    "qwen2": ("qwen", {}),
    "qwen2-tied": ("qwen", {"rope_parameters": YARN}),
    "qwen3": ("qwen", {}),
    "gemma2": ("gemma", {}),
    "gemma3": ("gemma", {}),
    "gemma3-old": ("gemma", {}),
    "gemma3-multimodal": ("gemma", {}),
    "gemma4": (
        "gemma",
        {"vocab_size_per_layer_input": SIZE, "layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL]},
    ),
    "gemma4-k-is-v": ("gemma", {"attention_bias": False}),
    "phi3": ("llama2", {"sliding_window": None}),
    "phi3-partial-long": ("phi4", {}),
    "phi3-short": ("llama2", {"original_max_position_embeddings": 256, "max_position_embeddings": 512}),
    "smollm3": ("llama3", {"num_hidden_layers": 5, "no_rope_layer_interval": 4, "use_sliding_window": False}),
    "olmo2": ("olmo2", {"attention_bias": False}),
    "granite": ("smollm", {}),
}


def in_llama_cpp(file, scratch):
    """The text's ids, and the logits after the last."""
    (scratch / "text").write_bytes(MIXED.encode())
    command = [
        "llama-debug",
        "-m",
        file,
        "-bf",
        scratch / "text",
        "--no-escape",
        "-fa",
        "off",
        "-ctk",
        "f32",
        "-ctv",
        "f32",
    ]
    command += ["-c", "256", "-t", "1", "--no-warmup", "--save-logits", "--logits-output-dir", scratch]
    ran = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if ran.returncode:
        raise SystemExit(f"llama.cpp refuses {file}:\n{ran.stderr[-2000:]}")
    stem = scratch / f"llamacpp-{file.stem}"
    return np.fromfile(f"{stem}-tokens.bin", np.int32), np.fromfile(f"{stem}.bin", np.float32)


def compare(name, dtype, more, scratch):
    style, changes = FAMILIES[name]
    config, options = VARIANTS[name]
    own = {"vocab_size": SIZE, "bos_token_id": 1, "eos_token_id": 2} | LONG | changes | more
    config = config | ({"text_config": config["text_config"] | own} if "text_config" in config else own)
    folder = scratch / "model"
    ids = save_tokenizer(style, folder).encode(MIXED).ids
    save_checkpoint(folder, config, options)
    export.main([str(folder), "--format", "gguf", "--type", dtype, "-o", str(scratch / "m.gguf")])
    their_ids, theirs = in_llama_cpp(scratch / "m.gguf", scratch)
    with tpcc.compile(folder, quantize=dtype if dtype.startswith("q") else None, inference=True) as model:
        ours = model.run(input_ids=np.array([ids]), outputs="logits")["logits"][0, -1]
    error = np.linalg.norm(theirs - ours) / np.linalg.norm(ours)
    same_ids = their_ids.tolist() == ids
    passed = same_ids and error <= LIMITS[dtype]
    print(
        f"{'ok  ' if passed else 'FAIL'} {name} in {dtype}: {'the same' if same_ids else 'other'} ids, "
        f"logits within {error:.1e}"
    )
    return passed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(FAMILIES))
    names = parser.parse_args().names
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    cases = [(name, "f32", {}) for name in names]
    cases += [("llama2", dtype, WIDE) for dtype in list(LIMITS)[1:] if "llama2" in names]
    results = []
    for case in cases:
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as scratch:
            results.append(compare(*case, Path(scratch)))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
