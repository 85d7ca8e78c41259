"""tpcc from Python: bring a model from PyTorch, Keras or Hugging Face, and train it. See docs/python.md."""

from tpcc.errors import BadInputError, DivergedError, Error, MachineError, MismatchError, UnsupportedError
from tpcc.exporters import from_keras, from_torch, to_keras, to_torch
from tpcc.history import Event, History
from tpcc.loading import compile
from tpcc.model import Completion, Model

__all__ = [
    "BadInputError",
    "Completion",
    "DivergedError",
    "Error",
    "Event",
    "History",
    "MachineError",
    "MismatchError",
    "Model",
    "UnsupportedError",
    "compile",
    "from_keras",
    "from_torch",
    "to_keras",
    "to_torch",
]
