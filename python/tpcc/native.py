"""tpcc.h, as ctypes sees it."""

import ctypes
import os
from ctypes import POINTER, c_char_p, c_double, c_int, c_int64, c_size_t, c_uint64, c_void_p
from functools import cache
from pathlib import Path

from tpcc.errors import BadInputError, DivergedError, MachineError

MAX_RANK = 8
FAILURES = {1: DivergedError, 2: BadInputError, 3: MachineError, 75: KeyboardInterrupt}
DTYPES = ("float32", "bfloat16", "float16", "int32", "int64", "bool")
LISTS = ("inputs", "batched_inputs", "outputs", "loss", "metrics", "trainable", "optional_inputs")
MOMENTS = ("step", "evaluation", "epoch", "save")


class Tensor(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("data", c_void_p),
        ("dtype", c_int),
        ("rank", c_int),
        ("shape", c_int64 * MAX_RANK),
    )


class File(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("data", POINTER(ctypes.c_char)), ("size", c_size_t))


class Setting(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("value", c_char_p))


class FlagInfo(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("traits", ctypes.c_uint))


class Score(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("value", c_double))


class Cost(ctypes.Structure):
    _fields_ = (("bytes", c_int64), ("flops", c_double), ("moved_bytes", c_double))


class Machine(ctypes.Structure):
    _fields_ = (
        ("free_bytes", c_int64),
        ("is_gpu", c_int),
        ("bf16_is_faster", c_int),
    )


RowBinder = ctypes.CFUNCTYPE(c_int, c_void_p, POINTER(c_int64), c_size_t, c_int64)


class Data(ctypes.Structure):
    _fields_ = (
        ("tensors", POINTER(Tensor)),
        ("count", c_size_t),
        ("bind_rows", RowBinder),
        ("rows", c_int64),
        ("batch_size", c_int64),
    )


class Event(ctypes.Structure):
    _fields_ = (
        ("moment", c_int),
        *((name, c_int64) for name in ("step", "total_steps", "epoch", "examples", "tokens")),
        *((name, c_double) for name in ("grad_norm", "lr", "seconds")),
        ("scores", POINTER(Score)),
        ("count", c_size_t),
    )


EventHandler = ctypes.CFUNCTYPE(c_int, c_void_p, POINTER(Event))


class Training(ctypes.Structure):
    _fields_ = (
        ("data", Data),
        ("eval_data", Data),
        ("on_event", EventHandler),
        ("user", c_void_p),
        ("note", c_char_p),
        ("files", POINTER(File)),
        ("file_count", c_size_t),
    )


class Prompt(ctypes.Structure):
    _fields_ = (("tokens", c_void_p), ("length", c_size_t))


class Sampling(ctypes.Structure):
    _fields_ = (
        ("temperature", c_double),
        ("top_k", c_int64),
        ("top_p", c_double),
        ("seed", c_uint64),
        ("stop", c_void_p),
        ("stop_count", c_size_t),
    )


class Completions(ctypes.Structure):
    _fields_ = (("max_tokens", c_size_t), ("tokens", c_void_p), ("logprobs", c_void_p), ("mask", c_void_p))


TokenHandler = ctypes.CFUNCTYPE(c_int, c_void_p, c_size_t, ctypes.c_int32)


class Decoding(ctypes.Structure):
    _fields_ = (
        ("repetition_penalty", c_double),
        ("min_p", c_double),
        ("on_token", TokenHandler),
        ("user", c_void_p),
        ("keeps_cache", c_int),
        ("reused", c_size_t),
    )


WarningHandler = ctypes.CFUNCTYPE(None, c_void_p, c_char_p)
Poll = ctypes.CFUNCTYPE(c_int, c_void_p)
_FLAGS, _TENSOR = POINTER(c_char_p), POINTER(Tensor)

# Each one's result, and its arguments after the context or the plan.
_FUNCTIONS: dict[str, tuple[type | None, list[type]]] = {
    "destroy": (None, []),
    "message": (c_char_p, []),
    "on_warning": (None, [WarningHandler, c_void_p]),
    "on_poll": (None, [Poll, c_void_p]),
    "rank": (c_int, []),
    "import": (c_int, [c_char_p, _FLAGS, c_char_p]),
    "compile": (c_int, [c_char_p, _FLAGS, POINTER(c_void_p)]),
    "load": (c_int, [_FLAGS]),
    "source": (File, [c_int]),
    "flag": (Setting, [c_int]),
    "save": (c_int, [c_char_p]),
    "save_with": (c_int, [c_char_p, c_char_p, POINTER(File), c_size_t]),
    "save_checkpoint": (c_int, [c_char_p]),
    "load_checkpoint": (c_int, [c_char_p]),
    "param_name": (c_char_p, [c_int]),
    "name": (c_char_p, [c_int, c_int]),
    "read": (c_int, [_TENSOR]),
    "write": (c_int, [_TENSOR]),
    "bind": (c_int, [_TENSOR]),
    "describe": (c_int, [_TENSOR]),
    "run": (c_int, [_TENSOR, c_size_t]),
    "step": (c_int, [_TENSOR, c_size_t]),
    "evaluate": (c_int, []),
    "take_scores": (c_int, [POINTER(POINTER(Score)), POINTER(c_size_t)]),
    "train": (c_int, [_FLAGS, POINTER(Training)]),
    "set_lr": (c_int, [c_double]),
    "generate_with": (
        c_int,
        [POINTER(Prompt), c_size_t, POINTER(Sampling), POINTER(Decoding), POINTER(Completions)],
    ),
    "dim": (c_int, [c_char_p, POINTER(c_double)]),
    "estimate": (c_int, [POINTER(Cost)]),
    "survey": (c_int, [POINTER(Machine)]),
    "measure_rates": (c_int, [POINTER(c_double), POINTER(c_double)]),
    "prepare_step": (c_int, []),
    "prepare_evaluation": (c_int, []),
}


@cache
def library() -> ctypes.CDLL:
    """The one that TPCC_LIBRARY names, or the package's own, or the one built in this checkout."""
    here = Path(__file__).resolve().parent
    own = here / "libtpcc.so"
    path = os.environ.get("TPCC_LIBRARY") or (
        own if own.exists() else here.parent.parent / "build" / own.name
    )
    try:
        loaded = ctypes.CDLL(str(path))
    except OSError as error:
        raise MachineError(f"cannot load libtpcc: {error}") from None
    for name, (result, arguments) in _FUNCTIONS.items():
        function = getattr(loaded, f"tpcc_{name}")
        function.restype, function.argtypes = result, [c_void_p, *arguments]
    loaded.tpcc_create.restype = c_void_p
    loaded.tpcc_known_flag.restype, loaded.tpcc_known_flag.argtypes = FlagInfo, [c_int]
    loaded.tpcc_shuffled_row.restype = c_int64
    loaded.tpcc_shuffled_row.argtypes = [c_uint64, c_int64, c_int64, c_int64]
    return loaded
