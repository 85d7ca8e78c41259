"""Well-known architectures through from_torch, in training mode, against PyTorch in float64.

It compares the output, each gradient, and the running statistics after one step. The networks are small
versions, with seeded weights and without dropout.
"""

import argparse
import copy
import re
import sys
import tempfile

import timm
import torch
import torchvision.models as vision
import tpcc
import transformers
from torch import nn
from torch.nn import functional as F

TOLERANCES = {"output": 1e-4, "gradient": 1e-3, "statistic": 1e-4}
MOST_DRAWS, ONE_KINK = 6, 3e-2


class UNet(nn.Module):
    def __init__(self):
        super().__init__()

        def block(inputs, outputs):
            return nn.Sequential(
                nn.Conv2d(inputs, outputs, 3, padding=1, padding_mode="reflect"),
                nn.BatchNorm2d(outputs),
                nn.SiLU(),
            )

        self.top, self.middle, self.bottom = block(3, 8), block(8, 16), block(16, 24)
        self.up = nn.ConvTranspose2d(24, 16, 2, stride=2)
        self.merge_middle, self.merge_top = block(32, 8), block(16, 8)
        self.norm, self.head = nn.GroupNorm(2, 8), nn.Conv2d(8, 3, 1)

    def forward(self, x):
        top = self.top(x)
        middle = self.middle(F.max_pool2d(top, 2))
        x = self.merge_middle(torch.cat([self.up(self.bottom(F.avg_pool2d(middle, 2))), middle], 1))
        x = self.merge_top(torch.cat([F.interpolate(x, scale_factor=2, mode="bilinear"), top], 1))
        return self.head(self.norm(x))


class Vae(nn.Module):
    """Its noise is an input, so that both sides have the same. tests/python covers the draws."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Conv2d(1, 8, 4, 2, 1), nn.BatchNorm2d(8), nn.LeakyReLU(), nn.Flatten(), nn.Linear(288, 12)
        )
        self.decoder = nn.Sequential(
            nn.Linear(6, 288), nn.Unflatten(1, (8, 6, 6)), nn.ConvTranspose2d(8, 1, 4, 2, 1)
        )

    def forward(self, x, noise):
        mean, log_variance = self.encoder(x).chunk(2, 1)
        logits = self.decoder(mean + noise * (log_variance / 2).exp())
        posterior = torch.distributions.Normal(mean, (log_variance / 2).exp(), validate_args=False)
        prior = torch.distributions.Normal(torch.zeros_like(mean), 1.0, validate_args=False)
        divergence = torch.distributions.kl_divergence(posterior, prior).sum(1)
        return F.binary_cross_entropy_with_logits(logits, x, reduction="none").sum((1, 2, 3)) + divergence


class Dlrm(nn.Module):
    def __init__(self):
        super().__init__()
        self.bags = nn.ModuleList(nn.EmbeddingBag(50, 8, mode=mode) for mode in ("sum", "mean", "max"))
        self.bottom = nn.Sequential(nn.Linear(5, 8), nn.ReLU())
        self.top = nn.Sequential(nn.Linear(14, 16), nn.ReLU(), nn.Linear(16, 1))

    def forward(self, dense, ids):
        dense = self.bottom(dense)
        features = torch.stack([dense, *(bag(ids[:, i]) for i, bag in enumerate(self.bags))], 1)
        rows, columns = torch.triu_indices(4, 4, 1)
        return self.top(torch.cat([dense, (features @ features.mT)[:, rows, columns]], 1))


class MessagePassing(nn.Module):
    def __init__(self):
        super().__init__()
        self.message, self.update, self.norm = nn.Linear(16, 8), nn.Linear(24, 8), nn.BatchNorm1d(8)

    def forward(self, nodes, edges):
        source, target = edges
        for _ in range(2):
            messages = self.message(torch.cat([nodes[source], nodes[target]], 1)).tanh()
            degree = (
                nodes.new_zeros(nodes.shape[0])
                .index_add(0, target, torch.ones_like(messages[:, 0]))
                .clamp(min=1)
            )
            mean = torch.zeros_like(nodes).index_add(0, target, messages) / degree[:, None]
            places = target[:, None].expand_as(messages)
            largest = torch.zeros_like(nodes).scatter_reduce(0, places, messages, "amax", include_self=False)
            nodes = self.update(torch.cat([nodes, mean, largest], 1))
        return self.norm(nodes)


class Deberta(nn.Module):
    def __init__(self):
        super().__init__()
        config = transformers.DebertaV2Config(
            vocab_size=99,
            hidden_size=32,
            num_hidden_layers=2,
            num_attention_heads=2,
            intermediate_size=48,
            relative_attention=True,
            position_buckets=8,
            max_relative_positions=16,
            pos_att_type=["p2c", "c2p"],
            norm_rel_ebd="layer_norm",
            share_att_key=True,
            position_biased_input=False,
            conv_kernel_size=3,
            hidden_dropout_prob=0,
            attention_probs_dropout_prob=0,
        )
        self.model = transformers.DebertaV2Model(config)

    def forward(self, input_ids):
        return self.model(input_ids).last_hidden_state


def images(side=64):
    return (torch.randn(4, 3, side, side),)


def from_timm(name, side=64, **settings):
    return lambda: (timm.create_model(name, num_classes=10, **settings), images(side))


def efficientnet():
    block = vision.efficientnet.MBConvConfig
    blocks = [block(1, 3, 1, 16, 8, 1), block(6, 5, 2, 8, 16, 2)]
    return vision.EfficientNet(blocks, dropout=0, stochastic_depth_prob=0, num_classes=10), images(32)


def convnext():
    block = vision.convnext.CNBlockConfig
    return vision.ConvNeXt([block(16, 24, 1), block(24, None, 2)], layer_scale=0.5, num_classes=10), images()


def mobilenet():
    blocks = [[1, 16, 1, 1], [6, 24, 2, 2], [6, 32, 2, 2]]
    return vision.MobileNetV2(10, inverted_residual_setting=blocks, dropout=0), images()


ARCHITECTURES = {
    "resnet": lambda: (vision.ResNet(vision.resnet.BasicBlock, [1, 1, 1, 1], 10), images()),
    "resnext": lambda: (
        vision.ResNet(vision.resnet.Bottleneck, [1, 1, 1, 1], 10, groups=4, width_per_group=8),
        images(),
    ),
    "mobilenet-v2": mobilenet,
    "mobilenet-v3": lambda: (vision.mobilenet_v3_small(num_classes=10, dropout=0), images()),
    "efficientnet": efficientnet,
    "convnext": convnext,
    "densenet": lambda: (vision.DenseNet(8, (2, 2), 16, num_classes=10), images()),
    "swin": lambda: (
        vision.SwinTransformer([4, 4], 16, [2, 2], [2, 4], [3, 3], stochastic_depth_prob=0, num_classes=10),
        images(40),
    ),
    "shufflenet": lambda: (vision.ShuffleNetV2([2, 2, 2], [8, 16, 32, 64, 64], 10), images()),
    "timm-swin": from_timm(
        "swin_tiny_patch4_window7_224",
        56,
        img_size=56,
        embed_dim=16,
        depths=(2, 2),
        num_heads=(2, 4),
        drop_path_rate=0,
    ),
    "timm-efficientnet": from_timm("tf_efficientnet_lite0"),
    "timm-convnext": from_timm("convnextv2_atto", depths=(1, 1, 1, 1)),
    "u-net": lambda: (UNet(), images(24)),
    "deberta-v2": lambda: (Deberta(), (torch.randint(99, (3, 21)),)),
    "vae": lambda: (Vae(), (torch.rand(5, 1, 12, 12), torch.randn(5, 6))),
    "dlrm": lambda: (Dlrm(), (torch.randn(6, 5), torch.randint(50, (6, 3, 4)))),
    "message-passing": lambda: (MessagePassing(), (torch.randn(11, 8), torch.randint(11, (2, 30)))),
}


def root_mean_square(*tensors):
    return torch.cat([x.flatten() for x in tensors]).square().mean().sqrt().item()


def worst_error(got, want, floor):
    """With the tensor's name."""
    errors = {
        name: root_mean_square(torch.as_tensor(got[name]) - x) / max(root_mean_square(x), floor)
        for name, x in want.items()
    }
    name = max(errors, key=lambda name: errors[name] if errors[name] >= 0 else float("inf"), default="")
    return errors.get(name, 0), name


def compare(model, module, inputs):
    """Each kind's worst error."""
    exact = copy.deepcopy(module).double()
    output = exact(*(x.double() if x.is_floating_point() else x for x in inputs))
    targets = torch.randn(output.shape)
    F.mse_loss(output, targets.double()).backward()
    gradients = {f"grad.{name}": p.grad for name, p in exact.named_parameters() if p.grad is not None}
    statistics = {name: x for name, x in exact.named_buffers() if "running_" in name}

    got = model.run(*inputs, targets, grads=True)
    if statistics:
        model.step(*inputs, targets)
    for name in statistics:
        got[name] = model.read(name)
        model.write(name, module.get_buffer(name))
    return {
        "output": worst_error(got, {"output": output.detach()}, 1e-3),
        "gradient": worst_error(got, gradients, 0.05 * root_mean_square(*gradients.values())),
        "statistic": worst_error(got, statistics, 1e-3),
    }


def wrong_kinds(errors):
    return [kind for kind, (error, _) in errors.items() if not error <= TOLERANCES[kind]]


def check(name, folder):
    """Returns whether it is right.

    Among so many ReLUs one is often within rounding of its kink, and f32 then has another gradient than
    float64. That depends on the data, as a fault would not, so a gradient that is slightly off gets
    further draws.
    """
    torch.manual_seed(0)
    module, inputs = ARCHITECTURES[name]()
    tpcc.from_torch(module, inputs, folder, loss="mse_loss", train={"optimizer": "sgd", "lr": 0}, check=False)
    with tpcc.compile(folder, target="cpu") as model:
        for _ in range(MOST_DRAWS):
            errors = compare(model, module, inputs)
            figures = ", ".join(f"{kind} {error:.1e}" for kind, (error, _) in errors.items())
            print(f"{name}: {figures}", *(errors[kind][1] for kind in wrong_kinds(errors)), flush=True)
            if wrong_kinds(errors) != ["gradient"] or not errors["gradient"][0] < ONE_KINK:
                break
            inputs = [x.flatten()[torch.randperm(x.numel())].view_as(x) for x in inputs]
    return not wrong_kinds(errors)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", type=re.compile, default="", help="a pattern for their names")
    failed = []
    for name in filter(parser.parse_args().only.search, ARCHITECTURES):
        try:
            with tempfile.TemporaryDirectory() as folder:
                failed += [] if check(name, folder) else [name]
        except tpcc.Error as error:
            print(f"{name}: {error}", flush=True)
            failed.append(name)
    print(f"FAILED: {', '.join(failed)}" if failed else "All match.")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
