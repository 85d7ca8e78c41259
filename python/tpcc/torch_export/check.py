"""Chooses the sizes at which an export is compared with its module."""

import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import islice, product
from pathlib import Path
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from tpcc.errors import MismatchError
from tpcc.export_check import HALF_TOLERANCE, TOLERANCE, Reference, check_export
from tpcc.torch_export.export import Export
from tpcc.torch_export.reference import Original, as_numpy
from tpcc.torch_export.state import plainly, preserved, remember

Sizes = Mapping[sympy.Symbol, int]
MOST_ATTEMPTS = 6  # at other sizes, of which the module may refuse some


class OriginalFails(Exception):
    """PyTorch itself cannot run the module on these inputs."""


def resized(x: Tensor, axis: int, size: int) -> Tensor:
    """New rows repeat old ones, so that ids stay valid. Floats are blended, so that they make no ties."""
    places = torch.arange(size, device=x.device)
    rows = x.index_select(axis, places % x.shape[axis])
    if size > x.shape[axis] and x.is_floating_point():
        added = rows.narrow(axis, x.shape[axis], size - x.shape[axis])
        blend = added.lerp(x.narrow(axis, -1, 1), 0.3)
        added.copy_(torch.where(blend.isfinite(), blend, added))
    return rows


def nearby(size: int) -> list[int]:
    """The best first: a smaller size needs no invented data, and 1 hides faults."""
    options = [size - 1, size + 1, size - 2, size + 2, size // 2, 2 * size]
    return [*(option for option in options if option >= 2), size]


class Check:
    def __init__(self, module: torch.nn.Module, export: Export, folder: Path) -> None:
        self.export, self.graph, self.folder = export, export.graph, folder
        trained = [name for name, entry in self.graph.params.items() if entry.get("trainable", True)]
        self.original = Original(
            module, export.places, trained, {key: value.name for key, value in self.graph.updates.items()}
        )

    def arguments_at(self, sizes: Sizes) -> tuple[Any, dict[str, Tensor]]:
        """The module's arguments, and the tensors among them by name."""
        leaves, structure = tree_flatten(self.export.example)
        named = {}
        for place, (name, shape) in self.export.inputs.items():
            x = leaves[place].detach()
            for axis, size in enumerate(shape):
                x = resized(x, axis, int(size.node.expr.subs(sizes))) if isinstance(size, torch.SymInt) else x
            leaves[place] = named[name] = x
        return tree_unflatten(leaves, structure), named

    def describe(self, sizes: Sizes) -> str:
        if sizes == self.export.sizes:
            return "on the example"
        dims = {self.graph.symbols[symbol]: size for symbol, size in sizes.items()}
        return "at " + ", ".join(f"{name} = {size}" for name, size in dims.items())

    def compare_at(self, sizes: Sizes) -> None:
        rewind = remember(self.original.module)
        try:
            arguments, named = self.arguments_at(sizes)
            results, cotangents = self.original.run(arguments)
        except Exception as error:  # whatever the user's module raises
            raise OriginalFails(error) from error
        reference = Reference(
            self.describe(sizes),
            {name: as_numpy(x) for name, x in named.items()},
            results,
            cotangents,
            self.original.under_other_roundings(arguments, rewind),
            HALF_TOLERANCE if self.export.has_half_precision else TOLERANCE,
        )
        check_export(self.folder, "PyTorch", [reference])

    def alike_symbols(self) -> list[list[sympy.Symbol]]:
        """Those of the batch, and those of each length in the example."""
        groups = defaultdict(list)
        for symbol, size in sorted(self.export.sizes.items(), key=lambda item: item[1]):
            groups[self.graph.symbols[symbol] == "B", size].append(symbol)
        return list(groups.values())

    def admit_size_one(self, symbols: list[sympy.Symbol]) -> None:
        """Many branches on a size of 1 only save work. If the results agree there, it is allowed."""
        sizes, strict = self.export.sizes | dict.fromkeys(symbols, 1), self.graph.conditions
        broken = self.graph.broken_conditions(sizes)
        if not broken or not all(c.has(*symbols) for c in broken):
            return
        relaxed = [
            c | sympy.And(*(sympy.Eq(s, 1) for s in symbols if c.has(s))) if c in broken else c
            for c in strict
        ]
        self.graph.conditions = [c for c in relaxed if c != sympy.true]
        self.graph.write_model(self.folder)
        try:
            with preserved(self.original.module):
                self.compare_at(sizes)
        except (MismatchError, OriginalFails):
            self.graph.conditions = strict
            self.graph.write_model(self.folder)

    def other_sizes(self) -> Iterator[Sizes]:
        """Every length moves in the same way, since the module may need some to match."""
        example, names = self.export.sizes, self.graph.symbols
        options = {symbol: nearby(size) for symbol, size in example.items()}
        seen = [example]
        for choices in sorted(product(range(7), repeat=2), key=sum):
            sizes = {s: near[min(choices[names[s] == "B"], len(near) - 1)] for s, near in options.items()}
            if sizes not in seen and not self.graph.broken_conditions(sizes):
                seen.append(sizes)
                yield sizes

    def compare_at_another_size(self) -> None:
        problem = None
        for sizes in islice(self.other_sizes(), MOST_ATTEMPTS):
            try:
                return self.compare_at(sizes)
            except OriginalFails as error:
                problem = error
        if problem:
            warn("at any other size", problem)


def warn(what: str, problem: Exception) -> None:
    warnings.warn(f"the export is not checked {what}, since PyTorch fails there: {problem}", stacklevel=2)


def check(module: torch.nn.Module, export: Export, folder: Path) -> None:
    """The module keeps its attributes from one call to the next, so a result that depends on them shows."""
    checker = Check(module, export, folder)
    with preserved(module), plainly(module):
        for symbols in checker.alike_symbols():
            checker.admit_size_one(symbols)
        export.require_example_to_fit(module)
        try:
            checker.compare_at(export.sizes)
        except OriginalFails as problem:
            return warn("on the example", problem)
        checker.compare_at_another_size()
    if checker.original.backward_problem:
        warn("in its gradients", checker.original.backward_problem)
