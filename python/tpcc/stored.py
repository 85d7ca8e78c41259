"""The tensors of a saved folder, read one at a time. A run that left its base out shows that too."""

import zlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any
from unittest.mock import patch

import ml_dtypes  # it teaches numpy, and so safetensors, bfloat16
import numpy as np
from safetensors import SafetensorError, safe_open

from tpcc.conversations.vocabulary import read_json
from tpcc.errors import BadInputError
from tpcc.hub import INDEX, WEIGHTS
from tpcc.layouts import Kind, assemble, assembled_shape, scaled_parts, stacked_parts
from tpcc.session import Array

PEFT_WEIGHTS = "adapter_model.safetensors"
FLOATS = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}


@dataclass(frozen=True)
class Stored:
    file: Path
    name: str  # in that file
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]
    checksum: int | None = None  # that a tensor of the base had when the run was trained
    assembly: tuple[Kind, tuple["Stored", ...]] | None = None  # of one that is made of others

    def read(self) -> Array:
        array, checksum = self._read_and_sum(0)
        if self.checksum is not None and checksum != self.checksum:
            raise BadInputError(
                f"the run was trained on another base: '{self.name}' has other values in {self.file}"
            )
        return array

    def _read_and_sum(self, checksum: int) -> tuple[Array, int]:
        if not self.assembly:
            # safetensors looks for this type in numpy itself.
            with (
                _open(self.file) as file,
                patch.object(np, "float8_e4m3fn", ml_dtypes.float8_e4m3fn, create=True),
            ):
                array: Array = file.get_tensor(self.name)
            return array, zlib.crc32(array.reshape(-1).view(np.uint8).data, checksum)
        kind, parts = self.assembly
        arrays = []
        for part in parts:
            array, checksum = part._read_and_sum(checksum)
            arrays.append(array)
        return assemble(kind, arrays, self.shape), checksum


@dataclass(frozen=True)
class Adapter:
    """The weight acts as W + scale B A, or if it is stored [in, out], as the transpose of that."""

    down: str
    up: str
    scale: float
    is_transposed: bool


def _open(path: Path) -> Any:
    try:
        return safe_open(path, "np")
    except (OSError, SafetensorError) as error:
        raise BadInputError(f"cannot read {path}: {error}") from None


def _tensors_in(path: Path) -> dict[str, Stored]:
    with _open(path) as file:
        slices = {name: file.get_slice(name) for name in file.offset_keys()}
        return {
            name: Stored(path, name, part.get_dtype(), tuple(part.get_shape()))
            for name, part in slices.items()
        }


def _assembled(tensors: dict[str, Stored]) -> dict[str, Stored]:
    """With the weights that a model has in place of their parts. Those of MXFP4 are exact in bf16."""
    for find_parts in (scaled_parts, stacked_parts):
        for name, kind, names in [found for name in tensors if (found := find_parts(name, tensors))]:
            parts = tuple(tensors.pop(part) for part in names)
            shape = assembled_shape(name, kind, [part.shape for part in parts])
            dtype = {"stacked": parts[0].dtype, "mxfp4": "BF16", "fp8": "F32"}[kind]
            tensors[name] = Stored(parts[0].file, name, dtype, shape, assembly=(kind, parts))
    return tensors


def _weights_in(path: Path) -> dict[str, Stored]:
    """A file's, or those of all the shards of a folder or its index."""
    files = weight_files(path) if path.is_dir() else _shards(path) if path.name == INDEX else [path]
    return _assembled({name: tensor for file in files for name, tensor in _tensors_in(file).items()})


def _shards(index: Path) -> list[Path]:
    shards = read_json(index).get("weight_map")
    if not shards:
        raise BadInputError(f"{index.parent} has no {WEIGHTS} or {INDEX}")
    return [index.parent / shard for shard in sorted(set(shards.values()))]


def weight_files(folder: Path) -> list[Path]:
    return [folder / WEIGHTS] if (folder / WEIGHTS).exists() else _shards(folder / INDEX)


def tensors_of_peft(path: Path) -> list[Stored] | None:
    """All but the adapters' own, if that --weights is a folder or a file of peft's."""
    folder = path if path.is_dir() else path.parent
    if (
        not (folder / "adapter_config.json").exists()
        or (folder / WEIGHTS).exists()
        or not (folder / PEFT_WEIGHTS).exists()
    ):
        return None
    return [tensor for name, tensor in _tensors_in(folder / PEFT_WEIGHTS).items() if ".lora_" not in name]


def are_in_bf16(tensors: Iterable[Stored], but_for: Sequence[str] = ()) -> bool:
    """Whether holding the matrices in bf16 would round none. `but_for` are patterns, as of --unfreeze."""
    patterns = [*but_for, *(f"{pattern}.*" for pattern in but_for)]
    return all(
        tensor.dtype == "BF16" or any(fnmatchcase(tensor.name, p) for p in patterns)
        for tensor in tensors
        if len(tensor.shape) == (3 if ".experts." in tensor.name else 2)
    )


class Weights:
    """`bases` are folders in which to look for a base that is no longer where the run noted it."""

    def __init__(self, folder: Path, bases: Sequence[Path] = ()) -> None:
        self.own = _weights_in(folder)
        with _open(weight_files(folder)[0]) as first:
            self.notes: dict[str, str] = first.metadata() or {}
        self.of_base = self._find_base(folder, bases)
        self.adapters = {
            key.removeprefix("lora/"): _adapter(key.removeprefix("lora/"), note)
            for key, note in self.notes.items()
            if key.startswith("lora/")
        }
        matrices = {name for adapter in self.adapters.values() for name in (adapter.down, adapter.up)}
        self.tensors = {
            name: tensor for name, tensor in (self.of_base | self.own).items() if name not in matrices
        }

    def _find_base(self, folder: Path, bases: Sequence[Path]) -> dict[str, Stored]:
        tensors_in, found = cache(_weights_in), {}
        for key, note in sorted(self.notes.items()):
            if not key.startswith("base/"):
                continue
            checksum, number, name = note.split(" ", 2)
            noted = Path(self.notes[f"base_file/{number}"])
            for file in [noted] if noted.exists() else bases:
                with suppress(KeyError):
                    found[key.removeprefix("base/")] = replace(tensors_in(file)[name], checksum=int(checksum))
            if key.removeprefix("base/") not in found:
                raise BadInputError(
                    f"{folder} holds only what was trained, and its base {noted} is gone or lacks '{name}'; "
                    "if it has moved, give its folder with --base"
                )
        return found

    def usual_type(self) -> str:
        """That of most of the base's elements, such as bfloat16."""
        sizes = dict.fromkeys(FLOATS, 0)
        for tensor in (self.of_base or self.tensors).values():
            if tensor.dtype in sizes:
                sizes[tensor.dtype] += int(np.prod(tensor.shape))
        return FLOATS[max(sizes, key=sizes.__getitem__)]

    def merged(self, name: str) -> Array:
        """In f32 if it is of floats, with any adapter folded in."""
        tensor = self.tensors[name]
        weight = tensor.read().astype(np.float32) if tensor.dtype in FLOATS else tensor.read()
        if adapter := self.adapters.get(name):
            down, up = (self.own[matrix].read().astype(np.float32) for matrix in (adapter.down, adapter.up))
            change = np.float32(adapter.scale) * up @ down
            weight += change.swapaxes(-1, -2) if adapter.is_transposed else change
        return weight


def _adapter(weight: str, note: str) -> Adapter:
    layer = weight.removesuffix(".weight")
    return Adapter(
        f"{layer}.lora_A.weight",
        f"{layer}.lora_B.weight",
        float(note.split()[0]),
        note.endswith("transposed"),
    )
