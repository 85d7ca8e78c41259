"""ATen's layers and losses in tpcc's own, which have the fast kernels."""

import math
from typing import Any

import torch

from tpcc.torch_export.graph import Graph, Value
from tpcc.torch_export.ops import require, reshaped, rule, whole_rule

REDUCTIONS = ("none", "mean", "sum")


@rule("addmm baddbmm addmv addbmm")
def addmm(g: Graph, y: Any, term: Value, a: Value, b: Value, beta: float, alpha: float) -> Value:
    product = g.add("matmul", a, b)
    product = g.add("sum", product, dim=0) if min(a.rank, b.rank) > y.ndim else product  # addbmm's batch
    product = product if alpha == 1 else g.add("mul", product, alpha)
    return product if beta == 0 else g.add("add", product, term if beta == 1 else g.add("mul", term, beta))


@whole_rule("bilinear")
def bilinear(g: Graph, y: Any, a: Value, b: Value, weight: Value, bias: Value | None) -> Value:
    outputs, of_a, of_b = weight.shape
    by_b = reshaped(g, g.add("linear", b, reshaped(g, weight, [outputs * of_a, of_b])), [*y.shape, of_a])
    total = g.add("sum", g.add("mul", by_b, g.add("unsqueeze", a, dim=-2)), dim=-1)
    return g.add("add", total, bias) if bias else total


def moments(g: Graph, x: Value, axes: int, eps: float, is_centred: bool) -> tuple[Any, Value]:
    """What a norm subtracts, and what it then multiplies by."""
    over = {"dim": list(range(-axes, 0)), "keepdim": True}
    mean = g.add("mean", x, **over) if is_centred else 0
    variance = g.add("mean", g.add("pow", g.add("sub", x, mean), 2), **over)
    return mean, g.add("rsqrt", g.add("add", variance, eps))


def normalized(
    g: Graph, op: str, x: Value, axes: int, weight: Value | None, bias: Value | None, eps: float
) -> Value:
    if eps < 0:  # which tpcc's own norms take for a mistake
        mean, scale = moments(g, x, axes, eps, op == "layer_norm")
        y = g.add("mul", g.add("sub", x, mean), scale)
    elif axes == 1 and (weight or not bias):
        return g.add(op, x, weight, bias, eps=eps)
    else:
        rows = reshaped(g, x, [*x.shape[:-axes], math.prod(x.shape[-axes:])])
        y = reshaped(g, g.add(op, rows, eps=eps), x.shape)
    y = g.add("mul", y, weight) if weight else y
    return g.add("add", y, bias) if bias else y


@rule("native_layer_norm")
def with_moments(
    g: Graph, y: Any, x: Value, shape: list[Any], weight: Any, bias: Any, eps: float
) -> list[Value]:
    found = moments(g, x, len(shape), eps, True)
    return [
        normalized(g, "layer_norm", x, len(shape), weight, bias, eps),
        *(g.add("detach", m) for m in found),
    ]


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


@rule("binary_cross_entropy")
def binary_cross_entropy(g: Graph, y: Any, p: Value, target: Value, weight: Any, how: int) -> Value:
    return g.add("binary_cross_entropy", p, target, weight, reduction=REDUCTIONS[how])


@rule("binary_cross_entropy_with_logits")
def with_logits(g: Graph, y: Any, x: Value, target: Value, weight: Any, of_ones: Any, how: int) -> Value:
    weight = weight or (1 if of_ones else None)
    return g.add("binary_cross_entropy_with_logits", x, target, weight, of_ones, reduction=REDUCTIONS[how])


@rule("cross_entropy_loss")
def cross_entropy(
    g: Graph, y: Any, logits: Value, target: Value, weight: Any, how: int, ignored: int, smoothing: float
) -> Value:
    if logits.rank == 1 and target.rank and not target.example.is_floating_point():
        target = reshaped(g, target, [])
    if logits.rank > 2:
        order = [0, *range(2, logits.rank), 1]
        target = g.add("permute", target, dims=order) if target.rank == logits.rank else target
        logits = g.add("permute", logits, dims=order)
    return g.add(
        "cross_entropy",
        logits,
        target,
        weight,
        reduction=REDUCTIONS[how],
        ignore_index=ignored,
        label_smoothing=smoothing or None,
    )
