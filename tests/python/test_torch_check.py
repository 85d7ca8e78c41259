"""from_torch's own check: it catches a wrong rule, passes a right export, and leaves no trace."""

import copy
from unittest.mock import patch

import torch
import tpcc
from exporting import ExportCase, Function
from torch import nn
from torch.nn import functional as F
from tpcc.torch_export.ops import RULES


def small():
    return nn.Sequential(nn.Linear(4, 3), nn.Tanh())


class WrongRules(ExportCase):
    def expect_caught(self, rules, module, pattern):
        with patch.dict(RULES, rules):
            self.expect_refusal(module, torch.randn(3, 4), pattern, check=True)

    def test_a_wrong_value(self):
        self.expect_caught({"tanh": RULES["sin"]}, small(), r"PyTorch on the example: 'output' is .* at \[")

    def test_a_wrong_gradient_with_a_loss_and_without(self):
        dropped = {"detach": lambda g, y, x: x}
        for finish in (torch.sum, torch.relu):
            module = Function(
                lambda self, x, f=finish: f(x * self.a * self.b * self.b.detach()), a=2.0, b=3.0
            )
            self.expect_caught(dropped, module, "on the example: 'grad.b'")

    def test_a_rule_that_is_right_only_at_the_examples_size(self):
        fixed = {"mean": lambda g, y, x, *_: g.add("div", g.add("sum", x), 12)}
        self.expect_caught(fixed, Function(lambda _, x: x.mean()), "at B = 2, T = 3: 'loss'")

    def test_a_module_that_counts_its_calls(self):
        def counting(self, x):
            self.calls += 1
            return x * self.calls

        module = Function(counting)
        module.calls = 0
        self.expect_refusal(module, torch.randn(3, 4), "'output'", check=True)
        self.assertEqual(module.calls, 0)

    def test_an_earlier_export_survives(self):
        tpcc.from_torch(small(), torch.randn(3, 4), self.folder, check=False)
        before = {file: file.read_bytes() for file in self.folder.iterdir()}
        with patch.dict(RULES, tanh=RULES["sin"]), self.assertRaises(tpcc.MismatchError):
            tpcc.from_torch(small(), torch.randn(3, 4), self.folder)
        self.assertEqual({file: file.read_bytes() for file in self.folder.iterdir()}, before)


class RightExports(ExportCase):
    def passes(self, module, example, **settings):
        with patch("warnings.warn") as warn:
            tpcc.from_torch(module, example, self.folder, **settings)
        self.assertEqual([call for call in warn.call_args_list if "not checked" in str(call)], [])

    def test_dropout_in_training_leaves_the_module_and_the_generator_alone(self):
        module = nn.Sequential(nn.Dropout(0.3), nn.TransformerEncoderLayer(4, 2, 8, 0.5, batch_first=True))
        module.register_buffer("unused", torch.randn(2))
        x, weight = torch.randn(2, 3, 4), module[1].linear1.weight
        weight.grad = gradient = torch.ones_like(weight)
        before, address, random = copy.deepcopy(module.state_dict()), weight.data_ptr(), torch.get_rng_state()
        self.passes(module, x, loss="mse_loss")
        self.assertIn('"dropout"', (self.folder / "model.json").read_text())
        torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
        self.assertTrue(
            torch.equal(torch.get_rng_state(), random) and module.training and gradient.eq(1).all()
        )
        self.assertTrue(weight.grad is gradient and weight.data_ptr() == address)
        self.assertEqual(sum(p.grad is not None for p in module.parameters()), 1)

    def test_half_precision(self):
        module = nn.Sequential(
            nn.Linear(4, 16), nn.Dropout(0.1), nn.ReLU(), nn.LayerNorm(16), nn.Linear(16, 2)
        )
        self.passes(module.bfloat16(), torch.randn(3, 4).bfloat16())

    def test_ill_conditioned_and_zero_gradients(self):
        def awkward(self, x):
            cancelled = F.layer_norm(self.layer(x) + 3e4, [4])
            return {"cancelled": cancelled, "constant": (x + self.shift).softmax(-1)}

        self.passes(Function(awkward, layer=nn.Linear(4, 4), shift=0.3), torch.randn(3, 4))
        self.passes(
            Function(lambda self, x: (x * self.w).softmax(-1).sum(), w=torch.randn(4)), torch.randn(3, 4)
        )

    def test_ties_infinities_and_indices(self):
        def tied(self, x):
            scores = self.table(x).sum(-1) * self.w
            return *scores.topk(3), *scores.max(1), scores.gather(1, x), scores.masked_fill(x > 0, -torch.inf)

        ids = torch.full((2, 20), 19)
        self.passes(Function(tied, table=nn.Embedding(20, 2), w=torch.ones(20)), ids)

    def test_what_pytorch_cannot_differentiate_is_said(self):
        module = Function(lambda self, x: (x * self.w).sigmoid().add_(1), w=2.0)
        with self.assertWarnsRegex(UserWarning, "not checked in its gradients"):
            tpcc.from_torch(module, torch.randn(2, 3), self.folder)
