"""Hands a model's JSON to the library's importer, with what only the live model knows."""

import json
import re
import tempfile
import warnings
from contextlib import closing
from pathlib import Path
from typing import Any

import keras
from safetensors.numpy import save_file

from tpcc.errors import BadInputError, UnsupportedError
from tpcc.export_check import staged
from tpcc.keras_export import DESCRIPTION_KEY, live
from tpcc.keras_export.check import check_against_keras
from tpcc.keras_export.original import Original, as_numpy
from tpcc.session import Session

_NOT_SERIALISABLE = (NotImplementedError, TypeError, ValueError, OSError)


def _describe_layers_alone(model: Any, cause: Exception) -> dict[str, Any]:
    """For a model that has no JSON: its layers in a row, so that the importer names all that it refuses."""
    entries, is_a_layers_fault = [], False
    for path, layer in live.list_layers(model):
        if isinstance(layer, keras.Model):
            continue
        try:
            entry = keras.saving.serialize_keras_object(layer)
            json.dumps(entry)
        except _NOT_SERIALISABLE:
            entry = {"module": None, "class_name": type(layer).__name__, "config": {}}
            is_a_layers_fault = True
        entry["config"]["name"] = path
        entries.append(entry)
    if not is_a_layers_fault:
        raise UnsupportedError(f"Keras cannot write the model as JSON: {str(cause).strip()}") from cause
    return {"class_name": "Sequential", "config": {"layers": entries}}


def _describe(model: Any, variables: live.Variables) -> dict[str, Any]:
    try:
        description: dict[str, Any] = json.loads(model.to_json())
    except _NOT_SERIALISABLE as error:
        description = _describe_layers_alone(model, error)
    description["config"].setdefault("name", model.name)
    if description.get("compile_config"):
        description["compile_config"]["optimizer"] = live.describe_optimizer(model)
    description["tpcc_live"] = {
        "weights": live.describe_weights(model, variables),
        "honours_training": live.honours_training_argument(),
    }
    return description


def _import(description: dict[str, Any], path: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch, closing(Session()) as session:
        source = Path(scratch, "keras.json")
        source.write_text(json.dumps(description), encoding="utf-8")
        try:
            session.import_model(str(source), [], str(path))
        except BadInputError as error:
            # Its place in a file that the user never sees is no help.
            raise UnsupportedError(re.sub(r"^.*keras\.json:\d+:\d+: ", "", str(error))) from None


def _write_graph(model: Any, variables: live.Variables, path: Path) -> dict[str, Any]:
    """Gives Keras's description. One error holds the importer's objections and those to the live model."""
    objections = list(live.objections(model, variables))
    lines = ["tpcc cannot keep what the live model holds:", *objections] if objections else []
    live_report = "\n  ".join(lines)
    try:
        description = _describe(model, variables)
        _import(description, path)
    except UnsupportedError as error:
        raise UnsupportedError(f"{error}\n{live_report}".strip()) from error.__cause__
    if live_report:
        raise UnsupportedError(live_report)
    return description


def export(model: Any, folder: Path, example_inputs: Any, check: bool) -> None:
    variables = live.find_variables(model)
    with staged(folder) as stage:
        description = _write_graph(model, variables, stage / "model.json")
        graph = json.loads((stage / "model.json").read_text(encoding="utf-8"))
        if missing := [name for name in graph["params"] if name not in variables]:
            raise UnsupportedError(f"the model has no weights yet for {', '.join(missing)}; build it first")
        variables = {name: variables[name] for name in graph["params"]}
        weights = {name: as_numpy(variable) for name, variable in variables.items()}
        save_file(weights, stage / "model.safetensors", {"format": "pt", DESCRIPTION_KEY: model.to_json()})
        if check:
            original = Original(model, description, graph, variables)
            check_against_keras(stage, original, weights, example_inputs)
    if "train" in graph and (steps := live.steps_remembered(model)):
        warnings.warn(
            f"the optimizer's state after {steps} iterations is not exported: "
            "its moments and any schedule start afresh",
            stacklevel=3,
        )
