"""Data that comes in batches already, as from PyTorch's DataLoader."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

from tpcc.errors import BadInputError
from tpcc.session import Arrays, Rows


def is_kind(value: Any, name: str) -> bool:
    """It goes by name, so as not to import PyTorch."""
    return any(kind.__name__ == name for kind in type(value).__mro__)


def is_loader(value: Any) -> bool:
    return is_kind(value, "DataLoader")


def extent_of(loader: Any) -> tuple[int, int] | None:
    """Its rows and its batch size, if it has a length. Batches of no one size count as a row each."""
    try:
        batches = len(loader)
    except TypeError:
        return None
    if loader.num_workers > 1 and is_kind(loader.dataset, "IterableDataset"):
        return None  # each worker may end with a short batch, which the length leaves out
    if not loader.batch_size or not hasattr(loader.sampler, "__len__"):
        return batches, 1
    return min(len(loader.sampler), batches * loader.batch_size), loader.batch_size


class Stream:
    """Gives a loader's batches as the training loop asks for them, which is in order."""

    def __init__(
        self, loader: Iterable[Any], count: int, size: int, repeats: bool, name: Callable[[Any], Arrays]
    ) -> None:
        self._loader, self._size, self._repeats, self._name = loader, size, repeats, name
        self._last_row = count - 1
        self._batches: Iterator[Any] | None = None

    def _passes(self) -> Iterator[Any]:
        while True:
            is_empty = True
            for batch in self._loader:
                is_empty = False
                yield batch
            if is_empty or not self._repeats:
                return

    def __call__(self, rows: list[int]) -> Arrays:
        place = rows[0] // self._size
        if not place or self._batches is None:
            self._batches = islice(self._passes(), place, None)  # a run may resume within an epoch
        batch = next(self._batches, None)
        if batch is None:
            advice = "; one with no length is gone through more than once, unless you give `steps`"
            raise BadInputError(
                f"the DataLoader ended after {place} batches, which is before its length{advice}"
            )
        if rows[-1] == self._last_row and not self._repeats and next(self._batches, None) is not None:
            raise BadInputError(f"the DataLoader has more than the {place + 1} batches of its length")
        return self._name(batch)


def rows_of(loader: Any, steps: int | None, name: Callable[[Any], Arrays]) -> Rows:
    """One with no length makes a single epoch of `steps`, or else is gone through once, to count it."""
    extent = extent_of(loader)
    count, size = extent or (sum(1 for _ in loader) if steps is None else max(steps, 1), 1)
    return Rows(count, Stream(loader, count, size, extent is None and steps is not None, name), size)
