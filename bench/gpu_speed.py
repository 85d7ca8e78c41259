"""The steps of scripts/gpu-check that time tpcc, and then its peers, under autocast."""

import json
import re
import shutil
import sys
import time
from importlib.util import find_spec
from pathlib import Path

from gpu_session import REHEARSING, ROOT, Failed, Model, OutOfTime, Session, Skipped, real_text, write_text

WORKLOADS = {
    "gpt2-124m": Model("gpt2-124m", {}),
    "llama-135m": Model("llama-135m", {}),
    "a Llama with heads of 128": Model("llama-135m", {"D": 1024, "H": 8, "KV": 2, "F": 2816, "L": 8}),
}
QWEN = {"V": 151936, "KV": 2, "theta": 1_000_000, "qkv_bias": 1}
# With the tokens a second that llmq publishes for an H100 in bf16.
GOALS = {
    "Qwen2.5-0.5B's shape": (Model("llama-135m", QWEN | {"D": 896, "H": 14, "F": 4864, "L": 24}), 149_000),
    "Qwen2.5-1.5B's shape": (Model("llama-135m", QWEN | {"D": 1536, "H": 12, "F": 8960, "L": 28}), 59_000),
}
HALF_BATCH = "Qwen2.5-1.5B's shape"  # or PyTorch would not fit in 80 GB
# How tpcc is timed. Its peers always run in bf16, with PyTorch's default attention, whose bits may vary.
WAYS = {
    "bf16": ["--autocast", "bf16"],
    "bf16 with --attention fastest": ["--autocast", "bf16", "--attention", "fastest"],
    "FP8": ["--autocast", "fp8"],
}
PEERS = ("eager", "torch.compile")
HOW = ["--target", "cuda", *WAYS["bf16"]]
STEPS = 2 if REHEARSING else 30


def model_of(session: Session, workload: str) -> Model:
    full = WORKLOADS.get(workload) or GOALS[workload][0]
    if not REHEARSING:
        batch = max(session.batch // 2, 1) if workload == HALF_BATCH else session.batch
        return Model(full.name, full.dims | {"B": batch, "T": 1024})
    dims = full.source["dims"]
    tiny = {"B": 1, "T": 16, "L": 1, "V": 131, "D": dims["D"] // dims["H"], "H": 1, "F": 64}
    return Model(full.name, full.dims | tiny | ({"KV": 1} if "KV" in dims else {"P": 16}))


def training(session: Session, workload: str, way: str = "bf16") -> str:
    model, how = model_of(session, workload), ["--target", "cuda", *WAYS[way]]
    if way == "FP8":
        session.need_fp8()
    start = time.monotonic()
    plan = session.figures("inspect", *model.arguments, *how)
    compile_seconds = time.monotonic() - start
    step_ms = session.figures("bench", *model.arguments, *how, "--steps", STEPS)["step_ms"]
    session.step_ms.setdefault(workload, {})[way] = step_ms
    goal = f" llmq publishes {GOALS[workload][1]:,} tokens/s in bf16." if workload in GOALS else ""
    batch, length = model.dims["B"], model.dims["T"]
    return (
        f"B = {batch}, T = {length}, random ids: **{step_ms:.4g} ms a step**, or "
        f"{1e3 * batch * length / step_ms:,.0f} tokens/s. It is {plan['launches']} launches, modelled at "
        f"{plan['modelled_h100_ms']:.3g} ms on an H100, and compiled in {compile_seconds:.1f} s.{goal}"
    )


def kernels(session: Session, workload: str) -> str:
    profile = ["--profile", "--trace", session.scratch / "trace.json"]
    found = session.figures("bench", *model_of(session, workload).arguments, *HOW, "--steps", STEPS, *profile)
    rows = [
        f"| {k['ms']:.3f} | {k['launches']} | {k['gflop_per_s']:.0f} | {k['gb_per_s']:.0f} | {k['kernel']} |"
        for k in found["kernels"]
    ]
    return "\n".join(["| ms | launches | GFLOP/s | GB/s | kernel |", "| --- " * 5 + "|", *rows])


def train(session: Session, model: list[object], data: Path, *flags: object) -> tuple[list[float], str]:
    """Returns the losses, and what the run said. Its weights are left beside the data."""
    log, run = data.with_name("log.jsonl"), data.with_name("run")
    shutil.rmtree(run, ignore_errors=True)
    said = session.tpcc("train", *model, *HOW, "--data", data, *flags, "--log", log, "-o", run).stderr
    return [json.loads(line)["loss"] for line in log.read_text().splitlines()], said


def training_on_text(session: Session, workload: str) -> str:
    """Common words make the embedding's gradient slower than random ids do."""
    model = model_of(session, workload)
    text = write_text(model, 1 if REHEARSING else STEPS, session.scratch / "text.bin")
    losses, said = train(session, model.arguments, text, "--steps", STEPS)
    if not losses[-1] < losses[0]:
        raise Failed(f"the loss did not fall: {losses}")
    rates = re.findall(r"([\d,]+) tokens/s", said)  # the first is of the first step alone
    return (
        f"**{rates[-1]} tokens/s.** In {STEPS} steps the loss fell from {losses[0]:.3f} to {losses[-1]:.3f}."
    )


def decoding(session: Session, workload: str) -> str:
    batched = model_of(session, workload)
    model = Model(batched.name, batched.dims | {"B": 1})
    prompt_length, count = (4, 2) if REHEARSING else (128, 256)
    prompt = ",".join(map(str, real_text(prompt_length, model.source["dims"]["V"])))
    sampling = ["--tokens", prompt, "--max-tokens", count, "--stop", "none"]
    seconds = session.figures("generate", *model.arguments, *HOW, *sampling)["seconds"]
    return f"**{count / seconds:.4g} tokens/s** for {count} tokens, counting a prompt of {prompt_length}."


def folder_for_peers(session: Session, workload: str) -> Path:
    """The model, a batch, tpcc's first weights and its loss on them. It is made once."""
    from safetensors.numpy import save_file  # only the peers need these
    from workloads import Workload, random_batch

    model, folder = model_of(session, workload), session.scratch / workload
    if not (folder / "loss.json").exists():
        folder.mkdir(exist_ok=True)
        save_file(random_batch(Workload(model.name, model.dims)), folder / "batch.safetensors")
        (folder / "model.json").write_text(json.dumps(model.source))
        still = folder / "still.json"  # SGD has no state to save
        still.write_text(json.dumps(model.source | {"train": {"optimizer": "sgd", "lr": 0}}))
        [loss], _ = train(session, [still], folder / "batch.safetensors", "--steps", 1)
        (folder / "run" / "model.safetensors").rename(folder / "weights.safetensors")
        shutil.rmtree(folder / "run")
        (folder / "loss.json").write_text(json.dumps(loss))
    return folder


def peer(session: Session, name: str, workload: str) -> str:
    missing = [package for package in ("torch", "numpy", "safetensors") if not find_spec(package)]
    if missing:
        raise Skipped(f"{sys.executable} lacks {', '.join(missing)}")
    if workload not in session.step_ms:
        raise Skipped("tpcc has no time to compare with")
    try:
        folder = folder_for_peers(session, workload)
        script = [sys.executable, ROOT / "bench" / "gpu_compare.py"]
        done = session.run(*script, folder, name, "cpu" if REHEARSING else "cuda", STEPS, limit=200)
    except OutOfTime as late:  # which is no fault of tpcc's
        raise Skipped(str(late)) from None
    found = json.loads(done.stdout.splitlines()[-1])
    loss = json.loads((folder / "loss.json").read_text())
    if not abs(found["first_loss"] - loss) < 0.02 * loss:
        raise Failed(f"its first loss is {found['first_loss']}, but tpcc's is {loss}")
    ratios = [
        f"{found['step_ms'] / own:.2f}× as fast in {way}" for way, own in session.step_ms[workload].items()
    ]
    return (
        f"PyTorch {found['version']}: {found['step_ms']:.4g} ms a step in bf16, so "
        f"**tpcc is {', '.join(ratios)}**. Its first step took {found['first_step_s']:.1f} s."
    )
