"""Pooling, interpolation, padding and the norms of channels, against PyTorch."""

import copy

import numpy as np
import torch
import tpcc
from exporting import ExportCase, Function
from torch import nn
from torch.nn import functional as F


def all_of(functions, shape):
    """One loss over each function of one parameter."""

    def loss(self, x):
        return sum(f(self.w * x.sum()).flatten().cumsum(0).sin().mean() for f in functions)

    return Function(loss, w=torch.randn(shape) / 4)


class Windows(ExportCase):
    def expect(self, functions, shape):
        module = all_of(functions, shape)
        self.expect_gradients(module, torch.ones(1))

    def test_pooling(self):
        self.expect(
            [
                lambda x: F.max_pool2d(x, 3, 2, 1),
                lambda x: F.max_pool2d(x.relu(), (2, 3), 1, dilation=2),  # many ties
                lambda x: F.max_pool2d(x, 2, ceil_mode=True, return_indices=True)[1] * x.mean() / 64,
                lambda x: F.max_pool1d(x[0], 10, 3),
                lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
                lambda x: F.avg_pool3d(x, 2, 1, 1, count_include_pad=False),
                lambda x: F.avg_pool2d(x, 2, divisor_override=3),
                lambda x: F.adaptive_avg_pool2d(x, (4, None)),
                lambda x: F.adaptive_max_pool2d(x, (1, 5)),
            ],
            (2, 3, 7, 12),
        )

    def test_interpolation(self):
        self.expect(
            [
                lambda x: F.interpolate(x, scale_factor=1.7),
                lambda x: F.interpolate(x, (3, 17), mode="nearest-exact"),
                lambda x: F.interpolate(x, scale_factor=(0.6, 2), mode="bilinear"),
                lambda x: F.interpolate(x, (9, 5), mode="bicubic", align_corners=True),
                lambda x: F.interpolate(x, (3, 13), mode="bilinear", antialias=True),
                lambda x: F.interpolate(x, (11, 4), mode="bicubic", antialias=True),
                lambda x: F.interpolate(x[None], (2, 4, 5), mode="trilinear"),
                lambda x: F.interpolate(x[0], 5, mode="area"),
            ],
            (2, 3, 7, 12),
        )

    def test_padding(self):
        modes = ("constant", "reflect", "replicate", "circular")
        functions = [lambda x, mode=mode: F.pad(x, (2, -1, 3, 1), mode) for mode in modes]
        self.expect([*functions, lambda x: F.pad(x, (1, 1), value=0.5)], (2, 3, 5, 6))


def normalised():
    norms = [
        nn.BatchNorm1d(4),
        nn.GroupNorm(2, 4),
        nn.InstanceNorm1d(4, affine=True, track_running_stats=True),
    ]
    layers = [layer for norm in norms for layer in (norm, nn.Linear(5, 5), nn.Tanh())]
    return nn.Sequential(
        *layers, nn.Flatten(), nn.BatchNorm1d(20, momentum=0.3, affine=False), nn.Linear(20, 1)
    )


class RunningStatistics(ExportCase):
    def test_training_follows_pytorch_on_any_mesh_and_evaluation_uses_them(self):
        module, x, y = normalised(), 2 * torch.randn(7, 4, 5) + 1, torch.randn(7, 1)
        train = {"optimizer": "sgd", "lr": 0.05}
        folder = tpcc.from_torch(module, x, self.folder, loss="mse_loss", train=train)
        exact = copy.deepcopy(module).double()
        optimizer = torch.optim.SGD(exact.parameters(), 0.05)
        for _ in range(3):
            optimizer.zero_grad()
            F.mse_loss(exact(x.double()), y.double()).backward()
            optimizer.step()
        evaluated = exact.eval()(x.double()).detach()
        state = exact.state_dict()
        del state["6.num_batches_tracked"]  # which an instance norm never uses
        for mesh in ({}, {"fsdp": 3}):
            with self.subTest(mesh), tpcc.compile(folder, **mesh) as model:
                for _ in range(3):
                    model.step(x, y)
                np.testing.assert_allclose(model.run(x)["output"], evaluated, atol=1e-4)
                for name, want in state.items():
                    np.testing.assert_allclose(model.read(name), want, atol=1e-4, err_msg=name)

    def test_one_row_leaves_them_as_they_were(self):
        module = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
        with tpcc.compile(tpcc.from_torch(module, torch.randn(5, 3), self.folder, loss="mse_loss")) as model:
            model.step(torch.randn(1, 3), torch.randn(1, 1))
            np.testing.assert_array_equal(model.read("1.running_var"), np.ones(4))

    def test_any_change_to_a_buffer_is_an_update(self):
        module = Function(
            lambda self, x: (x * self.w * self.mean.data.lerp_(x.mean(0), 0.25)).sum(), w=torch.ones(4)
        )
        module.register_buffer("mean", torch.zeros(4))
        x = torch.randn(3, 4)
        model = self.compiled(module, x, check=True)
        model.step(x)
        np.testing.assert_allclose(model.read("mean"), x.mean(0) / 4, atol=1e-6)
        self.assertFalse(module.mean.any())

    def test_a_module_in_eval_that_asks_for_batch_statistics_gets_them(self):
        module = Function(
            lambda self, x: F.batch_norm(x, self.mean, self.var, self.w, training=True), w=torch.ones(4)
        )
        module.register_buffer("mean", torch.zeros(4))
        module.register_buffer("var", torch.ones(4))
        x = 3 * torch.randn(5, 4)
        np.testing.assert_allclose(
            self.compiled(module.eval(), x).run(x)["output"], module(x).detach(), atol=1e-5
        )

    def test_a_norm_with_nothing_to_train_is_checked(self):
        tpcc.from_torch(nn.BatchNorm1d(4, affine=False), torch.randn(5, 4), self.folder)
