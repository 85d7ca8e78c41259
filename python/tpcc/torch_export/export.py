"""Walks an exported program, and builds the model file."""

import operator
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_flatten_with_path, tree_unflatten

from tpcc.errors import BadInputError, UnsupportedError
from tpcc.torch_export import layers  # noqa: F401 (it adds to the rules)
from tpcc.torch_export.graph import Graph, Unsupported, Value, dtype_name
from tpcc.torch_export.ops import RULES
from tpcc.torch_export.patterns import use_own_ops
from tpcc.torch_export.trace import batch_size, trace

LOSSES = ("cross_entropy", "mse_loss", "l1_loss")
DIGIT = 256  # every whole number up to this is exact, even if parameters are stored as bf16


def source_line(node: Node) -> str:
    """The innermost line that is not PyTorch's own, or else the innermost."""
    frames = re.findall(r'File "(.+)", line (\d+), in .*\n\s*(.*)', node.meta.get("stack_trace") or "")
    users = [frame for frame in frames if not Path(frame[0]).is_relative_to(Path(torch.__file__).parent)]
    return "{}:{}: {}".format(*(users or frames)[-1]) if frames else "an unknown line"


class Exporter:
    def __init__(self, module: torch.nn.Module, program: ExportedProgram, batch: int | None) -> None:
        self.program, self.batch, self.graph = program, batch, Graph()
        self.dims: dict[str, Any] = {}
        self.values: dict[Node, Any] = {}
        self.problems: dict[str, None] = {}
        # A tied parameter goes by its first name, as in named_parameters().
        first = {id(p): name for name, p in module.named_parameters()}
        self.params = {name: (first[id(p)], p) for name, p in module.named_parameters(remove_duplicate=False)}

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
        return Value(name=name)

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

    def declare(self, node: Node, spec: Any) -> Any:
        if spec.kind == InputKind.USER_INPUT:
            return self.declare_input(node)
        if spec.kind == InputKind.PARAMETER:
            name, parameter = self.params[spec.target]
            return self.declare_param(name, parameter, parameter.requires_grad)
        stored = self.program.state_dict.get(spec.target, self.program.constants.get(spec.target))
        if not isinstance(stored, torch.Tensor):
            raise Unsupported("an object that is no tensor")
        return self.declare_constant(spec.target, stored)

    def convert(self, node: Node) -> Any:
        example = node.meta.get("val")
        if node.target is operator.getitem:
            results, place = map_arg(node.args, self.values.__getitem__)
            if results[place] is None and node.users:  # type: ignore[index]
                raise Unsupported("for a result that tpcc does not compute")
            return results[place]  # type: ignore[index]
        if not isinstance(example, torch.Tensor | tuple | list):
            return example  # a size, or an assertion
        schema = getattr(node.target, "_schema", None)
        name = schema.name.removeprefix("aten::") if schema else ""
        apply = schema and (RULES.get(f"{name}.{schema.overload_name or 'default'}") or RULES.get(name))
        if not schema or not apply:
            raise Unsupported()
        given = dict(zip((a.name for a in schema.arguments), node.args, strict=False)) | node.kwargs
        arguments = [given.get(a.name, a.default_value) for a in schema.arguments]
        return apply(self.graph, example, *map_arg(arguments, self.values.__getitem__))

    def visit(self, node: Node, specs: Mapping[str, Any]) -> None:
        """After a problem it goes on with a stand-in, so that all are listed at once."""
        example = node.meta.get("val")
        self.graph.module = next(reversed((node.meta.get("nn_module_stack") or {}).values()), [""])[0]
        try:
            value = self.declare(node, specs[node.name]) if node.op == "placeholder" else self.convert(node)
        except Unsupported as problem:
            self.problems[f"{node.target} {problem}".rstrip() + f", at {source_line(node)}"] = None
            value = [Value() for _ in example] if isinstance(example, tuple | list) else Value()
        if isinstance(value, Value):
            value.example = example
        self.values[node] = value

    def find_results(self, output: Node) -> dict[str, Value]:
        returned = []
        for spec, node in zip(self.program.graph_signature.output_specs, output.args[0], strict=True):  # type: ignore[arg-type]
            if spec.kind == OutputKind.USER_OUTPUT:
                returned.append(self.values.get(node))  # type: ignore[arg-type]
            else:
                self.problems[
                    f"a change to {spec.target}, as batch norm makes in training; use eval() on it"
                ] = None
        places = tree_unflatten(list(range(len(returned))), self.program.call_spec.out_spec)
        results = {}
        for path, place in tree_flatten_with_path(places)[0]:
            keys = [
                str(getattr(step, "key", getattr(step, "name", getattr(step, "idx", "")))) for step in path
            ]
            name = "_".join(keys if keys and not keys[0].isdigit() else ["output", *keys])
            if isinstance(value := returned[place], Value):
                results[
                    f"output_{name}" if name in self.graph.inputs or name in self.graph.params else name
                ] = value
        return results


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


def export(module: torch.nn.Module, example: Any, loss: str | None, train: Mapping[str, Any] | None) -> Graph:
    program = trace(module, example)
    program.graph.eliminate_dead_code()
    exporter = Exporter(module, program, batch_size(example))
    specs = {spec.arg.name: spec for spec in program.graph_signature.input_specs}
    *body, output = program.graph.nodes
    for node in body:
        if node.op != "get_attr":
            exporter.visit(node, specs)
        else:
            exporter.values[node] = None
    g, results = exporter.graph, exporter.find_results(output)
    if exporter.problems or not results:
        lines = "".join(
            f"\n  {problem}" for problem in exporter.problems or ["a module that returns no tensor"]
        )
        raise UnsupportedError(f"tpcc cannot express all of {type(module).__name__}:{lines}")
    use_own_ops(g)
    g.module, (name, first) = "", next(iter(results.items()))
    if loss:
        add_loss(g, results, loss)
    elif "loss" not in results and not first.rank and first.example.is_floating_point():
        results = {"loss" if key == name else key: value for key, value in results.items()}
    for name, value in results.items():
        # A result needs a node of its own, to bear its name.
        shared = not value.op or value in g.results.values()
        g.results[name] = g.add("reshape", value, shape=value.shape) if shared else value
    g.header = {"tpcc": 1, "name": type(module).__name__, "dims": exporter.dims}
    g.header |= {"batch": "B"} if "B" in exporter.dims else {}
    g.footer = {"outputs": [name for name in results if name != "loss"]}
    g.footer |= ({"loss": "loss"} if "loss" in results else {}) | ({"train": dict(train)} if train else {})
    return g
