"""Runs the Keras model with given weights, under any back end, and leaves it as it was."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

import keras
import numpy as np

from tpcc.keras_export.live import Variables, list_layers
from tpcc.session import Array, Arrays

Tensors = dict[str, Any]  # the back end's own
# From the trainable weights to a scalar, and the values on the way to it.
Objective = Callable[[Tensors], tuple[Any, Tensors]]


def as_numpy(tensor: Any) -> Array:
    return np.array(keras.ops.convert_to_numpy(keras.ops.cast(tensor, "float32")), order="C")


def _as_tensors(arrays: Arrays) -> Tensors:
    return {name: keras.ops.convert_to_tensor(array) for name, array in arrays.items()}


def _with_torch(objective: Objective, weights: Arrays) -> tuple[Tensors, Tensors]:
    import torch

    with torch.inference_mode(False), torch.enable_grad():
        leaves = {name: torch.tensor(weight, requires_grad=True) for name, weight in weights.items()}
        scalar, values = objective(leaves)
        if scalar.requires_grad:
            scalar.backward()
    return values, {name: leaf.grad for name, leaf in leaves.items()}


def _with_jax(objective: Objective, weights: Arrays) -> tuple[Tensors, Tensors]:
    import jax

    gradients, values = jax.jit(jax.grad(objective, has_aux=True))(_as_tensors(weights))
    return values, gradients


def _with_tensorflow(objective: Objective, weights: Arrays) -> tuple[Tensors, Tensors]:
    import tensorflow as tf

    watched = _as_tensors(weights)
    with tf.GradientTape() as tape:
        tape.watch(watched)
        scalar, values = objective(watched)
    sparse_or_dense = tape.gradient(scalar, watched, unconnected_gradients=tf.UnconnectedGradients.ZERO)
    return values, {name: tf.convert_to_tensor(gradient) for name, gradient in sparse_or_dense.items()}


_DIFFERENTIATORS = {"torch": _with_torch, "jax": _with_jax, "tensorflow": _with_tensorflow}


def _in_file_order(listed: Any, result: Any) -> Iterator[Any]:
    """`listed` is a Functional's output_layers, whose order the exported outputs have."""
    if listed is None or not isinstance(result, dict | list | tuple):
        yield from keras.tree.flatten(result)
        return
    for key in listed if isinstance(result, dict) else range(len(result)):
        yield from _in_file_order(listed[key], result[key])


def _in_training(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return call(*args, **kwargs | {"training": True})


def _only(given: Any) -> Any:
    """compile() takes one loss, or one weight, also as a list of one."""
    return given[0] if isinstance(given, list | tuple) else given


@dataclass(frozen=True)
class Original:
    model: Any
    description: dict[str, Any]  # Keras's JSON
    graph: dict[str, Any]  # tpcc's
    variables: Variables

    @property
    def has_gradients(self) -> bool:
        return keras.backend.backend() in _DIFFERENTIATORS

    @property
    def trainable(self) -> list[str]:
        return [name for name, spec in self.graph["params"].items() if spec.get("trainable", True)]

    @property
    def input_names(self) -> Any:
        """In the structure that the model takes."""
        if isinstance(self.model, keras.Sequential):
            return next(iter(self.graph["inputs"]))
        return keras.tree.map_structure(lambda x: x._keras_history[0].name, self.model.input)

    @property
    def is_mixed_precision(self) -> bool:
        return "'mixed_" in str(self.description)

    @contextmanager
    def _with_batch_statistics(self) -> Iterator[None]:
        """Wherever it takes gradients, tpcc's batch norm is as in training."""
        moving = {id(self.variables[name]) for name in self.graph.get("updates", ())}
        norms = {
            id(layer): layer
            for _, layer in list_layers(self.model)
            if id(getattr(layer, "moving_mean", None)) in moving
        }
        with ExitStack() as stack:
            for layer in norms.values():
                stack.enter_context(patch.object(layer, "call", partial(_in_training, layer.call)))
            yield

    def _call(self, weights: Tensors, inputs: Arrays) -> tuple[Tensors, Any]:
        """The outputs, and the sum of the regularisers' penalties."""
        given = keras.tree.map_structure(
            lambda name: keras.ops.convert_to_tensor(inputs[name]), self.input_names
        )
        mapping = [(self.variables[name], weight) for name, weight in weights.items()]
        with keras.StatelessScope(mapping, collect_losses=True) as scope:
            result = self.model(given, training=False)
        regularizers = {name: self.variables[name].regularizer for name in self.trainable}
        penalties = [regularizer(weights[name]) for name, regularizer in regularizers.items() if regularizer]
        outputs = _in_file_order(self.description["config"].get("output_layers"), result)
        return dict(zip(self.graph["outputs"], outputs, strict=True)), sum([*scope.losses, *penalties])

    def _loss(self, output: Any, targets: Array) -> Any:
        """Not by compute_loss, which would settle the structure of the targets that the model takes."""
        is_sparse = targets.dtype.kind == "i"
        truth = keras.ops.convert_to_tensor(targets if is_sparse else targets.reshape(output.shape))
        loss = keras.losses.get(_only(self.model.loss))(truth, keras.ops.cast(output, "float32"))
        weight = _only(self.description["compile_config"].get("loss_weights"))
        return keras.ops.mean(loss) * (1 if weight is None else weight)

    def predict(self, weights: Arrays, inputs: Arrays) -> Arrays:
        # An accelerator may multiply in less than float32.
        with keras.device("cpu:0"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return {name: as_numpy(x) for name, x in self._call(_as_tensors(weights), inputs)[0].items()}

    def differentiate(self, weights: Arrays, inputs: Arrays, cotangents: Arrays) -> Arrays:
        """The outputs, any loss, and the gradients of that or else of the weighted outputs."""
        trainable = {name: weights[name] for name in self.trainable if self.has_gradients}
        fixed = {name: weight for name, weight in weights.items() if name not in trainable}

        def objective(leaves: Tensors) -> tuple[Any, Tensors]:
            values, penalty = self._call(_as_tensors(fixed) | leaves, inputs)
            if "loss" in self.graph:
                loss = self._loss(values["output"], inputs["targets"]) + penalty
                return loss, values | {"loss": loss}
            terms = [keras.ops.sum(keras.ops.multiply(values[name], x)) for name, x in cotangents.items()]
            return sum(terms), values

        with keras.device("cpu:0"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if trainable:
                with self._with_batch_statistics():
                    values, gradients = _DIFFERENTIATORS[keras.backend.backend()](objective, trainable)
            else:
                values, gradients = objective({})[1], {}
            results = {
                name: as_numpy(values[name]) for name in [*self.graph["outputs"], "loss"] if name in values
            }
            for name, weight in trainable.items():
                unused = gradients[name] is None
                results[f"grad.{name}"] = np.zeros_like(weight) if unused else as_numpy(gradients[name])
        return results
