"""from_torch on sizes that are used as numbers or branched on, and on types that tpcc lacks."""

import json
import math

import numpy as np
import torch
import tpcc
from exporting import ExportCase, Function
from torch import nn
from torch.nn import functional as F


def plain(function):
    return Function(lambda _, x: function(x))


class Case(ExportCase):
    def expect_outputs(self, model, module, x):
        got, wanted = model.run(x), module(x)
        for name, want in (wanted if isinstance(wanted, dict) else {"output": wanted}).items():
            with self.subTest(name, shape=x.shape):
                self.assertEqual(got[name].shape, want.shape)
                if want.is_floating_point():
                    np.testing.assert_allclose(got[name], want.detach(), rtol=1e-5, atol=1e-6)
                else:
                    self.assertEqual(got[name].tolist(), want.tolist())

    def requirements(self):
        return json.loads((self.folder / "model.json").read_text()).get("requires", [])


class Sizes(Case):
    def test_arithmetic_stays_integer(self):
        def arithmetic(x):
            n = x.shape[1]
            numbers = [
                n // 2,
                n % 3,
                (-n) // 4,
                (1 - n) % 4,
                math.ceil(n / 4),
                math.floor(n * 0.7),
                round(n / 2),
            ]
            numbers += [math.trunc(-n / 3), max(n, 8), min(n, 8), n / 2, n**2, n**-0.5]
            results = {f"times_{i}": x[:, 0] * number for i, number in enumerate(numbers)}
            return results | {"half": x[:, : n // 2], "strided": x[:, ::3] * 2, "ids": torch.arange(n) // 2}

        model = self.compiled(plain(arithmetic), torch.randn(2, 8))
        for length in (5, 7, 90):
            self.expect_outputs(model, plain(arithmetic), torch.randn(3, length))

    def test_a_branch_holds_or_is_refused(self):
        for function, fits, breaks in [
            (lambda x: 2 * x if x.shape[1] > 4 else x + 0, (1, 5), (2, 4)),
            (lambda x: 2 * x if x.shape[1] % 2 else x + 0, (2, 4), (2, 5)),
            (lambda x: 2 * x if x.shape[1] == 4 else x + 0, (2, 5), (2, 4)),
            (lambda x: 2 * x if x.shape[0] < x.shape[1] else x + 0, (2, 3), (3, 3)),
            (lambda x: x - x.mean(0) if x.shape[0] > 1 else x + 0, (2, 1), (1, 6)),
            (lambda x: x - x.mean(1, True) if x.shape[1] != 1 else x + 0, (1, 2), (3, 1)),
            (lambda x: x.squeeze().sum(0), (2, 3), (1, 6)),
            (lambda x: x[:, :4].sum(1) / x[:, :4].shape[1], (2, 5), None),
        ]:
            with self.subTest(fits=fits, breaks=breaks):
                model = self.compiled(plain(function), torch.randn(3, 6), check=True)
                self.expect_outputs(model, plain(function), torch.randn(fits))
                if breaks:
                    with self.assertRaisesRegex(tpcc.BadInputError, "the model requires"):
                        model.run(torch.randn(breaks))

    def test_a_branch_that_changes_nothing_allows_a_size_of_one(self):
        module = plain(lambda x: (x.cumsum(1) if x.shape[1] > 1 else x * 1).sum(1, True).squeeze() * 2)
        model = self.compiled(module, torch.randn(1, 6), check=True)
        self.expect_outputs(model, module, torch.randn(3, 1))

    def test_a_batch_of_one_that_takes_another_branch_is_refused(self):
        module = plain(lambda x: x - x.mean(0) if x.shape[0] > 1 else x + 0)
        for check in (False, True):
            self.expect_refusal(module, torch.ones(1, 3), "a branch on .*B > 1", check)

    def test_a_module_that_fixes_its_batch_keeps_the_examples(self):
        module, x = plain(lambda x: x * len(x)), torch.randn(1, 3)
        self.expect_outputs(self.compiled(module, x), module, x)

    def test_ordinary_layers_require_nothing(self):
        layers = [nn.Conv2d(3, 4, 3), nn.Flatten(2), nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)]
        tpcc.from_torch(nn.Sequential(*layers), torch.randn(2, 3, 4, 4), self.folder, check=False)
        self.assertEqual(self.requirements(), [])
        shifted = Function(
            lambda self, x: F.mse_loss(self.layer(x[:, :-1]).mT.flatten(), x[:, 1:].flatten()),
            layer=nn.Linear(3, 3),
        )
        self.assertIn("loss", self.compiled(shifted, torch.randn(2, 6, 3)).run(torch.randn(1, 2, 3)))


class Types(Case):
    def test_narrow_integers_wrap(self):
        def arithmetic(x):
            signed = x.to(torch.int8)
            return {
                "negated": -x,
                "sum": x + x,
                "shifted": (x - 200).float(),
                "product": signed * signed,
                "size": signed.abs(),
                "short": (x.long() * 1000).short(),
                "from_float": (x * 0.7).byte(),
                "total": x.sum(1),
                "running": x.cumsum(1, dtype=torch.uint8),
                "widened": x.int() > -2,
                "compared": x > -2,
                "quotient": signed // 3,
                "pixels": x / 255,
                "least": x.argmin(1),
            }

        x = torch.tensor([[0, 1, 6], [127, 128, 255]], dtype=torch.uint8)
        self.expect_outputs(self.compiled(plain(arithmetic), x), plain(arithmetic), x)

    def test_integer_division_is_exact(self):
        def divide(x):
            a, b = x[:, 0], x[:, 1]
            return {
                "floor": a // b,
                "trunc": a.div(b, rounding_mode="trunc"),
                "mod": a % b,
                "fmod": a.fmod(b),
            }

        numbers = torch.tensor([1, 2, 3, 7, 14, 2**24 + 1, 10**12 + 3, 2**62 + 12345, 2**63 - 1])
        numbers = torch.cat(
            [numbers, -numbers, torch.randint(-(2**62), 2**62, (9,)) >> torch.arange(0, 54, 6)]
        )
        x = torch.cartesian_prod(torch.cat([numbers, torch.tensor([0])]), numbers)
        self.expect_outputs(self.compiled(plain(divide), x), plain(divide), x)

    def test_float64_and_complex_arithmetic_is_refused(self):
        x = torch.randn(2, 3)
        self.expect_refusal(plain(lambda x: (x.double() + 1e9 - 1e9).float()), x, r"add.* in float64.*py:\d+")
        self.expect_refusal(plain(lambda x: x.sum(dtype=torch.float64).float()), x, "float64")
        self.expect_refusal(plain(lambda x: x > 0.1), x.double(), "float64")
        self.expect_refusal(plain(lambda x: x.long()), x.double(), "float64")
        self.expect_refusal(plain(lambda x: x.T), x.double(), "float64")
        self.expect_refusal(nn.Linear(3, 2).double(), x.double(), "weight in float64")
        self.expect_refusal(plain(lambda x: (x * 1j).abs()), x, "complex")
        self.expect_refusal(plain(lambda x: x.to(torch.uint16).long()), x, "uint16")

    def test_float64_that_is_only_stored_or_constant_is_right(self):
        def tables(self, x):
            computed = (torch.arange(3, dtype=torch.float64) + 1e9).sin()
            return x[:, :3].float() * self.table[1].float() + computed.float() * torch.tensor(np.sqrt(2.0))

        module, x = Function(tables), torch.randn(2, 4, dtype=torch.float64)
        module.register_buffer("table", torch.randn(2, 3, dtype=torch.float64))
        self.expect_outputs(self.compiled(module, x, check=True), module, x)
