"""The flags of `tpcc tune`, and those that a run remembers."""

import argparse
import os
from pathlib import Path
from typing import Any

from tpcc.command_line import Parser, compile_keywords, count, number, positive
from tpcc.conversations.vocabulary import read_template
from tpcc.errors import BadInputError
from tpcc.flags import Trait, keywords_with
from tpcc.pretrained import Record, read_record

Options = dict[str, Any]  # only those that have a value

BATCH_SIZE, MAX_LENGTH = 8, 2048
NO_TEMPLATE = "none"
# These are tune's to read, though `train` has them too.
TAKEN_OVER = {"data", "eval_data", "steps", "epochs", "seed", "_o"}
ALTERNATIVES = (("steps", "epochs"), ("warmup", "warmup_share"), ("eval_data", "eval_share"))
OF_ONE_CALL = {
    "model",
    "output",
    "base",
    "resume",
    "overwrite",
    "allow_changes",
    "quiet",
    "preview",
    "template",
}


def train_keywords() -> frozenset[str]:
    return keywords_with(Trait.OF_TRAIN) - TAKEN_OVER


def _share(text: str) -> float:
    if not 0 < number(text) < 1:
        raise argparse.ArgumentTypeError(f"it takes a share between 0 and 1, not '{text}'")
    return float(text)


def _parser() -> Parser:
    parser = Parser(
        "tune",
        "MODEL --data FILE [--lora all-linear] [FLAGS] -o DIR",
        "Fine-tunes a language model on conversations, and says what it chose before it starts.",
        "It also takes the flags of `tpcc train`, such as --lora, --lora-rank, --lr, --autocast, --quantize, "
        "--save-every, --resume and --fsdp; see `tpcc train --help`.",
    )
    parser.add_model()
    add = parser.add_argument
    add("-o", dest="output", metavar="DIR", help="the folder for the run")
    add("--data", action="append", metavar="FILE", help="JSONL, JSON, CSV or Parquet; repeatable")
    add("--eval-data", action="append", metavar="FILE", help="evaluate on this")
    add("--eval-share", type=_share, metavar="X", help="or on this share of the rows, which is held out")
    add("--loss", choices=("sft", "dpo"), help="default: dpo if the first row has chosen and rejected")
    add("--beta", type=number, metavar="X", help="DPO's (default 0.1)")
    add("--batch-size", type=positive, metavar="N", help=f"rows in a step (default {BATCH_SIZE})")
    add(
        "--max-length",
        type=positive,
        metavar="N",
        help=f"cut a conversation there, in tokens (default {MAX_LENGTH})",
    )
    add("--epochs", type=count, metavar="N", help="default: from 1 to 3, the more for little data")
    add("--steps", type=count, metavar="N", help="or train until this step")
    add("--seed", type=count, metavar="N", help="for the adapters and the order of rows (default 0)")
    add("--template", metavar="FILE", help=f"a Jinja chat template in place of the model's, or {NO_TEMPLATE}")
    add("--add-token", action="append", metavar="TEXT", help="a new special token; repeatable")
    add(
        "--weights",
        action="append",
        metavar="PATH",
        help="more weights, such as peft's adapters to start from",
    )
    add(
        "--preview",
        nargs="?",
        type=positive,
        const=3,
        metavar="N",
        help="show the first rows' targets, and do not train",
    )
    add("--tensorboard", metavar="DIR", help="write live curves here")
    parser.add_switch("--no-packing", "give each conversation a padded row of its own")
    parser.add_switch("--quiet", "show no progress")
    parser.add_library_flags(compile_keywords() | train_keywords())
    return parser


def remembered(options: Options) -> Options:
    """Those that resuming repeats, wherever it is done from. How to use the machine is not among them."""
    of_machine = compile_keywords() - keywords_with(Trait.OF_MODEL)
    kept = {
        key: value
        for key, value in options.items()
        if key not in OF_ONE_CALL | of_machine | {"template_text"}
    }
    for key in kept.keys() & {"data", "eval_data", "weights"}:
        kept[key] = [os.path.abspath(path) if os.path.exists(path) else path for path in kept[key]]
    return kept | {key: os.path.abspath(kept[key]) for key in kept.keys() & {"log", "tensorboard"}}


def _with_earlier(options: Options, earlier: Record) -> Options:
    replaced = {key for pair in ALTERNATIVES if options.keys() & pair for key in pair}
    repeated = {key: value for key, value in earlier.options.items() if key not in replaced}
    if earlier.template is not None:
        repeated["template_text"] = earlier.template
    if Path(options["model"]).exists() and Path(options["model"]).samefile(options["output"]):
        options = options | {"model": earlier.model}
    return repeated | options


def read_options(words: list[str]) -> tuple[Options, Record | None]:
    """With those of the run that is being resumed, if there is one."""
    parser = _parser()
    options = {key: value for key, value in vars(parser.parse_args(words)).items() if value is not None}
    for first, second in ALTERNATIVES:
        if first in options and second in options:
            parser.error(f"give either --{first} or --{second}".replace("_", "-"))
    if "template" in options:
        options["template_text"] = (
            "" if options["template"] == NO_TEMPLATE else read_template(Path(options["template"]))
        )
    if "resume" in options and "output" not in options and read_record(Path(options["model"])):
        options["output"] = options["model"]
    earlier = read_record(Path(options["output"])) if {"resume", "output"} <= options.keys() else None
    if earlier:
        options = _with_earlier(options, earlier)
    if "data" not in options:
        raise BadInputError("tune needs --data; see tpcc tune --help")
    if options.keys() & {"keep_best", "eval_every"} and not options.keys() & {"eval_data", "eval_share"}:
        raise BadInputError("--keep-best and --eval-every need --eval-data or --eval-share")
    if "output" not in options and "preview" not in options:
        raise BadInputError("tune needs -o; see tpcc tune --help")
    return options, earlier
