"""Random convolutions, pooling, interpolation, padding and norms of channels, for graph_grower."""

import math

LINEAR_MODES = {1: ["linear"], 2: ["bilinear", "bicubic"], 3: ["trilinear"]}


def sliding_pool(graph, x, lengths):
    rng, is_max = graph.rng, graph.rng.random() < 0.5
    kernel = [rng.randint(1, min(n, rng.choice([3, 12]))) for n in lengths]
    settings = {
        "kernel_size": kernel,
        "stride": [rng.randint(1, 3) for _ in lengths],
        "padding": [rng.randint(0, k // 2) for k in kernel],
        "ceil_mode": rng.random() < 0.3,
    }
    if not is_max:
        settings["count_include_pad"] = rng.random() < 0.5
    graph.add(f"{'max' if is_max else 'avg'}_pool{len(lengths)}d", x, **settings)


def adaptive_pool(graph, x, lengths):
    sizes = [graph.rng.choice([1, 2, 5, n]) for n in lengths]
    if 0 in sizes:
        raise ValueError("PyTorch has no gradient for this")
    graph.add(f"adaptive_{graph.rng.choice(['max', 'avg'])}_pool{len(lengths)}d", x, output_size=sizes)


def resize(graph, x, lengths):
    rng = graph.rng
    sizes = [rng.choice([1, n // 2 + 1, n + 3, 2 * n]) for n in lengths]
    settings = {"size": sizes} if rng.random() < 0.6 else {"scale_factor": rng.choice([0.5, 1.5, 2.0, 3.0])}
    mode = rng.choice(["nearest", "area", *LINEAR_MODES[len(lengths)]])
    if mode in LINEAR_MODES[len(lengths)]:
        settings["align_corners"] = rng.random() < 0.4
    graph.add("interpolate", x, mode=mode, **settings)


def pad(graph, x, lengths):
    widths = [graph.rng.randint(0, min(n - 1, 4)) for n in reversed(lengths) for _ in range(2)]
    graph.add("pad", x, pad=widths, mode=graph.rng.choice(["constant", "reflect", "replicate", "circular"]))


def norm(graph, x, lengths):
    channels = graph.shape(x)[1]
    op = graph.rng.choice(["batch_norm", "instance_norm", "group_norm"])
    if op != "group_norm":
        graph.add(op, x, eps=0.1)
    else:
        affine = [graph.fresh([channels]) for _ in range(graph.rng.randint(0, 2))]
        graph.add(op, x, *affine, num_groups=graph.factors(channels, 2)[0], eps=0.1)


def convolution(graph, x, lengths):
    rng, channels, transposed = graph.rng, graph.shape(x)[1], graph.rng.random() < 0.3
    groups = rng.choice([1, 1, channels, graph.factors(channels, 2)[0]])
    outputs, kernel = groups * rng.choice([1, 1, 2, 5]), [rng.randint(1, min(n, 3)) for n in lengths]
    stride = [rng.choice([1, 1, 2, k]) for k in kernel]
    settings = {
        "stride": stride,
        "padding": [rng.randint(0, (k - 1) // 2 if transposed else k - 1) for k in kernel],
        "dilation": [
            rng.choice([1, 1, 2]) if 2 * k <= n else 1 for k, n in zip(kernel, lengths, strict=True)
        ],
        "groups": groups,
    }
    if transposed:
        settings["output_padding"] = [rng.randrange(step) for step in stride]
    shape = [channels, outputs // groups] if transposed else [outputs, channels // groups]
    operands = [graph.fresh([*shape, *kernel]), *[graph.fresh([outputs]) for _ in range(rng.randint(0, 1))]]
    graph.add(f"conv{'_transpose' if transposed else ''}{len(lengths)}d", x, *operands, **settings)


def grow_image_op(graph, x):
    if not 3 <= len(graph.shape(x)) <= 5:
        x = graph.add("reshape", x, shape=graph.factors(math.prod(graph.shape(x)), graph.rng.randint(3, 5)))
    graph.rng.choice([convolution, convolution, sliding_pool, adaptive_pool, resize, pad, norm])(
        graph, x, graph.shape(x)[2:]
    )
