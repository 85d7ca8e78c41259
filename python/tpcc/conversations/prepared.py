"""Tokenised data, in files of the cache. Its tokens are written and read a row at a time."""

import hashlib
import json
import os
import shutil
import tempfile
import zlib
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np
import tokenizers
from tqdm import tqdm

from tpcc.conversations.tokenizing import Counts, Tokenizing, Tokens
from tpcc.conversations.vocabulary import Vocabulary
from tpcc.errors import BadInputError

MOST_KEPT = 8  # sets of data
SEQUENCE = np.dtype([("start", np.int64), ("length", np.int32), ("targets", np.int32)])


class Prepared:
    def __init__(self, folder: Path) -> None:
        summary = json.loads((folder / "summary.json").read_bytes())
        self.folder, self.counts = folder, Counts(**summary["counts"])
        self.notes: list[str] = summary["notes"]
        self.checksum: int = summary["checksum"]
        self.is_weighted: bool = summary["is_weighted"]  # some weight is neither 0 nor 1
        self.largest_id: int = summary["largest_id"]
        self.sequences = np.fromfile(folder / "sequences", SEQUENCE).reshape(self.counts.rows, -1)
        self._ids, self._weights = (folder / "ids").open("rb"), (folder / "weights").open("rb")

    def row(self, number: int) -> list[Tokens]:
        return [
            Tokens(
                np.frombuffer(os.pread(self._ids.fileno(), 4 * length, 4 * start), np.int32),
                np.frombuffer(os.pread(self._weights.fileno(), 4 * length, 4 * start), np.float32),
            )
            for start, length, _ in self.sequences[number].tolist()
        ]


def _cache_folder() -> Path:
    """Within that of the kernels."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tpcc"
    kernels = Path(os.environ.get("TPCC_CACHE_DIR") or usual)
    kernels.mkdir(0o700, parents=True, exist_ok=True)
    (kernels / "tokens").mkdir(0o700, exist_ok=True)
    return kernels / "tokens"


def _key(paths: Sequence[Path], vocabulary: Vocabulary, *settings: object) -> str:
    """Of all that the result depends on, this package's own code included."""
    template = vocabulary.template.variants if vocabulary.template else None
    described = [
        list(map(str, paths)),
        template,
        vocabulary.special_tokens,
        tokenizers.__version__,
        *settings,
    ]
    digest = hashlib.sha256(json.dumps(described).encode() + vocabulary.tokenizer.to_str().encode())
    for path in [*paths, *sorted(Path(__file__).parent.glob("*.py"))]:
        with path.open("rb") as file:
            while piece := file.read(1 << 20):
                digest.update(piece)
            digest.update(str(file.tell()).encode())
    return digest.hexdigest()[:32]


def _write(folder: Path, tokenizing: Tokenizing, paths: Sequence[Path], quiet: bool) -> None:
    start = checksum = largest_id = 0
    is_weighted = False
    rows = tqdm(tokenizing.read(paths), "tokenising", unit=" rows", delay=1, mininterval=1, disable=quiet)
    with (
        (folder / "ids").open("wb") as ids,
        (folder / "weights").open("wb") as weights,
        (folder / "sequences").open("wb") as index,
    ):
        for tokens in (tokens for row in rows for tokens in row):
            ids.write(tokens.ids)
            weights.write(tokens.weights)
            targets = np.count_nonzero(tokens.weights)
            index.write(np.array((start, len(tokens.ids), targets), SEQUENCE).tobytes())
            start += len(tokens.ids)
            checksum = zlib.crc32(tokens.weights, zlib.crc32(tokens.ids, checksum))
            largest_id = max(largest_id, int(tokens.ids.max()))
            is_weighted |= bool(np.count_nonzero(tokens.weights == 1) != targets)
    if not tokenizing.counts.rows:
        causes = "".join(f"\n{line}" for line in tokenizing.notes.lines())
        raise BadInputError(f"{', '.join(map(str, paths))} has no row to train on{causes}")
    summary = {
        "counts": asdict(tokenizing.counts),
        "notes": tokenizing.notes.lines(),
        "checksum": checksum,
        "is_weighted": is_weighted,
        "largest_id": largest_id,
    }
    (folder / "summary.json").write_text(json.dumps(summary))


def _evict(cache: Path) -> None:
    """A run that is using one keeps its open files."""
    entries = [
        folder for folder in cache.iterdir() if (folder / "summary.json").exists() and len(folder.name) == 32
    ]
    for folder in sorted(entries, key=lambda folder: folder.stat().st_mtime)[:-MOST_KEPT]:
        shutil.rmtree(folder, ignore_errors=True)


def check_data_files(paths: Sequence[Path]) -> None:
    for path in paths:
        if not path.is_file():
            cause = (
                "is not a plain file; name each file of conversations" if path.exists() else "does not exist"
            )
            raise BadInputError(f"{path} {cause}")


def prepare(
    paths: Sequence[Path], vocabulary: Vocabulary, max_length: int, *, pairs: bool, quiet: bool
) -> Prepared:
    check_data_files(paths)
    cache = _cache_folder()
    folder = cache / _key(paths, vocabulary, max_length, pairs)
    if not folder.exists():
        with tempfile.TemporaryDirectory(prefix="unfinished-", dir=cache) as scratch:
            written = Path(scratch, "data")
            written.mkdir()
            _write(written, Tokenizing(vocabulary, max_length, pairs=pairs), paths, quiet)
            try:
                written.rename(folder)
            except OSError:
                if not folder.exists():  # or else another rank was first
                    raise
    folder.touch()
    prepared = Prepared(folder)
    _evict(cache)
    return prepared
