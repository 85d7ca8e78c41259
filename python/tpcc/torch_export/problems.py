"""What stops an export, and where in the user's source it is."""

import re
import traceback
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch

from tpcc.errors import UnsupportedError


class Unsupported(Exception):
    """Says what about an op cannot be expressed."""


class Refusal(Exception):
    """Raised inside the module while it is traced. Says what it does that cannot be expressed."""


def is_library_file(path: str) -> bool:
    return any(Path(path).is_relative_to(Path(file).parent) for file in (torch.__file__, __file__))


def source_line(stack: str) -> str:
    """The innermost line that is the user's own, or else the innermost."""
    frames: Sequence[tuple[str, ...]] = re.findall(r'File "(.+)", line (\d+), in .*\n\s*(.*)', stack)
    users = [frame for frame in frames if not is_library_file(frame[0])]
    return "{}:{}: {}".format(*(users or frames)[-1]) if frames else "an unknown line"


def located(refusal: Refusal) -> str:
    stack = "".join(traceback.format_tb((refusal.__cause__ or refusal).__traceback__))
    return f"{refusal}, at {source_line(stack)}"


def cannot_express(module: torch.nn.Module, problems: Iterable[str]) -> UnsupportedError:
    lines = "".join(f"\n  {problem}" for problem in dict.fromkeys(problems))
    return UnsupportedError(f"tpcc cannot express all of {type(module).__name__}:{lines}")
