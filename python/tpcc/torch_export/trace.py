"""Runs torch.export, with the batch and the lengths left open."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch._decomp import get_decompositions
from torch.export import Dim, ExportedProgram
from torch.utils._pytree import tree_leaves, tree_map

from tpcc.errors import UnsupportedError
from tpcc.torch_export import spatial
from tpcc.torch_export.experts import keeping_experts
from tpcc.torch_export.functions import tracing_functions
from tpcc.torch_export.gradients import GradientStops, around_calls, list_backward_hooks
from tpcc.torch_export.hybrids import keeping_hybrids
from tpcc.torch_export.indexing import read_strided_views_from_bases
from tpcc.torch_export.ops import WHOLE
from tpcc.torch_export.problems import Refusal, cannot_express, located
from tpcc.torch_export.recurrent import keeping_recurrences
from tpcc.torch_export.sizes import (
    distances_at_any_size,
    noting_branches,
    squeeze_conditions,
    trace_conditions,
)
from tpcc.torch_export.state import plainly, preserved

# Only these of PyTorch's composites are kept whole. Rules for the rest meet what they decompose into.
HAVE_FAST_KERNELS = """linear matmul layer_norm rms_norm group_norm dropout scaled_dot_product_attention
    softmax log_softmax cross_entropy_loss mse_loss l1_loss gelu silu softplus elu leaky_relu masked_fill
    logsumexp baddbmm"""
# Their decompositions have another gradient, at a kink or where they saturate, or lose digits.
DIFFER_IN_PIECES = """detach std.correction hardsigmoid hardswish celu log_sigmoid_forward logaddexp logit
    sinc xlogy special_xlog1py special_entr binary_cross_entropy binary_cross_entropy_with_logits
    _euclidean_dist"""
# By default PyTorch leaves these whole, though it can decompose them.
DECOMPOSED_TOO = "grid_sampler_2d col2im"
KEPT_WHOLE = f"{HAVE_FAST_KERNELS} {DIFFER_IN_PIECES}".split() + spatial.KEPT_WHOLE


@dataclass
class Trace:
    program: ExportedProgram
    conditions: list[Any]  # on the symbols of its sizes
    frozen: list[str]  # the parameters whose gradient the module turns off, and leaves off


def split_example(example: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(example, Mapping):
        return (), dict(example)
    return (tuple(example) if isinstance(example, tuple | list) else (example,)), {}


def batch_size(example: Any) -> int | None:
    return next(
        (len(x) for x in tree_leaves(split_example(example)) if isinstance(x, torch.Tensor) and x.ndim), None
    )


def open_example(example: Any, doubles: bool) -> tuple[Any, Any, Any]:
    """Copies of its arguments, and their open axes. One that the module fixes becomes static by itself."""
    args, kwargs = split_example(example)

    def own_copy(x: Any) -> Any:
        """PyTorch would take a tensor that is given twice to be one input."""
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
    return args, kwargs, shapes


def decompositions() -> Any:
    table, whole = torch.export.default_decompositions(), WHOLE.union(KEPT_WHOLE)
    for op in list(table.keys()):
        overload = op.name().removeprefix("aten::")
        if overload in whole or overload.split(".")[0] in whole:
            del table[op]
    table.update(get_decompositions([getattr(torch.ops.aten, name) for name in DECOMPOSED_TOO.split()]))
    return table


def has_open_batch(program: ExportedProgram) -> bool:
    given = program.graph_signature.user_inputs
    inputs = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder") if node.name in given]
    batch = next(x.shape[0] for x in inputs if isinstance(x, torch.Tensor) and x.ndim)
    return isinstance(batch, torch.SymInt) and not batch.node.expr.is_number


def trace(module: torch.nn.Module, example: Any) -> Trace:
    if hooks := list(list_backward_hooks(module)):
        raise cannot_express(module, hooks)
    # PyTorch takes a batch of one to be fixed, so that is traced as two, unless the module fixes it anyway.
    if batch_size(example) == 1 and has_open_batch((traced := trace_once(module, example, True)).program):
        return traced
    return trace_once(module, example, False)


def trace_once(module: torch.nn.Module, example: Any, doubles: bool) -> Trace:
    mode = GradientStops()
    noted: list[Any] = []
    with preserved(module), plainly(module), distances_at_any_size():
        args, kwargs, shapes = open_example(example, doubles)
        try:
            with (
                around_calls(module, mode),
                tracing_functions(mode),
                keeping_recurrences(mode),
                keeping_experts(module, mode),
                keeping_hybrids(module, mode),
                noting_branches(noted, mode.is_active),
            ):
                program = torch.export.export(module, args, kwargs, dynamic_shapes=shapes, strict=False)
            noted += squeeze_conditions(program)
            program = program.run_decompositions(decompositions())
        except Refusal as refusal:
            raise cannot_express(module, [located(refusal)]) from None
        except Exception as error:  # its kinds are PyTorch's own business
            raise UnsupportedError(f"torch.export cannot trace {type(module).__name__}: {error}") from error
    read_strided_views_from_bases(program.graph)
    return Trace(program, trace_conditions(program, noted), [mode.state[key] for key in mode.frozen])
