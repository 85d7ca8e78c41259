#!/usr/bin/env python3
"""Time one whole training step of a workload in PyTorch eager, and print one JSON line.

The workloads are the models of the same names in models/. Weights and the fixed batch are random.
"""

import argparse
import json
import math
import resource
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

LR, WEIGHT_DECAY, CLIP = 3e-4, 0.01, 1.0  # the MLP uses plain Adam
NORM_EPS, ROPE_BASE, INIT_STD = 1e-5, 10000.0, 0.02
MLP_WIDTHS, MLP_BATCH = (64, 128, 64, 32, 10), 32


@dataclass(frozen=True)
class Config:
    """GPT-2 (LayerNorm, biases, GELU, learned positions) or Llama (RMSNorm, SwiGLU, RoPE)."""

    llama: bool
    vocab: int
    dim: int
    layers: int
    heads: int
    kv_heads: int
    ffn: int
    positions: int
    batch: int
    seq: int

    @property
    def head_dim(self) -> int:
        return self.dim // self.heads

    def norm(self) -> nn.Module:
        return nn.RMSNorm(self.dim, eps=NORM_EPS) if self.llama else nn.LayerNorm(self.dim, eps=NORM_EPS)

    def linear(self, n_in: int, n_out: int) -> nn.Linear:
        return nn.Linear(n_in, n_out, bias=not self.llama)


TRANSFORMERS = {
    "gpt-mini": Config(False, 256, 128, 4, 4, 4, 512, positions=128, batch=8, seq=128),
    "gpt2-124m": Config(False, 50257, 768, 12, 12, 12, 3072, positions=1024, batch=4, seq=128),
    "llama-135m": Config(True, 49152, 576, 30, 9, 3, 1536, positions=0, batch=2, seq=256),
}


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


class Block(nn.Module):
    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.cfg, self.widths = cfg, [cfg.dim] + 2 * [cfg.kv_heads * cfg.head_dim]
        self.norm1, self.norm2 = cfg.norm(), cfg.norm()
        self.qkv, self.out = cfg.linear(cfg.dim, sum(self.widths)), cfg.linear(cfg.dim, cfg.dim)
        self.up, self.down = cfg.linear(cfg.dim, cfg.ffn), cfg.linear(cfg.ffn, cfg.dim)
        self.gate = cfg.linear(cfg.dim, cfg.ffn) if cfg.llama else None

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        cfg, qkv = self.cfg, self.qkv(self.norm1(x)).split(self.widths, -1)
        q, k, v = (t.unflatten(-1, (-1, cfg.head_dim)).transpose(1, 2) for t in qkv)
        if cfg.llama:
            q, k = rotate(q, cos, sin), rotate(k, cos, sin)
        a = functional.scaled_dot_product_attention(
            q, k, v, is_causal=True, enable_gqa=cfg.kv_heads != cfg.heads
        )
        x = x + self.out(a.transpose(1, 2).flatten(2))
        h = self.norm2(x)
        up = self.up(h)
        h = functional.silu(self.gate(h)) * up if self.gate else functional.gelu(up, approximate="tanh")
        return torch.add(x, self.down(h))


class Transformer(nn.Module):
    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.tokens = nn.Embedding(cfg.vocab, cfg.dim)
        self.positions = None if cfg.llama else nn.Embedding(cfg.positions, cfg.dim)
        self.blocks = nn.ModuleList(Block(cfg) for _ in range(cfg.layers))
        self.norm = cfg.norm()
        angles = torch.outer(
            torch.arange(cfg.seq), ROPE_BASE ** (-torch.arange(0, cfg.head_dim, 2) / cfg.head_dim)
        )
        self.cos, self.sin = angles.cos(), angles.sin()
        for parameter in self.parameters():
            if parameter.dim() == 2:
                nn.init.normal_(parameter, std=INIT_STD)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.tokens(ids)
        if self.positions:
            x = x + self.positions(torch.arange(ids.shape[1], device=ids.device))
        for block in self.blocks:
            x = block(x, self.cos, self.sin)
        return functional.linear(self.norm(x), self.tokens.weight).flatten(0, 1)


def make_step(
    cfg: Config | None, device: str = "cpu", autocast: bool = False, compiled: bool = False
) -> tuple[Callable[[], float], int]:
    """The step, which returns the loss, and the number of parameters. Without a config it is the MLP's."""
    model: nn.Module
    optimizer: torch.optim.Optimizer
    with torch.device(device):
        if cfg:
            model = Transformer(cfg)
            x = torch.randint(cfg.vocab, (cfg.batch, cfg.seq))
            y = torch.randint(cfg.vocab, (cfg.batch * cfg.seq,))
            optimizer = torch.optim.AdamW(model.parameters(), lr=LR, weight_decay=WEIGHT_DECAY, fused=True)
        else:
            layers = [m for a, b in pairwise(MLP_WIDTHS) for m in (nn.Linear(a, b), nn.ReLU())]
            model = nn.Sequential(*layers[:-1])
            x, y = torch.randn(MLP_BATCH, MLP_WIDTHS[0]), torch.randint(MLP_WIDTHS[-1], (MLP_BATCH,))
            optimizer = torch.optim.Adam(model.parameters(), lr=LR, fused=True)
    parameters = list(model.parameters())

    def forward() -> Tensor:
        with torch.autocast(device, torch.bfloat16) if autocast else nullcontext():
            return functional.cross_entropy(model(x), y)

    find_loss = torch.compile(forward) if compiled else forward

    def step() -> float:
        loss = find_loss()
        loss.backward()
        if cfg:
            nn.utils.clip_grad_norm_(parameters, CLIP)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step, sum(parameter.numel() for parameter in parameters)


def time_steps(step: Callable[[], float], fewest: int, seconds: float = 0) -> float:
    """The median in milliseconds, after two steps to warm up, as `tpcc bench` takes it."""
    step()
    step()
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < fewest or time.perf_counter() < deadline:
        start = time.perf_counter()
        if not math.isfinite(step()):
            sys.exit("the loss is not finite, so the timing means nothing")
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=["mlp", *TRANSFORMERS])
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(args.threads)
    step, parameters = make_step(TRANSFORMERS.get(args.workload))
    step_ms = time_steps(step, 5, seconds=3)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(json.dumps({"step_ms": step_ms, "peak_rss_mb": peak, "parameters": parameters}))


if __name__ == "__main__":
    main()
