"""What the steps of scripts/gpu-check share: running commands in time, their data, and their outcomes."""

import json
import os
import re
import signal
import struct
import subprocess
import time
from array import array
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
REHEARSING = "TPCC_SIM" in os.environ
FIRST_SM_WITH_FP8 = 89
# Any other warning may mean that something ran on a slower path than the one to be checked.
HARMLESS_WARNINGS = ("the model is untrained",)


class Failed(Exception):
    pass


class OutOfTime(Failed):
    pass


class Skipped(Exception):
    pass


@dataclass(frozen=True)
class Model:
    """A file in models/, at these dims."""

    name: str
    dims: dict[str, int]

    @property
    def path(self) -> Path:
        return ROOT / "models" / f"{self.name}.json"

    @property
    def arguments(self) -> list[object]:
        return [self.path, *(f"-D{dim}={value}" for dim, value in self.dims.items())]

    @property
    def source(self) -> Any:
        source = json.loads(self.path.read_text())
        source["dims"] |= self.dims
        return source


def environment_for_tpcc() -> dict[str, str]:
    """tpcc looks for NVIDIA's wheels along PYTHONPATH too, so it is shown those of this Python."""
    wheels = find_spec("nvidia")
    packages = (
        [str(Path(folder).parent) for folder in wheels.submodule_search_locations or []] if wheels else []
    )
    folders = filter(None, [os.environ.get("PYTHONPATH"), *packages])
    return os.environ | {"PYTHONPATH": os.pathsep.join(folders)}


def quote(printed: str) -> str:
    return f"\n```\n{printed.strip()[-3000:]}\n```"


@dataclass
class Session:
    program: Path
    scratch: Path
    deadline: float
    batch: int
    step_ms: dict[str, dict[str, float]] = field(default_factory=dict)  # tpcc's, by workload and way
    target: str = ""

    def run(
        self, *command: object, limit: float = 120, environment: dict[str, str] | None = None
    ) -> "subprocess.CompletedProcess[str]":
        """Past its time, the command and its children are ended."""
        words = [str(word) for word in command]
        shown = f"`{' '.join(words)}`"
        seconds = min(limit, self.deadline - time.monotonic())
        if seconds <= 0:
            raise OutOfTime("no time was left")
        pipe = subprocess.PIPE
        with subprocess.Popen(
            words, stdout=pipe, stderr=pipe, errors="replace", env=environment, start_new_session=True
        ) as child:
            try:
                out, errors = child.communicate(timeout=seconds)
            except subprocess.TimeoutExpired as late:
                os.killpg(child.pid, signal.SIGKILL)
                so_far = (late.stdout or b"") + (late.stderr or b"")
                raise OutOfTime(
                    f"{shown} took over {seconds:.0f} s:{quote(so_far.decode(errors='replace'))}"
                ) from None
        if child.returncode:
            raise Failed(f"{shown} exited {child.returncode}:{quote(out + errors)}")
        return subprocess.CompletedProcess(words, 0, out, errors)

    def tpcc(
        self, *arguments: object, under: Iterable[object] = (), limit: float = 120
    ) -> "subprocess.CompletedProcess[str]":
        """tpcc warns of every fallback, so a warning fails the step."""
        done = self.run(*under, self.program, *arguments, limit=limit, environment=environment_for_tpcc())
        warnings = [
            line
            for line in done.stderr.splitlines()
            if "warning: " in line and not any(harmless in line for harmless in HARMLESS_WARNINGS)
        ]
        if warnings:
            raise Failed(f"`{' '.join(done.args)}` fell back, or warned:" + quote("\n".join(warnings)))
        return done

    def need_fp8(self) -> None:
        if int(self.target.removeprefix("cuda:sm_")) < FIRST_SM_WITH_FP8:
            raise Skipped(f"{self.target} has no FP8")

    def figures(self, *arguments: object) -> Any:
        return json.loads(self.tpcc(*arguments, "--json").stdout)


def in_parallel(jobs: list[Callable[[], str]]) -> list[str]:
    """If any job fails, the failure tells how all of them ended."""
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        futures = [pool.submit(job) for job in jobs]
    endings = [str(future.exception() or future.result()) for future in futures]
    if any(future.exception() for future in futures):
        raise Failed("\n\n".join(endings))
    return endings


def real_text(count: int, vocabulary: int) -> list[int]:
    """The manual's words as token ids, repeated as needed. As in any text, a few ids make up most of it."""
    pages = " ".join(page.read_text(encoding="utf-8") for page in sorted(ROOT.glob("docs/*.md")))
    ids: dict[str, int] = {}
    tokens = [ids.setdefault(word, len(ids)) % vocabulary for word in re.findall(r"\w+|\S", pages)]
    return [tokens[position % len(tokens)] for position in range(count)]


def write_text(model: Model, batches: int, path: Path) -> Path:
    """Writes that many whole batches, as a .bin file of 16-bit tokens."""
    dims = model.source["dims"]
    path.write_bytes(array("H", real_text(batches * dims["B"] * dims["T"] + 1, dims["V"])).tobytes())
    return path


def read_gradients(path: Path) -> dict[str, "array[float]"]:
    raw = path.read_bytes()
    start = 8 + struct.unpack_from("<Q", raw)[0]
    spans = {
        name: entry["data_offsets"]
        for name, entry in json.loads(raw[8:start]).items()
        if name.startswith("grad.")
    }
    return {name: array("f", raw[start + first : start + end]) for name, (first, end) in spans.items()}
