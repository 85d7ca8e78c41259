#!/usr/bin/env python3
"""Measure what sharding costs on this machine: agreement with one rank, memory, and throughput."""

import argparse
import json
import statistics
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file
from workloads import ROOT, figures

TPCC = ROOT / "build" / "tpcc"
OPT = ROOT / "models" / "opt-125m-postnorm.json"
# The last is a control: one rank that rounds differently.
MESHES = [
    "--fsdp 2",
    "--fsdp 4",
    "--tp 2",
    "--tp 4",
    "--fsdp 2 --tp 2",
    "--cp 2",
    "--pp 2",
    "--target cpu:sse2",
]


def tpcc(*words: object) -> None:
    subprocess.run([str(word) for word in (TPCC, words[0], "--target", "cpu", *words[1:])], check=True)


def write_tokens(path: Path, rows: int, length: int) -> Path:
    tokens = np.random.default_rng(length).integers(0, 50257, (2, rows, length), dtype=np.int32)
    save_file({"input_ids": tokens[0], "targets": tokens[1]}, path)
    return path


def losses(mesh: str, rows: int, scratch: Path) -> NDArray[np.float64]:
    data, log = write_tokens(scratch / "data.safetensors", rows, 16), scratch / "log.jsonl"
    training = ["--data", data, "--steps", 10, "--log", log, "--quiet", "--overwrite", "-o", scratch / "run"]
    tpcc("train", OPT, *training, *mesh.split())
    return np.array([json.loads(line)["loss"] for line in log.read_text().splitlines()])


def results(mesh: str, scratch: Path) -> list[NDArray[np.float64]]:
    """The logits at three lengths, and ten losses on fresh rows and on eight repeated ones."""
    found = []
    for length in (5, 10, 15):
        inputs = write_tokens(scratch / "in.safetensors", 4, length)
        tpcc("run", OPT, "--inputs", inputs, "-o", scratch / "out.safetensors", *mesh.split())
        found.append(load_file(scratch / "out.safetensors")["logits"].astype(np.float64))
    return [*found, losses(mesh, 40, scratch), losses(mesh, 8, scratch)]


def peak_memory(mesh: str) -> float:
    return float(
        figures(TPCC, "bench", OPT, "--target", "cpu", "--steps", 2, "--json", *mesh.split())["peak_rss_mb"]
    )


def report_agreement() -> None:
    print("| mesh | worst logits | losses | on repeated rows | peak RSS |\n| --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as scratch:
        alone, memory = results("", Path(scratch)), peak_memory("")
        for mesh in MESHES:
            pairs = zip(results(mesh, Path(scratch)), alone, strict=True)
            errors = [np.linalg.norm(got - want) / np.linalg.norm(want) for got, want in pairs]
            share = peak_memory(mesh) / memory
            shown = " | ".join(f"{error:.1e}" for error in (np.max(errors[:-2]), *errors[-2:]))
            print(f"| `{mesh}` | {shown} | {share:.2f} |", flush=True)


def report_throughput(rounds: int) -> None:
    def step_ms(flags: str) -> float:
        model = ROOT / "models" / "gpt2-124m.json"
        words = ["--target", "cpu", "-DB=8", "-DT=256", "--steps", "3", "--json", *flags.split()]
        return float(figures(TPCC, "bench", model, *words)["step_ms"])

    ratios: dict[str, list[float]] = {
        "--fsdp 2": [],
        "--fsdp 2 --keep-gathered": [],
        "--tp 2": [],
        "--dp 2": [],
        "--cp 2": [],
        "--pp 2 --micro-batches 8": [],
    }
    for _ in range(rounds):
        alone = step_ms("--threads 2")
        for mesh, seen in ratios.items():
            seen.append(alone / step_ms(f"{mesh} --threads 1"))
    print("| mesh | throughput (range) |\n| --- | --- |")
    for mesh, seen in ratios.items():
        print(f"| `{mesh}` | {statistics.median(seen):.2f} ({min(seen):.2f} to {max(seen):.2f}) |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["agreement", "throughput"])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if args.what == "agreement":
        report_agreement()
    else:
        report_throughput(args.rounds)


if __name__ == "__main__":
    main()
