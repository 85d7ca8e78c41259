#!/usr/bin/env python3
"""Fine-tune a pretrained ResNet-18 on scikit-learn's handwritten digits, beside PyTorch for its first steps.

It needs timm and scikit-learn, and downloads 47 MB of weights.
"""

import argparse
import copy
import tempfile

import timm
import torch
import tpcc
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn import functional

BATCH, RATE = 32, 1e-3


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.resnet = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10)

    def forward(self, images: Tensor) -> Tensor:
        large = functional.interpolate(images / 8 - 1, 64, mode="bilinear")
        logits: Tensor = self.resnet(large.expand(-1, 3, -1, -1))
        return logits


def pytorch_losses(
    module: nn.Module, batches: list[tuple[Tensor, Tensor]], dtype: torch.dtype
) -> list[float]:
    module = copy.deepcopy(module).to(dtype)
    optimizer, losses = torch.optim.AdamW(module.parameters(), RATE), []
    for images, labels in batches:
        optimizer.zero_grad()
        loss = functional.cross_entropy(module(images.to(dtype)), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--compared-steps", type=int, default=8)
    args = parser.parse_args()
    torch.manual_seed(0)
    digits = load_digits()
    order = torch.randperm(len(digits.target))
    images = torch.tensor(digits.images, dtype=torch.float32)[order, None]
    labels = torch.tensor(digits.target)[order]
    trained = len(images) * 4 // 5 // BATCH * BATCH
    batches = list(zip(images[:trained].split(BATCH), labels[:trained].split(BATCH), strict=True))

    module = Classifier().train()
    compared = batches[: args.compared_steps]
    theirs = [pytorch_losses(module, compared, dtype) for dtype in (torch.float32, torch.float64)]
    with tempfile.TemporaryDirectory() as folder:
        train = {"optimizer": "adamw", "lr": RATE}
        tpcc.from_torch(module, batches[0][0], folder, loss="cross_entropy", train=train, check=False)
        with tpcc.compile(folder) as model:
            ours = [model.step(*batch)["loss"] for batch in batches * args.epochs]
            guesses = torch.as_tensor(model.predict(images[trained:])["output"]).argmax(1)
    print("the first losses: tpcc, PyTorch, and PyTorch in float64")
    for losses in zip(ours, *theirs, strict=False):
        print(*(f"{loss:.5f}" for loss in losses))
    print(f"held-out accuracy: {(guesses == labels[trained:]).float().mean():.2%} of {len(guesses)}")


if __name__ == "__main__":
    main()
