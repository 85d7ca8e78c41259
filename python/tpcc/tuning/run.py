"""One run of `tpcc tune`, on this rank."""

import math
import warnings
from dataclasses import asdict
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from tpcc.command_line import compile_keywords, compile_words, given_dims, phrase_bytes, say
from tpcc.errors import BadInputError
from tpcc.flags import Trait, as_flags, keywords_with
from tpcc.history import Event
from tpcc.pretrained import Pretrained, Record
from tpcc.saving import MODEL, TOKENIZER, Settings, split_flags
from tpcc.session import Array, Arrays, Rows, Session, Training
from tpcc.stored import are_in_bf16, tensors_of_peft
from tpcc.tuning import defaults
from tpcc.tuning.corpus import Corpus
from tpcc.tuning.fitting import Course, Fitter, Wishes
from tpcc.tuning.folder import files_of_run, remove_other_files
from tpcc.tuning.launch import StopRequest
from tpcc.tuning.new_tokens import grow_tables
from tpcc.tuning.options import BATCH_SIZE, Options, remembered, train_keywords
from tpcc.tuning.packing import Part, Shape
from tpcc.tuning.progress import Curves, Progress, phrase_duration
from tpcc.tuning.reference import compute_reference, identify_model

FITTED = ("micro_batches", "recompute", "memory_limit")
# Any other would make it another model than its config says.
OPEN_DIMS = {"dropout", "beta", "balance", "bias_rate"}
SHARE_OF_BANDWIDTH = 0.3  # that kernels reach when they also compute


def _inherited_flags(model: Pretrained, options: Options) -> Options:
    """Those of an earlier run. Its --freeze would also hold new adapters still, and bf16 is chosen afresh."""
    flags = {key: value for key, value in model.flags.items() if key not in options}
    if "lora" in options:
        flags.pop("freeze", None)
    if flags.get("quantize") == "bf16":
        del flags["quantize"]
    return flags


class Run:
    def __init__(
        self, options: Options, model: Pretrained, corpus: Corpus, scratch: Path, quiet: bool
    ) -> None:
        self._options, self._model, self._corpus, self._quiet = options, model, corpus, quiet
        self._graph = scratch / f"{corpus.loss}.json"
        self._stop = StopRequest()
        self._session = Session(is_called_off=lambda: self._stop.is_made)
        self._sources: list[Any] = [*model.sources, *options.get("weights", [])]
        self._inherited = _inherited_flags(model, options)
        self._flags = self._inherited | {key: options[key] for key in options.keys() & compile_keywords()}
        self._of_peft = [tensors_of_peft(Path(path)) for path in options.get("weights", [])]
        self._sizes: dict[str, Any] = dict(model.dims)  # that differ from the base's

        model.write_graph(self._graph, corpus.loss)
        self._add_tokens(scratch / "new-tokens.safetensors")
        self._open()
        self._choose_course()
        self._fit()

    def _dims(self) -> dict[str, Any]:
        """A dropout mask would depend on where a conversation is packed."""
        given = given_dims(self._options.get("dims"))
        for name in given.keys() - OPEN_DIMS:
            raise BadInputError(
                "tune takes -D only for dropout and beta, and for experts' balance and bias_rate, "
                f"not {name}; see --batch-size and --max-length, or change the model's config.json"
            )
        beta = {"beta": self._options["beta"]} if "beta" in self._options else {}
        return {"dropout": 0} | beta | self._sizes | given

    def _add_tokens(self, path: Path) -> None:
        if not self._corpus.new_ids:
            return
        grown = grow_tables(self._model.weights, self._corpus.new_ids, path)
        self._sources.append(path)
        if grown.size != self._model.graph["dims"]["V"]:
            self._sizes["V"] = str(grown.size)
        if self._trains_part():
            tables = [name for name in grown.names if self._is_parameter(name)]
            self._flags["unfreeze"] = [*self._flags.get("unfreeze", []), *tables]

    def _is_parameter(self, name: str) -> bool:
        """A checkpoint may hold a copy of a tied head."""
        return f'"{name.removesuffix(".weight")}"' in self._graph.read_text()

    def _usual_step(self) -> dict[str, int]:
        """The dims that --ranks chooses its mesh for."""
        length = self._corpus.training.data.sequences["length"].mean()
        return {"B": self._options.get("batch_size", BATCH_SIZE), "T": math.ceil(length)}

    def _open(self) -> None:
        """The first plan owns the weights. It is never run, since how to run depends on what it tells."""
        if self._trains_part() and self._may_hold_in_bf16():
            self._flags.setdefault("quantize", "bf16")
        flags = self._flags | {"weights": self._sources}
        dims = self._dims() | (self._usual_step() if "ranks" in flags else {})
        self._first, names = self._session.compile(str(self._graph), compile_words(flags, dims))
        self._trained: list[str] = names["trainable"]
        self._parameters: list[str] = names["parameters"]
        self._compiled = dict(self._session.flags(self._first))
        self._machine = self._session.survey(self._first)
        if self._has_peft_adapters() and "--lora" not in self._compiled:
            self._session.load(as_flags({"weights": self._sources}))  # which says what is wrong with them
        self._flags.setdefault("autocast", "bf16" if self._machine.bf16_is_faster else "none")
        largest = max(part.data.largest_id for part in (self._corpus.training, self._corpus.held_out) if part)
        if largest >= (size := self._session.dim(self._first, "V")):
            token = self._model.vocabulary.tokenizer.id_to_token(largest)
            raise BadInputError(
                f"the data has the token {token!r}, number {largest}, but the model has only {size:.0f}"
            )

    def _trains_part(self) -> bool:
        return bool(self._flags.keys() & {"lora", "freeze"}) or self._has_peft_adapters()

    def _has_peft_adapters(self) -> bool:
        return any(tensors is not None for tensors in self._of_peft)

    def _may_hold_in_bf16(self) -> bool:
        """Other --weights than peft's are not looked into."""
        added = [tensor for tensors in self._of_peft for tensor in tensors or []]
        tensors = [*self._model.weights.tensors.values(), *added]
        return None not in self._of_peft and are_in_bf16(tensors, self._flags.get("unfreeze", []))

    def _choose_course(self) -> None:
        options, corpus = self._options, self._corpus
        batch_size = options.get("batch_size", BATCH_SIZE)
        steps_an_epoch = math.ceil(len(corpus.training.rows) / batch_size)
        rate = defaults.learning_rate(
            self._session.dim(self._first, "D"), lora="--lora" in self._compiled, loss=corpus.loss
        )
        self._options = options = defaults.usual_training(options, steps_an_epoch, rate) | options
        steps = options["steps"] if "steps" in options else options["epochs"] * steps_an_epoch
        seed = None if "no_shuffle" in options else options.get("seed", 0)
        self._course = Course(corpus.training, corpus.held_out, batch_size, steps, seed)

    def _compile_with(self, micro_batches: int, recompute: str) -> int:
        own = keywords_with(Trait.OF_WEIGHTS) | set(FITTED)
        flags = {key: value for key, value in self._flags.items() if key not in own}
        fitted = {"micro_batches": micro_batches, "recompute": recompute}
        return self._session.compile(str(self._graph), compile_words(flags | fitted, self._dims()))[0]

    def _fit(self) -> None:
        compiled = self._compiled
        turns = self._flags.get("micro_batches")  # not those that --ranks chose for a usual step
        wishes = Wishes(
            data_ranks=int(compiled.get("--fsdp", 1)) * int(compiled.get("--dp", 1)),
            micro_batches=int(turns) if turns else None,
            stages=int(compiled.get("--pp", 1)),
            recompute=self._flags.get("recompute"),
            memory_limit=int(compiled["--memory-limit"]) if "--memory-limit" in compiled else None,
            packs="no_packing" not in self._options,
            pairs=self._corpus.loss == "dpo",
        )
        head = self._session.dim(self._first, "V") * self._session.dim(self._first, "D")
        dims = self._model.graph["dims"]
        share = dims["Active"] / dims["E"] if "Active" in dims else 1  # of the experts that a token meets
        met = sum(
            math.prod(tensor.shape) * (share if ".experts." in name else 1)
            for name, tensor in self._model.weights.tensors.items()
        )
        body = max(met - head, head / 8)
        flops_a_weight = 4 if self._trains_part() else 6
        fitter = Fitter(self._session, self._compile_with, self._course, wishes, self._machine)
        self._fitted = fitter.fit(Shape(int(flops_a_weight * body), int(flops_a_weight * head)))

    def describe(self) -> None:
        options, fitted, course = self._options, self._fitted, self._course
        shapes = {name: self._session.describe(self._first, f"grad.{name}", {})[1] for name in self._trained}
        what = f"{sum(map(math.prod, shapes.values())):,} parameters"
        if "--lora" in self._compiled:
            what += f", with LoRA of rank {self._compiled.get('--lora-rank', 8)}"
        warmup = (
            f"{options['warmup']} steps" if "warmup" in options else f"{float(options['warmup_share']):.0%}"
        )
        held = (
            f", frozen matrices in {self._compiled['--quantize']}" if "--quantize" in self._compiled else ""
        )
        flops_a_second, bytes_a_second = self._session.measure_rates(fitted.plan)
        seconds = fitted.flops / flops_a_second + fitted.moved_bytes / (SHARE_OF_BANDWIDTH * bytes_a_second)
        padded = sum(steps * shape.tokens for shape, steps in fitted.shapes.items()) * fitted.packing.rows
        say(f"training  {what}, by {self._corpus.loss}: {course.steps:,} steps of {course.batch_size} rows")
        if kept := {key: value for key, value in self._inherited.items() if key in ("freeze", "unfreeze")}:
            say(f"          with the earlier run's {' '.join(as_flags(kept))}")
        say(f"rate      {options['lr']}, with {warmup} of warm-up and a {options['schedule']} schedule")
        say(f"types     autocast {self._flags['autocast']}{held}")
        say(
            f"steps     micro-batches {fitted.micro_batches}, recompute {fitted.recompute}, "
            f"shapes to compile {len(fitted.shapes)}, {padded:,} positions in all"
        )
        say(
            f"memory    {phrase_bytes(fitted.peak_bytes)} at most, "
            f"of {phrase_bytes(self._machine.free_bytes)} free"
        )
        say(f"time      about {phrase_duration(seconds)} (modelled, without compiling or evaluation)")

    def _prepare(self) -> None:
        """The largest goes first, so that memory is taken once."""
        fitted, corpus = self._fitted, self._corpus
        for shapes, part in ((fitted.shapes, corpus.training), (fitted.evaluation_shapes, corpus.held_out)):
            for shape in sorted(shapes, reverse=True):
                blank = fitted.packing.blank(shape, bool(part and part.data.is_weighted))
                self._session.prepare(fitted.plan, blank, evaluation=part is not corpus.training)

    def _reference(self, part: Part) -> Array:
        """Ranks must agree on which steps to run, so only a lone process trusts what it finds kept."""
        course, fitted = self._course, self._fitted
        first_epoch = islice(course.training_steps(), math.ceil(len(part.rows) / course.batch_size))
        steps = first_epoch if part is course.training else part.steps(course.batch_size)
        words = compile_words(self._flags, self._dims() | {"rows": fitted.packing.rows, "seed": course.seed})
        is_alone = all(
            int(self._compiled.get(f"--{axis}", 1)) == 1 for axis in keywords_with(Trait.MULTIPLIES_RANKS)
        )
        model = identify_model(list(map(Path, self._sources)), sorted(words)) if is_alone else None
        return compute_reference(
            self._session, fitted.plan, fitted.packing, part.data, steps, model, self._quiet
        )

    def _rows(self, part: Part | None) -> Rows | Arrays:
        if not part:
            return {}
        reference = self._reference(part) if self._corpus.loss == "dpo" else None
        return Rows(
            len(part.rows), lambda rows: self._fitted.packing.batch(part.data, part.rows[rows], reference)
        )

    def _note(self, is_whole: bool) -> str:
        model, (_, flags) = self._model, split_flags(self._session.flags(self._first))
        record = Record(
            model=model.name,
            base="" if is_whole else model.base_name,
            base_folder="" if is_whole else str(model.base),
            base_type=model.base_type,
            options=remembered(
                self._options | {"loss": self._corpus.loss, "max_length": self._corpus.max_length}
            ),
            template=self._options.get("template_text"),
            data=self._corpus.checksum,
        )
        of_weights = {key: value for key, value in flags.items() if key in keywords_with(Trait.OF_WEIGHTS)}
        return Settings(MODEL, TOKENIZER, dims=self._sizes, flags=of_weights, tuning=asdict(record)).as_note()

    def _on_event(self, shows: list[Progress | Curves], files: list[str], event: Event) -> None:
        for display in shows:
            display.show(event)
        if event.after == "save" and not self._session.rank():
            remove_other_files(Path(self._options["output"]), files, self._model.base)

    def train(self) -> None:
        options = self._options
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*new-tokens.safetensors holds")
            self._session.load(as_flags({"weights": self._sources, "seed": options.get("seed")}))
        self._prepare()
        data, held_out = self._rows(self._corpus.training), self._rows(self._corpus.held_out)
        is_whole = not self._trains_part() or len(self._trained) == len(self._parameters)
        flags = {
            key: options[key] for key in options.keys() & (train_keywords() | {"steps", "epochs", "seed"})
        }
        files = files_of_run(self._model, self._sizes, is_whole)
        shows: list[Progress | Curves] = [] if self._quiet else [Progress()]
        if "tensorboard" in options and not self._session.rank():
            shows.append(Curves(options["tensorboard"]))
        training = Training(
            flags=[*as_flags({"adapters_only": not is_whole} | flags), "-o", options["output"]],
            data=data,
            held_out=held_out,
            batch_size=self._course.batch_size,
            note=self._note(is_whole),
            files=files,
            verbose=False,
            callback=partial(self._on_event, shows, list(files)),
        )
        self._stop.listen()
        try:
            self._session.train(self._fitted.plan, training)
        finally:
            for display in shows:
                display.close()
        self._session.close()
