#!/usr/bin/env python3
"""Time tpcc beside PyTorch eager in interleaved rounds, and print a Markdown table of the ratios."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
WORKLOADS = ["mlp", "gpt-mini", "gpt2-124m", "llama-135m"]
COLUMNS = [
    "workload",
    "tpcc ms",
    "eager ms",
    "speed-up (range)",
    "planned MiB",
    "tpcc MiB",
    "eager MiB",
    "compile s",
]


def figures(*command: object) -> Any:
    return json.loads(
        subprocess.run([str(word) for word in command], check=True, stdout=subprocess.PIPE).stdout
    )


def median(runs: list[Any], key: str) -> float:
    return float(statistics.median(run[key] for run in runs))


def measure(tpcc: Path, workload: str, rounds: int, threads: int, scratch: Path) -> list[str]:
    plan, start = scratch / "model.plan", time.perf_counter()
    cold = os.environ | {"TPCC_CACHE_DIR": str(scratch / "cache")}
    command = [tpcc, "compile", ROOT / "models" / f"{workload}.json", "--target", "cpu", "-o", plan]
    subprocess.run([str(word) for word in command], env=cold, check=True)
    compile_seconds = time.perf_counter() - start

    ours, theirs = [], []
    for _ in range(rounds):
        ours.append(figures(tpcc, "bench", plan, "--threads", threads, "--json"))
        theirs.append(figures(sys.executable, ROOT / "bench" / "eager.py", workload, "--threads", threads))
    if figures(tpcc, "inspect", plan, "--json")["parameters"] != theirs[0]["parameters"]:
        sys.exit(f"{workload}: the two models differ in size")
    ratios = [peer["step_ms"] / own["step_ms"] for own, peer in zip(ours, theirs, strict=True)]
    return [
        workload,
        f"{median(ours, 'step_ms'):.4g}",
        f"{median(theirs, 'step_ms'):.4g}",
        f"{statistics.median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})",
        f"{ours[0]['peak_bytes'] / 2**20:.1f}",
        f"{median(ours, 'peak_rss_mb'):.1f}",
        f"{median(theirs, 'peak_rss_mb'):.0f}",
        f"{compile_seconds:.1f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=WORKLOADS, help=f"any of {', '.join(WORKLOADS)}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--tpcc", type=Path, default=ROOT / "build" / "tpcc")
    args = parser.parse_args()
    if set(args.workloads) - set(WORKLOADS) or args.rounds < 1:
        parser.error(f"name workloads among {', '.join(WORKLOADS)}, and at least one round")
    rows = [COLUMNS, ["---"] * len(COLUMNS)]
    for workload in args.workloads:
        with tempfile.TemporaryDirectory() as scratch:
            rows.append(measure(args.tpcc, workload, args.rounds, args.threads, Path(scratch)))
    for row in rows:
        print("|", " | ".join(row), "|")


if __name__ == "__main__":
    main()
