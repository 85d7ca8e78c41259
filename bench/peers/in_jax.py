"""A training step in JAX: one jit, with the state donated."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from peers.networks import Array, Arrays, is_linear_weight, load_batch, load_weights, loss_function

BETAS, EPS = (0.9, 0.999), 1e-8
State = tuple[Arrays, Arrays, Arrays, Array]


def by_rows(x: Array, weight: Array) -> Array:
    """XLA is faster on a plain matrix."""
    return (x.reshape(-1, x.shape[-1]) @ weight).reshape(*x.shape[:-1], -1)


class JaxOps:
    xp: Any = jnp

    def __init__(self, weights: Arrays) -> None:
        self.weights = weights

    def with_bias(self, x: Array, name: str | None) -> Array:
        return x + self.weights[f"{name}.bias"] if f"{name}.bias" in self.weights else x

    def linear(self, x: Array, name: str) -> Array:
        return self.with_bias(by_rows(x, self.weights[f"{name}.weight"]), name)

    def embed(self, ids: Array, name: str) -> Array:
        return self.weights[f"{name}.weight"][ids]

    def unembed(self, x: Array, name: str) -> Array:
        return x.reshape(-1, x.shape[-1]) @ self.weights[f"{name}.weight"].T

    def layer_norm(self, x: Array, name: str) -> Array:
        return self.with_bias(self.rms_norm(x - x.mean(-1, keepdims=True), name, 1e-5), name)

    def rms_norm(self, x: Array, name: str | None, eps: float) -> Array:
        return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + eps) * self.weights[f"{name}.weight"]

    def activate(self, x: Array, kind: str) -> Array:
        return jax.nn.gelu(x, kind == "gelu_tanh") if kind.startswith("gelu") else getattr(jax.nn, kind)(x)

    def split(self, x: Array, widths: list[int]) -> list[Array]:
        return jnp.split(x, np.cumsum(widths)[:-1], -1)

    def attention(self, q: Array, k: Array, v: Array, causal: bool) -> Array:
        return jax.nn.dot_product_attention(q, k, v, is_causal=causal).reshape(*q.shape[:2], -1)

    def cross_entropy(self, logits: Array, targets: Array, mean: bool = True) -> Array:
        each = jax.nn.logsumexp(logits, -1) - jnp.take_along_axis(logits, targets.reshape(-1, 1), -1)[:, 0]
        return each.mean() if mean else each


def make_step(folder: Path) -> Callable[[], float]:
    source = json.loads((folder / "model.json").read_text())
    train, arrays = source["train"], load_weights(folder)
    weights = {name: jnp.array(w.T if is_linear_weight(name, w) else w) for name, w in arrays.items()}
    del arrays
    batch = jax.tree.map(jnp.array, load_batch(folder, source))

    def update(state: State, batch: Arrays) -> tuple[State, Array]:
        weights, means, squares, count = state
        loss, grads = jax.value_and_grad(lambda w: loss_function(source, JaxOps(w))(batch))(weights)
        if "clip_norm" in train:
            norm = jnp.sqrt(sum(jnp.sum(g * g) for g in grads.values()))
            grads = {
                name: g * jnp.minimum(1, train["clip_norm"] / (norm + 1e-6)) for name, g in grads.items()
            }
        count += 1
        means = {name: BETAS[0] * means[name] + (1 - BETAS[0]) * g for name, g in grads.items()}
        squares = {name: BETAS[1] * squares[name] + (1 - BETAS[1]) * g * g for name, g in grads.items()}
        rate, unbias = train["lr"] / (1 - BETAS[0] ** count), 1 / (1 - BETAS[1] ** count)
        kept = 1 - train["lr"] * train.get("weight_decay", 0)
        weights = {
            n: kept * w - rate * means[n] / (jnp.sqrt(squares[n] * unbias) + EPS) for n, w in weights.items()
        }
        return (weights, means, squares, count), loss

    compiled = jax.jit(update, donate_argnums=0)
    state = (
        weights,
        jax.tree.map(jnp.zeros_like, weights),
        jax.tree.map(jnp.zeros_like, weights),
        jnp.float32(0),
    )

    def step() -> float:
        nonlocal state
        state, loss = compiled(state, batch)
        return float(loss)

    return step
