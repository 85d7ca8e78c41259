"""A compiled model: run, step, fit, generate and save."""

import os
import shutil
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from tpcc.errors import BadInputError
from tpcc.session import Array, Arrays, Session, as_array
from tpcc.text import Codec

History = dict[str, list[float]]
PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Source:
    file: Path | None  # None if it was imported
    tokenizer: Any
    seed: int
    has_length: bool  # so a schedule spans that many steps, and not each call of fit


@dataclass(frozen=True)
class Completion:
    """A stop token is among the tokens. The text is None if the prompt was ids."""

    prompt: Array
    tokens: Array
    logprobs: Array
    text: str | None


class Model:
    """Made by tpcc.compile. Inputs are given by name, as a mapping, or in the model's order."""

    def __init__(self, session: Session, plan: int, names: Mapping[str, list[str]], source: Source) -> None:
        self.session, self._plan, self._source = session, plan, source
        self.inputs, self.outputs, self.metrics = names["inputs"], names["outputs"], names["metrics"]
        self.parameters, self._batched, self._loss = (
            names["parameters"],
            names["batched_inputs"],
            names["loss"],
        )
        self.trainable = names["trainable"]
        self._shuffler = np.random.default_rng(source.seed)

    def __enter__(self) -> "Model":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Frees the weights, which also ends any model that shares them."""
        self.session.close()

    def _shape(self, name: str) -> tuple[int, ...]:
        return self.session.describe(self._plan, name, {})[1]

    @cached_property
    def _codec(self) -> Codec:
        return Codec(self._source.tokenizer, self._shape("logits")[-1])

    def _named(self, ordered: Sequence[Any], named: Mapping[str, Any]) -> Arrays:
        if len(ordered) == 1 and isinstance(ordered[0], str | os.PathLike):
            if "input_ids" not in self.inputs:
                raise BadInputError("only a model with input_ids and targets takes a text file")
            return self._codec.windows(Path(ordered[0]), self._shape("input_ids")[-1])
        values: dict[str, Any] = {}
        for given in ordered:
            free = [name for name in self.inputs if name not in values]
            if isinstance(given, Mapping):
                values |= given
            elif free:
                values[free[0]] = given
            else:
                raise BadInputError(f"too many inputs: the model takes {', '.join(self.inputs)}")
        return {
            name: self._fitted(name, as_array(name, value)) for name, value in (values | dict(named)).items()
        }

    def _fitted(self, name: str, array: Array) -> Array:
        """A column of labels may have a last axis of one."""
        is_column = (
            name in self.inputs and array.shape[-1:] == (1,) and array.ndim == len(self._shape(name)) + 1
        )
        return array[..., 0] if is_column else array

    def run(
        self, /, *inputs: Any, outputs: Sequence[str] | None = None, grads: bool = False, **named: Any
    ) -> Arrays:
        """One batch. By default it gives the outputs, and the loss too if every input is there.

        `outputs` may name any value, or grad.PARAMETER; `grads` adds all of those.
        """
        arrays = self._named(inputs, named)
        if outputs is None:
            outputs = [*self.outputs, *(self._loss if len(arrays) == len(self.inputs) else [])]
        names = [outputs] if isinstance(outputs, str) else list(outputs)
        if grads:
            names += [*self._loss, *(f"grad.{name}" for name in self.trainable)]
        return self.session.run(self._plan, arrays, list(dict.fromkeys(names)))

    def _summary(self, results: Arrays) -> dict[str, float]:
        return {
            "loss" if name in self._loss else name: float(value.item()) for name, value in results.items()
        }

    def step(self, /, *inputs: Any, **named: Any) -> dict[str, float]:
        """Trains on one batch, and gives its loss, metrics, grad_norm and lr."""
        names = [*self._loss, *self.metrics, "grad_norm", "lr"]
        return self._summary(self.session.step(self._plan, self._named(inputs, named), names))

    def _measure(self, data: Arrays, batch_size: int | None) -> tuple[int, int]:
        """How many rows there are, and how many make a batch."""
        rows = {name: len(data[name]) for name in self._batched if name in data and data[name].ndim}
        if len(set(rows.values())) > 1 or 0 in rows.values() or (batch_size is not None and batch_size < 1):
            raise BadInputError(f"the inputs need the same number of rows, and a batch at least one: {rows}")
        if not rows:
            return 1, 1
        name = next(iter(rows))
        return rows[name], batch_size or self._shape(name)[0]

    def _batches(
        self, data: Arrays, batch_size: int | None, shuffle: bool = False
    ) -> Iterator[tuple[Arrays, int]]:
        rows, size = self._measure(data, batch_size)
        order = self._shuffler.permutation(rows) if shuffle else None
        for first in range(0, rows, size):
            chosen = slice(first, first + size) if order is None else order[first : first + size]
            yield (
                {n: a[chosen] if n in self._batched else a for n, a in data.items()},
                min(size, rows - first),
            )

    def predict(self, /, *inputs: Any, batch_size: int | None = None, **named: Any) -> Arrays:
        """The outputs for any number of rows."""
        parts = [
            self.run(batch, outputs=self.outputs)
            for batch, _ in self._batches(self._named(inputs, named), batch_size)
        ]
        return {name: np.concatenate([np.atleast_1d(part[name]) for part in parts]) for name in self.outputs}

    def evaluate(self, /, *inputs: Any, batch_size: int | None = None, **named: Any) -> dict[str, float]:
        """The loss and the metrics for any number of rows, as means weighted by examples."""
        if not self._loss:
            raise BadInputError("the model has no loss")
        batches = self._batches(self._named(inputs, named), batch_size)
        return _means(
            [(self._summary(self.run(b, outputs=self._loss + self.metrics)), n) for b, n in batches]
        )

    def fit(
        self,
        /,
        *inputs: Any,
        epochs: int | None = None,
        steps: int | None = None,
        batch_size: int | None = None,
        shuffle: bool = True,
        validation: Any = None,
        verbose: bool = False,
        **named: Any,
    ) -> History:
        """Trains on arrays or a text file, for one epoch unless told otherwise.

        The history has a mean for each epoch of `loss` and each metric, and of `val_loss` and so on if
        there is `validation` data. `step_loss` has each step's.
        """
        if (epochs is not None and steps is not None) or min(epochs or 0, steps or 0) < 0:
            raise BadInputError("give either epochs or steps, and not fewer than none")
        data, history = self._named(inputs, named), defaultdict[str, list[float]](list)
        held_out = (
            None
            if validation is None
            else self._named(validation if isinstance(validation, tuple) else [validation], {})
        )
        rows, size = self._measure(data, batch_size)
        left = steps if steps is not None else (1 if epochs is None else epochs) * -(-rows // size)
        if not self._source.has_length:
            self.session.set("steps_left", self._plan, left)
        for epoch in count(1):
            if not left:
                break
            seen = []
            for _, (batch, examples) in zip(range(left), self._batches(data, size, shuffle), strict=False):
                report = self.step(batch)
                seen.append(({name: report[name] for name in ("loss", *self.metrics)}, examples))
                history["step_loss"].append(report["loss"])
            left -= len(seen)
            means = _means(seen)
            if held_out:
                means |= {
                    f"val_{name}": mean for name, mean in self.evaluate(held_out, batch_size=size).items()
                }
            for name, mean in means.items():
                history[name].append(mean)
            if verbose and not self.session.rank():
                print(
                    f"epoch {epoch}:",
                    *(f" {name} {mean:.5g}" for name, mean in means.items()),
                    file=sys.stderr,
                )
        return dict(history)

    def set_lr(self, lr: float) -> None:
        self.session.set("lr", self._plan, lr)

    def sample(
        self,
        prompts: Sequence[str | Sequence[int] | Array],
        max_tokens: int = 64,
        *,
        temperature: float | None = None,
        top_k: int = 0,
        top_p: float = 0,
        seed: int = 0,
        stop: Sequence[int] | None = None,
    ) -> list[Completion]:
        """Greedy, unless a temperature, top_k or top_p is given. `stop` replaces the model's stop tokens."""
        if isinstance(prompts, str) or max_tokens < 1:
            raise BadInputError("sample takes a list of prompts, and at least one token")
        ids = [self._codec.encode(p) if isinstance(p, str) else _token_ids(p) for p in prompts]
        if temperature is None:
            temperature = 1 if top_k or top_p else 0
        settings = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
        stops = None if stop is None else _token_ids(stop)
        tokens, logprobs, mask = self.session.generate(self._plan, ids, max_tokens, stops, settings)
        return [
            Completion(
                ids[i],
                tokens[i, kept],
                logprobs[i, kept],
                self._codec.decode(tokens[i, kept]) if isinstance(prompts[i], str) else None,
            )
            for i, kept in enumerate(mask)
        ]

    def generate(self, prompt: str, max_tokens: int = 64, **sampling: Any) -> str:
        """The text that follows the prompt. It takes the keywords of `sample`."""
        if not isinstance(prompt, str):
            raise BadInputError("generate takes one text; sample takes several, or token ids")
        return self.sample([prompt], max_tokens, **sampling)[0].text or ""

    def read(self, name: str) -> Array:
        """A copy of a whole parameter, in f32."""
        if name not in self.parameters:
            raise BadInputError(f"there is no parameter '{name}'")
        return self.session.read(name)

    def write(self, name: str, value: Any) -> None:
        self.session.write(name, as_array(name, value))

    def save(self, folder: PathLike) -> None:
        """The weights, with the model's file or its Hugging Face config and tokenizer."""
        self.session.use_file("save", os.fspath(folder))
        file, copy = self._source.file, Path(folder, "model.json")
        if file and file.exists() and not self.session.rank() and not (copy.exists() and copy.samefile(file)):
            shutil.copyfile(file, copy)

    def save_checkpoint(self, path: PathLike) -> None:
        """The weights, the optimizer's state and the count of steps."""
        self.session.use_file("save_checkpoint", os.fspath(path))

    def load_checkpoint(self, path: PathLike) -> None:
        self.session.use_file("load_checkpoint", os.fspath(path))


def _token_ids(given: Any) -> Array:
    wide = np.asarray(given)
    ids = np.ascontiguousarray(wide, np.int32)
    if wide.ndim != 1 or (ids != wide).any():
        raise BadInputError("token ids must be a list of whole numbers")
    return ids


def _means(seen: Sequence[tuple[Mapping[str, float], int]]) -> dict[str, float]:
    total = sum(examples for _, examples in seen)
    return {name: sum(values[name] * examples for values, examples in seen) / total for name in seen[0][0]}
