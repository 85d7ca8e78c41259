"""PyTorch's symbolic sizes as tpcc's expressions, and the conditions that a trace puts on them."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import sympy
import torch
from torch.export import ExportedProgram

from tpcc.torch_export.problems import Unsupported, is_library_file

# By the name of sympy's or PyTorch's class.
FORMS = {
    "ToFloat": "{0}",
    "Identity": "{0}",
    "CleanDiv": "{0}/{1}",
    "IntTrueDiv": "{0}/{1}",
    "FloatTrueDiv": "{0}/{1}",
    "FloorDiv": "floor({0}/{1})",
    "Mod": "{0}-{1}*floor({0}/{1})",
    "PythonMod": "{0}-{1}*floor({0}/{1})",
    "FloorToInt": "floor({0})",
    "floor": "floor({0})",
    "CeilToInt": "ceil({0})",
    "ceiling": "ceil({0})",
    "TruncToInt": "floor(max({0}, 0))+ceil(min({0}, 0))",
    "TruncToFloat": "floor(max({0}, 0))+ceil(min({0}, 0))",
    # A half goes to the even neighbour.
    "RoundToInt": "floor({0}+0.5)-({0}-2*floor({0}/2) == 0.5)",
    "Abs": "max({0}, -{0})",
    "OpaqueUnaryFn_sqrt": "sqrt({0})",
    "Not": "1-{0}",
}
BY_PRODUCTS, BY_DIFFERENCES, MOST_ROWS_SUBTRACTED = 1, 2, 25  # as in cdist
EXTREMES = {"Max": "max", "Or": "max", "Min": "min", "And": "min"}


def expression(e: Any, names: Mapping[sympy.Symbol, str]) -> Any:
    """A number, or else text."""
    return _spell(e, names, is_rounded=False)


def _operand(e: Any, names: Mapping[sympy.Symbol, str], is_rounded: bool) -> str:
    """Where it is rounded to a whole number its last bit counts: floor(0.7 * 90) is 62 in Python."""
    text = str(_spell(e, names, is_rounded))
    is_exact = e.is_integer or e.is_Rational or type(e).__name__ == "ToFloat"
    return f"f64({text})" if is_rounded and not is_exact else text


def _spell(e: Any, names: Mapping[sympy.Symbol, str], is_rounded: bool) -> Any:
    if e in (sympy.true, sympy.false):
        return int(bool(e))
    if e.is_number:
        return int(e) if e.is_integer else float(e)
    if e in names:
        return names[e]
    kind = type(e).__name__
    texts = [_operand(a, names, is_rounded or kind.endswith("ToInt")) for a in e.args]
    parts = [text if text.replace(".", "").isalnum() else f"({text})" for text in texts]
    if kind in FORMS:
        return FORMS[kind].format(*parts)
    if kind in EXTREMES:
        return f"{EXTREMES[kind]}({', '.join(texts)})"
    if e.is_Relational:
        return f"{texts[0]} {e.rel_op} {texts[1]}"
    if "Pow" in kind and e.args[1].is_number and (halves := 2 * float(e.args[1])).is_integer():
        factors = [parts[0]] * int(abs(halves) // 2) + [f"sqrt({parts[0]})"] * int(halves % 2)
        return ("*" if halves > 0 else "/").join(["1", *factors]).removeprefix("1*")
    if e.is_Add or e.is_Mul:
        return ("+" if e.is_Add else "*").join(parts)
    raise Unsupported(f"the size {e}, which depends on the data or on a function that tpcc lacks")


@contextmanager
def noting_branches(conditions: list[Any], is_in_module: Callable[[], bool]) -> Iterator[None]:
    """PyTorch takes every open size to be at least 2, and keeps no record of what that alone decides."""
    decide = torch.SymBool.__bool__

    def decide_and_note(condition: torch.SymBool) -> bool:
        holds: bool = decide(condition)
        caller = inspect.currentframe().f_back  # type: ignore[union-attr]
        while caller and caller.f_code.co_name == "__bool__":
            caller = caller.f_back
        if caller and is_in_module() and not is_library_file(caller.f_code.co_filename):
            conditions.append(condition.node.expr if holds else sympy.Not(condition.node.expr))
        return holds

    with patch.object(torch.SymBool, "__bool__", decide_and_note):
        yield


@contextmanager
def distances_at_any_size() -> Iterator[None]:
    """cdist picks one of two equal formulas by size. The example's choice serves for all sizes."""
    cdist = torch._VF.cdist  # type: ignore[attr-defined]

    def as_in_example(a: torch.Tensor, b: torch.Tensor, order: float, mode: int | None) -> Any:
        rows: list[Any] = [a.shape[-2], b.shape[-2]]
        is_large = max(n.node.hint if isinstance(n, torch.SymInt) else n for n in rows) > MOST_ROWS_SUBTRACTED
        return cdist(a, b, order, mode or (BY_PRODUCTS if is_large else BY_DIFFERENCES))

    with patch.object(torch._VF, "cdist", as_in_example):
        yield


def squeeze_conditions(program: ExportedProgram) -> Iterator[Any]:
    """An open axis survives a squeeze only while it is not 1."""
    for node in program.graph.nodes:
        if str(node.target).startswith(("aten.squeeze.", "aten.squeeze_.")):
            shape = node.args[0].meta["val"].shape
            axes = node.args[1] if len(node.args) > 1 else range(len(shape))
            for axis in [axes] if isinstance(axes, int) else axes:
                if shape and isinstance(shape[axis], torch.SymInt):
                    yield sympy.Ne(shape[axis].node.expr, 1)


def is_about_layout(guard: Any) -> bool:
    """Whether PyTorch asked only to choose strides or a kernel, which changes no value."""
    asker = guard.sloc.framework_loc
    is_about_strides = "_prims_common" in getattr(asker, "filename", "")
    chooses_kernel = getattr(asker, "name", "") in ("matmul", "should_fold", "conv")
    is_huge = any(abs(number) >= 2**31 - 1 for number in guard.expr.atoms(sympy.Integer))
    return is_about_strides or chooses_kernel or is_huge or guard.expr.has(sympy.Ne)


def trace_conditions(program: ExportedProgram, noted: list[Any]) -> list[Any]:
    """All that the graph takes for granted about its inputs' open sizes."""
    inputs = [node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")]
    sizes: list[Any] = [
        n for x in inputs if isinstance(x, torch.Tensor) for n in x.shape if isinstance(n, torch.SymInt)
    ]
    if not sizes:
        return []
    known, symbols = sizes[0].node.shape_env, {s for n in sizes for s in n.node.expr.free_symbols}
    guards = [guard.expr for guard in known.guards if not is_about_layout(guard)]
    conditions = (known.replace(condition) for condition in (*noted, *guards))
    return list(dict.fromkeys(c for c in conditions if c.free_symbols and c.free_symbols <= symbols))
