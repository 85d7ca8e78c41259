#!/usr/bin/env python3
"""Turn UTF-8 text files into a token stream for `tpcc train --data`.

    make_tokens.py TOKENIZER TEXT_FILE... -o tokens.npy

TOKENIZER is a tokenizer.json, a folder that holds one, or a model's name on Hugging Face.
Needs numpy and tokenizers.
"""

import argparse
import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from spare_inputs import files_of_model, spare_inputs
from tokenizers import Tokenizer

PIECE_CHARACTERS = 1 << 20
PIECES_AT_ONCE = 8
RECORD_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson")


def load_tokenizer(name: str) -> Tokenizer:
    path = Path(name) / "tokenizer.json" if Path(name).is_dir() else Path(name)
    is_local = Path(name).exists() or name.endswith(".json")
    try:
        tokenizer = Tokenizer.from_file(str(path)) if is_local else Tokenizer.from_pretrained(name)
    except Exception as cause:  # the library raises nothing narrower
        raise ValueError(f"cannot load the tokenizer {path}: {cause}") from cause
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def pieces(path: Path) -> Iterator[str]:
    """A large file goes in pieces, cut before a space between two letters, where words end anyway."""
    with path.open(encoding="utf-8-sig") as file:
        text = ""
        while more := file.read(PIECE_CHARACTERS):
            searched = max(len(text) - 2, 0)
            text += more
            if len(more) < PIECE_CHARACTERS:
                break
            for cut in range(len(text) - 2, searched, -1):
                if text[cut] == " " and text[cut - 1].isalpha() and text[cut + 1].isalpha():
                    yield text[:cut]
                    text = text[cut:]
                    break
        yield text


def tokenize(tokenizer: Tokenizer, paths: list[Path], separator: str | None) -> NDArray[np.integer]:
    dtype = np.uint16 if tokenizer.get_vocab_size() <= 1 << 16 else np.int32
    ending = [] if separator is None else [tokenizer.token_to_id(separator)]
    if None in ending:
        raise ValueError(f"the tokenizer has no token {separator!r}")
    parts = []
    for path in paths:
        if path.suffix.lower() in RECORD_SUFFIXES:
            print(f"warning: {path} is taken as plain text, with its keys and punctuation", file=sys.stderr)
        remaining = pieces(path)
        try:
            while batch := list(islice(remaining, PIECES_AT_ONCE)):
                encodings = tokenizer.encode_batch(batch, add_special_tokens=False)
                parts += [np.array(encoding.ids, dtype) for encoding in encodings]
        except UnicodeDecodeError as cause:
            raise ValueError(f"{path} is not UTF-8 text: {cause.reason}") from cause
        parts.append(np.array(ending, dtype))
    return np.concatenate(parts)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tokenizer")
    parser.add_argument("texts", nargs="+", type=Path)
    parser.add_argument("-o", "--output", required=True, type=Path)
    parser.add_argument(
        "--separator", metavar="TOKEN", help="put this after each file, as in '<|endoftext|>'"
    )
    args = parser.parse_args()
    try:
        spare_inputs(args.output, [*args.texts, *files_of_model(args.tokenizer)])
        tokens = tokenize(load_tokenizer(args.tokenizer), args.texts, args.separator)
        with args.output.open("wb") as file:
            np.save(file, tokens)
    except (OSError, ValueError) as error:
        print(f"make_tokens.py: {error}", file=sys.stderr)
        return 2
    print(f"wrote {len(tokens):,} tokens to {args.output}", file=sys.stderr)
    return 0


if __name__ == "__main__":
    sys.exit(main())
