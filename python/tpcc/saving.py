"""What a saved folder holds beside its weights, so that it opens as the same model.

The settings are a note in the weights' own metadata. So whatever replaces the weights drops them too.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from tpcc.errors import BadInputError
from tpcc.flags import Trait, as_keyword, keywords_with

MODEL, CONFIG, TOKENIZER = "model.json", "config.json", "tokenizer.json"
LIBRARY_PREFIX = "std/"


@dataclass(frozen=True)
class Settings:
    model: str  # a file in the folder; CONFIG is imported
    tokenizer: str | None = None
    loss: str | None = None
    dims: dict[str, str] = field(default_factory=dict)  # for CONFIG, since a model file has its own
    flags: dict[str, Any] = field(default_factory=dict)
    tuning: dict[str, Any] | None = None  # of a run that `tpcc tune` wrote: pretrained.Record

    def as_note(self) -> str:
        return json.dumps({name: value for name, value in asdict(self).items() if name != "tuning" or value})


def read_settings(folder: Path) -> Settings | None:
    """None unless Model.save wrote the weights. If they are damaged, loading them will say so."""
    try:
        with safe_open(folder / "model.safetensors", "np") as file:
            note = (file.metadata() or {}).get("tpcc/note")
    except (OSError, SafetensorError):
        return None
    try:
        return Settings(**json.loads(note)) if note else None
    except (TypeError, ValueError) as error:
        raise BadInputError(f"{folder} was saved with settings that this tpcc cannot read: {error}") from None


def split_flags(entries: Iterable[tuple[str, str]]) -> tuple[dict[str, str], dict[str, Any]]:
    """The library's list, as the dims and those keywords of compile that belong to the model."""
    dims: dict[str, str] = {}
    flags: dict[str, Any] = {}
    for name, value in entries:
        keyword = as_keyword(name)
        if not name.startswith("--"):
            dims[name] = value
        elif keyword not in keywords_with(Trait.OF_MODEL):
            continue
        elif keyword in keywords_with(Trait.REPEATS):
            flags.setdefault(keyword, []).append(value)
        else:
            flags[keyword] = True if keyword in keywords_with(Trait.SWITCH) else value
    return dims, flags


def _number_or_expression(text: str) -> Any:
    with suppress(ValueError):
        return json.loads(text)
    return text


def standalone_model(
    sources: Sequence[tuple[str, bytes]], dims: Mapping[str, str], *, with_library: bool
) -> bytes:
    """One model file with those dims, and the modules of all that it included.

    A plan has its own copy of the standard library, which may be an older one: that is for `with_library`.
    """
    (_, text), *included = sources
    model = json.loads(text)
    library: list[str] = []
    modules: dict[str, Any] = {}
    for name, contents in included:
        if name.startswith(LIBRARY_PREFIX) and not with_library:
            library.append(name.removesuffix(".json"))
        else:
            modules |= json.loads(contents).get("modules", {})
    if len(library) == len(included) and not dims:
        return text
    if included:
        model["include"] = library
        model["modules"] = modules | model.get("modules", {})
    if dims:
        model["dims"] |= {name: _number_or_expression(value) for name, value in dims.items()}
    return json.dumps(model, indent=1).encode()


def name_that_spares(inputs: Iterable[Path], folder: Path, name: str, contents: bytes) -> str:
    """That name, unless it is one of the user's own files and says something else."""
    path = folder / name
    is_input = path.exists() and any(file.exists() and file.samefile(path) for file in inputs)
    if is_input and path.read_bytes() != contents:
        return name_that_spares(inputs, folder, f"saved-{name}", contents)
    return name
