"""While an export is checked, both sides draw the same numbers: a pattern that repeats along the elements.

A Bernoulli draw gives its probability.
"""

import math
from typing import Any

import numpy as np

from tpcc.session import Array

# Element i takes step (i * STRIDE) % STEPS. Everything is exact in f32.
STEPS, STRIDE = 256, 157
SCALE_AND_OFFSET = {"rand": (1 / STEPS, 0.5 / STEPS), "randn": (4 / STEPS, -2 + 2 / STEPS)}


def pattern(op: str, shape: tuple[int, ...]) -> Array:
    scale, offset = SCALE_AND_OFFSET[op]
    steps = np.arange(math.prod(shape)) * STRIDE % STEPS
    return np.asarray(steps * scale + offset, np.float32).reshape(shape)


def _fixed(node: dict[str, Any]) -> list[dict[str, Any]]:
    if node["op"] == "bernoulli":
        return [node | {"op": "detach"}]
    if node["op"] not in SCALE_AND_OFFSET:
        return [node]
    out, (scale, offset) = node["out"], SCALE_AND_OFFSET[node["op"]]
    count = "*".join(["1", *(f"({size})" for size in node["shape"])])
    steps = [("mul", STRIDE), ("remainder", STEPS), ("mul", scale), ("add", offset)]
    return [
        {"out": out, "op": "arange", "end": count, "dtype": "i64"},
        *({"out": out, "op": op, "in": [out, number]} for op, number in steps),
        {"out": out, "op": "reshape", "in": [out], "shape": node["shape"]},
    ]


def fix_draws(model: dict[str, Any]) -> None:
    model["nodes"] = [fixed for node in model["nodes"] for fixed in _fixed(node)]
