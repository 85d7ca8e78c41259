"""The types that tpcc lacks: narrow integers are computed exactly in i32, and float64 is refused."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from tpcc.torch_export.graph import Graph, Value, dtype_name

NARROW_TYPES = (torch.uint8, torch.int8, torch.int16)
LACKS_FLOAT64 = "in float64, which tpcc lacks; use float32"
# Each element of their result is an operand's or a given number, converted to the result's type.
_MOVES = """alias clone contiguous lift_fresh_copy detach view _unsafe_view reshape squeeze unsqueeze expand
    permute slice select split_with_sizes cat repeat flip roll unfold diagonal as_strided
    gather index_select index _unsafe_index embedding where masked_fill _to_copy copy
    full full_like fill scalar_tensor empty empty_permuted empty_strided"""
MOVES = frozenset(_MOVES.split())


def computes_in_float64(op: str, result: Any, operands: Sequence[Any]) -> bool:
    """Moving a float64 and rounding it afterwards gives the same as rounding it first."""
    first = tree_leaves(result)[0]
    if first.dtype == torch.float64:
        return op not in MOVES
    floats = [x for x in operands if isinstance(x, torch.Tensor) and x.is_floating_point()]
    if first.is_floating_point() or op in ("full_like", "empty"):
        return False
    deciding = [x for x in floats if x.ndim] or floats  # as in PyTorch's promotion
    return any(x.dtype == torch.float64 for x in deciding)


def wrapped(g: Graph, x: Any, dtype: torch.dtype) -> Any:
    """An integer that may be out of a narrow type's range, as that type holds it."""
    if dtype not in NARROW_TYPES:
        return x
    lowest, count = torch.iinfo(dtype).min, 2 ** torch.iinfo(dtype).bits
    if not isinstance(x, Value):
        return (math.trunc(x) - lowest) % count + lowest
    # Overflow would be unspecified in i32.
    rest = g.add("remainder", g.add("sub", g.add("cast", x, dtype="i64"), lowest), count)
    return g.add("cast", g.add("add", rest, lowest), dtype="i32")


def converted(g: Graph, x: Any, dtype: torch.dtype) -> Any:
    if not isinstance(x, Value):
        return wrapped(g, x, dtype)
    if dtype in NARROW_TYPES and x.example.dtype not in (dtype, torch.bool):
        return wrapped(g, x, dtype)
    return x if x.example.dtype == dtype else g.add("cast", x, dtype=dtype_name(dtype))
