"""Runs the user's module in PyTorch, for export_check to compare the export with."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tpcc.session import Array, Arrays
from tpcc.torch_export.fixed_draws import fixed_draw

Conversion = Callable[[Tensor], Tensor]
HALF_TYPES = (torch.float16, torch.bfloat16)


def stable_topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, *_: Any) -> tuple[Tensor, ...]:
    return tuple(y.narrow(dim, 0, k) for y in x.sort(dim=dim, descending=largest, stable=True))


class AsTpccRuns(TorchDispatchMode):
    """Draws are fixed, so that dropout keeps everything, and topk's ties go to the earlier position."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        aten, kwargs = torch.ops.aten, kwargs or {}
        if (drawn := fixed_draw(func, args, kwargs)) is not None:
            return drawn
        if func is aten.native_dropout.default:
            kept = torch.full_like(args[0], 1 if args[2] is False else 1 - args[1])
            return args[0].clone(), kept
        if func is aten.topk.default:
            return stable_topk(*args)
        return func(*args, **kwargs)


def as_numpy(x: Tensor) -> Array:
    return (x.float() if x.dtype in HALF_TYPES else x).numpy(force=True)


def jittered(x: Tensor, direction: int) -> Tensor:
    """Moves each value by a few roundings. Equal ones stay equal, and round ones stay on their kinks."""
    if not x.is_floating_point():
        return x
    step = (2 if x.dtype in HALF_TYPES else 8) * torch.finfo(x.dtype).eps
    wide = x.double()
    moved = wide * (1 + step * torch.sin(wide * 98765.4321 * direction))
    return torch.where((wide * 16).frac().abs() > 0, moved.to(x.dtype), x)


def widened(x: Tensor) -> Tensor:
    return x.double() if x.is_floating_point() else x


OTHER_ROUNDINGS: list[Conversion] = [widened, *(partial(jittered, direction=d) for d in (1, -1, 2, -2))]


@contextmanager
def on_copies(module: torch.nn.Module, convert: Conversion) -> Iterator[None]:
    """The parameters keep their identity, since hooks and closures may hold them."""
    plain = [x for part in module.modules() for x in vars(part).values() if isinstance(x, Tensor)]
    tensors = {id(x): x for x in (*module.parameters(), *module.buffers(), *plain) if x.is_leaf}
    saved = [(x, x.data, x.grad, x.requires_grad) for x in tensors.values()]
    try:
        for x, data, *_ in saved:
            x.grad, x.data = None, convert(data.to("cpu", copy=True))
        yield
    finally:
        for x, data, gradient, requires_grad in saved:
            x.grad, x.data = None, data
            x.grad, x.requires_grad = gradient, requires_grad


@contextmanager
def batch_norms_as_tpcc_runs(module: torch.nn.Module, has_gradients: bool) -> Iterator[None]:
    """Where no gradient is taken, tpcc uses the running statistics."""
    with ExitStack() as stack:
        for part in module.modules():
            if not has_gradients and getattr(part, "track_running_stats", False):
                stack.enter_context(patch.object(part, "training", False))
        yield


class Original:
    """`places` says where each result is among what the module returns, and `trained` lists parameters.

    `updates` names the result that stands for each changed buffer's new value.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        places: Mapping[str, int],
        trained: Sequence[str],
        updates: Mapping[str, str],
    ) -> None:
        self.module, self.places, self.trained, self.updates = module, places, trained, updates
        self.backward_problem: RuntimeError | None = None

    def run(self, arguments: Any, convert: Conversion = lambda x: x) -> tuple[Arrays, Arrays]:
        """The results and gradients, and the cotangents that stand in for a loss if there is none."""
        args, kwargs = tree_map_only(Tensor, lambda x: convert(x.detach().to("cpu", copy=True)), arguments)
        with (
            on_copies(self.module, convert),
            AsTpccRuns(),
            batch_norms_as_tpcc_runs(self.module, bool(self.trained)),
        ):
            returned = tree_leaves(self.module(*args, **kwargs))
            values = {name: returned[place] for name, place in self.places.items()}
            results = {name: as_numpy(value).copy() for name, value in values.items()}
            for buffer, name in self.updates.items() if self.trained else ():
                results[name] = as_numpy(self.module.get_buffer(buffer)).copy()
            cotangents = {} if "loss" in values else seeded_cotangents(values)
            terms = [(values[name] * weights).sum() for name, weights in cotangents.items()]
            if self.trained and ("loss" in values or terms):
                results |= self.gradients(values.get("loss", sum(terms)))
        return results, {name: as_numpy(weights) for name, weights in cotangents.items()}

    def gradients(self, loss: Tensor) -> Arrays:
        try:
            if loss.requires_grad:
                loss.backward()
        except RuntimeError as error:  # a module for inference may overwrite what its backward would need
            self.backward_problem = error
            return {}
        parameters = {name: self.module.get_parameter(name) for name in self.trained}
        return {
            f"grad.{name}": as_numpy(torch.zeros_like(p) if p.grad is None else p.grad.to_dense())
            for name, p in parameters.items()
        }

    def under_other_roundings(self, arguments: Any, rewind: Callable[[], None]) -> Iterator[Arrays]:
        for convert in OTHER_ROUNDINGS:
            rewind()
            try:
                yield self.run(arguments, convert)[0]
            except RuntimeError:  # a module that names its own types cannot run in float64
                continue


def seeded_cotangents(values: Mapping[str, Tensor]) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(0)
    return {
        name: torch.randn(value.shape, generator=generator, dtype=torch.float32, device="cpu")
        for name, value in values.items()
        if value.is_floating_point()
    }
