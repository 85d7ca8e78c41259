"""ATen's layers and losses in tpcc's own, which have the fast kernels."""

from typing import Any

import torch

from tpcc.torch_export.activations import with_slopes
from tpcc.torch_export.graph import Graph, Value, dtype_name
from tpcc.torch_export.ops import flipped, require, reshaped, rule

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


def correlated(
    g: Graph,
    x: Value,
    weight: Value,
    bias: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
    axes: int,
) -> Value:
    if axes == 2:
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


def with_zeros_between(g: Graph, x: Value, stride: list[int]) -> Value:
    """Each element is followed by stride - 1 zeros, along each axis after the channels."""
    shape, dtype = x.shape, dtype_name(x.example.dtype)
    for axis, step in enumerate(stride, 2):
        if step > 1:
            gaps = [*shape[: axis + 1], step - 1, *shape[axis + 1 :]]
            zeros = g.add("full", shape=gaps, value=0, dtype=dtype)
            shape[axis] *= step
            x = reshaped(g, g.add("cat", g.add("unsqueeze", x, dim=axis + 1), zeros, dim=axis + 1), shape)
    return x


def reversed_kernel(g: Graph, weight: Value, groups: int) -> Value:
    """From [in, out / groups, ...] to [out, in / groups, ...], with its positions in the opposite order."""
    inputs, outputs, *window = weight.shape
    kernel = weight
    for axis in range(2, weight.rank):
        kernel = flipped(g, kernel, weight.example, axis)
    kernel = g.add("transpose", reshaped(g, kernel, [groups, inputs // groups, outputs, -1]), dim0=1, dim1=2)
    return reshaped(g, kernel, [groups * outputs, inputs // groups, *window])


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
    output_padding: Any,
    groups: int,
) -> Value:
    require(weight.rank <= 4, "in three dimensions")
    if not transposed:
        return correlated(g, x, weight, bias, stride, padding, dilation, groups, weight.rank - 2)
    # It is the full convolution, with the kernel reversed, of an input that has zeros between its elements.
    axes = range(2, weight.rank)
    stride, padding, dilation, output_padding = (
        list(setting) * (len(axes) // len(setting)) for setting in (stride, padding, dilation, output_padding)
    )
    require(
        all(more < step + cut for more, step, cut in zip(output_padding, stride, padding, strict=True)),
        "transposed, with an output_padding of its stride and padding or more",
    )
    full = [gap * (size - 1) for gap, size in zip(dilation, weight.shape[2:], strict=True)]
    spread, kernel = with_zeros_between(g, x, stride), reversed_kernel(g, weight, groups)
    result = correlated(g, spread, kernel, bias, [1] * len(axes), full, dilation, groups, len(axes))
    for axis, cut in zip(axes, padding, strict=True):
        result = g.add("slice", result, dim=axis, start=cut, end=cut + y.shape[axis])
    return result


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
