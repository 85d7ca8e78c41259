"""A loss that is a callable becomes part of the module, so that it is traced and checked with it."""

import copy
import warnings
from collections import OrderedDict
from collections.abc import Callable, Mapping
from inspect import Parameter, Signature
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tpcc.errors import BadInputError
from tpcc.torch_export.arguments import named_arguments
from tpcc.torch_export.reference import on_copies
from tpcc.torch_export.state import plainly, preserved
from tpcc.torch_export.trace import split_example

Loss = Callable[[Any, Any], Tensor]
LOSS_PREFIX = "loss_fn"  # of the parameters and buffers of a loss that is a module
HOOKS = ("_forward_pre_hooks", "_forward_hooks")


def beside(output: Any, loss: Tensor) -> dict[str, Any]:
    """The module's results keep the names that they would have had."""
    if hasattr(output, "_asdict"):
        output = output._asdict()
    results = dict(output) if isinstance(output, Mapping) else {"output": output}
    if "loss" in results:
        raise BadInputError("the module returns a `loss` already")
    return results | {"loss": loss}


def with_loss(module: torch.nn.Module, example: Any, loss: Loss) -> torch.nn.Module:
    """A twin that shares the module's parameters, under the same names. It takes the example's arguments,
    and then `targets`, all by name."""
    kind, (args, _), names = type(module), split_example(example), list(named_arguments(module, example))

    def forward(self: torch.nn.Module, **given: Any) -> dict[str, Any]:
        original = object.__new__(kind)
        vars(original).update(vars(self), **{name: getattr(module, name) for name in HOOKS})
        original._modules = module._modules  # a Sequential would call the loss as a layer
        by_place, by_name = names[: len(args)], names[len(args) :]
        output = original(*(given[name] for name in by_place), **{name: given[name] for name in by_name})
        return beside(output, loss(output, given["targets"]))

    if "targets" in names:
        raise BadInputError("a module that takes `targets` must compute its own loss")
    parameters = [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in ("self", *names, "targets")]
    forward.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    twin: torch.nn.Module = object.__new__(type(kind.__name__, (kind,), {"forward": forward}))
    vars(twin).update(vars(module), **{name: OrderedDict() for name in HOOKS})
    twin._modules = copy.copy(module._modules)
    if isinstance(loss, torch.nn.Module):
        twin.add_module(LOSS_PREFIX, loss)
    return twin


def takes(loss: Loss, output: Any, targets: Tensor) -> bool:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            loss(output, targets)
    except Exception:  # whatever the user's function raises
        return False
    return True


class Broadcasts(TorchDispatchMode):
    """Notes whether a pointwise op gave more elements than any of its operands had."""

    has_spread = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        sizes = [x.numel() for x in tree_leaves(args) if isinstance(x, Tensor)]
        if (
            sizes
            and isinstance(result, Tensor)
            and (torch.Tag.pointwise in func.tags or func is torch.ops.aten.expand.default)
        ):
            self.has_spread |= result.numel() > max(sizes) > 1
        return result


def suits(loss: Loss, output: Any, targets: Tensor) -> bool:
    """A column against a row would pair every result with every target."""
    with Broadcasts() as mode:
        return takes(loss, output, targets) and not mode.has_spread


def example_targets(module: torch.nn.Module, example: Any, loss: Loss) -> Tensor:
    """Class ids, if the loss takes those and no floats in their place; else floats like the first result.

    They lack its last axis if the loss squeezes that away.
    """
    args, kwargs = tree_map_only(Tensor, lambda x: x.detach().to("cpu", copy=True), split_example(example))
    with preserved(module), plainly(module), on_copies(module, lambda x: x), torch.no_grad():
        output = module(*args, **kwargs)
        first = next((y for y in tree_leaves(output) if isinstance(y, Tensor)), None)
        if first is None:
            raise BadInputError("the module returns no tensor for the loss to take")
        generator = torch.Generator().manual_seed(0)
        for axis in (1, first.ndim - 1) if first.ndim > 1 else ():
            ids = torch.randint(first.shape[axis], first.select(axis, 0).shape, generator=generator)
            if takes(loss, output, ids) and not takes(loss, output, ids.float()):
                return ids
        floats = torch.rand(first.shape, generator=generator, dtype=first.dtype)
        if (
            first.shape[1:][-1:] == (1,)
            and not suits(loss, output, floats)
            and suits(loss, output, floats[..., 0])
        ):
            return floats[..., 0]
        if takes(loss, output, floats):
            return floats
    raise BadInputError("the loss takes neither class ids nor floats like the result; give example `targets`")


def add_callable_loss(
    module: torch.nn.Module, example: Any, loss: Loss, targets: Any
) -> tuple[torch.nn.Module, dict[str, Any]]:
    """The module and the example to export in their place."""
    targets = example_targets(module, example, loss) if targets is None else torch.as_tensor(targets)
    return with_loss(module, example, loss), named_arguments(module, example) | {"targets": targets}
