"""Indexing, bags, whole numbers and draws through from_torch, with the batch and the length left open."""

import json

import numpy as np
import torch
import tpcc
from exporting import ExportCase, Function
from torch import nn
from torch.nn import functional as F


def ids_of(x, bound):
    """Ids that come from the data, and repeat."""
    return (x.detach().abs() * 37).long() % bound


def replaced(x, index, values):
    x = x.clone()
    x[index] = values
    return x


def row_numbers(x):
    return torch.arange(x.shape[0])


WAYS = {
    "scatter": lambda x: torch.zeros_like(x).scatter(2, x.topk(2).indices, x[..., :2]),
    "scatter_add": lambda x: x.scatter_add(1, ids_of(x, 2), x.sin()),
    "amax": lambda x: x.scatter_reduce(2, ids_of(x, 3), x.relu(), "amax", include_self=False),
    "mean": lambda x: x.scatter_reduce(0, ids_of(x, 2), x.cos(), "mean"),
    "index_add": lambda x: x.new_zeros(2, *x.shape[1:]).index_add(0, ids_of(x[:, 0, 0], 2), x),
    "index_put": lambda x: replaced(x, (row_numbers(x), slice(None), ids_of(x[:, 0, 0], 4) - 4), x[..., 0]),
    "neighbours": lambda x: replaced(
        x, (slice(None), torch.tensor([1, 0]), torch.tensor([2, 3])), x[:, 0, :2]
    ),
    "under_mask": lambda x: replaced(x, x[..., 0] == x[..., 0].amax(1, keepdim=True), x[:, 0].sin()),
    "with_step": lambda x: replaced(x, (slice(None), slice(None), slice(1, None, 2)), x[..., :2].exp()),
    "roll": lambda x: x.roll((1, -2), (1, 2)) * x.flip(1),
    "unfold": lambda x: x.unfold(1, 2, 1),
    "strided": lambda x: x.transpose(1, 2)[:, 1:].as_strided((2, 3), (5, 2)),
    "without_diagonal": lambda x: (x[0].T @ x[0]).fill_diagonal_(0),
    "diagonal": lambda x: (x.mT @ x).diagonal(1, 1, 2),
    "upper": lambda x: (x.mT @ x)[(slice(None), *torch.triu_indices(4, 4, 1))],
    "products": lambda x: x.prod(1) + x.cumprod(2)[:, 0],
    "whole": lambda x: x * (x * 3).floor().sign() + x % 0.7 + ids_of(x, 9).div(-2, rounding_mode="trunc"),
    "in_sizes": lambda x: x[:, : x.shape[1] // 2] * (x.shape[1] % 3),
}


class Indexing(ExportCase):
    def test_each_way_at_another_size(self):
        def everything(self, x):
            results = [way(x * self.get_parameter(f"of_{name}")) for name, way in WAYS.items()]
            return sum(y.sin().sum() for y in results)

        module = Function(everything, **{f"of_{name}": torch.randn(4) for name in WAYS})
        self.expect_gradients(module, torch.randn(4, 7, 4), example=torch.randn(3, 5, 4))

    def test_bags(self):
        def everything(self, x):
            ids = ids_of(x, 7)
            offsets = torch.tensor([0, 2, 2, 5])
            bags = [self.summed(ids, per_sample_weights=x), self.largest(ids), self.mean(ids[0], offsets)]
            return sum(bag.sin().sum() for bag in bags)

        modes = {"summed": "sum", "largest": "max", "mean": "mean"}
        bags = {name: nn.EmbeddingBag(7, 3, mode=mode, padding_idx=2) for name, mode in modes.items()}
        self.expect_gradients(Function(everything, **bags), torch.randn(5, 8), example=torch.randn(3, 6))
        nodes = json.loads((self.folder / "model.json").read_text())["nodes"]
        summed = next(node for node in nodes if node.get("mode") == "sum")
        self.assertEqual(summed["in"][2], 0)  # no offsets, so that it divides with the batch

    def test_class_weights(self):
        def loss(self, x):
            weight, labels = torch.tensor([0.5, 2, 1], dtype=x.dtype), ids_of(x[:, 0], 3)
            smoothed = F.cross_entropy(x * self.w, labels, weight, ignore_index=1, label_smoothing=0.2)
            return smoothed + F.cross_entropy(x * self.w, x.softmax(1), weight)

        self.expect_gradients(Function(loss, w=torch.randn(3, 1)), torch.randn(4, 3, 5))


class Draws(ExportCase):
    def test_the_check_sees_through_draws(self):
        def everything(self, x):
            h = x * self.w
            return (
                h + torch.randn_like(h) * h.exp(),
                torch.distributions.Normal(h, h.exp()).rsample(),
                h * torch.empty_like(h).uniform_(-1, 3) + torch.normal(h, 2.0) + torch.randint(2, 9, h.shape),
                h[torch.randperm(h.shape[0])] * torch.bernoulli(h.sigmoid()),
                F.gumbel_softmax(h),
            )

        tpcc.from_torch(Function(everything, w=torch.randn(4)), torch.randn(3, 4), self.folder)

    def test_distributions(self):
        def draws(self, x):
            return torch.randn_like(x), torch.randn_like(x), torch.rand_like(x), torch.bernoulli(x + 0.3)

        x = torch.zeros(200, 200)
        model = self.compiled(Function(draws), x)
        normal, other, uniform, coins = model.run(x).values()
        later = model.run(x)["output_0"]
        for values, mean, deviation in [(normal, 0, 1), (uniform, 0.5, 12**-0.5), (coins, 0.3, 0.21**0.5)]:
            np.testing.assert_allclose([values.mean(), values.std()], [mean, deviation], atol=0.02)
        self.assertAlmostEqual((normal**4).mean(), 3, delta=0.2)
        for first, second in [
            (normal, other),
            (normal, later),
            (normal[1:], normal[:-1]),
            (normal**2, uniform - 0.5),
        ]:
            self.assertLess(abs((first * second).mean()), 0.02)

    def test_stochastic_depth_is_dropout(self):
        def dropped(self, x):
            return x * x.new_empty(x.shape[0], 1).bernoulli_(0.75).div_(0.75)

        x = torch.randn(6, 4)
        np.testing.assert_array_equal(self.compiled(Function(dropped), x, check=True).run(x)["output"], x)
        nodes = json.loads((self.folder / "model.json").read_text())["nodes"]
        self.assertEqual([node["p"] for node in nodes if node["op"] == "dropout"], [0.25])
