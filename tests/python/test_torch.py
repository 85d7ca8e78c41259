"""from_torch, against PyTorch itself."""

import json
import tempfile
import unittest
from pathlib import Path

import numpy as np
import torch
import tpcc
import transformers
from exported import HuggingFace, compare_results, compare_training
from torch import nn
from torch.nn import functional as F


class Assorted(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(11, 8, padding_idx=0)
        self.head, self.frozen = nn.Linear(8, 11, bias=False), nn.Linear(8, 8).requires_grad_(False)
        self.head.weight = self.table.weight
        self.norm, self.along = nn.LayerNorm((2, 4)), nn.Conv1d(8, 8, 3, padding=1, groups=2)
        self.register_buffer("order", torch.tensor([3, -1, 1000, 2]))

    def forward(self, ids, labels, scale=2.0):
        x = self.frozen(self.table(ids)) * scale + (ids * 2.0)[..., None] / ids.shape[1] ** 0.5
        x = self.along(self.norm(x.unflatten(-1, (2, 4))).flatten(2).mT).mT
        a, b = x.chunk(2, -1)
        x = torch.cat([F.elu(a) * b.flip(1), F.leaky_relu(b)[..., self.order.clamp(max=1)]], -1)
        x = x.masked_fill(ids[..., None] > 8, 0.5) + x.max(1, keepdim=True).values + F.normalize(x, dim=-1)
        x = (
            x
            + F.pad(x[:, :, 1:-1], (2, 0))
            + x[:, 0, :4].repeat(1, 2)[:, None]
            + x.sort(descending=True).values
            + x.sort(dim=1, stable=True).values
            + x.topk(2).values.sum(-1, True)
        )
        x = x + F.scaled_dot_product_attention(x, x.tanh(), x, is_causal=True) + x.std(-1, keepdim=True)
        x[..., :2] = x[..., 2:4] * (~(ids == 3) & (ids != 4))[..., None]
        logits = self.head(x)
        return {"logits": logits, "loss": F.cross_entropy(logits.mT, labels, label_smoothing=0.1)}


class Images(nn.Module):
    def __init__(self):
        super().__init__()
        first = [
            nn.Conv2d(3, 4, (3, 2), (2, 1), 1, (1, 2)),
            nn.BatchNorm2d(4).eval(),
            nn.ReLU6(),
            nn.GroupNorm(2, 4),
        ]
        self.layers = nn.Sequential(*first, nn.Conv2d(4, 6, 2, 2), nn.AdaptiveAvgPool2d(1), nn.Flatten())

    def forward(self, x, y):
        return F.mse_loss(self.layers(x), y)


class Upsampling(nn.Module):
    def __init__(self):
        super().__init__()
        self.images = nn.Sequential(
            nn.ConvTranspose2d(3, 4, 4, 2, 1),
            nn.ConvTranspose2d(4, 6, (3, 2), (1, 3), (2, 0), (0, 2), groups=2, bias=False, dilation=(2, 1)),
        )
        self.along = nn.ConvTranspose1d(3, 2, 3, 2, 1, 1)

    def forward(self, x, sequence):
        image, longer = self.images(x), self.along(sequence.mT)
        return {"image": image, "longer": longer, "loss": image.square().mean() + longer.square().mean()}


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 24, 0, batch_first=True), 2)

    def forward(self, src, padding, target):
        out = self.encoder(src, src_key_padding_mask=padding)
        return {"out": out, "loss": F.mse_loss(out, target)}


def padded(batch, length):
    return torch.arange(length) < torch.linspace(length, 2, batch)[:, None]


class FromTorch(unittest.TestCase):
    def setUp(self):
        torch.manual_seed(0)
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def check(self, module, make_batch, wanted_ops=(), **flags):
        """It is exported at one size, and checked at another."""
        tpcc.from_torch(module, make_batch(2, 5), self.folder, train={"optimizer": "sgd", "lr": 0.1})
        source = json.loads((self.folder / "model.json").read_text())
        self.assertLessEqual(set(wanted_ops), {node["op"] for node in source["nodes"]})
        batch = make_batch(3, 70)
        with tpcc.compile(self.folder, **flags) as model:
            outputs, gradients = compare_results(model, module, batch)
            self.assertLess(outputs, 1e-5)
            self.assertLess(gradients, 1e-4)
            self.assertLess(
                compare_training(model, module, batch, torch.optim.SGD(module.parameters(), 0.1), 2), 1e-4
            )
        return source

    def test_assorted_ops_ties_and_frozen_parameters(self):
        source = self.check(
            Assorted(), lambda b, t: {"ids": torch.randint(11, (b, t)), "labels": torch.randint(11, (b, t))}
        )
        self.assertEqual(source["inputs"]["ids"]["shape"], ["B", "T"])
        self.assertNotIn("head.weight", source["params"])
        self.assertFalse(source["params"]["frozen.bias"]["trainable"])

    def test_convolutions(self):
        self.check(Images(), lambda b, _: {"x": torch.randn(b, 3, 9, 7), "y": torch.randn(b, 6)}, ["conv2d"])

    def test_transposed_convolutions(self):
        self.check(
            Upsampling(), lambda b, t: {"x": torch.randn(b, 3, 4, 3), "sequence": torch.randn(b, t, 3)}
        )

    def test_transformer_encoder_on_two_ranks(self):
        def batch(b, t):
            return {"src": torch.randn(b, t, 16), "padding": ~padded(b, t), "target": torch.randn(b, t, 16)}

        self.check(Encoder(), batch, ["attention", "layer_norm", "mse_loss"], fsdp=2)

    def test_distilbert(self):
        config = transformers.DistilBertConfig(vocab_size=20, dim=16, n_layers=1, n_heads=2, hidden_dim=24)
        module = transformers.DistilBertForSequenceClassification(config).eval()
        self.check(
            module, lambda b, t: HuggingFace.classified_text(module, b, t), ["attention", "cross_entropy"]
        )

    def test_t5_with_attention_spelled_out(self):
        config = transformers.T5Config(
            vocab_size=20,
            d_model=16,
            d_kv=8,
            d_ff=24,
            num_layers=2,
            num_heads=2,
            decoder_start_token_id=0,
            attn_implementation="eager",
        )
        module = transformers.T5ForConditionalGeneration(config).eval()
        source = self.check(
            module, lambda b, t: HuggingFace.translation(module, b, t), ["attention", "rms_norm"]
        )
        self.assertNotIn("softmax", {node["op"] for node in source["nodes"]})

    def test_a_loss_can_be_added_and_one_example_is_enough(self):
        module, x, y = (
            nn.Sequential(nn.Linear(4, 3), nn.Dropout(0.5)),
            torch.randn(5, 4),
            torch.tensor([0, 1, 2, 1, 0]),
        )
        model = tpcc.compile(tpcc.from_torch(module, x[:1], self.folder, loss="cross_entropy"))
        expected = F.cross_entropy(module.eval()(x), y).item()
        np.testing.assert_allclose(model.run(x, y)["loss"], expected, rtol=1e-6)
        self.assertNotAlmostEqual(model.step(x, y)["loss"], expected, 3)

    def test_every_unsupported_op_is_listed_with_its_line(self):
        class Odd(nn.Module):
            def forward(self, x):
                x = torch.lgamma(x)
                return torch.digamma(x.relu())

        with self.assertRaises(tpcc.UnsupportedError) as raised:
            tpcc.from_torch(Odd(), torch.randn(2, 3), self.folder / "none")
        self.assertRegex(
            str(raised.exception), r"lgamma.*test_torch.py:\d+: x = torch.lgamma\(x\)\n.*digamma.*py:\d+"
        )
        self.assertFalse((self.folder / "none").exists())
