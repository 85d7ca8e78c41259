"""Random scatters, rearrangements, products, whole numbers and losses, for graph_grower."""

import math

import torch


def distinct_ids(graph, shape, bound, axis):
    """Which of two values for one place stays is not defined in PyTorch."""
    whole = [*shape[:axis], bound, *shape[axis + 1 :]]
    return graph.source(torch.rand(whole).argsort(axis).narrow(axis, 0, shape[axis]).contiguous())


def scatter(graph, x, shape, axis):
    rng = graph.rng
    part = [rng.choice([n, n, rng.randint(1, n)]) for n in shape]
    if rng.random() < 0.3:
        return graph.add(
            "scatter", x, distinct_ids(graph, part, shape[axis], axis), graph.fresh(part), dim=axis
        )
    shape[axis], bound = graph.size(), shape[axis]
    operands = x, graph.ids(shape, bound), graph.fresh(shape)
    if rng.random() < 0.3:
        return graph.add("scatter_add", *operands, dim=axis)
    how = rng.choice(["sum", "prod", "mean", "amax", "amin"])
    return graph.add("scatter_reduce", *operands, dim=axis, reduce=how, include_self=rng.random() < 0.5)


def by_slices(graph, x, shape, axis):
    rng, count = graph.rng, graph.size()
    base = [*shape[:axis], count, *shape[axis + 1 :]]
    rng.choice(
        [
            lambda: graph.add("index_select", x, graph.ids([count], shape[axis]), dim=axis),
            lambda: graph.add(
                "index_add", graph.fresh(base), graph.ids([shape[axis]], count), x, dim=axis, alpha=2
            ),
            lambda: graph.add(
                "index_put",
                x,
                *(graph.ids([count], size) for size in shape[: axis + 1]),
                graph.fresh([count, *shape[axis + 1 :]]),
                accumulate=True,
            ),
        ]
    )()


def bags(graph, x, shape, axis):
    rng, count = graph.rng, graph.size()
    table = graph.add("reshape", x, shape=[shape[0], math.prod(shape[1:])])
    if rng.random() < 0.5:
        ids, offsets = graph.ids([graph.size(), count], shape[0]), []
    else:
        starts = [0, *sorted(rng.choices(range(count + 1), k=rng.randint(0, 5)))]
        ids, offsets = graph.ids([count], shape[0]), [graph.source(torch.tensor(starts))]
    padding = rng.choice([{}, {"padding_idx": 0}])
    graph.add("embedding_bag", ids, table, *offsets, mode=rng.choice(["sum", "mean", "max"]), **padding)


def rearrangement(graph, x, shape, axis):
    rng, size = graph.rng, math.prod(shape)
    rng.choice(
        [
            lambda: graph.add("flip", x, dims=rng.sample(range(len(shape)), rng.randint(1, len(shape)))),
            lambda: graph.add("roll", x, shifts=[rng.randint(-9, 9)], **rng.choice([{}, {"dims": [axis]}])),
            lambda: graph.add(
                "unfold", x, dimension=axis, size=rng.randint(1, shape[axis]), step=rng.randint(1, 4)
            ),
            lambda: graph.add(
                "as_strided", x, size=[3, size // 4], stride=[size // 8, 2], storage_offset=size // 5
            ),
        ]
    )()


def running(graph, x, shape, axis):
    near_one = graph.add("add", graph.add("mul", graph.add("tanh", x), 0.3), 1)
    op = graph.rng.choice(["prod", "cumprod", "logcumsumexp", "cummax", "cummin"])
    # Extremes get values of their own, among which rounding makes no ties.
    graph.add(op, near_one if "prod" in op else x if op == "logcumsumexp" else graph.fresh(shape), dim=axis)


def whole_numbers(graph, x, shape, axis):
    """Of quarters, which are exact, so that no rounding error can cross a step."""
    rng = graph.rng
    integers = graph.add("sub", graph.ids(shape[axis:], 40), 20)
    number = rng.choice([integers, graph.add("div", integers, 4)])
    whole = rng.choice(
        [
            lambda: graph.add(rng.choice(["floor", "ceil", "trunc", "round", "sign"]), number),
            lambda: graph.add(
                rng.choice(["fmod", "remainder", "floor_divide"]), number, rng.choice([3, -2, 1.5])
            ),
            lambda: graph.add("divide", number, -3, rounding_mode=rng.choice(["trunc", "floor"])),
            lambda: graph.add(
                f"bitwise_{rng.choice(['and', 'or', 'xor'])}", integers, graph.ids(shape[-1:], 9)
            ),
        ]
    )()
    graph.add("mul", graph.add("tanh", x), whole)


def loss(graph, x, shape, axis):
    rng, how = graph.rng, {"reduction": graph.rng.choice(["none", "mean", "sum"])}
    other = graph.fresh(shape)
    chance = graph.add("sigmoid", other)
    class_weights = graph.source(torch.rand(shape[-1], dtype=torch.float32) + 0.5)
    rng.choice(
        [
            lambda: graph.add(rng.choice(["huber_loss", "smooth_l1_loss"]), x, other, **how),
            lambda: graph.add("soft_margin_loss", x, graph.add("detach", chance), **how),
            lambda: graph.add("margin_ranking_loss", x, other, chance, margin=0.3, **how),
            lambda: graph.add("kl_div", x, chance, **how),
            lambda: graph.add("binary_cross_entropy", chance, graph.add("sigmoid", x), **how),
            lambda: graph.add("binary_cross_entropy_with_logits", x, chance, class_weights, **how),
            lambda: graph.add(
                rng.choice(["nll_loss", "cross_entropy"]),
                x,
                graph.ids(shape[:-1], shape[-1]),
                class_weights,
                **how,
            ),
        ]
    )()


def grow_index_op(graph, x):
    shape = graph.shape(x)
    kind = graph.rng.choice([scatter, by_slices, bags, rearrangement, running, whole_numbers, loss])
    kind(graph, x, shape, graph.rng.randrange(len(shape)))
