"""A compiled model: run, step, fit, generate and save."""

import math
import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from tpcc.errors import BadInputError
from tpcc.flags import Trait, as_flags, keywords_with, step_keywords
from tpcc.history import History
from tpcc.keras_style import is_list_of_inputs, name_targets, split_rows, take_keywords, with_sample_weights
from tpcc.loaders import is_loader, rows_of
from tpcc.saving import CONFIG, MODEL, TOKENIZER, Settings, name_that_spares, split_flags, standalone_model
from tpcc.session import Array, Arrays, Decoding, Rows, Session, Training, as_array
from tpcc.text import Codec, TokenizerSource

PathLike = str | os.PathLike[str]
LENGTHS = "tpcc.lengths"  # of each row, after which the loss ignores it
DATA_SUFFIXES = (".safetensors", ".npz", ".npy", ".bin")
RUN_FILE = re.compile(r"(model|checkpoint(-\d+)?)\.safetensors")
Data = Arrays | Path | Rows
KERAS_KEYWORDS = ("x", "y", "validation_data", "validation_split", "class_weight", "callbacks")


@dataclass(frozen=True)
class Source:
    """What compile knew of a model, and the library does not."""

    inputs: set[Path]  # the user's own files, which a save must not replace
    tokenizer: TokenizerSource | None
    step_flags: dict[str, str]
    is_plan: bool
    is_config: bool  # so the config.json that travels with the weights is the model
    loss: str | None


@dataclass(frozen=True)
class Completion:
    """A stop token is among the tokens. The text is None if the prompt was ids."""

    prompt: Array
    tokens: Array
    logprobs: Array
    text: str | None


class Model:
    """Made by tpcc.compile.

    Inputs are given by name, as a mapping, or in the model's order; optional ones only by name.
    """

    def __init__(self, session: Session, plan: int, names: Mapping[str, list[str]], source: Source) -> None:
        self.session, self._plan, self.source = session, plan, source
        self.inputs, self.outputs, self.metrics = names["inputs"], names["outputs"], names["metrics"]
        self.parameters, self._batched, self._loss = (
            names["parameters"],
            names["batched_inputs"] + names["optional_inputs"],
            names["loss"],
        )
        self.trainable, self.optional_inputs = names["trainable"], names["optional_inputs"]
        self._all_inputs = self.inputs + self.optional_inputs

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
        return Codec(self.source.tokenizer, self._shape("logits")[-1])

    @cached_property
    def _ranks(self) -> dict[str, int]:
        return {name: len(self._shape(name)) for name in self.inputs}

    def _named(self, ordered: Sequence[Any], named: Mapping[str, Any], y: Any = None) -> Arrays:
        if len(ordered) == 1 and isinstance(ordered[0], str | os.PathLike):
            if "input_ids" not in self.inputs or y is not None:
                raise BadInputError(
                    "only a model with input_ids and targets takes a text file, and no y with it"
                )
            return self._codec.windows(Path(ordered[0]), self._shape("input_ids")[-1])
        values = dict(named)
        for given in ordered:
            free = [name for name in self.inputs if name not in values]
            if isinstance(given, Mapping):
                values = dict(given) | values
            elif not free:
                raise BadInputError(f"too many inputs: the model takes {', '.join(self.inputs)}")
            elif isinstance(given, list | tuple) and is_list_of_inputs(given, [self._ranks[n] for n in free]):
                values |= zip(free, given, strict=False)
            else:
                values[free[0]] = given
        if y is not None:
            values |= name_targets(y, [name for name in self.inputs if name not in values], self._ranks)
        arrays = {
            name: self._fitted(name, as_array(name, value))
            for name, value in values.items()
            if value is not None or name not in self.optional_inputs
        }
        return self._weighted(arrays, None)

    def _weighted(self, data: Arrays, class_weight: Mapping[int, float] | None) -> Arrays:
        """A model from Keras takes a weight for each row of its output."""
        if "sample_weight" in self.optional_inputs and "output" in self.outputs:
            return with_sample_weights(data, class_weight, len(self._shape("output")) - 1)
        if class_weight is not None:
            raise BadInputError("class_weight is for a model from Keras that has a loss")
        return data

    def _data(self, ordered: Sequence[Any], named: Mapping[str, Any], keras: Mapping[str, Any]) -> Arrays:
        return self._named(_positional(ordered, keras), named, keras.get("y"))

    def _fitted(self, name: str, array: Array) -> Array:
        """A column of labels may have a last axis of one."""
        is_column = name in self.inputs and array.shape[-1:] == (1,) and array.ndim == self._ranks[name] + 1
        return array[..., 0] if is_column else array

    def run(
        self, /, *inputs: Any, outputs: Sequence[str] | None = None, grads: bool = False, **named: Any
    ) -> Arrays:
        """One batch. By default it gives the outputs, and the loss too if every input is there.

        `outputs` may name any value, or grad.PARAMETER; `grads` adds all of those.
        """
        arrays = _without_lengths(self._named(inputs, named))
        if outputs is None:
            outputs = [*self.outputs, *(self._loss if arrays.keys() >= set(self.inputs) else [])]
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
        arrays = _without_lengths(self._named(inputs, named))
        return self._summary(self.session.step(self._plan, arrays, names))

    def _measure(self, data: Arrays, batch_size: int | None) -> tuple[int, int]:
        """How many rows there are, and how many make a batch."""
        rows = {name: len(data[name]) for name in self._batched if name in data and data[name].ndim}
        if len(set(rows.values())) > 1 or 0 in rows.values() or (batch_size is not None and batch_size < 1):
            raise BadInputError(f"the inputs need the same number of rows, and a batch at least one: {rows}")
        if not rows:
            return 1, 1
        name = next(iter(rows))
        return rows[name], batch_size or self._shape(name)[0]

    def _batches(self, data: Arrays, batch_size: int | None) -> Iterator[Arrays]:
        rows, size = self._measure(data, batch_size)
        for first in range(0, rows, size):
            yield {
                name: array[first : first + size] if name in self._batched else array
                for name, array in _without_lengths(data).items()
            }

    def _batch_namer(self, named: Mapping[str, Any], y: Any) -> Callable[[Any], Arrays]:
        """For a DataLoader's batches. It asks nothing of the session, which may be busy training."""
        if y is not None:
            raise BadInputError("a DataLoader gives the targets itself, so it takes no y")
        _ = self._ranks
        return lambda batch: self._named(batch if isinstance(batch, list | tuple) else [batch], named)

    def _given_batches(
        self,
        inputs: Sequence[Any],
        named: Mapping[str, Any],
        keras: Mapping[str, Any],
        batch_size: int | None,
    ) -> Iterator[Arrays]:
        ordered = _positional(inputs, keras)
        if not _is_one_loader(ordered):
            return self._batches(self._data(inputs, named, keras), batch_size)
        if batch_size is not None:
            raise BadInputError("a DataLoader has its own batch size")
        return map(self._batch_namer(named, keras.get("y")), ordered[0])

    def predict(self, /, *inputs: Any, batch_size: int | None = None, **named: Any) -> Arrays:
        """The outputs for any number of rows."""
        keras = take_keywords("predict", named, self._all_inputs, ("x", "verbose"))
        batches = self._given_batches(inputs, named, keras, batch_size)
        parts = [self.run(batch, outputs=self.outputs) for batch in batches]
        return {name: np.concatenate([np.atleast_1d(part[name]) for part in parts]) for name in self.outputs}

    def evaluate(self, /, *inputs: Any, batch_size: int | None = None, **named: Any) -> dict[str, float]:
        """The loss and the metrics of any number of rows, as if they were one batch.

        A language model also gets `perplexity` and `token_accuracy`.
        """
        if not self._loss:
            raise BadInputError("the model has no loss")
        keras = take_keywords("evaluate", named, self._all_inputs, ("x", "y", "verbose", "return_dict"))
        if not keras.get("return_dict", True):
            raise BadInputError("evaluate always returns a dict, so return_dict cannot be False")
        self.session.take_scores(self._plan)  # of an evaluation that was interrupted
        for batch in self._given_batches(inputs, named, keras, batch_size):
            self.session.evaluate(self._plan, batch)
        return self.session.take_scores(self._plan)

    def _fit_data(
        self, ordered: Sequence[Any], named: Mapping[str, Any], y: Any = None, steps: int | None = None
    ) -> Data:
        """A file of tensors or a folder of shards is the library's to read."""
        if _is_one_loader(ordered):
            return rows_of(ordered[0], steps, self._batch_namer(named, y))
        is_path = len(ordered) == 1 and isinstance(ordered[0], str | os.PathLike) and not named and y is None
        if is_path and self.source.tokenizer and _has_only_text_shards(Path(ordered[0])):
            raise BadInputError(
                f"the text in {ordered[0]} would be read as raw bytes, but the model has a tokenizer; "
                "give one text file, or tokenize each with python/make_tokens.py"
            )
        if is_path and (Path(ordered[0]).suffix in DATA_SUFFIXES or Path(ordered[0]).is_dir()):
            return Path(ordered[0])
        return self._named(ordered, named, y)

    def _spare_inputs(self, output: PathLike, what: str, data: Iterable[Path] = ()) -> None:
        """The library guards the files that it reads, but text and the tokenizer are read here."""
        tokenizer = self.source.tokenizer.file if self.source.tokenizer else None
        target = Path(os.path.realpath(output))
        for file in (*data, tokenizer):
            if file and file.exists() and target.exists() and file.samefile(target):
                raise BadInputError(f"{what} would replace {file}, which is an input; choose another path")

    def _hold_out(self, data: Data, validation: Any, keras: Mapping[str, Any]) -> tuple[Data, Data]:
        """The rows to train on, and those to validate on, if any."""
        if validation is not None and "validation_data" in keras:
            raise BadInputError("give either validation or validation_data")
        validation, share = keras.get("validation_data", validation), keras.get("validation_split")
        if validation is None and share:
            if isinstance(data, Path | Rows):
                raise BadInputError("validation_split needs arrays or text; give a second file as validation")
            return split_rows(data, [*self._batched, LENGTHS], self._measure(data, None)[0], share)
        if validation is None:
            return data, {}
        if share:
            warnings.warn("validation_split is not used, since there is validation data", stacklevel=3)
        parts = len(validation) if "validation_data" in keras and isinstance(validation, list | tuple) else 0
        if parts == 2 or (parts == 3 and "sample_weight" in self.optional_inputs):
            x, y, *weights = validation
            return data, self._named([x], {"sample_weight": weights[0]} if weights else {}, y)
        return data, self._fit_data(validation if isinstance(validation, tuple) else [validation], {})

    def _keras_callbacks(self, callbacks: Any, data: Data, batch_size: int | None, epochs: int | None) -> Any:
        if not callbacks:
            return None
        from tpcc.keras_export.callbacks import KerasCallbacks  # it imports Keras

        params = {"epochs": epochs, "steps": None, "verbose": 0}
        if isinstance(data, Rows):
            params["steps"] = math.ceil(data.count / data.batch_size)
        elif not isinstance(data, Path):
            rows, size = self._measure(data, batch_size)
            params["steps"] = math.ceil(rows / size)
        return KerasCallbacks(callbacks, self, self.session.sources(self._plan), params)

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
        """Trains on arrays, a file or a DataLoader, by default for one epoch, in the loop of `tpcc train`.

        The history has a mean for each epoch of `loss` and each metric, and of `val_loss` and so on if
        there is `validation` data. `step_loss` has each step's.

        Unless the model has an input of that name, it also takes Keras's `x`, `y`, `validation_data`,
        `validation_split`, `class_weight` and `callbacks`; the command's flags, such as `resume` and
        `save_every`, with `folder` for -o; and a `callback`, which is given each Event and returns True to
        stop the run.
        """
        if (epochs is not None and steps is not None) or min(epochs or 0, steps or 0) < 0:
            raise BadInputError("give either epochs or steps, and not fewer than none")
        spellings = (*KERAS_KEYWORDS, "folder", "callback", *keywords_with(Trait.OF_TRAIN))
        given = take_keywords("fit", named, self._all_inputs, spellings)
        keras = {name: given.pop(name) for name in KERAS_KEYWORDS if name in given}
        folder, callback = given.pop("folder", None), given.pop("callback", None)
        if callback and keras.get("callbacks"):
            raise BadInputError("give either a callback or Keras's callbacks")
        if (callback or keras.get("callbacks")) and not isinstance(self.session, Session):
            raise BadInputError("a callback runs on each rank, so start the script itself through mpirun")
        if "eval_data" in given and (validation is not None or "validation_data" in keras):
            raise BadInputError("give either eval_data or validation data")
        ordered, validation = _positional(inputs, keras), given.pop("eval_data", validation)
        if "data" in given and (ordered or named):
            raise BadInputError("give either data or the inputs")
        ordered = [given.pop("data")] if "data" in given else ordered
        if "log" in given:
            self._spare_inputs(
                given["log"], "the log", _paths_in(ordered, validation, keras.get("validation_data"))
            )
        data = self._fit_data(ordered, named, keras.get("y"), steps)
        if isinstance(data, Rows):
            if batch_size is not None:
                raise BadInputError("a DataLoader has its own batch size")
            given["no_shuffle"] = True  # the order is its own too
        data, held_out = self._hold_out(data, validation, keras)
        if batch_size is not None and batch_size < 1:
            raise BadInputError("a batch needs at least one row")
        if "class_weight" in keras:
            if isinstance(data, Path | Rows):
                raise BadInputError("class_weight needs arrays")
            data = self._weighted(data, keras["class_weight"])

        length = {"epochs": 1 if epochs is None else epochs} if steps is None else {"steps": steps}
        paths = {name: d for name, d in {"data": data, "eval_data": held_out}.items() if isinstance(d, Path)}
        flags = as_flags({"no_shuffle": not shuffle} | length | paths | given)
        rates = {name: str(value) for name, value in given.items() if name in step_keywords()}
        note, files = self._saved_files(Path(folder), rates) if folder else ("", {})
        listeners = self._keras_callbacks(keras.get("callbacks"), data, batch_size, length.get("epochs"))
        training = Training(
            flags=[*flags, *(["-o", os.fspath(folder)] if folder else [])],
            data={} if isinstance(data, Path) else data,
            held_out={} if isinstance(held_out, Path) else held_out,
            batch_size=batch_size or 0,
            note=note,
            files=files,
            verbose=verbose,
            callback=listeners or callback,
        )
        # A callback may save the model or set the rate, and a run that is interrupted keeps its rates.
        step_flags, before = self.source.step_flags, dict(self.source.step_flags)
        step_flags.update(rates)
        try:
            if not listeners:
                return self.session.train(self._plan, training)
            listeners.begin(Path(folder) if folder and given.get("resume") else None)
            history: History = listeners.end(self.session.train(self._plan, training))
            return history
        except BadInputError:
            step_flags.clear()
            step_flags.update(before)
            raise

    def set_lr(self, lr: float) -> None:
        self.session.set_lr(self._plan, lr)
        self.source.step_flags["lr"] = repr(float(lr))

    def sample(
        self,
        prompts: Sequence[str | Sequence[int] | Array],
        max_tokens: int = 64,
        *,
        temperature: float | None = None,
        top_k: int = 0,
        top_p: float | None = None,
        min_p: float = 0,
        repetition_penalty: float = 1,
        seed: int = 0,
        stop: Sequence[int] | None = None,
    ) -> list[Completion]:
        """Greedy, unless a temperature, top_k, top_p or min_p is given. `stop` replaces the model's own."""
        if isinstance(prompts, str) or max_tokens < 1:
            raise BadInputError("sample takes a list of prompts, and at least one token")
        if repetition_penalty <= 0:
            raise BadInputError("a repetition penalty must be over 0")
        ids = [self._codec.encode_prompt(p) if isinstance(p, str) else _token_ids(p) for p in prompts]
        if temperature is None:
            temperature = 1 if top_k or top_p or min_p else 0
        decoding = Decoding(
            temperature=temperature,
            top_k=1 if top_p == 0 else top_k,  # only the likeliest is left, but to the library 0 is no top_p
            top_p=top_p or 0,
            min_p=min_p,
            repetition_penalty=repetition_penalty,
            seed=seed,
            stop=None if stop is None else _token_ids(stop),
        )
        made = self.session.generate(self._plan, ids, max_tokens, decoding)
        return [
            Completion(
                ids[i],
                made.tokens[i, kept],
                made.logprobs[i, kept],
                self._codec.decode(made.tokens[i, kept], after=ids[i])
                if isinstance(prompts[i], str)
                else None,
            )
            for i, kept in enumerate(made.mask)
        ]

    def generate(self, prompt: str, max_tokens: int = 64, **sampling: Any) -> str:
        """The text that follows the prompt. It takes the keywords of `sample`."""
        if not isinstance(prompt, str):
            raise BadInputError("generate takes one text; sample takes several, or token ids")
        return self.sample([prompt], max_tokens, **sampling)[0].text or ""

    def parameter_shape(self, name: str) -> tuple[int, ...]:
        return self._shape(f"grad.{name}")

    def read(self, name: str) -> Array:
        """A copy of a whole parameter, in f32."""
        if name not in self.parameters:
            raise BadInputError(f"there is no parameter '{name}'")
        return self.session.read(name)

    def write(self, name: str, value: Any) -> None:
        self.session.write(name, as_array(name, value))

    def _saved_files(self, folder: Path, rates: Mapping[str, str]) -> tuple[str, dict[str, bytes]]:
        """The note, and the files beside the weights."""
        source = self.source
        files: dict[str, bytes] = {}

        def add_file(wanted: str, contents: bytes) -> str:
            name = name_that_spares(source.inputs, folder, wanted, contents)
            files[name] = contents
            return name

        dims, flags = split_flags(self.session.flags(self._plan))
        flags |= {**source.step_flags, **rates}
        serialized = source.tokenizer.serialized() if source.tokenizer else None
        tokenizer = add_file(TOKENIZER, serialized) if serialized else None
        if source.is_config:
            settings = Settings(CONFIG, tokenizer, source.loss, dims, flags)
        else:
            text = standalone_model(self.session.sources(self._plan), dims, with_library=source.is_plan)
            settings = Settings(add_file(MODEL, text), tokenizer, flags=flags)
        return settings.as_note(), files

    def save(self, folder: PathLike) -> None:
        """The weights, with all that compile needs to open the folder as the same model."""
        self.session.save(os.fspath(folder), *self._saved_files(Path(folder), {}))

    def save_checkpoint(self, path: PathLike) -> None:
        """The weights, the optimizer's state and the count of steps."""
        self._spare_inputs(path, "the checkpoint")
        self.session.use_file("save_checkpoint", os.fspath(path))

    def load_checkpoint(self, path: PathLike) -> None:
        self.session.use_file("load_checkpoint", os.fspath(path))


def _token_ids(given: Any) -> Array:
    wide = np.asarray(given)
    ids = np.ascontiguousarray(wide, np.int32)
    if wide.ndim != 1 or (ids != wide).any():
        raise BadInputError("token ids must be a list of whole numbers")
    return ids


def _positional(ordered: Sequence[Any], keras: Mapping[str, Any]) -> Sequence[Any]:
    if "x" in keras and ordered:
        raise BadInputError("x is given twice: by position, and by name")
    return [keras["x"]] if "x" in keras else ordered


def _is_one_loader(ordered: Sequence[Any]) -> bool:
    return len(ordered) == 1 and is_loader(ordered[0])


def _paths_in(*sources: Any) -> list[Path]:
    """Each source of data may be a path, or a sequence that begins with one."""
    firsts = (source[0] if isinstance(source, list | tuple) and source else source for source in sources)
    return [Path(first) for first in firsts if isinstance(first, str | os.PathLike)]


def _has_only_text_shards(path: Path) -> bool:
    """The library reads a folder's .txt files if it has no tensors but a run's own."""
    files = path.iterdir() if path.is_dir() else ()
    suffixes = {file.suffix for file in files if not RUN_FILE.fullmatch(file.name)}
    return ".txt" in suffixes and suffixes.isdisjoint(DATA_SUFFIXES)


def _without_lengths(data: Arrays) -> Arrays:
    """They only save time, and only in the training loop."""
    return {name: array for name, array in data.items() if name != LENGTHS}
