"""Random draws, from tpcc's uniform, normal and Bernoulli ones. None has a gradient."""

from typing import Any

from tpcc.torch_export.graph import Graph, Value, dtype_name
from tpcc.torch_export.ops import require, whole_rule

FINEST_DRAW = 2**24  # a uniform draw has so many values
MOST_CHOICES = 2**18  # with more, some would be over 2% likelier than others


def in_type_of(g: Graph, y: Any, x: Value) -> Value:
    return x if dtype_name(y.dtype) == "f32" else g.add("cast", x, dtype=dtype_name(y.dtype))


def drawn(g: Graph, y: Any, op: str) -> Value:
    return g.add(op, shape=list(y.shape))


def scaled(g: Graph, y: Any, op: str, offset: Any, scale: Any) -> Value:
    return in_type_of(g, y, g.add("detach", g.add("add", g.add("mul", drawn(g, y, op), scale), offset)))


whole_rule("rand rand_like")(lambda g, y, *_: in_type_of(g, y, drawn(g, y, "rand")))
whole_rule("randn randn_like")(lambda g, y, *_: in_type_of(g, y, drawn(g, y, "randn")))
whole_rule("uniform")(lambda g, y, _, low, high, __: scaled(g, y, "rand", low, high - low))
whole_rule("normal")(lambda g, y, mean, std, *_: scaled(g, y, "randn", mean, std))
whole_rule("normal_functional")(lambda g, y, _, mean, std, __: scaled(g, y, "randn", mean, std))


@whole_rule("bernoulli")
def bernoulli(g: Graph, y: Any, x: Value, *rest: Any) -> Value:
    """After x comes the probability, unless that is x, and then a generator."""
    p = rest[0] if len(rest) > 1 else x
    spread = g.add("expand", p, shape=list(y.shape))
    return in_type_of(g, y, g.add("bernoulli", g.add("cast", spread, dtype="f32")))


@whole_rule("exponential")
def exponential(g: Graph, y: Any, _: Value, rate: float, __: Any) -> Value:
    """As in PyTorch it is never 0, so that its logarithm is finite."""
    uniform = g.add("clamp", drawn(g, y, "rand"), min=0.5 / FINEST_DRAW)
    return in_type_of(g, y, g.add("div", g.add("log", uniform), -rate))


def whole_numbers(g: Graph, y: Any, low: Any, high: Any) -> Value:
    count = high - low
    require(not isinstance(count, int) or count <= MOST_CHOICES, f"with more than {MOST_CHOICES} choices")
    steps = g.add("cast", g.add("mul", drawn(g, y, "rand"), FINEST_DRAW), dtype="i64")
    choice = g.add("floor_divide", g.add("mul", steps, count), FINEST_DRAW)
    return g.add("cast", g.add("add", choice, low), dtype=dtype_name(y.dtype))


whole_rule("randint.default")(lambda g, y, high, *_: whole_numbers(g, y, 0, high))
whole_rule("randint.low")(lambda g, y, low, high, *_: whole_numbers(g, y, low, high))
whole_rule("randint_like.default")(lambda g, y, _, high, *__: whole_numbers(g, y, 0, high))
whole_rule("randint_like.low_dtype")(lambda g, y, _, low, high, *__: whole_numbers(g, y, low, high))


@whole_rule("randperm")
def permutation(g: Graph, y: Any, *_: Any) -> Value:
    return g.add("cast", g.add("sort", drawn(g, y, "rand")), dtype=dtype_name(y.dtype))
