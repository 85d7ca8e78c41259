"""What a run keeps beside its weights, so that nothing has to be said twice."""

import copy
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from tpcc.conversations.vocabulary import as_json
from tpcc.errors import BadInputError
from tpcc.hub import COMPANIONS, WEIGHTS
from tpcc.pretrained import MERGE_FIRST, WEIGHTS_KEY, Pretrained, text_config, with_type
from tpcc.saving import CONFIG, MODEL
from tpcc.tuning.options import Options

CHECKPOINT = "checkpoint.safetensors"
# They would speak against tokenizer.json, once that has a new token, or against the template.
SUPERSEDED = ("added_tokens.json", "chat_template.jinja", "chat_template.json")


def _same_file(a: Path, b: Path) -> bool:
    return a.exists() and b.exists() and a.samefile(b)


def check_folder(options: Options, model: Pretrained) -> None:
    """The trainer checks these too, but only after the data has been prepared."""
    folder = Path(options["output"])
    if folder.exists() and not folder.is_dir():
        raise BadInputError(f"-o {folder} is a file, and a run is a folder")
    if any(_same_file(folder, source) for source in model.sources):
        raise BadInputError(f"-o {folder} would replace the model that is being tuned; choose another folder")
    if (folder / CHECKPOINT).exists() and not options.keys() & {"resume", "overwrite"}:
        raise BadInputError(
            f"{folder} already holds a run; add --resume to continue it, or --overwrite to replace it"
        )
    inputs = [*options["data"], *options.get("eval_data", []), *filter(None, [options.get("template")])]
    outputs = [
        *(folder / name for name in (MODEL, WEIGHTS, *COMPANIONS)),
        *map(Path, filter(None, [options.get("log")])),
    ]
    for path in map(Path, inputs):
        if any(_same_file(path, output) for output in outputs):
            raise BadInputError(f"the run would replace {path}, which is an input; choose another path")
    is_taken = not (folder / CHECKPOINT).exists() and any(
        (folder / name).exists() for name in (MODEL, *COMPANIONS)
    )
    if is_taken and "overwrite" not in options:
        raise BadInputError(f"{folder} already holds files of a model; add --overwrite to replace them")


def files_of_run(model: Pretrained, dims: dict[str, Any], is_whole: bool) -> dict[str, bytes]:
    """`dims` are those that differ from the base's. Only if `is_whole` may transformers load the weights."""
    config = copy.deepcopy(with_type(model.config, "float32"))
    if "V" in dims:
        text_config(config)["vocab_size"] = int(dims["V"])
    if not is_whole:
        config[WEIGHTS_KEY] = MERGE_FIRST
    stops = model.vocabulary.generation_config()["eos_token_id"]
    graph = model.graph | {
        "dims": model.graph["dims"] | {name: int(size) for name, size in dims.items()},
        "generate": model.graph.get("generate", {}) | {"stop": stops},
    }
    return model.vocabulary.files() | {CONFIG: as_json(config), MODEL: as_json(graph)}


def remove_other_files(folder: Path, own: Iterable[str], base: Path) -> None:
    """Those of a run that was replaced, and those of the base that no longer hold."""
    inherited = {name for name in COMPANIONS if (base / name).exists() and name not in SUPERSEDED}
    for name in set(COMPANIONS) - inherited - set(own):
        for place in (folder, folder / "best"):
            (place / name).unlink(missing_ok=True)
    if (folder / "best").is_dir() and not (folder / "best" / WEIGHTS).exists():
        for name in (MODEL, *COMPANIONS):
            (folder / "best" / name).unlink(missing_ok=True)
        with suppress(OSError):  # it has files of the user's
            (folder / "best").rmdir()
