"""From a model's path or its name on Hugging Face to a folder."""

import json
import os
from contextlib import suppress
from pathlib import Path

from tpcc.errors import BadInputError

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
)
COMPANIONS = ("config.json", "generation_config.json", *TOKENIZER_FILES)


def locate(model: str | os.PathLike[str], *, with_weights: bool = True) -> Path:
    """What is no path, but looks like OWNER/NAME or NAME, is fetched from the Hugging Face Hub."""
    path = Path(model).expanduser()
    if path.exists():
        return path.resolve()
    if (
        not isinstance(model, str)
        or model.startswith(("/", ".", "~"))
        or model.count("/") > 1
        or path.suffix in (".json", ".plan")
    ):
        raise BadInputError(f"{model} does not exist")
    try:
        return _fetch(model, with_weights)
    except Exception as error:  # its kinds vary with the version
        raise BadInputError(
            f"'{model}' is no path here, and cannot be fetched from Hugging Face: {error}"
        ) from error


def _fetch(name: str, with_weights: bool) -> Path:
    """File by file, as transformers does: a mirror may serve files that it cannot list."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    folder = Path(hf_hub_download(name, "config.json" if with_weights else "tokenizer_config.json")).parent

    def fetch_if_there(file: str) -> bool:
        with suppress(EntryNotFoundError):
            hf_hub_download(name, file, revision=folder.name)
        return (folder / file).exists()

    for file in COMPANIONS:
        fetch_if_there(file)
    if with_weights and not fetch_if_there(WEIGHTS) and fetch_if_there(INDEX):
        for shard in sorted(set(json.loads((folder / INDEX).read_bytes())["weight_map"].values())):
            hf_hub_download(name, shard, revision=folder.name)
    return folder
