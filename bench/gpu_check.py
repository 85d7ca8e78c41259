#!/usr/bin/env python3
"""Check and benchmark tpcc on a GPU, and write one report. scripts/gpu-check builds tpcc and runs this.

Under scripts/with-sim it rehearses: the models are tiny, and PyTorch runs on the processor.
"""

import argparse
import os
import re
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path

import gpu_correctness as correctness
import gpu_speed as speed
from gpu_session import REHEARSING, Failed, Session, Skipped, quote

Step = Callable[[Session], str]


def all_steps() -> dict[str, Step]:
    """In the order in which they matter, since time may run out."""
    steps: dict[str, Step] = {"Machine": correctness.machine}
    for autocast in correctness.TOLERANCES:
        steps[f"Conformance, autocast {autocast}"] = partial(correctness.conformance, autocast=autocast)
    steps["Gradients against the processor"] = correctness.gradients
    steps["Decoding against the processor"] = correctness.decoding
    steps["FP8 against the processor"] = correctness.fp8
    steps["Repeatability"] = correctness.repeatability
    for workload in speed.GOALS:
        for way in speed.WAYS:
            steps[f"tpcc in {way}, {workload}"] = partial(speed.training, workload=workload, way=way)
        steps[f"tpcc's kernels, {workload}"] = partial(speed.kernels, workload=workload)
    measures = {
        "training step": speed.training,
        "kernels": speed.kernels,
        "training on real text": speed.training_on_text,
        "decoding": speed.decoding,
    }
    for title, measure in measures.items():
        for workload in speed.WORKLOADS:
            steps[f"tpcc's {title}, {workload}"] = partial(measure, workload=workload)
    for tool in ("memcheck", "racecheck", "synccheck"):
        steps[f"compute-sanitizer {tool}"] = partial(correctness.sanitizer, tool=tool)
    for workload in speed.GOALS:
        steps[f"Peer torch.compile, {workload}"] = partial(
            speed.peer, name="torch.compile", workload=workload
        )
    for peer in speed.PEERS:
        for workload in speed.WORKLOADS:
            steps[f"Peer {peer}, {workload}"] = partial(speed.peer, name=peer, workload=workload)
    return steps


def attempt(step: Step, session: Session) -> tuple[str, str]:
    try:
        return "passed", step(session)
    except Skipped as reason:
        return "skipped", str(reason)
    except Failed as reason:
        return "FAILED", str(reason)
    except Exception:  # the remaining steps are still worth having
        return "FAILED", quote(traceback.format_exc())


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    parser.add_argument("tpcc", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--batch", type=int, default=16, help="of the benchmarks; 16 suits 40 GB or more")
    parser.add_argument("--seconds", type=float, default=570, help="after which no step is run")
    parser.add_argument(
        "--only", type=re.compile, default="", help="a pattern for the titles of steps to run"
    )
    args = parser.parse_args()
    if not any(map(args.only.search, all_steps())):
        parser.error("--only matches none of these:\n" + "\n".join(all_steps()))
    return args


def main() -> int:
    args = parse_arguments()
    outcomes: list[str] = []
    args.report.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, args.report.open("w", encoding="utf-8") as report:

        def write(text: str) -> None:
            for stream in (report, sys.stdout):
                print(text, end="", file=stream, flush=True)

        os.environ["TPCC_CACHE_DIR"] = f"{scratch}/cache"
        session = Session(args.tpcc.resolve(), Path(scratch), time.monotonic() + args.seconds, args.batch)
        write(
            "# tpcc on a SIMULATED GPU: no time here means anything\n" if REHEARSING else "# tpcc on a GPU\n"
        )
        for title, step in all_steps().items():
            if step is not correctness.machine and not args.only.search(title):
                continue
            write(f"\n## {title}: ")  # so that a report that is cut short names the step
            start = time.monotonic()
            outcome, details = attempt(step, session)
            outcomes.append(outcome)
            write(f"{outcome} ({time.monotonic() - start:.0f} s)\n\n{details.strip()}\n")
            if step is correctness.machine and outcome != "passed":
                return 3
        counts = [f"{outcomes.count(kind)} {kind.lower()}" for kind in ("passed", "FAILED", "skipped")]
        write(f"\n{', '.join(counts)}.\n")
    return int("FAILED" in outcomes)


if __name__ == "__main__":
    sys.exit(main())
