"""Copies a compiled model's weights back into a module."""

import torch

from tpcc.errors import BadInputError
from tpcc.model import Model
from tpcc.torch_export.losses import LOSS_PREFIX


def copy_weights(trained: Model, module: torch.nn.Module) -> None:
    """Nothing is changed unless everything fits."""
    tensors: dict[str, torch.Tensor] = dict(module.named_parameters(remove_duplicate=False))
    tensors |= module.named_buffers(remove_duplicate=False)
    if lost := [n for n in trained.trainable if n not in tensors and not n.startswith(f"{LOSS_PREFIX}.")]:
        advice = "; fold the adapters in with `tpcc merge` first" if ".lora_" in lost[0] else ""
        raise BadInputError(f"the module has no parameter '{lost[0]}', which the model trains{advice}")
    shared = [name for name in trained.parameters if name in tensors]
    for name in shared:
        if (shape := trained.parameter_shape(name)) != tuple(tensors[name].shape):
            raise BadInputError(
                f"'{name}' is {list(shape)} in the model, but {list(tensors[name].shape)} here"
            )
    with torch.no_grad():
        for name in shared:
            value = torch.from_numpy(trained.read(name))
            # One that has not changed may have more digits than f32 holds.
            if not torch.equal(value, tensors[name].float().cpu()):
                tensors[name].copy_(value)
