"""A step's conversations, laid end to end in a few rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tpcc import native
from tpcc.conversations.prepared import Prepared
from tpcc.session import Array, Arrays

IGNORED = -100


class Shape(NamedTuple):
    """Of each row."""

    tokens: int
    targets: int


@dataclass(frozen=True)
class Part:
    """The rows of some data that are trained on, or those that are held out."""

    data: Prepared
    rows: Array

    def steps(self, batch_size: int, seed: int | None = None, epoch: int = 0) -> Iterator[Array]:
        """The rows of each, in the trainer's order. Without a seed they are not shuffled."""
        for first in range(0, len(self.rows), batch_size):
            places = range(first, min(first + batch_size, len(self.rows)))
            yield self.rows[list(places) if seed is None else shuffled(places, len(self.rows), seed, epoch)]


def shuffled(places: Sequence[int], rows: int, seed: int, epoch: int) -> list[int]:
    row_at = native.library().tpcc_shuffled_row
    return [row_at(seed, epoch, place, rows) for place in places]


class Ladder(NamedTuple):
    """The lengths that a row may have: `usual`, and every `unit` above and below it."""

    usual: int = 1
    unit: int = 1

    def fit(self, size: int) -> int:
        return size + (self.usual - size) % self.unit


@dataclass(frozen=True)
class Packing:
    """Each shape is compiled, so lengths are rounded up. The rows' ends are the only padding."""

    rows: int
    tokens: Ladder
    targets: Ladder
    batch_size: int
    pairs: bool

    def _arrange(self, data: Prepared, chosen: Array) -> tuple[list[list[int]], Shape]:
        """The longest goes first, each into the row that is shortest so far. A pair stays together."""
        sequences = data.sequences[chosen]
        lengths, targets = (sequences["length"] - 1).sum(1).tolist(), sequences["targets"].sum(1).tolist()
        members: list[list[int]] = [[] for _ in range(self.rows)]
        row_lengths, row_targets = [0] * self.rows, [0] * self.rows
        for at in sorted(range(len(chosen)), key=lengths.__getitem__, reverse=True):
            row = row_lengths.index(min(row_lengths))
            members[row].append(int(chosen[at]))
            row_lengths[row] += lengths[at]
            row_targets[row] += targets[at]
        tokens = self.tokens.fit(max(row_lengths))
        return members, Shape(tokens, min(self.targets.fit(max(row_targets)), tokens))

    def shape(self, data: Prepared, chosen: Array) -> Shape:
        return self._arrange(data, chosen)[1]

    def members(self, data: Prepared, chosen: Array) -> list[list[int]]:
        return self._arrange(data, chosen)[0]

    def blank(self, shape: Shape, is_weighted: bool) -> Arrays:
        """The inputs, all padding. Each token of padding is a document, and attends only to itself."""
        by_token, by_target = (self.rows, shape.tokens), (self.rows, shape.targets)
        batch: Arrays = {
            "input_ids": np.zeros(by_token, np.int32),
            "position_ids": np.zeros(by_token, np.int32),
            "places": np.zeros(by_target, np.int32),
            "targets": np.full(by_target, IGNORED, np.int32),
        }
        if self.pairs:
            batch["replies"] = np.full(by_target, -1, np.int32)
            batch["reference_logprobs"] = np.zeros((self.rows, self.batch_size, 2), np.float32)
            batch["pairs"] = np.zeros((self.rows, self.batch_size), np.bool_)
        elif is_weighted:
            batch["weights"] = np.zeros(by_target, np.float32)
        return batch

    def batch(self, data: Prepared, chosen: Array, reference: Array | None = None) -> Arrays:
        """DPO's `reference` has two log-probabilities for each of the data's rows."""
        members, shape = self._arrange(data, chosen)
        batch = self.blank(shape, data.is_weighted)
        for row, numbers in enumerate(members):
            token = target = 0
            for reply, tokens in enumerate(tokens for number in numbers for tokens in data.row(number)):
                places, length = np.flatnonzero(tokens.weights), len(tokens.ids) - 1
                batch["input_ids"][row, token : token + length] = tokens.ids[:-1]
                batch["position_ids"][row, token : token + length] = np.arange(length)
                of_targets = {
                    "places": token + places - 1,
                    "targets": tokens.ids[places],
                    "weights": tokens.weights[places],
                    "replies": reply,
                }
                for name in of_targets.keys() & batch.keys():
                    batch[name][row, target : target + len(places)] = of_targets[name]
                token, target = token + length, target + len(places)
            if reference is not None:
                batch["reference_logprobs"][row, : len(numbers)] = reference[numbers]
                batch["pairs"][row, : len(numbers)] = True
        return batch
