"""From files to sequences of tokens, each token with its weight as a target."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from tpcc.conversations.examples import Example, PlainText, is_preference, read_examples
from tpcc.conversations.notes import Notes, RowError
from tpcc.conversations.records import read_records
from tpcc.conversations.replies import Replies, Span
from tpcc.conversations.template import without_marks
from tpcc.conversations.vocabulary import Vocabulary
from tpcc.errors import BadInputError
from tpcc.session import Array
from tpcc.text import Codec

ROWS_AT_ONCE = 256  # the tokenizer shares them among its threads


@dataclass(frozen=True)
class Tokens:
    """It ends with its last target. A weight is that of predicting the token, and 0 for the first."""

    ids: Array
    weights: Array


@dataclass
class Counts:
    rows: int = 0  # that were kept
    truncated: int = 0
    dropped: int = 0
    tokens: int = 0
    targets: int = 0


@dataclass(frozen=True)
class _Rendered:
    text: str
    spans: list[Span] = field(default_factory=list)
    plain_prompt: str | None = None  # if no template applies


def holds_preferences(path: Path) -> bool:
    return any(
        isinstance(record, dict) and is_preference(record)
        for _, record in islice(read_records(path, Notes()), 1)
    )


def _shared_start(a: Array, b: Array) -> int:
    length = min(len(a), len(b))
    differences = np.flatnonzero(a[:length] != b[:length])
    return int(differences[0]) if len(differences) else length


def _from_place(ids: Array, first_target: int) -> Tokens:
    return Tokens(ids, (np.arange(len(ids)) >= max(first_target, 1)).astype(np.float32))


class Tokenizing:
    """`pairs` is for DPO, and gives each row's chosen sequence and then its rejected one."""

    def __init__(self, vocabulary: Vocabulary, max_length: int, *, pairs: bool) -> None:
        self.notes, self.counts = Notes(), Counts()
        self._max_length, self._pairs = max_length, pairs
        self._replies = Replies(vocabulary, vocabulary.template, self.notes) if vocabulary.template else None
        self._codec = Codec.of(vocabulary.tokenizer)
        self._eos = vocabulary.id_of("eos_token")
        self._marks = set(vocabulary.added_tokens().values())
        # A template writes its own BOS. A post-processor would also trim the tokens' offsets.
        self._tokenizer = Tokenizer.from_str(vocabulary.tokenizer.to_str())
        self._tokenizer.post_processor = None

    def _render(self, example: Example) -> _Rendered:
        if isinstance(example, PlainText):
            rendered = _Rendered(example.prompt + example.completion, plain_prompt=example.prompt)
        elif not self._replies:
            raise RowError(
                "a conversation needs a chat template, and the model has none; give one with --template"
            )
        elif self._pairs:
            rendered = _Rendered(without_marks(self._replies.render(example)[1]))
        else:
            rendered = _Rendered(*self._replies.find(example))
        try:
            rendered.text.encode()
        except UnicodeEncodeError:
            raise RowError("its text has half of a surrogate pair, which is no character") from None
        return rendered

    def _rendered_rows(self, paths: Sequence[Path]) -> Iterator[tuple[str, list[_Rendered]]]:
        for path in paths:
            for line, record in read_records(path, self.notes):
                place = self.notes.place = f"{path}:{line}"
                try:
                    examples = read_examples(
                        record, self.notes, pairs=self._pairs, templated=bool(self._replies)
                    )
                    yield place, list(map(self._render, examples))
                except RowError as error:
                    raise BadInputError(f"{place}: {error}") from None

    def _plain(self, text: str, prompt: str) -> Tokens:
        ids = self._codec.encode(text)
        if self._eos is not None and (not len(ids) or ids[-1] != self._eos):
            ids = np.append(ids, np.int32(self._eos))
        return _from_place(ids, _shared_start(ids, self._codec.encode_prompt(prompt)) if prompt else 0)

    def _weighed(self, rendered: _Rendered, encoding: Any) -> Tokens:
        if rendered.plain_prompt is not None:
            return self._plain(rendered.text, rendered.plain_prompt)
        ids = np.array(encoding.ids, np.int32)
        weights = np.zeros(len(ids), np.float32)
        offsets = encoding.offsets if rendered.spans else []
        for span in rendered.spans:
            first = bisect_right(offsets, span.start, key=itemgetter(1))
            # A header's last token may swallow the space that a reply begins with.
            if first < len(ids) and ids[first] in self._marks and offsets[first][0] < span.start:
                first += rendered.text[span.start : offsets[first][1]].isspace()
            weights[max(first, 1) : bisect_left(offsets, span.end, key=itemgetter(0))] = span.weight
        return Tokens(ids, weights)

    def _as_pair(self, chosen: Tokens, rejected: Tokens) -> list[Tokens]:
        """What the two share has the same probability in both, and so cancels out of the loss."""
        shared = min(_shared_start(chosen.ids, rejected.ids), len(chosen.ids) - 1, len(rejected.ids) - 1)
        if np.array_equal(chosen.ids, rejected.ids):
            self.notes.add("the chosen and the rejected reply are the same")
        return [_from_place(side.ids, shared) for side in (chosen, rejected)]

    def _kept(self, sequences: list[Tokens]) -> list[Tokens]:
        """Cut to the length, or none if one is left without a target."""
        places = [np.flatnonzero(tokens.weights[: self._max_length]) for tokens in sequences]
        is_cut = any(tokens.weights[self._max_length :].any() for tokens in sequences)
        if not all(map(len, places)):
            self.counts.dropped += 1
            self.notes.add(f"a row with no target {'within --max-length ' if is_cut else ''}is dropped")
            return []
        if is_cut:
            self.counts.truncated += 1
            self.notes.add("a reply is cut short by --max-length")
        kept = [
            Tokens(t.ids[: own[-1] + 1], t.weights[: own[-1] + 1])
            for t, own in zip(sequences, places, strict=True)
        ]
        self.counts.rows += 1
        self.counts.tokens += sum(len(tokens.ids) for tokens in kept)
        self.counts.targets += sum(map(len, places))
        return kept

    def read(self, paths: Sequence[Path]) -> Iterator[list[Tokens]]:
        """The sequences of each row that is kept."""
        rows = self._rendered_rows(paths)
        while some := list(islice(rows, ROWS_AT_ONCE)):
            texts = [side.text if side.plain_prompt is None else "" for _, sides in some for side in sides]
            encodings = iter(self._tokenizer.encode_batch(texts, add_special_tokens=False))
            for self.notes.place, sides in some:
                sequences = [self._weighed(side, next(encodings)) for side in sides]
                if kept := self._kept(self._as_pair(*sequences) if self._pairs else sequences):
                    yield kept
