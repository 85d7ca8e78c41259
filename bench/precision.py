#!/usr/bin/env python3
"""Hold autocast against f32 on gpt-mini: interleaved step times, memory, and the loss after training."""

import argparse
import json
import statistics
import subprocess
import tempfile
from pathlib import Path

from workloads import ROOT, figures

MODEL = ROOT / "models" / "gpt-mini.json"
TYPES = ["none", "bf16", "f16", "fp8"]
LAST_STEPS = 20  # averaged, since one batch's loss is noisy


def final_loss(tpcc: Path, autocast: str, text: Path, steps: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder) / "log.jsonl"
        flags = [
            "--autocast",
            autocast,
            "--data",
            text,
            "--steps",
            steps,
            "--log",
            log,
            "--quiet",
            "-o",
            folder,
        ]
        subprocess.run([str(word) for word in [tpcc, "train", MODEL, "--target", "cpu", *flags]], check=True)
        return float(
            statistics.mean(json.loads(line)["loss"] for line in log.read_text().splitlines()[-LAST_STEPS:])
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--text", type=Path, default=Path("/usr/share/common-licenses/GPL-3"))
    parser.add_argument("--tpcc", type=Path, default=ROOT / "build" / "tpcc")
    args = parser.parse_args()
    times: dict[str, list[float]] = {autocast: [] for autocast in TYPES}
    for _ in range(args.rounds):
        for autocast in TYPES:
            times[autocast].append(
                figures(
                    args.tpcc,
                    "bench",
                    MODEL,
                    "--target",
                    "cpu",
                    "--autocast",
                    autocast,
                    "--steps",
                    10,
                    "--json",
                )["step_ms"]
            )

    print("| autocast | step time over f32's (quartiles) | arena MiB | loss |\n| --- | --- | --- | --- |")
    for autocast in TYPES:
        low, middle, high = statistics.quantiles(
            own / wide for own, wide in zip(times[autocast], times["none"], strict=True)
        )
        arena = (
            figures(args.tpcc, "inspect", MODEL, "--target", "cpu", "--autocast", autocast, "--json")[
                "arena_bytes"
            ]
            / 2**20
        )
        loss = final_loss(args.tpcc, autocast, args.text, args.steps)
        print(
            f"| {autocast} | {middle:.2f}× ({low:.2f} to {high:.2f}) | {arena:.1f} | {loss:.4f} |", flush=True
        )


if __name__ == "__main__":
    main()
