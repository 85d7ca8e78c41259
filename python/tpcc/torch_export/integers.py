"""Rounding, and division that rounds."""

from typing import Any

from tpcc.torch_export.dtypes import divided
from tpcc.torch_export.graph import Graph, Value, dtype_name
from tpcc.torch_export.ops import RULES, Rule, require, rule, typed

ALL_WHOLE = 2**23  # from here on every f32 is a whole number


def nearest(g: Graph, x: Value, truncated: Value) -> Value:
    """A half goes to the even neighbour."""
    half = g.add("mul", truncated, 0.5)
    is_odd = g.add("ne", half, g.add("cast", half, dtype="i32"))
    gap = g.add("abs", g.add("sub", x, truncated))
    goes_out = g.add("where", is_odd, g.add("ge", gap, 0.5), g.add("gt", gap, 0.5))
    return g.add(
        "where", goes_out, g.add("add", truncated, g.add("where", g.add("lt", x, 0), -1, 1)), truncated
    )


def stepping(test: str, step: int) -> Rule:
    return lambda g, x, truncated: g.add(
        "where", g.add(test, x, truncated), g.add("add", truncated, step), truncated
    )


def rounding(adjust: Rule) -> Rule:
    """Its gradient is zero."""

    def apply(g: Graph, y: Any, x: Value) -> Value:
        if not y.is_floating_point():
            return x
        x = g.add("detach", x)
        is_small = g.add("lt", g.add("abs", x), ALL_WHOLE)
        whole = g.add("cast", g.add("where", is_small, x, 0), dtype="i32")
        rounded = g.add("where", is_small, adjust(g, x, g.add("cast", whole, dtype="f32")), x)
        return rounded if dtype_name(y.dtype) == "f32" else g.add("cast", rounded, dtype=dtype_name(y.dtype))

    return apply


RULES |= {
    "trunc": rounding(lambda g, x, truncated: truncated),
    "floor": rounding(stepping("lt", -1)),
    "ceil": rounding(stepping("gt", 1)),
    "round.default": rounding(nearest),
}


def divided_integers(g: Graph, y: Any, a: Any, b: Any, towards_zero: bool) -> list[Value]:
    """The quotient and the remainder."""
    require(not y.is_floating_point(), "of floats, with rounding")
    a, b = typed(g, a, y), typed(g, b, y)
    quotient, rest = divided(g, a, b)
    if towards_zero:
        went_past = g.add("logical_and", g.add("ne", rest, 0), g.add("lt", quotient, 0))
        quotient = g.add("where", went_past, g.add("add", quotient, 1), quotient)
        rest = g.add("where", went_past, g.add("sub", rest, b), rest)
    return [g.add("cast", x, dtype=dtype_name(y.dtype)) for x in (quotient, rest)]


rule("remainder")(lambda g, y, a, b: divided_integers(g, y, a, b, False)[1])
rule("fmod")(lambda g, y, a, b: divided_integers(g, y, a, b, True)[1])


@rule("div")
def divide(g: Graph, y: Any, a: Any, b: Any, mode: str | None = None) -> Value:
    if mode:
        return divided_integers(g, y, a, b, mode == "trunc")[0]
    return g.add("div", typed(g, a, y), typed(g, b, y))
