"""Folders for transformers and for peft."""

import math
import os
import warnings
from pathlib import Path

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

from tpcc.conversations.vocabulary import as_json
from tpcc.errors import BadInputError
from tpcc.hub import INDEX, TOKENIZER_FILES, WEIGHTS
from tpcc.layouts import USUAL_LAYERS, as_published
from tpcc.pretrained import Pretrained, text_config, with_type
from tpcc.saving import CONFIG
from tpcc.session import Array, Arrays
from tpcc.stored import FLOATS, PEFT_WEIGHTS

TYPES = {"f32": "float32", "bf16": "bfloat16", "f16": "float16"}
MARK = {"format": "pt", "tpcc/export": "1"}  # transformers needs the first
SHARD_BYTES = 4 << 30  # one is in memory at a time
ALWAYS_F32 = "e_score_correction_bias"  # as in transformers, since rounding it changes the routing
PEFT_PREFIX = "base_model.model."


def rounded(name: str, values: Array, dtype: str) -> Array:
    if values.dtype.name not in FLOATS.values():
        return values
    with np.errstate(over="ignore"):
        result = values.astype(dtype, order="C", copy=False)
    if dtype == "float16" and np.count_nonzero(np.isinf(result)) > np.count_nonzero(np.isinf(values)):
        raise BadInputError(f"'{name}' has values that f16 cannot hold; use --type bf16")
    return result


def _save(tensors: Arrays, path: Path) -> None:
    """safetensors makes its files private, whatever the umask."""
    path.touch()
    mode = path.stat().st_mode
    save_file(tensors, path, MARK)
    os.chmod(path, mode)


def _write_tokenizer(model: Pretrained, folder: Path) -> None:
    files = {
        name: (model.folder / name).read_bytes()
        for name in (*TOKENIZER_FILES, "generation_config.json")
        if (model.folder / name).exists()
    }
    if "tokenizer.json" in files:
        files |= model.vocabulary.files()
    for name, contents in files.items():
        (folder / name).write_bytes(contents)


def _divide(model: Pretrained, dtype: str) -> list[list[str]]:
    shards: list[list[str]] = [[]]
    size = 0
    for name, tensor in model.weights.tensors.items():
        own = math.prod(tensor.shape) * np.dtype(dtype).itemsize
        if size and size + own > SHARD_BYTES:
            shards.append([])
            size = 0
        shards[-1].append(name)
        size += own
    return shards


def write_merged(model: Pretrained, dtype: str | None, folder: Path) -> None:
    dtype = dtype or model.base_type
    shards = _divide(model, dtype)
    places: dict[str, str] = {}
    total = 0
    for number, names in enumerate(shards, 1):
        file = WEIGHTS if len(shards) == 1 else f"model-{number:05}-of-{len(shards):05}.safetensors"
        tensors: Arrays = {}
        for name in names:
            values = rounded(
                name, model.weights.merged(name), "float32" if name.endswith(ALWAYS_F32) else dtype
            )
            tensors |= as_published(text_config(model.config).get("model_type", ""), name, values)
        _save(tensors, folder / file)
        places |= dict.fromkeys(tensors, file)
        total += sum(tensor.nbytes for tensor in tensors.values())
    if len(shards) > 1:
        (folder / INDEX).write_bytes(as_json({"metadata": {"total_size": total}, "weight_map": places}))
    (folder / CONFIG).write_bytes(as_json(with_type(model.config, dtype)))
    _write_tokenizer(model, folder)


def _name_in_memory(model: Pretrained, name: str) -> str:
    """peft's names are those of the model that transformers builds, and not always those that it saves."""
    if name.startswith("language_model."):
        return name.replace("language_model.model.", "model.language_model.").replace(
            "language_model.lm_head", "lm_head"
        )
    if name.startswith(("model.", "transformer.", "backbone.", "lm_head.", "score.")):
        return name
    return ("transformer." if model.config.get("model_type") == "gpt2" else "model.") + name


def _other_trained(model: Pretrained) -> list[str]:
    """A run that saved all its weights shows them only in its checkpoint: by notes, or by their state."""
    weights, checkpoint = model.weights, model.folder / "checkpoint.safetensors"
    own = [name for name in weights.tensors if name in weights.own]
    if weights.of_base:
        return own + [
            name
            for name, tensor in weights.of_base.items()
            if model.record and not tensor.file.parent.samefile(model.base)
        ]
    if not checkpoint.exists():
        warnings.warn(
            "only the adapters are written, since without a checkpoint nothing shows what else was trained",
            stacklevel=1,
        )
        return []
    with safe_open(checkpoint, "np") as file:
        kinds_and_names = [key.partition("/") for key in file.offset_keys()]
        notes = file.metadata() or {}
    have_state = {name for kind, _, name in kinds_and_names if kind != "param"}
    return [name for name in own if name in have_state or f"changes/{name}" in notes]


def _is_in_no_linear_layer(weight: str) -> bool:
    """peft adapts experts and routers as parameters."""
    return ".experts." in weight or weight.endswith((".mlp.gate.weight", ".mlp.router.weight"))


def _wrapper_of(weight: str, parameters: list[str]) -> str:
    """peft wraps a module once for each parameter, the last outermost."""
    module, _, own = weight.rpartition(".")
    first, last = USUAL_LAYERS
    return f"{module}.base_layer" if own == first and f"{module}.{last}" in parameters else module


def write_peft(model: Pretrained, dtype: str | None, folder: Path) -> None:
    weights = model.weights
    if not weights.adapters:
        raise BadInputError(f"{model.name} has no adapters; use --format hf, or tune with --lora")
    if model.config.get("model_type") == "mamba2" and any("out_proj" in name for name in weights.adapters):
        raise BadInputError(
            "peft refuses adapters on Mamba's out_proj; use --format hf, or tune with --lora in_proj"
        )
    parameters = [name for name in weights.adapters if _is_in_no_linear_layer(name)]
    layers = {name.removesuffix(".weight") for name in weights.adapters if name not in parameters}
    stored: Arrays = {}
    for name, adapter in weights.adapters.items():
        layer = _wrapper_of(name, parameters)
        down, up = weights.own[adapter.down].read(), weights.own[adapter.up].read()
        if down.ndim == 3:
            down, up = down.reshape(-1, down.shape[2]), up.transpose(1, 2, 0).reshape(up.shape[1], -1)
        stored |= {f"{layer}.lora_A.weight": down, f"{layer}.lora_B.weight": up}
    for name in _other_trained(model):
        layer, _, kind = name.rpartition(".")
        wrappers = sum(adapted.rpartition(".")[0] == layer for adapted in weights.adapters)
        stored[f"{layer}{'.base_layer' * wrappers}.{kind}"] = weights.tensors[name].read()
    _save(
        {
            PEFT_PREFIX + _name_in_memory(model, name): rounded(name, values, dtype or "float32")
            for name, values in stored.items()
        },
        folder / PEFT_WEIGHTS,
    )

    adapter = next(iter(weights.adapters.values()))
    rank = weights.own[adapter.down].shape[-2]
    alpha = round(adapter.scale * rank, 9)
    config = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if "score.weight" in weights.tensors else "CAUSAL_LM",
        "base_model_name_or_path": model.base_name if model.base != model.folder else None,
        "r": rank,
        "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "fan_in_fan_out": any(weights.adapters[f"{layer}.weight"].is_transposed for layer in layers),
        "inference_mode": True,
        "target_modules": _target_modules(model, layers),
    }
    if parameters:
        config["target_parameters"] = sorted(_name_in_memory(model, name) for name in parameters)
    (folder / "adapter_config.json").write_bytes(as_json(config))
    _write_tokenizer(model, folder)
    if "V" in model.dims:
        size = text_config(model.config)["vocab_size"]
        warnings.warn(
            f"the run added tokens, so call resize_token_embeddings({size}) on the base before loading it",
            stacklevel=1,
        )


def _target_modules(model: Pretrained, layers: set[str]) -> list[str]:
    """peft matches the ends of names, so the last parts will do if they match nothing else.

    Where there are experts it would take them for the experts' older names.
    """
    endings = {layer.rpartition(".")[2] for layer in layers}
    modules = {name.rpartition(".")[0] for name in model.weights.tensors}
    has_experts = any(module.endswith(".experts") for module in modules)
    if not has_experts and {module for module in modules if module.rpartition(".")[2] in endings} == layers:
        return sorted(endings)
    return sorted(_name_in_memory(model, f"{layer}.").removesuffix(".") for layer in layers)
