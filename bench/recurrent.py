#!/usr/bin/env python3
"""Time a training step of a two-layer LSTM beside PyTorch, eager and compiled. Prints Markdown."""

import argparse
import copy
import os
import statistics
import sys
import tempfile
from functools import partial
from typing import Any

import torch
import tpcc
from compare import TUNABLES, spread
from exported import LR, Batch, compare_results, torch_step
from peers.serve import time_steps
from torch import Tensor, nn

# The batch, the length and the width.
SIZES = {"small": (32, 100, 128), "medium": (32, 128, 256), "large": (64, 64, 512)}
CLASSES = 10


class Tagger(nn.Module):
    def __init__(self, cell: str, width: int) -> None:
        super().__init__()
        self.layers = getattr(nn, cell)(width, width, 2, batch_first=True)
        self.head = nn.Linear(width, CLASSES)

    def forward(self, x: Tensor, tags: Tensor) -> Batch:
        logits = self.head(self.layers(x)[0])
        return {"logits": logits, "loss": nn.functional.cross_entropy(logits.flatten(0, 1), tags.flatten())}


def sequences(size: int, length: int, width: int) -> Batch:
    return {"x": torch.randn(size, length, width), "tags": torch.randint(CLASSES, (size, length))}


def measure(cell: str, name: str, folder: str, rounds: int) -> None:
    torch.manual_seed(0)
    size, length, width = SIZES[name]
    module, batch = Tagger(cell, width), sequences(size, length, width)
    tpcc.from_torch(module, sequences(3, 5, width), folder, train={"optimizer": "adamw", "lr": LR})
    # torch.compile leaves the recurrent layers to eager's kernels, and compiles what is around them.
    peers: tuple[Any, Any] = copy.deepcopy(module), torch.compile(copy.deepcopy(module))
    with tpcc.compile(folder, target="cpu") as model:
        _, gradients = compare_results(model, module, batch)
        steps = [lambda: model.step(batch)["loss"]]
        for peer in peers:
            steps.append(
                partial(torch_step, peer, batch, torch.optim.AdamW(peer.parameters(), LR, fused=True))
            )
        for step in steps:
            step()
        times = [[time_steps(step, 5) for step in steps] for _ in range(rounds)]
    medians = " | ".join(f"{statistics.median(column):.1f}" for column in zip(*times, strict=True))
    speed_up = spread([min(theirs) / own for own, *theirs in times])
    print(f"| {cell} | {size} × {length} × {width} | {gradients:.1e} | {medians} | {speed_up} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=SIZES, help=f"any of {', '.join(SIZES)}")
    parser.add_argument("--cell", choices=["LSTM", "GRU", "RNN"], default="LSTM")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if "GLIBC_TUNABLES" not in os.environ:  # which are read only when a process starts
        tunables = ":".join(f"glibc.malloc.{setting}" for setting in TUNABLES)
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | {"GLIBC_TUNABLES": tunables})
    print(
        "| cell | batch × length × width | gradients | tpcc ms | eager ms | compiled ms | speed-up (range) |"
    )
    print("| --- " * 7 + "|")
    for name in args.sizes:
        with tempfile.TemporaryDirectory() as folder:
            measure(args.cell, name, folder, args.rounds)


if __name__ == "__main__":
    main()
