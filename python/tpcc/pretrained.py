"""The MODEL of tune, chat and export: a Hugging Face name or folder, or a run, with all that it remembers."""

import json
import tempfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from tpcc.conversations.vocabulary import Vocabulary, read_json
from tpcc.errors import BadInputError
from tpcc.hub import locate
from tpcc.saving import CONFIG, MODEL, read_settings
from tpcc.session import Session
from tpcc.stored import Weights

# A run's config.json has this, which keeps transformers from loading its adapters as a whole model.
WEIGHTS_KEY = "transformers_weights"
MERGE_FIRST = "these-weights-have-LoRA-adapters--run-tpcc-merge-first.safetensors"


@dataclass(frozen=True)
class Record:
    """What `tune` notes in a run. Each model is a folder, or its name on the Hub."""

    model: str  # that the run started from
    base: str  # the nearest of its ancestors that has all its weights
    base_folder: str  # where that was
    base_type: str  # such as bfloat16
    options: dict[str, Any]  # those that resuming repeats
    template: str | None  # the text of --template
    data: str  # a checksum of the tokens


def read_record(folder: Path) -> Record | None:
    settings = read_settings(folder)
    try:
        return Record(**settings.tuning) if settings and settings.tuning else None
    except TypeError as error:
        raise BadInputError(f"{folder} was saved with settings that this tpcc cannot read: {error}") from None


class Pretrained:
    def __init__(self, model: str, moved_base: str | None = None) -> None:
        self.folder = locate(model)
        self.name = str(self.folder) if Path(model).expanduser().exists() else model
        if not (self.folder / CONFIG).exists():
            if (self.folder / "adapter_config.json").exists():
                raise BadInputError(
                    f"{model} has peft's adapters; give it with --weights, and their base as the model"
                )
            raise BadInputError(
                f"{model} is no Hugging Face model or run: it is not a folder with a {CONFIG}"
            )
        self.config = read_json(self.folder / CONFIG)
        self.record = read_record(self.folder)
        settings = read_settings(self.folder)
        self.base_name, self.base = self._find_base(moved_base)
        self.weights = Weights(self.folder, [self.base] if self.base != self.folder else [])
        if not self.weights.of_base:
            self.base_name, self.base = self.name, self.folder
        self.dims: dict[str, str] = settings.dims if settings and self.record else {}
        self.flags: dict[str, Any] = settings.flags if settings and self.record else self._flags_of_adapters()

    def _find_base(self, moved: str | None) -> tuple[str, Path]:
        if moved:
            return (str(Path(moved).resolve()) if Path(moved).exists() else moved), locate(moved)
        if not self.record or not self.record.base:
            return self.name, self.folder
        if Path(self.record.base_folder).exists():
            return self.record.base, Path(self.record.base_folder)
        if Path(self.record.base).is_absolute():
            raise BadInputError(
                f"{self.folder} holds only what was trained, and its base {self.record.base} is gone; "
                "if it has moved, give its folder with --base"
            )
        return self.record.base, locate(self.record.base)

    def _flags_of_adapters(self) -> dict[str, Any]:
        """For a run of `tpcc train --lora`."""
        if not self.weights.adapters:
            return {}
        adapter = next(iter(self.weights.adapters.values()))
        rank = self.weights.own[adapter.down].shape[-2]
        return {"lora": sorted(self.weights.adapters), "lora_rank": rank, "lora_alpha": adapter.scale * rank}

    @property
    def sources(self) -> list[Path]:
        """As --weights takes them."""
        return list(dict.fromkeys([self.base, self.folder]))

    @property
    def base_type(self) -> str:
        return self.record.base_type if self.record else self.weights.usual_type()

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.folder)

    def write_graph(self, path: Path, loss: str | None = None) -> None:
        importer = Session()
        importer.import_model(str(self.base), ["--loss", loss] if loss else [], str(path))
        importer.close()

    @cached_property
    def graph(self) -> dict[str, Any]:
        """The language model, with the dims that the run set."""
        if self.record and (self.folder / MODEL).exists():
            return read_json(self.folder / MODEL)
        with tempfile.TemporaryDirectory() as scratch:
            self.write_graph(Path(scratch, MODEL))
            return dict(json.loads(Path(scratch, MODEL).read_bytes()))


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    """The language model's own part."""
    part: dict[str, Any] = config.get("text_config") or config
    return part


def with_type(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """transformers loads weights in the type that the config names. What tpcc saves is never quantised."""
    return {
        key: dtype
        if key in ("dtype", "torch_dtype")
        else with_type(value, dtype)
        if isinstance(value, dict)
        else value
        for key, value in config.items()
        if key not in (WEIGHTS_KEY, "quantization_config")
    }
