"""Starts this command again on local ranks, and passes on a request to stop."""

import os
import signal
import subprocess
import sys
from contextlib import suppress

from tpcc.errors import MachineError
from tpcc.ranks import start_mpirun

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
STATUSES = (0, 1, 2, 3, 75)


class StopRequest:
    """Once it listens, a signal only asks for a stop, except that a second SIGINT ends the process."""

    def __init__(self) -> None:
        self.is_made = False

    def listen(self) -> None:
        for number in STOP_SIGNALS:
            signal.signal(number, self._note)

    def _note(self, number: int, _: object) -> None:
        self.is_made = True
        if number == signal.SIGINT:
            signal.signal(number, signal.SIG_DFL)


def run_on_ranks(ranks: int, words: list[str]) -> int:
    """The ranks say what went wrong with them. Only a death needs words from here."""
    stop = StopRequest()
    stop.listen()
    os.environ["TPCC_LAUNCHER"] = str(os.getpid())  # a run's lock names this process
    launcher = start_mpirun(ranks, [sys.executable, "-m", "tpcc", "tune", *words], ends_with_thread=True)
    while launcher.poll() is None:
        with suppress(subprocess.TimeoutExpired):
            launcher.wait(0.5)
        if stop.is_made:  # mpirun passes this one on, where it would kill the ranks for the others
            launcher.send_signal(signal.SIGUSR1)
            with suppress(subprocess.TimeoutExpired):
                launcher.wait(2)
    if stop.is_made and launcher.returncode in (128 + signal.SIGUSR1, -signal.SIGUSR1):
        raise KeyboardInterrupt("stopped by a signal before the first step")
    if launcher.returncode not in STATUSES:
        raise MachineError(f"a rank was lost: mpirun exited with status {launcher.returncode}")
    return launcher.returncode
