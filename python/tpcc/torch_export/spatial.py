"""Pooling, interpolation, padding and the norms of channels, in tpcc's own ops."""

from typing import Any

from tpcc.torch_export.graph import Graph, Value
from tpcc.torch_export.ops import RULES, Rule, require, rule, typed

RANKS = (1, 2, 3)
RESIZE_MODES = {
    **{f"upsample_nearest{rank}d": "nearest" for rank in RANKS},
    **{f"_upsample_nearest_exact{rank}d": "nearest-exact" for rank in RANKS},
    "upsample_linear1d": "linear",
    "upsample_bilinear2d": "bilinear",
    "upsample_trilinear3d": "trilinear",
    "upsample_bicubic2d": "bicubic",
    "_upsample_bilinear2d_aa": "bilinear",
    "_upsample_bicubic2d_aa": "bicubic",
}
POOLS = (
    "max_pool{}d",
    "max_pool{}d_with_indices",
    "avg_pool{}d",
    "adaptive_max_pool{}d",
    "adaptive_avg_pool{}d",
)
KEPT_WHOLE = [
    *RESIZE_MODES,
    *(pool.format(rank) for pool in POOLS for rank in RANKS),
    "pad",
    "_native_batch_norm_legit",
    "_native_batch_norm_legit_functional",
]


def with_indices(g: Graph, y: Any, pooled: Value) -> Any:
    return [pooled, g.result(pooled, 1)] if isinstance(y, tuple | list) else pooled


def max_pool(op: str) -> Rule:
    def apply(
        g: Graph, y: Any, x: Value, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil: bool
    ) -> Any:
        require(x.example.is_floating_point(), "of integers")
        window = {"kernel_size": kernel, "stride": stride or None, "padding": padding, "dilation": dilation}
        return with_indices(g, y, g.add(op, x, **window, ceil_mode=ceil or None))

    return apply


def avg_pool(op: str) -> Rule:
    def apply(
        g: Graph,
        y: Any,
        x: Value,
        kernel: Any,
        stride: Any,
        padding: Any,
        ceil: bool,
        with_padding: bool,
        divisor: Any = None,
    ) -> Value:
        require(x.example.is_floating_point(), "of integers")
        window = {
            "kernel_size": kernel,
            "stride": stride or None,
            "padding": padding,
            "ceil_mode": ceil or None,
        }
        return g.add(op, x, **window, count_include_pad=with_padding, divisor_override=divisor)

    return apply


def adaptive_pool(op: str) -> Rule:
    return lambda g, y, x, size: with_indices(g, y, g.add(op, x, output_size=size))


for rank in RANKS:
    rule(f"max_pool{rank}d max_pool{rank}d_with_indices")(max_pool(f"max_pool{rank}d"))
    rule(f"avg_pool{rank}d")(avg_pool(f"avg_pool{rank}d"))
    rule(f"adaptive_max_pool{rank}d")(adaptive_pool(f"adaptive_max_pool{rank}d"))
    rule(f"adaptive_avg_pool{rank}d _adaptive_avg_pool{rank}d")(adaptive_pool(f"adaptive_avg_pool{rank}d"))


def resize(name: str, takes_lists: bool) -> Rule:
    """One overload takes a size or a list of factors; the other a size, and perhaps each factor."""
    mode = RESIZE_MODES[name]

    def apply(g: Graph, y: Any, x: Value, size: Any, *rest: Any) -> Value:
        require(x.example.is_floating_point() or "nearest" in mode, "of integers")
        aligns, *scales = (False, *rest) if "nearest" in mode else rest
        factors: Any = scales[0] if takes_lists else scales if all(scales) else None
        if factors and size:
            sizes = [int(length * factor) for length, factor in zip(x.shape[2:], factors, strict=True)]
            require(sizes == list(size), "with a scale that does not give its size")
        how = {"mode": mode, "align_corners": aligns or None, "antialias": name.endswith("_aa") or None}
        resized = g.add("interpolate", x, size=None if factors else size, scale_factor=factors, **how)
        return resized if y.is_floating_point() else typed(g, resized, y)

    return apply


for name in RESIZE_MODES:
    RULES[f"{name}.vec"], RULES[f"{name}.default"] = resize(name, True), resize(name, False)


@rule("pad")
def pad(g: Graph, y: Any, x: Value, widths: list[Any], mode: str, value: Any) -> Value:
    return g.add("pad", x, pad=widths, mode=mode, value=typed(g, value, y) if value else None)


rule("constant_pad_nd")(lambda g, y, x, widths, value: pad(g, y, x, widths, "constant", value))


def affine(weight: Value | None, bias: Value | None) -> list[Any]:
    """As operands, of which only the last can be left out."""
    return [weight or 1, bias] if bias else [weight]


@rule("group_norm")
def group_norm(g: Graph, y: Any, x: Value, groups: int, weight: Any, bias: Any, eps: float, _: bool) -> Value:
    return g.add("group_norm", x, *affine(weight, bias), num_groups=groups, eps=eps)


@rule("_native_batch_norm_legit_no_training")
def frozen_batch_norm(
    g: Graph, y: Any, x: Value, weight: Any, bias: Any, mean: Value, variance: Value, _: float, eps: float
) -> list[Value | None]:
    return [
        g.add("batch_norm", x, mean, variance, *affine(weight, bias), eps=eps, training=False),
        None,
        None,
    ]


@rule("_native_batch_norm_legit.no_stats")
def untracked_batch_norm(
    g: Graph, y: Any, x: Value, weight: Any, bias: Any, _: bool, __: float, eps: float
) -> list[Value | None]:
    return [g.add("batch_norm", x, 0, 1, *affine(weight, bias), eps=eps, training=True), None, None]


@rule("_native_batch_norm_legit_functional")
def tracked_batch_norm(
    g: Graph,
    y: Any,
    x: Value,
    weight: Any,
    bias: Any,
    mean: Value,
    variance: Value,
    training: bool,
    momentum: float,
    eps: float,
) -> list[Value | None]:
    """From a module in training mode, it follows tpcc's: evaluation uses the running statistics."""
    settings = {
        "eps": eps,
        "momentum": momentum,
        "training": None if training and g.in_training else training,
    }
    normal = g.add("batch_norm", x, mean, variance, *affine(weight, bias), **settings)
    return [normal, None, None, g.result(normal, 1), g.result(normal, 2)]
