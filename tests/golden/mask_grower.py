"""Random masks and biases for attention, in ordinary ops."""

import torch

HIDING = [-1e18, -1e9]


class MaskGrower:
    def __init__(self, graph, batch, heads, queries, keys):
        self.graph, self.rng, self.add = graph, graph.rng, graph.add
        self.batch, self.heads, self.queries, self.keys = batch, heads, queries, keys
        dtype = self.rng.choice(["i32", "i64", "f32"])
        self.key = self.numbers(0, keys, dtype)
        self.query = self.add("unsqueeze", self.numbers(keys - queries, keys, dtype), dim=1)
        self.lag = self.add("sub", self.query, self.key)

    def numbers(self, start, end, dtype):
        return self.add("arange", start=start, end=end, dtype=dtype)

    def comparison(self, x, y):
        return self.add(self.rng.choice(["lt", "le", "gt", "ge", "ge", "ne"]), x, y)

    def by_example(self, bound):
        return self.graph.ids([self.batch, 1, 1, 1], bound)

    def documents(self):
        longest = max(self.queries, self.keys)
        starts = self.graph.source(torch.rand(self.batch, 1, 1, longest) < 0.04)
        numbers = self.add("cumsum", starts, dim=3)
        of_query = self.add(
            "transpose", self.add("slice", numbers, dim=3, start=-self.queries), dim0=2, dim1=3
        )
        return self.add("eq", of_query, self.add("slice", numbers, dim=3, start=-self.keys))

    def chunks(self):
        size = self.rng.choice([4, 16, 32])
        return self.add(
            "eq", *(self.add("cast", self.add("div", x, size), dtype="i32") for x in (self.query, self.key))
        )

    def condition(self):
        rng, add = self.rng, self.add
        return rng.choice(
            [
                lambda: add("ge", self.lag, 0),
                lambda: add("le", self.key, self.query),
                lambda: add("lt", self.lag, rng.randint(1, 70)),
                lambda: add("gt", self.key, add("sub", self.query, rng.randint(1, 70))),
                lambda: add("le", add("abs", self.lag), rng.randint(0, 40)),
                lambda: self.comparison(self.lag, rng.randint(-40, 40)),
                lambda: self.comparison(add("mul", self.key, 2), self.query),
                lambda: self.comparison(self.key, self.by_example(self.keys)),
                lambda: self.comparison(self.lag, self.graph.ids([self.heads, 1, 1], 50)),
                lambda: self.graph.source(torch.rand(self.queries, self.keys) < 0.5),
                self.documents,
                self.chunks,
            ]
        )()

    def allowed(self, depth):
        if not depth or self.rng.random() < 0.3:
            return self.condition()
        op = self.rng.choice(["logical_and"] * 4 + ["logical_or", "logical_not"])
        return self.add(op, *(self.allowed(depth - 1) for _ in range(1 if op == "logical_not" else 2)))

    def bias(self):
        if self.rng.random() < 0.5:
            return self.add("mul", self.lag, self.graph.fresh([self.heads, 1, 1], 0.03))
        bucket = self.add("clamp", self.add("cast", self.lag, dtype="i32"), min=0, max=6)
        return self.add(
            "permute", self.add("embedding", bucket, self.graph.fresh([7, self.heads])), dims=[2, 0, 1]
        )

    def grow(self):
        mask, form = self.allowed(2), self.rng.random()
        if form < 0.5:
            return mask
        if form < 0.65 or self.keys < self.queries:
            return self.bias()
        # A huge penalty is lost to rounding where a query has no other key, so each then sees its own.
        mask = self.add("logical_or", mask, self.add("eq", self.lag, 0))
        kept = self.bias() if form < 0.8 else self.add("full", shape=[1], value=0.0)
        return self.graph.add_hiding(mask, kept, self.rng.choice(HIDING))
