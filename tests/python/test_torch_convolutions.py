"""Convolutions against PyTorch."""

import torch
from exporting import ExportCase, Function
from torch import nn
from torch.nn import functional as F


class Convolutions(ExportCase):
    def expect(self, layers, shape):
        module = Function(lambda self, x: self.layers(x).sin().mean(), layers=nn.Sequential(*layers))
        self.expect_gradients(module, torch.randn(shape))

    def test_one_axis(self):
        layers = [
            nn.Conv1d(4, 8, 4, padding="same", groups=4),
            nn.Conv1d(8, 6, 3, 2, 2, 2, padding_mode="reflect"),
            nn.ConvTranspose1d(6, 4, 3, 1, output_padding=1, dilation=2, groups=2),
        ]
        self.expect(layers, (2, 4, 11))

    def test_three_axes(self):
        layers = [
            nn.Conv3d(2, 4, (2, 3, 1), (1, 2, 1), (1, 0, 1)),
            nn.ConvTranspose3d(4, 3, (2, 1, 3), (2, 1, 2), (0, 0, 1), (1, 0, 1)),
            nn.Conv3d(3, 5, 2, 2, bias=False),
        ]
        self.expect(layers, (2, 2, 3, 7, 4))

    def test_winograds_method(self):
        self.expect([nn.Conv2d(32, 48, 3, padding=1), nn.Conv2d(48, 32, 3)], (2, 32, 13, 15))

    def test_time_first(self):
        module = Function(
            lambda self, x: F.conv_tbc(x.transpose(0, 1).contiguous(), self.w, self.b, 1).sin().mean(),
            w=torch.randn(3, 4, 5),
            b=torch.randn(5),
        )
        self.expect_gradients(module, torch.randn(2, 6, 4))
