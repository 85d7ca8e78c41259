"""Text to token ids and back."""

import json
import os
import warnings
from collections.abc import Iterable
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from tpcc.errors import BadInputError
from tpcc.session import Array, Arrays

BYTES = 256
RECORD_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson")


class TokenizerSource:
    """A tokenizers.Tokenizer, a name on Hugging Face, or a file, read at once and parsed if needed."""

    def __init__(self, given: Any) -> None:
        self.file: Path | None = None
        self._contents: bytes | None = None
        self._given = getattr(given, "backend_tokenizer", given)  # transformers' wrapper
        if isinstance(given, str | os.PathLike) and Path(given).exists():
            self.file = (Path(given) / "tokenizer.json" if Path(given).is_dir() else Path(given)).absolute()
            self._contents = self.file.read_bytes() if self.file.exists() else None

    @staticmethod
    def find(folders: Iterable[Path]) -> "TokenizerSource | None":
        return next((TokenizerSource(f) for f in folders if (f / "tokenizer.json").exists()), None)

    @cached_property
    def tokenizer(self) -> Any:
        if not isinstance(self._given, str | os.PathLike):
            return self._given
        if self.file and self._contents is None:
            raise BadInputError(f"the tokenizer {self.file} does not exist")
        from tokenizers import Tokenizer

        try:
            if self._contents is None:
                tokenizer = Tokenizer.from_pretrained(str(self._given))
            else:
                tokenizer = Tokenizer.from_buffer(self._contents)
        except Exception as error:  # the library raises nothing narrower
            raise BadInputError(f"cannot load the tokenizer {self._given}: {error}") from error
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    def serialized(self) -> bytes | None:
        """As a tokenizer.json, or else None with a warning: the weights are still worth saving."""
        try:
            return self._contents or str(self.tokenizer.to_str()).encode()
        except Exception as error:  # as above
            warnings.warn(f"the tokenizer is not saved: {error}", stacklevel=4)
            return None


class Codec:
    """Over a tokenizers.Tokenizer, or without one over bytes."""

    def __init__(self, source: TokenizerSource | None, vocabulary: int) -> None:
        if source is None and vocabulary != BYTES:
            raise BadInputError(
                f"text needs a tokenizer, since the model has {vocabulary} tokens and not one for each byte; "
                "pass tokenizer= to compile, or use token ids"
            )
        self.tokenizer: Any = source.tokenizer if source else None

    @staticmethod
    def of(tokenizer: Any) -> "Codec":
        return Codec(TokenizerSource(tokenizer), vocabulary=0)

    def encode(self, text: str) -> Array:
        return np.array(self._tokens(text) if self.tokenizer else list(text.encode()), np.int32)

    def encode_prompt(self, text: str) -> Array:
        """Without any EOS that the tokenizer appends, since the text is to go on."""
        return np.array(self._tokens(text, goes_on=True), np.int32) if self.tokenizer else self.encode(text)

    def _tokens(self, text: str, goes_on: bool = False) -> list[int]:
        """A text that begins with its own BOS, as a chat template's does, gets no special tokens."""
        encoding = _encode_whole(self.tokenizer, text)
        ids: list[int] = encoding.ids
        origins = getattr(encoding, "sequence_ids", [])  # None for each token that was added
        own = [at for at, origin in enumerate(origins) if origin is not None]
        added = own[0] if own else 0
        if added and ids[:added] == ids[added : 2 * added]:
            return [ids[at] for at in own]
        return ids[: own[-1] + 1] if own and goes_on else ids

    def decode(self, ids: Array, after: Array | None = None) -> str:
        """As they read after those: some tokenizers drop the space at the start of a text."""
        if not self.tokenizer:
            return bytes(ids.tolist()).decode(errors="replace")
        context = [] if after is None else after.tolist()
        before, whole = self.tokenizer.decode(context), self.tokenizer.decode(context + ids.tolist())
        return str(whole[len(before) :] if whole.startswith(before) else self.tokenizer.decode(ids.tolist()))

    def windows(self, path: Path, length: int) -> Arrays:
        """A text file as consecutive rows, each with the token that follows each position."""
        text = _read_plain_text(path)
        # Without a tokenizer, these are the very bytes that `tpcc train` reads.
        ids = self.encode(text) if self.tokenizer else np.fromfile(path, np.uint8).astype(np.int32)
        end = (len(ids) - 1) // length * length
        if end <= 0:
            raise BadInputError(f"{path} has {len(ids)} tokens, but one window needs {length + 1}")
        return {"input_ids": ids[:end].reshape(-1, length), "targets": ids[1 : end + 1].reshape(-1, length)}


def _encode_whole(tokenizer: Any, text: str) -> Any:
    """The user's own tokenizer may cut or pad, since transformers leaves the last call's settings in it."""
    with ExitStack() as restore:
        if truncation := getattr(tokenizer, "truncation", None):
            restore.callback(tokenizer.enable_truncation, **truncation)
            tokenizer.no_truncation()
        if padding := getattr(tokenizer, "padding", None):
            restore.callback(tokenizer.enable_padding, **padding)
            tokenizer.no_padding()
        return tokenizer.encode(text)


def _begins_with_json(text: str) -> bool:
    try:
        first, _ = json.JSONDecoder().raw_decode(text.lstrip())
    except (ValueError, RecursionError):
        return False
    return isinstance(first, dict) or (isinstance(first, list) and len(first) > 1)


def _read_plain_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise BadInputError(f"{path} is not UTF-8 text: {error}") from None
    if "\0" in text:
        raise BadInputError(f"{path} is not text, since it has zero bytes; give token ids as arrays")
    if path.suffix.lower() in RECORD_SUFFIXES or _begins_with_json(text):
        warnings.warn(
            f"{path} looks like CSV or JSON, but is taken as plain text, with its keys and punctuation; "
            "to train on its fields, read them yourself and give arrays",
            stacklevel=2,
        )
    return text
