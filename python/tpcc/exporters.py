"""Models from other frameworks, each written as a folder with model.json and model.safetensors."""

import os
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from safetensors.numpy import save_file

from tpcc.errors import BadInputError
from tpcc.export_check import staged
from tpcc.keras_export import from_keras, to_keras
from tpcc.model import Model

__all__ = ["from_keras", "from_torch", "to_keras", "to_torch"]

PathLike = str | os.PathLike[str]


def from_torch(
    module: Any,
    example_inputs: Any,
    folder: PathLike,
    *,
    loss: str | Callable[[Any, Any], Any] | None = None,
    targets: Any = None,
    train: Mapping[str, Any] | None = None,
    optimizer: Any = None,
    static: bool | Mapping[str, int | Collection[int]] = False,
    check: bool = True,
) -> Path:
    """Exports the module in its present mode, so with dropout only if it is training.

    The example is a tensor, a tuple of arguments or a dict of keyword arguments. A result named `loss`, or
    else a scalar that comes first, is the loss. Otherwise `loss` may be cross_entropy, mse_loss or l1_loss,
    of the first result and a new input `targets`; or a callable that takes the module's result and the
    targets, of which `targets` may be an example.

    `train` is the model file's block of that name, and `optimizer` one of torch.optim's, or a list of them.
    `static` fixes every size but the batch, or the axes that it lists for each input.

    With `check`, the export is run beside the module, and MismatchError names the first value or gradient
    that differs. After any error the folder is as it was.
    """
    from tpcc.torch_export.arguments import with_static_sizes
    from tpcc.torch_export.check import check as check_against
    from tpcc.torch_export.export import export
    from tpcc.torch_export.losses import add_callable_loss
    from tpcc.torch_export.modes import warn_of_training_draws
    from tpcc.torch_export.optimizers import use_optimizers

    if train is not None and not isinstance(train, Mapping):
        raise BadInputError("train must be a mapping; give an optimizer object as `optimizer`")
    if callable(loss):
        module, example_inputs = add_callable_loss(module, example_inputs, loss, targets)
        loss = None
    elif targets is not None:
        raise BadInputError("example targets are only for a loss that is a callable")
    with with_static_sizes(module, example_inputs, static):
        exported = export(module, example_inputs, loss, train)
    warn_of_training_draws(exported.graph, module, example_inputs)
    if optimizer is not None:
        use_optimizers(exported.graph, module, optimizer)
    with staged(Path(folder)) as scratch:
        save_file(exported.graph.weights, scratch / "model.safetensors", {"format": "pt"})
        exported.graph.write_model(scratch)
        if check:
            check_against(module, exported, scratch)
        else:
            exported.require_example_to_fit(module)
    return Path(folder)


def to_torch(trained: Model, module: Any) -> None:
    """Copies the parameters and buffers into those of the module that have their names, in place."""
    from tpcc.torch_export.back import copy_weights

    copy_weights(trained, module)
