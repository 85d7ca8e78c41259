#!/usr/bin/env python3
"""Time a bf16 training step in PyTorch, for scripts/gpu-check to compare with tpcc's. Prints JSON."""

import argparse
import json
import time
from pathlib import Path

import torch
from peers.in_torch import make_step
from peers.serve import time_steps

WARM_UP_STEPS = 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="with the model, its weights and a batch")
    parser.add_argument("peer", choices=["eager", "torch.compile"])
    parser.add_argument("device", choices=["cuda", "cpu"])
    parser.add_argument("steps", type=int)
    args = parser.parse_args()
    step = make_step(args.folder, args.peer == "torch.compile", args.device, autocast=True)
    start = time.perf_counter()
    first = {"first_loss": step(), "first_step_s": time.perf_counter() - start}
    time_steps(step, WARM_UP_STEPS)
    print(json.dumps({"version": torch.__version__, "step_ms": time_steps(step, args.steps), **first}))


if __name__ == "__main__":
    main()
