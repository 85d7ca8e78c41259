#!/usr/bin/env python3
"""Hold tpcc against transformers on a pretrained GPT-2: logits, gradients, training losses, the saved folder.

Errors are relative L2, by tensor. Dropout is off on both sides. Exits 1 if any is over its limit.

Gradients are held against transformers in float64. PyTorch's f32 cross-entropy on a CPU rounds away small
terms of the softmax's denominator, and GPT-2's gradients magnify that far past the limit. The distances to
the f32 gradients are shown too.
"""

import argparse
import copy
import json
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import AutoTokenizer, GPT2LMHeadModel

ROOT = Path(__file__).resolve().parent.parent
LICENSES = Path("/usr/share/common-licenses")  # English prose that every Debian or Ubuntu machine has
DEFAULT_TEXTS = [LICENSES / name for name in ("GPL-3", "GFDL-1.3", "Apache-2.0", "MPL-2.0")]
NO_DROPOUT = {"embd_pdrop": 0.0, "attn_pdrop": 0.0, "resid_pdrop": 0.0}
LOGITS_LIMIT, GRADIENT_LIMIT, LOSS_LIMIT = 1e-4, 1e-3, 1e-3


@dataclass
class Setup:
    tpcc: Path
    weights: Path
    scratch: Path
    spec: dict[str, Any]  # the imported model file
    tokens: Tensor

    def call(self, command: str, weights: Path, *arguments: object) -> None:
        shared = [self.scratch / "model.json", "-D", "dropout=0", "--weights", weights]
        call(self.tpcc, command, *shared, *arguments)

    def batch(self, index: int) -> dict[str, Tensor]:
        rows, length = self.spec["dims"]["B"], self.spec["dims"]["T"]
        span = self.tokens[index * rows * length : (index + 1) * rows * length + 1]
        if len(span) <= rows * length:
            sys.exit(f"the text has only {len(self.tokens)} tokens, too few for step {index + 1}")
        return {
            "input_ids": span[:-1].view(rows, length).clone(),
            "targets": span[1:].view(rows, length).clone(),
        }

    def run(self, weights: Path, *flags: str) -> dict[str, Tensor]:
        inputs, output = self.scratch / "batch.safetensors", self.scratch / "out.safetensors"
        save_file(self.batch(0), inputs)
        self.call("run", weights, "--inputs", inputs, *flags, "-o", output)
        return load_file(output)


def call(*command: object) -> None:
    subprocess.run([str(word) for word in command], check=True)


def rms(tensor: Tensor) -> float:
    return float(tensor.detach().double().square().mean().sqrt())


def error(got: Tensor, want: Tensor) -> float:
    return rms(got - want) / rms(want)


def verdict(what: str, value: float, limit: float) -> bool:
    print(f"{'ok  ' if value <= limit else 'FAIL'} {what}: {value:.1e} (limit {limit:.0e})", flush=True)
    return value <= limit


def forward(
    model: GPT2LMHeadModel, batch: dict[str, Tensor], loss_dtype: torch.dtype = torch.float32
) -> tuple[Tensor, Tensor]:
    logits = model(batch["input_ids"]).logits
    return logits, torch.nn.functional.cross_entropy(
        logits.flatten(0, 1).to(loss_dtype), batch["targets"].flatten()
    )


def gradients(model: GPT2LMHeadModel, batch: dict[str, Tensor], loss_dtype: torch.dtype) -> dict[str, Tensor]:
    model.zero_grad()
    logits, loss = forward(model, batch, loss_dtype)
    loss.backward()
    named = {"grad." + name.removeprefix("transformer."): p.grad for name, p in model.named_parameters()}
    return named | {"logits": logits.detach()}


def worst_gradient(got: dict[str, Tensor], want: dict[str, Tensor]) -> float:
    return float(torch.tensor([error(got[name], want[name]) for name in want if name != "logits"]).max())


def compare_gradients(setup: Setup, model: GPT2LMHeadModel) -> list[bool]:
    got = {name.replace("transformer.", ""): t for name, t in setup.run(setup.weights, "--grads").items()}
    single = gradients(model, setup.batch(0), torch.float32)
    mixed = gradients(model, setup.batch(0), torch.float64)
    exact = gradients(copy.deepcopy(model).double(), setup.batch(0), torch.float64)
    print(f"     worst gradient of transformers in f32, against float64: {worst_gradient(single, exact):.1e}")
    print(f"     the same with only its loss in float64: {worst_gradient(mixed, exact):.1e}")
    print(f"     worst gradient of tpcc, against transformers in f32: {worst_gradient(got, single):.1e}")
    return [
        verdict("logits, against f32", error(got["logits"], single["logits"]), LOGITS_LIMIT),
        verdict("logits, against float64", error(got["logits"], exact["logits"]), LOGITS_LIMIT),
        verdict(
            f"worst of {len(exact) - 1} gradients, against float64",
            worst_gradient(got, exact),
            GRADIENT_LIMIT,
        ),
    ]


def compare_training(setup: Setup, model: GPT2LMHeadModel, steps: int) -> list[bool]:
    settings, log, tuned = setup.spec["train"], setup.scratch / "log.jsonl", setup.scratch / "tuned"
    data = ["--data", setup.scratch / "tokens.npy", "--no-shuffle"]
    setup.call("train", setup.weights, *data, "--steps", steps, "--log", log, "--quiet", "-o", tuned)
    got = torch.tensor([json.loads(line)["loss"] for line in log.read_text().splitlines()])

    optimizer = torch.optim.AdamW(
        model.parameters(), lr=settings["lr"], weight_decay=settings["weight_decay"]
    )
    want = torch.empty(steps)
    for step in range(steps):
        optimizer.zero_grad()
        loss = forward(model, setup.batch(step))[1]
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), settings["clip_norm"])
        optimizer.step()
        want[step] = loss.detach()

    reloaded, report = GPT2LMHeadModel.from_pretrained(tuned, output_loading_info=True)
    AutoTokenizer.from_pretrained(tuned)
    with torch.no_grad():
        logits = forward(reloaded.eval(), setup.batch(0))[0]
    what = f"worst of {steps} training losses, which go from {got[0]:.3f} to {got[-1]:.3f}"
    return [
        verdict(what, float((got / want - 1).abs().max()), LOSS_LIMIT),
        verdict("weights that transformers missed in the saved folder", sum(map(len, report.values())), 0),
        verdict(
            "logits of the saved folder in transformers",
            error(setup.run(tuned)["logits"], logits),
            LOGITS_LIMIT,
        ),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2", help="a folder, or a name to download")
    parser.add_argument("--text", type=Path, nargs="+", default=DEFAULT_TEXTS)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--tpcc", type=Path, default=ROOT / "build" / "tpcc")
    args = parser.parse_args()
    weights = Path(args.model)
    if not weights.is_dir():
        wanted = ["config.json", "model.safetensors", "tokenizer*.json", "vocab.json", "merges.txt"]
        weights = Path(snapshot_download(args.model, allow_patterns=wanted))

    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        call(args.tpcc, "import", weights, "-o", scratch / "model.json")
        call(
            sys.executable,
            ROOT / "python" / "make_tokens.py",
            weights,
            *args.text,
            "-o",
            scratch / "tokens.npy",
        )
        tokens = torch.from_numpy(np.load(scratch / "tokens.npy").astype(np.int64))
        setup = Setup(args.tpcc, weights, scratch, json.loads((scratch / "model.json").read_text()), tokens)
        model = GPT2LMHeadModel.from_pretrained(weights, **NO_DROPOUT)
        results = compare_gradients(setup, model) + compare_training(setup, model, args.steps)
    print(f"{sum(results)} passed, {len(results) - sum(results)} failed")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
