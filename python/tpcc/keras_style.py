"""Keras's ways of giving data: x and y, lists of arrays, and a share to validate on."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from tpcc.errors import BadInputError
from tpcc.session import Arrays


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


def split_rows(data: Arrays, batched: Collection[str], rows: int, share: float) -> tuple[Arrays, Arrays]:
    """The last rows are held out, before any shuffling."""
    cut = math.floor(rows * (1 - share))
    if not 0 < cut < rows:
        raise BadInputError(f"validation_split={share} leaves one side of {rows} rows empty")
    return (
        {name: array[:cut] if name in batched else array for name, array in data.items()},
        {name: array[cut:] if name in batched else array for name, array in data.items()},
    )
