#!/usr/bin/env python3
"""Time attention under masks that are written in ordinary ops, against `"causal": true`. Prints Markdown.

A step is one attention, forward and backward, with all that its mask needs. Rounds are interleaved.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path
from typing import Any

from compare import spread
from workloads import ROOT, figures

Node = dict[str, Any]
STEPS = 3
LAGS: list[Node] = [{"out": "lag", "op": "Distances", "Length": "T"}]
CAUSAL: list[Node] = [*LAGS, {"out": "mask", "op": "ge", "in": ["lag", 0]}]
MASKS: dict[str, list[Node]] = {
    '`"causal": true`': [],
    "causal, in ops": CAUSAL,
    "a window of 256": [
        *CAUSAL,
        {"out": "near", "op": "lt", "in": ["lag", 256]},
        {"out": "mask", "op": "logical_and", "in": ["mask", "near"]},
    ],
    "eight equal documents": [
        *CAUSAL,
        # Nothing is proved through SameDocument's cumsum, so each step finds the blocks, as for data.
        {"out": "positions", "op": "arange", "end": "T/8"},
        {"out": "positions", "op": "expand", "in": ["positions"], "shape": [8, "T/8"]},
        {"out": "positions", "op": "reshape", "in": ["positions"], "shape": [1, "T"]},
        {"out": "same", "op": "SameDocument", "in": ["positions"]},
        {"out": "mask", "op": "logical_and", "in": ["mask", "same"]},
    ],
    "ALiBi": [
        *CAUSAL,
        {"out": "slopes", "op": "arange", "end": "H"},
        {"out": "slopes", "op": "pow", "in": [0.5, "slopes"]},
        {"out": "slopes", "op": "reshape", "in": ["slopes"], "shape": ["H", 1, 1]},
        {"out": "penalty", "op": "mul", "in": ["lag", "slopes"]},
        {"out": "bias", "op": "mul", "in": ["penalty", -0.01]},
        {"out": "mask", "op": "where", "in": ["mask", "bias", -1e30]},
    ],
}


def model_with(mask: list[Node], args: argparse.Namespace) -> dict[str, Any]:
    attention = {"in": ["q", "k", "v", "mask"]} if mask else {"in": ["q", "k", "v"], "causal": True}
    return {
        "tpcc": 1,
        "include": ["std/masks"],
        "dims": {"T": args.length, "H": args.heads},
        "params": {name: {"shape": [1, "H", "T", args.size], "init": {"normal": 1}} for name in "qkv"},
        "nodes": [
            *mask,
            {"out": "y", "op": "attention", **attention},
            {"out": "loss", "op": "mean", "in": ["y"]},
        ],
        "loss": "loss",
        "train": {"optimizer": "sgd"},
    }


def step_ms(tpcc: Path, model: Path) -> float:
    return float(figures(tpcc, "bench", model, "--steps", STEPS, "--json")["step_ms"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"length": 8192, "heads": 4, "size": 64, "rounds": 7}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--tpcc", type=Path, default=ROOT / "build" / "tpcc")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        models = {name: Path(folder) / f"{i}.json" for i, name in enumerate(MASKS)}
        for name, path in models.items():
            path.write_text(json.dumps(model_with(MASKS[name], args)))
        rounds = [[step_ms(args.tpcc, path) for path in models.values()] for _ in range(args.rounds)]
        print("| mask | step ms | over causal's (range) | planned MiB |\n| --- | --- | --- | --- |")
        for i, (name, path) in enumerate(models.items()):
            median, ratios = (
                statistics.median(times[i] for times in rounds),
                [times[i] / times[0] for times in rounds],
            )
            planned = figures(args.tpcc, "inspect", path, "--json")["peak_bytes"] / 2**20
            print(f"| {name} | {median:.0f} | {spread(ratios)} | {planned:.1f} |")


if __name__ == "__main__":
    main()
