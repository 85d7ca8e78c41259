"""What a run shows as it goes: lines on stderr, and curves for TensorBoard."""

import sys
import time
from typing import Any

from tpcc.command_line import say
from tpcc.history import Event

SECONDS_A_LINE = 3


def phrase_duration(seconds: float) -> str:
    minutes, whole = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{whole:02}" if minutes >= 60 else f"{minutes}:{whole:02}"


def _phrase_scores(event: Event) -> str:
    return "  ".join(f"{name} {value:.4f}" for name, value in event.scores.items())


class Progress:
    def __init__(self) -> None:
        self._shown_at = 0.0
        self._seconds, self._steps, self._tokens = 0.0, 0, 0
        self._is_line_open = False

    def _say(self, text: str, stays: bool = True) -> None:
        print("\r\033[K" * self._is_line_open + text, end="\n" if stays else "", file=sys.stderr, flush=True)
        self._is_line_open = not stays

    def _show_step(self, event: Event) -> None:
        self._seconds += event.seconds
        self._steps += 1
        self._tokens += event.tokens
        stays = time.monotonic() - self._shown_at >= SECONDS_A_LINE or event.step == event.total_steps
        if stays:
            self._shown_at = time.monotonic()
        if stays or sys.stderr.isatty():
            left = phrase_duration(self._seconds / self._steps * (event.total_steps - event.step))
            rate = f"{self._tokens / self._seconds:,.0f} tokens/s"
            self._say(
                f"step {event.step}/{event.total_steps}  {_phrase_scores(event)}  {rate}  {left} left", stays
            )

    def show(self, event: Event) -> None:
        if event.after == "step":
            self._show_step(event)
        elif event.after == "evaluation":
            self._say(f"eval at step {event.step}:  {_phrase_scores(event)}")
        elif event.after == "epoch":
            self._say(f"epoch {event.epoch}:  {_phrase_scores(event)}")

    def close(self) -> None:
        if self._is_line_open:
            say("")


class Curves:
    def __init__(self, folder: str) -> None:
        from tensorboardX import SummaryWriter

        self._open = lambda step: SummaryWriter(folder, purge_step=step, flush_secs=1)
        self._writer: Any = None

    def show(self, event: Event) -> None:
        if event.after not in ("step", "evaluation"):
            return
        # TensorBoard then drops what an earlier run wrote from this step on.
        self._writer = self._writer or self._open(event.step)
        rates = {
            "lr": event.lr,
            "grad_norm": event.grad_norm,
            "tokens_a_second": event.tokens / (event.seconds or 1),
        }
        group, values = ("train", event.scores | rates) if event.after == "step" else ("eval", event.scores)
        for name, value in values.items():
            self._writer.add_scalar(f"{group}/{name}", value, event.step)
        self._writer.flush()

    def close(self) -> None:
        if self._writer:
            self._writer.close()
