#!/usr/bin/env python3
"""Time a LoRA step beside peft's, in interleaved rounds. Prints Markdown.

Every linear layer but the head is adapted. Both start from the same adapters and must give the same losses.
On a processor with no bf16 instructions, PyTorch takes minutes for a bf16 step, so use --autocast none there.
"""

import argparse
import json
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from compare import Peer, loss_gap, median, spread
from safetensors.numpy import save_file
from workloads import ROOT, figures, run

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "python"))
from tpcc.hub import locate

LAYERS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
CHECKED_STEPS, TIMED_STEPS = 3, 3


def prepare(args: argparse.Namespace, folder: Path) -> tuple[list[object], list[float]]:
    """Writes what peft needs into the folder. Returns tpcc's arguments, and its first losses."""
    base = str(locate(args.model))
    run(args.tpcc, "import", base, "-o", folder / "model.json")
    lora = {"base": base, "r": args.rank, "lora_alpha": 2 * args.rank, "target_modules": LAYERS}
    (folder / "lora.json").write_text(json.dumps(lora))
    ids = np.random.default_rng(0).integers(1000, size=(2, args.batch, args.length), dtype=np.int32)
    save_file({"input_ids": ids[0], "targets": ids[1]}, folder / "batch.safetensors")
    step: list[object] = [folder / "model.json", f"-DB={args.batch}", f"-DT={args.length}"]
    step += [*(f"--lora={layer}" for layer in LAYERS), "--lora-rank", args.rank, "--threads", args.threads]
    step += ["--target", "cpu", "--autocast", args.autocast, "--quantize", "bf16"]
    train = [args.tpcc, "train", *step, "--weights", base, "--data", folder / "batch.safetensors", "--quiet"]
    run(*train, "--steps", 0, "-o", folder / "first")
    run(*train, "--steps", CHECKED_STEPS, "--log", folder / "log.jsonl", "-o", folder / "later")
    return step, [json.loads(line)["loss"] for line in (folder / "log.jsonl").read_text().splitlines()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--peers", nargs="+", choices=["peft", "peft-compile"], default=["peft", "peft-compile"]
    )
    for name, default in {"rank": 16, "batch": 4, "length": 256, "rounds": 5, "threads": 2}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--autocast", choices=["bf16", "none"], default="bf16")
    parser.add_argument("--tpcc", type=Path, default=ROOT / "build" / "tpcc")
    args = parser.parse_args()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        step, losses = prepare(args, folder)
        peers = [Peer(name, folder, CHECKED_STEPS, args.threads, stack, args.autocast) for name in args.peers]
        gaps = [loss_gap(losses, peer, args.autocast) for peer in peers]
        ours: list[Any] = []
        for _ in range(args.rounds):
            ours.append(figures(args.tpcc, "bench", *step, "--json", "--steps", TIMED_STEPS))
            for peer in peers:
                peer.time(TIMED_STEPS)

    print(
        "| run by | step ms | tpcc's speed-up (range) | losses differ by | RSS MiB |\n" + "| --- " * 5 + "|"
    )
    print(f"| tpcc | {median(ours, 'step_ms'):.0f} | | | {median(ours, 'peak_rss_mb'):.0f} |")
    for peer, gap in zip(peers, gaps, strict=True):
        ratios = [theirs["step_ms"] / own["step_ms"] for own, theirs in zip(ours, peer.rounds, strict=True)]
        print(
            f"| {peer.name} | {median(peer.rounds, 'step_ms'):.0f} | {spread(ratios)} | {gap:.0e} | "
            f"{peer.rounds[-1]['peak_rss_mb']:.0f} |"
        )


if __name__ == "__main__":
    main()
