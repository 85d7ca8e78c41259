"""Rounding, division that rounds, and bits."""

from typing import Any

import torch

from tpcc.torch_export.graph import Graph, Value, dtype_name
from tpcc.torch_export.ops import arithmetic, rule, same_names, typed, whole_rule

same_names(arithmetic, "floor ceil trunc sign fmod remainder bitwise_and bitwise_or bitwise_xor")
whole_rule("floor_divide")(arithmetic("floor_divide"))
whole_rule("round")(lambda g, y, x, decimals=None: g.add("round", x, decimals=decimals))
rule("bitwise_not")(lambda g, y, x: g.add("logical_not", x) if y.dtype == torch.bool else g.add("sub", -1, x))


@rule("div")
def divide(g: Graph, y: Any, a: Any, b: Any, mode: str | None = None) -> Value:
    return g.add("divide" if mode else "div", typed(g, a, y), typed(g, b, y), rounding_mode=mode)


def shifted(g: Graph, y: Any, x: Any, count: Any, op: str, if_all_out: Any) -> Value:
    """A count that is negative, or the type's width or more, moves every bit out."""
    width = torch.iinfo(y.dtype).bits
    is_within = g.add("logical_and", g.add("ge", count, 0), g.add("lt", count, width))
    count = g.add("cast", g.add("where", is_within, count, 0), dtype="i64")
    first = g.add("minimum", count, 1)  # by itself, since 2 ** 63 is no i64
    for bits in (first, g.add("sub", count, first)):
        x = g.add(op, x, g.add("pow", 2, bits))
    return g.add("cast", g.add("where", is_within, x, if_all_out), dtype=dtype_name(y.dtype))


@whole_rule("bitwise_left_shift __lshift__")
def shift_left(g: Graph, y: Any, x: Any, count: Any) -> Value:
    return shifted(g, y, typed(g, x, y), count, "mul", 0)


@whole_rule("bitwise_right_shift __rshift__")
def shift_right(g: Graph, y: Any, x: Any, count: Any) -> Value:
    x = typed(g, x, y)
    return shifted(g, y, x, count, "floor_divide", g.add("where", g.add("lt", x, 0), -1, 0))
