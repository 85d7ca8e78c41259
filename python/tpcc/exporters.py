"""Models from other frameworks, each written as a folder with model.json and model.safetensors."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors.numpy import save_file

from tpcc.export_check import staged
from tpcc.keras_export import from_keras, to_keras

__all__ = ["from_keras", "from_torch", "to_keras"]

PathLike = str | os.PathLike[str]


def from_torch(
    module: Any,
    example_inputs: Any,
    folder: PathLike,
    *,
    loss: str | None = None,
    train: Mapping[str, Any] | None = None,
    check: bool = True,
) -> Path:
    """Exports the module in its present mode, so with dropout only if it is training.

    The example is a tensor, a tuple of arguments or a dict of keyword arguments. A result named `loss`, or
    else a scalar that comes first, is the loss. Otherwise `loss` may be cross_entropy, mse_loss or l1_loss,
    of the first result and a new input `targets`. `train` is the model file's block of that name.

    With `check`, the export is run beside the module, and MismatchError names the first value or gradient
    that differs. After any error the folder is as it was.
    """
    from tpcc.torch_export.check import check as check_against
    from tpcc.torch_export.export import export

    exported = export(module, example_inputs, loss, train)
    with staged(Path(folder)) as scratch:
        save_file(exported.graph.weights, scratch / "model.safetensors", {"format": "pt"})
        exported.graph.write_model(scratch)
        if check:
            check_against(module, exported, scratch)
        else:
            exported.require_example_to_fit(module)
    return Path(folder)
