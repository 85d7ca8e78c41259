"""Pointwise ops whose gradient at a kink, or whose accuracy, is not that of their decomposition."""

import math
from typing import Any

from tpcc.torch_export.graph import Graph, Value, is_varying
from tpcc.torch_export.ops import RULES, Rule, filled, rule, typed


@rule("clamp")
def clamp(g: Graph, y: Any, x: Value, low: Any, high: Any) -> Value:
    """At a bound the whole gradient goes to x, where maximum and minimum would share it."""
    x = typed(g, x, y)
    if not isinstance(low, Value) and not isinstance(high, Value):
        return g.add("clamp", x, min=low, max=high)
    if isinstance(low, Value) and isinstance(
        high, Value
    ):  # PyTorch gives equal bounds no gradient from below
        example, low = low.example, g.add("where", g.add("eq", low, high), g.add("detach", low), low)
        low.example = example
    for bound, test in ((low, "lt"), (high, "gt")):
        if bound is not None:
            bound = typed(g, bound, y)
            x = g.add(
                "where", g.add("logical_or", g.add(test, x, bound), g.add("ne", bound, bound)), bound, x
            )
    return x


@rule("hardtanh")
def hardtanh(g: Graph, y: Any, x: Value, low: Any, high: Any) -> Value:
    """Unlike clamp, it has no gradient at its bounds."""
    low, high = (bound if y.is_floating_point() else math.trunc(bound) for bound in (low, high))
    return g.add("where", g.add("le", x, low), low, g.add("where", g.add("ge", x, high), high, x))


def hard_sigmoid(g: Graph, y: Any, x: Value) -> Value:
    ramp = g.add("div", g.add("add", x, 3), 6)
    return g.add("where", g.add("le", x, -3), 0, g.add("where", g.add("ge", x, 3), 1, ramp))


rule("hardsigmoid")(hard_sigmoid)
rule("hardswish")(lambda g, y, x: g.add("mul", x, hard_sigmoid(g, y, x)))
rule("celu")(lambda g, y, x, alpha: elu(g, y, x, alpha, 1, 1 / alpha))


@rule("softplus")
def softplus(g: Graph, y: Any, x: Value, beta: float, threshold: float) -> Value:
    scaled = x if beta == 1 else g.add("mul", x, beta)
    smooth = g.add("softplus", scaled) if beta == 1 else g.add("div", g.add("softplus", scaled), beta)
    # tpcc's own turns linear at 20, from where the two agree in f32.
    return smooth if threshold >= 20 else g.add("where", g.add("gt", scaled, threshold), x, smooth)


@rule("elu")
def elu(g: Graph, y: Any, x: Value, alpha: float, scale: float, input_scale: float) -> Value:
    below = g.add("expm1", g.add("mul", g.add("clamp", x, max=0), input_scale))
    return g.add("mul", g.add("where", g.add("gt", x, 0), x, g.add("mul", below, alpha)), scale)


def with_slopes(g: Graph, value: Value, *pairs: tuple[Any, Value]) -> Value:
    """The value, with the given slope in each operand. All have one shape."""
    incoming, listed = g.add("incoming_gradient", value), []
    for x, slope in pairs:
        listed += [x, g.add("mul", incoming, slope)] if is_varying(x) else []
    return g.add("custom_gradient", value, incoming, *listed) if listed else value


def times_logarithm(log: str, offset: int) -> Rule:
    """It is 0 where x is, whatever the logarithm."""

    def apply(g: Graph, y: Any, x: Any, of: Any) -> Value:
        x, of = filled(g, y, x), filled(g, y, of)
        logarithm, is_zero = g.add(log, of), g.add("eq", x, 0)
        value = g.add(
            "where", g.add("logical_and", is_zero, g.add("eq", of, of)), 0, g.add("mul", x, logarithm)
        )
        is_flat = g.add("logical_and", is_zero, g.add("le", of, -offset))
        slopes = g.add("where", is_flat, 0, logarithm), g.add("div", x, g.add("add", of, offset))
        return with_slopes(g, value, *zip((x, of), slopes, strict=True))

    return apply


RULES |= {"xlogy": times_logarithm("log", 0), "special_xlog1py": times_logarithm("log1p", 1)}


@rule("log_sigmoid_forward")
def log_sigmoid(g: Graph, y: Any, x: Value) -> list[Value | None]:
    return [g.add("neg", g.add("softplus", g.add("neg", x))), None]


def log_add_exp_of(g: Graph, a: Value, b: Value) -> Value:
    gap = g.add("where", g.add("eq", a, b), 0, g.add("sub", a, b))  # so that equal infinities stay
    value = g.add("add", g.add("maximum", a, b), g.add("softplus", g.add("neg", g.add("abs", gap))))
    return with_slopes(g, value, (a, g.add("sigmoid", gap)), (b, g.add("sigmoid", g.add("neg", gap))))


rule("logaddexp")(lambda g, y, a, b: log_add_exp_of(g, filled(g, y, a), filled(g, y, b)))


@rule("logit")
def logit(g: Graph, y: Any, x: Value, eps: float | None) -> Value:
    p = typed(g, x, y) if eps is None else g.add("clamp", typed(g, x, y), min=eps, max=1 - eps)
    rest = g.add("sub", 1, p)
    return with_slopes(g, g.add("log", g.add("div", p, rest)), (p, g.add("div", 1, g.add("mul", p, rest))))


@rule("special_entr")
def entropy(g: Graph, y: Any, x: Value) -> Value:
    x = typed(g, x, y)
    minus_log = g.add("neg", g.add("log", x))
    value = g.add("where", g.add("eq", x, 0), 0, g.add("mul", x, minus_log))
    value = g.add("where", g.add("lt", x, 0), -math.inf, value)
    return with_slopes(g, value, (x, g.add("sub", minus_log, 1)))


@rule("sinc")
def sinc(g: Graph, y: Any, x: Value) -> Value:
    """Near 0 the quotient's slope cancels, so a series takes over."""
    angle = g.add("mul", typed(g, x, y), math.pi)
    is_small = g.add("lt", g.add("abs", angle), 0.3)
    large = g.add("where", is_small, 1, angle)
    small = g.add("where", is_small, angle, 0)
    series: Any = 1
    for divisor in (42, 20, 6):
        series = g.add("sub", 1, g.add("mul", g.add("div", g.add("mul", small, small), divisor), series))
    return g.add("where", is_small, series, g.add("div", g.add("sin", large), large))
