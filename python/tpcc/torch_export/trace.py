"""Runs torch.export, with the batch and the lengths left open."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.export import Dim, ExportedProgram
from torch.utils._pytree import tree_leaves, tree_map

from tpcc.errors import UnsupportedError

# Only these of PyTorch's composites are kept whole. Rules for the rest meet what they decompose into.
KEPT_WHOLE = """linear matmul layer_norm rms_norm group_norm dropout scaled_dot_product_attention softmax
    log_softmax cross_entropy_loss mse_loss l1_loss gelu silu softplus elu leaky_relu masked_fill logsumexp
    baddbmm"""


@contextmanager
def plainly(module: torch.nn.Module) -> Iterator[None]:
    """Without PyTorch's fused path for inference, or the cache that transformers would return."""
    configs = {
        id(m.config): m.config
        for m in module.modules()
        if getattr(getattr(m, "config", None), "use_cache", False)
    }
    fused = torch.backends.mha.get_fastpath_enabled()
    try:
        torch.backends.mha.set_fastpath_enabled(False)
        for config in configs.values():
            config.use_cache = False  # type: ignore[union-attr]
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fused)
        for config in configs.values():
            config.use_cache = True  # type: ignore[union-attr]


def split_example(example: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(example, Mapping):
        return (), dict(example)
    return (tuple(example) if isinstance(example, tuple | list) else (example,)), {}


def batch_size(example: Any) -> int | None:
    return next(
        (len(x) for x in tree_leaves(split_example(example)) if isinstance(x, torch.Tensor) and x.ndim), None
    )


def trace(module: torch.nn.Module, example: Any) -> ExportedProgram:
    """An axis that the module fixes, such as a width, becomes static by itself."""
    args, kwargs = split_example(example)
    # PyTorch would take a batch of one to be fixed, and a tensor given twice to be one input.
    doubles = batch_size(example) == 1

    def own_copy(x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return x
        return (
            torch.cat([x, x]).detach() if doubles and x.shape[:1] == (1,) else x.detach().contiguous().clone()
        )

    args, kwargs = tree_map(own_copy, (args, kwargs))
    shapes: Any = torch.export.ShapesCollection()
    for x in tree_leaves((args, kwargs)):
        if isinstance(x, torch.Tensor):
            shapes[x] = {axis: Dim.AUTO for axis in range(min(x.ndim, 2 if x.ndim < 4 else 1))}
    table = torch.export.default_decompositions()
    for op in list(table.keys()):
        if op.name().removeprefix("aten::").split(".")[0] in KEPT_WHOLE.split():
            del table[op]
    try:
        with plainly(module):
            program = torch.export.export(module, args, kwargs, dynamic_shapes=shapes, strict=False)
        decomposed: ExportedProgram = program.run_decompositions(table)
        return decomposed
    except Exception as error:  # its kinds are PyTorch's own business
        raise UnsupportedError(f"torch.export cannot trace {type(module).__name__}: {error}") from error
