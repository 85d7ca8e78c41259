"""Keeps one peer ready between rounds: `python -m peers.serve PEER FOLDER STEPS [AUTOCAST]`.

It prints its first losses, and then times as many steps as each line of its input asks for.
"""

import json
import math
import resource
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path


def time_steps(step: Callable[[], float], count: int) -> float:
    """The median, in milliseconds."""
    times = []
    for _ in range(count):
        start = time.perf_counter()
        if not math.isfinite(step()):
            sys.exit("the loss is not finite, so the timing means nothing")
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times)


def make_step(peer: str, folder: Path, autocast: bool) -> Callable[[], float]:
    """Imports one framework only, so that the other takes no memory."""
    if peer == "jax":
        from peers import in_jax

        return in_jax.make_step(folder)
    if peer.startswith("peft"):
        from peers import in_peft

        return in_peft.make_step(folder, compiled=peer == "peft-compile", autocast=autocast)
    from peers import in_torch

    return in_torch.make_step(folder, compiled=peer == "compile", autocast=autocast)


def main() -> None:
    step = make_step(sys.argv[1], Path(sys.argv[2]), autocast=sys.argv[4:] == ["bf16"])
    start = time.perf_counter()
    losses = [step()]
    first_seconds = time.perf_counter() - start
    losses += [step() for _ in range(int(sys.argv[3]) - 1)]
    print(json.dumps({"losses": losses, "first_step_s": first_seconds}), flush=True)
    for line in sys.stdin:
        step_ms = time_steps(step, int(line))
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(json.dumps({"step_ms": step_ms, "peak_rss_mb": peak}), flush=True)


if __name__ == "__main__":
    main()
