"""nn.RNN, nn.GRU and nn.LSTM. PyTorch would unroll them, so each layer is traced as an op of tpcc's own."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn import functional

from tpcc.torch_export.gradients import GradientStops
from tpcc.torch_export.graph import Graph, Value
from tpcc.torch_export.ops import rule

# PyTorch's functions, each with tpcc's op and its nonlinearity.
CELLS = {
    "lstm": ("lstm", "tanh"),
    "gru": ("gru", "tanh"),
    "rnn_tanh": ("rnn", "tanh"),
    "rnn_relu": ("rnn", "relu"),
}

_library = torch.library.Library("tpcc", "FRAGMENT")
_library.define(
    "recurrence(str op, Tensor inputs, Tensor weight, Tensor[] rest, str nonlinearity, bool reverse)"
    " -> Tensor[]"
)


def _results(op: str, inputs: Tensor, weight: Tensor, *_: Any) -> list[Tensor]:
    steps, batch, size = *inputs.shape[:2], weight.shape[1]
    finals = [inputs.new_empty(batch, size) for _ in range(2 if op == "lstm" else 1)]
    return [inputs.new_empty(steps, batch, size), *finals]


torch.library.register_fake("tpcc::recurrence", _results, lib=_library)


@rule("tpcc::recurrence")
def recurrence(
    g: Graph,
    y: Any,
    op: str,
    inputs: Value,
    weight: Value,
    rest: list[Value],
    nonlinearity: str,
    reverse: bool,
) -> list[Value]:
    settings = {"nonlinearity": None if nonlinearity == "tanh" else nonlinearity, "reverse": reverse or None}
    call = g.add(op, inputs, weight, *rest, **settings)
    return [call, *(g.result(call, place) for place in range(1, len(y)))]


def one_direction(
    name: str, x: Tensor, states: list[Tensor], params: Sequence[Tensor], reverse: bool
) -> list[Tensor]:
    """The outputs, and then the final states."""
    op, nonlinearity = CELLS[name]
    weight_ih, weight_hh, *biases = params
    # Only in a GRU does it matter which of the two products a bias is added to.
    if biases and op != "gru":
        biases = [biases[0] + biases[1]]
    inputs = functional.linear(x, weight_ih, *biases[:1])
    return list(torch.ops.tpcc.recurrence(op, inputs, weight_hh, states + biases[1:], nonlinearity, reverse))


def all_layers(
    name: str,
    x: Tensor,
    first: Any,
    params: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    each, directions = (4 if has_biases else 2), (False, True)[: 1 + bidirectional]
    finals: list[list[Tensor]] = []
    x = x.transpose(0, 1) if batch_first else x
    for layer in range(layers):
        x = functional.dropout(x, dropout, training) if layer and dropout else x
        outputs = []
        for reverse in directions:
            at = len(finals)
            states = [state[at] for state in (first if name == "lstm" else [first])]
            output, *final = one_direction(name, x, states, params[at * each : (at + 1) * each], reverse)
            outputs.append(output)
            finals.append(final)
        x = torch.cat(outputs, 2) if bidirectional else outputs[0]
    return (x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*finals, strict=True)))


def is_whole_layer(name: str, args: Sequence[Any]) -> bool:
    """Packed sequences have other arguments, and a projection makes an LSTM's two states differ in size."""
    is_packed = len(args) < 4 or not isinstance(args[3], bool)
    return not is_packed and (name != "lstm" or args[1][0].shape[-1] == args[1][1].shape[-1])


@contextmanager
def keeping_recurrences(mode: GradientStops) -> Iterator[None]:
    def call(name: str, *args: Any, **kwargs: Any) -> Any:
        if mode.is_active() and not kwargs and is_whole_layer(name, args):
            return all_layers(name, *args)
        return getattr(torch, name)(*args, **kwargs)

    calls: dict[str, Any] = {name: partial(call, name) for name in CELLS}
    with (
        patch.multiple(torch._VF, create=True, **calls),
        warnings.catch_warnings(),
    ):
        # The layers list their parameters afresh, which torch.export takes for a change.
        warnings.filterwarnings("ignore", r"The tensor attributes( \S+_flat_weights\S+)+ were assigned")
        yield
