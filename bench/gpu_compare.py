#!/usr/bin/env python3
"""Time a bf16 training step on the GPU in tpcc, PyTorch eager and torch.compile, in interleaved rounds.

Prints Markdown: the ratios, and the time in each of tpcc's kernels.
"""

import argparse
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from peers.in_torch import make_step
from peers.serve import time_steps
from workloads import Workload, figures, prepare

ROUNDS, SEQUENCE = 3, 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tpcc", type=Path)
    parser.add_argument("workload", choices=["gpt2-124m", "llama-135m"])
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--rehearse", action="store_true", help="a tiny model, with PyTorch on the processor")
    args = parser.parse_args()
    dims = {"B": args.batch, "T": SEQUENCE}
    if args.rehearse:
        dims = {"B": 1, "T": 16, "L": 1, "V": 131, "D": 64, "H": 1, "F": 64}
        dims |= {"KV": 1} if args.workload == "llama-135m" else {"P": 16}
    device, steps = ("cpu", 1) if args.rehearse else ("cuda", 20)
    workload = Workload(args.workload, dims)
    tpcc = partial(figures, args.tpcc)
    how = [*workload.arguments, "--target", "cuda", "--autocast", "bf16", "--json"]

    start = time.perf_counter()
    plan = tpcc("inspect", *how)
    compile_seconds, peers = {"tpcc": time.perf_counter() - start}, {}
    with tempfile.TemporaryDirectory() as folder:
        [loss] = prepare(args.tpcc, workload, Path(folder), 1, "--target", "cuda", "--autocast", "bf16")
        for name, compiled in (("eager", False), ("torch.compile", True)):
            peers[name] = make_step(Path(folder), compiled, device, autocast=True)
            start = time.perf_counter()
            if not abs(peers[name]() - loss) < 0.02 * loss:
                raise SystemExit(f"the first loss of {name} is not tpcc's")
            compile_seconds[name] = time.perf_counter() - start
            peers[name]()

    times: dict[str, list[float]] = {name: [] for name in compile_seconds}
    for _ in range(ROUNDS):
        torch.cuda.empty_cache()
        times["tpcc"].append(tpcc("bench", *how, "--steps", steps)["step_ms"])
        for name, step in peers.items():
            times[name].append(time_steps(step, steps))

    print(f"B = {dims['B']}, T = {dims['T']}, bf16 autocast; PyTorch {torch.__version__} on {device}.")
    print(f"tpcc: {plan['launches']} launches, modelled at {plan['modelled_h100_ms']:.3g} ms on an H100.\n")
    print("| | step ms | tpcc's speed-up (range) | compile or first step s |\n| --- | --- | --- | --- |")
    for name, own in times.items():
        ratios = [theirs / ours for theirs, ours in zip(own, times["tpcc"], strict=True)]
        speed_up = f"{statistics.median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"| {name} | {statistics.median(own):.4g} | {speed_up} | {compile_seconds[name]:.1f} |")

    torch.cuda.empty_cache()
    print("\n| ms | launches | GFLOP/s | GB/s | kernel |\n| --- | --- | --- | --- | --- |")
    for k in tpcc("bench", *how, "--steps", steps, "--profile")["kernels"]:
        rates = f"{k['gflop_per_s']:.0f} | {k['gb_per_s']:.0f}"
        print(f"| {k['ms']:.3f} | {k['launches']} | {rates} | {k['kernel']} |")


if __name__ == "__main__":
    main()
