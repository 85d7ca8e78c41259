"""Chooses a step's rows, their lengths and recomputation, from the data and the free memory."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import count, islice

import numpy as np

from tpcc import native
from tpcc.command_line import phrase_bytes
from tpcc.errors import BadInputError, MachineError
from tpcc.session import Array, Session
from tpcc.tuning.packing import Ladder, Packing, Part, Shape

SMALLEST_UNIT = 16
TURNS_A_STAGE = 4  # with fewer micro-batches, the stages of a pipeline wait for much of a step
SAMPLED_STEPS = 256
SHARE_OF_FREE_MEMORY = 0.9
# A CPU is no faster on rows longer than this, so it saves memory with more, unless their ends waste too much.
CPU_ROW, MOST_WASTE = 1024, 1.08
# The arithmetic that could be done while one more shape compiles. It is fixed, so a run keeps its shapes.
FLOPS_OF_COMPILING = {False: 4e11, True: 2e15}  # by whether it is on a GPU


@dataclass(frozen=True)
class Course:
    """The steps that a run will take."""

    training: Part
    held_out: Part | None
    batch_size: int
    steps: int
    seed: int | None  # None if the rows are not shuffled

    def training_steps(self) -> Iterator[Array]:
        epochs = (self.training.steps(self.batch_size, self.seed, epoch) for epoch in count())
        return islice((step for epoch in epochs for step in epoch), self.steps)


@dataclass(frozen=True)
class Wishes:
    """What flags have fixed already."""

    data_ranks: int
    micro_batches: int | None
    stages: int
    recompute: str | None
    memory_limit: int | None
    packs: bool
    pairs: bool


@dataclass(frozen=True)
class Fit:
    plan: int
    packing: Packing
    micro_batches: int
    recompute: str
    shapes: Counter[Shape]  # with how many steps have each
    evaluation_shapes: set[Shape]
    peak_bytes: int
    flops: float  # these two are of the whole run, on the fullest rank
    moved_bytes: float


def _rounded(size: float) -> int:
    return SMALLEST_UNIT * math.ceil(size / SMALLEST_UNIT)


class Fitter:
    """`compile_with` opens the model with those micro-batches and that recomputation."""

    def __init__(
        self,
        session: Session,
        compile_with: Callable[[int, str], int],
        course: Course,
        wishes: Wishes,
        machine: native.Machine,
    ) -> None:
        self._session, self._compile_with, self._course, self._wishes = session, compile_with, course, wishes
        self._is_gpu = bool(machine.is_gpu)
        self._budget = wishes.memory_limit or int(SHARE_OF_FREE_MEMORY * machine.free_bytes)

    def _cost(self, plan: int, packing: Packing, shape: Shape) -> native.Cost:
        return self._session.estimate(plan, packing.blank(shape, self._course.training.data.is_weighted))

    def _choose_ladder(self, sizes: Array, flops_each: float) -> Ladder:
        """A finer one wastes less on padding, but has more shapes to compile. This makes the sum about least.

        `flops_each` is what one more position in every step would add to an epoch.
        """
        spread = max(4 * sizes.std(), sizes.mean() / 4)
        unit = math.sqrt(2 * spread * FLOPS_OF_COMPILING[self._is_gpu] / flops_each)
        return Ladder(_rounded(sizes.max()), _rounded(min(unit, sizes.max())))

    def _sample(self, rows: int) -> tuple[Packing, Array]:
        """The exact shapes of the first steps. A run that is made longer then keeps its choices."""
        course = self._course
        exact = Packing(rows, Ladder(), Ladder(), course.batch_size, self._wishes.pairs)
        steps = islice(course.training.steps(course.batch_size, course.seed), SAMPLED_STEPS)
        return exact, np.array([exact.shape(course.training.data, step) for step in steps])

    def _divides_for_free(self, rows: int) -> bool:
        fewest = self._wishes.data_ranks
        length, longest = (self._sample(count)[1][:, 0].mean() for count in (2 * rows, fewest))
        return bool(length >= CPU_ROW and 2 * rows * length <= MOST_WASTE * fewest * longest)

    def _choose_packing(self, rows: int, flops_each: Shape) -> Packing:
        exact, shapes = self._sample(rows)
        rows_an_epoch = rows * math.ceil(len(self._course.training.rows) / self._course.batch_size)
        return replace(
            exact,
            tokens=self._choose_ladder(shapes[:, 0], rows_an_epoch * flops_each.tokens),
            targets=self._choose_ladder(shapes[:, 1], rows_an_epoch * flops_each.targets),
        )

    def _choices(self) -> Iterator[tuple[int, str]]:
        """Micro-batches come first: they add no arithmetic."""
        wishes = self._wishes
        most = math.ceil(min(self._course.batch_size, len(self._course.training.rows)) / wishes.data_ranks)
        doubling = [min(2**power, most) for power in range((most - 1).bit_length() + 1)]
        if wishes.stages > 1:
            doubling = [turns for turns in doubling if turns >= min(TURNS_A_STAGE * wishes.stages, most)]
        counts = [wishes.micro_batches] if wishes.micro_batches else doubling
        yield from ((turns, wishes.recompute or "none") for turns in counts)
        if not wishes.recompute:
            yield from ((counts[-1], share) for share in ["1/4", "1/2", "3/4"])
            yield from ((turns, "all") for turns in counts)

    def fit(self, flops_each: Shape) -> Fit:
        """`flops_each` is about what one more token costs, and one more target."""
        try:
            return self._first_that_fits(flops_each)
        except BadInputError as refusal:  # as for a balancing loss over the whole batch
            if self._wishes.micro_batches or "cannot be divided into micro-batches" not in str(refusal):
                raise
        self._wishes = replace(self._wishes, micro_batches=1)
        return self._first_that_fits(flops_each)

    def _first_that_fits(self, flops_each: Shape) -> Fit:
        course, wishes = self._course, self._wishes
        data, held_out = course.training.data, course.held_out
        choices, least = list(self._choices()), math.inf
        for turns, recompute in choices:
            rows = turns * wishes.data_ranks if wishes.packs else course.batch_size
            may_divide = (2 * turns, recompute) in choices and wishes.packs and not self._is_gpu
            if may_divide and self._divides_for_free(rows):
                continue
            packing = self._choose_packing(rows, flops_each)
            shapes = Counter(packing.shape(data, step) for step in course.training_steps())
            largest = Shape(*map(max, zip(Shape(1, 1), *shapes, strict=True)))
            plan = self._compile_with(turns, recompute)
            cost = self._cost(plan, packing, largest)
            least = min(least, cost.bytes)
            if cost.bytes <= self._budget:
                scored = (
                    {packing.shape(held_out.data, step) for step in held_out.steps(course.batch_size)}
                    if held_out
                    else set()
                )
                work = sum(steps * np.dot(shape, flops_each) for shape, steps in shapes.items())
                times = float(work / np.dot(largest, flops_each))
                return Fit(
                    plan,
                    packing,
                    turns,
                    recompute,
                    shapes,
                    scored,
                    cost.bytes,
                    times * cost.flops,
                    times * cost.moved_bytes,
                )
        raise MachineError(
            f"out of memory: at best the longest step needs {phrase_bytes(least)} on a rank, and there is "
            f"{phrase_bytes(self._budget)}; try --lora all-linear, --quantize q8_0, "
            "a lower --max-length or --fsdp"
        )
