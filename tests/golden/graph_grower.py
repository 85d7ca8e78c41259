"""Seeded random models, with their weights and inputs."""

import contextlib
import math
import random

import reference
import torch
from image_grower import grow_image_op
from index_grower import grow_index_op
from mask_grower import MaskGrower

SIZES = [1, 1, 2, 2, 3, 4, 5, 6, 7, 8, 9, 12, 16, 17, 24, 33, 40, 67, 130]
LARGEST = 60_000
LARGEST_GATED_HEAD = 4096
MOST_SCORES = 1 << 25  # PyTorch and the interpreter hold them whole, in f64 and several times over
SMOOTH = ["neg", "sin", "cos", "tanh", "sigmoid", "erf", "silu", "softplus", "gelu", "detach", "relu", "abs"]


class Graph:
    """Grows a model node by node, keeping each node that PyTorch accepts."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        torch.manual_seed(seed)
        self.model = {"tpcc": 1, "inputs": {}, "params": {}, "nodes": []}
        self.weights, self.inputs, self.values, self.biases = {}, {}, {}, {}

    def size(self):
        return self.rng.choice(SIZES)

    def shape(self, name):
        return list(self.values[name].shape)

    def axis(self, name):
        rank = max(self.values[name].ndim, 1)
        return self.rng.randrange(-rank, rank)

    def source(self, tensor, parameter=False):
        if tensor.numel() > LARGEST:
            raise ValueError("too large")
        name = f"s{len(self.values)}"
        dtype = {torch.float32: "f32", torch.int32: "i32", torch.int64: "i64", torch.bool: "bool"}[
            tensor.dtype
        ]
        self.model["params" if parameter else "inputs"][name] = {"shape": list(tensor.shape), "dtype": dtype}
        (self.weights if parameter else self.inputs)[name] = tensor
        self.values |= reference.widen({name: tensor})
        return name

    def fresh(self, shape, scale=1.0):
        if math.prod(shape) > LARGEST:
            raise ValueError("too large")
        return self.source(torch.randn(shape, dtype=torch.float32) * scale, self.rng.random() < 0.75)

    def ids(self, shape, bound):
        return self.source(torch.randint(bound, shape, dtype=self.rng.choice([torch.int32, torch.int64])))

    def floats(self):
        return [name for name, value in self.values.items() if value.is_floating_point()]

    def pick(self):
        names = self.floats()
        return self.rng.choice(names[-3:] if self.rng.random() < 0.7 else names)

    def like(self, name):
        """A value that broadcasts against `name`: an earlier one if there is one."""
        shape = self.shape(name)
        same = [other for other in self.floats() if self.shape(other) == shape and other != name]
        if same and self.rng.random() < 0.6:
            return self.rng.choice(same)
        return self.fresh([self.rng.choice([1, n, n]) for n in shape[self.rng.randrange(len(shape) + 1) :]])

    def add(self, op, *operands, **attributes):
        known = self.values | self.biases
        values = [known[x] if isinstance(x, str) else reference.literal(x, {}) for x in operands]
        results = reference.OPS[op](*values, **attributes)
        result = results[0] if isinstance(results, tuple) else results
        if (
            (op in ("rope", "interpolate") and not result.numel())
            or result.numel() > LARGEST
            or result.ndim > 6
            or not result.isfinite().all()
            or (result.double().abs() > 300).any()
        ):
            raise ValueError("out of bounds")
        name = f"{op}{len(self.values)}"
        self.values[name] = result
        out = name if result is results else [name, *(f"{name}.{i}" for i in range(1, len(results)))]
        self.model["nodes"].append({"out": out, "op": op, "in": list(operands), **attributes})
        return name

    def add_hiding(self, allowed, bias, penalty):
        """Its values are too large for any node but attention to read, so it is not among `values`."""
        name = f"hiding{len(self.model['nodes'])}"
        self.biases[name] = torch.where(self.values[allowed], self.values[bias], penalty)
        self.model["nodes"].append({"out": name, "op": "where", "in": [allowed, bias, penalty]})
        return name

    def factors(self, count, parts):
        sizes = []
        for _ in range(parts - 1):
            sizes.append(self.rng.choice([d for d in range(1, count + 1) if count % d == 0]))
            count //= sizes[-1]
        return self.rng.sample([*sizes, count], parts)

    def pointwise(self, x):
        rng = self.rng

        def positive():
            return self.add("add", self.add("mul", x, x), 0.5)

        rng.choice(
            [
                lambda: self.add(rng.choice(SMOOTH), x),
                lambda: self.add(rng.choice(["log", "log1p", "sqrt", "rsqrt"]), positive()),
                lambda: self.add(
                    rng.choice(["add", "sub", "mul", "maximum", "minimum"]), *rng.sample([x, self.like(x)], 2)
                ),
                lambda: self.add(rng.choice(["add", "mul", "div"]), x, rng.choice([2, -3, 0.7])),
                lambda: self.add("div", self.like(x), positive()),
                lambda: self.add("pow", positive(), rng.choice([2, 3, 0.5, -1, 1.3, self.like(x)])),
                lambda: self.add(
                    "where", self.add(rng.choice(["lt", "ge"]), x, 0.123), x, rng.choice([0, self.like(x)])
                ),
                lambda: self.add("clamp", x, min=-0.512, max=0.731),
                lambda: self.add(
                    "mul",
                    x,
                    self.add("arange", end=self.shape(x)[-1], dtype=rng.choice(["i32", "i64", "f32"])),
                ),
            ]
        )()

    def view(self, x):
        rng, shape, axis = self.rng, self.shape(x), self.axis(x)
        rng.choice(
            [
                lambda: self.add("reshape", x, shape=self.factors(math.prod(shape), rng.randint(1, 4))),
                lambda: self.add("permute", x, dims=rng.sample(range(len(shape)), len(shape))),
                lambda: self.add("transpose", x, dim0=axis, dim1=self.axis(x)),
                lambda: self.add(
                    "slice",
                    x,
                    dim=axis,
                    start=rng.randint(-3, shape[axis] // 2),
                    step=rng.choice([1, 1, 2, 3]),
                ),
                lambda: self.add("slice", x, dim=axis, end=rng.randint(1, shape[axis])),
                lambda: self.add(
                    "expand", self.add("unsqueeze", x, dim=0), shape=[rng.randint(1, 4), *shape]
                ),
                lambda: self.add("expand", x, shape=[rng.randint(2, 9) if n == 1 else -1 for n in shape]),
                lambda: self.add(
                    "cat", *rng.choices([x, self.like(x), self.add("tanh", x)], k=rng.randint(1, 3)), dim=axis
                ),
            ]
        )()

    def reduction(self, x):
        rng, shape, axis = self.rng, self.shape(x), self.axis(x)
        over = (
            {"dim": rng.sample(range(len(shape)), rng.randint(1, len(shape)))}
            if shape and rng.random() < 0.85
            else {}
        )
        op = rng.choice(["sum", "sum", "mean", "mean", "amax", "amin", "logsumexp", "var"])
        rng.choice(
            [
                lambda: self.add(op, x, **over, keepdim=rng.random() < 0.5),
                lambda: self.add(rng.choice(["sub", "mul"]), x, self.add(op, x, **over, keepdim=True)),
                lambda: self.add(rng.choice(["softmax", "log_softmax", "cumsum"]), x, dim=axis),
                lambda: self.add(
                    "layer_norm", x, *[self.fresh(shape[-1:]) for _ in range(rng.randint(0, 2))], eps=0.1
                ),
                lambda: self.add(
                    "rms_norm", x, *[self.fresh(shape[-1:]) for _ in range(rng.randint(0, 1))], eps=0.1
                ),
                lambda: self.add(
                    "cross_entropy",
                    x,
                    rng.choice([self.ids(shape[:-1], shape[-1]), self.add("sigmoid", x)]),
                    label_smoothing=rng.choice([0, 0.1]),
                    ignore_index=rng.choice([-100, 0]),
                    reduction=rng.choice(["none", "mean", "sum"]),
                ),
            ]
        )()

    def product(self, x):
        rng, shape, axis, n = self.rng, self.shape(x), self.axis(x), self.size()
        scale = max(shape[-1], 1) ** -0.5
        indexed = [
            rng.randint(1, 9) if i == axis % len(shape) else rng.choice([size, 1])
            for i, size in enumerate(shape)
        ]
        rng.choice(
            [
                lambda: self.add(
                    "linear", x, self.fresh([n, shape[-1]], scale), *[self.fresh([n])][: rng.randint(0, 1)]
                ),
                lambda: self.add(
                    "matmul", x, self.fresh([*shape[rng.randrange(len(shape)) : -2], shape[-1], n], scale)
                ),
                lambda: self.add("matmul", self.fresh([n, shape[-2]], scale), x),
                lambda: self.add("matmul", self.add("tanh", x), self.add("transpose", x, dim0=-1, dim1=-2)),
                lambda: self.add("matmul", x, self.fresh(shape[-1:], scale)),
                lambda: self.add("gather", x, self.ids(indexed, shape[axis]), dim=axis),
                lambda: self.add("embedding", self.ids([n, 3][: rng.randint(0, 2)], shape[0]), x),
            ]
        )()

    def sequence(self, x):
        rng = self.rng
        if len(self.shape(x)) != 4:
            x = self.add("reshape", x, shape=self.factors(math.prod(self.shape(x)), 4))
            x = self.add("transpose", x, dim0=1, dim1=2)
        batch, heads, length, size = self.shape(x)
        if batch * heads * length**2 > MOST_SCORES:
            raise ValueError("too long")
        key_heads, keys = self.factors(heads, 2)[0], rng.choice([length, self.size()])
        scores = [rng.choice([1, n, n]) for n in [batch, heads, length, keys][rng.randint(0, 3) :]]
        mask = rng.choice(
            [list, lambda: [self.fresh(scores)], lambda: [self.source(torch.rand(scores) < 0.7)]]
        )
        rng.choice(
            [
                lambda: self.add(
                    "attention",
                    x,
                    self.fresh([rng.choice([1, batch]), key_heads, keys, size]),
                    self.fresh([batch, key_heads, keys, self.size()]),
                    *mask(),
                    causal=rng.random() < 0.5,
                ),
                lambda: self.add("attention", self.add("tanh", x), x, x, causal=rng.random() < 0.5),
                lambda: self.add(
                    "rope",
                    self.add("slice", x, dim=-1, end=size // 2 * 2) if size % 2 else x,
                    *[self.ids([batch, length], 50)][: rng.randint(0, 1)],
                    interleaved=rng.random() < 0.5,
                    offset=rng.choice([0, 5]),
                ),
                lambda: self.add(
                    "retention",
                    self.add("tanh", x),
                    self.fresh(self.shape(x), 0.3),
                    self.fresh([batch, heads, length, self.size()]),
                ),
            ]
        )()

    def recurrence(self, x):
        rng = self.rng
        op, gates = rng.choice([("rnn", 1), ("gru", 3), ("lstm", 4)])
        if len(self.shape(x)) != 3:
            x = self.add("reshape", x, shape=self.factors(math.prod(self.shape(x)), 3))
        x = self.add("transpose", x, dim0=0, dim1=1)
        (steps, batch, width), size = self.shape(x), self.size()
        if steps > max(SIZES):
            raise ValueError("too long")
        inputs = self.add("linear", x, self.fresh([gates * size, width], width**-0.5))
        shapes = [[rng.choice([1, batch]), size], [gates * size] if op == "gru" else [batch, size]]
        optional = [self.fresh(shape) for shape in shapes[: rng.randint(0, 1 if op == "rnn" else 2)]]
        weight = self.fresh([gates * size, size], 0.5 * size**-0.5)
        self.add(op, inputs, weight, *optional, reverse=rng.random() < 0.4)

    def hybrid(self, x):
        rng = self.rng
        if len(self.shape(x)) != 3:
            x = self.add("reshape", x, shape=self.factors(math.prod(self.shape(x)), 3))
        batch, length, width = self.shape(x)
        if length > max(SIZES):
            raise ValueError("too long")
        starts = [self.ids([batch, length], 4)][: rng.randint(0, 1)]
        x = self.add("causal_conv1d", x, self.fresh([width, rng.randint(1, 5)], 0.5), *starts)
        key_heads, size = self.factors(width, 2)
        if size > LARGEST_GATED_HEAD:
            raise ValueError("past the op's limit")
        q = self.add("reshape", self.add("tanh", x), shape=[batch, length, key_heads, size])
        q, heads = self.add("transpose", q, dim0=1, dim1=2), key_heads * rng.randint(1, 2)
        k, v = self.fresh(self.shape(q), 0.5 * size**-0.5), self.fresh([batch, heads, length, self.size()])
        gates = [self.add("sigmoid", self.fresh([batch, heads, length])) for _ in range(rng.randint(1, 2))]
        self.add("gated_recurrence", q, k, v, self.add("log", gates[0]), *gates[1:])

    def experts(self, x):
        rng = self.rng
        *rows, width = self.shape(x)
        count, inner, chosen, transposed = (
            rng.randint(1, 6),
            self.size(),
            rng.randint(1, 3),
            rng.random() < 0.5,
        )
        experts = self.ids([*rows, chosen], rng.randint(1, count))
        sizes = [width, inner] if transposed else [inner, width]
        up, down = (self.fresh([count, *order], 0.3 * max(sizes) ** -0.5) for order in (sizes, sizes[::-1]))
        bias = [self.fresh([count, inner])][: rng.randint(0, 1)]
        x = self.add("silu", self.add("expert_linear", x, up, experts, *bias, transposed=transposed))
        self.add("mix_experts", x, down, experts, self.fresh([*rows, chosen]), transposed=transposed)

    def masked_attention(self):
        """On values of its own, since few others are long enough to have several blocks."""
        rng = self.rng
        batch, heads, queries = rng.randint(1, 3), rng.randint(1, 3), rng.choice([1, 7, 33, 67, 100])
        keys = rng.choice([queries, queries, 40, 130])
        q, k, v = (self.fresh([batch, heads, n, 5]) for n in (queries, keys, keys))
        mask = MaskGrower(self, batch, heads, queries, keys).grow()
        sinks = [self.fresh([heads])][: rng.random() < 0.3]
        self.add(
            "attention", q, k, v, mask, *sinks, causal=rng.random() < 0.4, softcap=rng.choice([0, 0, 1.5])
        )

    def fused_attention(self):
        """One product gives the queries, keys and values, whose sizes may differ."""
        rng = self.rng
        batch, length, width, key_heads = (rng.randint(1, n) for n in (4, 9, 7, 3))
        heads, size, value_size = key_heads * rng.randint(1, 3), rng.randint(1, 4), rng.randint(1, 4)
        segments = [(heads, size), (key_heads, size), (key_heads, value_size)]
        total = sum(count * each for count, each in segments)
        operands = [self.fresh([batch, length, width]), self.fresh([total, width], 0.5), self.fresh([total])]
        fused, start, parts = self.add("linear", *operands[: rng.randint(2, 3)]), 0, []
        fused = self.add("silu", fused) if rng.random() < 0.3 else fused
        for count, each in segments:
            part = self.add("slice", fused, dim=-1, start=start, end=start + count * each)
            part = self.add("reshape", part, shape=[batch, length, count, each])
            parts.append(self.add("transpose", part, dim0=1, dim1=2))
            start += count * each
        self.add("attention", *parts, causal=rng.random() < 0.5)

    def grow(self):
        rng = self.rng
        self.source(torch.randn([self.size() for _ in range(rng.randint(1, 2))], dtype=torch.float32), True)
        kinds = [self.pointwise] * 3 + [self.view] * 3 + [self.reduction, self.product] * 2 + [self.sequence]
        kinds += [self.recurrence, self.hybrid, self.experts]
        kinds.append(lambda x: grow_image_op(self, x))
        kinds += [lambda x: grow_index_op(self, x)] * 3
        for _ in range(rng.randint(10, 45)):
            try:
                if self.values[self.floats()[-1]].numel() < 60 and rng.random() < 0.6:
                    self.fresh([self.size() for _ in range(rng.randint(1, 4))])
                rng.choice(kinds)(self.pick())
            except (RuntimeError, ValueError, IndexError, ZeroDivisionError, TypeError):
                continue
        self.add_masks(rng.randint(0, 1))
        if rng.random() < 0.25:
            self.fused_attention()

    def add_masks(self, count):
        for _ in range(count):
            with contextlib.suppress(ValueError):
                self.masked_attention()

    def grow_masks(self):
        self.source(torch.randn(3, dtype=torch.float32), True)
        self.add_masks(4)

    def finish(self):
        """The loss weighs every value that nothing reads, and a few that something does."""
        read = {x for node in self.model["nodes"] for x in node["in"]}
        ends = [
            x for x in self.floats() if x not in self.inputs and (x not in read or self.rng.random() < 0.1)
        ]
        nodes = self.model["nodes"]
        nodes.append({"out": "loss", "op": "mean", "in": ["s0"]})
        for name in ends:
            probe = self.source(torch.randn(self.shape(name), dtype=torch.float32))
            nodes.append({"out": "term", "op": "mul", "in": [name, probe]})
            nodes.append({"out": "term", "op": "sum", "in": ["term"]})
            nodes.append({"out": "loss", "op": "add", "in": ["loss", "term"]})
        self.model |= {"outputs": [x for x in ends if self.rng.random() < 0.5], "loss": "loss"}
        self.model["train"] = {
            "optimizer": "sgd",
            "lr": 0.01,
            "momentum": self.rng.choice([0, 0.9]),
            "clip_norm": 1,
        }
