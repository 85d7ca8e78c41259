#!/usr/bin/env python3
"""Time the mesh that `--ranks 2` chooses against every other, on one host or across a slow link.

--link needs root and iproute2. It puts each rank in a network namespace, which Open MPI takes for a host.
"""

import argparse
import os
import statistics
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from workloads import ROOT, Workload, figures, run

WORKLOADS = [
    Workload("gpt2-124m", {"B": 8, "T": 64}),
    Workload("llama-135m", {"B": 1, "T": 512}),
    Workload("gpt-mini", {"B": 32}),
]
TIMED_STEPS = {"gpt-mini": 30}  # its steps are too short for three to be steady
MESHES = ["--dp 2", "--fsdp 2", "--fsdp 2 --keep-gathered", "--tp 2", "--cp 2"]
ADDRESSES = ["10.0.0.1", "10.0.0.2"]


@contextmanager
def two_hosts(rate: str) -> Iterator[list[object]]:
    """Yields the words that start one rank on each."""
    first, second = names = [f"tpcc-{os.getpid()}-{side}" for side in "ab"]
    with ExitStack() as stack:
        for name in names:
            run("ip", "netns", "add", name)
            stack.callback(run, "ip", "netns", "delete", name)
        run("ip", "-n", first, "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", second)
        for name, address in zip(names, ADDRESSES, strict=True):
            run("ip", "-n", name, "address", "add", f"{address}/24", "dev", "wire")
            run("ip", "-n", name, "link", "set", "wire", "up")
            run("ip", "-n", name, "link", "set", "lo", "up")
            run(*f"tc -n {name} qdisc add dev wire root tbf rate {rate} burst 128kb latency 100ms".split())
        remote_shell = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "remote-shell"
        remote_shell.write_text(
            f'#!/bin/sh\nshift\nexec ip netns exec {second} unshare --uts sh -c "hostname second; $*"\n'
        )
        remote_shell.chmod(0o700)
        yield [
            *f"ip netns exec {first} mpirun --allow-run-as-root --bind-to none -n 2".split(),
            *f"--host {','.join(ADDRESSES)} --mca pml ob1 --mca btl self,tcp --mca plm_rsh_agent".split(),
            remote_shell,
        ]


def compare(workload: Workload, launcher: list[object], rounds: int) -> str:
    def bench(flags: str) -> Any:
        words = [
            "--target",
            "cpu",
            "--threads",
            1,
            "--steps",
            TIMED_STEPS.get(workload.model, 3),
            "--json",
            *flags.split(),
        ]
        return figures(*launcher, ROOT / "build" / "tpcc", "bench", *workload.arguments, *words)

    batch = workload.source["dims"]["B"]
    pipelines = ["--pp 2", *(f"--pp 2 --micro-batches {turns}" for turns in (2, 4, 8, 16) if turns <= batch)]
    times: dict[str, list[float]] = {flags: [] for flags in [*MESHES, *pipelines]}
    choices = []
    for _ in range(rounds):
        chosen = bench("--ranks 2")
        choices.append(chosen["search"]["best"][0]["flags"])
        times.setdefault(choices[-1], [])
        least = min((min(seen) for seen in times.values() if seen), default=0)
        for flags, seen in times.items():
            # One that took twice as long as the best is not timed again.
            if not seen or min(seen) < 2 * least or flags in choices:
                seen.append(bench(flags)["step_ms"])

    medians = {flags: statistics.median(seen) for flags, seen in times.items()}
    best = min(medians, key=medians.__getitem__)
    print(workload.model, {flags: [round(ms) for ms in seen] for flags, seen in times.items()}, flush=True)
    picked = ", ".join(f"`{flags}` {medians[flags] / medians[best]:.2f}" for flags in dict.fromkeys(choices))
    return f"| {workload.model} | `{best}` | {picked} | {max(medians.values()) / medians[best]:.1f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--link", help="the link's rate, as tc takes it: 1gbit")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=[workload.model for workload in WORKLOADS])
    args = parser.parse_args()
    with ExitStack() as stack:
        launcher = stack.enter_context(two_hosts(args.link)) if args.link else []
        rows = [compare(w, launcher, args.rounds) for w in WORKLOADS if args.only in (None, w.model)]
    print(
        "| model | best measured | chosen, and its time over the best's | worst |\n| --- | --- | --- | --- |"
    )
    print(*rows, sep="\n")


if __name__ == "__main__":
    main()
