"""A model file under construction."""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import sympy
import torch

from tpcc.session import Arrays
from tpcc.torch_export.problems import Unsupported
from tpcc.torch_export.sizes import expression

# Narrow integers are wrapped after each op, and float64 is only ever moved and rounded.
DTYPES = {
    torch.bool: "bool",
    torch.int64: "i64",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    **dict.fromkeys([torch.float32, torch.float64], "f32"),
    **dict.fromkeys([torch.int32, torch.int16, torch.int8, torch.uint8], "i32"),
}

FURTHER_RESULT = "result"  # in place of an op: the node that it reads gives it a name


def dtype_name(dtype: torch.dtype) -> str:
    if dtype not in DTYPES:
        raise Unsupported(f"the type {dtype}")
    return DTYPES[dtype]


@dataclass(eq=False)
class Value:
    """An input or parameter, which has a name, or a node, which gets one when the file is written."""

    op: str = ""
    operands: list[Any] = field(default_factory=list)
    attributes: dict[str, Any] = field(default_factory=dict)
    name: str = ""
    module: str = ""
    example: Any = None  # a fake tensor, if PyTorch's graph had this value
    varies: bool = False  # whether a gradient could pass through it to a parameter
    problem: str = ""  # of a stand-in for what cannot be expressed
    further: dict[int, "Value"] = field(default_factory=dict)  # its node's other results, by place

    @property
    def shape(self) -> list[Any]:
        return list(self.example.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    def entry(self) -> dict[str, Any]:
        """Of topk's and sort's two results, it stands for the indices."""
        out = [f"{self.name}.values", self.name] if self.op in ("topk", "sort") else self.name
        if self.further:
            names = {place: value.name for place, value in self.further.items() if value.name}
            out = [
                self.name,
                *(names.get(place, f"{self.name}.{place}") for place in range(1, max(self.further) + 1)),
            ]
        return {"out": out, "op": self.op, "in": self.operands} | self.attributes


def is_nan(x: Any) -> bool:
    return isinstance(x, float) and math.isnan(x)


def is_varying(x: Any) -> bool:
    return isinstance(x, Value) and x.varies


@dataclass
class Graph:
    header: dict[str, Any] = field(default_factory=dict)
    footer: dict[str, Any] = field(default_factory=dict)
    symbols: dict[sympy.Symbol, str] = field(default_factory=dict)  # the dims' names
    conditions: list[Any] = field(default_factory=list)  # on those symbols
    inputs: dict[str, Any] = field(default_factory=dict)
    params: dict[str, Any] = field(default_factory=dict)
    weights: Arrays = field(default_factory=dict)
    nodes: list[Value] = field(default_factory=list)
    results: dict[str, Value] = field(default_factory=dict)
    updates: dict[str, Value] = field(default_factory=dict)  # by parameter
    module: str = ""  # of the nodes to come
    in_training: bool = False  # that module's mode

    def add(self, op: str, *operands: Any, **attributes: Any) -> Value:
        """Operands and attributes that are None are left out."""
        if (attributes.get("eps") or 0) < 0:
            raise Unsupported("with a negative eps")
        if op == "full" and is_nan(attributes["value"]):
            nan = self.add("cast", math.nan, dtype=attributes.get("dtype", "f32"))
            return self.add("expand", nan, shape=attributes["shape"])
        given = [x if isinstance(x, Value) else self.number(x) for x in operands if x is not None]
        settings = {key: self.setting(value) for key, value in attributes.items() if value is not None}
        varies = op not in ("detach", "incoming_gradient") and any(is_varying(x) for x in given)
        self.nodes.append(Value(op, given, settings, module=self.module, varies=varies))
        return self.nodes[-1]

    def result(self, node: Value, place: int) -> Value:
        """A further result of a node, which is itself the first."""
        node.further[place] = self.add(FURTHER_RESULT, node)
        return node.further[place]

    def number(self, x: Any) -> Any:
        if is_nan(x):  # which JSON lacks
            return self.add("div", 0, 0)
        x = self.setting(int(x) if isinstance(x, bool) else x)
        return {"expr": x} if isinstance(x, str) else x

    def setting(self, x: Any) -> Any:
        if isinstance(x, list | tuple):
            return [self.setting(item) for item in x]
        if isinstance(x, torch.SymInt | torch.SymFloat | torch.SymBool):
            x = expression(x.node.expr, self.symbols)
        if is_nan(x):
            raise Unsupported("a NaN constant")
        if isinstance(x, float) and math.isinf(x):
            return "1e999" if x > 0 else "-1e999"
        return x

    def broken_conditions(self, sizes: Mapping[sympy.Symbol, int]) -> list[Any]:
        return [condition for condition in self.conditions if not condition.subs(sizes)]

    def spell(self, conditions: list[Any]) -> list[str]:
        return [expression(condition, self.symbols) for condition in conditions]

    def roots(self) -> list[Value]:
        return [*self.results.values(), *self.updates.values()]

    def live_nodes(self, results: Iterable[Value]) -> list[Value]:
        live = set(results)
        for node in reversed(self.nodes):
            if node in live:
                live.update(x for x in node.operands if isinstance(x, Value))
        return [node for node in self.nodes if node in live]

    def name_nodes(self, nodes: list[Value]) -> None:
        """After their module and op."""
        taken = {*self.inputs, *self.params, *self.results}
        for name, value in self.results.items():
            value.name = name
        for node in nodes:
            stem = f"{node.module}.{node.op}".lstrip(".")
            candidates = (stem if i == 1 else f"{stem}_{i}" for i in range(1, len(taken) + 2))
            node.name = node.name or next(name for name in candidates if name not in taken)
            taken.add(node.name)

    def text(self) -> str:
        """One line for each input, parameter and node."""
        nodes = self.live_nodes(self.roots())
        self.name_nodes(nodes)

        def dump(value: Any) -> str:
            return json.dumps(value, ensure_ascii=False, default=lambda value: value.name)

        def block(brackets: str, lines: list[str]) -> str:
            return brackets[0] + ",".join(f"\n    {line}" for line in lines) + f"\n  {brackets[1]}"

        parts = {key: dump(value) for key, value in self.header.items()}
        parts |= {"requires": dump(self.spell(self.conditions))} if self.conditions else {}
        for key, entries in (("inputs", self.inputs), ("params", self.params)):
            parts[key] = block("{}", [f"{dump(name)}: {dump(entry)}" for name, entry in entries.items()])
        parts["nodes"] = block("[]", [dump(node.entry()) for node in nodes if node.op != FURTHER_RESULT])
        if self.updates:
            parts["updates"] = block(
                "{}", [f"{dump(name)}: {dump(value)}" for name, value in self.updates.items()]
            )
        parts |= {key: dump(value) for key, value in self.footer.items()}
        return "{\n" + ",\n".join(f'  "{key}": {part}' for key, part in parts.items()) + "\n}\n"

    def write_model(self, folder: Path) -> None:
        (folder / "model.json").write_text(self.text(), encoding="utf-8")
