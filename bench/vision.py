#!/usr/bin/env python3
"""Time a training step of torchvision's models in tpcc and PyTorch, in interleaved rounds. Prints Markdown.

Each runs in a process of its own, starts from the same weights and batch, and must give the same losses.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from compare import TUNABLES, median, spread
from peers.serve import time_steps

# Dropout is off, so that the losses can be compared.
MODELS: dict[str, dict[str, float]] = {"resnet18": {}, "mobilenet_v2": {"dropout": 0.0}}
PEERS = ("eager", "eager-channels-last", "compile-channels-last")
BATCH, SIDE, CLASSES = 16, 224, 1000
LR, MOMENTUM = 1e-4, 0.9
CHECKED_STEPS, LOSS_TOLERANCE, TIMED_STEPS = 3, 2e-3, 3


def make_batch() -> dict[str, Any]:
    rng = np.random.default_rng(0)
    return {
        "images": rng.standard_normal((BATCH, 3, SIDE, SIDE), np.float32),
        "labels": rng.integers(CLASSES, size=BATCH),
    }


def make_module(model: str) -> Any:
    import torch
    import torchvision

    class Classifier(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.net = torchvision.models.get_model(model, **MODELS[model])

        def forward(self, images: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
            return {"loss": torch.nn.functional.cross_entropy(self.net(images), labels)}

    torch.manual_seed(0)
    return Classifier().train()


def export(model: str, folder: str) -> None:
    import torch
    import tpcc

    example = {name: torch.from_numpy(x[:2]) for name, x in make_batch().items()}
    train = {"optimizer": "sgd", "lr": LR, "momentum": MOMENTUM}
    tpcc.from_torch(make_module(model), example, folder, train=train, check=False)


def tpcc_step(folder: str, threads: int) -> Callable[[], float]:
    import tpcc

    model, batch = tpcc.compile(folder, target="cpu", threads=threads), make_batch()
    return lambda: float(model.step(batch)["loss"])


def torch_step(peer: str, model: str) -> Callable[[], float]:
    import torch

    order = torch.channels_last if peer.endswith("channels-last") else torch.contiguous_format
    module = make_module(model).to(memory_format=order)
    images, labels = (torch.from_numpy(x) for x in make_batch().values())
    images = images.contiguous(memory_format=order)
    optimizer = torch.optim.SGD(module.parameters(), LR, MOMENTUM, fused=True)
    forward = torch.compile(module) if peer.startswith("compile") else module

    def step() -> float:
        loss = forward(images, labels)["loss"]
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return float(loss.item())

    return step


def peak_rss_mb() -> float:
    """Of this program alone. getrusage would count the process that started it too."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def serve(name: str, model: str, folder: str, threads: int) -> None:
    """Prints its first losses, and then times some steps for each line of its input."""
    start = time.perf_counter()
    step = tpcc_step(folder, threads) if name == "tpcc" else torch_step(name, model)
    losses = [step()]
    first_seconds = time.perf_counter() - start
    losses += [step() for _ in range(CHECKED_STEPS - 1)]
    print(json.dumps({"losses": losses, "first_step_s": first_seconds}), flush=True)
    for _ in sys.stdin:
        print(
            json.dumps({"step_ms": time_steps(step, TIMED_STEPS), "peak_rss_mb": peak_rss_mb()}), flush=True
        )


class Contender:
    def __init__(self, name: str, model: str, folder: str, threads: int, stack: ExitStack) -> None:
        environment = os.environ | {
            "GLIBC_TUNABLES": ":".join(f"glibc.malloc.{setting}" for setting in TUNABLES),
            "OMP_NUM_THREADS": str(threads),
        }
        command = [sys.executable, __file__, model, "--serve", name, folder, "--threads", str(threads)]
        self.name, pipe = name, subprocess.PIPE
        self.process = stack.enter_context(
            subprocess.Popen(command, env=environment, stdin=pipe, stdout=pipe, text=True)
        )
        self.first = self.answer()
        self.rounds: list[Any] = []

    def answer(self) -> Any:
        line = self.process.stdout.readline() if self.process.stdout else ""
        return json.loads(line) if line else sys.exit(f"{self.name} failed")

    def time(self) -> None:
        print(file=self.process.stdin, flush=True)
        self.rounds.append(self.answer())


def loss_gap(ours: Contender, peer: Contender) -> float:
    own, theirs = ours.first["losses"], peer.first["losses"]
    gap = max(abs(a / b - 1) for a, b in zip(own, theirs, strict=True))
    if not gap <= LOSS_TOLERANCE:
        sys.exit(f"tpcc's losses are {own}, but those of {peer.name} are {theirs}")
    return float(gap)


def print_row(model: str, contender: Contender, speed_up: str = "", gap: str = "") -> None:
    step_ms, memory = median(contender.rounds, "step_ms"), contender.rounds[-1]["peak_rss_mb"]
    figures = f"{step_ms:.0f} | {speed_up} | {gap} | {memory:.0f} | {contender.first['first_step_s']:.1f}"
    print(f"| {model} | {contender.name} | {figures} |", flush=True)


def measure(args: argparse.Namespace, model: str, folder: str) -> None:
    export(model, folder)
    with ExitStack() as stack:
        ours, *peers = (Contender(name, model, folder, args.threads, stack) for name in ("tpcc", *args.peers))
        gaps = [loss_gap(ours, peer) for peer in peers]
        for _ in range(args.rounds):
            for contender in (ours, *peers):
                contender.time()
    print_row(model, ours)
    for peer, gap in zip(peers, gaps, strict=True):
        ratios = [
            theirs["step_ms"] / own["step_ms"] for own, theirs in zip(ours.rounds, peer.rounds, strict=True)
        ]
        print_row("", peer, spread(ratios), f"{gap:.0e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, help=f"any of {', '.join(MODELS)}")
    parser.add_argument("--peers", nargs="+", choices=(*PEERS, "compile"), default=PEERS)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--serve", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        serve(args.serve[0], args.models[0], args.serve[1], args.threads)
        return
    print("| model | by | ms | tpcc's speed-up (range) | losses differ by | peak RSS, MiB | first step, s |")
    print("| --- " * 7 + "|")
    for model in args.models:
        with tempfile.TemporaryDirectory() as folder:
            measure(args, model, folder)


if __name__ == "__main__":
    main()
