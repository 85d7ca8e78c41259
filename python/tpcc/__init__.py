"""tpcc from Python: bring a model from PyTorch, Keras or Hugging Face, and train it. See docs/python.md."""

from tpcc.errors import BadInputError, DivergedError, Error, MachineError, UnsupportedError
from tpcc.exporters import from_keras, from_torch
from tpcc.loading import compile
from tpcc.model import Completion, History, Model

__all__ = [
    "BadInputError",
    "Completion",
    "DivergedError",
    "Error",
    "History",
    "MachineError",
    "Model",
    "UnsupportedError",
    "compile",
    "from_keras",
    "from_torch",
]
