#!/usr/bin/env python3
"""Time training steps of a mixture of experts and of a Qwen3.5-shaped hybrid. Prints Markdown.

Each is set beside transformers, from the same weights and batch and in interleaved rounds. The mixture is
also set beside a dense model of the same active weights, and the hybrid beside itself at other lengths.
"""

import argparse
import copy
import importlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import tpcc
import transformers
from compare import TUNABLES, spread
from peers.serve import time_steps
from workloads import ROOT

Step = Callable[[], float]

TPCC = ROOT / "build" / "tpcc"
VOCABULARY, LR, LOSS_TOLERANCE, TIMED_STEPS = 4096, 2e-5, 1e-3, 3
COMMON = {"vocab_size": VOCABULARY, "hidden_size": 512, "num_hidden_layers": 4, "use_cache": False}
ATTENTION = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 64}
MIXTURE = ATTENTION | {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 384}
DENSE = ATTENTION | {"intermediate_size": 4 * 384}
# Qwen3.5-0.8B's proportions and head sizes, at half its width.
HYBRID = {
    "intermediate_size": 1792,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "linear_num_key_heads": 8,
    "linear_num_value_heads": 8,
}
LENGTHS = (1024, 4096, 16384)


class Trial:
    """A random model, and a batch for it."""

    def __init__(self, stack: ExitStack, kind: str, rows: int, length: int, **settings: Any) -> None:
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(kind, **COMMON | settings)
        self.stack, self.module = stack, transformers.AutoModelForCausalLM.from_config(config)
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.module.save_pretrained(self.folder)
        self.graph = self.folder / "graph.json"
        subprocess.run([TPCC, "import", self.folder, "-o", self.graph], check=True, capture_output=True)
        ids, targets = torch.randint(VOCABULARY, (2, rows, length))
        self.batch, self.dims = {"input_ids": ids, "targets": targets}, {"B": rows, "T": length}

    def in_tpcc(self) -> Step:
        compiled = tpcc.compile(self.graph, weights=self.folder, target="cpu", dims=self.dims)
        model = self.stack.enter_context(compiled)
        return lambda: float(model.step(self.batch)["loss"])

    def in_transformers(self, experts: str | None = None, compiled: bool = False) -> Step:
        module = copy.deepcopy(self.module)
        if experts:
            module.set_experts_implementation(experts)
        optimizer = torch.optim.AdamW(module.parameters(), LR, fused=True)
        forward = torch.compile(module) if compiled else module

        def step() -> float:
            logits = forward(self.batch["input_ids"]).logits
            loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), self.batch["targets"].flatten())
            loss.backward()
            torch.nn.utils.clip_grad_norm_(module.parameters(), 1.0, foreach=True)
            optimizer.step()
            optimizer.zero_grad()
            return float(loss.item())

        return step

    def outside_optimizer_ms(self) -> float:
        """By the profile. The gradients' norm counts as outside."""
        flags = [f"-D{name}={size}" for name, size in self.dims.items()]
        command: list[Any] = [
            TPCC,
            "bench",
            self.graph,
            *flags,
            "--target",
            "cpu",
            "--steps",
            "3",
            "--profile",
            "--json",
        ]
        report = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
        return float(sum(kernel["ms"] for kernel in report["kernels"]) - report["update_ms"])


def compare(title: str, ours: Step, peers: dict[str, Step], rounds: int) -> None:
    first = ours()
    for name, peer in peers.items():
        if not abs(peer() / first - 1) <= LOSS_TOLERANCE:
            sys.exit(f"the first loss of {name} is not tpcc's, {first}")
    times = [[time_steps(step, TIMED_STEPS) for step in (ours, *peers.values())] for _ in range(rounds)]
    own, *theirs = zip(*times, strict=True)
    print("| model | run by | step ms | tpcc's speed-up (range) |\n" + "| --- " * 4 + "|")
    print(f"| {title} | tpcc | {statistics.median(own):.0f} | |")
    for name, column in zip(peers, theirs, strict=True):
        ratios = [peer / mine for mine, peer in zip(own, column, strict=True)]
        print(f"| | {name} | {statistics.median(column):.0f} | {spread(ratios)} |", flush=True)


def mixture(rounds: int) -> None:
    with ExitStack() as stack:
        sparse, dense = Trial(stack, "qwen3_moe", 8, 256, **MIXTURE), Trial(stack, "qwen3", 8, 256, **DENSE)
        peers = {
            "eager experts": sparse.in_transformers("eager"),
            "grouped_mm": sparse.in_transformers("grouped_mm"),
            "grouped_mm, torch.compile": sparse.in_transformers("grouped_mm", compiled=True),
        }
        compare("32 experts, 4 chosen", sparse.in_tpcc(), peers, rounds)
        ratios = [sparse.outside_optimizer_ms() / dense.outside_optimizer_ms() for _ in range(rounds)]
        print(f"\nOutside the optimizer, over a dense model of the same active weights: {spread(ratios)}\n")


def hybrid(rounds: int) -> None:
    # Inductor unrolls the delta rule's loops for minutes, into C++ that does not compile, so it has the rest.
    source: Any = importlib.import_module("transformers.models.qwen3_5.modeling_qwen3_5")
    source.torch_chunk_gated_delta_rule = torch.compiler.disable(source.torch_chunk_gated_delta_rule)
    with ExitStack() as stack:
        trial = Trial(stack, "qwen3_5_text", 2, 1024, **HYBRID)
        peers = {"eager": trial.in_transformers(), "torch.compile": trial.in_transformers(compiled=True)}
        compare("Qwen3.5's shape", trial.in_tpcc(), peers, rounds)


def lengths(rounds: int) -> None:
    print("\n| layers | " + " | ".join(f"µs a token at {length}" for length in LENGTHS) + " |")
    print("| --- " * (1 + len(LENGTHS)) + "|")
    for title, settings in (("recurrent only", {"full_attention_interval": 5}), ("one in four attends", {})):
        with ExitStack() as stack:
            steps = [Trial(stack, "qwen3_5_text", 1, n, **HYBRID | settings).in_tpcc() for n in LENGTHS]
            times = [[time_steps(step, 1) for step in steps] for _ in range(rounds + 1)][1:]
        medians = [statistics.median(column) for column in zip(*times, strict=True)]
        print(
            f"| {title} | "
            + " | ".join(f"{1e3 * t / n:.0f}" for t, n in zip(medians, LENGTHS, strict=True))
            + " |"
        )


def main() -> None:
    parts = {part.__name__: part for part in (mixture, hybrid, lengths)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=parts, help=f"any of {', '.join(parts)}")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if "GLIBC_TUNABLES" not in os.environ:  # which are read only when a process starts
        tunables = ":".join(f"glibc.malloc.{setting}" for setting in TUNABLES)
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | {"GLIBC_TUNABLES": tunables})
    transformers.logging.disable_progress_bar()
    for name in args.parts:
        parts[name](args.rounds)


if __name__ == "__main__":
    main()
