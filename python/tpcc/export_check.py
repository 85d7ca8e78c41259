"""Runs an exported model beside its original's results, whichever framework those came from."""

import json
import os
import tempfile
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from tpcc.errors import BadInputError, MismatchError
from tpcc.fixed_draws import fix_draws
from tpcc.loading import compile
from tpcc.session import Array, Arrays

# Relative L2 errors, by tensor.
TOLERANCE, HALF_TOLERANCE = 1e-3, 5e-2
# tpcc may be this many times as far from the exact result as the original's own rounding takes it.
ROUNDING_MARGIN = 8
WEIGHTED_SUM = "check.weighted_sum"


@dataclass
class Reference:
    """What the original gives for one batch."""

    occasion: str  # such as "on the example"
    inputs: Arrays
    # Named values in the order to compare them, and then grad.PARAMETER. Best computed in float64.
    results: Arrays
    # If there are any, the gradients are not the loss's, but those of the sum of each value times these.
    cotangents: Arrays = field(default_factory=dict)
    # The same results under other roundings, which tell an ill-conditioned result from a wrong one.
    # They are read only while something differs, so a generator costs nothing otherwise.
    rounded: Iterable[Arrays] = ()
    tolerance: float = TOLERANCE


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """An empty folder, whose files move into `folder` only if the block ends without an error."""
    same_disk = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    with tempfile.TemporaryDirectory(prefix=".tpcc-export-", dir=same_disk) as scratch:
        yield Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        for file in Path(scratch).iterdir():
            os.replace(file, folder / file.name)


def check_export(folder: Path, original: str, references: Iterable[Reference]) -> None:
    """Raises MismatchError at the first result that differs. `original` is a name, such as "PyTorch"."""
    for reference in references:
        try:
            difference = _first_difference(_run(folder, reference), reference)
        except BadInputError as error:
            raise MismatchError(
                f"the export does not run {reference.occasion}, where {original} does: {error}"
            ) from error
        if difference:
            raise MismatchError(
                f"the export differs from {original} {reference.occasion}: {difference}."
                " Nothing was written; check=False writes it regardless"
            )


def _size_for(model: dict[str, Any], inputs: Arrays) -> None:
    for name, array in inputs.items():
        for dim, size in zip(model["inputs"][name]["shape"], array.shape, strict=False):
            if dim in model.get("dims", {}):
                model["dims"][dim] = size


def _use_weighted_sum_as_loss(model: dict[str, Any], cotangents: Arrays) -> None:
    model["nodes"].append({"out": WEIGHTED_SUM, "op": "full", "shape": [], "value": 0})
    for name, cotangent in cotangents.items():
        model["inputs"][f"cotangent.{name}"] = {"shape": list(cotangent.shape), "dtype": "f32"}
        model["nodes"] += [
            {"out": "check.term", "op": "reshape", "in": [name], "shape": list(cotangent.shape)},
            {"out": "check.term", "op": "mul", "in": ["check.term", f"cotangent.{name}"]},
            {"out": "check.term", "op": "sum", "in": ["check.term"]},
            {"out": WEIGHTED_SUM, "op": "add", "in": [WEIGHTED_SUM, "check.term"]},
        ]
    model["loss"] = WEIGHTED_SUM


def _run(folder: Path, reference: Reference) -> Arrays:
    model = json.loads((folder / "model.json").read_text(encoding="utf-8"))
    _size_for(model, reference.inputs)
    fix_draws(model)
    if reference.cotangents:
        _use_weighted_sum_as_loss(model, reference.cotangents)
    inputs = reference.inputs | {f"cotangent.{name}": x for name, x in reference.cotangents.items()}
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # they come again when the user compiles it
        file = Path(scratch, "model.json")
        file.write_text(json.dumps(model), encoding="utf-8")
        with compile(file, weights=folder, target="cpu") as compiled:
            return compiled.run(inputs, outputs=list(reference.results))


def _rms(*arrays: Array) -> float:
    """Of the finite elements."""
    finite = (array[np.isfinite(array)].astype(np.float64) for array in arrays)
    squares = sum(float(np.square(part).sum()) for part in finite)
    return float(np.sqrt(squares / max(sum(array.size for array in arrays), 1)))


def _gaps(got: Array, want: Array) -> Array:
    """Infinite where only one is finite, and zero where the original has no number to offer."""
    got, want = got.astype(np.float64), want.astype(np.float64)
    gaps = np.where((got == want) | np.isnan(want), 0, np.abs(got - want))
    return np.where(np.isnan(gaps), np.inf, gaps)


def _is_close(got: Array, want: Array, allowed: float, rounded: Array | None = None) -> bool:
    """Axes of size 1 do not count: an export keeps a batch of one that its original squeezes away."""
    got, want, other = got.squeeze(), want.squeeze(), (want if rounded is None else rounded).squeeze()
    if not got.shape == want.shape == other.shape:
        return False
    if want.dtype.kind != "f":
        return bool(((got == want) | (got == other)).all())
    gaps, noise = _gaps(got, want), _gaps(other, want)
    overflows = np.isinf(noise)  # under one of the original's own roundings
    if np.isinf(gaps[~overflows]).any():
        return False
    return _rms(np.where(overflows, 0, gaps)) <= allowed + ROUNDING_MARGIN * _rms(noise)


def _scales(results: Arrays) -> dict[str, float]:
    """Each result's size, or a floor for one that is truly zero."""
    typical_gradient = _rms(*(x for name, x in results.items() if name.startswith("grad."))) or 1e-2
    scales = {}
    for name, x in results.items():
        floor = 0.05 * typical_gradient if name.startswith("grad.") else 0.1 if x.size == 1 else 1e-3
        scales[name] = max(_rms(x), floor, 1e-30)
    return scales


@np.errstate(all="ignore")
def _first_difference(got: Arrays, reference: Reference) -> str | None:
    want, scales = reference.results, _scales(reference.results)
    allowed = {name: reference.tolerance * scale for name, scale in scales.items()}
    differing = [name for name in want if not _is_close(got[name], want[name], allowed[name])]
    roundings = iter(reference.rounded)
    while differing and (rounded := next(roundings, None)) is not None:
        differing = [n for n in differing if not _is_close(got[n], want[n], allowed[n], rounded.get(n))]
    if not differing:
        return None
    name = differing[0]
    return _describe(name, got[name], want[name], scales[name])


def _describe(name: str, got: Array, want: Array, scale: float) -> str:
    if got.squeeze().shape != want.squeeze().shape:
        return f"'{name}' has the shape {list(got.shape)}, not {list(want.shape)}"
    want = want.reshape(got.shape)
    gaps = _gaps(got, want)
    worst = np.unravel_index(gaps.argmax(), gaps.shape)
    place = f" at {[int(i) for i in worst]}" if worst else ""
    error = np.sqrt(np.mean(np.square(gaps))) / scale
    return f"'{name}' is {got[worst]:.7g}{place}, not {want[worst]:.7g} (relative error {error:.1e})"
