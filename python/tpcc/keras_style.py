"""Keras's ways of giving data: x and y, lists of arrays, weights, and a share to validate on."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from tpcc.errors import BadInputError
from tpcc.session import Array, Arrays


def take_keywords(
    method: str, named: dict[str, Any], inputs: Collection[str], spellings: Collection[str]
) -> dict[str, Any]:
    """Removes Keras's keywords from `named`, and returns them. A model's input of such a name stays."""
    if unknown := [name for name in named if name not in inputs and name not in spellings]:
        raise BadInputError(
            f"{method} has no keyword {', '.join(map(repr, unknown))}, and the model has no input "
            f"{' or '.join(map(repr, unknown))}; its inputs are {', '.join(inputs)}"
        )
    taken = {name: named.pop(name) for name in spellings if name in named and name not in inputs}
    return {name: value for name, value in taken.items() if value is not None}


def is_list_of_inputs(given: Any, ranks: Sequence[int]) -> bool:
    """Whether it has an array for each of some inputs of those ranks, and not the rows of one."""
    return (
        isinstance(given, list | tuple)
        and 0 < len(given) <= len(ranks)
        and all(hasattr(item, "ndim") for item in given)
        and given[0].ndim >= max(ranks[0], 1)
    )


def name_targets(y: Any, free: Sequence[str], ranks: Mapping[str, int]) -> Mapping[str, Any]:
    """y is for the last of the inputs that have no value yet."""
    if isinstance(y, Mapping):
        return y
    last = free[-len(y) :] if isinstance(y, list | tuple) else []
    targets = y if is_list_of_inputs(y, [ranks[name] for name in last]) else [y]
    if not free:
        raise BadInputError("y is given, but every input of the model has a value already")
    return dict(zip(free[-len(targets) :], targets, strict=True))


def weights_of_classes(class_weight: Mapping[int, float], targets: Array) -> Array:
    """A weight for each row. The targets are a class or a one-hot row each, and a class not listed has 1."""
    if targets.ndim > 2:
        raise BadInputError("class_weight needs one class for each row; give sample_weight instead")
    is_one_hot = targets.ndim == 2 and targets.dtype.kind == "f" and targets.shape[1] > 1
    classes = targets.argmax(1) if is_one_hot else targets.round()
    weights = np.ones(classes.shape, np.float32)
    for label, weight in class_weight.items():
        weights[classes == int(label)] = weight
    return weights


def with_sample_weights(data: Arrays, class_weight: Mapping[int, float] | None, rank: int) -> Arrays:
    """The model takes weights of that rank. A row's weight serves for each of its positions."""
    if class_weight is not None and ("sample_weight" in data or "targets" not in data):
        raise BadInputError("class_weight needs targets, and no sample_weight")
    weights = (
        data.get("sample_weight")
        if class_weight is None
        else weights_of_classes(class_weight, data["targets"])
    )
    if weights is None or "targets" not in data:
        return data
    if weights.ndim == 1 and rank > 1:
        weights = np.multiply.outer(weights, np.ones(data["targets"].shape[1:rank]))
    elif weights.shape[rank:] == (1,):
        weights = weights[..., 0]
    return data | {"sample_weight": np.ascontiguousarray(weights, np.float32)}


def split_rows(data: Arrays, batched: Collection[str], rows: int, share: float) -> tuple[Arrays, Arrays]:
    """The last rows are held out, before any shuffling."""
    cut = math.floor(rows * (1 - share))
    if not 0 < cut < rows:
        raise BadInputError(f"validation_split={share} leaves one side of {rows} rows empty")
    return (
        {name: array[:cut] if name in batched else array for name, array in data.items()},
        {name: array[cut:] if name in batched else array for name, array in data.items()},
    )
