"""Each ATen op in tpcc's ops. PyTorch decomposes those that are not here.

A rule takes the graph, a fake tensor like its result, and the op's arguments, defaults included.
"""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch

from tpcc.torch_export.graph import Graph, Unsupported, Value, dtype_name

Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}


def rule(names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def require(condition: object, what: str) -> None:
    if not condition:
        raise Unsupported(what)


def typed(g: Graph, x: Any, like: Any) -> Any:
    """In tpcc a whole number is an integer however it is spelled, so PyTorch's promotion is made explicit."""
    same = not isinstance(x, Value) or dtype_name(x.example.dtype) == dtype_name(like.dtype)
    return x if same else g.add("cast", x, dtype=dtype_name(like.dtype))


def reshaped(g: Graph, x: Value, shape: Any) -> Value:
    return g.add("reshape", x, shape=list(shape))


# Pointwise


def arithmetic(op: str) -> Rule:
    return lambda g, y, *operands: g.add(op, *(typed(g, x, y) for x in operands))


def plain(op: str) -> Rule:
    return lambda g, y, *operands: g.add(op, *operands)


def same_names(make: Callable[[str], Rule], names: str) -> None:
    RULES.update({name: make(name) for name in names.split()})


same_names(arithmetic, "neg abs exp log log1p sqrt rsqrt sin cos tanh sigmoid erf relu silu")
same_names(arithmetic, "mul pow maximum minimum")
same_names(plain, "eq ne lt le gt ge logical_and logical_or logical_not detach matmul linear")
rule("mm bmm")(plain("matmul"))
rule("alias clone contiguous lift_fresh_copy")(lambda g, y, x, *_: x)
rule("reciprocal")(lambda g, y, x: g.add("div", 1, x))
rule("logical_xor")(plain("ne"))
rule("gelu")(lambda g, y, x, kind: g.add("gelu", x, approximate=None if kind == "none" else kind))
rule("_to_copy")(lambda g, y, x, *_: typed(g, x, y))
rule("copy")(lambda g, y, _, x, *__: g.add("expand", typed(g, x, y), shape=list(y.shape)))
rule("where")(lambda g, y, c, a, b: g.add("where", c, typed(g, a, y), typed(g, b, y)))
rule("masked_fill")(lambda g, y, x, mask, value: g.add("where", mask, typed(g, value, y), x))
rule("leaky_relu")(lambda g, y, x, slope: g.add("where", g.add("gt", x, 0), x, g.add("mul", x, slope)))
rule("expm1")(lambda g, y, x: g.add("sub", g.add("exp", x), 1))
rule("isnan")(lambda g, y, x: g.add("ne", x, x))
rule("isinf")(lambda g, y, x: g.add("eq", g.add("abs", x), math.inf))
rule("sign")(
    lambda g, y, x: g.add(
        "sub", *(g.add("cast", g.add(op, x, 0), dtype=dtype_name(y.dtype)) for op in ("gt", "lt"))
    )
)


def with_alpha(op: str) -> Rule:
    def apply(g: Graph, y: Any, a: Any, b: Any, alpha: Any = 1) -> Value:
        b = typed(g, b, y)
        return g.add(op, typed(g, a, y), b if alpha == 1 else g.add("mul", b, alpha))

    return apply


def on_booleans(op: str) -> Rule:
    def apply(g: Graph, y: Any, *operands: Any) -> Value:
        require(y.dtype == torch.bool, "on integers")
        return g.add(op, *operands)

    return apply


RULES |= {"add": with_alpha("add"), "sub": with_alpha("sub")}
RULES |= {f"bitwise_{op}": on_booleans(f"logical_{op}") for op in ("and", "or", "not")}


@rule("div")
def divide(g: Graph, y: Any, a: Any, b: Any, rounding: str | None = None) -> Value:
    require(rounding is None, "with a rounding mode")
    return g.add("div", typed(g, a, y), typed(g, b, y))


@rule("clamp hardtanh")
def clamp(g: Graph, y: Any, x: Value, low: Any, high: Any) -> Value:
    x = typed(g, x, y)
    if not isinstance(low, Value) and not isinstance(high, Value):
        return g.add("clamp", x, min=low, max=high)
    x = x if low is None else g.add("maximum", x, low)
    return x if high is None else g.add("minimum", x, high)


@rule("softplus")
def softplus(g: Graph, y: Any, x: Value, beta: float, threshold: float) -> Value:
    require(threshold == 20, "with another threshold")
    return g.add("softplus", x) if beta == 1 else g.add("div", g.add("softplus", g.add("mul", x, beta)), beta)


@rule("elu")
def elu(g: Graph, y: Any, x: Value, alpha: float, scale: float, input_scale: float) -> Value:
    below = g.add("sub", g.add("exp", g.add("mul", g.add("clamp", x, max=0), input_scale)), 1)
    return g.add("mul", g.add("where", g.add("gt", x, 0), x, g.add("mul", below, alpha)), scale)


@rule("dropout native_dropout")
def dropout(g: Graph, y: Any, x: Value, p: float, training: bool | None) -> Any:
    dropped = g.add("dropout", x, p=p) if training is not False and p else x
    return [dropped, None] if isinstance(y, tuple | list) else dropped


# Shapes and sources

rule("view _unsafe_view reshape squeeze")(lambda g, y, x, *_: reshaped(g, x, y.shape))
rule("unsqueeze")(lambda g, y, x, dim: g.add("unsqueeze", x, dim=dim))
rule("expand")(lambda g, y, x, *_: g.add("expand", x, shape=list(y.shape)))
rule("full")(lambda g, y, _, value, *__: filled(g, y, value))
rule("full_like fill")(lambda g, y, _, value, *__: filled(g, y, value))
rule("scalar_tensor")(lambda g, y, value, *_: filled(g, y, value))
rule("empty empty_permuted empty_strided")(lambda g, y, *_: filled(g, y, 0))


def filled(g: Graph, y: Any, value: Any) -> Value:
    if isinstance(value, Value):
        return g.add("expand", typed(g, value, y), shape=list(y.shape))
    return g.add(
        "full",
        shape=list(y.shape),
        value=int(value) if isinstance(value, bool) else value,
        dtype=dtype_name(y.dtype),
    )


@rule("arange.start_step")
def arange(g: Graph, y: Any, start: Any, end: Any, step: Any, *_: Any) -> Value:
    return g.add("arange", start=start, end=end, step=step, dtype=dtype_name(y.dtype))


@rule("permute")
def permute(g: Graph, y: Any, x: Value, dims: list[int]) -> Value:
    return g.add("permute", x, dims=[dim % len(dims) for dim in dims])


@rule("slice")
def slice_of(g: Graph, y: Any, x: Value, dim: int, start: Any, end: Any, step: Any) -> Value:
    end = None if isinstance(end, int) and end >= 2**62 else end
    return g.add("slice", x, dim=dim, start=start, end=end, step=None if step == 1 else step)


@rule("select")
def select(g: Graph, y: Any, x: Value, dim: int, index: Any) -> Value:
    end = None if isinstance(index, int) and index == -1 else index + 1
    return reshaped(g, g.add("slice", x, dim=dim, start=index, end=end), y.shape)


@rule("split_with_sizes")
def split(g: Graph, y: Any, x: Value, sizes: list[Any], dim: int) -> list[Value]:
    return [
        g.add("slice", x, dim=dim, start=sum(sizes[:i]), end=sum(sizes[: i + 1])) for i in range(len(sizes))
    ]


@rule("cat")
def cat(g: Graph, y: Any, parts: list[Value], dim: int) -> Value:
    return g.add("cat", *(typed(g, part, y) for part in parts if part.rank == y.ndim), dim=dim)


@rule("repeat")
def repeat(g: Graph, y: Any, x: Value, counts: list[Any]) -> Value:
    shape = [1] * (len(counts) - x.rank) + x.shape
    spaced = reshaped(g, x, [n for size in shape for n in (1, size)])
    return reshaped(
        g,
        g.add("expand", spaced, shape=[n for pair in zip(counts, shape, strict=True) for n in pair]),
        y.shape,
    )


@rule("slice_scatter")
def slice_scatter(
    g: Graph, y: Any, x: Value, part: Value, dim: int, start: Any, end: Any, step: int
) -> Value:
    require(step == 1, "with a step")
    after = (
        []
        if end is None or (isinstance(end, int) and end >= 2**62)
        else [g.add("slice", x, dim=dim, start=end)]
    )
    return g.add(
        "cat",
        g.add("slice", x, dim=dim, end=0 if start is None else start),
        typed(g, part, y),
        *after,
        dim=dim,
    )


@rule("constant_pad_nd")
def pad(g: Graph, y: Any, x: Value, widths: list[Any], value: float) -> Value:
    require(all(not isinstance(width, int) or width >= 0 for width in widths), "with a negative width")
    shape = x.shape
    for i in range(len(widths) // 2):
        axis = len(shape) - 1 - i
        before, after = (
            g.add(
                "full",
                shape=[*shape[:axis], width, *shape[axis + 1 :]],
                value=value,
                dtype=dtype_name(y.dtype),
            )
            for width in widths[2 * i : 2 * i + 2]
        )
        x, shape[axis] = g.add("cat", before, x, after, dim=axis), y.shape[axis]
    return x


# Indexing

rule("gather")(lambda g, y, x, dim, index, _: g.add("gather", x, index, dim=dim))
rule("index_select")(
    lambda g, y, x, dim, index: reshaped(g, look_up(g, x, {dim % x.rank: index}, True), y.shape)
)
rule("flip")(lambda g, y, x, dims: reduce(lambda value, dim: flipped(g, value, y, dim % y.ndim), dims, x))


def flipped(g: Graph, x: Value, y: Any, dim: int) -> Value:
    places = g.add("sub", y.shape[dim] - 1, g.add("arange", end=y.shape[dim]))
    places = reshaped(g, places, [y.shape[dim] if axis == dim else 1 for axis in range(y.ndim)])
    return g.add("gather", x, g.add("expand", places, shape=list(y.shape)), dim=dim)


@rule("embedding")
def embedding(g: Graph, y: Any, table: Value, ids: Value, padding: int, by_frequency: bool, _: bool) -> Value:
    require(not by_frequency, "with scale_grad_by_freq")
    return g.add("embedding", ids, table, padding_idx=None if padding < 0 else padding)


def look_up(g: Graph, x: Value, indices: dict[int, Value], in_place: bool) -> Value:
    """The indexed axes become the rows of a table. The caller restores the result's own axes."""
    rest = [axis for axis in range(x.rank) if axis not in indices]
    table = reshaped(
        g, g.add("permute", x, dims=[*indices, *rest]), [-1, math.prod(x.shape[a] for a in rest)]
    )
    row = None
    for axis, index in indices.items():
        require(
            index.example.dtype not in (torch.bool, torch.uint8),
            "with a mask, whose size depends on the data",
        )
        place = g.add("where", g.add("lt", index, 0), g.add("add", index, x.shape[axis]), index)
        row = place if row is None else g.add("add", g.add("mul", row, x.shape[axis]), place)
    found, before = g.add("embedding", row, table), math.prod(x.shape[: min(indices)])
    if not in_place or not min(indices):
        return found
    after = math.prod(x.shape[max(indices) + 1 :])
    return g.add("permute", reshaped(g, found, [-1, before, after]), dims=[1, 0, 2])


@rule("index _unsafe_index")
def index(g: Graph, y: Any, x: Value, listed: list[Value | None]) -> Value:
    indices = {axis: index for axis, index in enumerate(listed) if index is not None}
    return reshaped(g, look_up(g, x, indices, max(indices) - min(indices) < len(indices)), y.shape)


@rule("topk")
def topk(g: Graph, y: Any, x: Value, k: Any, dim: int, largest: bool, _: bool) -> list[Value]:
    places = g.add("topk", x, k=k, dim=dim, largest=largest)
    return [g.add("gather", x, places, dim=dim), places]


# Reductions


def reduction(op: str) -> Rule:
    def apply(g: Graph, y: Any, x: Value, dim: Any = None, keepdim: Any = False, *_: Any) -> Value:
        over = None if isinstance(dim, torch.dtype) or (isinstance(dim, list) and not dim) else dim
        return g.add(op, x if op == "argmax" else typed(g, x, y), dim=over, keepdim=keepdim or None)

    return apply


RULES |= {op: reduction(op) for op in ("sum", "mean", "amax", "amin", "argmax", "logsumexp")}
rule("max.default")(lambda g, y, x: g.add("amax", x))
rule("min.default")(lambda g, y, x: g.add("amin", x))
rule("argmin")(lambda g, y, x, dim, keepdim: g.add("argmax", g.add("neg", x), dim=dim, keepdim=keepdim))
rule("any")(
    lambda g, y, x, dim=None, keepdim=False: g.add(
        "gt", g.add("sum", g.add("ne", x, 0), dim=dim, keepdim=keepdim), 0
    )
)
rule("cumsum")(lambda g, y, x, dim, _: g.add("cumsum", typed(g, x, y), dim=dim))
rule("softmax _softmax _safe_softmax")(lambda g, y, x, dim, *_: g.add("softmax", typed(g, x, y), dim=dim))
rule("log_softmax _log_softmax")(lambda g, y, x, dim, *_: g.add("log_softmax", typed(g, x, y), dim=dim))
rule("var.correction")(
    lambda g, y, x, dim, correction, keepdim: g.add("var", x, dim=dim, keepdim=keepdim, correction=correction)
)


def extreme(sign: int) -> Rule:
    """Unlike amax, it sends the whole gradient to one element."""

    def apply(g: Graph, y: Any, x: Value, dim: int, _: bool) -> list[Value]:
        place = g.add("argmax", x if sign > 0 else g.add("neg", x), dim=dim, keepdim=True)
        return [reshaped(g, value, y[0].shape) for value in (g.add("gather", x, place, dim=dim), place)]

    return apply


RULES |= {"max.dim": extreme(1), "min.dim": extreme(-1)}


@rule("linalg_vector_norm")
def vector_norm(g: Graph, y: Any, x: Value, order: float, dim: Any, keepdim: bool, _: Any) -> Value:
    require(order in (1, 2), "of an order other than 1 or 2")
    total = g.add("sum", g.add("abs", x) if order == 1 else g.add("mul", x, x), dim=dim, keepdim=keepdim)
    if order == 1:
        return total
    is_zero = g.add("eq", total, 0)  # where PyTorch's gradient is 0, not NaN
    return g.add("where", is_zero, 0, g.add("sqrt", g.add("where", is_zero, 1, total)))
