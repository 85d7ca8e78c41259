"""Each workload's loss, written once over the few operations in which PyTorch and JAX differ.

Parameters have tpcc's names. Heads are laid out as [batch, positions, heads, size].
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from safetensors.numpy import load_file

Array = Any
Arrays = dict[str, Array]


class Ops(Protocol):
    xp: Any  # torch or jax.numpy

    def linear(self, x: Array, name: str) -> Array: ...
    def embed(self, ids: Array, name: str) -> Array: ...
    def unembed(self, x: Array, name: str) -> Array: ...
    def layer_norm(self, x: Array, name: str) -> Array: ...
    def rms_norm(self, x: Array, name: str | None, eps: float) -> Array: ...
    def activate(self, x: Array, kind: str) -> Array: ...
    def split(self, x: Array, widths: list[int]) -> list[Array]: ...
    def attention(self, q: Array, k: Array, v: Array, causal: bool) -> Array: ...
    def cross_entropy(self, logits: Array, targets: Array, mean: bool = True) -> Array: ...


def is_linear_weight(name: str, value: Array) -> bool:
    return value.ndim == 2 and not any(word in name for word in ("wte", "wpe", "embed"))


def load_weights(folder: Path) -> Arrays:
    """Linear layers become [out, in], and q, k and v one layer, as the peers are fastest with."""
    weights = load_file(folder / "weights.safetensors")
    for name in list(weights):
        if name.startswith("h.") and weights[name].ndim == 2:
            weights[name] = np.ascontiguousarray(weights[name].T)
        elif "q_proj" in name:
            parts = [weights.pop(name.replace("q_proj", f"{letter}_proj")) for letter in "qkv"]
            weights[name.replace("q_proj", "qkv")] = np.concatenate(parts)
    return weights


@dataclass
class Network:
    ops: Ops
    dims: dict[str, Any]

    def heads(self, x: Array, name: str) -> list[Array]:
        count, key_count = self.dims["H"], self.dims.get("KV", self.dims["H"])
        size = self.dims["D"] // count
        parts = self.ops.split(self.ops.linear(x, name), [count * size] + 2 * [key_count * size])
        return [part.reshape(*x.shape[:2], -1, size) for part in parts]

    def mlp(self, batch: Arrays) -> Array:
        x = batch["x"]
        for name in ("fc1", "fc2", "fc3"):
            x = self.ops.activate(self.ops.linear(x, name), "relu")
        return self.ops.cross_entropy(self.ops.linear(x, "fc4"), batch["y"])

    def gpt(self, batch: Arrays) -> Array:
        o = self.ops
        x = o.embed(batch["input_ids"], "wte") + o.embed(batch["positions"], "wpe")
        for at in (f"h.{layer}." for layer in range(self.dims["L"])):
            q, k, v = self.heads(o.layer_norm(x, at + "ln_1"), at + "attn.c_attn")
            x = x + o.linear(o.attention(q, k, v, causal=True), at + "attn.c_proj")
            inner = o.activate(o.linear(o.layer_norm(x, at + "ln_2"), at + "mlp.c_fc"), "gelu_tanh")
            x = x + o.linear(inner, at + "mlp.c_proj")
        return o.cross_entropy(o.unembed(o.layer_norm(x, "ln_f"), "wte"), batch["targets"])

    def opt(self, batch: Arrays) -> Array:
        o = self.ops
        x = o.layer_norm(o.embed(batch["input_ids"], "embed_tokens"), "embed_norm")
        for at in (f"layers.{layer}." for layer in range(self.dims["L"])):
            q, k, v = self.heads(x, at + "qkv")
            x = x + o.linear(o.attention(q, k, v, causal=False), at + "out_proj")
            x = o.layer_norm(x, at + "attention_norm")
            x = x + o.linear(o.activate(o.linear(x, at + "fc1"), "relu"), at + "fc2")
            x = o.layer_norm(x, at + "mlp_norm")
        return o.cross_entropy(o.linear(o.layer_norm(x, "final_norm"), "lm_head"), batch["targets"])

    def rotate(self, x: Array, cos: Array, sin: Array) -> Array:
        a, b = self.ops.split(x, 2 * [x.shape[-1] // 2])
        return self.ops.xp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)

    def project(self, x: Array, at: str, cos: Array, sin: Array) -> list[Array]:
        q, k, v = self.heads(
            self.ops.rms_norm(x, at + "input_layernorm", self.dims["eps"]), at + "self_attn.qkv"
        )
        return [self.rotate(q, cos, sin), self.rotate(k, cos, sin), v]

    def attend(self, x: Array, at: str, q: Array, k: Array, v: Array) -> Array:
        o = self.ops
        x = x + o.linear(o.attention(q, k, v, causal=True), at + "self_attn.o_proj")
        h = o.rms_norm(x, at + "post_attention_layernorm", self.dims["eps"])
        inner = o.activate(o.linear(h, at + "mlp.gate_proj"), "silu") * o.linear(h, at + "mlp.up_proj")
        return x + o.linear(inner, at + "mlp.down_proj")

    def llama(self, batch: Arrays) -> Array:
        o = self.ops
        x = o.embed(batch["input_ids"], "model.embed_tokens")
        for at in (f"model.layers.{layer}." for layer in range(self.dims["L"])):
            x = self.attend(x, at, *self.project(x, at, batch["cos"], batch["sin"]))
        x = o.rms_norm(x, "model.norm", self.dims["eps"])
        return o.cross_entropy(o.unembed(x, "model.embed_tokens"), batch["targets"])

    def completion_logprobs(self, batch: Arrays) -> Array:
        o, given, layers = self.ops, self.dims["P"], self.dims["L"]
        completions, cos, sin = batch["completions"].flatten(0, 1), batch["cos"], batch["sin"]
        prompt = o.embed(batch["prompt"], "encoder.model.embed_tokens")
        x = o.embed(completions[:, :-1], "decoder.model.embed_tokens")
        for layer in range(layers):
            reader, writer = (f"{side}.model.layers.{layer}." for side in ("encoder", "decoder"))
            pq, pk, pv = self.project(prompt, reader, cos[:given], sin[:given])
            if layer + 1 < layers:
                prompt = self.attend(prompt, reader, pq, pk, pv)
            q, k, v = self.project(x, writer, cos[given:-1], sin[given:-1])
            k, v = (o.xp.cat([p.repeat_interleave(self.dims["G"], 0), t], 1) for p, t in ((pk, k), (pv, v)))
            x = self.attend(x, writer, q, k, v)
        logits = o.linear(o.rms_norm(x, "decoder.model.norm", self.dims["eps"]), "decoder.lm_head")
        return -o.cross_entropy(logits, completions[:, 1:], mean=False).reshape(batch["mask"].shape)

    def grpo(self, batch: Arrays) -> Array:
        """In PyTorch only, as is the next."""
        rewards, mask = batch["rewards"][..., None], batch["mask"]
        advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-8)
        ratio = (self.completion_logprobs(batch) - batch["old_logprobs"]).exp()
        gain = (ratio * advantages).minimum(ratio.clamp(0.8, 1.2) * advantages)
        return -((gain * mask).sum(-1) / mask.sum(-1)).mean()

    def retnet(self, batch: Arrays) -> Array:
        o, cos, sin, eps = self.ops, batch["cos"], batch["sin"], 1e-6

        def turn(t: Array) -> Array:
            a, b = t[..., 0::2], t[..., 1::2]
            return o.xp.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(-2).transpose(1, 2)

        x = o.embed(batch["input_ids"], "embed") * self.dims["D"] ** 0.5
        for at in (f"layers.{layer}." for layer in range(self.dims["L"])):
            u = o.rms_norm(x, at + "retention_norm", eps)
            q, k, v = self.heads(u, at + "retention.qkv")
            mixed = (turn(q) @ turn(k).mT * batch["decay"]) @ v.transpose(1, 2)
            mixed = o.rms_norm(mixed, None, eps).transpose(1, 2).flatten(2)
            gate = o.activate(o.linear(u, at + "retention.g_proj"), "silu")
            x = x + o.linear(gate * mixed, at + "retention.out_proj")
            u = o.rms_norm(x, at + "ffn_norm", eps)
            inner = o.activate(o.linear(u, at + "ffn.fc1"), "gelu") * o.linear(u, at + "ffn.gate")
            x = x + o.linear(inner, at + "ffn.fc2")
        x = o.layer_norm(o.rms_norm(x, "norm", eps), "head_norm")
        return o.cross_entropy(o.unembed(x, "embed"), batch["targets"])


def loss_function(source: Any, ops: Ops) -> Callable[[Arrays], Array]:
    network, family = Network(ops, source["dims"]), source["name"].split("-")[0].rstrip("2")
    loss: Callable[[Arrays], Array] = getattr(network, family)
    return loss


def load_batch(folder: Path, source: Any) -> Arrays:
    """With the tables that depend only on positions, so that no step pays for them."""
    batch, dims = load_file(folder / "batch.safetensors"), source["dims"]
    if "T" not in dims:
        return batch
    size, positions = dims["D"] // dims["H"], np.arange(dims["T"] + ("prompt" in batch and dims["P"]))
    angles = np.outer(positions, dims.get("theta", 1e4) ** (-np.arange(0, size - 1, 2) / size))[:, None]
    tables = {"cos": np.cos(angles), "sin": np.sin(angles)}
    if source["name"].startswith("retnet"):
        rates = 1 - 2.0 ** (-5 - np.arange(dims["H"]))
        tables["decay"] = np.tril(rates[:, None, None] ** (positions[:, None] - positions)) / size**0.5
    return batch | {"positions": positions} | {name: t.astype(np.float32) for name, t in tables.items()}
