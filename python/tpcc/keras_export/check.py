"""Holds an export to Keras's outputs, loss and gradients."""

import re
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np
from safetensors.numpy import save_file

from tpcc.errors import BadInputError, MismatchError
from tpcc.export_check import HALF_TOLERANCE, TOLERANCE, Reference, check_export
from tpcc.keras_export.examples import given_inputs, made_up_inputs, made_up_targets, one_longer, results_of
from tpcc.keras_export.original import Original
from tpcc.loading import compile
from tpcc.session import Arrays

# Keras clips a probability at 1e-7, where tpcc works from the logits, and it loses digits near 1.
LEAST_PROBABILITY, MOST_PROBABILITY = 2e-7, 0.999
MOST_HALVINGS = 16
ROUNDINGS = 4
LENGTH_FOR_WINDOWS = 37  # which leaves something after a few convolutions and poolings


def _is_saturated(graph: dict[str, Any], outputs: Arrays) -> bool:
    makers = {name: node for node in graph["nodes"] for name in results_of(node)}
    for name, output in outputs.items():
        maker = makers.get(makers[name]["in"][0], {})  # an output is a cast
        is_probability = maker.get("op") in ("softmax", "sigmoid")
        if is_probability and (output.min() < LEAST_PROBABILITY or output.max() > MOST_PROBABILITY):
            return True
    return False


def _keras_gradients_are_off(folder: Path, graph: dict[str, Any], inputs: Arrays) -> bool:
    """Where a query sees no key, the torch back end's gradient is not that of its own output."""
    names = {name for node in graph["nodes"] for name in results_of(node)}
    flags = sorted(name for name in names if re.search(r"\.sees(#\d+)?$", name))
    if not flags or keras.backend.backend() != "torch":
        return False
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # they come again when the user compiles it
        with compile(folder, target="cpu") as exported:
            return not all(sees.all() for sees in exported.run(inputs, outputs=flags).values())


def _roundings(original: Original, weights: Arrays) -> Iterator[Arrays]:
    """The weights, moved by a few units in their last place. Zeros move too, which uncovers a kink."""
    random = np.random.default_rng(1)
    unit = 2.0**-8 if original.is_mixed_precision else 2.0**-22
    for _ in range(ROUNDINGS):
        yield {
            name: (x + unit * (np.abs(x) + 1e-3) * random.normal(size=x.shape)).astype(np.float32)
            for name, x in weights.items()
        }


def _tolerance(original: Original) -> float:
    return HALF_TOLERANCE if original.is_mixed_precision else TOLERANCE


def _whole_reference(
    original: Original, weights: Arrays, inputs: Arrays, outputs: Arrays, occasion: str
) -> Reference:
    random, cotangents = np.random.default_rng(2), {}
    if "loss" in original.graph:
        one_hot = "categorical" in str(original.description["compile_config"]["loss"]).lower()
        inputs = inputs | {"targets": made_up_targets(original.graph, random, outputs["output"], one_hot)}
    elif original.trainable:
        cotangents = {name: random.normal(size=x.shape).astype(np.float32) for name, x in outputs.items()}
    results = original.differentiate(weights, inputs, cotangents)
    rounded = (original.differentiate(moved, inputs, cotangents) for moved in _roundings(original, weights))
    return Reference(occasion, inputs, results, cotangents, rounded, _tolerance(original))


def _compare_with_smaller_weights(
    folder: Path, original: Original, weights: Arrays, inputs: Arrays, occasion: str
) -> None:
    """Keras's loss and gradients mean little where the model is sure of itself, so it is made less so."""
    smaller = weights
    for _ in range(MOST_HALVINGS):
        smaller = {name: weight / 2 for name, weight in smaller.items()}
        outputs = original.predict(smaller, inputs)
        if not _is_saturated(original.graph, outputs):
            break
    else:
        warnings.warn(
            f"the loss and gradients were not checked {occasion}, as the outputs stay at 0 or 1", stacklevel=6
        )
        return
    reference = _whole_reference(original, smaller, inputs, outputs, f"{occasion}, with smaller weights")
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copy(folder / "model.json", scratch)
        save_file(smaller, Path(scratch, "model.safetensors"))
        check_export(Path(scratch), "Keras", [reference])


def _compare(
    folder: Path, original: Original, weights: Arrays, inputs: Arrays, outputs: Arrays, occasion: str
) -> None:
    if _is_saturated(original.graph, outputs):
        rounded = (original.predict(moved, inputs) for moved in _roundings(original, weights))
        check_export(
            folder, "Keras", [Reference(occasion, inputs, outputs, {}, rounded, _tolerance(original))]
        )
        _compare_with_smaller_weights(folder, original, weights, inputs, occasion)
    else:
        check_export(folder, "Keras", [_whole_reference(original, weights, inputs, outputs, occasion)])


def _warn_unchecked(occasion: str, cause: BaseException) -> None:
    warnings.warn(
        f"the export was not checked {occasion}, which does not suit the model; give example_inputs. {cause}",
        stacklevel=5,
    )


def check_against_keras(folder: Path, original: Original, weights: Arrays, example_inputs: Any) -> None:
    graph, random = original.graph, np.random.default_rng(0)
    if example_inputs is None:
        has_windows = any(re.match(r"conv\dd|..._pool|pad", node["op"]) for node in graph["nodes"])
        length = LENGTH_FOR_WINDOWS if has_windows else 5
        examples = {
            "on a made-up example": made_up_inputs(graph, random, batch=3, length=length),
            "at another size": made_up_inputs(graph, random, batch=2, length=length + 2),
        }
    else:
        example = given_inputs(graph, original.input_names, example_inputs)
        examples = {"on the example": example, "at another size": one_longer(graph, example)}
    if original.trainable and not original.has_gradients:
        warnings.warn("the gradients were not checked, since this back end of Keras has none", stacklevel=4)

    for occasion, inputs in examples.items():
        is_users = occasion == "on the example"
        try:
            outputs = original.predict(weights, inputs)
        except Exception as error:  # its kinds vary with the back end
            if is_users:
                raise BadInputError(f"Keras cannot run the model on example_inputs: {error}") from error
            _warn_unchecked(occasion, error)
            continue
        try:
            _compare(folder, original, weights, inputs, outputs, occasion)
        except MismatchError as error:
            # Some back ends let an index out of range pass.
            if not is_users and "out of range" in str(error.__cause__):
                _warn_unchecked(occasion, error)
            elif "'grad." in str(error) and _keras_gradients_are_off(folder, graph, inputs):
                warnings.warn(
                    f"the gradients were not checked {occasion}, where a query sees no key", stacklevel=4
                )
            else:
                raise
