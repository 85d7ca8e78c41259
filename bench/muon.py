"""How much sooner Muon brings gpt-mini to AdamW's loss, in steps and in seconds.

Each run has a whole schedule of its own, since a decaying rate is worth much near its end. The last tenth of
the text is held out.
"""

import argparse
import json
import resource
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
TPCC = ROOT / "build" / "tpcc"
MATRICES = ["h.*.attn.*.weight", "h.*.mlp.*.weight"]
SHARES = (0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1)  # of AdamW's steps


@dataclass(frozen=True)
class Run:
    steps: int
    lr: float
    loss: float
    seconds: float
    cpu_seconds: float


def tpcc(*words: object) -> str:
    return subprocess.run([TPCC, *map(str, words)], check=True, stdout=subprocess.PIPE, text=True).stdout


def train(folder: Path, settings: dict[str, Any], steps: int, threads: int, muon_lr: float = 0) -> Run:
    model = json.loads((ROOT / "models" / "gpt-mini.json").read_text())
    model["train"] |= settings | {"schedule": "cosine", "warmup_share": 0.1}
    if muon_lr:
        model["train"]["groups"] = [{"match": MATRICES, "optimizer": "muon", "lr": muon_lr}]
    (folder / "model.json").write_text(json.dumps(model))
    plan, run, how = folder / "model.plan", folder / "run", ["--threads", threads] if threads else []
    tpcc("compile", folder / "model.json", "--target", "cpu", "-o", plan)
    start, cpu_start = time.monotonic(), resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime
    tpcc(
        "train",
        plan,
        "--data",
        folder / "train.txt",
        "--steps",
        steps,
        "-o",
        run,
        "--overwrite",
        "--quiet",
        *how,
    )
    seconds, cpu = time.monotonic() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime - cpu_start
    scores = json.loads(
        tpcc("eval", plan, "--weights", run, "--data", folder / "held-out.txt", "--json", *how)
    )
    result = Run(steps, muon_lr or settings["lr"], scores["loss"], seconds, cpu)
    name = "Muon" if muon_lr else "AdamW"
    print(f"| {name} | {result.lr} | {steps} | {result.loss:.3f} | {seconds:.1f} | {cpu:.1f} |", flush=True)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="by default, the manual and the passes' source")
    parser.add_argument("--steps", type=int, default=400, help="AdamW's")
    parser.add_argument("--adamw-lr", type=float, nargs="+", default=[0.0015, 0.003, 0.006])
    parser.add_argument("--muon-lr", type=float, nargs="+", default=[0.01, 0.02, 0.04])
    parser.add_argument("--threads", type=int, default=0)
    options = parser.parse_args()
    files = [options.text] if options.text else sorted([*ROOT.glob("docs/*.md"), *ROOT.glob("passes/**/*.c")])
    text = b"".join(file.read_bytes() for file in files)
    with tempfile.TemporaryDirectory() as name:
        folder, cut = Path(name), len(text) * 9 // 10
        (folder / "train.txt").write_bytes(text[:cut])
        (folder / "held-out.txt").write_bytes(text[cut:])
        print("| optimizer | lr | steps | held-out loss | seconds | CPU seconds |\n" + "| --- " * 6 + "|")
        runs = [train(folder, {"lr": lr}, options.steps, options.threads) for lr in options.adamw_lr]
        adamw = min(runs, key=lambda run: run.loss)
        rates = options.muon_lr
        for share in SHARES:
            steps = round(share * options.steps)
            runs = [train(folder, {"lr": adamw.lr}, steps, options.threads, lr) for lr in rates]
            muon = min(runs, key=lambda run: run.loss)
            rates = [muon.lr]
            if muon.loss <= adamw.loss:
                print(
                    f"Muon takes {share:.0%} of the steps and {muon.seconds / adamw.seconds:.0%} of the time."
                )
                return
        print("Muon does not reach AdamW's loss.")


if __name__ == "__main__":
    main()
