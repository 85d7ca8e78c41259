"""What fit makes of the training loop's events."""

import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from tpcc import native

History = dict[str, list[float]]


@dataclass(frozen=True)
class Event:
    """`after` is step, evaluation, epoch or save. `scores` has the loss and the metrics of that."""

    after: str
    step: int
    total_steps: int
    epoch: int
    examples: int
    tokens: int
    grad_norm: float
    lr: float
    seconds: float
    scores: dict[str, float]

    @staticmethod
    def of(event: native.Event) -> "Event":
        return Event(
            after=native.MOMENTS[event.moment],
            step=event.step,
            total_steps=event.total_steps,
            epoch=event.epoch,
            examples=event.examples,
            tokens=event.tokens,
            grad_norm=event.grad_norm,
            lr=event.lr,
            seconds=event.seconds,
            scores={score.name.decode(): score.value for score in event.scores[: event.count]},
        )


Callback = Callable[[Event], object]


class Recorder:
    def __init__(self, verbose: bool) -> None:
        self.history: History = defaultdict(list)
        self._verbose = verbose
        self._validation: dict[str, float] = {}

    def _append(self, scores: dict[str, float]) -> None:
        for name, value in scores.items():
            self.history[name].append(value)

    def record(self, event: Event) -> None:
        if event.after == "step":
            self._append({"step_loss": event.scores["loss"]})
        elif event.after == "evaluation" and event.step:
            self._validation = {f"val_{name}": value for name, value in event.scores.items()}
            self._append(self._validation)
        elif event.after == "epoch":
            self._append(event.scores)
            if self._verbose:
                means = (f" {name} {mean:.5g}" for name, mean in (event.scores | self._validation).items())
                print(f"epoch {event.epoch}:", *means, file=sys.stderr)
