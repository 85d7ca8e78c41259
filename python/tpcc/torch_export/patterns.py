"""Finds attention, RMS norms and dropout that a model spells out in small ops, and uses tpcc's own."""

from typing import Any

from tpcc.torch_export.graph import Graph, Value, dtype_name


def is_op(x: Any, op: str, **attributes: Any) -> bool:
    return (
        isinstance(x, Value) and x.op == op and all(x.attributes.get(k) == v for k, v in attributes.items())
    )


def is_number(x: Any) -> bool:
    return isinstance(x, int | float)


def over_last_axis(x: Value) -> bool:
    return x.example is not None and x.attributes.get("dim") in (-1, [-1], x.rank - 1, [x.rank - 1])


def become(node: Value, other: Value) -> None:
    node.op, node.operands, node.attributes = other.op, other.operands, other.attributes


def match_rms_norm(g: Graph, y: Value) -> None:
    """x * rsqrt(mean(x ** 2, -1, keepdim=True) + eps)"""
    x, scale = y.operands
    if not is_op(scale, "rsqrt") or not is_op(scale.operands[0], "add"):
        return
    mean, eps = scale.operands[0].operands
    if is_number(eps) and eps >= 0 and is_op(mean, "mean", keepdim=True) and over_last_axis(mean):
        square = mean.operands[0]
        if (square.op, square.operands) in (("pow", [x, 2]), ("mul", [x, x])):
            become(y, g.add("rms_norm", x, eps=eps))


def without_factor(x: Value) -> tuple[Value, float]:
    """x as something times a number."""
    if (is_op(x, "mul") or is_op(x, "div")) and is_number(x.operands[1]) and x.operands[1]:
        return x.operands[0], x.operands[1] ** (1 if x.op == "mul" else -1)
    return x, 1.0


def match_attention(g: Graph, y: Value) -> None:
    """dropout(softmax(cap(q @ keys * scale) + biases..., -1)) @ v, of which only the products are needed."""
    weights, v = y.operands
    dropout, biases = None, []
    if is_op(weights, "dropout"):
        dropout, weights = weights.attributes["p"], weights.operands[0]
    if not is_op(weights, "softmax") or not over_last_axis(weights) or weights.rank != 4:
        return
    scores = weights.operands[0]
    while is_op(scores, "add") and all(isinstance(x, Value) for x in scores.operands):
        biases.append(scores.operands[1])
        scores = scores.operands[0]
    scores, scale = without_factor(scores)
    softcap = None
    if is_op(scores, "tanh") and scale > 0:
        softcap = scale
        scores, by_cap = without_factor(scores.operands[0])
        scores, by_size = without_factor(scores)
        scale = softcap * by_cap * by_size
    if not is_op(scores, "matmul"):
        return
    q, keys = scores.operands
    if any(x.example is None or str(x.shape[:-2]) != str(weights.shape[:-2]) for x in (q, keys, v)):
        return
    bias = biases.pop() if biases else None
    while biases:
        bias = g.add("add", bias, biases.pop())
    k = g.add("transpose", keys, dim0=2, dim1=3)
    become(y, g.add("attention", q, k, v, bias, scale=scale, dropout=dropout, softcap=softcap))


def beneath_copies(x: Any) -> Any:
    while is_op(x, "expand") or is_op(x, "cast"):
        x = x.operands[0]
    return x


def match_dropout(g: Graph, y: Value) -> None:
    """bernoulli(p) / p, as in stochastic depth. Like any dropout, it then stops in evaluation."""
    draw, kept = beneath_copies(y.operands[0]), y.operands[1]
    if not is_op(draw, "bernoulli") or not is_number(kept) or beneath_copies(draw.operands[0]) != kept:
        return
    if (
        kept
        and y.example is not None
        and g.setting(y.shape) == draw.operands[0].operands[0].attributes["shape"]
    ):
        ones = g.add("full", shape=y.shape, value=1, dtype=dtype_name(y.example.dtype))
        become(y, g.add("dropout", ones, p=1 - kept))


def use_own_ops(g: Graph) -> None:
    """What a match adds comes before the node that it replaces. What it leaves unread is dropped later."""
    nodes, g.nodes = g.nodes, []
    for node in nodes:
        g.module = node.module
        if node.op == "mul":
            match_rms_norm(g, node)
        elif node.op == "matmul":
            match_attention(g, node)
        elif node.op == "div":
            match_dropout(g, node)
        g.nodes.append(node)
