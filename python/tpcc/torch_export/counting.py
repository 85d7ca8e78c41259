"""Indices that only count along an axis, as in transformers' masks. Indexing by them is a view."""

from typing import Any

from tpcc.torch_export.graph import Graph, Value


def _keeps_elements(node: Value) -> bool:
    settings = node.attributes
    if node.op == "slice":
        return bool(settings.get("start", 0) == 0 and "end" not in settings and settings.get("step", 1) == 1)
    if node.op == "cast":
        return bool(settings["dtype"] == "i64")
    return node.op in ("unsqueeze", "reshape") or (node.op == "add" and node.operands[1] == 0)


def _count_of(index: Any) -> Any:
    """n, if its elements are 0 to n - 1 in order; otherwise None."""
    while isinstance(index, Value) and _keeps_elements(index):
        index = index.operands[0]
    if not isinstance(index, Value) or index.op != "arange":
        return None
    starts_at_zero = index.attributes.get("start", 0) == 0 and index.attributes.get("step", 1) == 1
    return index.attributes["end"] if starts_at_zero else None


def counted_order(g: Graph, x: Value, indices: dict[int, Value]) -> list[int] | None:
    """The order in which x[indices] has x's axes, if each index counts through one of them; or None."""
    places = {}  # by axis of x: where it goes, counting from the end
    for axis, index in indices.items():
        # Comparing a symbolic size with 1 would put a condition on it.
        long_axes = [at - index.rank for at, size in enumerate(index.shape) if str(size) != "1"]
        if len(long_axes) > 1 or _count_of(index) != g.setting(x.shape[axis]):
            return None
        places[axis] = long_axes[0] if long_axes else axis
    if len(set(places.values())) < x.rank:
        return None
    return sorted(places, key=lambda axis: places[axis])
