"""How transformers' files hold what its models hold otherwise. runtime/files/assembled.c reads the same."""

import re
from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np

from tpcc.session import Array, Arrays

Kind = Literal["stacked", "mxfp4", "fp8"]
Shape = tuple[int, ...]

FP8_SQUARE, MXFP4_BLOCK = 128, 32
FP4_SIZES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)

# The layers of one expert that make up each stacked weight, in the usual spelling and in Mixtral's.
USUAL_LAYERS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
MIXTRAL_LAYERS = {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)}


def scaled_parts(name: str, names: Mapping[str, object]) -> tuple[str, Kind, list[str]] | None:
    """The weight that has this tensor as its quantised values, with its kind and its parts."""
    if f"{name}_scale_inv" in names:
        return name, "fp8", [name, f"{name}_scale_inv"]
    weight = name.removesuffix("_blocks")
    if weight != name and f"{weight}_scales" in names:
        return weight, "mxfp4", [name, f"{weight}_scales"]
    return None


def stacked_parts(name: str, names: Mapping[str, object]) -> tuple[str, Kind, list[str]] | None:
    """The same, for the weight that starts with this expert's matrix."""
    first = re.fullmatch(r"(.*experts)\.0\.(\w+)\.weight", name)
    for weight, layers in (*USUAL_LAYERS.items(), *MIXTRAL_LAYERS.items()):
        if first and first[2] == layers[0]:
            parts: list[str] = []
            while (
                part := f"{first[1]}.{len(parts) // len(layers)}.{layers[len(parts) % len(layers)]}.weight"
            ) in names:
                parts.append(part)
            return f"{first[1]}.{weight}", "stacked", parts
    return None


def assembled_shape(name: str, kind: Kind, parts: Sequence[Shape]) -> Shape:
    if kind == "fp8":
        return parts[0]
    if kind == "mxfp4":
        experts, outputs, blocks = parts[1]
        return experts, blocks * MXFP4_BLOCK, outputs
    each = len(USUAL_LAYERS[name.rpartition(".")[2]])
    return len(parts) // each, each * parts[0][0], parts[0][1]


def assemble(kind: Kind, parts: Sequence[Array], shape: Shape) -> Array:
    if kind == "stacked":
        return np.stack(parts).reshape(shape)
    values, scales = parts
    if kind == "fp8":
        rows, columns = (np.arange(size) // FP8_SQUARE for size in shape)
        return np.asarray(values.astype(np.float32) * scales.astype(np.float32)[rows][:, columns])
    codes = np.stack([values & 15, values >> 4], -1).reshape(*scales.shape, MXFP4_BLOCK)
    weights = np.ldexp(
        np.concatenate([FP4_SIZES, -FP4_SIZES])[codes], scales[..., None].astype(np.int32) - 127
    )
    return np.ascontiguousarray(weights.reshape(shape[0], shape[2], shape[1]).transpose(0, 2, 1))


def as_published(model_type: str, name: str, values: Array) -> Arrays:
    """Experts go one by one, as transformers saves them and as other tools expect. gpt-oss's stay stacked."""
    is_mixtral = model_type == "mixtral"
    name = name.replace(".mlp.", ".block_sparse_moe.") if is_mixtral else name
    module, _, weight = name.rpartition(".")
    if model_type == "gpt_oss" or not module.endswith(".experts") or weight not in USUAL_LAYERS:
        return {name: values}
    layers = (MIXTRAL_LAYERS if is_mixtral else USUAL_LAYERS)[weight]
    return {
        f"{module}.{number}.{layer}.weight": matrix
        for number, expert in enumerate(values)
        for layer, matrix in zip(layers, np.split(expert, len(layers)), strict=True)
    }
