"""From a path or a name, and keyword arguments, to a Model."""

import math
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from tpcc.errors import BadInputError
from tpcc.model import Model, Source
from tpcc.ranks import Ranks, is_launched
from tpcc.session import Session

PathLike = str | os.PathLike[str]
HUB_FILES = [
    "config.json",
    "generation_config.json",
    "model*.safetensors*",
    "*token*.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
]


def as_flags(settings: Mapping[str, Any]) -> list[str]:
    """micro_batches=2 is --micro-batches 2. True gives the bare flag, and a list repeats it."""
    words = []
    for name, given in settings.items():
        for value in given if isinstance(given, list | tuple) else [given]:
            if value is not None and value is not False:
                words += ["--" + name.replace("_", "-"), *([] if value is True else [str(value)])]
    return words


def locate(model: PathLike) -> Path:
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
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(model, allow_patterns=HUB_FILES))
    except Exception as error:  # its kinds vary with the version
        raise BadInputError(
            f"'{model}' is no path here, and cannot be fetched from Hugging Face: {error}"
        ) from error


def compile(
    model: PathLike,
    *,
    weights: PathLike | Sequence[PathLike] | None = None,
    init_missing: str | Sequence[str] | None = None,
    dims: Mapping[str, float | str] | None = None,
    loss: str | None = None,
    tokenizer: Any = None,
    share: Model | None = None,
    seed: int = 0,
    **flags: Any,
) -> Model:
    """Opens a model or plan file, a folder that from_torch, from_keras or Model.save wrote, or a Hugging Face
    folder or name.

    A folder's weights and tokenizer come with it. With `share`, it uses that model's weights, by name and
    without copying. `loss="grpo"` is for a Hugging Face model. Other keywords are the flags of
    `tpcc compile`, and lr, warmup, schedule, weight_decay and steps.
    """
    path = locate(model)
    folder = path if path.is_dir() else None
    if share and (weights or init_missing):
        raise BadInputError("a model that shares weights cannot load its own")
    ranks = math.prod(int(flags.get(axis) or 1) for axis in ("fsdp", "tp", "dp"))
    session = (
        share.session
        if share
        else cast(Session, Ranks(ranks))
        if ranks > 1 and not is_launched()
        else Session()
    )
    words = [
        *as_flags(flags | {"seed": seed}),
        *(f"-D{name}={value}" for name, value in (dims or {}).items()),
    ]
    with tempfile.TemporaryDirectory() as scratch:
        imports = folder is not None and (folder / "config.json").exists()
        if imports:
            path = Path(scratch, "model.json")
            importer = Session()
            importer.import_model(str(folder), as_flags({"loss": loss}), str(path))
            importer.close()
        elif loss:
            raise BadInputError("`loss` is for a Hugging Face model; any other has its loss in its file")
        elif folder:
            path = folder / "model.json"
        plan, names = session.compile(str(path), words)
    if weights is None and folder and not share:
        weights = folder
    if not share:
        session.load(as_flags({"weights": weights, "init_missing": init_missing, "seed": seed}))
    return Model(
        session, plan, names, Source(None if imports else path, tokenizer or folder, seed, "steps" in flags)
    )
