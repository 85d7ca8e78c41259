#!/usr/bin/env python3
"""Runs PyTorch's own operator samples (op_db) through from_torch, and compares values and gradients.

An op is *right* only if every sample that is tried is. It is *refused* if from_torch says that it cannot
take one of them, and otherwise *wrong* or *crashed*. Either of those fails the run, and so does a refusal
that docs/pytorch-ops.md does not list. The samples of several ops share one module, in which each float that
can have a gradient is a parameter. from_torch's own check is off.
"""

import argparse
import gc
import json
import multiprocessing
import os
import random
import re
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tpcc
from torch import Tensor
from torch.export import decomp_utils, exported_program
from torch.testing._internal import common_methods_invocations as invocations
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

# By category, patterns of the names that are left out.
EXCLUDED = {
    "complex": r"view_as_real view_as_complex complex imag polar cdouble cfloat chalf .*\.complex",
    "sparse": r"sparse\..* to_sparse",
    "random": r"""cauchy exponential geometric log_normal normal.* uniform rand.* multinomial bernoulli
        .*_lowrank nn.functional.(dropout.*|alpha_dropout|.*dropout.with_train|rrelu|fractional_max.*)""",
    "FFT": r"fft\.(?!i?fftshift).* i?stft",
    "factorisation": r"""cholesky.* geqrf lu.* qr ormqr svd pinverse logdet triangular_solve norm.nuc
        linalg.(cholesky|cond|det|eig|householder|inv|ldl|lstsq|lu|matrix_rank).*
        linalg.(pinv|qr|slogdet|solve|svd|tensor).*""",
    "special function": r"special\..* i0 igammac? .*gamma.* erfinv",
    "private": r"_[^_].* torch\..* jiterator_.* .*\.without_cudnn",
    "data-dependent": "item allclose equal masked_select unique.* nonzero argwhere bincount",
}
UNINITIALISED = r"(new_)?empty.*"  # only their shapes mean anything
RTOL, ATOL = 1e-3, 1e-5  # for each element; ATOL is also scaled by the tensor's largest
ROUNDING_MARGIN = 4  # tpcc may be so many times as far from float64 as PyTorch's f32 is
OPS_IN_A_MODULE = 12  # since an export takes half a second however small it is
SECONDS_FOR_A_MODULE = 600
MANUAL = Path(__file__).parents[2] / "docs" / "pytorch-ops.md"
KINDS = ("right", "refused", "wrong", "crashed")
Verdict = tuple[str, str]  # its kind, and why


def name_of(op: Any) -> str:
    return f"{op.name}.{op.variant_test_name}".rstrip(".")


def short_name(name: str) -> str:
    return name.removeprefix("nn.functional.")


def exclusion(name: str) -> str | None:
    return next((why for why, names in EXCLUDED.items() if re.fullmatch("|".join(names.split()), name)), None)


def listed_refusals() -> set[str]:
    section = MANUAL.read_text().partition("## What is refused")[2].partition("\n## ")[0]
    return set(re.findall(r"`([\w.]+)`", section))


def choose_samples(op: Any, most: int, seed: int) -> list[Any]:
    """In f32, or in i64 if the op takes no floats. Dropout is turned off."""
    dtype = torch.float32 if op.supports_dtype(torch.float32, "cpu") else torch.int64
    has_gradient = op.supports_autograd and dtype.is_floating_point
    torch.manual_seed(seed)
    samples = list(op.sample_inputs_func(op, "cpu", dtype, has_gradient))
    for sample in samples:
        sample.kwargs |= {"dropout_p": 0.0} if "dropout_p" in sample.kwargs else {}
        sample.kwargs |= {"training": False} if "multi_head" in op.name else {}
    if not most or len(samples) <= most:
        return samples
    return [samples[i] for i in sorted(random.Random(seed).sample(range(len(samples)), most))]


class Samples(torch.nn.Module):
    """It calls the op on each sample, and returns all the tensors that come back."""

    def __init__(self, op: Any, samples: list[Any]) -> None:
        super().__init__()
        self.call = op.op
        self.leaves, self.structure = tree_flatten([(s.input, s.args, s.kwargs) for s in samples])
        self.places = [place for place, x in enumerate(self.leaves) if isinstance(x, Tensor)]
        self.views = {}  # as_strided reads the memory around its operand, which must therefore be kept
        for place in self.places:
            x, self.leaves[place] = self.leaves[place], None
            if op.name == "as_strided" and x._base is not None:
                self.views[place], x = (x.shape, x.stride(), x.storage_offset()), x._base
            if x.requires_grad:
                self.register_parameter(f"operand{place}", torch.nn.Parameter(x.detach().clone()))
            else:
                self.register_buffer(f"operand{place}", x.clone())

    def forward(self) -> dict[str, Tensor]:
        leaves = list(self.leaves)
        for place in self.places:
            leaves[place] = getattr(self, f"operand{place}")
        for place, geometry in self.views.items():
            leaves[place] = leaves[place].as_strided(*geometry)
        results = {}
        for number, (first, args, kwargs) in enumerate(tree_unflatten(leaves, self.structure)):
            returned = tree_leaves(self.call(first, *args, **kwargs))
            results |= {f"sample{number}_{i}": y for i, y in enumerate(returned) if isinstance(y, Tensor)}
        return results


class Ops(torch.nn.ModuleDict):
    def forward(self) -> dict[str, Tensor]:
        return {f"{key}.{name}": y for key, samples in self.items() for name, y in samples().items()}


def as_array(x: Tensor) -> Any:
    return (x.double() if x.is_floating_point() else x).numpy(force=True)


def cotangent(shape: Any) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def in_pytorch(module: Ops) -> dict[str, Tensor]:
    """The results, and the gradients of their sum, each element weighted at random."""
    results = module()
    terms = [(y * cotangent(y.shape)).sum() for y in results.values() if y.requires_grad]
    if not terms:
        return results
    params = dict(module.named_parameters())
    gradients = torch.autograd.grad(sum(terms), list(params.values()), materialize_grads=True)
    return results | {f"grad.{name}": x.to_dense() for name, x in zip(params, gradients, strict=True)}


def in_tpcc(folder: Path, wanted: dict[str, Tensor]) -> dict[str, Any]:
    """The export gets the same weighted sum as its loss."""
    model = json.loads((folder / "model.json").read_text())
    # A scalar that comes first has been taken for the loss, and renamed.
    names = {name: "loss" if "loss" in model and not i else name for i, name in enumerate(wanted)}
    inputs = {}
    model["nodes"].append({"out": "total", "op": "full", "shape": [], "value": 0})
    for name, y in wanted.items():
        if y.requires_grad and not name.startswith("grad."):
            inputs[f"weights.{name}"] = cotangent(y.shape).numpy()
            model["inputs"][f"weights.{name}"] = {"shape": list(y.shape)}
            model["nodes"] += [
                {"out": "term", "op": "mul", "in": [names[name], f"weights.{name}"]},
                {"out": "term", "op": "sum", "in": ["term"]},
                {"out": "total", "op": "add", "in": ["total", "term"]},
            ]
    (folder / "model.json").write_text(json.dumps(model | {"loss": "total"}))
    with tpcc.compile(folder, target="cpu") as compiled:
        got = compiled.run(inputs, outputs=list(names.values()))
    return {name: got[own] for name, own in names.items()}


def difference(name: str, got: Any, expected: Tensor, has_values: bool, slack: float = 0) -> str | None:
    """Where PyTorch's gradient is NaN, tpcc's may be a number."""
    want = as_array(expected)
    if got.shape != want.shape or (got.dtype.kind in "biu") != (want.dtype.kind in "biu"):
        return f"{name} is {got.dtype}{list(got.shape)}, not {expected.dtype}{list(want.shape)}"
    if want.dtype.kind == "f":
        scale = max(np.abs(want[np.isfinite(want)]).max(initial=0), 1)
        rtol = max(RTOL, 2 * torch.finfo(expected.dtype).eps)
        agrees = np.isclose(got.astype(np.float64), want, rtol, ATOL * scale + slack, equal_nan=True)
        agrees |= np.isnan(want) & name.startswith("grad.")
    else:
        agrees = got == want
    if not has_values or agrees.all():
        return None
    place = tuple(int(i) for i in np.argwhere(~agrees)[0])
    return f"{name}{list(place)} is {got[place]}, not {want[place]}"


def compare(op: Any, key: str, samples: Samples, got: dict[str, Any], wanted: dict[str, Tensor]) -> Verdict:
    """PyTorch's f32 has errors of its own, so what differs from it is then compared with its float64."""
    has_values = not re.fullmatch(UNINITIALISED, op.name)
    own = [name for name in wanted if name.removeprefix("grad.").startswith(f"{key}.")]
    if not own:
        return "refused", "it gives no tensor"
    problems = {name: why for name in own if (why := difference(name, got[name], wanted[name], has_values))}
    exact = in_pytorch(Ops({key: samples}).double()) if problems else {}
    for name, why in problems.items():
        error = np.abs(as_array(wanted[name]).astype(np.float64) - as_array(exact[name]))
        slack = (
            ROUNDING_MARGIN * error[np.isfinite(error)].max(initial=0) if got[name].dtype.kind == "f" else 0
        )
        if difference(name, got[name], exact[name], has_values, slack):
            return "wrong", why
    return "right", ""


def judge(ops: list[Any], most: int, seed: int) -> list[Verdict]:
    module = Ops({f"op{i}": Samples(op, choose_samples(op, most, seed)) for i, op in enumerate(ops)})
    with tempfile.TemporaryDirectory() as folder:
        try:
            tpcc.from_torch(module, (), folder, check=False)
        except tpcc.UnsupportedError as refusal:
            return [("refused", re.sub(r", at \S+:\d+.*|^tpcc cannot .*\n", "", str(refusal)))]
        wanted = in_pytorch(module)
        got = in_tpcc(Path(folder), wanted)
    return [compare(op, key, module[key], got, wanted) for key, op in zip(module, ops, strict=True)]


def judge_apart(ops: list[Any], most: int, seed: int) -> list[Verdict]:
    """In a copy of this process, which a crash may end. If the whole module fails, each half is tried."""

    def work() -> None:
        try:
            sender.send(judge(ops, most, seed))
        except Exception as error:
            sender.send([("crashed", f"{type(error).__name__}: {error}")])

    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=work)
    process.start()
    sender.close()
    try:
        verdicts = receiver.recv() if receiver.poll(SECONDS_FOR_A_MODULE) else [("crashed", "it hung")]
    except EOFError:
        verdicts = [("crashed", "its process died")]
    process.kill()
    process.join()
    if len(verdicts) == len(ops):
        return verdicts
    half = len(ops) // 2
    return judge_apart(ops[:half], most, seed) + judge_apart(ops[half:], most, seed)


def warm_up() -> None:
    """Does once what each copy of this process would repeat: lazy imports, and torch.export's list of ops."""
    composites = exported_program._collect_all_valid_cia_ops()
    exported_program._collect_all_valid_cia_ops = decomp_utils._collect_all_valid_cia_ops = composites.copy
    judge([op for op in invocations.op_db if op.name == "eq"], 1, 0)  # autograd would not survive a fork
    gc.freeze()


def chosen_ops(options: argparse.Namespace, earlier: dict[str, Verdict]) -> list[Any]:
    ops = [op for op in invocations.op_db if not exclusion(name_of(op))]
    if options.count:
        ops = random.Random(options.seed).sample(ops, options.count)
    settled = {name for name, (kind, _) in earlier.items() if kind == "right"}
    return [op for op in ops if re.search(options.only, name_of(op)) and name_of(op) not in settled]


def in_modules(ops: list[Any], alone: set[str]) -> Iterator[list[Any]]:
    """An op that is likely to fail would take its neighbours with it."""
    others = [op for op in ops if short_name(name_of(op)) not in alone]
    yield from (others[i : i + OPS_IN_A_MODULE] for i in range(0, len(others), OPS_IN_A_MODULE))
    yield from ([op] for op in ops if short_name(name_of(op)) in alone)


def list_exclusions() -> None:
    for category in EXCLUDED:
        names = [name_of(op) for op in invocations.op_db if exclusion(name_of(op)) == category]
        print(f"{category} ({len(names)}): {' '.join(names)}\n")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", metavar="PATTERN", help="the ops in whose names this is found")
    parser.add_argument("--samples", type=int, default=4, help="at most so many for each op; 0 is all")
    parser.add_argument("--count", type=int, help="so many of the ops, chosen by the seed")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--record", type=Path, help="a file of verdicts: ops that it has as right are not run"
    )
    parser.add_argument("--at-least", type=int, default=1, help="fail if fewer ops are right")
    parser.add_argument("--excluded", action="store_true", help="list the ops that are left out")
    options = parser.parse_args()
    if options.excluded:
        list_exclusions()
        return 0
    os.environ.setdefault("TPCC_CFLAGS", "-Og")
    warnings.simplefilter("ignore")
    invocations.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)  # nothing here draws
    warm_up()
    verdicts = json.loads(options.record.read_text()) if options.record and options.record.exists() else {}
    listed = listed_refusals()
    doubtful = listed | {short_name(name) for name in verdicts}
    for ops in in_modules(chosen_ops(options, verdicts), doubtful):
        for op, (kind, why) in zip(ops, judge_apart(ops, options.samples, options.seed), strict=True):
            verdicts[name_of(op)] = kind, why
            if kind != "right":
                print(f"{kind:8}{name_of(op)}: {' '.join(why.split())[:250]}", flush=True)
        if options.record:
            options.record.write_text(json.dumps(verdicts, indent=0))
    counts = Counter(kind for kind, _ in verdicts.values())
    print(f"of {len(verdicts)} ops:", ", ".join(f"{counts[kind]} {kind}" for kind in KINDS))
    unlisted = {short_name(name) for name, (kind, _) in verdicts.items() if kind == "refused"} - listed
    if unlisted:
        print(f"refused, but not in {MANUAL.name}:", *sorted(unlisted))
    return int(bool(counts["wrong"] or counts["crashed"] or unlisted) or counts["right"] < options.at_least)


if __name__ == "__main__":
    sys.exit(main())
