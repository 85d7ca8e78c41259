"""Walks an exported program, and builds the model file."""

import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_flatten_with_path, tree_leaves, tree_unflatten

from tpcc.errors import BadInputError
from tpcc.torch_export import activations, draws, elementary, integers, layers, statistics  # noqa: F401 (they add to the rules)
from tpcc.torch_export.dtypes import LACKS_FLOAT64, MOVES, computes_in_float64, wrapped
from tpcc.torch_export.graph import Graph, Value, dtype_name, is_varying
from tpcc.torch_export.ops import RULES
from tpcc.torch_export.patterns import use_own_ops
from tpcc.torch_export.problems import Unsupported, cannot_express, source_line
from tpcc.torch_export.trace import Trace, batch_size, split_example, trace

LOSSES = ("cross_entropy", "mse_loss", "l1_loss")
LARGEST_COUNTER = 2**24  # up to which f32 holds every whole number
DIGIT = 256  # every whole number up to this is exact, even if parameters are stored as bf16


@dataclass
class Export:
    """A model file, and how its inputs and results match the module's."""

    graph: Graph
    example: Any  # the arguments and the keyword arguments
    sizes: dict[sympy.Symbol, int]  # in the example
    inputs: dict[int, tuple[str, Any]]  # the name and shape, by place among the example's leaves
    places: dict[str, int]  # of each result, among the leaves of what the module returns
    has_half_precision: bool

    def require_example_to_fit(self, module: torch.nn.Module) -> None:
        """A batch of one is traced as two."""
        if broken := self.graph.spell(self.graph.broken_conditions(self.sizes)):
            advice = "which a batch of one does not meet; give an example with more rows"
            raise cannot_express(module, [f"a branch on {condition}, {advice}" for condition in broken])


def is_tensors(example: Any) -> bool:
    return isinstance(example, torch.Tensor | tuple | list)


class Exporter:
    def __init__(self, module: torch.nn.Module, traced: Trace, batch: int | None) -> None:
        self.program, self.frozen, self.batch, self.graph = traced.program, traced.frozen, batch, Graph()
        self.sizes: dict[sympy.Symbol, int] = {}
        self.known: dict[Node, torch.Tensor] = {}  # values that were computed here, in float64
        self.worked_out: list[str] = []  # the parameters that hold those
        self.dims: dict[str, Any] = {}
        self.values: dict[Node, Any] = {}
        self.problems: list[str] = []
        self.module = module
        self.specs = {spec.arg.name: spec for spec in self.program.graph_signature.input_specs}
        changes = self.program.graph_signature.output_specs
        self.updated = {spec.target for spec in changes if spec.kind == OutputKind.BUFFER_MUTATION}
        self.modes = {name: part.training for name, part in module.named_modules(remove_duplicate=False)}
        # A tied parameter goes by its first name, as in named_parameters().
        self.params = {id(p): (name, p) for name, p in module.named_parameters()}

    def name_dims(self, shape: Any) -> None:
        """A length that equals an earlier one in the example follows it, unless the data or -D sets it."""
        for axis, size in enumerate(shape):
            if (
                not isinstance(size, torch.SymInt)
                or not size.node.expr.is_Symbol
                or size.node.expr in self.graph.symbols
            ):
                continue
            lengths = [name for name in self.dims if name != "B"]
            is_batch = not axis and size.node.hint == max(self.batch or 0, 2)
            name = "B" if is_batch else f"T{len(lengths) + 1}" if lengths else "T"
            alike = next((other for other in lengths if self.dims[other] == size.node.hint), size.node.hint)
            self.graph.symbols[size.node.expr], self.dims[name] = name, self.batch if is_batch else alike
            self.sizes[size.node.expr] = self.batch if is_batch and self.batch else size.node.hint

    def declare_input(self, node: Node) -> Any:
        example = node.meta["val"]
        if not isinstance(example, torch.Tensor):
            return example
        self.name_dims(example.shape)
        self.graph.inputs[node.name] = {
            "shape": self.graph.setting(example.shape),
            "dtype": dtype_name(example.dtype),
        }
        return Value(name=node.name)

    def declare_param(self, name: str, tensor: torch.Tensor, trainable: bool) -> Value:
        entry: dict[str, Any] = {"shape": list(tensor.shape)}
        if dtype_name(tensor.dtype) != "f32":
            entry["dtype"] = dtype_name(tensor.dtype)
        if name not in self.graph.params:
            self.graph.params[name] = entry | ({} if trainable else {"trainable": False})
            self.graph.weights[name] = tensor.detach().cpu().float().contiguous().numpy()
        return Value(name=name, varies=True)

    def declare_constant(self, name: str, tensor: torch.Tensor) -> Value:
        """tpcc's parameters are floats, and what can be computed needs no place in the file."""
        g, flat, dtype = self.graph, tensor.detach().flatten(), dtype_name(tensor.dtype)
        if flat.numel() and (flat == flat[0]).all() and (not tensor.is_floating_point() or flat.numel() == 1):
            return g.add("full", shape=list(tensor.shape), value=flat[0].item() + 0, dtype=dtype)
        if tensor.is_floating_point():
            return self.declare_param(name, tensor, False)
        if torch.equal(flat.long().cpu(), torch.arange(len(flat))):
            return g.add("reshape", g.add("arange", end=len(flat), dtype=dtype), shape=list(tensor.shape))
        whole = tensor.long()
        if whole.abs().max() <= DIGIT:
            return g.add("cast", self.declare_param(name, whole.float(), False), dtype=dtype)
        high = g.add("cast", self.declare_constant(f"{name}.high", whole // DIGIT), dtype=dtype)
        return g.add("add", g.add("mul", high, DIGIT), self.declare_constant(f"{name}.low", whole % DIGIT))

    def declare_state(self, name: str, buffer: torch.Tensor) -> Value:
        """A buffer that the module changes. tpcc's parameters are floats, so a counter is held in f32."""
        if buffer.is_floating_point():
            return self.declare_param(name, buffer, False)
        if buffer.numel() and buffer.long().abs().max() > LARGEST_COUNTER:
            raise Unsupported(f"as an integer over {LARGEST_COUNTER} that the module changes")
        return self.graph.add(
            "cast", self.declare_param(name, buffer.float(), False), dtype=dtype_name(buffer.dtype)
        )

    def declare(self, node: Node, spec: Any) -> Any:
        if spec.kind == InputKind.USER_INPUT:
            return self.declare_input(node)
        stored = self.stored(spec)
        if not isinstance(stored, torch.Tensor):
            raise Unsupported("an object that is no tensor")
        if spec.target in self.updated:
            return self.declare_state(spec.target, stored)
        if spec.kind != InputKind.PARAMETER:
            return self.declare_constant(spec.target, stored)
        name, parameter = self.params[id(stored)]
        trainable = parameter.requires_grad and name not in self.frozen
        if trainable and parameter.dtype == torch.float64:
            raise Unsupported(LACKS_FLOAT64)
        return self.declare_param(name, parameter, trainable)

    def stored(self, spec: Any) -> Any:
        if spec.kind == InputKind.PARAMETER:
            return self.module.get_parameter(spec.target)
        return self.program.state_dict.get(spec.target, self.program.constants.get(spec.target))

    def evaluate(self, node: Node) -> torch.Tensor:
        """A value that depends on no input, size or saved weight."""
        if node in self.known:
            return self.known[node]
        if node.op == "placeholder":
            spec = self.specs[node.name]
            if spec.kind == InputKind.USER_INPUT or spec.target in self.module.state_dict():
                raise Unsupported(LACKS_FLOAT64)
            value = self.stored(spec)
        else:
            self.rule_for(node)
            args, kwargs = map_arg((node.args, node.kwargs), self.evaluate)
            value = node.target(*args, **kwargs)  # type: ignore[operator]
        self.known[node] = value
        return self.known[node]

    def work_out(self, node: Node) -> Value:
        """A table that the module computes in float64 is stored, rounded."""
        try:
            table = self.evaluate(node)
        except Unsupported:
            raise Unsupported(LACKS_FLOAT64) from None
        if not isinstance(table, torch.Tensor):
            raise Unsupported(LACKS_FLOAT64)
        self.worked_out.append(f"constant.{node.name}")
        return self.declare_constant(self.worked_out[-1], table)

    @staticmethod
    def rule_for(node: Node) -> tuple[str, Any]:
        schema = getattr(node.target, "_schema", None)
        name = schema.name.removeprefix("aten::") if schema else ""
        apply = schema and (RULES.get(f"{name}.{schema.overload_name or 'default'}") or RULES.get(name))
        if not apply:
            raise Unsupported()
        return name, apply

    def operand(self, node: Node) -> Any:
        """A copy shares its value with its source, but may lie in memory in another way."""
        value = self.values[node]
        if isinstance(value, Value):
            value.example = node.meta.get("val")
        return value

    def convert(self, node: Node) -> Any:
        example: Any = node.meta.get("val")
        if node.target is operator.getitem:
            results, place = map_arg(node.args, self.values.__getitem__)
            if results[place] is None and node.users:  # type: ignore[index]
                raise Unsupported("for a result that tpcc does not compute")
            return results[place]  # type: ignore[index]
        if not is_tensors(example):
            return example  # a size, or an assertion
        name, apply = self.rule_for(node)
        if computes_in_float64(name, example, [x.meta.get("val") for x in node.all_input_nodes]):
            return self.work_out(node)
        declared = node.target._schema.arguments  # type: ignore[union-attr]
        given = dict(zip((a.name for a in declared), node.args, strict=False)) | node.kwargs
        arguments = [given.get(a.name, a.default_value) for a in declared]
        value = apply(self.graph, example, *map_arg(arguments, self.operand))
        return (
            wrapped(self.graph, value, example.dtype)
            if isinstance(value, Value) and name not in MOVES
            else value
        )

    def stand_in(self, node: Node, problem: Unsupported) -> Any:
        """It lets the walk go on, so that all problems are listed at once."""
        read = tree_leaves([self.values[x] for x in node.all_input_nodes])
        operands = [x for x in read if isinstance(x, Value)]
        where = f", at {source_line(node.meta.get('stack_trace') or '')}" if node.op != "placeholder" else ""
        what = self.specs[node.name].target or node.name if node.op == "placeholder" else node.target
        text = f"{what} {problem}".rstrip() + where
        varies = any(map(is_varying, operands))
        example = node.meta.get("val")
        count = len(example) if isinstance(example, tuple | list) else 1
        values = [Value("unsupported", operands, varies=varies, problem=text) for _ in range(count)]
        self.graph.nodes += values
        return values if isinstance(example, tuple | list) else values[0]

    def visit(self, node: Node) -> None:
        self.graph.module = next(reversed((node.meta.get("nn_module_stack") or {}).values()), [""])[0]
        self.graph.in_training = self.modes.get(self.graph.module, self.module.training)
        try:
            value = (
                self.declare(node, self.specs[node.name]) if node.op == "placeholder" else self.convert(node)
            )
        except Unsupported as problem:
            value = self.stand_in(node, problem)
        if isinstance(value, Value):
            value.example = node.meta.get("val")
        self.values[node] = value

    def find_results(self, output: Node) -> dict[str, tuple[int, Value]]:
        """Each with its place among what the module returns."""
        returned = []
        for spec, node in zip(self.program.graph_signature.output_specs, output.args[0], strict=True):  # type: ignore[arg-type]
            if spec.kind == OutputKind.USER_OUTPUT:
                returned.append(self.values.get(node))  # type: ignore[arg-type]
            elif spec.kind == OutputKind.BUFFER_MUTATION:
                self.graph.updates[str(spec.target)] = self.values[node]  # type: ignore[index]
            else:
                self.problems.append(f"a change to {spec.target}, in place")
        places = tree_unflatten(list(range(len(returned))), self.program.call_spec.out_spec)
        results = {}
        for path, place in tree_flatten_with_path(places)[0]:
            keys = [
                str(getattr(step, "key", getattr(step, "name", getattr(step, "idx", "")))) for step in path
            ]
            name = "_".join(keys if keys and not keys[0].isdigit() else ["output", *keys])
            if isinstance(value := returned[place], Value):
                is_taken = name in self.graph.inputs or name in self.graph.params
                results[f"output_{name}" if is_taken else name] = place, value
        return results

    def list_problems(self, results: Mapping[str, Value]) -> list[str]:
        """Of the values that a result needs."""
        g = self.graph
        problems = [
            node.problem for node in g.live_nodes([*results.values(), *g.updates.values()]) if node.problem
        ]
        wide = [name for name, value in results.items() if value.example.dtype == torch.float64]
        problems += [f"the result '{name}' {LACKS_FLOAT64}" for name in wide]
        try:
            g.spell(g.conditions)
        except Unsupported as problem:
            problems.append(f"a branch on {problem}")
        return problems + self.problems + ([] if results else ["a module that returns no tensor"])

    def drop_unused_tables(self) -> None:
        g = self.graph
        nodes = g.live_nodes(g.roots())
        used = {x.name for node in nodes for x in node.operands if isinstance(x, Value)}
        for name in set(self.worked_out) & set(g.params) - used:
            del g.params[name], g.weights[name]

    def list_inputs(self) -> dict[int, tuple[str, Any]]:
        placeholders = self.program.graph.find_nodes(op="placeholder")
        given = [node for node in placeholders if self.specs[node.name].kind == InputKind.USER_INPUT]
        return {i: (x.name, x.meta["val"].shape) for i, x in enumerate(given) if x.name in self.graph.inputs}

    def has_half_precision(self) -> bool:
        examples = (node.meta.get("val") for node in self.values)
        return any(getattr(x, "dtype", None) in (torch.float16, torch.bfloat16) for x in examples)


def add_loss(g: Graph, results: dict[str, Value], op: str) -> None:
    if op not in LOSSES or "targets" in g.inputs or "loss" in results:
        raise BadInputError(
            f"loss must be one of {', '.join(LOSSES)}, for a module with no `targets` or `loss`"
        )
    first, classes = next(iter(results.values())), op == "cross_entropy"
    g.inputs["targets"] = {
        "shape": g.setting(first.shape[:-1] if classes else first.shape),
        "dtype": "i32" if classes else "f32",
    }
    results["loss"] = g.add(op, first, Value(name="targets"))


def export(
    module: torch.nn.Module, example: Any, loss: str | None, train: Mapping[str, Any] | None
) -> Export:
    traced = trace(module, example)
    traced.program.graph.eliminate_dead_code()
    exporter = Exporter(module, traced, batch_size(example))
    g = exporter.graph
    g.conditions = traced.conditions
    *body, output = traced.program.graph.nodes
    for node in body:
        if node.op != "get_attr":
            exporter.visit(node)
        else:
            exporter.values[node] = None
    found = exporter.find_results(output)
    if problems := exporter.list_problems({name: value for name, (_, value) in found.items()}):
        raise cannot_express(module, problems)
    use_own_ops(g)
    g.module, (name, (_, first)) = "", next(iter(found.items()))
    if not loss and "loss" not in found and not first.rank and first.example.is_floating_point():
        found = {"loss" if key == name else key: result for key, result in found.items()}
    results = {name: value for name, (_, value) in found.items()}
    if loss:
        add_loss(g, results, loss)
    for name, value in results.items():
        # A result needs a node of its own, to bear its name.
        shared = not value.op or value in g.results.values()
        g.results[name] = g.add("reshape", value, shape=value.shape) if shared else value
    exporter.drop_unused_tables()
    g.header = {"tpcc": 1, "name": type(module).__name__, "dims": exporter.dims}
    g.header |= {"batch": "B"} if "B" in exporter.dims else {}
    g.footer = {"outputs": [name for name in results if name != "loss"]}
    g.footer |= ({"loss": "loss"} if "loss" in results else {}) | ({"train": dict(train)} if train else {})
    places = {name: place for name, (place, _) in found.items()}
    inputs, is_half = exporter.list_inputs(), exporter.has_half_precision()
    return Export(g, split_example(example), exporter.sizes, inputs, places, is_half)
