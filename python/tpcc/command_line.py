"""What the commands on text share: flags from the library's own table, and their kinds of value."""

import argparse
import math
import sys
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

from tpcc.errors import BadInputError
from tpcc.flags import Trait, as_flags, keywords_with


class Parser(argparse.ArgumentParser):
    """A flag that is not given is None."""

    def __init__(self, command: str, usage: str, description: str, epilog: str | None = None) -> None:
        super().__init__(
            f"tpcc {command}", f"tpcc {command} {usage}", description, epilog, allow_abbrev=False
        )

    def error(self, message: str) -> NoReturn:
        raise BadInputError(f"{message}; see {self.prog} --help")

    def add_switch(self, flag: str, help: str) -> None:
        self.add_argument(flag, action="store_const", const=True, help=help)

    def add_model(self) -> None:
        self.add_argument("model", metavar="MODEL", help="a Hugging Face name or folder, or a run")
        self.add_argument("--base", metavar="DIR", help="where a run's base is now, if it has moved")

    def add_library_flags(self, keywords: Iterable[str]) -> None:
        """The library checks their values, and the help of its own commands describes them."""
        self.add_argument("-D", dest="dims", action="append", help=argparse.SUPPRESS)
        for keyword in sorted(keywords):
            flag = "--" + keyword.replace("_", "-")
            if keyword in keywords_with(Trait.SWITCH):
                self.add_switch(flag, argparse.SUPPRESS)
            else:
                action = "append" if keyword in keywords_with(Trait.REPEATS) else "store"
                self.add_argument(flag, action=action, help=argparse.SUPPRESS)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"it takes a whole number from 1 up, not '{text}'")
    return int(text)


def count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"it takes a whole number from 0 up, not '{text}'")
    return int(text)


def number(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"it takes a number from 0 up, not '{text}'")
    return float(text)


def compile_keywords() -> frozenset[str]:
    """Those that say how to compile, and not how to train. The library spells -D's as it is."""
    return keywords_with(Trait.OF_COMPILE) - keywords_with(Trait.OF_TRAIN) - {"_D", "weights", "inference"}


def given_dims(settings: Iterable[str] | None) -> dict[str, str]:
    for setting in settings or []:
        if "=" not in setting:
            raise BadInputError(f"-D takes DIM=VALUE, as in -D beta=0.5, not '{setting}'")
    return dict(setting.split("=", 1) for setting in settings or [])


def compile_words(flags: Mapping[str, Any], dims: Mapping[str, object]) -> list[str]:
    return [*as_flags(flags), *(f"-D{name}={value}" for name, value in dims.items())]


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def phrase_bytes(size: float) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"
