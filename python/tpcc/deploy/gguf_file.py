"""A GGUF file for llama.cpp, written a tensor at a time."""

import math
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import GGUFWriter

from tpcc.deploy.gguf_families import Description, Family, describe, find_family
from tpcc.deploy.gguf_tokenizer import add_tokenizer
from tpcc.deploy.hugging_face import rounded
from tpcc.errors import UnsupportedError
from tpcc.pretrained import Pretrained
from tpcc.session import Array

GGUF_MARK = "tpcc.export"  # the second key, by which a later export knows that it may replace the file
BLOCK = 32  # elements of a row that q8_0 and q4_0 scale together
WRAPPERS = re.compile(r"^((model|transformer|language_model)\.)+")
# Masks and tables that older versions of transformers saved beside the parameters.
BUFFERS = (".attn.bias", ".attn.masked_bias", ".inv_freq", ".position_ids")
SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p")


@dataclass(frozen=True)
class Entry:
    source: str | None  # None for a tensor that the family made
    name: str
    shape: tuple[int, ...]


def _changed(d: Description, name: str, values: Array) -> Array:
    for ending, change in d.changes:
        if name.endswith(ending):
            values = change(values)
    return values


def _entries(model: Pretrained, family: Family, d: Description) -> Iterator[Entry]:
    names = gguf.get_tensor_name_map(family.arch, d.dims["L"])
    prefix = "transformer." if family.arch == gguf.MODEL_ARCH.GPT2 else "model."
    is_multimodal = any("language_model." in name for name in model.weights.tensors)
    has_towers = False
    for source, tensor in model.weights.tensors.items():
        bare = WRAPPERS.sub("", source) + (".weight" if source.endswith("layer_scalar") else "")
        if is_multimodal and "language_model." not in source and bare != "lm_head.weight":
            has_towers = True
            continue
        if source.endswith(BUFFERS):
            continue
        name = names.get_name(
            bare if bare == "lm_head.weight" else prefix + bare, try_suffixes=(".weight", ".bias")
        )
        if not name:
            raise UnsupportedError(f"llama.cpp has no place for '{source}'; use --format hf")
        is_transposed = any(
            source.endswith(ending) and change is np.transpose for ending, change in d.changes
        )
        yield Entry(source, name, tensor.shape[::-1] if is_transposed else tensor.shape)
    if has_towers:
        warnings.warn("only the language model is written, without its other towers", stacklevel=1)
    yield from (Entry(None, name, values.shape) for name, values in d.extra_tensors.items())


def _untied(entries: list[Entry], model: Pretrained) -> list[Entry]:
    """llama.cpp takes a missing head for a tied one. A stored copy of a tied head may be out of date."""
    by_name = {entry.name: entry for entry in entries}
    is_tied = any(node["out"] == "logits" and node["op"] == "linear" for node in model.graph["nodes"])
    if not is_tied or "output.weight" not in by_name:
        return entries
    head = by_name.pop("output.weight")
    by_name.setdefault("token_embd.weight", Entry(head.source, "token_embd.weight", head.shape))
    return list(by_name.values())


def _type_of(entry: Entry, wanted: Type) -> Type:
    if len(entry.shape) < 2 or entry.name == "position_embd.weight":
        return Type.F32
    return Type.F16 if entry.shape[-1] % gguf.GGML_QUANT_SIZES[wanted][0] else wanted


def _add_sampling(writer: GGUFWriter, model: Pretrained) -> None:
    config = model.vocabulary.generation_config()
    adders = (
        writer.add_sampling_temp,
        writer.add_sampling_top_k,
        writer.add_sampling_top_p,
        writer.add_sampling_min_p,
    )
    for key, add in zip(SAMPLING_KEYS, adders, strict=True):
        if config.get("do_sample") and config.get(key) is not None:
            add(config[key])
    if config.get("repetition_penalty"):
        writer.add_sampling_penalty_repeat(config["repetition_penalty"])


def write_gguf(model: Pretrained, dtype: str, path: Path) -> None:
    family, wanted = find_family(model), Type[dtype.upper()]
    writer = GGUFWriter(path, gguf.MODEL_ARCH_NAMES[family.arch])
    writer.add_bool(GGUF_MARK, True)
    writer.add_name(path.stem)
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if wanted == Type.F32 else f"MOSTLY_{wanted.name}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    d = describe(model, family, writer)
    add_tokenizer(writer, model.vocabulary, d.dims["V"])
    _add_sampling(writer, model)

    entries = _untied(list(_entries(model, family, d)), model)
    if left := [entry.name for entry in entries if _type_of(entry, wanted) not in (wanted, Type.F32)]:
        warnings.warn(
            f"{dtype} needs rows that divide into blocks of {BLOCK}, so {len(left)} matrices are in f16, "
            f"starting with '{left[0]}'",
            stacklevel=1,
        )
    for entry in entries:
        kind = _type_of(entry, wanted)
        size = math.prod(gguf.quant_shape_to_byte_shape(entry.shape, kind))
        writer.add_tensor_info(entry.name, entry.shape, np.dtype(np.float32), size, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for entry in entries:
        values = (
            _changed(d, entry.source, model.weights.merged(entry.source))
            if entry.source
            else d.extra_tensors[entry.name]
        )
        kind = _type_of(entry, wanted)
        stored = (
            rounded(entry.name, values, "float16")
            if kind == Type.F16
            else gguf.quantize(np.ascontiguousarray(values), kind)
        )
        writer.write_tensor_data(stored)
    writer.close()
