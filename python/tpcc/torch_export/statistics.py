"""Products, running values, ranks, norms and distances."""

import math
from typing import Any

from tpcc.torch_export.graph import Graph, Value, dtype_name
from tpcc.torch_export.indexing import flattened, triangle_places
from tpcc.torch_export.ops import Rule, filled, is_empty, reduction, reshaped, rule, typed, whole_rule

whole_rule("prod")(reduction("prod"))
whole_rule("cumprod")(lambda g, y, x, dim, _: g.add("cumprod", typed(g, x, y), dim=dim))
whole_rule("logcumsumexp")(lambda g, y, x, dim: g.add("logcumsumexp", x, dim=dim))


def running_extreme(op: str) -> Rule:
    def apply(g: Graph, y: Any, x: Value, dim: int) -> list[Value]:
        values = g.add(op, x, dim=dim)
        return [values, g.result(values, 1)]

    return apply


whole_rule("cummax")(running_extreme("cummax"))
whole_rule("cummin")(running_extreme("cummin"))


def with_mean(op: str) -> Rule:
    def apply(g: Graph, y: Any, x: Value, dim: Any, correction: Any, keepdim: bool) -> list[Value]:
        return [
            g.add(op, x, dim=dim, keepdim=keepdim, correction=correction),
            g.add("mean", x, dim=dim, keepdim=keepdim),
        ]

    return apply


whole_rule("var_mean.correction")(with_mean("var"))
whole_rule("std_mean.correction")(with_mean("std"))


# Ranks. Each works on the last axis of its rows.


def as_rows(g: Graph, x: Value, dim: int) -> Value:
    return g.add("transpose", x, dim0=dim, dim1=-1) if x.rank else reshaped(g, x, [1])


def of_rank(g: Graph, y: Any, rows: Value, dim: int, rank: Value) -> list[Value]:
    """The value and the index that a stable sort puts in that place, of which each row has one."""
    place = g.add("gather", g.add("sort", rows), rank, dim=-1)
    results = g.add("gather", rows, place, dim=-1), place
    return [reshaped(g, g.add("transpose", x, dim0=dim, dim1=-1), y[0].shape) for x in results]


def count_in_rows(g: Graph, marks: Value) -> Value:
    return g.add("sum", marks, dim=-1, keepdim=True)


@whole_rule("kthvalue")
def kthvalue(g: Graph, y: Any, x: Value, k: Any, dim: int, _: bool) -> list[Value]:
    shape = x.shape or [1]
    shape[dim] = 1
    rank = g.add("transpose", g.add("full", shape=shape, value=k - 1, dtype="i32"), dim0=dim, dim1=-1)
    return of_rank(g, y, as_rows(g, x, dim), dim, rank)


def middle_rank(g: Graph, rows: Value, skips_nan: bool) -> Value:
    """The lower of two middles. NaNs sort last, so the first of them comes after all numbers."""
    numbers = count_in_rows(g, g.add("eq", rows, rows))
    middle = g.add("divide", g.add("sub", numbers, 1), 2, rounding_mode="trunc")
    has_nan = g.add("gt", count_in_rows(g, g.add("ne", rows, rows)), 0)
    return middle if skips_nan else g.add("where", has_nan, numbers, middle)


def median(skips_nan: bool) -> Rule:
    def apply(g: Graph, y: Any, x: Value, dim: int | None = None, _: bool = False) -> Any:
        if dim is not None:
            rows = as_rows(g, x, dim)
            return of_rank(g, y, rows, dim, middle_rank(g, rows, skips_nan))
        if is_empty(x):
            return filled(g, y, math.nan)
        row = flattened(g, x)
        value, _place = of_rank(g, [y], row, -1, middle_rank(g, row, skips_nan))
        if not y.is_floating_point():
            return value
        # The elements that equal it share its gradient, as they do a maximum's.
        largest = g.add("amax", g.add("where", g.add("eq", row, value), row, -math.inf))
        return g.add("where", g.add("eq", value, value), largest, value)

    return apply


whole_rule("median")(median(False))
whole_rule("nanmedian")(median(True))


@whole_rule("mode")
def mode(g: Graph, y: Any, x: Value, dim: int, _: bool) -> list[Value]:
    """The smallest of the most frequent values, at its last place."""
    rows = as_rows(g, x, dim)
    ordered = g.add("gather", rows, g.add("sort", rows), dim=-1)
    pairs = g.add("eq", g.add("unsqueeze", ordered, dim=-1), g.add("unsqueeze", ordered, dim=-2))
    counts = g.add("clamp", g.add("sum", pairs, dim=-1), min=1)
    first, most = (g.add(op, counts, dim=-1, keepdim=True) for op in ("argmax", "amax"))
    return of_rank(g, y, rows, dim, g.add("add", first, g.add("sub", most, 1)))


@whole_rule("histc")
def histc(g: Graph, y: Any, x: Value, bins: int, low: Any, high: Any) -> Value:
    """Equal bounds stand for those of the data, and if those are equal too they move apart by 1."""
    row = g.add("detach", flattened(g, x))
    if low == high and not is_empty(x):
        low, high = g.add("amin", row), g.add("amax", row)
    is_flat = g.add("cast", g.add("eq", low, high), dtype="f32")
    low, high = g.add("sub", low, is_flat), g.add("add", high, is_flat)
    is_inside = g.add("logical_and", g.add("ge", row, low), g.add("le", row, high))
    place = g.add("div", g.add("mul", g.add("sub", row, low), bins), g.add("sub", high, low))
    place = g.add("cast", g.add("clamp", g.add("where", is_inside, place, 0), max=bins - 1), dtype="i32")
    return g.add("scatter_add", filled(g, y, 0), place, is_inside, dim=0)


# Norms


def root(g: Graph, total: Value, order: float = 2) -> Value:
    is_zero = g.add("le", total, 0)  # where PyTorch's gradient is 0, not NaN
    positive = g.add("where", is_zero, 1, total)
    return g.add(
        "where", is_zero, 0, g.add("sqrt", positive) if order == 2 else g.add("pow", positive, 1 / order)
    )


def norm(g: Graph, x: Value, order: float, dim: Any, keepdim: bool) -> Value:
    def reduced(op: str, terms: Value) -> Value:
        return g.add(op, terms, dim=dim, keepdim=keepdim)

    if order == 2:
        return root(g, reduced("sum", g.add("mul", x, x)))
    if order == 0:
        return g.add("cast", reduced("sum", g.add("ne", x, 0)), dtype="f32")
    sizes = g.add("abs", x)
    if order in (1, math.inf, -math.inf):
        return reduced("sum" if order == 1 else "amax" if order > 0 else "amin", sizes)
    is_zero = g.add("eq", x, 0)  # which has no gradient, whatever the order
    powers = g.add("pow", g.add("where", is_zero, 1, sizes), order)
    total = reduced("sum", g.add("where", is_zero, 0 if order > 0 else math.inf, powers))
    return root(g, total, order) if order > 0 else g.add("pow", total, 1 / order)


@rule("linalg_vector_norm")
def vector_norm(g: Graph, y: Any, x: Value, order: float, dim: Any, keepdim: bool, _: Any) -> Value:
    value = norm(g, typed(g, x, y), order, dim, keepdim)
    return value if order else g.add("cast", value, dtype=dtype_name(y.dtype))


rule("dist")(lambda g, y, a, b, order: norm(g, g.add("sub", a, b), order, None, False))


@rule("_cdist_forward")
def distances(g: Graph, y: Any, a: Value, b: Value, order: float, _: Any) -> Value:
    if is_empty(a) or is_empty(b):
        return filled(g, y, 0)
    gaps = g.add("sub", g.add("unsqueeze", a, dim=-2), g.add("unsqueeze", b, dim=-3))
    return norm(g, gaps, order, -1, False)


@rule("_pdist_forward")
def distances_within(g: Graph, y: Any, x: Value, order: float) -> Value:
    if is_empty(x):
        return filled(g, y, 0)
    pair = triangle_places(g, "ge", x.shape[0], x.shape[0], 1, y.shape[0])
    return norm(g, g.add("sub", *(g.add("index_select", x, rows, dim=0) for rows in pair)), order, -1, False)


@rule("_euclidean_dist")
def distances_by_products(g: Graph, y: Any, a: Value, b: Value) -> Value:
    b = g.add("transpose", b, dim0=-2, dim1=-1)
    squares = (g.add("sum", g.add("mul", x, x), dim=dim, keepdim=True) for x, dim in ((a, -1), (b, -2)))
    return root(g, g.add("sub", g.add("add", *squares), g.add("mul", g.add("matmul", a, b), 2)))
