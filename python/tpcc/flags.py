"""Keywords and flags. What there is to know about each comes from the library's own table."""

from collections.abc import Mapping
from enum import IntFlag
from functools import cache
from itertools import count, takewhile
from typing import Any

from tpcc import native


class Trait(IntFlag):
    """tpcc_flag_trait."""

    SWITCH = 1
    REPEATS = 2
    IN_PLAN = 4
    OF_MODEL = 8
    OF_WEIGHTS = 16
    MULTIPLIES_RANKS = 32
    OF_COMPILE = 64
    OF_TRAIN = 128


def as_keyword(flag: str) -> str:
    return flag.removeprefix("--").replace("-", "_")


def as_flags(settings: Mapping[str, Any]) -> list[str]:
    """micro_batches=2 is --micro-batches 2. True gives the bare flag, and a list repeats it."""
    words = []
    for name, given in settings.items():
        for value in given if isinstance(given, list | tuple) else [given]:
            if value is not None and value is not False:
                words += ["--" + name.replace("_", "-"), *([] if value is True else [str(value)])]
    return words


@cache
def keywords_with(trait: Trait) -> frozenset[str]:
    known = takewhile(lambda flag: flag.name is not None, map(native.library().tpcc_known_flag, count()))
    return frozenset(as_keyword(flag.name.decode()) for flag in known if flag.traits & trait)


def step_keywords() -> frozenset[str]:
    """Those of the model that need no compiling, such as lr."""
    return keywords_with(Trait.OF_MODEL) - keywords_with(Trait.IN_PLAN)
