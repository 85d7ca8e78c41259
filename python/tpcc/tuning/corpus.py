"""The data of a run: tokenised with its template and new tokens, and divided for training and evaluation."""

import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tpcc.conversations.prepared import Prepared, check_data_files, prepare
from tpcc.conversations.tokenizing import holds_preferences
from tpcc.conversations.vocabulary import Vocabulary
from tpcc.errors import BadInputError
from tpcc.tuning.options import MAX_LENGTH, Options
from tpcc.tuning.packing import Part, shuffled


@dataclass(frozen=True)
class Corpus:
    training: Part
    held_out: Part | None
    loss: str
    max_length: int
    new_ids: list[int]

    @property
    def checksum(self) -> str:
        return f"{self.training.data.checksum:08x}/{len(self.training.rows)}"


def _hold_out(data: Prepared, share: float) -> tuple[Part, Part]:
    """The same rows whatever the seed, so that runs can be compared."""
    rows = data.counts.rows
    held = max(round(share * rows), 1)
    if held >= rows:
        raise BadInputError(f"--eval-share {share} leaves none of the {rows:,} rows to train on")
    is_held = np.zeros(rows, np.bool_)
    is_held[shuffled(range(held), rows, seed=0, epoch=-1)] = True
    return Part(data, np.flatnonzero(~is_held)), Part(data, np.flatnonzero(is_held))


def _adapt_vocabulary(vocabulary: Vocabulary, options: Options) -> list[int]:
    if "template_text" in options:
        vocabulary.use_template(options["template_text"], options.get("template", "the run"))
    if not all(token.strip() for token in options.get("add_token", [])):
        raise BadInputError("--add-token needs some text")
    new_ids = vocabulary.add_special_tokens(options.get("add_token", []))
    if vocabulary.end_of_turn() is None:
        ending = vocabulary.template.endings()[0] if vocabulary.template else ""
        warnings.warn(
            f"replies end with {ending!r}, which has no special token, so the model will not stop there; "
            "add one with --add-token, or give another --template",
            stacklevel=1,
        )
    return new_ids


def read_corpus(options: Options, vocabulary: Vocabulary, positions: int, quiet: bool) -> Corpus:
    """`positions` is the most that the model takes."""
    paths = [Path(path) for path in options["data"]]
    check_data_files(paths)
    loss = options.get("loss") or ("dpo" if holds_preferences(paths[0]) else "sft")
    max_length = options.get("max_length", min(MAX_LENGTH, positions))
    if "beta" in options and loss != "dpo":
        raise BadInputError("--beta is for --loss dpo")
    new_ids = _adapt_vocabulary(vocabulary, options)

    def read(files: list[Path]) -> Part:
        data = prepare(files, vocabulary, max_length, pairs=loss == "dpo", quiet=quiet)
        for note in data.notes:
            warnings.warn(note, stacklevel=1)
        if (longest := data.sequences["length"].max() - 1) > positions:
            raise BadInputError(
                f"a row has {longest:,} tokens, and the model takes {positions:,}; lower --max-length"
            )
        return Part(data, np.arange(data.counts.rows))

    training, held_out = read(paths), None
    if "eval_share" in options:
        training, held_out = _hold_out(training.data, options["eval_share"])
    elif "eval_data" in options:
        held_out = read([Path(path) for path in options["eval_data"]])
    return Corpus(training, held_out, loss, max_length, new_ids)
