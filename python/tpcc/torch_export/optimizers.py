"""From torch.optim's objects to a model's `train` block. Each field is used, or named."""

import glob
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from tpcc.errors import BadInputError, UnsupportedError
from tpcc.torch_export.graph import Graph

SETTINGS = {
    "SGD": "momentum dampening nesterov",
    "Adam": "betas eps amsgrad decoupled_weight_decay",
    "AdamW": "betas eps amsgrad",
    "RMSprop": "alpha eps momentum centered",
    "Adagrad": "lr_decay initial_accumulator_value eps",
    "Muon": "momentum nesterov ns_coefficients eps ns_steps adjust_lr_fn",
}
CHANGE_NO_RESULT = {"params", "param_names", "foreach", "fused", "capturable", "differentiable"}
OWN_KEYS = {"optimizer", "groups", "lr", "weight_decay", *" ".join(SETTINGS.values()).split()}

Group = tuple[dict[str, Any], list[torch.Tensor]]  # its settings and its parameters


def warn(text: str) -> None:
    warnings.warn(text, stacklevel=5)


def as_json(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return [as_json(item) for item in value]
    return value.item() if hasattr(value, "item") else value


def settings_of(kind: str, group: Mapping[str, Any]) -> dict[str, Any]:
    used = ["lr", "weight_decay", *SETTINGS[kind].split()]
    rest = {key: value for key, value in group.items() if key not in (*used, *CHANGE_NO_RESULT)}
    if rest.pop("maximize", False):
        raise UnsupportedError(f"tpcc has no `maximize` for {kind}; negate the loss instead")
    if not rest.pop("decoupled_weight_decay", True):
        raise UnsupportedError(f"tpcc's {kind} has no decoupled_weight_decay=False; use Adam")
    settings = {key: as_json(group[key]) for key in used if key in group}
    if "initial_lr" in rest:
        settings["lr"] = as_json(rest.pop("max_lr", rest.pop("initial_lr")))
        warn(
            f"{kind}'s scheduler is not exported, only its full rate; give `schedule` and `warmup` in `train`"
        )
    if rest:
        warn(f"these fields of {kind}'s groups are not used: {', '.join(rest)}")
    return {"optimizer": kind.lower()} | settings


def has_stepped(optimizer: Optimizer) -> bool:
    """Adagrad has state from the start."""
    return any(float(state.get("step", bool(state))) for state in optimizer.state.values())


def groups_of(optimizer: Any) -> Iterator[Group]:
    kind = type(optimizer).__name__
    if kind not in SETTINGS or type(optimizer) is not getattr(torch.optim, kind, None):
        raise UnsupportedError(
            f"tpcc knows torch.optim's {', '.join(SETTINGS)}, but not {type(optimizer).__module__}.{kind}; "
            "any other can be written as a module, as docs/optimizers.md shows"
        )
    if has_stepped(optimizer):
        warn(f"{kind}'s state and count of steps are not exported, so they start at zero")
    if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        raise UnsupportedError(f"tpcc cannot run {kind}'s step hooks")
    for group in optimizer.param_groups:
        yield settings_of(kind, group), group["params"]


def use_optimizers(graph: Graph, module: torch.nn.Module, optimizers: Any) -> None:
    """The first group becomes `train`'s own settings. A parameter that no group has is frozen."""
    train = graph.footer.get("train", {})
    if repeated := sorted(OWN_KEYS & set(train)):
        raise BadInputError(f"with an optimizer object, `train` cannot give {', '.join(repeated)}")
    listed = (
        optimizers if isinstance(optimizers, Sequence) and not isinstance(optimizers, str) else [optimizers]
    )
    groups = [group for optimizer in listed for group in groups_of(optimizer)]
    names = {id(parameter): name for name, parameter in module.named_parameters()}
    held = [id(parameter) for _, parameters in groups for parameter in parameters]
    if not held or not set(held) <= set(names):
        raise BadInputError("an optimizer must hold parameters, and only the module's own")
    if len(set(held)) < len(held):
        raise BadInputError("a parameter is in more than one of the optimizers' groups")
    for key in names.keys() - set(held):
        if names[key] in graph.params:
            graph.params[names[key]]["trainable"] = False
    further = []
    for settings, parameters in groups[1:]:
        if match := [glob.escape(names[id(p)]) for p in parameters if names[id(p)] in graph.params]:
            further.append({"match": match} | settings)
    graph.footer["train"] = groups[0][0] | train | ({"groups": further} if further else {})
