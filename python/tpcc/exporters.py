"""Models from other frameworks, each written as a folder with model.json and model.safetensors."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from tpcc.session import Array, Session

PathLike = str | os.PathLike[str]


def from_torch(
    module: Any,
    example_inputs: Any,
    folder: PathLike,
    *,
    loss: str | None = None,
    train: Mapping[str, Any] | None = None,
) -> Path:
    """Exports the module in its present mode, so with dropout only if it is training.

    The example is a tensor, a tuple of arguments or a dict of keyword arguments. A result named `loss`, or
    else a scalar that comes first, is the loss. Otherwise `loss` may be cross_entropy, mse_loss or l1_loss,
    of the first result and a new input `targets`. `train` is the model file's block of that name.
    """
    from tpcc.torch_export.export import export

    graph = export(module, example_inputs, loss, train)
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(graph.weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "model.json").write_text(graph.text(), encoding="utf-8")
    return folder


def _keras_weights(model: Any, prefix: str = "") -> Iterator[tuple[str, Array]]:
    for layer in model.layers:
        if hasattr(layer, "layers"):
            yield from _keras_weights(layer, f"{prefix}{layer.name}.")
            continue
        for weight, value in zip(layer.weights, layer.get_weights(), strict=True):
            # Only attention's have a layer of their own between.
            inner = weight.path.split("/")[-2 if type(layer).__name__ == "MultiHeadAttention" else -1 :]
            yield ".".join([prefix + layer.name, *inner]), np.ascontiguousarray(value, np.float32)


def from_keras(model: Any, folder: PathLike) -> Path:
    """A Sequential or Functional model of Keras 3, with its compiled loss, metrics and optimizer.

    Its result is named `output`, and the loss takes the input `targets`.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "keras.json")
        source.write_text(model.to_json(indent=1))
        Session().import_model(str(source), [], str(folder / "model.json"))
    save_file(dict(_keras_weights(model)), folder / "model.safetensors", {"format": "pt"})
    return folder
