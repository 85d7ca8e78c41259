#!/usr/bin/env python3
"""Time greedy decoding of one prompt beside transformers' `generate`, in interleaved rounds, in f32."""

import argparse
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "python"))
from compare_transformers import TPCC, Setup, greedy_tokens, load_model
from tpcc.hub import locate

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"]
PROMPT = torch.arange(1000, 1016)


def read_bandwidth() -> float:
    """Bytes a second at which all threads sum a tensor that no cache holds, at best."""
    data, times = torch.ones(1 << 28), []
    for _ in range(5):
        start = time.perf_counter()
        data.sum()
        times.append(time.perf_counter() - start)
    return data.nbytes / min(times)


def measure(name: str, tokens: int, rounds: int, scratch: Path) -> str:
    weights = locate(name)
    setup, model = Setup(TPCC, weights, scratch, {}), load_model(weights)
    flags = [
        f"--tokens={PROMPT.tolist()}",
        "--max-tokens",
        tokens,
        "--stop",
        "none",
        "--json",
        "--target",
        "cpu",
    ]
    weight_bytes = sum(p.nbytes for key, p in model.named_parameters() if "wpe" not in key)
    greedy_tokens(model, PROMPT, 4)
    ours, ratios, shares = [], [], []
    for _ in range(rounds):
        report = json.loads(setup.call("generate", weights, *flags))
        start = time.perf_counter()
        if greedy_tokens(model, PROMPT, tokens) != report["completions"][0]["tokens"]:
            sys.exit(f"{name}: the two chose different tokens")
        ratios.append((time.perf_counter() - start) / report["seconds"])
        ours.append(tokens / report["seconds"])
        shares.append(weight_bytes * ours[-1] / read_bandwidth())
    rate, ratio = statistics.median(ours), statistics.median(ratios)
    speed = f"{rate:.1f} | {ratio:.2f}× ({min(ratios):.2f} to {max(ratios):.2f})"
    return f"| {name} | {speed} | {weight_bytes * rate / 1e9:.1f} | {statistics.median(shares):.0%} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    print("| model | tokens/s | over transformers (range) | GB/s of weights | of the bandwidth |")
    print("| --- | --- | --- | --- | --- |")
    for name in args.models:
        with tempfile.TemporaryDirectory() as scratch:
            print(measure(name, args.tokens, args.rounds, Path(scratch)), flush=True)


if __name__ == "__main__":
    main()
