"""The commands that work on text. The tpcc command hands them to this, which is installed as tpcc-text."""

import importlib
import sys
import time
import warnings
from functools import cache

from tpcc.command_line import say
from tpcc.errors import BadInputError, DivergedError, Error
from tpcc.ranks import is_first_rank

COMMANDS = {"tune": "tuning.command", "chat": "chat", "export": "deploy.command", "generate": "generate"}
PATH_FAULTS = (FileNotFoundError, FileExistsError, IsADirectoryError, NotADirectoryError, PermissionError)
STOPPED, INTERRUPTED = 75, 130


@cache
def _say_once(text: str) -> None:
    say(text)


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    _say_once(f"tpcc: warning: {message}")


def main() -> int:
    name, *words = sys.argv[1:] or [""]
    if name not in COMMANDS:
        say("usage: tpcc (tune | chat | export) ARGUMENTS; each has --help")
        return 2
    warnings.showwarning = _show_warning
    if not is_first_rank():
        warnings.simplefilter("ignore")
    try:
        status: int | None = importlib.import_module(f"tpcc.{COMMANDS[name]}").main(words)
    except KeyboardInterrupt as stop:  # the library's has a message
        if is_first_rank():
            say(f"tpcc: {stop}" if stop.args else "")
        return STOPPED if stop.args else INTERRUPTED
    except (Error, OSError) as error:
        if not is_first_rank():  # most faults strike every rank, and the first one's exit ends the others
            time.sleep(3)
        say(f"tpcc: {error}")
        return (
            1
            if isinstance(error, DivergedError)
            else 2
            if isinstance(error, (BadInputError, *PATH_FAULTS))
            else 3
        )
    return status or 0


if __name__ == "__main__":
    sys.exit(main())
