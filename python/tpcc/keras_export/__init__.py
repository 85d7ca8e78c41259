"""A Keras model, written as a folder with model.json and model.safetensors; and its weights' way back."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tpcc.model import Model

DESCRIPTION_KEY = "tpcc/keras"  # in the weights' metadata: the JSON that Keras can rebuild the model from


def from_keras(
    model: Any, folder: str | os.PathLike[str], *, example_inputs: Any = None, check: bool = True
) -> Path:
    """A Sequential or Functional model of Keras 3, with its compiled loss, metrics and optimizer.

    Its result is named `output`, and the loss takes the input `targets`. With `check`, what was written is
    run beside the model, on `example_inputs` or on made-up ones and at one other size, and a MismatchError
    names the first value that differs. After any error the folder is as it was.
    """
    from tpcc.keras_export.export import export  # it imports Keras

    export(model, Path(folder), example_inputs, check)
    return Path(folder)


def to_keras(trained: "Model", model: Any) -> None:
    """Copies the weights and moving statistics into the exported Keras model, or into one like it."""
    from tpcc.keras_export.back import copy_weights

    copy_weights(trained, model)
