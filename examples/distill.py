#!/usr/bin/env python3
"""Distil the pretrained distilgpt2 into a small RetNet. tpcc writes the teacher's targets and trains.

It then measures the KL from the teacher on held-out text, beside two baselines: the same run on the text's
labels alone (alpha = 1), and a unigram model. The KL is measured three ways:

  plain       over the whole vocabulary
  as trained  at temperature 2, over the teacher's top 128 tokens and one bucket for the rest
  softened    at temperature 2, over the whole vocabulary

Exits 1 unless distillation beats both baselines on the first two. The third is mostly about how the rest is
spread, which top-K targets do not teach.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import snapshot_download
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file

ROOT = Path(__file__).resolve().parent.parent
TPCC = ROOT / "build" / "tpcc"
LICENSES = Path("/usr/share/common-licenses")  # English prose that every Debian or Ubuntu machine has
DEFAULT_TEXTS = [
    LICENSES / name for name in ("GPL-3", "GFDL-1.3", "Apache-2.0", "MPL-2.0", "Artistic", "CC0-1.0")
]
WINDOW, VOCABULARY, TEMPERATURE, TOP = 64, 50257, 2, 128
MEASURES = ["plain", "as trained", "softened"]
HELD_OUT_EVERY, MOST_HELD_OUT = 12, 32  # windows
STUDENT = [
    ROOT / "models" / "retnet-350m.json",
    f"-DV={VOCABULARY}",
    "-DD=64",
    "-DH=2",
    "-DL=2",
    "-DB=4",
    "-Ddistill=1",
]
TARGETS = ["teacher_indices", "teacher_logprobs", "teacher_other"]

Array = NDArray[Any]


def call(*command: object) -> None:
    subprocess.run([str(word) for word in command], check=True)


def write_teacher(weights: Path, path: Path) -> None:
    """The imported model, with one more node that turns its logits into targets."""
    call(TPCC, "import", weights, "-o", path)
    model = json.loads(path.read_text())
    model["include"].append("std/distill")
    model["nodes"].append({"out": TARGETS, "op": "TopKTargets", "in": ["logits"], "temperature": TEMPERATURE})
    path.write_text(json.dumps(model, indent=1))


def split_windows(tokens: Array) -> dict[str, dict[str, Array]]:
    count = (len(tokens) - 1) // WINDOW
    if count < HELD_OUT_EVERY:
        sys.exit(f"the text has {len(tokens)} tokens, too few to hold any out")
    places = np.arange(count * WINDOW).reshape(count, WINDOW)
    held = np.arange(HELD_OUT_EVERY - 1, count, HELD_OUT_EVERY)[:MOST_HELD_OUT]
    parts = {"train": np.delete(places, held, axis=0), "held": places[held]}
    return {name: {"input_ids": tokens[at], "targets": tokens[at + 1]} for name, at in parts.items()}


def log_softmax(logits: Array) -> Array:
    shifted = logits - logits.max(-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)))


def buckets(log_probabilities: Array, top: Array) -> Array:
    """The probabilities of the classes `top`, and of all the others together."""
    rest = np.exp(log_probabilities)
    kept = np.take_along_axis(rest, top, -1)
    np.put_along_axis(rest, top, 0, -1)
    return np.concatenate([kept, rest.sum(-1, keepdims=True)], -1)


def divergences(teacher: Array, student: Array) -> Array:
    """One mean for each of MEASURES. Both are logits, [windows, positions, vocabulary]."""
    total = np.zeros(len(MEASURES))
    for own, other in zip(teacher, np.broadcast_to(student, teacher.shape), strict=True):
        p, q = log_softmax(own), log_softmax(other)
        soft_p, soft_q = log_softmax(own / TEMPERATURE), log_softmax(other / TEMPERATURE)
        top = np.argpartition(own, -TOP)[:, -TOP:]
        pairs = [(p, q), (np.log(buckets(soft_p, top)), np.log(buckets(soft_q, top))), (soft_p, soft_q)]
        total += [(np.exp(a) * (a - b)).sum(-1).mean() for a, b in pairs]
    return total / len(teacher)


def held_out_logits(model: list[Any], weights: Path, out: Path) -> Array:
    path = out / "logits.safetensors"
    call(
        TPCC,
        "run",
        *model,
        "--weights",
        weights,
        "--inputs",
        out / "held.safetensors",
        "--outputs",
        "logits",
        "-o",
        path,
    )
    logits = load_file(path)["logits"]
    path.unlink()
    return logits


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--text", type=Path, nargs="+", default=DEFAULT_TEXTS)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("-o", "--out", type=Path, default=ROOT / "build" / "distill")
    args = parser.parse_args()
    out, teacher = args.out, args.out / "teacher.json"
    out.mkdir(parents=True, exist_ok=True)
    weights = Path(
        snapshot_download(
            "distilbert/distilgpt2", allow_patterns=["config.json", "model.safetensors", "tokenizer.json"]
        )
    )
    write_teacher(weights, teacher)
    call(sys.executable, ROOT / "python" / "make_tokens.py", weights, *args.text, "-o", out / "tokens.npy")
    parts = split_windows(np.load(out / "tokens.npy").astype(np.int32))
    for name, tensors in parts.items():
        save_file(tensors, out / f"{name}.safetensors")

    print("Running the teacher over the training text", flush=True)
    data, columns = out / "train.safetensors", ",".join(["input_ids", *TARGETS, "targets"])
    call(TPCC, "run", teacher, "--weights", weights, "--inputs", data, "--outputs", columns, "-o", data)
    truth = held_out_logits([teacher], weights, out)

    counts = np.bincount(parts["train"]["targets"].ravel(), minlength=VOCABULARY)
    unigrams = [np.log(counts + smoothing).astype(np.float32) for smoothing in (0.03, 0.1, 0.3)]
    rows = {"unigram, best smoothing": np.min([divergences(truth, logits) for logits in unigrams], 0)}
    for name, alpha in (("labels only", 1), ("distilled", 0.2)):
        print(f"Training the student: {name}", flush=True)
        folder = out / name.replace(" ", "-")
        rates = ["--lr", 0.01, "--warmup", args.steps // 20, "--schedule", "cosine"]
        call(
            TPCC,
            "train",
            *STUDENT,
            f"-Dalpha={alpha}",
            "--autocast",
            "bf16",
            "--data",
            data,
            "--steps",
            args.steps,
            *rates,
            "--overwrite",
            "-o",
            folder,
        )
        logits = held_out_logits(STUDENT, folder, out)
        rows[name] = divergences(truth, logits)

    print(f"\nKL(teacher || model) on {parts['held']['targets'].size:,} held-out tokens, in nats a token")
    print(f"{'model':<24}", *(f"{measure:>12}" for measure in MEASURES))
    for name, values in rows.items():
        print(f"{name:<24}", *(f"{value:12.3f}" for value in values))
    distilled = rows.pop("distilled")
    return 0 if all((distilled < other)[:2].all() for other in rows.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
