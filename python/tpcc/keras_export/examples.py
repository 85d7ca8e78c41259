"""Inputs to check an export on: the user's, or seeded ones that suit what the graph does with each."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from tpcc.errors import BadInputError
from tpcc.session import Array, Arrays, as_array

Graph = dict[str, Any]
_DTYPES = {"f32": np.float32, "i32": np.int32, "i64": np.int64, "bool": np.bool_}
_OPS_THAT_KEEP_VALUES = ("cast", "reshape", "squeeze", "unsqueeze", "cat", "dropout")


@dataclass
class _Use:
    rows: int | None = None  # of the smallest table that the input indexes
    is_computed_on: bool = False  # on its way there, so that its range is unknown
    is_mask: bool = False


def results_of(node: dict[str, Any]) -> list[str]:
    return node["out"] if isinstance(node["out"], list) else [node["out"]]


def _find_uses(graph: Graph) -> dict[str, _Use]:
    uses = {name: _Use(is_mask=spec["dtype"] == "bool") for name, spec in graph["inputs"].items()}
    # For each value: the inputs that it comes from, and whether it has their values unchanged.
    sources = {name: {name: True} for name in uses}
    for node in graph["nodes"]:
        keeps = node["op"] in (*_OPS_THAT_KEEP_VALUES, "embedding")
        reaching = {
            name: unchanged and keeps
            for operand in node["in"]
            for name, unchanged in sources.get(operand, {}).items()
        }
        for name, unchanged in reaching.items():
            use = uses[name]
            if node["op"] == "embedding":
                rows = graph["params"][node["in"][1]]["shape"][0]
                use.rows = min(use.rows or rows, rows)
                use.is_computed_on |= not unchanged
            use.is_mask |= node["op"] == "cast" and node["dtype"] == "bool"
        sources |= dict.fromkeys(results_of(node), {} if node["op"] == "embedding" else reaching)
    return uses


def _draw(random: np.random.Generator, shape: list[int], dtype: str, use: _Use) -> Array:
    values: Array
    if use.is_computed_on:
        values = np.ones(shape)  # which stays in range under the usual shifts and scalings
    elif use.rows:
        values = random.integers(use.rows, size=shape)
    elif use.is_mask:
        values = random.random(shape) < 0.7
    else:
        values = random.normal(size=shape) if dtype == "f32" else random.integers(4, size=shape)
    # Each row hides something, and not everything: Keras's back ends disagree on the gradient of that.
    if use.is_mask and use.rows != 1 and not use.is_computed_on:
        values[..., -1] = 0
        values[..., 0] = 1
    return values.astype(_DTYPES[dtype])


def made_up_inputs(graph: Graph, random: np.random.Generator, batch: int, length: int) -> Arrays:
    uses = _find_uses(graph)
    inputs: Arrays = {}
    for name, spec in graph["inputs"].items():
        if "sets" not in spec and (name != "targets" or "loss" not in graph):
            shape = [batch, *(length if isinstance(size, str) else size for size in spec["shape"][1:])]
            inputs[name] = _draw(random, shape, spec["dtype"], uses[name])
    return inputs


def made_up_targets(graph: Graph, random: np.random.Generator, output: Array, one_hot: bool) -> Array:
    spec = graph["inputs"]["targets"]
    classes = random.integers(output.shape[-1], size=output.shape[:-1])
    if spec["dtype"] == "i32":
        return classes.astype(np.int32)
    targets = np.arange(output.shape[-1]) == classes[..., None] if one_hot else random.random(output.shape)
    return targets.astype(np.float32).reshape(output.shape[: len(spec["shape"])])


def _by_name(names: Any, given: Any) -> dict[str, Any]:
    listed = keras.tree.flatten(names)
    if isinstance(given, Mapping) and set(given) == set(listed):
        return dict(given)
    if isinstance(given, Mapping) and isinstance(names, dict) and set(given) == set(names):
        return {name: x for key in names for name, x in _by_name(names[key], given[key]).items()}
    if isinstance(given, list | tuple) and len(given) == len(listed):
        return dict(zip(listed, given, strict=True))
    if len(listed) == 1 and not isinstance(given, Mapping):
        return {listed[0]: given}
    raise BadInputError(f"example_inputs must have an array for each of {', '.join(listed)}")


def given_inputs(graph: Graph, names: Any, given: Any) -> Arrays:
    """`names` has the inputs' names in the structure that the model takes."""
    inputs: Arrays = {}
    for name, value in _by_name(names, given).items():
        spec, array = graph["inputs"][name], as_array(name, value)
        fits = array.ndim == len(spec["shape"]) and array.size > 0
        if not fits or any(
            isinstance(want, int) and want != size
            for want, size in zip(spec["shape"], array.shape, strict=True)
        ):
            raise BadInputError(
                f"the example's '{name}' has the shape {list(array.shape)}, not {spec['shape']}"
            )
        inputs[name] = array.astype(_DTYPES[spec["dtype"]])
    return inputs


def one_longer(graph: Graph, inputs: Arrays) -> Arrays:
    """Repeats the first slice of each open axis at its end."""
    longer = {}
    for name, array in inputs.items():
        padding = [(0, int(isinstance(size, str))) for size in graph["inputs"][name]["shape"]]
        longer[name] = np.pad(array, padding, mode="wrap")
    return longer
