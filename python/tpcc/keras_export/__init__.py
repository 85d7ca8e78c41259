"""A Keras model, written as a folder with model.json and model.safetensors."""

import os
from pathlib import Path
from typing import Any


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
