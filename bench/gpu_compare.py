#!/usr/bin/env python3
"""Time a bf16 training step on the GPU in tpcc, PyTorch eager and torch.compile, in interleaved rounds.

Prints Markdown: the ratios, and the time in each of tpcc's kernels.
"""

import argparse
import statistics
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from compare import ROOT, figures
from eager import TRANSFORMERS, make_step, time_steps

ROUNDS, SEQUENCE = 3, 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tpcc", type=Path)
    parser.add_argument("workload", choices=["gpt2-124m", "llama-135m"])
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--rehearse", action="store_true", help="a tiny model, with PyTorch on the processor")
    args = parser.parse_args()
    cfg = replace(TRANSFORMERS[args.workload], batch=args.batch, seq=SEQUENCE)
    if args.rehearse:
        cfg = replace(
            cfg, batch=1, seq=16, layers=1, vocab=131, dim=64, heads=1, kv_heads=1, ffn=64, positions=16
        )
    device, steps = ("cpu", 1) if args.rehearse else ("cuda", 20)
    dims = {
        "B": cfg.batch,
        "T": cfg.seq,
        "L": cfg.layers,
        "V": cfg.vocab,
        "D": cfg.dim,
        "H": cfg.heads,
        "F": cfg.ffn,
    }
    dims |= {"KV": cfg.kv_heads} if cfg.llama else {"P": cfg.positions}
    model = [
        ROOT / "models" / f"{args.workload}.json",
        *(f"-D{name}={value}" for name, value in dims.items()),
    ]
    tpcc = partial(figures, args.tpcc)
    how = [*model, "--target", "cuda", "--autocast", "bf16", "--json"]

    start = time.perf_counter()
    plan = tpcc("inspect", *how)
    compile_seconds, peers = {"tpcc": time.perf_counter() - start}, {}
    for name, compiled in (("eager", False), ("torch.compile", True)):
        peers[name], parameters = make_step(cfg, device, autocast=True, compiled=compiled)
        if parameters != plan["parameters"]:
            sys.exit("the two models differ in size")
        start = time.perf_counter()
        peers[name]()
        compile_seconds[name] = time.perf_counter() - start

    times: dict[str, list[float]] = {name: [] for name in compile_seconds}
    for _ in range(ROUNDS):
        torch.cuda.empty_cache()
        times["tpcc"].append(tpcc("bench", *how, "--steps", steps)["step_ms"])
        for name, step in peers.items():
            times[name].append(time_steps(step, steps))

    print(f"B = {cfg.batch}, T = {cfg.seq}, bf16 autocast; PyTorch {torch.__version__} on {device}.")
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
