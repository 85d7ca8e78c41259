"""Makes whatever stops or changes a gradient an op, since torch.export records only the forward values."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tpcc.torch_export.problems import Refusal

# These two become tpcc's ops of the same names.
_library = torch.library.Library("tpcc", "FRAGMENT")
_library.define("incoming_gradient(Tensor y) -> Tensor")
_library.define("custom_gradient(Tensor y, Tensor incoming, Tensor[] sources, Tensor[] gradients) -> Tensor")
for _name in ("incoming_gradient", "custom_gradient"):
    torch.library.register_fake(f"tpcc::{_name}", lambda y, *_: torch.empty_like(y), lib=_library)
incoming_gradient, custom_gradient = torch.ops.tpcc.incoming_gradient, torch.ops.tpcc.custom_gradient

TENSOR_HOOKS = ("register_hook", "register_post_accumulate_grad_hook")
IN_PLACE_OPERATORS = [
    "__setitem__",
    *(f"__i{op}__" for op in ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow")),
]
CHANGES_SAVED = "a change through .data or detach() to a tensor that the backward pass reads"
VIEW_PROPERTIES = ("T", "mT", "H", "mH", "real")


def name_of(function: Any) -> str:
    return str(getattr(function, "__qualname__", function))


def list_backward_hooks(module: torch.nn.Module) -> Iterator[str]:
    shared = torch.nn.modules.module
    owners: list[tuple[str, list[Any]]] = [
        ("every module", [shared._global_backward_hooks, shared._global_backward_pre_hooks])
    ]
    for name, part in module.named_modules():
        owner = f"the module '{name or type(part).__name__}'"
        owners.append((owner, [part._backward_hooks, part._backward_pre_hooks]))
    for name, p in module.named_parameters():
        if p.requires_grad:
            owners.append((f"the parameter '{name}'", [p._backward_hooks, p._post_accumulate_grad_hooks]))
    for owner, tables in owners:
        for table in tables:
            yield from (f"the backward hook {name_of(hook)}, on {owner}" for hook in (table or {}).values())


def straight_through(value: Tensor, source: Tensor) -> Tensor:
    """The value, whose gradient goes to `source` unchanged."""
    with torch.enable_grad():
        incoming = incoming_gradient(value)
        result: Tensor = custom_gradient(value, incoming, [source], [incoming])
    return result


def saved_tensors(steps: Sequence[Any]) -> Iterator[Tensor]:
    """What these nodes of autograd, and those before them, keep for the backward pass."""
    waiting, seen = list(steps), set()
    while waiting:
        if (step := waiting.pop()) is None or step in seen:
            continue
        seen.add(step)
        waiting += [earlier for earlier, _ in step.next_functions]
        kept = tree_leaves([getattr(step, name) for name in dir(step) if name.startswith("_raw_saved_")])
        yield from (saved.data for saved in kept if saved is not None and isinstance(saved.data, Tensor))


class HooklessNode:
    """A tensor's grad_fn, as the module sees it."""

    def __init__(self, node: Any) -> None:
        self._node = node

    def __getattr__(self, name: str) -> Any:
        if name in ("register_hook", "register_prehook", "next_functions"):
            raise Refusal(f"a backward hook, through grad_fn.{name}")
        return getattr(self._node, name)


class GradientStops(TorchFunctionMode):
    """Sees each call that the module makes. Without gradients, every operand is detached first."""

    def __init__(self) -> None:
        super().__init__()
        # Both are by id, and keep their tensor alive so that the id stays its own.
        self.replacements: dict[int, tuple[Tensor, Tensor]] = {}  # what a tensor has been turned into
        self.detached: dict[int, tuple[Tensor, Tensor]] = {}  # whose memory a detached tensor shares
        self.state: dict[int, str] = {}  # the names of the parameters and buffers
        self.frozen: dict[int, Tensor] = {}
        self.steps: list[Any] = []  # autograd's nodes

    def is_active(self) -> bool:
        """Not on another thread, nor inside a call that it has passed on."""
        return self in torch.overrides._get_current_function_mode_stack()

    def current(self, values: Any) -> Any:
        def replaced(x: Tensor) -> Tensor:
            _, x = self.replacements.get(id(x), (x, x))
            return self.frozen.get(id(x), x)

        # Rebuilding a container can lose what it is, as torch.Size does.
        if all(replaced(x) is x for x in tree_leaves(values) if isinstance(x, Tensor)):
            return values
        return tree_map_only(Tensor, replaced, values)

    def detach(self, x: Tensor) -> Tensor:
        alias = x.detach()
        self.detached[id(alias)] = alias, x
        return alias

    def owner_of(self, x: Tensor) -> tuple[Tensor, bool]:
        """The tensor whose memory this is, and whether a detach lies between them."""
        base = x if x._base is None else x._base
        if id(base) in self.detached:
            return self.owner_of(self.detached[id(base)][1])[0], True
        return base, False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if func is torch._C._set_grad_enabled:
            with torch._C.DisableTorchFunction():  # which keeps it out of the graph
                return func(*args)
        if name in TENSOR_HOOKS:
            raise Refusal(f"the backward hook {name_of([*args, *kwargs.values()][1])}, on a tensor")
        if name == "as_strided_scatter" and args and args[0].requires_grad:
            raise Refusal("as_strided_scatter into a tensor with a gradient, which PyTorch gets wrong")
        if name == "backward":
            raise Refusal("a call of backward() inside the module")
        if name in ("__get__", "__set__"):
            return self.use_property(func, *args)
        if name == "requires_grad_":
            return self.set_requires_grad(*args, **kwargs)
        if name == "detach_" and self.state_behind(args[0]) is not None:
            return self.set_requires_grad(args[0], False)
        if name == "detach_":
            self.replacements[id(args[0])] = args[0], self.detach(self.current(args[0]))
            return args[0]
        operands, settings = self.current((args, kwargs))
        if func is torch.autograd.grad:
            found = func(*operands, **settings)
            return found if settings.get("create_graph") else tree_map_only(Tensor, self.detach, found)
        if name == "detach":
            return self.detach(tree_leaves((operands, settings))[0])
        result = self.call(func, name, operands, settings)
        self.steps += [y.grad_fn for y in tree_leaves(result) if isinstance(y, Tensor) and y.requires_grad]
        return args[0] if args and result is operands[0] else result

    def use_property(self, func: Any, x: Tensor, *value: Any) -> Any:
        name = getattr(func.__self__, "__name__", "")
        if name == "requires_grad" and value:
            return self.set_requires_grad(x, *value)
        if name == "data":
            return self.set_data(x, *value) if value else self.detach(self.current(x))
        if name in VIEW_PROPERTIES:
            return self.call(func, name, [self.current(x)], {})
        result = func(self.current(x), *value)
        return HooklessNode(result) if name == "grad_fn" and result is not None else result

    def state_behind(self, x: Tensor) -> Tensor | None:
        """The traced parameter or buffer that x is or stands for."""
        _, x = self.replacements.get(id(x), (x, x))
        return x if id(x) in self.state else None

    def set_requires_grad(self, x: Tensor, requires_grad: bool = True) -> Tensor:
        if (state := self.state_behind(x)) is None:
            self.current(x).requires_grad_(requires_grad)
        elif not requires_grad:
            self.frozen[id(state)] = self.detach(state)
        elif self.frozen.pop(id(state), None) is None and not state.requires_grad:
            raise Refusal(f"turning on the gradient of '{self.state[id(state)]}' inside the module")
        return x

    def set_data(self, x: Tensor, value: Tensor) -> None:
        if (state := self.state_behind(x)) is not None:
            raise Refusal(f"a change to {self.state[id(state)]}.data")
        old, new = self.current((x, value))
        if any(saved is old for saved in saved_tensors(self.steps)):
            raise Refusal(CHANGES_SAVED)
        if new.is_floating_point() and old.requires_grad:
            self.replacements[id(x)] = x, straight_through(self.detach(new), old)
        else:
            self.replacements[id(x)] = x, self.detach(new)

    def call(self, func: Callable[..., Any], name: str, args: Sequence[Any], kwargs: Any) -> Any:
        is_in_place = name.endswith("_") and not name.endswith("__") or name in IN_PLACE_OPERATORS
        target = args[0] if args and (is_in_place or kwargs.get("inplace")) else kwargs.get("out")
        originals: dict[int, Tensor] = {}

        def stopped(x: Tensor) -> Tensor:
            if x is target or not x.is_floating_point():
                return x
            alias = self.detach(x)
            originals[id(alias)] = x
            return alias

        if not torch.is_grad_enabled() and name not in ("size", "dim", "numel", "__len__"):
            args, kwargs = tree_map_only(Tensor, stopped, (args, kwargs))
        if isinstance(target, Tensor):
            with self.changing(target, tree_leaves((args, kwargs))):
                return func(*args, **kwargs)
        result = func(*args, **kwargs)
        return originals.get(id(result), result)  # contiguous(), for one, may give its operand back

    @contextmanager
    def changing(self, target: Tensor, operands: Sequence[Any]) -> Iterator[None]:
        """A change that autograd does not see alters a value, and leaves its gradient as it was."""
        owner, is_detached = self.owner_of(target)
        has_gradient = any(isinstance(x, Tensor) and x.requires_grad for x in operands)
        if is_detached and has_gradient and torch.is_grad_enabled():
            raise Refusal("writing a value that has a gradient into a detached tensor; clone() that first")
        is_unseen = is_detached and id(owner) not in self.state  # a change to state is refused later, by name
        if is_unseen and any(
            x.untyped_storage() is owner.untyped_storage() for x in saved_tensors(self.steps)
        ):
            raise Refusal(CHANGES_SAVED)
        if not owner.requires_grad or (torch.is_grad_enabled() and not is_detached):
            yield
            return
        before = owner.clone()
        yield
        value = straight_through(owner.clone(), before)
        with torch.no_grad():
            owner.copy_(value)


@contextmanager
def inference_as_no_grad(mode: GradientStops) -> Iterator[None]:
    """Tensors that are made in inference mode cannot be traced."""
    enter, leave = torch.inference_mode.__enter__, torch.inference_mode.__exit__

    def enter_traceably(block: Any) -> None:
        if not mode.is_active():
            return enter(block)
        block.had_gradients = torch.is_grad_enabled()
        torch.set_grad_enabled(not block.mode)

    def leave_traceably(block: Any, *problem: Any) -> None:
        if not mode.is_active():
            return leave(block, *problem)
        torch.set_grad_enabled(block.had_gradients)

    with patch.multiple(torch.inference_mode, __enter__=enter_traceably, __exit__=leave_traceably):
        yield


@contextmanager
def around_calls(module: torch.nn.Module, mode: GradientStops) -> Iterator[None]:
    """The mode covers the module and its hooks, and none of what torch.export does before and after."""
    calls: list[None] = []  # a module may call itself
    real = dict(module.named_parameters())

    def before(*_: Any) -> None:
        if not calls:
            mode.state = {id(x): name for name, x in (*module.named_parameters(), *module.named_buffers())}
            # torch.export would take a parameter that is reached through a list or a closure for a constant.
            mode.replacements |= {id(p): (p, module.get_parameter(name)) for name, p in real.items()}
            mode.__enter__()
        calls.append(None)

    def after(_: Any, __: Any, results: Any) -> Any:
        calls.pop()
        if not calls:
            mode.__exit__(None, None, None)
        return mode.current(results)

    with ExitStack() as stack:
        stack.enter_context(module.register_forward_pre_hook(before, prepend=True))
        stack.enter_context(module.register_forward_hook(after, always_call=True))
        stack.enter_context(inference_as_no_grad(mode))
        yield
