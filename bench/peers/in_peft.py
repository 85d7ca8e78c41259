"""A LoRA step in peft, at its quickest on a CPU: with fused AdamW, and under autocast a bf16 base."""

import json
from collections.abc import Callable
from pathlib import Path

import peft
import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoModelForCausalLM


def make_step(folder: Path, compiled: bool, autocast: bool) -> Callable[[], float]:
    settings = json.loads((folder / "lora.json").read_text())
    train = json.loads((folder / "model.json").read_text())["train"]
    dtype = torch.bfloat16 if autocast else torch.float32
    base = AutoModelForCausalLM.from_pretrained(settings.pop("base"), dtype=dtype)
    model = peft.get_peft_model(base, peft.LoraConfig(**settings)).train()
    first = load_file(folder / "first" / "model.safetensors")
    adapters = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    for name, weight in adapters.items():
        weight.data.copy_(first[name.removeprefix("base_model.model.").replace(".default", "")])
    batch = {name: ids.long() for name, ids in load_file(folder / "batch.safetensors").items()}
    optimizer = torch.optim.AdamW(
        adapters.values(), train["lr"], weight_decay=train["weight_decay"], fused=True
    )

    def forward() -> Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            logits = model(batch["input_ids"], use_cache=False).logits
            return torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch["targets"].flatten())

    find_loss = torch.compile(forward) if compiled else forward

    def step() -> float:
        loss = find_loss()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(adapters.values(), train["clip_norm"])
        optimizer.step()
        optimizer.zero_grad()
        return float(loss.item())

    return step
