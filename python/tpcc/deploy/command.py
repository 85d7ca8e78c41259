"""From the words of `tpcc export` to its files. They take their place only once they are whole."""

import os
import re
import tempfile
from pathlib import Path

from safetensors import SafetensorError, safe_open

from tpcc.command_line import Parser, phrase_bytes, say
from tpcc.deploy.hugging_face import MARK, TYPES, write_merged, write_peft
from tpcc.errors import BadInputError
from tpcc.hub import COMPANIONS
from tpcc.pretrained import Pretrained

GGUF_TYPES = (*TYPES, "q8_0", "q4_0")
TENSORS = re.compile(r"(adapter_)?model(-\d+-of-\d+)?\.safetensors")
OF_A_MODEL = re.compile(
    rf"{TENSORS.pattern}|model\.safetensors\.index\.json|adapter_config\.json|(pytorch|adapter)_model\.bin"
)


def _parser() -> Parser:
    parser = Parser(
        "export",
        "DIR --format hf|peft|gguf [--type TYPE] -o PATH",
        "Writes a run, or any model that tpcc imports, with its tokenizer, chat template and stop tokens.",
    )
    parser.add_model()
    parser.add_argument(
        "--format",
        required=True,
        choices=("hf", "peft", "gguf"),
        help="a merged folder for transformers, the adapters alone, or a file for llama.cpp",
    )
    parser.add_argument(
        "--type",
        type=str.lower,
        choices=GGUF_TYPES,
        help="default: the base's, and f32 for peft; the last two are GGUF's",
    )
    parser.add_argument(
        "-o", dest="output", required=True, type=Path, metavar="PATH", help="the folder or file to write"
    )
    parser.add_switch("--overwrite", "replace a model there that export did not write")
    return parser


def _spare_inputs(model: Pretrained, output: Path) -> None:
    files = {tensor.file for tensor in (model.weights.own | model.weights.of_base).values()}
    folders = {model.folder, model.base, *(file.parent for file in files)}
    for path in (
        *folders,
        *(file for folder in folders for file in folder.iterdir() if file.suffix != ".gguf"),
    ):
        if (
            output.exists()
            and path.exists()
            and output.samefile(path)
            and (path in folders or path.is_file())
        ):
            raise BadInputError(
                f"-o {output} would replace {path}, which is part of the run or its base; choose another path"
            )


def _is_export(path: Path) -> bool:
    try:
        with safe_open(path, "np") as file:
            return MARK.items() <= (file.metadata() or {}).items()
    except (OSError, SafetensorError):
        return False


def _files_to_replace(folder: Path, overwrites: bool) -> list[Path]:
    """Anything else there is the user's, and stays."""
    if folder.exists() and not folder.is_dir():
        raise BadInputError(f"-o {folder} is a file, and this format is a folder")
    if (folder / "checkpoint.safetensors").exists():
        raise BadInputError(f"{folder} holds a run; choose another folder")
    found = [path for path in folder.glob("*") if path.name in COMPANIONS or OF_A_MODEL.fullmatch(path.name)]
    tensors = [path for path in found if TENSORS.fullmatch(path.name)]
    if found and not overwrites and not (tensors and all(map(_is_export, tensors))):
        raise BadInputError(
            f"{folder} already holds a model that export did not write; add --overwrite to replace it"
        )
    return found


def _export_folder(model: Pretrained, kind: str, dtype: str | None, folder: Path, overwrites: bool) -> int:
    if dtype and dtype not in TYPES:
        raise BadInputError(f"--type {dtype} is for --format gguf")
    earlier = _files_to_replace(folder, overwrites)
    folder.absolute().parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(
        prefix=".unfinished-", dir=folder if folder.exists() else folder.absolute().parent
    ) as scratch:
        write = write_merged if kind == "hf" else write_peft
        write(model, TYPES[dtype] if dtype else None, Path(scratch))
        folder.mkdir(exist_ok=True)
        for path in earlier:
            path.unlink()
        return sum(path.replace(folder / path.name).stat().st_size for path in list(Path(scratch).iterdir()))


def _export_gguf(model: Pretrained, dtype: str | None, path: Path, overwrites: bool) -> int:
    from tpcc.deploy.gguf_file import GGUF_MARK, write_gguf

    if path.exists() and not path.is_file():
        raise BadInputError(f"-o {path} is not a plain file, and GGUF is one")
    if path.exists() and path.stat().st_size and not overwrites:
        with path.open("rb") as file:
            if GGUF_MARK.encode() not in file.read(256):
                raise BadInputError(
                    f"{path} exists, and export did not write it; add --overwrite to replace it"
                )
    path = Path(os.path.realpath(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=path.parent) as scratch:
        write_gguf(
            model, dtype or ("bf16" if model.base_type == "bfloat16" else "f16"), Path(scratch, path.name)
        )
        return Path(scratch, path.name).replace(path).stat().st_size


def main(words: list[str]) -> None:
    given = _parser().parse_args(words)
    model = Pretrained(given.model, given.base)
    _spare_inputs(model, given.output)
    if given.format == "gguf":
        size = _export_gguf(model, given.type, given.output, given.overwrite)
    else:
        size = _export_folder(model, given.format, given.type, given.output, given.overwrite)
    say(f"wrote {given.output} ({phrase_bytes(size)})")
