"""From a path or a name, and keyword arguments, to a Model."""

import json
import math
import os
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from tpcc.errors import BadInputError
from tpcc.flags import Trait, as_flags, keywords_with, step_keywords
from tpcc.hub import locate
from tpcc.model import Model, Source
from tpcc.ranks import Ranks, is_launched
from tpcc.saving import CONFIG, MODEL, TOKENIZER, Settings, read_settings
from tpcc.session import Session
from tpcc.text import TokenizerSource

PathLike = str | os.PathLike[str]


def _settings_by_files(folder: Path, loss: str | None) -> Settings:
    """For a folder that has none of its own."""
    has_config, has_model = (folder / CONFIG).exists(), (folder / MODEL).exists() and not loss
    if has_config and has_model:
        warnings.warn(
            f"{folder} has both {MODEL} and {CONFIG}, and {MODEL} is used; "
            'loss="cross-entropy" imports the other',
            stacklevel=3,
        )
    return Settings(
        CONFIG if has_config and not has_model else MODEL,
        TOKENIZER if (folder / TOKENIZER).exists() else None,
    )


def _choose_tokenizer(given: Any, saved: Path | None, weights: Sequence[PathLike]) -> TokenizerSource | None:
    if given is not None:
        return TokenizerSource(given)
    if saved and saved.exists():
        return TokenizerSource(saved)
    paths = map(Path, weights)
    return TokenizerSource.find(p.parent if p.name.startswith(("model.", "checkpoint")) else p for p in paths)


def count_ranks(flags: Mapping[str, Any]) -> int:
    for axis in keywords_with(Trait.MULTIPLIES_RANKS) | {"ranks"}:
        if not str(flags.get(axis) or 1).isdecimal():
            raise BadInputError(f"--{axis} takes a whole number from 1 up, not '{flags[axis]}'")
    if flags.get("ranks"):
        return int(flags["ranks"])
    return math.prod(int(flags.get(axis) or 1) for axis in keywords_with(Trait.MULTIPLIES_RANKS))


def start_session(flags: Mapping[str, Any]) -> Session:
    ranks = count_ranks(flags)
    return cast(Session, Ranks(ranks)) if ranks > 1 and not is_launched() else Session()


def _import(folder: Path, loss: str | None, path: Path) -> Path:
    importer = Session()
    importer.import_model(str(folder), as_flags({"loss": loss}), str(path))
    importer.close()
    return path


def compile(
    model: PathLike,
    *,
    weights: PathLike | Sequence[PathLike] | None = None,
    init_missing: str | Sequence[str] | None = None,
    dims: Mapping[str, float | str] | None = None,
    loss: str | None = None,
    tokenizer: Any = None,
    share: Model | None = None,
    seed: int | None = None,
    **flags: Any,
) -> Model:
    """Opens a model or plan file, a folder that from_torch, from_keras or Model.save wrote, or a Hugging Face
    folder or name.

    A folder's weights, tokenizer and saved flags come with it, unless others are given. With `share`, it uses
    that model's weights, by name and without copying. `loss="grpo"` is for a Hugging Face model. Other
    keywords are the flags of `tpcc compile`, and lr, warmup, schedule, weight_decay and steps.
    """
    path = locate(model)
    folder = path if path.is_dir() else path.parent
    if share and (weights or init_missing):
        raise BadInputError("a model that shares weights cannot load its own")
    saved = read_settings(folder) if path.is_dir() else None
    settings = saved or (_settings_by_files(folder, loss) if path.is_dir() else Settings(path.name))
    imports = path.is_dir() and (settings.model == CONFIG or bool(loss and (folder / CONFIG).exists()))
    if loss and not imports:
        raise BadInputError("`loss` is for a Hugging Face model; any other has its loss in its file")
    loss = loss or settings.loss
    given = {name: value for name, value in (flags | {"seed": seed}).items() if value is not None}
    inherited = keywords_with(Trait.OF_WEIGHTS) if share else frozenset()
    flags = {name: value for name, value in settings.flags.items() if name not in inherited} | given

    has_own_weights = weights is None and path.is_dir() and not share
    weights = folder if has_own_weights else weights
    weight_paths = [weights] if isinstance(weights, str | os.PathLike) else list(weights or [])
    saved_tokenizer = folder / settings.tokenizer if settings.tokenizer else None
    chosen = _choose_tokenizer(tokenizer, saved_tokenizer, [] if has_own_weights else weight_paths)
    if share and not chosen:
        chosen = share.source.tokenizer

    session = share.session if share else start_session(flags)
    with tempfile.TemporaryDirectory() as scratch:
        file = _import(folder, loss, Path(scratch, MODEL)) if imports else folder / settings.model
        known_dims = json.loads(file.read_bytes())["dims"] if settings.dims else {}  # they vary with `loss`
        all_dims = {name: v for name, v in settings.dims.items() if name in known_dims} | dict(dims or {})
        words = [
            *as_flags(flags | {"weights": weight_paths}),
            *(f"-D{name}={value}" for name, value in all_dims.items()),
        ]
        plan, names = session.compile(str(file), words)
    if not share:
        session.load(
            as_flags({"weights": weight_paths, "init_missing": init_missing, "seed": flags.get("seed")})
        )

    read_files = [Path(name) for name, _ in session.sources(plan)]
    inputs = {*read_files, *([chosen.file] if chosen and chosen.file else [])}
    if path.is_dir():
        inputs |= {folder / MODEL, folder / TOKENIZER}
    if saved:  # what a save wrote, the next may replace
        inputs -= {folder / saved.model, saved_tokenizer}
    source = Source(
        inputs,
        chosen,
        {name: str(flags[name]) for name in sorted(step_keywords()) if name in flags},
        is_plan=read_files[0] != file,
        is_config=imports and has_own_weights,
        loss=loss,
    )
    return Model(session, plan, names, source)
