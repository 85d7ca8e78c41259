"""Keras's callbacks, told of the events of tpcc's training loop."""

import json
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
from safetensors import safe_open

from tpcc.errors import BadInputError, UnsupportedError
from tpcc.history import Event, History
from tpcc.keras_export import DESCRIPTION_KEY
from tpcc.keras_export.back import copy_weights
from tpcc.session import Array

if TYPE_CHECKING:
    from tpcc.model import Model

# What only a Keras model can do. One is rebuilt for it, with the present weights.
_BY_A_REBUILT_MODEL = (
    "save",
    "save_weights",
    "predict",
    "evaluate",
    "to_json",
    "summary",
    "layers",
    "get_layer",
    "weights",
)


class _Optimizer:
    def __init__(self, model: "Model", train: dict[str, Any]) -> None:
        self._model, self._train = model, train

    @property
    def learning_rate(self) -> Array:
        rate: Any = self._model.source.step_flags.get("lr", self._train.get("lr"))
        try:
            return np.array(float(rate))
        except (TypeError, ValueError):
            raise UnsupportedError("a callback asks for the rate, so give compile an `lr`") from None

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        if "lr_factor" in self._train:
            raise BadInputError("a callback cannot set the rate of an optimizer that has a schedule")
        self._model.set_lr(float(rate))


def _settle_mode(callback: Any, metrics: list[str]) -> None:
    """Keras would ask its own metric objects whether more is better."""
    name = getattr(callback, "monitor", "").removeprefix("val_")
    if name in metrics and getattr(callback, "mode", None) == "auto":
        callback.mode = "max" if "acc" in name else "min"


class _StandIn:
    """What a callback has as its `model`."""

    def __init__(self, model: "Model", path: str, graph: dict[str, Any]) -> None:
        self._model, self._folder = model, Path(path).parent
        self.optimizer = _Optimizer(model, graph.get("train", {}))
        self.stop_training = False
        self.built = True
        self._lent: list[Array] | None = None  # the rebuilt model's weights, as a callback got them

    def get_weights(self) -> list[Array]:
        return [self._model.read(name) for name in self._model.parameters]

    def set_weights(self, weights: Sequence[Array]) -> None:
        for name, weight in zip(self._model.parameters, weights, strict=True):
            self._model.write(name, weight)

    @cached_property
    def _rebuilt(self) -> Any:
        path, description = self._folder / "model.safetensors", None
        if path.exists():
            with safe_open(path, "numpy") as file:
                description = (file.metadata() or {}).get(DESCRIPTION_KEY)
        if not description:
            raise UnsupportedError(
                "a callback needs the Keras model, so compile a folder as from_keras wrote it"
            )
        return keras.models.model_from_json(description)

    def __getattr__(self, name: str) -> Any:
        if name not in _BY_A_REBUILT_MODEL:
            raise AttributeError(f"under tpcc's fit, a callback's model has no '{name}'")
        self.refuse_lost_writes()
        copy_weights(self._model, self._rebuilt)
        self._lent = self._rebuilt.get_weights()
        return getattr(self._rebuilt, name)

    def refuse_lost_writes(self) -> None:
        lent, self._lent = self._lent, None
        if lent and not all(
            np.array_equal(a, b, equal_nan=True)
            for a, b in zip(lent, self._rebuilt.get_weights(), strict=True)
        ):
            raise UnsupportedError(
                "a callback changed a layer's weights, which are a copy; use the model's set_weights"
            )


class KerasCallbacks:
    """It serves as fit's `callback`, between `begin` and `end`."""

    def __init__(
        self, callbacks: Any, model: "Model", sources: Sequence[tuple[str, bytes]], params: dict[str, Any]
    ) -> None:
        listed = keras.tree.flatten(callbacks)
        if strangers := [type(x).__name__ for x in listed if not isinstance(x, keras.callbacks.Callback)]:
            raise BadInputError(
                f"callbacks takes Keras's, not {', '.join(strangers)}; a function is a `callback`"
            )
        self._listed, self._steps = listed, params["steps"]
        self._stand_in = _StandIn(model, sources[0][0], json.loads(sources[0][1]))
        for callback in listed:
            _settle_mode(callback, model.metrics)
            callback.set_model(self._stand_in)
            callback.set_params(params)
        self._epoch = self._batch = self._examples = 0
        self._logs: dict[str, float] = {}
        self._validation: dict[str, float] = {}
        self._added: History = {}  # what the callbacks put in an epoch's logs

    def _tell(self, method: str, *arguments: Any) -> None:
        for callback in self._listed:
            getattr(callback, method)(*arguments)
        self._stand_in.refuse_lost_writes()

    def _begin_epoch(self, batch: int = 0) -> None:
        self._batch, self._examples = batch, 0
        self._logs, self._validation = {}, {}
        self._tell("on_epoch_begin", self._epoch, {})
        self._tell("on_train_batch_begin", batch, {})

    def begin(self, resumed: Path | None) -> None:
        """They go on from the epoch of a run that resumes, as from Keras's initial_epoch."""
        step = 0
        if resumed and (checkpoint := resumed / "checkpoint.safetensors").exists():
            with safe_open(checkpoint, "numpy") as file:
                self._epoch, step = (int(file.metadata()[key]) for key in ("epoch", "step"))
        self._tell("on_train_begin", {})
        self._begin_epoch(step % self._steps if self._steps else 0)

    def _end_batch(self, event: Event) -> None:
        """Keras's logs are the epoch's means so far."""
        self._examples += event.examples
        share = event.examples / max(self._examples, 1)
        self._logs = {
            name: (1 - share) * self._logs.get(name, 0) + share * x for name, x in event.scores.items()
        }
        self._tell("on_train_batch_end", self._batch, self._logs)
        self._batch += 1

    def _end_epoch(self, event: Event) -> None:
        own = event.scores | self._validation
        self._logs = dict(own)
        self._tell("on_epoch_end", self._epoch, self._logs)
        for name in self._logs.keys() - own.keys():
            self._added.setdefault(name, []).append(self._logs[name])
        self._epoch += 1

    def __call__(self, event: Event) -> bool:
        if event.after == "step":
            self._end_batch(event)
        elif event.after == "evaluation" and event.step:
            self._tell("on_test_begin", {})
            self._tell("on_test_end", dict(event.scores))
            self._validation = {f"val_{name}": x for name, x in event.scores.items()}
        elif event.after == "epoch":
            self._end_epoch(event)
        goes_on = event.step < event.total_steps and not self._stand_in.stop_training
        if goes_on and event.after == "epoch":
            self._begin_epoch()
        elif goes_on and event.after == "step" and self._batch != self._steps:
            self._tell("on_train_batch_begin", self._batch, {})
        return self._stand_in.stop_training

    def end(self, history: History) -> History:
        self._tell("on_train_end", self._logs)
        return history | self._added
