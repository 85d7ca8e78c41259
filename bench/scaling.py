#!/usr/bin/env python3
"""Measure how compile time, start-up, memory and the division of work scale. Prints Markdown."""

import argparse
import math
import os
import re
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from safetensors.numpy import save_file
from workloads import ROOT, WORKLOADS, Workload, figures, random_batch, run

MANY_THREADS = 64


def seconds(*command: object) -> float:
    start = time.perf_counter()
    subprocess.run([str(word) for word in command], check=True, capture_output=True)
    return time.perf_counter() - start


def compile_times(tpcc: Path, folder: Path) -> None:
    print("| model | layers | cold compile s | from the cache s |\n| --- | --- | --- | --- |")
    for model, layers in (("gpt2-124m", 12), ("gpt2-124m", 120), ("llama-135m", 30), ("llama-135m", 300)):
        os.environ["TPCC_CACHE_DIR"] = tempfile.mkdtemp(dir=folder)
        command = [tpcc, "compile", *Workload(model, {"L": layers}).arguments, "-o", folder / "model.plan"]
        cold, *cached = (seconds(*command, "--target", "cpu") for _ in range(6))
        print(f"| {model} | {layers} | {cold:.2f} | {statistics.median(cached):.3f} |")


def start_up(tpcc: Path, folder: Path) -> None:
    plan, inputs = folder / "mlp.plan", folder / "batch.safetensors"
    run(tpcc, "compile", WORKLOADS["mlp"].path, "--target", "cpu", "-o", plan)
    save_file(random_batch(WORKLOADS["mlp"]), inputs)
    times = [seconds(tpcc, "run", plan, "--inputs", inputs, "-o", folder / "out") for _ in range(21)]
    print(
        f"\n`tpcc run` on a plan of mlp takes {1e3 * statistics.median(times):.1f} ms from start to exit.\n"
    )


def arena_sizes(tpcc: Path) -> None:
    print("| model | arena | most alive at once |\n| --- | --- | --- |")
    longer = {f"llama-135m, T = {t}": Workload("llama-135m", {"T": t}) for t in (512, 5120)}
    for name, workload in (WORKLOADS | longer).items():
        text = run(tpcc, "inspect", *workload.arguments, "--target", "cpu", "--memory").decode()
        [(arena, alive)] = re.findall(r"The arena has (\S+ \w+)\. At launch \d+, (\S+ \w+)", text)
        print(f"| {name} | {arena} | {alive} |")


def division(tpcc: Path, folder: Path) -> None:
    """The model shares each kernel's measured time among its pieces. It ignores memory bandwidth."""
    print(f"\n| model | step on {MANY_THREADS} threads over 2 | modelled speed-up on {MANY_THREADS} cores |")
    print("| --- | --- | --- |")
    for name in ("gpt2-124m", "llama-135m"):
        bench = [tpcc, "bench", WORKLOADS[name].path, "--target", "cpu", "--json", "--steps", 2, "--threads"]
        few = figures(*bench, 2, "--profile", "--trace", folder / "trace.json")
        many = figures(*bench, MANY_THREADS)
        shared = sum(k["ms"] * math.ceil(k["pieces"] / MANY_THREADS) / k["pieces"] for k in few["kernels"])
        whole = sum(k["ms"] for k in few["kernels"])
        print(f"| {name} | {many['step_ms'] / few['step_ms']:.2f}× | {whole / shared:.0f}× |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tpcc", type=Path, default=ROOT / "build" / "tpcc")
    tpcc = parser.parse_args().tpcc
    with tempfile.TemporaryDirectory() as name:
        compile_times(tpcc, Path(name))
        start_up(tpcc, Path(name))
        arena_sizes(tpcc)
        division(tpcc, Path(name))


if __name__ == "__main__":
    main()
