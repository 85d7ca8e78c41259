"""--add-token: rows for new special tokens, in each matrix that has one for every token."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from tpcc.errors import BadInputError
from tpcc.stored import Weights

TABLES = ("embed_tokens.weight", "wte.weight", "backbone.embeddings.weight", "lm_head.weight")


@dataclass(frozen=True)
class Grown:
    names: list[str]  # of the matrices, which must then train
    size: int  # of the vocabulary


def grow_tables(weights: Weights, new_ids: list[int], path: Path) -> Grown:
    """Writes them to a file. Each new row is the mean of the old, and so changes predictions little."""
    if any("embed_tokens_per_layer" in name for name in weights.tensors):
        raise BadInputError(
            "--add-token cannot grow this model's embeddings for each layer; use one of its unused tokens"
        )
    tables = {}
    for name in (name for name in weights.tensors if name.endswith(TABLES)):
        old = weights.tensors[name].read().astype(np.float32)
        tables[name] = np.zeros((max(len(old), max(new_ids) + 1), old.shape[1]), np.float32)
        tables[name][: len(old)] = old
        tables[name][new_ids] = old[: min(new_ids)].mean(0, dtype=np.float64)
    if not tables:
        raise BadInputError(f"--add-token finds none of {', '.join(TABLES)} in the model")
    save_file(tables, path)
    return Grown(list(tables), max(map(len, tables.values())))
