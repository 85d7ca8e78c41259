"""ATen's layers and losses in tpcc's own, which have the fast kernels."""

from typing import Any

import torch

from tpcc.torch_export.activations import with_slopes
from tpcc.torch_export.graph import Graph, Value
from tpcc.torch_export.ops import require, reshaped, rule

REDUCTIONS = ("none", "mean", "sum")


@rule("addmm baddbmm")
def addmm(g: Graph, y: Any, term: Value, a: Value, b: Value, beta: float, alpha: float) -> Value:
    product = g.add("matmul", a, b)
    product = product if alpha == 1 else g.add("mul", product, alpha)
    return product if beta == 0 else g.add("add", product, term if beta == 1 else g.add("mul", term, beta))


def normalized(
    g: Graph, op: str, x: Value, axes: int, weight: Value | None, bias: Value | None, eps: float
) -> Value:
    if axes == 1 and (weight or not bias):
        return g.add(op, x, weight, bias, eps=eps)
    y = reshaped(g, g.add(op, reshaped(g, x, [*x.shape[:-axes], -1]), eps=eps), x.shape)
    y = g.add("mul", y, weight) if weight else y
    return g.add("add", y, bias) if bias else y


@rule("layer_norm")
def layer_norm(
    g: Graph, y: Any, x: Value, shape: list[Any], weight: Any, bias: Any, eps: float, _: bool
) -> Value:
    return normalized(g, "layer_norm", x, len(shape), weight, bias, eps)


@rule("rms_norm")
def rms_norm(g: Graph, y: Any, x: Value, shape: list[Any], weight: Any, eps: float | None) -> Value:
    return normalized(
        g, "rms_norm", x, len(shape), weight, None, torch.finfo(y.dtype).eps if eps is None else eps
    )


@rule("convolution _convolution")
def convolution(
    g: Graph,
    y: Any,
    x: Value,
    weight: Value,
    bias: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: int,
    *_: bool,
) -> Value:
    return g.add(
        f"conv{'_transpose' if transposed else ''}{weight.rank - 2}d",
        x,
        weight,
        bias,
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=groups,
        output_padding=output_padding if transposed else None,
    )


@rule("conv_tbc")
def over_time(g: Graph, y: Any, x: Value, weight: Value, bias: Value, padding: int) -> Value:
    """The input is [time, batch, channels], and the weight [taps, channels, outputs]."""
    x, weight = g.add("permute", x, dims=[1, 2, 0]), g.add("permute", weight, dims=[2, 1, 0])
    return g.add("permute", g.add("conv1d", x, weight, bias, padding=padding), dims=[2, 0, 1])


@rule("scaled_dot_product_attention")
def attention(
    g: Graph,
    y: Any,
    q: Value,
    k: Value,
    v: Value,
    mask: Any,
    dropout: float,
    causal: bool,
    scale: Any,
    _: bool,
) -> Value:
    require(q.rank <= 4, "with more than four axes")
    if causal and str(q.shape[-2]) != str(
        k.shape[-2]
    ):  # PyTorch lines up the first query and key, and tpcc the last
        keys, queries = (g.add("arange", end=x.shape[-2]) for x in (k, q))
        mask, causal = g.add("le", keys, g.add("unsqueeze", queries, dim=1)), False
    heads = [x if x.rank == 4 else reshaped(g, x, [1] * (4 - x.rank) + x.shape) for x in (q, k, v)]
    mixed = g.add("attention", *heads, mask, causal=causal or None, scale=scale, dropout=dropout or None)
    return mixed if y.ndim == 4 else reshaped(g, mixed, y.shape)


rule("mse_loss")(lambda g, y, x, target, how: g.add("mse_loss", x, target, reduction=REDUCTIONS[how]))
rule("l1_loss")(lambda g, y, x, target, how: g.add("l1_loss", x, target, reduction=REDUCTIONS[how]))


def reduced(g: Graph, each: Value, weight: Value | None, how: int) -> Value:
    each = g.add("mul", each, weight) if weight else each
    return each if REDUCTIONS[how] == "none" else g.add(REDUCTIONS[how], each)


def mixed(g: Graph, target: Value, if_one: Value, if_zero: Value) -> Value:
    return g.add("add", g.add("mul", target, if_one), g.add("mul", g.add("sub", 1, target), if_zero))


@rule("binary_cross_entropy")
def binary_cross_entropy(g: Graph, y: Any, p: Value, target: Value, weight: Any, how: int) -> Value:
    """PyTorch bounds the logarithms, and the slope's denominator."""
    logs = g.add("log", p), g.add("log1p", g.add("neg", p))
    each = g.add("neg", mixed(g, target, *(g.add("clamp", log, min=-100) for log in logs)))
    variance = g.add("clamp", g.add("mul", p, g.add("sub", 1, p)), min=1e-12)
    slopes = (p, g.add("div", g.add("sub", p, target), variance)), (target, g.add("sub", logs[1], logs[0]))
    return reduced(g, with_slopes(g, each, *slopes), weight, how)


@rule("binary_cross_entropy_with_logits")
def with_logits(g: Graph, y: Any, x: Value, target: Value, weight: Any, of_ones: Any, how: int) -> Value:
    if_one = g.add("softplus", g.add("neg", x))
    if_one = g.add("mul", if_one, of_ones) if of_ones else if_one
    return reduced(g, mixed(g, target, if_one, g.add("softplus", x)), weight, how)


@rule("cross_entropy_loss")
def cross_entropy(
    g: Graph, y: Any, logits: Value, target: Value, weight: Any, how: int, ignored: int, smoothing: float
) -> Value:
    require(weight is None, "with class weights")
    if logits.rank > 2:
        order = [0, *range(2, logits.rank), 1]
        target = g.add("permute", target, dims=order) if target.rank == logits.rank else target
        logits = g.add("permute", logits, dims=order)
    return g.add(
        "cross_entropy",
        logits,
        target,
        reduction=REDUCTIONS[how],
        ignore_index=ignored,
        label_smoothing=smoothing or None,
    )
