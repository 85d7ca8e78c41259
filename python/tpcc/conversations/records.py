"""The rows of a JSONL, JSON, CSV or Parquet file, one at a time, each with its line."""

import ast
import csv
import gzip
import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from tpcc.conversations.examples import FIELDS, STRUCTURED_FIELDS, is_enough
from tpcc.conversations.notes import Notes
from tpcc.errors import BadInputError

Records = Iterator[tuple[int, Any]]

CHUNK = 1 << 20  # in characters, like the next
LONGEST_ROW = 1 << 28
MOST_TITLE_LINES = 20
NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # as errors="surrogateescape" leaves it
SPACE, SPACE_OR_COMMA = re.compile(r"[\s\ufeff]*"), re.compile(r"[\s,]*")


def read_records(path: Path, notes: Notes) -> Records:
    """A Parquet file has no lines, so its rows are counted from 1."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"version https://git-lfs"):
        raise BadInputError(f"{path} is a Git LFS pointer, not the data; run `git lfs pull`")
    if start.startswith(b"PAR1") or suffix == ".parquet":
        yield from _parquet_rows(path)
        return
    open_text: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with open_text(path, "rt", encoding="utf-8-sig", errors="surrogateescape") as text:
            yield from _csv_rows(path, text, notes) if suffix in (".csv", ".tsv") else _JsonRows(path, text)
    except (gzip.BadGzipFile, EOFError) as error:
        raise BadInputError(f"{path} is damaged: {error}") from None


def _checked(text: str, path: Path, line: int) -> str:
    if found := NOT_TEXT.search(text):
        line += text.count("\n", 0, found.start())
        raise BadInputError(
            f"{path}:{line}: this is not UTF-8 text, or has a zero byte; save the file as UTF-8"
        )
    return text


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key '{max(keys, key=keys.count)}' is given twice")
    return members


class _JsonRows:
    """Values one after another, or the items of one list. Only a chunk is held at a time."""

    def __init__(self, path: Path, file: TextIO) -> None:
        self._path, self._file = path, file
        self._text, self._at, self._line = "", 0, 1
        self._decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)

    def _refuse(self, cause: str) -> BadInputError:
        return BadInputError(f"{self._path}:{self._line}: {cause}")

    def _read_more(self) -> bool:
        rest = self._text[self._at :]
        if len(rest) > LONGEST_ROW:
            raise self._refuse(f"a row may have at most {LONGEST_ROW:,} characters")
        more = self._file.read(max(CHUNK, len(rest)))
        self._text, self._at = rest + _checked(more, self._path, self._line + rest.count("\n")), 0
        return bool(more)

    def _move_to(self, place: int) -> None:
        self._line += self._text.count("\n", self._at, place)
        self._at = place

    def _peek_after(self, gap: re.Pattern[str]) -> str:
        """Empty at the end of the file."""
        while True:
            skipped = gap.match(self._text, self._at)
            self._move_to(skipped.end() if skipped else self._at)
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _take_value(self) -> tuple[int, Any]:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                may_be_cut = "\n" not in self._text[error.pos :].rstrip()
                if may_be_cut and self._read_more():
                    continue
                raise self._refuse(
                    f"this row is not valid JSON ({error.msg}); a file of CSV needs a name that ends in .csv"
                    if self._line == 1 and not self._text.startswith(("{", "["))
                    else f"this row is not valid JSON: {error.msg}"
                ) from None
            except (ValueError, RecursionError) as error:
                raise self._refuse(str(error)) from None
            line = self._line
            self._move_to(end)
            return line, value

    def _items(self) -> Records:
        self._move_to(self._at + 1)
        while (first := self._peek_after(SPACE_OR_COMMA)) != "]":
            if not first:
                raise self._refuse("the file ends within its list")
            yield self._take_value()
        self._move_to(self._at + 1)

    def __iter__(self) -> Records:
        while first := self._peek_after(SPACE):
            if first == "[":
                yield from self._items()
            else:
                yield self._take_value()


def _column_names(cells: list[str]) -> list[str]:
    return [cell.strip().lower() if cell.strip().lower() in FIELDS else cell.strip() for cell in cells]


def _find_header(path: Path, lines: list[str]) -> tuple[int, str]:
    """Its place among the lines, and the separator with which it has columns to train on."""
    for place, line in enumerate(lines):
        for separator in ",;\t|":
            if is_enough(
                _column_names(next(csv.reader([line], delimiter=separator, skipinitialspace=True), []))
            ):
                return place, separator
    raise BadInputError(
        f"{path}:1: no header names columns to train on, such as prompt and completion, messages or text; "
        f"the file begins {''.join(lines)[:60]!r}"
    )


def _cell_value(column: str, cell: str) -> Any:
    """pandas writes a list as Python does, and not as JSON. What is neither stays text."""
    may_be_turns = column in ("prompt", "completion", "chosen", "rejected") and re.match(
        r"""\s*\[\s*\{\s*["'](role|content|from|value)["']""", cell
    )
    if column in STRUCTURED_FIELDS or may_be_turns:
        for parse in (json.loads, ast.literal_eval):
            try:
                return parse(cell.strip())
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
        if may_be_turns:
            raise ValueError(f"'{column}' begins as a list of messages, but is not valid JSON")
    return cell


def _csv_record(columns: list[str], cells: list[str]) -> dict[str, Any]:
    if any(cell.strip() for cell in cells[len(columns) :]):
        raise ValueError(
            f"this row has {len(cells)} cells, but the header has {len(columns)}; "
            "put a cell that holds the separator in double quotes"
        )
    if _column_names(cells) == columns:
        raise ValueError("this row repeats the header; remove it")
    named = zip(columns, cells, strict=False)
    return {
        column or f"column {at}": _cell_value(column, cell)
        for at, (column, cell) in enumerate(named, 1)
        if cell
    }


def _csv_rows(path: Path, file: TextIO, notes: Notes) -> Records:
    csv.field_size_limit(LONGEST_ROW)
    lines = (_checked(line, path, number) for number, line in enumerate(file, 1))
    opening = list(islice(lines, MOST_TITLE_LINES))
    skipped, separator = _find_header(path, opening)
    for number, title in enumerate(opening[:skipped], 1):
        if title.strip(f"{separator} \n") and not title.lower().startswith("sep="):
            notes.place = f"{path}:{number}"
            notes.add("this line above the header is not used")
    reader = csv.reader(
        chain(opening[skipped:], lines),
        delimiter=separator,
        skipinitialspace=f"{separator} " in opening[skipped],
        strict=True,
    )
    line = skipped + 1
    try:
        columns = _column_names(next(reader))
        if repeated := [name for name in columns if name and columns.count(name) > 1]:
            raise ValueError(f"the column '{repeated[0]}' is given twice")
        line = skipped + reader.line_num + 1
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, _csv_record(columns, cells)
            line = skipped + reader.line_num + 1
    except BadInputError:
        raise
    except csv.Error as error:
        raise BadInputError(f'{path}:{line}: {error}; within a quoted cell, write a quote as ""') from None
    except ValueError as error:
        raise BadInputError(f"{path}:{line}: {error}") from None


def _without_nulls(value: Any) -> Any:
    """A column's rows all have one set of members, so each has the others' as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(member) for key, member in value.items() if member is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _parquet_rows(path: Path) -> Records:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=CHUNK, pre_buffer=False) as file:
            batches = file.iter_batches(batch_size=256)
            rows = (_without_nulls(row) for batch in batches for row in batch.to_pylist())
            yield from enumerate(rows, 1)
    except pyarrow.ArrowException as error:
        raise BadInputError(f"{path} cannot be read as Parquet: {error}") from None
