"""What the tests of from_torch share."""

import tempfile
import unittest
from pathlib import Path

import numpy as np
import torch
import tpcc
from torch import nn


class Function(nn.Module):
    """function(self, x), with each keyword as a parameter or a submodule."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(
                self,
                name,
                part if isinstance(part, nn.Module) else nn.Parameter(torch.as_tensor(part).clone()),
            )

    def forward(self, x):
        return self.function(self, x)


class ExportCase(unittest.TestCase):
    def setUp(self):
        torch.manual_seed(0)
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory())) / "exported"

    def compiled(self, module, example, check=False, **flags):
        """Unchecked by default, so that a test does not lean on the check."""
        return self.enterContext(
            tpcc.compile(tpcc.from_torch(module, example, self.folder, check=check), **flags)
        )

    def expect_gradients(self, module, x, example=None, **settings):
        """Against PyTorch in float64."""
        got = self.compiled(module, x if example is None else example, **settings).run(x, grads=True)
        module.zero_grad()
        loss = module.double().eval()(x.double())
        loss.backward()
        np.testing.assert_allclose(got["loss"], loss.item(), rtol=1e-4, atol=1e-6)
        wanted = {
            name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in module.named_parameters()
        }
        floor = 0.05 * torch.cat([g.flatten() for g in wanted.values()]).square().mean().sqrt().item()
        for name, want in wanted.items():
            with self.subTest(name):
                error = np.sqrt(np.mean(np.square(got.get(f"grad.{name}", 0) - want.numpy())))
                self.assertLess(error, 2e-4 * max(want.square().mean().sqrt().item(), floor))
        module.float()

    def expect_refusal(self, module, example, pattern, check=False):
        with self.assertRaisesRegex(tpcc.UnsupportedError, pattern):
            tpcc.from_torch(module, example, self.folder, check=check)
        self.assertEqual(list(self.folder.parent.iterdir()), [])
