"""A Session on several local ranks, for a script that no launcher started.

mpirun starts a Python for each, so the script itself runs once. Every call goes to all of them,
over sockets in a private folder, and the first rank answers.
"""

import contextlib
import ctypes
import os
import pickle
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from tpcc.errors import Error, MachineError
from tpcc.session import Arrays, Rows, Session, Training

MPIRUN = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "--stdin", "none"]
QUIET = {"OMPI_MCA_orte_execute_quiet": "1"}  # Open MPI 5 refuses the flag --quiet
JOB_SIZES = ["OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "PMI_SIZE", "MPI_LOCALNRANKS"]
JOB_RANKS = ["OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "PMI_ID", "SLURM_PROCID"]
LOCAL_ONLY = ["--mca", "pml", "ob1", "--mca", "btl", "self,vader"]
CALL_OFF = pickle.dumps(None)  # asks a rank to end the training or generation in hand
PR_SET_PDEATHSIG = 1
PATIENCE = 30  # seconds


def is_first_rank() -> bool:
    """Before any Session has joined the job."""
    return (
        not is_launched() or next((os.environ[name] for name in JOB_RANKS if name in os.environ), "0") == "0"
    )


def is_launched() -> bool:
    return any(int(os.environ.get(name, 1)) > 1 for name in JOB_SIZES)


def start_mpirun(
    count: int, command: list[str], *, ends_with_thread: bool = False
) -> subprocess.Popen[bytes]:
    """In a session of its own, so that it does not hear the terminal's Ctrl-C."""
    if not shutil.which("mpirun"):
        raise MachineError(f"{count} ranks need Open MPI's mpirun; on Debian, install openmpi-bin")
    paths = [str(Path(__file__).parent.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    set_death_signal = partial(ctypes.CDLL(None).prctl, PR_SET_PDEATHSIG, int(signal.SIGTERM))
    return subprocess.Popen(
        ["mpirun", *MPIRUN, *LOCAL_ONLY, "--host", f"localhost:{count}", "-n", str(count), *command],
        env=os.environ | QUIET | {"PYTHONPATH": os.pathsep.join(paths), "PYTHONSAFEPATH": "1"},
        start_new_session=True,
        preexec_fn=set_death_signal if ends_with_thread else None,
    )


def _stop(launcher: subprocess.Popen[bytes], connections: list[Connection]) -> None:
    for connection in connections:
        connection.close()
    # mpirun can deadlock while it cleans up after a killed rank, and then it ignores SIGTERM.
    for stop in (launcher.terminate, launcher.kill):
        with contextlib.suppress(subprocess.TimeoutExpired):
            launcher.wait(3)
        stop()
    launcher.wait()


@dataclass(frozen=True)
class BatchWanted:
    """From a rank to the script, which alone can make the batches of Rows."""

    field: str  # of the Training
    rows: list[int]


class Link:
    """A rank's end of its connection. During a call, the script sends only batches and CALL_OFF."""

    own: "Link"

    def __init__(self, connection: Connection) -> None:
        self.connection, self.was_called_off = connection, False

    def is_called_off(self) -> bool:
        return self.was_called_off or self.connection.poll()


def _fetch_batch(field: str, rows: list[int]) -> Arrays:
    link = Link.own
    link.connection.send(BatchWanted(field, rows))
    while (batch := link.connection.recv()) is None:
        link.was_called_off = True
    if isinstance(batch, Exception):
        raise batch
    return dict(batch)


def _make_batch(sources: Mapping[str, Rows], wanted: BatchWanted) -> bytes:
    try:
        return pickle.dumps(sources[wanted.field].batch_of(wanted.rows))
    except Exception as error:  # the ranks stop, and hand it back
        return pickle.dumps(error)


class Ranks:
    """Has Session's methods."""

    def __init__(self, count: int) -> None:
        self._connections: list[Connection] = []
        # Ctrl-C reaches only the main thread, so it never leaves a message half sent or an answer unread.
        self._courier = ThreadPoolExecutor(1)
        with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as server:
            server.bind(f"{folder}/ranks")
            server.listen(count)
            worker = [sys.executable, "-c", "from tpcc.ranks import serve; serve()", f"{folder}/ranks"]
            launcher = start_mpirun(count, worker)
            self.close = weakref.finalize(self, _stop, launcher, self._connections)
            while len(self._connections) < count:
                if select.select([server], [], [], 0.1)[0]:
                    self._connections.append(Connection(server.accept()[0].detach()))
                elif launcher.poll() is not None:
                    raise MachineError(
                        f"the ranks did not start: mpirun exited with status {launcher.returncode}"
                    )

    def _ask(self, message: bytes, abandoned: threading.Event, sources: Mapping[str, Rows]) -> list[Any]:
        wanting: list[Connection] = []
        answers: list[Any] = []
        waiting = list(self._connections)
        try:
            for connection in waiting:
                connection.send_bytes(message)
            answered_at = time.monotonic()
            while waiting:
                if abandoned.is_set():
                    abandoned.clear()
                    for connection in waiting:
                        connection.send_bytes(CALL_OFF)
                if ready := wait(waiting, 0.1):
                    answered_at = time.monotonic()
                for connection in [connection for connection in waiting if connection in ready]:
                    said = connection.recv()
                    if not isinstance(said, BatchWanted):
                        answers.append(said)
                        waiting.remove(connection)
                        continue
                    wanting.append(connection)
                    if len(wanting) == len(self._connections):
                        batch = _make_batch(sources, said)
                        while wanting:
                            wanting.pop().send_bytes(batch)
                # A failure that strikes one rank alone leaves the others waiting for it.
                has_failed = any(isinstance(result, Error) for result, _ in answers)
                if has_failed and time.monotonic() - answered_at > PATIENCE:
                    self.close()
                    break
        except (EOFError, OSError):
            self.close()
            raise MachineError("a rank was lost, or the model has been closed") from None
        return answers

    def _call(self, method: str, arguments: tuple[object, ...], sources: Mapping[str, Rows]) -> Any:
        message, abandoned = pickle.dumps((os.getcwd(), method, arguments)), threading.Event()
        try:
            answers = self._courier.submit(self._ask, message, abandoned, sources).result()
        finally:
            abandoned.set()
        for text in dict.fromkeys(text for _, said in answers for text in said):
            warnings.warn(text, stacklevel=4)
        results = [result for result, _ in answers if result is not None]
        for result in results:
            if isinstance(result, BaseException):
                raise result
        return results[0] if results else None

    def train(self, plan: int, training: Training) -> Any:
        sources = {field: data for field, data in vars(training).items() if isinstance(data, Rows)}
        fetched: dict[str, Any] = {
            field: replace(rows, batch_of=partial(_fetch_batch, field)) for field, rows in sources.items()
        }
        return self._call("train", (plan, replace(training, **fetched)), sources)

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return lambda *arguments: self._call(method, arguments, {})


def _answer(session: Session, folder: str, method: str, arguments: tuple[Any, ...]) -> tuple[Any, list[str]]:
    os.chdir(folder)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        try:
            result = getattr(session, method)(*arguments)
            result = None if session.rank() else result
        except (Exception, KeyboardInterrupt) as error:  # the script's to handle
            result = error
    return result, [str(warning.message) for warning in said]


def serve() -> None:
    with socket.socket(socket.AF_UNIX) as link:
        link.connect(sys.argv[1])
        connection = Connection(link.detach())
    Link.own = Link(connection)
    session = Session(is_called_off=Link.own.is_called_off)
    with contextlib.suppress(EOFError, OSError):
        while True:
            if call := connection.recv():
                Link.own.was_called_off = False
                connection.send(_answer(session, *call))
    session.close()
