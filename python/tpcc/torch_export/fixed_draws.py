"""PyTorch's side of tpcc.fixed_draws: what each random op gives while an export is checked."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from tpcc.fixed_draws import pattern

DRAWS = {"rand", "randn", "uniform", "normal", "bernoulli", "exponential", "randint", "randperm"}


def _values(kind: str, shape: tuple[int, ...], given: Mapping[str, Any]) -> Any:
    if kind == "bernoulli":
        return given.get("p", given["self"])
    draw = torch.from_numpy(pattern("randn" if kind in ("randn", "normal") else "rand", shape)).double()
    match kind:
        case "uniform":
            return draw * (given["to"] - given["from"]) + given["from"]
        case "normal":
            return draw * given["std"] + given["mean"]
        case "exponential":
            return draw.log() / -given["lambd"]
        case "randint":
            return (draw * (given["high"] - given.get("low", 0))).floor() + given.get("low", 0)
        case "randperm":
            return draw.argsort(stable=True)
    return draw


def fixed_draw(func: Any, args: Any, kwargs: Mapping[str, Any]) -> Tensor | None:
    """None for an op that is no such draw."""
    kind = func._schema.name.removeprefix("aten::").removesuffix("_").removesuffix("_like")
    if kind not in DRAWS:
        return None
    declared = func._schema.arguments
    given = {a.name: a.default_value for a in declared} | dict(
        zip((a.name for a in declared), args, strict=False)
    )
    given |= kwargs
    given["self"] = given["self"].clone() if "self" in given else None  # the op may overwrite it
    result: Tensor = func(*args, **kwargs)
    return result.copy_(torch.as_tensor(_values(kind, tuple(result.shape), given), dtype=torch.float64))
