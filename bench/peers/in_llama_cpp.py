"""llama.cpp as a peer: a GGUF file of the rounded weights that tpcc holds, and greedy decoding."""

import json
import time
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np
from safetensors.torch import load_file

FORMATS = {name: gguf.GGMLQuantizationType[name.upper()] for name in ("bf16", "q8_0", "q4_0")}


def with_neighbouring_pairs(weight: Any, heads: int) -> Any:
    """llama.cpp's rope turns neighbours, where transformers' turns a head's two halves."""
    return weight.reshape(heads, 2, -1, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)


def write_gguf(checkpoint: Path, quantize: str, path: Path) -> None:
    """From a Llama checkpoint. Every matrix takes the format, and there is no tokenizer."""
    config = json.loads((checkpoint / "config.json").read_text())
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("no_vocab")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in load_file(checkpoint / "model.safetensors").items():
        weight, layer = tensor.float().numpy(), name.split(".")[-2]
        if layer in heads:
            weight = with_neighbouring_pairs(weight, heads[layer])
        kind = FORMATS[quantize] if weight.ndim == 2 else gguf.GGMLQuantizationType.F32
        new_name = names.get_name(name, try_suffixes=(".weight",))
        writer.add_tensor(str(new_name), gguf.quantize(weight, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class Decoder:
    def __init__(self, path: Path, threads: int, flash: bool) -> None:
        # Read and not mapped, the weights can lie in huge pages.
        self.model = llama_cpp.Llama(
            str(path),
            n_threads=threads,
            n_threads_batch=threads,
            flash_attn=flash,
            use_mmap=False,
            verbose=False,
        )

    def greedy(self, prompt: list[int], count: int) -> tuple[list[int], float]:
        """The tokens, and the seconds that llama.cpp took, with the prompt and without Python."""
        context, seconds = self.model.ctx, 0.0
        tokens: list[int] = []
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), True)
        for _ in range(count):
            fresh = tokens[-1:] or prompt
            ids = (llama_cpp.llama_token * len(fresh))(*fresh)
            batch = llama_cpp.llama_batch_get_one(ids, len(fresh))
            start = time.perf_counter()
            if llama_cpp.llama_decode(context, batch):
                raise RuntimeError("llama.cpp could not decode")
            logits = llama_cpp.llama_get_logits_ith(context, -1)
            seconds += time.perf_counter() - start
            tokens.append(int(np.ctypeslib.as_array(logits, (self.model.n_vocab(),)).argmax()))
        return tokens, seconds
