"""A training step in PyTorch, with fused Adam and scaled_dot_product_attention."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from peers.networks import load_batch, load_weights, loss_function


class TorchOps:
    xp: Any = torch

    def __init__(self, weights: dict[str, Tensor]) -> None:
        self.weights = weights

    def linear(self, x: Tensor, name: str) -> Tensor:
        return functional.linear(x, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))

    unembed = linear

    def embed(self, ids: Tensor, name: str) -> Tensor:
        return functional.embedding(ids, self.weights[f"{name}.weight"])

    def layer_norm(self, x: Tensor, name: str) -> Tensor:
        return functional.layer_norm(
            x, x.shape[-1:], self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        )

    def rms_norm(self, x: Tensor, name: str | None, eps: float) -> Tensor:
        return functional.rms_norm(x, list(x.shape[-1:]), self.weights.get(f"{name}.weight"), eps)

    def activate(self, x: Tensor, kind: str) -> Tensor:
        if kind.startswith("gelu"):
            return functional.gelu(x, approximate="tanh" if kind == "gelu_tanh" else "none")
        return functional.relu(x) if kind == "relu" else functional.silu(x)

    def split(self, x: Tensor, widths: list[int]) -> list[Tensor]:
        return list(x.split(widths, -1))

    def attention(self, q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
        queries, keys = q.shape[1], k.shape[1]
        mask = None
        if causal and queries != keys:
            mask = torch.ones(queries, keys, dtype=torch.bool, device=q.device).tril(keys - queries)
        q, k, v = (t.transpose(1, 2) for t in (q, k, v))
        mixed = functional.scaled_dot_product_attention(
            q, k, v, mask, is_causal=causal and mask is None, enable_gqa=q.shape[1] != k.shape[1]
        )
        return mixed.transpose(1, 2).flatten(2)

    def cross_entropy(self, logits: Tensor, targets: Tensor, mean: bool = True) -> Tensor:
        reduction = "mean" if mean else "none"
        return functional.cross_entropy(logits.flatten(0, -2), targets.flatten(), reduction=reduction)


def make_step(
    folder: Path, compiled: bool, device: str = "cpu", autocast: bool = False
) -> Callable[[], float]:
    source = json.loads((folder / "model.json").read_text())
    train, arrays = source["train"], load_weights(folder)
    weights = {
        name: torch.tensor(arrays.pop(name), device=device, requires_grad=not name.startswith("encoder."))
        for name in list(arrays)
    }
    batch = {name: torch.tensor(value, device=device) for name, value in load_batch(folder, source).items()}
    batch = {name: value if value.is_floating_point() else value.long() for name, value in batch.items()}
    trained = [weight for weight in weights.values() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, train["lr"], weight_decay=train.get("weight_decay", 0), fused=True)
    find_loss = loss_function(source, TorchOps(weights))
    if compiled:
        find_loss = torch.compile(find_loss, fullgraph=True)
    if autocast:
        find_loss = torch.autocast(device, torch.bfloat16)(find_loss)

    def step() -> float:
        loss = find_loss(batch)
        loss.backward()
        if "clip_norm" in train:
            torch.nn.utils.clip_grad_norm_(trained, train["clip_norm"])
        optimizer.step()
        optimizer.zero_grad()
        return float(loss.item())

    return step
