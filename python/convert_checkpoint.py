#!/usr/bin/env python3
"""Convert the weights in a PyTorch or Lightning checkpoint to safetensors, without running code from it.

    convert_checkpoint.py CHECKPOINT -o model.safetensors

CHECKPOINT is a .pt, .bin or .ckpt file, or a Hugging Face folder with a pytorch_model.bin, sharded or not.
Needs torch and safetensors.
"""

import argparse
import json
import sys
import zipfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from spare_inputs import spare_inputs
from torch import Tensor

CONTAINERS = ["state_dict", "model_state_dict", "model", "module"]
WRAPPERS = ["module.", "_orig_mod."]  # of DistributedDataParallel and torch.compile


class Inert:
    """Stands in for each class or function that the file names and PyTorch does not trust."""

    def __init__(self, *arguments: object, **keywords: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def load(path: Path) -> Any:
    try:
        zipped = zipfile.is_zipfile(path)
        foreign = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipped else []
        with torch.serialization.safe_globals([(Inert, name) for name in foreign]):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=zipped)
    except OSError:
        raise
    except Exception as cause:  # a damaged pickle can raise anything
        reason = str(cause).rpartition("Unpickler error:")[2].strip().partition("\n")[0]
        raise ValueError(f"cannot read {path} safely; save its state_dict alone ({reason[:300]})") from cause


def find_tensors(path: Path, key: str | None) -> dict[str, Tensor]:
    found = load(path)
    if not isinstance(found, dict):
        raise ValueError(f"{path} holds a whole object; save its state_dict() instead")
    if key is not None and key not in found:
        raise ValueError(f"{path} has no {key!r}; it has {', '.join(map(str, list(found)[:10]))}")
    key = key or next(
        (name for name in CONTAINERS if name in found and not isinstance(found[name], Tensor)), None
    )
    entries = found[key] if key else found
    tensors = (
        {str(name): x for name, x in entries.items() if isinstance(x, Tensor)}
        if isinstance(entries, dict)
        else {}
    )
    if not tensors:
        raise ValueError(
            f"found no tensors in {path}; choose among {', '.join(map(str, list(found)[:10]))} with --key"
        )
    if others := [str(name) for name in entries if str(name) not in tensors]:
        print(f"left out what is not a tensor: {', '.join(others)}", file=sys.stderr)
    return tensors


def list_files(source: Path) -> list[Path]:
    index = source / "pytorch_model.bin.index.json"
    if index.exists():
        return [source / name for name in sorted(set(json.loads(index.read_text())["weight_map"].values()))]
    return [source / "pytorch_model.bin" if source.is_dir() else source]


def rename(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    while wrapper := next((w for w in WRAPPERS if all(name.startswith(w) for name in tensors)), None):
        tensors = {name.removeprefix(wrapper): x for name, x in tensors.items()}
    renamed = {name.removeprefix(prefix): x for name, x in tensors.items()}
    if not any(name.startswith(prefix) for name in tensors):
        raise ValueError(f"no name starts with {prefix!r}; the first is {next(iter(tensors))!r}")
    if len(renamed) < len(tensors):
        raise ValueError(f"without {prefix!r}, two tensors would have one name")
    return renamed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("-o", "--output", required=True, type=Path)
    parser.add_argument(
        "--key", help=f"the entry that holds the weights (default: {' or '.join(CONTAINERS)})"
    )
    parser.add_argument(
        "--strip-prefix", default="", help="remove this from names, as in Lightning's 'model.'"
    )
    args = parser.parse_args()
    try:
        if not args.output.parent.is_dir():
            raise ValueError(f"cannot write {args.output}: it needs a folder that exists")
        spare_inputs(args.output, [*list_files(args.checkpoint), *args.checkpoint.glob("*.json")])
        tensors = {
            name: x
            for path in list_files(args.checkpoint)
            for name, x in find_tensors(path, args.key).items()
        }
        # Copies, because safetensors refuses tensors that share memory, as tied weights do.
        apart = {
            name: x.detach().clone(memory_format=torch.contiguous_format)
            for name, x in rename(tensors, args.strip_prefix).items()
        }
        save_file(apart, args.output, metadata={"format": "pt"})
    except (OSError, ValueError) as error:
        print(f"convert_checkpoint.py: {error}", file=sys.stderr)
        return 2
    print(f"wrote {len(apart):,} tensors to {args.output}", file=sys.stderr)
    return 0


if __name__ == "__main__":
    sys.exit(main())
