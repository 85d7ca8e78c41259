"""For the scripts beside it: an output never replaces an input."""

from collections.abc import Iterable
from pathlib import Path

MODEL_FILES = (
    "*.json",
    "*.jinja",
    "*.model",
    "merges.txt",
    "vocab.txt",
    "model.safetensors",
    "model-*.safetensors",
)


def files_of_model(name: str) -> list[Path]:
    """Of a tokenizer's file or a Hugging Face folder. A name on the Hub has none."""
    return [Path(name), *(file for pattern in MODEL_FILES for file in Path(name).glob(pattern))]


def spare_inputs(output: Path, inputs: Iterable[Path]) -> None:
    """Raises ValueError if the output is one of them, by any path or link."""
    for path in inputs:
        if output.is_file() and path.exists() and output.samefile(path):
            raise ValueError(f"writing {output} would replace the input {path}; choose a name of its own")
