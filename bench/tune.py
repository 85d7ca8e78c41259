#!/usr/bin/env python3
"""Time an epoch of `tpcc tune` with LoRA beside TRL with peft, in interleaved rounds. Prints Markdown.

The conversations are stretches of the manual, of mixed lengths. TRL's first round tries each of its ways to
batch, and later rounds only the fastest. tpcc's time is that of its whole command, and TRL's that of its
training loop. On a processor with no bf16 instructions, use --type float32.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

from compare import median, spread
from workloads import ROOT

sys.path.insert(0, str(ROOT / "python"))
from tpcc.hub import locate  # noqa: E402

BATCHINGS = ["padded", "by-length", "one-by-one", "padding-free"]


def write_conversations(path: Path, count: int) -> None:
    """A prompt has a median of 30 words, and a reply of 60. A few are ten times as long."""
    words = (ROOT / "docs" / "models.md").read_text().split()
    chance = random.Random(0)

    def turn(role: str, usual_words: int) -> list[dict[str, str]]:
        length = min(round(usual_words * chance.lognormvariate(0, 0.9)) + 1, 10 * usual_words)
        first = chance.randrange(len(words) - length)
        return [{"role": role, "content": " ".join(words[first : first + length])}]

    rows = ({"prompt": turn("user", 30), "completion": turn("assistant", 60)} for _ in range(count))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def measure(command: list[object], environment: dict[str, str]) -> dict[str, Any]:
    """Its seconds and peak memory, unless it prints its own."""
    start = time.perf_counter()
    words = [sys.executable, "-W", "ignore", *map(str, command)]
    with subprocess.Popen(
        words, cwd=ROOT / "bench", env=os.environ | environment, stdout=subprocess.PIPE
    ) as process:
        printed = process.stdout.read() if process.stdout else b""
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{words} failed")
    own: dict[str, Any] = json.loads(printed or "{}")
    return {"seconds": time.perf_counter() - start, "mib": usage.ru_maxrss / 1024} | own


def run_tpcc(args: argparse.Namespace, model: Path, folder: Path) -> dict[str, Any]:
    command: list[object] = [
        "-m",
        "tpcc",
        "tune",
        model,
        "--data",
        folder / "rows.jsonl",
        "--lora",
        "all-linear",
    ]
    command += [
        "--lora-rank",
        args.rank,
        "--batch-size",
        args.batch,
        "--epochs",
        1,
        "--lr",
        4e-4,
        "--warmup",
        0,
    ]
    command += [
        "--schedule",
        "constant",
        "--target",
        "cpu",
        "--quiet",
        "--overwrite",
        "--log",
        folder / "log",
    ]
    environment = {"PYTHONPATH": str(ROOT / "python"), "TPCC_CACHE_DIR": str(folder / "cache")}
    figures = measure([*command, "-o", folder / "run"], environment)
    return figures | {"loss": json.loads((folder / "log").read_text().splitlines()[-1])["epoch_loss"]}


def run_trl(args: argparse.Namespace, model: Path, folder: Path, batching: str) -> dict[str, Any]:
    command = ["-m", "peers.in_trl", model, folder / "rows.jsonl", args.batch, args.rank, args.type, batching]
    return measure(command, {})  # an allocator that keeps its memory runs out of it on changing shapes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--batchings", nargs="+", choices=BATCHINGS, default=BATCHINGS)
    parser.add_argument("--type", choices=["bfloat16", "float32"], default="bfloat16", help="TRL's")
    for name, default in {"conversations": 64, "batch": 8, "rank": 16, "rounds": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    model = locate(args.model)
    ours: list[Any] = []
    theirs: dict[str, list[Any]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        folder, batchings = Path(scratch), args.batchings
        write_conversations(folder / "rows.jsonl", args.conversations)
        cold = run_tpcc(args, model, folder)
        for _ in range(args.rounds):
            ours.append(run_tpcc(args, model, folder))
            for batching in batchings:
                theirs[batching].append(run_trl(args, model, folder, batching))
            batchings = [min(batchings, key=lambda batching: median(theirs[batching], "seconds"))]

    print("| run by | seconds | tpcc's speed-up (range) | mean loss | RSS MiB |\n" + "| --- " * 5 + "|")
    rows = {"tpcc": ours, "tpcc, from an empty cache": [cold]} | {
        f"TRL, {name}": runs for name, runs in theirs.items()
    }
    for name, runs in rows.items():
        ratios = [other["seconds"] / own["seconds"] for own, other in zip(ours, runs, strict=False)]
        speed_up = spread(ratios) if name.startswith("TRL") else ""
        print(
            f"| {name} | {median(runs, 'seconds'):.1f} | {speed_up} | "
            f"{median(runs, 'loss'):.3f} | {median(runs, 'mib'):,.0f} |"
        )


if __name__ == "__main__":
    main()
