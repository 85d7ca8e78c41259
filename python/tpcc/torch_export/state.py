"""Temporary changes to PyTorch and to the user's module, each of which is undone."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch


@contextmanager
def plainly(module: torch.nn.Module) -> Iterator[None]:
    """With gradients, and without PyTorch's fused path for inference or transformers' cache."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        # Distributions would branch on the values of their arguments.
        stack.enter_context(patch.object(torch.distributions.Distribution, "_validate_args", False))
        for part in module.modules():
            if getattr(getattr(part, "config", None), "use_cache", False):
                stack.enter_context(patch.object(part.config, "use_cache", False))
            # Only transformers' plain loop over experts takes float64 and odd sizes.
            if hasattr(getattr(part, "config", None), "_experts_implementation_internal"):
                stack.enter_context(patch.object(part.config, "_experts_implementation_internal", "eager"))
        yield


def remember(module: torch.nn.Module) -> Callable[[], None]:
    """A function that puts back the module's present attributes, and the lists and dicts among them."""
    attributes = [vars(part) for part in module.modules()]
    containers = [x for found in attributes for x in found.values() if type(x) in (list, dict, OrderedDict)]
    saved = [(container, copy.copy(container)) for container in attributes + containers]

    def restore() -> None:
        for container, contents in saved:
            container.clear()
            if isinstance(container, list):
                container.extend(contents)
            else:
                container.update(contents)

    return restore


@contextmanager
def preserved(module: torch.nn.Module) -> Iterator[None]:
    """Undoes what calls do to the module's attributes and to the random generator."""
    restore = remember(module)
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        restore()
