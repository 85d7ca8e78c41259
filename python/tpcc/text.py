"""Text to token ids and back."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from tpcc.errors import BadInputError
from tpcc.session import Array, Arrays


class Codec:
    """Over a tokenizers.Tokenizer, or without one over bytes."""

    def __init__(self, tokenizer: Any, vocabulary: int) -> None:
        if isinstance(tokenizer, str | os.PathLike):
            path = Path(tokenizer) / "tokenizer.json" if Path(tokenizer).is_dir() else Path(tokenizer)
            if path.exists() or not Path(tokenizer).exists():
                from tokenizers import Tokenizer

                tokenizer = (
                    Tokenizer.from_file(str(path))
                    if path.exists()
                    else Tokenizer.from_pretrained(str(tokenizer))
                )
                tokenizer.no_truncation()
                tokenizer.no_padding()
            else:
                tokenizer = None
        if tokenizer is None and vocabulary != 256:
            raise BadInputError("text needs a tokenizer; pass tokenizer= to compile, or use token ids")
        self.tokenizer = tokenizer

    def encode(self, text: str) -> Array:
        return np.array(self.tokenizer.encode(text).ids if self.tokenizer else list(text.encode()), np.int32)

    def decode(self, ids: Array) -> str:
        if self.tokenizer:
            return str(self.tokenizer.decode(ids.tolist()))
        return bytes(ids.tolist()).decode(errors="replace")

    def windows(self, path: Path, length: int) -> Arrays:
        """A text file as consecutive rows, each with the token that follows each position."""
        try:
            ids = self.encode(path.read_text(encoding="utf-8-sig"))
        except UnicodeDecodeError as error:
            raise BadInputError(f"{path} is not UTF-8 text: {error}") from None
        end = (len(ids) - 1) // length * length
        if end <= 0:
            raise BadInputError(f"{path} has {len(ids)} tokens, but one window needs {length + 1}")
        return {"input_ids": ids[:end].reshape(-1, length), "targets": ids[1 : end + 1].reshape(-1, length)}
