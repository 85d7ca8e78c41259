"""Signals that come during a long call to the library."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import Any

# A scheduler sends one of these before it ends a job.
ENDING = (signal.SIGTERM, signal.SIGUSR1)


class Interrupts:
    """What a handler or a callback raises inside the library would be lost, so it waits here."""

    def __init__(self) -> None:
        self._exceptions: list[BaseException] = []
        self._endings: list[int] = []

    def __bool__(self) -> bool:
        return bool(self._exceptions or self._endings)

    def call(self, function: Callable[..., Any], *arguments: object) -> Any:
        try:
            return function(*arguments)
        except BaseException as exception:
            self._exceptions.append(exception)
            return None

    def _note_ending(self, number: int, _: FrameType | None) -> None:
        self._endings.append(number)

    def _take_signals(self) -> dict[int, Any]:
        """Returns the handlers that it has replaced."""
        replaced: dict[int, Any] = {}
        if threading.current_thread() is not threading.main_thread():
            return replaced
        for number in signal.valid_signals():
            handler = signal.getsignal(number)
            if callable(handler):
                replaced[number] = signal.signal(number, partial(self.call, handler))
            elif number in ENDING and handler == signal.SIG_DFL:
                replaced[number] = signal.signal(number, self._note_ending)
        return replaced

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Each takes its usual effect as the block ends."""
        replaced = self._take_signals()
        try:
            yield
        finally:
            for number, handler in replaced.items():
                signal.signal(number, handler)
            for number in self._endings:
                signal.raise_signal(number)
            exceptions, self._exceptions = self._exceptions, []
            if exceptions:
                raise exceptions[0] from None
