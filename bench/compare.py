#!/usr/bin/env python3
"""Time a training step in tpcc, PyTorch eager, torch.compile and JAX, in interleaved rounds. Prints Markdown.

All of them start from the same weights and batch, and must give the same losses before they are timed.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from workloads import ROOT, WORKLOADS, Workload, figures, prepare

ROUND_MS = 1500
LOSS_TOLERANCES = {"none": 1e-3, "bf16": 1e-2}  # by autocast
# The peers are fastest when the allocator keeps its memory, in huge pages.
TUNABLES = ("hugetlb=1", "mmap_max=0", "trim_threshold=17179869184", "arena_max=1")


class Peer:
    def __init__(
        self, name: str, folder: Path, steps: int, threads: int, stack: ExitStack, autocast: str = "none"
    ) -> None:
        cache = folder / f"cache-{name}"
        cache.mkdir()
        environment = os.environ | {
            "GLIBC_TUNABLES": ":".join(f"glibc.malloc.{setting}" for setting in TUNABLES),
            "TORCHINDUCTOR_CACHE_DIR": str(cache),
            "TMPDIR": str(cache),
            "JAX_PLATFORMS": "cpu",
            "OMP_NUM_THREADS": str(threads),
        }
        command = [sys.executable, "-m", "peers.serve", name, str(folder), str(steps), autocast]
        self.name, pipe = name, subprocess.PIPE
        self.process = stack.enter_context(
            subprocess.Popen(command, cwd=ROOT / "bench", env=environment, stdin=pipe, stdout=pipe, text=True)
        )
        self.first = self.answer()
        self.rounds: list[Any] = []

    def answer(self) -> Any:
        line = self.process.stdout.readline() if self.process.stdout else ""
        return json.loads(line) if line else sys.exit(f"{self.name} failed")

    def time(self, steps: int) -> None:
        print(steps, file=self.process.stdin, flush=True)
        self.rounds.append(self.answer())


def median(runs: list[Any], key: str) -> float:
    return float(statistics.median(run[key] for run in runs))


def spread(ratios: list[float]) -> str:
    return f"{statistics.median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})"


def loss_gap(ours: list[float], peer: Peer, autocast: str) -> float:
    gap = max(abs(a - b) / max(abs(b), 1) for a, b in zip(ours, peer.first["losses"], strict=True))
    if not gap <= LOSS_TOLERANCES[autocast]:
        sys.exit(f"tpcc's losses are {ours}, but those of {peer.name} are {peer.first['losses']}")
    return float(gap)


def measure(args: argparse.Namespace, name: str, workload: Workload, folder: Path) -> None:
    plan, start = folder / "model.plan", time.perf_counter()
    flags = ["--target", "cpu", "--autocast", args.autocast]
    command = [str(args.tpcc), "compile", *workload.arguments, *flags, "-o", str(plan)]
    cold = os.environ | {"TPCC_CACHE_DIR": str(folder / "cache")}
    subprocess.run(command, env=cold, check=True, capture_output=True)
    compile_seconds = time.perf_counter() - start
    losses = prepare(args.tpcc, workload, folder, workload.checked_steps, *flags)
    bench = [args.tpcc, "bench", plan, "--threads", args.threads, "--json", "--steps"]
    profile = figures(*bench, 1, "--profile", "--trace", folder / "trace.json")
    steps, ours = max(3, round(ROUND_MS / profile["step_ms"])), []
    with ExitStack() as stack:
        peers = [
            Peer(peer, folder, workload.checked_steps, args.threads, stack, args.autocast)
            for peer in workload.peers
            if peer != "jax" or args.autocast == "none"  # it has no autocast
        ]
        gaps = [loss_gap(losses, peer, args.autocast) for peer in peers]
        for _ in range(args.rounds):
            ours.append(figures(*bench, steps))
            for peer in peers:
                peer.time(min(steps, 2000))

    step_ms = median(ours, "step_ms")
    other_ms = sum(k["ms"] for k in profile["kernels"] if not k["kernel"].startswith(("matmul", "attention")))
    best_ms = min(median(peer.rounds, "step_ms") for peer in peers)
    ceilings = f"{profile['peak_gflop_per_s']:.0f} GFLOP/s, {profile['peak_gb_per_s']:.0f} GB/s"
    print(
        f"{name}: the ceilings were {ceilings}; tpcc ran at {median(ours, 'gflop_per_s'):.0f} GFLOP/s, "
        f"and outside matmuls and attention took {other_ms / best_ms:.1%} of the best peer's step",
        file=sys.stderr,
    )
    print(
        f"| {name} | tpcc | {step_ms:.4g} | | | {median(ours, 'peak_rss_mb'):.0f} | {compile_seconds:.1f} |"
    )
    for peer, gap in zip(peers, gaps, strict=True):
        ratios = [theirs["step_ms"] / own["step_ms"] for own, theirs in zip(ours, peer.rounds, strict=True)]
        print(
            f"| | {peer.name} | {median(peer.rounds, 'step_ms'):.4g} | {spread(ratios)} | {gap:.0e} | "
            f"{peer.rounds[-1]['peak_rss_mb']:.0f} | {peer.first['first_step_s']:.1f} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=WORKLOADS, help=f"any of {', '.join(WORKLOADS)}")
    parser.add_argument("--autocast", choices=LOSS_TOLERANCES, default="none")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--tpcc", type=Path, default=ROOT / "build" / "tpcc")
    args, processors = parser.parse_args(), sorted(os.sched_getaffinity(0))
    if set(args.workloads) - set(WORKLOADS) or args.rounds < 1 or not 1 <= args.threads <= len(processors):
        parser.error(
            f"name workloads among {', '.join(WORKLOADS)}, some rounds, and up to {len(processors)} threads"
        )
    os.sched_setaffinity(0, processors[: args.threads])  # XLA sizes its pool from this
    print(
        "| workload | run by | step ms | tpcc's speed-up (range) | losses differ by | RSS MiB | compile s |"
    )
    print("| --- " * 7 + "|")
    for name in args.workloads:
        with tempfile.TemporaryDirectory() as folder:
            measure(args, name, WORKLOADS[name], Path(folder))


if __name__ == "__main__":
    main()
