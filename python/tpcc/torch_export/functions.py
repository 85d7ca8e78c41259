"""Traces a custom autograd.Function's backward beside its forward, on a stand-in for the gradient."""

import inspect
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx, _is_setup_context_defined, _SingleLevelFunction
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import CheckpointFunction, _NoopSaveInputs

from tpcc.torch_export.gradients import GradientStops, custom_gradient, incoming_gradient
from tpcc.torch_export.problems import Refusal


class Context(FunctionCtx):
    def __init__(self, args: Sequence[Any]) -> None:
        # Frozen values too, since flags may train them or add adapters before them.
        self.needs_input_grad = tuple(is_real(x) for x in args)
        self.to_save, self.dirty_tensors, self.non_differentiable = (), (), ()

    @property
    def saved_tensors(self) -> Any:
        return self.to_save

    saved_variables = saved_tensors


def is_real(x: Any) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point()


def is_among(x: Any, tensors: Sequence[Any]) -> bool:
    return any(x is other for other in tensors)


def wants_gradients(args: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in args)


@torch.no_grad()
def run_forward(function: Any, context: Context, args: Sequence[Any]) -> Any:
    if not _is_setup_context_defined(function.setup_context):
        return function.forward(context, *args)
    returned = function.forward(*args)
    function.setup_context(context, tuple(args), returned)
    return returned


@torch.no_grad()
def run_backward(function: Any, context: Context, args: Sequence[Any], arriving: Sequence[Any]) -> list[Any]:
    """Each argument that gets a gradient, paired with it."""
    backward = function.backward if function.vjp is torch.autograd.Function.vjp else function.vjp
    # A backward may change what it is given.
    returned = backward(context, *tree_map_only(Tensor, Tensor.clone, arriving))
    gradients = returned if isinstance(returned, tuple) else (returned,)
    if len(gradients) < len(args):
        raise ValueError(f"it gives {len(gradients)} gradients for {len(args)} arguments")
    pairs = [(x, dx) for x, dx in zip(args, gradients, strict=False) if is_real(x) and dx is not None]
    return [(x, dx.sum_to_size(x.shape).to(x.dtype)) for x, dx in pairs]


def shared_axes(values: Sequence[Tensor]) -> int:
    """1 if all have the same first axis. Keeping it lets ranks and micro-batches divide the batch."""
    return int(all(value.ndim for value in values) and len({str(value.shape[0]) for value in values}) == 1)


def packed(values: Sequence[Tensor]) -> Tensor:
    """Several results become one, since the backward needs all their gradients at once."""
    if len(values) == 1:
        return values[0]
    kept = shared_axes(values)
    return torch.cat([value.reshape(*value.shape[:kept], -1) for value in values], -1)


def unpacked(whole: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    if len(like) == 1:
        return [whole]
    parts = whole.split_with_sizes([math.prod(value.shape[shared_axes(like) :]) for value in like], -1)
    return [
        part.reshape(value.shape).to(value.dtype).clone() for part, value in zip(parts, like, strict=True)
    ]


def attach_backward(
    function: Any, context: Context, args: Sequence[Any], results: Sequence[Any]
) -> list[Any]:
    places = [i for i, y in enumerate(results) if is_real(y) and not is_among(y, context.non_differentiable)]
    final = [y.detach() if isinstance(y, Tensor) else y for y in results]
    if not places:
        return final
    values = [final[i] for i in places]
    whole = packed(values)
    incoming = incoming_gradient(whole)
    arriving = [torch.zeros_like(y) if isinstance(y, Tensor) else None for y in results]
    for place, gradient in zip(places, unpacked(incoming, values), strict=True):
        arriving[place] = gradient
    pairs = run_backward(function, context, args, arriving)
    whole = custom_gradient(whole, incoming, [x for x, _ in pairs], [dx for _, dx in pairs])
    for place, y in zip(places, unpacked(whole, values), strict=True):
        final[place] = results[place].copy_(y) if is_among(results[place], context.dirty_tensors) else y
    return final


def trace_function(function: Any, args: Sequence[Any]) -> Any:
    if function is CheckpointFunction:  # whose backward repeats the forward, if an argument has a gradient
        with torch.set_grad_enabled(wants_gradients(args)):
            return args[0](*args[2:])
    context, is_needed, part = Context(args), wants_gradients(args), "forward"
    try:
        returned = run_forward(function, context, args)
        if not torch.is_grad_enabled():
            return returned
        part = "backward"
        if isinstance(returned, tuple):
            return tuple(attach_backward(function, context, args, returned))
        return attach_backward(function, context, args, [returned])[0]
    except Exception as error:  # whatever the user's code raises on tensors that hold no values
        if part == "backward" and not is_needed:
            return tree_map_only(Tensor, Tensor.detach, returned)
        cause = inspect.cleandoc(str(error)).partition("\n")[0]
        raise Refusal(f"the {part} of {function.__name__}, which cannot be traced ({cause})") from error


@contextmanager
def tracing_functions(mode: GradientStops) -> Iterator[None]:
    """Function.apply calls its base's, so this also catches an `apply` that was bound earlier."""

    def apply(function: Any, *args: Any, **kwargs: Any) -> Any:
        # The other kind of checkpoint only keeps its inputs with this.
        if mode.is_active() and not kwargs and function is not _NoopSaveInputs:
            return trace_function(function, args)
        return super(_SingleLevelFunction, function).apply(*args, **kwargs)

    with patch.object(_SingleLevelFunction, "apply", classmethod(apply)):
        yield
