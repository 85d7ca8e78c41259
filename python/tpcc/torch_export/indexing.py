"""Writing at computed places, views by strides, bags and searches."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from tpcc.torch_export.graph import Graph, Value, dtype_name
from tpcc.torch_export.ops import Rule, along, is_empty, is_one, require, reshaped, rule, typed, whole_rule

aten = torch.ops.aten
MASK_TYPES = (torch.bool, torch.uint8)
BAG_MODES = ("sum", "mean", "max")


def flattened(g: Graph, x: Value) -> Value:
    return reshaped(g, x, [math.prod(x.shape)])


# Scatters


@rule("scatter")
def scatter(g: Graph, y: Any, x: Value, dim: int, index: Value, source: Any, how: str | None = None) -> Any:
    if how:
        return scatter_reduce(g, y, x, dim, index, source, "sum" if how == "add" else "prod", True)
    return x if is_empty(index) else g.add("scatter", x, index, typed(g, source, y), dim=dim)


@rule("scatter_reduce")
def scatter_reduce(
    g: Graph, y: Any, x: Value, dim: int, index: Value, source: Any, how: str, own: bool
) -> Value:
    if is_empty(index):
        return x
    return g.add("scatter_reduce", x, index, typed(g, source, y), dim=dim, reduce=how, include_self=own)


@rule("scatter_add")
def scatter_add(g: Graph, y: Any, x: Value, dim: int, index: Value, source: Value) -> Value:
    return x if is_empty(index) else g.add("scatter_add", x, index, source, dim=dim)


def by_slices(g: Graph, index: Value, dim: int, shape: list[Any]) -> Value:
    """A place for each slice, as an index for each element."""
    shape = list(shape) or [1]
    shape[dim] = math.prod(index.shape)
    return g.add("expand", along(g, index, shape[dim], dim, len(shape)), shape=shape)


@whole_rule("index_add")
def index_add(g: Graph, y: Any, x: Value, dim: int, index: Value, source: Value, alpha: Any) -> Value:
    return g.add("index_add", x, index, source, dim=dim, alpha=None if is_one(alpha) else alpha)


@whole_rule("index_copy")
def index_copy(g: Graph, y: Any, x: Value, dim: int, index: Value, source: Value) -> Value:
    return g.add("scatter", x, by_slices(g, index, dim, x.shape), source, dim=dim)


@whole_rule("index_reduce")
def index_reduce(
    g: Graph, y: Any, x: Value, dim: int, index: Value, source: Value, how: str, own: bool
) -> Value:
    places = by_slices(g, index, dim, x.shape)
    return g.add("scatter_reduce", x, places, source, dim=dim, reduce=how, include_self=own)


@whole_rule("index_fill")
def index_fill(g: Graph, y: Any, x: Value, dim: int, index: Value, value: Any) -> Value:
    """By a mask, so that a slice that is listed twice counts once in the value's gradient."""
    size = x.shape[dim] if x.rank else 1
    is_filled = g.add("index_put", g.add("full", shape=[size], value=0, dtype="bool"), index, 1)
    return g.add("where", along(g, is_filled, size, dim, x.rank), typed(g, value, y), x)


@whole_rule("take")
def take(g: Graph, y: Any, x: Value, index: Value) -> Value:
    places = g.add("where", g.add("lt", index, 0), g.add("add", index, math.prod(x.shape)), index)
    return reshaped(
        g, g.add("index_select", flattened(g, x), reshaped(g, places, [y.numel()]), dim=0), y.shape
    )


@whole_rule("put")
def put(g: Graph, y: Any, x: Value, index: Value, source: Value, adds: bool) -> Value:
    operands = (flattened(g, value) for value in (x, index, source))
    return reshaped(g, g.add("index_put", *operands, accumulate=adds or None), y.shape)


@whole_rule("max_unpool2d max_unpool3d")
def max_unpool(g: Graph, y: Any, x: Value, places: Value, size: list[Any], *_: Any) -> Value:
    rows = x.shape[: -len(size)]
    zeros = g.add("full", shape=[*rows, math.prod(size)], value=0, dtype=dtype_name(y.dtype))
    operands = (reshaped(g, value, [*rows, math.prod(x.shape[len(rows) :])]) for value in (places, x))
    return reshaped(g, g.add("scatter", zeros, *operands, dim=-1), y.shape)


def dealt_out(g: Graph, mask: Value, rows: Value) -> Value:
    """For each element of a flat mask, the next of the rows if it is true, and any of them otherwise."""
    places = g.add("where", mask, g.add("sub", g.add("cumsum", mask, dim=0), 1), 0)
    return g.add("index_select", rows, places, dim=0)


@whole_rule("masked_scatter")
def masked_scatter(g: Graph, y: Any, x: Value, mask: Value, source: Value) -> Value:
    flat = reshaped(g, g.add("expand", mask, shape=list(y.shape)), [math.prod(y.shape)])
    values = 0 if is_empty(source) else reshaped(g, dealt_out(g, flat, flattened(g, source)), y.shape)
    return g.add("where", mask, values, x)


def put_under_mask(g: Graph, y: Any, x: Value, axis: int, mask: Value, value: Value, adds: bool) -> Value:
    """The mask covers the axes from `axis` on, and stands for one axis of the value."""
    after = x.shape[axis + mask.rank :]
    shape = [1] * (axis + 1 + len(after) - value.rank) + value.shape
    shape = shape[len(shape) - axis - 1 - len(after) :]
    is_set = g.add("cast", mask, dtype="bool")
    values = reshaped(g, typed(g, value, y), shape)
    if is_empty(value):
        return x
    if is_one(shape[axis]):
        values = reshaped(g, values, [*shape[:axis], *[1] * mask.rank, *shape[axis + 1 :]])
    else:
        rows = g.add("transpose", values, dim0=0, dim1=axis)
        values = g.add("transpose", dealt_out(g, reshaped(g, is_set, [-1]), rows), dim0=0, dim1=axis)
        values = reshaped(g, values, [*shape[:axis], *mask.shape, *shape[axis + 1 :]])
    is_set = reshaped(g, is_set, [*mask.shape, *[1] * len(after)])
    return g.add("where", is_set, g.add("add", x, values) if adds else values, x)


@whole_rule("index_put _unsafe_index_put")
def index_put(g: Graph, y: Any, x: Value, listed: list[Value | None], value: Value, adds: bool) -> Value:
    """tpcc indexes the first axes, so the indexed ones move there, in x and in the value."""
    indices = {axis: index for axis, index in enumerate(listed) if index is not None}
    first = min(indices)
    if any(index.example.dtype in MASK_TYPES for index in indices.values()):
        require(len(indices) == 1, "with a mask beside other indices")
        return put_under_mask(g, y, x, first, indices[first], value, adds)
    order = [*indices, *(axis for axis in range(x.rank) if axis not in indices)]
    picked = max(index.rank for index in indices.values())
    rank = picked + x.rank - len(indices)
    values = reshaped(g, typed(g, value, y), ([1] * rank + value.shape)[value.rank :])
    if first and max(indices) - first < len(indices):  # neighbours stay where they are in PyTorch
        moved = [*range(first, first + picked), *range(first), *range(first + picked, rank)]
        values = g.add("permute", values, dims=moved)
    table = g.add("permute", x, dims=order)
    table = g.add("index_put", table, *indices.values(), values, accumulate=adds or None)
    return g.add("permute", table, dims=[order.index(axis) for axis in range(x.rank)])


# Views, and writing through them

whole_rule("flip")(lambda g, y, x, dims: g.add("flip", x, dims=dims))
whole_rule("roll")(lambda g, y, x, shifts, dims: g.add("roll", x, shifts=shifts, dims=dims or None))
whole_rule("unfold unfold_copy")(
    lambda g, y, x, dim, size, step: g.add("unfold", x, dimension=dim, size=size, step=step)
)


def diagonal_of(g: Graph, x: Value, shape: list[Any], offset: int, dim1: int, dim2: int, count: Any) -> Value:
    """With the two axes as one, it is a slice with a step."""
    pair = [dim1 % len(shape), dim2 % len(shape)]
    others = [axis for axis in range(len(shape)) if axis not in pair]
    height, width = (shape[axis] for axis in pair)
    moved = g.add("permute", x, dims=[*others, *pair])
    flat = reshaped(g, moved, [*(shape[axis] for axis in others), height * width])
    start = offset if offset >= 0 else -offset * width
    return g.add("slice", flat, dim=-1, start=start, end=start + count * (width + 1), step=width + 1)


@whole_rule("diagonal diagonal_copy")
def diagonal(g: Graph, y: Any, x: Value, offset: int, dim1: int, dim2: int) -> Value:
    return diagonal_of(g, x, x.shape, offset, dim1, dim2, y.shape[-1])


def written_through(g: Graph, y: Any, x: Value, view: Callable[[Value], Value], source: Value) -> Value:
    """The view of each element's own position says where the source goes."""
    positions = reshaped(g, g.add("arange", end=math.prod(x.shape)), x.shape)
    return reshaped(g, g.add("index_put", flattened(g, x), view(positions), typed(g, source, y)), y.shape)


@whole_rule("diagonal_scatter")
def diagonal_scatter(g: Graph, y: Any, x: Value, source: Value, offset: int, dim1: int, dim2: int) -> Value:
    count = source.shape[-1]
    return written_through(g, y, x, lambda at: diagonal_of(g, at, x.shape, offset, dim1, dim2, count), source)


@rule("slice_scatter")
def slice_scatter(
    g: Graph, y: Any, x: Value, part: Value, dim: int, start: Any, end: Any, step: int
) -> Value:
    end = None if isinstance(end, int) and end >= 2**62 else end
    if step != 1:
        places = g.add("slice", g.add("arange", end=x.shape[dim]), start=start, end=end, step=step)
        spread = g.add("expand", along(g, places, part.shape[dim], dim, x.rank), shape=part.shape)
        return g.add("scatter", x, spread, typed(g, part, y), dim=dim)
    if is_empty(part):
        return x
    after = [] if end is None else [g.add("slice", x, dim=dim, start=end)]
    before = g.add("slice", x, dim=dim, end=0 if start is None else start)
    return g.add("cat", before, typed(g, part, y), *after, dim=dim)


def storage_order(x: Value) -> list[int]:
    """The order of the axes in PyTorch's memory, which x must fill."""
    example = x.example
    hints = [stride.node.hint if isinstance(stride, torch.SymInt) else stride for stride in example.stride()]
    order = sorted(range(x.rank), key=lambda axis: -hints[axis])
    fills = example.permute(order).is_contiguous() and example.storage_offset() == 0
    require(fills, "of a tensor that does not fill its memory")
    return order


def strided_like(g: Graph, x: Value, other: Value, size: Any, stride: Any, offset: Any) -> Value:
    """A view of another value, as if that lay in memory as x does."""
    stored = g.add("permute", other, dims=storage_order(x))
    return g.add("as_strided", stored, size=size, stride=stride, storage_offset=offset)


whole_rule("as_strided as_strided_copy")(lambda g, y, x, *view: strided_like(g, x, x, *view))


@whole_rule("as_strided_scatter")
def as_strided_scatter(g: Graph, y: Any, x: Value, source: Value, *view: Any) -> Value:
    return written_through(g, y, x, lambda at: strided_like(g, x, at, *view), source)


def with_gradient_only_in(view: Node, base: Node) -> Node:
    """The base's value. A strided view may read beyond its operand, but PyTorch sends no gradient there."""
    shown = view.meta["val"]
    if str(shown.numel()) == str(base.meta["val"].numel()) or "0" in map(str, shown.stride()):
        return base
    stopped = base.graph.call_function(aten.detach.default, (base,))
    geometry = list(shown.shape), list(shown.stride()), shown.storage_offset()
    joined = base.graph.call_function(aten.as_strided_scatter.default, (stopped, view, *geometry))
    stopped.meta = joined.meta = base.meta
    return joined


def read_strided_views_from_bases(graph: torch.fx.Graph) -> None:
    """Their strides and offset count the elements of memory, of which their operand may show only some."""
    for node in graph.find_nodes(op="call_function", target=aten.as_strided.default):
        operand, size, stride, *_ = node.args
        base = operand
        while getattr(base.target, "is_view", False) and base.target is not aten.detach.default:
            base = base.args[0]
        with graph.inserting_before(node):
            base = with_gradient_only_in(operand, base)
        node.args, node.kwargs = (base, size, stride, node.meta["val"].storage_offset()), {}


# Bags


def matrix_of_bags(g: Graph, ids: Value, offsets: Value) -> Value | None:
    """The matrix that PyTorch has flattened into these ids, if the offsets are those of its rows."""
    matrix = ids.operands[0] if ids.op == "reshape" else None
    if matrix is None or matrix.example is None or matrix.rank != 2 or offsets.op != "arange":
        return None
    counting = [offsets.attributes[key] for key in ("start", "end", "step")]
    return matrix if counting == g.setting([0, ids.shape[0], matrix.shape[1]]) else None


@rule("_embedding_bag _embedding_bag_forward_only")
def embedding_bag(
    g: Graph,
    y: Any,
    table: Value,
    ids: Value,
    offsets: Value,
    by_frequency: bool,
    mode: int,
    _: bool,
    weights: Value | None,
    has_last: bool,
    padding: int,
) -> list[Value | None]:
    require(not by_frequency, "with scale_grad_by_freq")
    settings = {"mode": BAG_MODES[mode], "padding_idx": None if padding < 0 else padding}
    if not has_last and (matrix := matrix_of_bags(g, ids, offsets)):  # whose rows divide with the batch
        extra = [0, reshaped(g, weights, matrix.shape)] if weights else []
        bags = g.add("embedding_bag", matrix, table, *extra, **settings)
    else:
        bags = g.add("embedding_bag", ids, table, offsets, weights, **settings, include_last_offset=has_last)
    return [bags, None, None, None]


# Searches


def count_before(g: Graph, y: Any, sequence: Value, values: Any, right: bool) -> Value:
    """Each value meets the whole of the sequence's last axis, in one fused sum. NaN comes last."""
    values = g.add("unsqueeze", values, dim=-1) if isinstance(values, Value) else values
    is_after = g.add("gt" if right else "ge", sequence, values)
    return g.add("cast", g.add("sum", g.add("logical_not", is_after), dim=-1), dtype=dtype_name(y.dtype))


@whole_rule("searchsorted")
def searchsorted(
    g: Graph, y: Any, sequence: Value, values: Any, _: bool, right: bool, side: Any, __: Any
) -> Value:
    """Counting needs no order, and so no sorter."""
    rows = sequence if sequence.rank == 1 else g.add("unsqueeze", sequence, dim=-2)
    return count_before(g, y, rows, values, right or side == "right")


whole_rule("bucketize")(lambda g, y, values, bounds, _, right: count_before(g, y, bounds, values, right))


@rule("repeat_interleave.Tensor")
def repeat_interleave(g: Graph, y: Any, counts: Value, _: Any) -> Value:
    ends = g.add("cumsum", counts, dim=0)
    return count_before(g, y, ends, g.add("arange", end=y.shape[0]), True)


def triangle_places(g: Graph, test: str, height: Any, width: Any, offset: Any, count: Any) -> list[Value]:
    """Its rows and its columns. A stable sort brings the positions that are inside it to the front."""
    rows = reshaped(g, g.add("arange", end=height), [height, 1])
    is_inside = g.add(test, g.add("sub", g.add("arange", end=width), rows), offset)
    order = g.add("sort", reshaped(g, is_inside, [height * width]), descending=True)
    places = g.add("slice", order, end=count)
    return [g.add(op, places, torch.sym_max(width, 1)) for op in ("floor_divide", "remainder")]


def triangle(test: str) -> Rule:
    def apply(g: Graph, y: Any, height: Any, width: Any, offset: Any, *_: Any) -> Value:
        pair = g.add("cat", *triangle_places(g, test, height, width, offset, y.shape[1]))
        return g.add("cast", reshaped(g, pair, y.shape), dtype=dtype_name(y.dtype))

    return apply


whole_rule("triu_indices")(triangle("ge"))
whole_rule("tril_indices")(triangle("le"))
