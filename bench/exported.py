#!/usr/bin/env python3
"""Export real PyTorch models, check their results, and time a step beside eager. Prints Markdown."""

import argparse
import copy
import os
import statistics
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import tpcc
import transformers
from compare import TUNABLES, spread
from peers.serve import time_steps
from torch import Tensor, nn

Batch = dict[str, Tensor]
LR, STEPS = 1e-5, 4


class Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(512, 8, batch_first=True), 6)

    def forward(self, src: Tensor, target: Tensor) -> Batch:
        out = self.encoder(src)
        return {"out": out, "loss": nn.functional.mse_loss(out, target)}


class HuggingFace:
    """Random batches, of a size and a length, whose later rows are padded."""

    @staticmethod
    def text(module: Any, size: int, length: int) -> Batch:
        mask = (torch.arange(length) < torch.linspace(length, length // 2, size)[:, None]).long()
        return {
            "input_ids": torch.randint(1, module.config.vocab_size, (size, length)) * mask,
            "attention_mask": mask,
        }

    @staticmethod
    def classified_text(module: Any, size: int, length: int) -> Batch:
        return HuggingFace.text(module, size, length) | {"labels": torch.randint(2, (size,))}

    @staticmethod
    def translation(module: Any, size: int, length: int) -> Batch:
        answer = HuggingFace.text(module, size, length // 2 + 1)
        labels = answer["input_ids"].masked_fill(answer["attention_mask"] == 0, -100)
        return HuggingFace.text(module, size, length) | {"labels": labels}

    @staticmethod
    def images(module: Any, size: int, _: int) -> Batch:
        return {"pixel_values": torch.randn(size, 3, 224, 224), "labels": torch.randint(1000, (size,))}


def sequences(_: Any, size: int, length: int) -> Batch:
    return {name: torch.randn(size, length, 512) for name in ("src", "target")}


MODELS: dict[str, tuple[Callable[[], Any], Callable[[Any, int, int], Batch], int]] = {
    "encoder": (Encoder, sequences, 4),
    "distilbert": (
        lambda: transformers.AutoModelForSequenceClassification.from_pretrained(
            "distilbert/distilbert-base-uncased"
        ),
        HuggingFace.classified_text,
        4,
    ),
    "vit": (
        lambda: transformers.AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224"),
        HuggingFace.images,
        2,
    ),
    "t5": (
        lambda: transformers.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small"),
        HuggingFace.translation,
        4,
    ),
}


def results_of(module: nn.Module, batch: Batch) -> Any:
    results = module(**batch)
    return {"loss": results} if isinstance(results, Tensor) else results


def rms(x: Any) -> float:
    return float(np.sqrt(np.mean(np.square(x, dtype=np.float64))))


def compare_results(model: tpcc.Model, module: nn.Module, batch: Batch) -> tuple[float, float]:
    """The worst relative L2 errors of the outputs and of the gradients, against PyTorch in float64."""
    exact = copy.deepcopy(module).double()
    results = results_of(
        exact, {name: x.double() if x.is_floating_point() else x for name, x in batch.items()}
    )
    results["loss"].backward()
    outputs = {name: results[name].detach().numpy() for name in [*model.outputs, "loss"]}
    gradients = {f"grad.{name}": p.grad.numpy() for name, p in exact.named_parameters() if p.grad is not None}
    got, typical = model.run(batch, grads=True), rms(np.concatenate([g.ravel() for g in gradients.values()]))
    return (
        max(rms(got[name] - value) / rms(value) for name, value in outputs.items()),
        # Some are truly zero, such as that of the keys' bias.
        max(
            rms(got[name] - value) / (rms(value) if rms(value) > 1e-9 * typical else 0.05 * typical)
            for name, value in gradients.items()
        ),
    )


def torch_step(module: nn.Module, batch: Batch, optimizer: torch.optim.Optimizer) -> float:
    loss = results_of(module, batch)["loss"]
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return float(loss.item())


def compare_training(
    model: tpcc.Model, module: nn.Module, batch: Batch, optimizer: torch.optim.Optimizer, steps: int
) -> float:
    """The worst relative error of a loss."""
    return max(
        abs(model.step(batch)["loss"] / torch_step(module, batch, optimizer) - 1) for _ in range(steps)
    )


def measure(name: str, folder: str, rounds: int) -> None:
    torch.manual_seed(0)
    load, make_batch, size = MODELS[name]
    module = load().eval()
    torch.backends.mha.set_fastpath_enabled(False)
    batch, train = make_batch(module, size, 128), {"optimizer": "adamw", "lr": LR}
    tpcc.from_torch(module, make_batch(module, 3, 10), folder, train=train)
    optimizer = torch.optim.AdamW(module.parameters(), LR, fused=True)
    with tpcc.compile(folder, target="cpu") as model:
        outputs, gradients = compare_results(model, module, batch)
    with tpcc.compile(folder, target="cpu", fsdp=2) as model:
        losses = compare_training(model, module, batch, optimizer, STEPS)
    with tpcc.compile(folder, target="cpu") as model:
        steps = (lambda: model.step(batch)["loss"]), partial(torch_step, module, batch, optimizer)
        times = [[time_steps(step, 3) for step in steps] for _ in range(rounds)]
    ours, theirs = (statistics.median(column) for column in zip(*times, strict=True))
    speed_up = spread([eager / own for own, eager in times])
    errors = f"{outputs:.1e} | {gradients:.1e} | {losses:.1e}"
    print(f"| {name} | {errors} | {ours:.0f} | {theirs:.0f} | {speed_up} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, help=f"any of {', '.join(MODELS)}")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if "GLIBC_TUNABLES" not in os.environ:  # which are read only when a process starts
        tunables = ":".join(f"glibc.malloc.{setting}" for setting in TUNABLES)
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | {"GLIBC_TUNABLES": tunables})
    print("| model | outputs | gradients | losses with fsdp=2 | tpcc ms | eager ms | speed-up (range) |")
    print("| --- " * 7 + "|")
    for name in args.models:
        with tempfile.TemporaryDirectory() as folder:
            measure(name, folder, args.rounds)


if __name__ == "__main__":
    main()
