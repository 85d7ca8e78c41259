"""transformers' expert layers. Their loops depend on the routing, so each is traced as tpcc's own ops."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from tpcc.torch_export.gradients import GradientStops
from tpcc.torch_export.graph import Graph, Value
from tpcc.torch_export.ops import rule

_library = torch.library.Library("tpcc", "FRAGMENT")
_library.define(
    "experts(Tensor x, Tensor weight, Tensor experts, Tensor? shares, Tensor? bias, bool transposed)"
    " -> Tensor"
)


def _result(
    x: Tensor, weight: Tensor, experts: Tensor, shares: Tensor | None, _: Any, transposed: bool
) -> Tensor:
    leading = experts.shape if shares is None else experts.shape[:-1]
    return x.new_empty(*leading, weight.shape[2 if transposed else 1])


torch.library.register_fake("tpcc::experts", _result, lib=_library)


@rule("tpcc::experts")
def routed(
    g: Graph, y: Any, x: Value, weight: Value, experts: Value, shares: Any, bias: Any, transposed: bool
) -> Value:
    op = "expert_linear" if shares is None else "mix_experts"
    return g.add(op, x, weight, experts, shares, bias, transposed=transposed or None)


def is_expert_layer(part: torch.nn.Module) -> bool:
    """transformers marks the layers whose forward it may replace by a grouped product.

    A norm after each expert would need every choice's result.
    """
    marks = ("has_gate", "has_bias", "is_transposed", "down_proj")
    return all(hasattr(part, mark) for mark in marks) and not getattr(part, "has_post_expert_norm", False)


def through_experts(layer: Any, x: Tensor, experts: Tensor, shares: Tensor) -> Tensor:
    def product(name: str, x: Tensor, shares: Tensor | None) -> Any:
        bias = getattr(layer, f"{name}_bias") if layer.has_bias else None
        return torch.ops.tpcc.experts(x, getattr(layer, name), experts, shares, bias, layer.is_transposed)

    if layer.has_gate:
        inner = layer._apply_gate(product("gate_up_proj", x, None))
    else:
        inner = layer.act_fn(product("up_proj", x, None))
    mixed: Tensor = product("down_proj", inner, shares)
    return mixed


@contextmanager
def keeping_experts(module: torch.nn.Module, mode: GradientStops) -> Iterator[None]:
    def call(layer: Any, original: Any, *args: Any, **kwargs: Any) -> Any:
        if not mode.is_active():
            return original(*args, **kwargs)
        return through_experts(layer, *inspect.signature(original).bind(*args, **kwargs).args)

    with ExitStack() as stack:
        for layer in filter(is_expert_layer, module.modules()):
            stack.enter_context(patch.object(layer, "forward", partial(call, layer, layer.forward)))
        yield
