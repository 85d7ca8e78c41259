"""DPO's reference: the log-probabilities of the model as the run starts, computed once and cached."""

import hashlib
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from tqdm import tqdm

from tpcc.conversations.prepared import Prepared
from tpcc.session import Array, Session
from tpcc.tuning.packing import Packing


def identify_model(sources: Sequence[Path], flags: Sequence[str]) -> str:
    files = (
        file
        for source in sources
        for file in (sorted(source.glob("*.safetensors")) if source.is_dir() else [source])
    )
    stamps = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files if file.exists()]
    return hashlib.sha256(repr((stamps, list(flags))).encode()).hexdigest()[:32]


def compute_reference(
    session: Session,
    plan: int,
    packing: Packing,
    data: Prepared,
    steps: Iterable[Array],
    model: str | None,
    quiet: bool,
) -> Array:
    """[rows, 2], with NaN for rows that those steps lack. It is cached only if there is a `model`."""
    path = data.folder / f"reference-{model}.npy"
    known: Array = (
        np.load(path) if model and path.exists() else np.full((data.counts.rows, 2), np.nan, np.float32)
    )
    with tqdm(desc="reference", unit=" pairs", delay=1, mininterval=1, disable=quiet) as progress:
        for step in steps:
            if not np.isnan(known[step]).any():
                continue
            logprobs = session.run(plan, packing.batch(data, step), ["logprobs"])["logprobs"]
            for row, numbers in enumerate(packing.members(data, step)):
                known[numbers] = logprobs[row, : len(numbers)]
            progress.update(len(step))
    if model and data.folder.exists():
        unfinished = path.with_name(f"unfinished-{os.getpid()}.npy")
        np.save(unfinished, known)
        unfinished.replace(path)
    return known
