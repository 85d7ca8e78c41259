"""One libtpcc context in this process. Its methods take and give only what can be pickled, for ranks.py."""

import ctypes
import os
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count, takewhile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tpcc import native
from tpcc.errors import BadInputError, MachineError
from tpcc.history import Callback, Event, History, Recorder
from tpcc.interrupts import Interrupts

Array = NDArray[Any]
Arrays = dict[str, Array]
Spec = tuple[str, tuple[int, ...]]  # a type and a shape


@dataclass(frozen=True)
class Rows:
    """Data whose batches are made as they are needed, each from the numbers of its rows."""

    count: int
    batch_of: Callable[[list[int]], Arrays]
    batch_size: int = 0  # if it is not the run's to choose


@dataclass(frozen=True)
class Decoding:
    """The fields of tpcc_sampling and tpcc_decoding. `on_token` returns True to end the completion."""

    temperature: float = 0
    top_k: int = 0
    top_p: float = 0
    seed: int = 0
    min_p: float = 0
    repetition_penalty: float = 1
    stop: Array | None = None
    on_token: Callable[[int], object] | None = None
    keeps_cache: bool = False


@dataclass(frozen=True)
class Generated:
    """The arrays are [prompts, tokens]."""

    tokens: Array
    logprobs: Array
    mask: Array
    reused: int  # tokens of the prompt that were in the cache


@dataclass(frozen=True)
class Training:
    """A call to tpcc_train. Data that a flag names has no arrays."""

    flags: list[str]
    data: Arrays | Rows
    held_out: Arrays | Rows
    batch_size: int
    note: str
    files: dict[str, bytes]
    verbose: bool
    callback: Callback | None


def as_array(name: str, value: Any) -> Array:
    """Shares the value's memory if it is dense and of one of tpcc's types."""
    if hasattr(value, "detach"):  # PyTorch's
        value = value.detach().cpu()
        value = value.float() if str(value.dtype) == "torch.bfloat16" else value
    array = np.asarray(value)
    if array.dtype.kind not in "biuf" or array.ndim > native.MAX_RANK:
        raise BadInputError(f"'{name}' must be numbers on up to {native.MAX_RANK} axes, not {array.dtype}")
    if array.dtype == np.uint64 and (array >= 2**63).any():
        raise BadInputError(f"'{name}' holds a number that does not fit int64")
    dtype = array.dtype.name
    if dtype not in native.DTYPES:
        dtype = "float32" if array.dtype.kind == "f" else "int64"
    return np.require(array, dtype, ["C", "A"])


def _tensor(name: str, array: Array) -> native.Tensor:
    shape = (ctypes.c_int64 * native.MAX_RANK)(*array.shape)
    return native.Tensor(
        name.encode(), array.ctypes.data, native.DTYPES.index(array.dtype.name), array.ndim, shape
    )


def _files(files: Mapping[str, bytes]) -> Any:
    listed = (
        native.File(n.encode(), ctypes.create_string_buffer(data), len(data)) for n, data in files.items()
    )
    return (native.File * len(files))(*listed)


def _words(flags: Sequence[str]) -> Any:
    return (ctypes.c_char_p * (len(flags) + 1))(*map(os.fsencode, flags), None)


def _listed(name_at: Callable[[int], bytes | None]) -> list[str]:
    return [
        name.decode()
        for name in takewhile(lambda name: name is not None, map(name_at, count()))
        if name is not None
    ]


class Session:
    def __init__(self, is_called_off: Callable[[], bool] = lambda: False) -> None:
        self._library, self._lock = native.library(), threading.RLock()
        self._context = self._library.tpcc_create()
        if not self._context:
            raise MachineError("out of memory")
        self._plans: list[ctypes.c_void_p] = []
        self._inputs: list[list[str]] = []
        self._specs: dict[object, Spec] = {}
        said: list[bytes] = []
        interrupts = Interrupts()
        self._said, self._interrupts = said, interrupts
        self._is_training = False
        self._handlers = (
            native.WarningHandler(lambda _, text: said.append(text)),
            native.Poll(lambda _: bool(interrupts) or is_called_off()),
        )
        self._library.tpcc_on_warning(self._context, self._handlers[0], None)
        self._library.tpcc_on_poll(self._context, self._handlers[1], None)

    def close(self) -> None:
        with self._lock:
            if self._is_training:
                raise BadInputError("a callback cannot close the model; return True to stop the run")
            self._library.tpcc_destroy(self._context)
            self._context = None

    def __del__(self) -> None:
        if getattr(self, "_context", None):
            self.close()

    def _call(self, function: str, plan: int | None, *arguments: object) -> None:
        with self._lock:
            if not self._context:
                raise BadInputError("the model has been closed")
            status = getattr(self._library, f"tpcc_{function}")(
                self._context if plan is None else self._plans[plan], *arguments
            )
            message = self._library.tpcc_message(self._context).decode(errors="replace") if status else ""
            self._pass_on_warnings()
        if status:
            raise native.FAILURES[status](message)

    def _pass_on_warnings(self) -> None:
        while self._said:
            warnings.warn(self._said.pop(0).decode(errors="replace"), stacklevel=3)

    def import_model(self, source: str, flags: Sequence[str], path: str) -> None:
        self._call("import", None, os.fsencode(source), _words(flags), os.fsencode(path))

    def compile(self, path: str, flags: Sequence[str]) -> tuple[int, dict[str, list[str]]]:
        """The plan's number, and the names of each kind that it has."""
        plan = ctypes.c_void_p()
        self._call("compile", None, os.fsencode(path), _words(flags), plan)
        names = {
            kind: _listed(partial(self._library.tpcc_name, plan, at)) for at, kind in enumerate(native.LISTS)
        }
        names["parameters"] = _listed(lambda i: self._library.tpcc_param_name(self._context, i))
        self._plans.append(plan)
        self._inputs.append(names["inputs"] + names["optional_inputs"])
        return len(self._plans) - 1, names

    def _entries(self, function: str, plan: int) -> Iterator[Any]:
        if not self._context:
            raise BadInputError("the model has been closed")
        entry_at = partial(getattr(self._library, f"tpcc_{function}"), self._plans[plan])
        return takewhile(lambda entry: entry.name is not None, map(entry_at, count()))

    def sources(self, plan: int) -> list[tuple[str, bytes]]:
        """The model's file and then all that it includes, each with its name."""
        with self._lock:
            return [(os.fsdecode(f.name), f.data[: f.size]) for f in self._entries("source", plan)]

    def flags(self, plan: int) -> list[tuple[str, str]]:
        with self._lock:
            return [(os.fsdecode(f.name), os.fsdecode(f.value)) for f in self._entries("flag", plan)]

    def save(self, folder: str, note: str, files: Mapping[str, bytes]) -> None:
        self._call("save_with", None, os.fsencode(folder), note.encode(), _files(files), len(files))

    def load(self, flags: Sequence[str]) -> None:
        self._call("load", None, _words(flags))

    def use_file(self, function: str, path: str) -> None:
        self._call(function, None, os.fsencode(path))

    def set_lr(self, plan: int, lr: float) -> None:
        self._call("set_lr", plan, lr)

    def rank(self) -> int:
        return int(self._library.tpcc_rank(self._context))

    def _bind(self, plan: int, inputs: Arrays) -> None:
        """Whatever was bound before may have been freed."""
        for name in self._inputs[plan]:
            self._call("bind", plan, native.Tensor(name.encode()))
        for name, array in inputs.items():
            self._call("bind", plan, _tensor(name, array))

    def describe(self, plan: int, name: str, inputs: Arrays) -> Spec:
        key = (plan, name, *((input_name, array.shape) for input_name, array in inputs.items()))
        with self._lock:
            if key not in self._specs:
                tensor = native.Tensor(name.encode())
                self._bind(plan, inputs)
                self._call("describe", plan, tensor)
                dtype = native.DTYPES[tensor.dtype].replace("bfloat16", "float32")
                self._specs[key] = dtype, tuple(tensor.shape[: tensor.rank])
        return self._specs[key]

    def _execute(self, function: str, plan: int, inputs: Arrays, results: Arrays) -> Arrays:
        tensors = (native.Tensor * len(results))(*(_tensor(*result) for result in results.items()))
        with self._lock:
            self._bind(plan, inputs)
            self._call(function, plan, tensors, len(results))
        return results

    def run(self, plan: int, inputs: Arrays, names: Sequence[str]) -> Arrays:
        specs = {name: self.describe(plan, name, inputs) for name in names}
        return self._execute(
            "run", plan, inputs, {name: np.empty(shape, dtype) for name, (dtype, shape) in specs.items()}
        )

    def step(self, plan: int, inputs: Arrays, names: Sequence[str]) -> Arrays:
        return self._execute("step", plan, inputs, {name: np.empty((), np.float32) for name in names})

    def dim(self, plan: int, name: str) -> float:
        value = ctypes.c_double()
        self._call("dim", plan, name.encode(), value)
        return value.value

    def survey(self, plan: int) -> native.Machine:
        machine = native.Machine()
        self._call("survey", plan, machine)
        return machine

    def measure_rates(self, plan: int) -> tuple[float, float]:
        """FLOPs and bytes a second."""
        flops, moved = ctypes.c_double(), ctypes.c_double()
        self._call("measure_rates", plan, flops, moved)
        return flops.value, moved.value

    def estimate(self, plan: int, inputs: Arrays) -> native.Cost:
        cost = native.Cost()
        with self._lock:
            self._bind(plan, inputs)
            self._call("estimate", plan, cost)
        return cost

    def prepare(self, plan: int, inputs: Arrays, *, evaluation: bool) -> None:
        with self._lock:
            self._bind(plan, inputs)
            self._call("prepare_evaluation" if evaluation else "prepare_step", plan)

    def _data(self, plan: int, data: Arrays | Rows, batch_size: int) -> native.Data:
        if not isinstance(data, Rows):
            tensors = (native.Tensor * len(data))(*(_tensor(*named) for named in data.items()))
            return native.Data(tensors, len(data), batch_size=batch_size)
        bound: Arrays = {}  # the library reads them after the call has returned

        def bind(rows: list[int]) -> bool:
            bound.clear()
            bound.update(data.batch_of(rows))
            self._bind(plan, bound)
            return True

        binder = native.RowBinder(
            lambda _, rows, length, epoch: not self._interrupts.call(bind, rows[:length])
        )
        return native.Data(bind_rows=binder, rows=data.count, batch_size=data.batch_size or batch_size)

    def train(self, plan: int, training: Training) -> History:
        recorder = Recorder(training.verbose and not self.rank())

        def on_event(event: Any) -> bool:
            told = Event.of(event.contents)
            self._pass_on_warnings()
            recorder.record(told)
            answer = training.callback(told) if training.callback else None
            return isinstance(answer, bool | np.bool_) and bool(answer)

        arguments = native.Training(
            data=self._data(plan, training.data, training.batch_size),
            eval_data=self._data(plan, training.held_out, training.batch_size),
            on_event=native.EventHandler(lambda _, event: bool(self._interrupts.call(on_event, event))),
            note=training.note.encode(),
            files=_files(training.files),
            file_count=len(training.files),
        )
        with self._lock:
            if self._is_training:
                raise BadInputError("a callback cannot call fit")
            try:
                self._is_training = True
                with self._interrupts.deferred():
                    self._call("train", plan, _words(training.flags), arguments)
            finally:
                self._is_training = False
        return dict(recorder.history)

    def evaluate(self, plan: int, inputs: Arrays) -> None:
        with self._lock:
            self._bind(plan, inputs)
            self._call("evaluate", plan)

    def take_scores(self, plan: int) -> dict[str, float]:
        scores, length = ctypes.POINTER(native.Score)(), ctypes.c_size_t()
        with self._lock:
            self._call("take_scores", plan, ctypes.byref(scores), ctypes.byref(length))
            return {scores[i].name.decode(): scores[i].value for i in range(length.value)}

    def read(self, name: str) -> Array:
        array = np.empty(self.describe(0, f"grad.{name}", {})[1], np.float32)
        self._call("read", None, _tensor(name, array))
        return array

    def write(self, name: str, array: Array) -> None:
        self._call("write", None, _tensor(name, array))

    def generate(self, plan: int, prompts: Sequence[Array], max_tokens: int, how: Decoding) -> Generated:
        given = (native.Prompt * len(prompts))(*(native.Prompt(p.ctypes.data, len(p)) for p in prompts))
        sampling = native.Sampling(
            temperature=how.temperature, top_k=how.top_k, top_p=how.top_p, seed=how.seed
        )
        if how.stop is not None:
            sampling.stop, sampling.stop_count = how.stop.ctypes.data, len(how.stop)
        decoding = native.Decoding(
            repetition_penalty=how.repetition_penalty, min_p=how.min_p, keeps_cache=how.keeps_cache
        )
        if on_token := how.on_token:
            decoding.on_token = native.TokenHandler(
                lambda _, prompt, token: self._interrupts.call(on_token, token) is True
            )
        tokens, logprobs, mask = (
            np.zeros((len(prompts), max_tokens), t) for t in (np.int32, np.float32, np.bool_)
        )
        completions = native.Completions(
            max_tokens, tokens.ctypes.data, logprobs.ctypes.data, mask.ctypes.data
        )
        with self._interrupts.deferred():
            self._call("generate_with", plan, given, len(prompts), sampling, decoding, completions)
        return Generated(tokens, logprobs, mask, decoding.reused)
