#!/usr/bin/env python3
"""Hold tpcc against transformers on a pretrained model: logits, gradients, tokens, training and saving.

Errors are relative L2, by tensor. Dropout is off on both sides. Exits 1 if any is over its limit.

Gradients are held against transformers in float64. PyTorch's f32 cross-entropy on a CPU rounds away small
terms of the softmax's denominator, and GPT-2's gradients magnify that far past the limit. The distances to
the f32 gradients are shown too.
"""

import argparse
import copy
import json
import math
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from tpcc.hub import locate
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

ROOT = Path(__file__).resolve().parent.parent
TPCC = ROOT / "build" / "tpcc"
LICENSES = Path("/usr/share/common-licenses")  # English prose that every Debian or Ubuntu machine has
DEFAULT_TEXTS = [LICENSES / name for name in ("GPL-3", "GFDL-1.3", "Apache-2.0", "MPL-2.0")]
LOGITS_LIMIT, GRADIENT_LIMIT, LOSS_LIMIT = 1e-4, 1e-3, 1e-3
ROWS, LENGTH, GREEDY_TOKENS = 4, 128, 32

Tensors = dict[str, Tensor]


@dataclass
class Setup:
    tpcc: Path
    weights: Path
    scratch: Path
    data: Tensors
    flags: tuple[str, ...] = ()  # for every command that runs the model

    def __post_init__(self) -> None:
        call(self.tpcc, "import", self.weights, "-o", self.scratch / "model.json")

    def call(self, command: str, weights: Path, *arguments: object) -> str:
        shared = [self.scratch / "model.json", "-D", "dropout=0", "--weights", weights]
        return call(self.tpcc, command, *shared, *self.flags, *arguments)

    def batch(self, step: int) -> Tensors:
        first = step % -(-len(self.data["targets"]) // ROWS) * ROWS
        return {name: self.data[name][first : first + ROWS].long() for name in ("input_ids", "targets")}

    def run(self, weights: Path, *flags: str) -> Tensors:
        inputs, output = self.scratch / "batch.safetensors", self.scratch / "out.safetensors"
        save_file({name: rows.clone() for name, rows in self.batch(0).items()}, inputs)
        self.call("run", weights, "--inputs", inputs, *flags, "-o", output)
        return load_file(output)


def call(*command: object) -> str:
    return subprocess.run(
        [str(word) for word in command], check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def load_model(weights: Path, kind: Any = AutoModelForCausalLM) -> PreTrainedModel:
    """Only eager attention has Gemma 2's soft cap, and only eager experts take float64."""
    return kind.from_pretrained(
        weights, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    ).eval()


def rms(tensor: Tensor) -> float:
    return float(tensor.detach().double().square().mean().sqrt())


def error(got: Tensor, want: Tensor, floor: float = 0) -> float:
    return rms(got - want) / max(rms(want), floor)


def verdict(what: str, value: float, limit: float) -> bool:
    print(f"{'ok  ' if value <= limit else 'FAIL'} {what}: {value:.1e} (limit {limit:.0e})", flush=True)
    return value <= limit


def forward(
    model: PreTrainedModel, batch: Tensors, loss_dtype: torch.dtype = torch.float32
) -> tuple[Tensor, Tensor]:
    logits = model(batch["input_ids"]).logits
    return logits, torch.nn.functional.cross_entropy(
        logits.flatten(0, 1).to(loss_dtype), batch["targets"].flatten()
    )


def without_prefix(name: str) -> str:
    return re.sub(r"^grad\.((transformer|model|language_model)\.)*", "grad.", name)


def gradients_of(model: PreTrainedModel) -> Tensors:
    """A multimodal model's other towers have none."""
    return {
        without_prefix("grad." + name): p.grad for name, p in model.named_parameters() if p.grad is not None
    }


def gradients(model: PreTrainedModel, batch: Tensors, loss_dtype: torch.dtype) -> Tensors:
    model.zero_grad()
    logits, loss = forward(model, batch, loss_dtype)
    loss.backward()
    return gradients_of(model) | {"logits": logits.detach()}


def worst_gradient(got: Tensors, want: Tensors) -> float:
    """A key's bias may have no true gradient, so it gets the floor of the conformance suite."""
    names = [name for name in want if name != "logits"]
    typical = math.sqrt(
        sum(rms(want[name]) ** 2 * want[name].numel() for name in names)
        / sum(want[name].numel() for name in names)
    )
    errors = [error(got[name], want[name], 0.05 * typical if "k_proj.bias" in name else 0) for name in names]
    return float(torch.tensor(errors).max())


def judge(got: Tensors, exact: Tensors, what: str) -> list[bool]:
    got = {without_prefix(name): tensor for name, tensor in got.items()}
    return [
        verdict(f"{what}logits, against float64", error(got["logits"], exact["logits"]), LOGITS_LIMIT),
        verdict(
            f"{what}worst of {len(exact) - 1} gradients, against float64",
            worst_gradient(got, exact),
            GRADIENT_LIMIT,
        ),
    ]


def compare_gradients(setup: Setup, model: PreTrainedModel, with_f32: bool = True) -> list[bool]:
    got = {without_prefix(name): tensor for name, tensor in setup.run(setup.weights, "--grads").items()}
    exact = gradients(copy.deepcopy(model).double(), setup.batch(0), torch.float64)
    results = judge(got, exact, "")
    if with_f32:
        single = gradients(model, setup.batch(0), torch.float32)
        mixed = gradients(model, setup.batch(0), torch.float64)
        results.append(verdict("logits, against f32", error(got["logits"], single["logits"]), LOGITS_LIMIT))
        print(
            f"     worst gradient of transformers, f32 against float64: {worst_gradient(single, exact):.1e}"
        )
        print(f"     the same with only its loss in float64: {worst_gradient(mixed, exact):.1e}")
        print(f"     worst gradient of tpcc, against transformers in f32: {worst_gradient(got, single):.1e}")
    return results


def greedy_tokens(model: PreTrainedModel, prompt: Tensor, count: int) -> list[int]:
    model.generation_config.eos_token_id = None
    rows = prompt.unsqueeze(0)
    tokens = model.generate(
        rows,
        attention_mask=torch.ones_like(rows),
        max_new_tokens=count,
        do_sample=False,
        repetition_penalty=1.0,
    )
    return list(tokens[0, len(prompt) :].tolist())


def compare_generation(setup: Setup, model: PreTrainedModel) -> list[bool]:
    """tpcc takes the two prompts together, and transformers one by one."""
    prompts = [setup.batch(0)["input_ids"][row, :length] for row, length in enumerate((20, 7))]
    flags = [f"--tokens={prompt.tolist()}" for prompt in prompts]
    report = setup.call(
        "generate", setup.weights, *flags, "--max-tokens", GREEDY_TOKENS, "--stop", "none", "--json"
    )
    differing = sum(
        own != theirs
        for prompt, completion in zip(prompts, json.loads(report)["completions"], strict=True)
        for own, theirs in zip(completion["tokens"], greedy_tokens(model, prompt, GREEDY_TOKENS), strict=True)
    )
    return [verdict(f"greedy tokens that differ, of 2 x {GREEDY_TOKENS}", differing, 0)]


def decay_groups(model: PreTrainedModel) -> list[dict[str, Any]]:
    """As in Trainer, biases and norms do not decay. They are the parameters that have one axis."""
    matrices = [parameter for parameter in model.parameters() if parameter.dim() > 1]
    vectors = [parameter for parameter in model.parameters() if parameter.dim() == 1]
    return [{"params": matrices}, {"params": vectors, "weight_decay": 0.0}]


def compare_training(setup: Setup, model: PreTrainedModel, steps: int) -> list[bool]:
    settings: Any = json.loads((setup.scratch / "model.json").read_text())["train"]
    data, log, tuned = (setup.scratch / name for name in ("data.safetensors", "log.jsonl", "tuned"))
    save_file(setup.data, data)
    setup.call(
        "train",
        setup.weights,
        "--data",
        data,
        "--no-shuffle",
        "--steps",
        steps,
        "--log",
        log,
        "--quiet",
        "-o",
        tuned,
    )
    got = torch.tensor([json.loads(line)["loss"] for line in log.read_text().splitlines()])

    optimizer = torch.optim.AdamW(
        decay_groups(model), lr=settings["lr"], weight_decay=settings["weight_decay"]
    )
    want = torch.empty(steps)
    for step in range(steps):
        optimizer.zero_grad()
        loss = forward(model, setup.batch(step))[1]
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), settings["clip_norm"])
        optimizer.step()
        want[step] = loss.detach()

    reloaded, report = AutoModelForCausalLM.from_pretrained(tuned, output_loading_info=True)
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


def make_data(weights: Path, texts: list[Path], conversations: Path | None, output: Path) -> Tensors:
    if conversations:
        call(sys.executable, ROOT / "python" / "make_conversations.py", weights, conversations, "-o", output)
        return load_file(output)
    call(sys.executable, ROOT / "python" / "make_tokens.py", weights, *texts, "-o", output)
    windows = torch.from_numpy(np.load(output).astype(np.int32)).unfold(0, LENGTH + 1, LENGTH)
    return {"input_ids": windows[:, :-1].contiguous(), "targets": windows[:, 1:].clone().contiguous()}


def conclude(results: list[bool]) -> int:
    print(f"{sum(results)} passed, {len(results) - sum(results)} failed")
    return 0 if all(results) else 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2", help="a folder, or a name to download")
    parser.add_argument("--text", type=Path, nargs="+", default=DEFAULT_TEXTS)
    parser.add_argument("--conversations", type=Path, help="a JSONL file to tune on, in place of the text")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--tpcc", type=Path, default=TPCC)
    args = parser.parse_args()
    weights = locate(args.model)
    with tempfile.TemporaryDirectory() as folder:
        data = make_data(weights, args.text, args.conversations, Path(folder) / "made")
        setup, model = Setup(args.tpcc, weights, Path(folder), data), load_model(weights)
        return conclude(
            compare_gradients(setup, model)
            + compare_generation(setup, model)
            + compare_training(setup, model, args.steps)
        )


if __name__ == "__main__":
    sys.exit(main())
