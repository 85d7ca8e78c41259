#!/usr/bin/env python3
"""Check and benchmark tpcc on a GPU, and write one report. scripts/gpu-check builds tpcc and runs this.

Under scripts/with-sim it rehearses: the models are tiny, and PyTorch runs on the processor.
"""

import argparse
import filecmp
import json
import math
import os
import shutil
import signal
import struct
import subprocess
import sys
import tempfile
import time
from array import array
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
GOLDEN = ROOT / "tests" / "golden"
REHEARSING = "TPCC_SIM" in os.environ
# Relative L2 error of the worst gradient, against f32 on the processor.
TOLERANCES = {"none": 1e-4, "f16": 1e-2, "bf16": 5e-2}


class Failed(Exception):
    pass


class Skipped(Exception):
    pass


@dataclass
class Session:
    tpcc: Path
    scratch: Path
    deadline: float
    batch: int

    def run(self, *command: object, limit: float = 120) -> str:
        """Returns what the command printed. Past its time, it and its children are ended."""
        words = [str(word) for word in command]
        seconds = min(limit, self.deadline - time.monotonic())
        if seconds <= 0:
            raise Failed("no time was left")
        pipe = subprocess.PIPE
        with subprocess.Popen(words, stdout=pipe, stderr=pipe, text=True, start_new_session=True) as child:
            try:
                out, errors = child.communicate(timeout=seconds)
            except subprocess.TimeoutExpired:
                os.killpg(child.pid, signal.SIGKILL)
                raise Failed(f"`{' '.join(words)}` took over {seconds:.0f} s") from None
        if child.returncode:
            raise Failed(
                f"`{' '.join(words)}` exited {child.returncode}:\n```\n{(out + errors)[-3000:]}\n```"
            )
        return out


def small_model(name: str, head_size: int) -> list[object]:
    """Lengths are ragged and the vocabulary is odd. GPT-2 has the epilogues, and Llama the grouped heads."""
    dims = {"L": 1, "B": 1, "T": 131, "V": 1003, "H": 2, "D": 2 * head_size, "F": 256}
    dims |= {"KV": 1} if name == "llama-135m" else {}
    return [ROOT / "models" / f"{name}.json", *(f"-D{dim}={value}" for dim, value in dims.items())]


def write_text(session: Session) -> Path:
    path = session.scratch / "text"
    path.write_bytes(Path(__file__).read_bytes()[:132])
    return path


def in_parallel(jobs: list[Callable[[], str]]) -> list[str]:
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        return list(pool.map(lambda job: job(), jobs))


def machine(session: Session) -> str:
    found = json.loads(
        session.run(session.tpcc, "inspect", ROOT / "models" / "mlp.json", "--target", "cuda", "--json")
    )
    query = ["nvidia-smi", "--query-gpu=name,driver_version,memory.total", "--format=csv,noheader"]
    return f"Target {found['target']}. " + (session.run(*query) if shutil.which(query[0]) else "")


def conformance(session: Session, autocast: str) -> str:
    cases = sorted(GOLDEN.glob("cases/*" if autocast == "none" else "cases/model-*"))
    flags = ["--target", "cuda", *([] if autocast == "none" else ["--autocast", autocast])]
    in_parallel([partial(session.run, session.tpcc, "test", case, *flags) for case in cases])
    return f"{len(cases)} cases match PyTorch in float64."


def gradients(path: Path) -> dict[str, "array[float]"]:
    raw = path.read_bytes()
    start = 8 + struct.unpack_from("<Q", raw)[0]
    spans = {
        name: entry["data_offsets"]
        for name, entry in json.loads(raw[8:start]).items()
        if name.startswith("grad.")
    }
    return {name: array("f", raw[start + first : start + end]) for name, (first, end) in spans.items()}


def against_processor(session: Session, text: Path, name: str, head_size: int) -> str:
    out = session.scratch / f"{name}-{head_size}.safetensors"
    command = [session.tpcc, "run", *small_model(name, head_size), "--inputs", text, "--grads", "-o", out]
    session.run(*command, "--target", "cpu")
    want, worst = gradients(out), []
    for autocast, tolerance in TOLERANCES.items():
        session.run(*command, "--target", "cuda", "--autocast", autocast)
        errors = {
            key: math.dist(got, want[key]) / math.hypot(*want[key]) for key, got in gradients(out).items()
        }
        for key, error in errors.items():
            if not error <= tolerance:
                raise Failed(
                    f"{name}, heads of {head_size}, autocast {autocast}: {key} is off by {error:.1e}"
                )
        worst.append(f"{max(errors.values()):.1e}")
    return f"| {name} | {head_size} | {' | '.join(worst)} |"


def tensor_cores(session: Session) -> str:
    text = write_text(session)
    models = [("gpt2-124m", 64), ("gpt2-124m", 80), ("llama-135m", 128)]
    rows = in_parallel([partial(against_processor, session, text, *model) for model in models])
    return "\n".join(
        [
            "The worst gradient's error.\n",
            "| one layer of | head size | f32 | f16 | bf16 |",
            "| --- " * 5 + "|",
            *rows,
        ]
    )


def repeatability(session: Session) -> str:
    model = (
        small_model("gpt2-124m", 64)
        if REHEARSING
        else [ROOT / "models" / "gpt2-124m.json", "-DL=2", "-DT=512"]
    )
    runs = [session.scratch / name for name in ("first", "second")]
    for folder in runs:
        session.run(
            session.tpcc,
            "train",
            *model,
            "--target",
            "cuda",
            "--autocast",
            "bf16",
            "--data",
            ROOT / "docs" / "architecture.md",
            "--steps",
            3,
            "-o",
            folder,
        )
    if not filecmp.cmp(runs[0] / "model.safetensors", runs[1] / "model.safetensors", shallow=False):
        raise Failed("two runs from one seed gave different weights")
    return "Two runs from one seed gave the same bits."


def sanitizer(session: Session, tool: str) -> str:
    toolkits = [os.environ.get("CUDA_HOME", ""), "/usr/local/cuda"]
    program = shutil.which(
        "compute-sanitizer", path=os.pathsep.join([os.environ["PATH"], *(f"{t}/bin" for t in toolkits if t)])
    )
    if not program or REHEARSING:
        raise Skipped(
            "compute-sanitizer needs a real GPU" if program else "compute-sanitizer is not installed"
        )
    ours = (
        [] if tool == "memcheck" else ["--kernel-name", "regex=^kernel[0-9]+$"]
    )  # cuBLASLt's are slow to check
    # tpcc asks for a cubin that a newer card refuses, and that refusal is no error.
    options = ["--tool", tool, "--error-exitcode", 1, "--report-api-errors", "no", *ours]
    bench = [
        session.tpcc,
        "bench",
        *small_model("gpt2-124m", 64),
        "--target",
        "cuda",
        "--steps",
        1,
        "--autocast",
    ]
    in_parallel(
        [partial(session.run, program, *options, *bench, autocast, limit=60) for autocast in ("none", "bf16")]
    )
    return "No errors, in f32 and under bf16 autocast."


def benchmark(session: Session, workload: str) -> str:
    size = ["--rehearse"] if REHEARSING else ["--batch", str(session.batch)]
    return session.run(
        sys.executable, ROOT / "bench" / "gpu_compare.py", session.tpcc, workload, *size, limit=300
    )


STEPS: dict[str, Callable[[Session], str]] = {
    "Machine": machine,
    **{f"Conformance, autocast {name}": partial(conformance, autocast=name) for name in TOLERANCES},
    "Against the processor": tensor_cores,
    "Repeatability": repeatability,
    **{
        f"compute-sanitizer {tool}": partial(sanitizer, tool=tool)
        for tool in ("memcheck", "racecheck", "synccheck")
    },
    **{f"Speed of {name}": partial(benchmark, workload=name) for name in ("gpt2-124m", "llama-135m")},
}


def attempt(step: Callable[[Session], str], session: Session) -> tuple[str, str]:
    try:
        return "passed", step(session)
    except Skipped as reason:
        return "skipped", str(reason)
    except Failed as reason:
        return "FAILED", str(reason)


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    parser.add_argument("tpcc", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--batch", type=int, default=16, help="of the benchmarks; 16 suits 40 GB or more")
    parser.add_argument("--seconds", type=float, default=570, help="after which the remaining steps fail")
    args = parser.parse_args()
    report = ["# tpcc on a SIMULATED GPU: no time here means anything" if REHEARSING else "# tpcc on a GPU"]
    outcomes: list[str] = []
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TPCC_CACHE_DIR"] = f"{scratch}/cache"
        session = Session(args.tpcc, Path(scratch), time.monotonic() + args.seconds, args.batch)
        for title, step in STEPS.items():
            start = time.monotonic()
            outcome, details = attempt(step, session)
            outcomes.append(outcome)
            heading = f"{title}: {outcome} ({time.monotonic() - start:.0f} s)"
            print(heading if outcome == "passed" else f"{heading}\n{details}", flush=True)
            report += [f"## {heading}", details.strip()]
            args.report.write_text("\n\n".join(report) + "\n")
            if step is machine and outcome != "passed":
                return 3
    print(
        ", ".join(f"{outcomes.count(kind)} {kind.lower()}" for kind in ("passed", "FAILED", "skipped"))
        + f"; see {args.report}"
    )
    return int("FAILED" in outcomes)


if __name__ == "__main__":
    sys.exit(main())
