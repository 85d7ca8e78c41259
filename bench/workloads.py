"""The workloads, and the weights and batch that tpcc and its peers all start from."""

import json
import subprocess
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

ROOT = Path(__file__).resolve().parent.parent
ALL_PEERS = ("eager", "compile", "jax")


@dataclass(frozen=True)
class Workload:
    model: str  # in models/
    dims: dict[str, int] = field(default_factory=dict)
    peers: tuple[str, ...] = ("eager",)
    checked_steps: int = 3

    @property
    def path(self) -> Path:
        return ROOT / "models" / f"{self.model}.json"

    @property
    def arguments(self) -> list[str]:
        return [str(self.path), *(f"-D{name}={value}" for name, value in self.dims.items())]

    @property
    def source(self) -> Any:
        """The model's file, at these dims."""
        source = json.loads(self.path.read_text())
        source["dims"] |= self.dims
        return source


WORKLOADS = {
    **{name: Workload(name, peers=ALL_PEERS) for name in ("mlp", "gpt-mini", "gpt2-124m", "llama-135m")},
    # It magnifies rounding: by its third loss, PyTorch in f32 has left PyTorch in float64 too.
    "retnet-350m": Workload("retnet-350m", checked_steps=2),
    **{name: Workload(name) for name in ("opt-125m-postnorm", "grpo-llama")},
    "gpt-mini-2048": Workload("gpt-mini", {"T": 2048}),
    "gpt-odd": Workload("gpt-mini", {"B": 3, "T": 131, "V": 1021, "D": 315, "H": 5, "F": 1259, "L": 3}),
}


def run(*command: object) -> bytes:
    return subprocess.run([str(word) for word in command], check=True, stdout=subprocess.PIPE).stdout


def figures(*command: object) -> Any:
    return json.loads(run(*command))


def random_batch(workload: Workload) -> dict[str, Any]:
    random, dims = np.random.default_rng(0), workload.source["dims"]

    def ids(bound: str, *shape: str) -> Any:
        return random.integers(dims[bound], size=[dims[axis] for axis in shape], dtype=np.int32)

    if workload.model == "mlp":
        return {"x": random.standard_normal((dims["B"], dims["D"]), np.float32), "y": ids("C", "B")}
    if workload.model != "grpo-llama":
        return {"input_ids": ids("V", "B", "T"), "targets": ids("V", "B", "T")}
    scored = (dims["B"], dims["G"], dims["T"] - 1)
    return {
        "prompt": ids("V", "B", "P"),
        "completions": ids("V", "B", "G", "T"),
        "old_logprobs": np.full(scored, -np.log(dims["V"]), np.float32),
        "mask": np.ones(scored, np.float32),
        "rewards": random.standard_normal(scored[:2], np.float32),
    }


def prepare(tpcc: Path, workload: Workload, folder: Path, steps: int, *flags: str) -> list[float]:
    """Writes what a peer needs into the folder, and returns tpcc's losses on it, for that many steps."""
    save_file(random_batch(workload), folder / "batch.safetensors")
    (folder / "model.json").write_text(json.dumps(workload.source))
    train = [tpcc, "train", *workload.arguments, *flags, "--data", folder / "batch.safetensors"]
    train += ["--log", folder / "log.jsonl", "--steps"]
    for name, rest in (("first", [1, "--lr", 0]), ("later", [steps])):
        subprocess.run(
            [str(word) for word in (*train, *rest, "-o", folder / name)], check=True, capture_output=True
        )
        (folder / name / "checkpoint.safetensors").unlink()
    (folder / "first" / "model.safetensors").rename(folder / "weights.safetensors")
    return [json.loads(line)["loss"] for line in (folder / "log.jsonl").read_text().splitlines()]
