"""from_torch on nn.RNN, nn.GRU and nn.LSTM."""

import torch
import tpcc
from exporting import ExportCase, Function
from torch import nn
from torch.utils._pytree import tree_leaves


def of_everything(results):
    return sum((x * torch.arange(x.shape[-1])).sin().mean() for x in tree_leaves(results))


class Exported(ExportCase):
    def test_the_length_stays_open(self):
        for layer in (
            nn.LSTM(3, 4, 2, bidirectional=True, batch_first=True),
            nn.GRU(3, 4, 2, batch_first=True, dropout=0.5),
            nn.RNN(3, 4, nonlinearity="relu", bias=False),
        ):
            with self.subTest(layer):
                module = Function(lambda self, x: of_everything(self.layer(x)), layer=layer)
                self.expect_gradients(module, torch.randn(5, 7, 3), torch.randn(2, 3, 3))

    def test_a_decoder_begins_with_an_encoders_states(self):
        module = Function(
            lambda self, x: of_everything(self.decoder(x, self.encoder(x)[1])),
            encoder=nn.LSTM(3, 4, batch_first=True),
            decoder=nn.LSTM(3, 4, batch_first=True),
        )
        self.expect_gradients(module, torch.randn(3, 1, 3), torch.randn(2, 5, 3), check=True)

    def test_a_projection_is_unrolled_at_the_examples_length(self):
        module = Function(
            lambda self, x: of_everything(self.layer(x)), layer=nn.LSTM(3, 4, proj_size=2, batch_first=True)
        )
        self.expect_gradients(module, torch.randn(5, 3, 3), torch.randn(2, 3, 3))
        with self.assertRaisesRegex(tpcc.BadInputError, "shape"):
            self.enterContext(tpcc.compile(self.folder)).run(torch.randn(2, 4, 3))
