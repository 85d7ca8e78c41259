"""What a module does differently in eval(), and its export will not."""

import warnings
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from tpcc.torch_export.graph import Graph
from tpcc.torch_export.reference import on_copies
from tpcc.torch_export.state import plainly, preserved
from tpcc.torch_export.trace import split_example

DRAWS = ("rand", "randn", "rand_like", "randn_like", "bernoulli")


def draws_in_evaluation(module: torch.nn.Module, example: Any) -> bool:
    args, kwargs = tree_map_only(Tensor, lambda x: x.detach().to("cpu", copy=True), split_example(example))
    with preserved(module), plainly(module), on_copies(module, lambda x: x), ExitStack() as stack:
        for part in module.modules():
            stack.enter_context(patch.object(part, "training", False))
        before = torch.get_rng_state()
        with torch.no_grad():
            module(*args, **kwargs)
        return not torch.equal(before, torch.get_rng_state())


def warn_of_training_draws(g: Graph, module: torch.nn.Module, example: Any) -> None:
    """Only dropout stops by itself in evaluation."""
    owners = {node.module or type(module).__name__ for node in g.live_nodes(g.roots()) if node.op in DRAWS}
    if (
        owners
        and any(part.training for part in module.modules())
        and not draws_in_evaluation(module, example)
    ):
        warnings.warn(
            f"the random draws of {', '.join(sorted(owners))} stop in PyTorch's eval(), but the export makes "
            "them in predict and evaluate too; for those, export module.eval() with the trained weights",
            stacklevel=3,
        )
