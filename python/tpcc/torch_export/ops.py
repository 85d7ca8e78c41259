"""Each ATen op in tpcc's ops. PyTorch decomposes those that are not here.

A rule takes the graph, a fake tensor like its result, and the op's arguments, defaults included.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from tpcc.torch_export.counting import counted_order
from tpcc.torch_export.dtypes import NARROW_TYPES, converted
from tpcc.torch_export.graph import Graph, Value, dtype_name
from tpcc.torch_export.problems import Unsupported

Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}
WHOLE: set[str] = set()  # the ops whose rule comes before any decomposition that PyTorch has


def rule(names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def whole_rule(names: str) -> Callable[[Rule], Rule]:
    WHOLE.update(names.split())
    return rule(names)


def require(condition: object, what: str) -> None:
    if not condition:
        raise Unsupported(what)


def typed(g: Graph, x: Any, like: Any) -> Any:
    """In tpcc a whole number is an integer however it is spelled, so PyTorch's promotion is made explicit."""
    return converted(g, x, like.dtype)


def reshaped(g: Graph, x: Value, shape: Any) -> Value:
    return g.add("reshape", x, shape=list(shape))


def along(g: Graph, x: Value, size: Any, dim: int, rank: int) -> Value:
    """x's elements along one axis of so many."""
    return reshaped(g, x, [size if axis == dim % rank else 1 for axis in range(rank)])


def is_empty(x: Any) -> bool:
    return any(isinstance(size, int) and not size for size in x.shape)


def is_one(x: Any) -> bool:
    """Comparing a symbolic size with 1 would put a condition on it."""
    return str(x) in ("1", "1.0")


# Pointwise


def arithmetic(op: str) -> Rule:
    return lambda g, y, *operands: g.add(op, *(typed(g, x, y) for x in operands))


def plain(op: str) -> Rule:
    return lambda g, y, *operands: g.add(op, *operands)


def comparison(op: str) -> Rule:
    """Beside a narrow integer, a number wraps too."""

    def apply(g: Graph, y: Any, *operands: Any) -> Value:
        common = torch.result_type(*(x.example if isinstance(x, Value) else like_number(x) for x in operands))
        return g.add(op, *(converted(g, x, common) if common in NARROW_TYPES else x for x in operands))

    return apply


def like_number(x: Any) -> Any:
    return {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}.get(type(x), x)


def same_names(make: Callable[[str], Rule], names: str) -> None:
    RULES.update({name: make(name) for name in names.split()})


same_names(arithmetic, "neg abs exp expm1 log log1p sqrt rsqrt sin cos tanh sigmoid erf relu silu")
same_names(arithmetic, "mul pow maximum minimum")
same_names(plain, "logical_and logical_or logical_not matmul linear")
same_names(comparison, "eq ne lt le gt ge")
rule("mm bmm")(plain("matmul"))
rule("alias clone contiguous lift_fresh_copy")(lambda g, y, x, *_: x)
rule("reciprocal")(lambda g, y, x: g.add("div", 1, x))
rule("logical_xor")(lambda g, y, a, b: g.add("ne", typed(g, a, y), typed(g, b, y)))
rule("gelu")(lambda g, y, x, kind: g.add("gelu", x, approximate=None if kind == "none" else kind))
rule("_to_copy")(lambda g, y, x, *_: typed(g, x, y))
rule("copy")(lambda g, y, _, x, *__: g.add("expand", typed(g, x, y), shape=list(y.shape)))
rule("where")(lambda g, y, c, a, b: g.add("where", c, typed(g, a, y), typed(g, b, y)))
rule("masked_fill")(lambda g, y, x, mask, value: g.add("where", mask, typed(g, value, y), x))
rule("leaky_relu")(lambda g, y, x, slope: g.add("where", g.add("gt", x, 0), x, g.add("mul", x, slope)))
rule("isnan")(lambda g, y, x: g.add("ne", x, x))
rule("isinf")(lambda g, y, x: g.add("eq", g.add("abs", x), math.inf))


def with_alpha(op: str) -> Rule:
    def apply(g: Graph, y: Any, a: Any, b: Any, alpha: Any = 1) -> Value:
        b = typed(g, b, y)
        return g.add(op, typed(g, a, y), b if alpha == 1 else g.add("mul", b, alpha))

    return apply


RULES |= {"add": with_alpha("add"), "sub": with_alpha("sub")}


@rule("dropout native_dropout")
def dropout(g: Graph, y: Any, x: Value, p: float, training: bool | None) -> Any:
    dropped = g.add("dropout", x, p=p) if training is not False and p else x
    return [dropped, None] if isinstance(y, tuple | list) else dropped


# Gradients


@rule("detach")
def detached(g: Graph, y: Any, x: Value) -> Value:
    return g.add("detach", x) if x.varies else x


rule("tpcc::incoming_gradient")(plain("incoming_gradient"))


@rule("tpcc::custom_gradient")
def custom_gradient(
    g: Graph, y: Any, value: Value, incoming: Value, sources: list[Value], gradients: list[Value]
) -> Value:
    pairs = [x for pair in zip(sources, gradients, strict=True) if pair[0].varies for x in pair]
    return g.add("custom_gradient", value, incoming, *pairs) if pairs else detached(g, y, value)


# Shapes and sources

rule("view view_copy _unsafe_view reshape squeeze")(lambda g, y, x, *_: reshaped(g, x, y.shape))
rule("unsqueeze")(lambda g, y, x, dim: g.add("unsqueeze", x, dim=dim))
rule("expand")(lambda g, y, x, *_: g.add("expand", x, shape=list(y.shape)))
rule("full")(lambda g, y, _, value, *__: filled(g, y, value))
rule("full_like fill")(lambda g, y, _, value, *__: filled(g, y, value))
rule("scalar_tensor")(lambda g, y, value, *_: filled(g, y, value))
rule("empty empty_permuted empty_strided new_empty_strided")(lambda g, y, *_: filled(g, y, 0))


def filled(g: Graph, y: Any, value: Any) -> Value:
    if isinstance(value, Value):
        return g.add("expand", typed(g, value, y), shape=list(y.shape))
    value = typed(g, value, y)
    return g.add(
        "full",
        shape=list(y.shape),
        value=int(value) if isinstance(value, bool) else value,
        dtype=dtype_name(y.dtype),
    )


@rule("arange.start_step")
def arange(g: Graph, y: Any, start: Any, end: Any, step: Any, *_: Any) -> Value:
    start, end, step = (int(x) if isinstance(x, bool) else x for x in (start, end, step))
    return g.add("arange", start=start, end=end, step=step, dtype=dtype_name(y.dtype))


@rule("permute permute_copy")
def permute(g: Graph, y: Any, x: Value, dims: list[int]) -> Value:
    return g.add("permute", x, dims=[dim % len(dims) for dim in dims])


@rule("slice")
def slice_of(g: Graph, y: Any, x: Value, dim: int, start: Any, end: Any, step: Any) -> Value:
    end = None if isinstance(end, int) and end >= 2**62 else end
    return g.add("slice", x, dim=dim, start=start, end=end, step=None if step == 1 else step)


@rule("narrow_copy")
def narrow(g: Graph, y: Any, x: Value, dim: int, start: Any, length: Any) -> Value:
    return g.add("slice", g.add("slice", x, dim=dim, start=start), dim=dim, end=length)


@rule("select")
def select(g: Graph, y: Any, x: Value, dim: int, index: Any) -> Value:
    end = None if isinstance(index, int) and index == -1 else index + 1
    return reshaped(g, g.add("slice", x, dim=dim, start=index, end=end), y.shape)


rule("unbind_copy")(lambda g, y, x, dim: [select(g, part, x, dim, i) for i, part in enumerate(y)])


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


# Indexing

rule("gather")(
    lambda g, y, x, dim, index, _: filled(g, y, 0) if is_empty(y) else g.add("gather", x, index, dim=dim)
)
rule("index_select")(lambda g, y, x, dim, index: g.add("index_select", x, index, dim=dim))


@rule("embedding")
def embedding(g: Graph, y: Any, table: Value, ids: Value, padding: int, by_frequency: bool, _: bool) -> Value:
    require(not by_frequency, "with scale_grad_by_freq")
    return g.add("embedding", ids, table, padding_idx=None if padding < 0 else padding)


def look_up(g: Graph, x: Value, indices: dict[int, Value], in_place: bool) -> Value:
    """The indexed axes become the rows of a table. The caller restores the result's own axes."""
    rest = [axis for axis in range(x.rank) if axis not in indices]
    height, width = (math.prod(x.shape[axis] for axis in axes) for axes in (indices, rest))
    table = reshaped(g, g.add("permute", x, dims=[*indices, *rest]), [height, width])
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
    if is_empty(y):
        return filled(g, y, 0)
    if order := counted_order(g, x, indices):
        return reshaped(g, g.add("permute", x, dims=order), y.shape)
    return reshaped(g, look_up(g, x, indices, max(indices) - min(indices) < len(indices)), y.shape)


@rule("topk")
def topk(g: Graph, y: Any, x: Value, k: Any, dim: int, largest: bool, _: bool) -> list[Value]:
    places = g.add("topk", x, k=k, dim=dim, largest=largest)
    return [g.add("gather", x, places, dim=dim), places]


@rule("sort.default")
def sort(g: Graph, y: Any, x: Value, dim: int, descending: bool) -> list[Value]:
    places = g.add("sort", x, dim=dim, descending=descending)
    return [g.add("gather", x, places, dim=dim), places]


@rule("sort.stable")
def stable_sort(g: Graph, y: Any, x: Value, _: bool, dim: int, descending: bool) -> Any:
    return sort(g, y, x, dim, descending)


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


def spread(op: str) -> Rule:
    return lambda g, y, x, dim, correction, keepdim: g.add(
        op, x, dim=dim, keepdim=keepdim, correction=correction
    )


RULES |= {"var.correction": spread("var"), "std.correction": spread("std")}


def extreme(sign: int) -> Rule:
    """Unlike amax, it sends the whole gradient to one element."""

    def apply(g: Graph, y: Any, x: Value, dim: int, _: bool) -> list[Value]:
        place = g.add("argmax", x if sign > 0 else g.add("neg", x), dim=dim, keepdim=True)
        return [reshaped(g, value, y[0].shape) for value in (g.add("gather", x, place, dim=dim), place)]

    return apply


RULES |= {"max.dim": extreme(1), "min.dim": extreme(-1)}
