"""The elementary functions that tpcc's kernels lack, from those that they have."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from tpcc.torch_export.activations import log_add_exp_of, with_slopes
from tpcc.torch_export.graph import Graph, Value
from tpcc.torch_export.ops import Rule, filled, typed, whole_rule

ARCTANGENT_TERMS = 9  # of its series, which leave 3e-9 at tan(pi / 8)
ERFC_TAIL, ERFC_TERMS = 1.5, 24  # from where its continued fraction converges in so many terms


def on_operands(names: str, prepare: Rule) -> Callable[[Rule], Rule]:
    """For a function of the graph and the prepared operands."""

    def register(function: Rule) -> Rule:
        whole_rule(names)(lambda g, y, *operands: function(g, *(prepare(g, y, x) for x in operands)))
        return function

    return register


unary = partial(on_operands, prepare=lambda g, y, x: typed(g, x, y))  # it has the result's type
binary = partial(on_operands, prepare=filled)  # they have its shape too


def square(g: Graph, x: Value) -> Value:
    return g.add("mul", x, x)


def is_negative(g: Graph, x: Any) -> Value:
    """-0 is too."""
    return g.add("logical_or", g.add("lt", x, 0), g.add("lt", g.add("div", 1, x), 0))


def with_sign_of(g: Graph, size: Value, x: Value) -> Value:
    return g.add("where", is_negative(g, x), g.add("neg", size), size)


whole_rule("signbit")(lambda g, y, x: is_negative(g, x))
binary("copysign")(lambda g, x, sign: with_sign_of(g, g.add("abs", x), sign))
unary("angle")(
    lambda g, x: g.add(
        "where", g.add("ne", x, x), g.add("detach", x), g.add("mul", g.add("lt", x, 0), math.pi)
    )
)
unary("log2")(lambda g, x: g.add("div", g.add("log", x), math.log(2)))
unary("log10")(lambda g, x: g.add("div", g.add("log", x), math.log(10)))
unary("exp2")(lambda g, x: g.add("pow", 2, x))
unary("tan")(lambda g, x: g.add("div", g.add("sin", x), g.add("cos", x)))
unary("atanh")(
    lambda g, x: g.add("mul", g.add("sub", g.add("log1p", x), g.add("log1p", g.add("neg", x))), 0.5)
)


@unary("sinh")
def sinh(g: Graph, x: Value) -> Value:
    return g.add("mul", g.add("sub", g.add("expm1", x), g.add("expm1", g.add("neg", x))), 0.5)


@unary("cosh")
def cosh(g: Graph, x: Value) -> Value:
    """Its own slope would cancel near 0."""
    value = g.add("mul", g.add("add", g.add("exp", x), g.add("exp", g.add("neg", x))), 0.5)
    return with_slopes(g, value, (x, sinh(g, x)))


@binary("logaddexp2")
def log_add_exp2(g: Graph, a: Value, b: Value) -> Value:
    natural = log_add_exp_of(g, g.add("mul", a, math.log(2)), g.add("mul", b, math.log(2)))
    return g.add("div", natural, math.log(2))


def ignoring_nan(test: str) -> Rule:
    """A tie goes to the first."""
    return lambda g, a, b: g.add("where", g.add("logical_or", g.add(test, a, b), g.add("ne", b, b)), a, b)


binary("fmax")(ignoring_nan("ge"))
binary("fmin")(ignoring_nan("le"))


def larger_and_ratio(g: Graph, a: Any, b: Any) -> tuple[Value, Value]:
    """The larger magnitude, and the smaller one over it. Two zeros give 0, and two infinities 1."""
    a, b = g.add("abs", a), g.add("abs", b)
    larger, smaller = g.add("maximum", a, b), g.add("minimum", a, b)
    return larger, g.add("where", g.add("eq", a, b), g.add("ne", a, 0), g.add("div", smaller, larger))


def length(g: Graph, a: Any, b: Any) -> Value:
    """No square can overflow."""
    larger, ratio = larger_and_ratio(g, a, b)
    return g.add("mul", larger, g.add("sqrt", g.add("add", square(g, ratio), 1)))


@binary("hypot")
def hypot(g: Graph, a: Value, b: Value) -> Value:
    value = length(g, a, b)
    return with_slopes(g, value, (a, g.add("div", a, value)), (b, g.add("div", b, value)))


def small_arctangent(g: Graph, t: Value) -> Value:
    """Of a value from 0 to 1. The upper part of that range is measured from pi / 4."""
    is_upper = g.add("gt", t, math.tan(math.pi / 8))
    t = g.add("where", is_upper, g.add("div", g.add("sub", t, 1), g.add("add", t, 1)), t)
    squared, series = square(g, t), g.add("full", shape=[], value=0)
    for term in reversed(range(ARCTANGENT_TERMS)):
        series = g.add("sub", 1 / (2 * term + 1), g.add("mul", squared, series))
    return g.add("add", g.add("mul", t, series), g.add("mul", is_upper, math.pi / 4))


def angle_of(g: Graph, rise: Value, run: Any) -> Value:
    angle = small_arctangent(g, larger_and_ratio(g, rise, run)[1])
    is_steep = g.add("gt", g.add("abs", rise), g.add("abs", run))
    angle = g.add("where", is_steep, g.add("sub", math.pi / 2, angle), angle)
    return with_sign_of(g, g.add("where", is_negative(g, run), g.add("sub", math.pi, angle), angle), rise)


@binary("atan2")
def atan2(g: Graph, rise: Value, run: Value) -> Value:
    total = g.add("add", square(g, rise), square(g, run))
    scale = g.add("where", g.add("eq", total, 0), 0, g.add("div", 1, total))
    slopes = (rise, g.add("mul", run, scale)), (run, g.add("neg", g.add("mul", rise, scale)))
    return with_slopes(g, angle_of(g, rise, run), *slopes)


@unary("atan")
def atan(g: Graph, x: Value) -> Value:
    return with_slopes(g, angle_of(g, x, 1), (x, g.add("div", 1, g.add("add", square(g, x), 1))))


def other_side(g: Graph, x: Value) -> Value:
    return g.add("sqrt", g.add("mul", g.add("sub", 1, x), g.add("add", 1, x)))


@unary("asin")
def asin(g: Graph, x: Value) -> Value:
    side = other_side(g, x)
    return with_slopes(g, angle_of(g, x, side), (x, g.add("div", 1, side)))


@unary("acos")
def acos(g: Graph, x: Value) -> Value:
    side = other_side(g, x)
    return with_slopes(g, angle_of(g, side, x), (x, g.add("div", -1, side)))


@unary("asinh")
def asinh(g: Graph, x: Value) -> Value:
    """log(size + root), with root - 1 in a form that does not cancel."""
    size, root = g.add("abs", x), length(g, x, 1)
    share = g.add("where", g.add("eq", size, math.inf), 1, g.add("div", size, g.add("add", root, 1)))
    value = g.add("log1p", g.add("mul", size, g.add("add", share, 1)))
    return with_slopes(g, with_sign_of(g, value, x), (x, g.add("div", 1, root)))


@unary("acosh")
def acosh(g: Graph, x: Value) -> Value:
    excess = g.add("sub", x, 1)
    root = g.add("mul", g.add("sqrt", excess), g.add("sqrt", g.add("add", x, 1)))
    slope = g.add("rsqrt", g.add("sub", square(g, x), 1))
    return with_slopes(g, g.add("log1p", g.add("add", excess, root)), (x, slope))


@unary("erfc")
def erfc(g: Graph, x: Value) -> Value:
    """In the tail, 1 - erf(x) would have no digits left."""
    density = g.add("div", g.add("exp", g.add("neg", square(g, x))), math.sqrt(math.pi))
    fraction = x
    for term in range(ERFC_TERMS, 0, -1):
        fraction = g.add("add", x, g.add("div", term / 2, fraction))
    tail, near = g.add("div", density, fraction), g.add("sub", 1, g.add("erf", x))
    return with_slopes(
        g, g.add("where", g.add("gt", x, ERFC_TAIL), tail, near), (x, g.add("mul", density, -2))
    )
