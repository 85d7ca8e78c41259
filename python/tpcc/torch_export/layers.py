"""ATen's layers and losses in tpcc's own, which have the fast kernels."""

from typing import Any

import torch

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


def per_channel(g: Graph, y: Value, rank: int, *steps: tuple[str, Value | None]) -> Value:
    for op, operand in steps:
        y = g.add(op, y, reshaped(g, operand, [-1, *[1] * (rank - 2)])) if operand else y
    return y


@rule("group_norm")
def group_norm(g: Graph, y: Any, x: Value, groups: int, weight: Any, bias: Any, eps: float, _: bool) -> Value:
    normal = reshaped(g, g.add("layer_norm", reshaped(g, x, [x.shape[0], groups, -1]), eps=eps), x.shape)
    return per_channel(g, normal, x.rank, ("mul", weight), ("add", bias))


@rule("_native_batch_norm_legit_no_training")
def batch_norm(
    g: Graph, y: Any, x: Value, weight: Any, bias: Any, mean: Value, variance: Value, _: float, eps: float
) -> list[Value | None]:
    scale = g.add("rsqrt", g.add("add", variance, eps))
    return [
        per_channel(g, x, x.rank, ("sub", mean), ("mul", scale), ("mul", weight), ("add", bias)),
        None,
        None,
    ]


@rule("convolution")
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
    _: Any,
    groups: int,
) -> Value:
    require(not transposed and weight.rank <= 4, "transposed, or in three dimensions")
    if weight.rank == 4:
        return g.add(
            "conv2d", x, weight, bias, stride=stride, padding=padding, dilation=dilation, groups=groups
        )
    flat = [g.add("unsqueeze", value, dim=2) for value in (x, weight)]
    settings = {
        "stride": [1, *stride],
        "padding": [0, *padding],
        "dilation": [1, *dilation],
        "groups": groups,
    }
    return g.add("squeeze", g.add("conv2d", *flat, bias, **settings), dim=2)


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
