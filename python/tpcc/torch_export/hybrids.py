"""transformers' gated delta rule, Mamba-2 scan and causal convolution, each traced as an op of tpcc's own."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn import functional

from tpcc.torch_export.gradients import GradientStops
from tpcc.torch_export.graph import Graph, Value
from tpcc.torch_export.ops import rule

# With any of these set, a call does more than the ops do, and is traced as it is written.
BEYOND_THE_OPS = (
    "initial_state",
    "initial_states",
    "output_final_state",
    "return_final_states",
    "cu_seqlens",
    "seq_idx",
    "dilation",
    "z",
)

_library = torch.library.Library("tpcc", "FRAGMENT")
_library.define("gated_recurrence(Tensor q, Tensor k, Tensor v, Tensor log_decay, Tensor? beta) -> Tensor")
_library.define("causal_conv1d(Tensor x, Tensor weight) -> Tensor")
torch.library.register_fake("tpcc::gated_recurrence", lambda q, k, v, *_: v.new_empty(v.shape), lib=_library)
torch.library.register_fake("tpcc::causal_conv1d", lambda x, _: x.new_empty(x.shape), lib=_library)


@rule("tpcc::gated_recurrence")
def gated_recurrence(g: Graph, y: Any, *operands: Value | None) -> Value:
    return g.add("gated_recurrence", *operands, scale=1)


@rule("tpcc::causal_conv1d")
def causal_conv1d(g: Graph, y: Any, x: Value, weight: Value) -> Value:
    return g.add("causal_conv1d", x, weight)


def recur(*operands: Tensor | None) -> Tensor:
    """On tensors that have their positions before their heads."""
    by_head = (None if x is None else x.float().transpose(1, 2) for x in operands)
    out: Tensor = torch.ops.tpcc.gated_recurrence(*by_head)
    return out.transpose(1, 2).contiguous()


def delta_rule(
    query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **settings: Any
) -> tuple[Tensor, None]:
    q, k = query.float(), key.float()
    if settings.get("use_qk_l2norm_in_kernel"):
        q, k = (x * torch.rsqrt((x * x).sum(-1, keepdim=True) + 1e-6) for x in (q, k))
    return recur(q * q.shape[-1] ** -0.5, k, value, g, beta).to(query.dtype), None


def mamba2_scan(
    x: Tensor, steps: Tensor, rates: Tensor, keys: Tensor, queries: Tensor, **settings: Any
) -> Tensor:
    bias, skip = settings.get("dt_bias"), settings.get("D")
    least, most = settings.get("dt_limit", (0.0, math.inf))
    steps = steps if bias is None else steps + bias
    steps = functional.softplus(steps) if settings.get("dt_softplus") else steps
    steps = steps.clamp(least, most).float()
    out = recur(queries, keys, x * steps[..., None], rates * steps, None)
    return out if skip is None else out + skip[:, None] * x


def causal_convolution(x: Tensor, weight: Tensor, bias: Tensor | None = None, **settings: Any) -> Tensor:
    out = torch.ops.tpcc.causal_conv1d(x.transpose(1, 2), weight)
    out = out if bias is None else out + bias
    if activation := settings.get("activation"):
        out = sys.modules["transformers.activations"].ACT2FN[activation](out)
    result: Tensor = out.transpose(1, 2)
    return result


REPLACEMENTS: dict[str, Callable[..., Any]] = {
    "torch_chunk_gated_delta_rule": delta_rule,
    "mamba2_chunk_scan": mamba2_scan,
    "causal_conv1d_fn": causal_convolution,
}


@contextmanager
def keeping_hybrids(module: torch.nn.Module, mode: GradientStops) -> Iterator[None]:
    """Each of transformers' modelling files has its own copy of these functions."""

    def call(replacement: Any, original: Any, *args: Any, **kwargs: Any) -> Any:
        is_plain = all(kwargs.get(name) is None or kwargs[name] is False for name in BEYOND_THE_OPS)
        return (replacement if mode.is_active() and is_plain else original)(*args, **kwargs)

    files = {kind.__module__ for part in module.modules() for kind in type(part).__mro__}
    with ExitStack() as stack:
        for file in (sys.modules[name] for name in files if name.startswith("transformers.models.")):
            for name in REPLACEMENTS.keys() & vars(file).keys():
                stack.enter_context(
                    patch.object(file, name, partial(call, REPLACEMENTS[name], vars(file)[name]))
                )
        yield
