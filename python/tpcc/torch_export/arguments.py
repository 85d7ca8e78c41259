"""The names of a module's arguments, and the sizes of those that the user declares static."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from inspect import Parameter, signature
from typing import Any

import torch

from tpcc.errors import BadInputError
from tpcc.torch_export.trace import split_example

Static = bool | Mapping[str, int | Collection[int]]


def name_arguments(
    module: torch.nn.Module, args: Collection[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """As torch.export names them."""
    names: list[str] = []
    for parameter in signature(module.forward).parameters.values():
        if parameter.kind == Parameter.VAR_POSITIONAL:
            names += [f"{parameter.name}_{i}" for i in range(len(args))]
        elif parameter.kind in (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD):
            names.append(parameter.name)
    if len(args) > len(names):
        raise BadInputError(f"the example has {len(args)} arguments, but the module takes {len(names)}")
    return dict(zip(names, args, strict=False)) | dict(kwargs)


def named_arguments(module: torch.nn.Module, example: Any) -> dict[str, Any]:
    return name_arguments(module, *split_example(example))


def static_axes(arguments: Mapping[str, Any], static: Static) -> dict[str, list[int]]:
    tensors = {name: x for name, x in arguments.items() if isinstance(x, torch.Tensor)}
    if isinstance(static, bool):
        return {name: list(range(1, x.ndim)) for name, x in tensors.items() if static}
    if not isinstance(static, Mapping):
        raise BadInputError("static must be True, or give the axes of each input by its name")
    axes = {name: [given] if isinstance(given, int) else list(given) for name, given in static.items()}
    for name, listed in axes.items():
        if name not in tensors:
            raise BadInputError(f"static names '{name}', but the inputs are {', '.join(tensors)}")
        if not all(-tensors[name].ndim <= axis < tensors[name].ndim for axis in listed):
            raise BadInputError(f"static lists the axes {listed}, but '{name}' has {tensors[name].ndim}")
    return axes


@contextmanager
def with_static_sizes(module: torch.nn.Module, example: Any, static: Static) -> Iterator[None]:
    """A size that is read as a plain number while the module is traced is fixed from then on."""
    axes = static_axes(named_arguments(module, example), static)

    def read_sizes(_: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        arguments = name_arguments(module, args, kwargs)
        for name, listed in axes.items():
            for axis in listed:
                int(arguments[name].shape[axis])

    if not axes:
        yield
        return
    with module.register_forward_pre_hook(read_sizes, prepend=True, with_kwargs=True):
        yield
