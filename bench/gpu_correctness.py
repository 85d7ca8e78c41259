"""The steps of scripts/gpu-check that ask whether the GPU's results are right."""

import filecmp
import json
import math
import os
import shutil
from functools import partial
from pathlib import Path
from typing import Any

from gpu_session import (
    REHEARSING,
    ROOT,
    Failed,
    Model,
    Session,
    Skipped,
    in_parallel,
    read_gradients,
    real_text,
    write_text,
)

GOLDEN = ROOT / "tests" / "golden"
# Relative L2 error of the worst gradient, against f32 on the processor.
TOLERANCES = {"none": 1e-4, "f16": 1e-2, "bf16": 5e-2}
# The same, against FP8 on the processor. Any other rounding tips some elements to their next FP8 value.
FP8_TOLERANCE = 0.15
# Absolute error of a decoded token's log-probability.
DECODING_TOLERANCES = {"none": 1e-4, "bf16": 5e-2}


def small_model(name: str, head_size: int) -> Model:
    """Lengths are ragged and the vocabulary is odd. GPT-2 has the epilogues, and Llama the grouped heads."""
    dims = {"L": 1, "B": 1, "T": 131, "V": 1003, "H": 2, "D": 2 * head_size, "F": 256}
    return Model(name, dims | ({"KV": 1} if name == "llama-135m" else {}))


def machine(session: Session) -> str:
    plan = session.figures("inspect", ROOT / "models" / "mlp.json", "--target", "cuda")
    session.target = plan["target"]
    query = ["nvidia-smi", "--query-gpu=name,driver_version,memory.total", "--format=csv,noheader"]
    return f"Target {plan['target']}. " + (session.run(*query).stdout if shutil.which(query[0]) else "")


def conformance(session: Session, autocast: str) -> str:
    cases = sorted(GOLDEN.glob("cases/*" if autocast == "none" else "cases/model-*"))
    flags = ["--target", "cuda", *([] if autocast == "none" else ["--autocast", autocast])]

    def check(case: Path) -> str:
        verdict = session.tpcc("test", case, *flags).stdout.strip()
        # `test` shows no warnings, so a fallback would pass it unseen.
        model, out = case / "model.json", session.scratch / f"{case.name}.safetensors"
        files = ["--weights", case / "weights.safetensors", "--inputs", case / "inputs.safetensors"]
        grads = ["--grads"] if "loss" in json.loads(model.read_text()) else []
        session.tpcc("run", model, *files, *grads, *flags, "-o", out)
        return verdict

    in_parallel([partial(check, case) for case in cases])
    return f"{len(cases)} cases match PyTorch in float64."


def worst_error(got: Any, want: Any, tolerance: float, what: str) -> float:
    errors = {key: math.dist(got[key], values) / math.hypot(*values) for key, values in want.items()}
    for key, error in errors.items():
        if not error <= tolerance:
            raise Failed(f"{what}: {key} is off by {error:.1e}")
    return max(errors.values())


def gradient_errors(session: Session, name: str, head_size: int) -> str:
    model = small_model(name, head_size)
    text = write_text(model, 1, session.scratch / f"{name}-{head_size}.bin")
    out = text.with_suffix(".safetensors")
    command = ["run", *model.arguments, "--inputs", text, "--grads", "-o", out]
    session.tpcc(*command, "--target", "cpu")
    want, worst = read_gradients(out), []
    for autocast, tolerance in TOLERANCES.items():
        session.tpcc(*command, "--target", "cuda", "--autocast", autocast)
        what = f"{name}, heads of {head_size}, autocast {autocast}"
        worst.append(f"{worst_error(read_gradients(out), want, tolerance, what):.1e}")
    return f"| {name} | {head_size} | {' | '.join(worst)} |"


def gradients(session: Session) -> str:
    models = [("gpt2-124m", 64), ("gpt2-124m", 80), ("llama-135m", 128)]
    rows = in_parallel([partial(gradient_errors, session, *model) for model in models])
    heading = ["| one layer of | head size | f32 | f16 | bf16 |", "| --- " * 5 + "|"]
    return "\n".join(["The worst gradient's error, on real text.\n", *heading, *rows])


def fp8(session: Session) -> str:
    session.need_fp8()
    model = small_model("llama-135m", 64)
    text = write_text(model, 1, session.scratch / "fp8.bin")
    found = {}
    for target in ("cpu", "cuda"):
        out = session.scratch / f"fp8-{target}.safetensors"
        how = ["--target", target, "--autocast", "fp8"]
        session.tpcc("run", *model.arguments, *how, "--inputs", text, "--grads", "-o", out)
        found[target] = read_gradients(out)
    error = worst_error(found["cuda"], found["cpu"], FP8_TOLERANCE, "FP8")
    return f"One layer of Llama: the worst gradient is {error:.1e} from the processor's emulation."


def errors_while_alike(got: Any, want: Any) -> list[float]:
    """Of the log-probabilities of two completions, up to where they part."""
    alike = len(os.path.commonprefix([got["tokens"], want["tokens"]]))
    return [abs(got["logprobs"][i] - want["logprobs"][i]) for i in range(alike)]


def decoding(session: Session) -> str:
    """Sampled, since an untrained model's likeliest token is nearly always its last."""
    model = small_model("llama-135m", 128)
    prompt_length, count, samples = (5, 3, 2) if REHEARSING else (100, 31, 4)
    prompt = ",".join(map(str, real_text(prompt_length, model.dims["V"])))
    sampling = ["--tokens", prompt, "--max-tokens", count, "--samples", samples, "--temperature", 1]
    command = ["generate", *model.arguments, *sampling]
    want = session.figures(*command, "--target", "cpu")["completions"]
    lines = []
    for autocast, tolerance in DECODING_TOLERANCES.items():
        got = session.figures(*command, "--target", "cuda", "--autocast", autocast)["completions"]
        errors = [error for pair in zip(got, want, strict=True) for error in errors_while_alike(*pair)]
        # Rounding may tip a draw, and then the two have different pasts. In f32 that is rare.
        fewest_alike = (samples - 1) * count if autocast == "none" else samples
        if len(errors) < fewest_alike:
            raise Failed(f"autocast {autocast}: the GPU drew {got}, but the processor {want}")
        if not all(error <= tolerance for error in errors):
            raise Failed(f"autocast {autocast}: log-probabilities are off by {errors}")
        lines.append(
            f"- Autocast {autocast}: {len(errors)} of {samples * count} tokens are the processor's, "
            f"with log-probabilities within {max(errors):.1e}."
        )
    return "\n".join(["One layer of Llama, with heads of 128.\n", *lines])


def repeatability(session: Session) -> str:
    model = small_model("gpt2-124m", 64) if REHEARSING else Model("gpt2-124m", {"L": 2, "T": 512})
    text = write_text(model, 3, session.scratch / "repeated.bin")
    command = ["train", *model.arguments, "--target", "cuda", "--autocast", "bf16", "--data", text]
    runs = [session.scratch / name for name in ("first", "second")]
    for folder in runs:
        session.tpcc(*command, "--steps", 3, "-o", folder)
    if not filecmp.cmp(runs[0] / "model.safetensors", runs[1] / "model.safetensors", shallow=False):
        raise Failed("two runs from one seed gave different weights")
    return "Two runs from one seed gave the same bits."


def sanitizer(session: Session, tool: str) -> str:
    toolkits = [os.environ.get("CUDA_HOME"), "/usr/local/cuda"]
    folders = [os.environ["PATH"], *(f"{toolkit}/bin" for toolkit in toolkits if toolkit)]
    program = shutil.which("compute-sanitizer", path=os.pathsep.join(folders))
    if not program or REHEARSING:
        raise Skipped("compute-sanitizer " + ("needs a real GPU" if program else "is not installed"))
    # tpcc asks for a cubin that a newer card refuses, and that refusal is no error.
    under = [program, "--tool", tool, "--error-exitcode", 1, "--report-api-errors", "no"]
    if tool != "memcheck":  # cuBLASLt's kernels are slow to check
        under += ["--kernel-name", "regex=^kernel[0-9]+$"]

    def check(model: Model, autocast: str) -> str:
        how = ["--target", "cuda", "--autocast", autocast]
        session.tpcc("bench", *model.arguments, *how, "--steps", 1, under=under, limit=40)
        return f"- {model.name}, autocast {autocast}: no errors."

    gpt, llama = small_model("gpt2-124m", 64), small_model("llama-135m", 128)
    try:
        runs = [(gpt, "none"), (gpt, "bf16"), (llama, "bf16")]
        return "\n".join(in_parallel([partial(check, *run) for run in runs]))
    except Failed as failure:
        if "Device not supported" in str(failure):
            raise Skipped("compute-sanitizer does not support this device") from None
        raise
