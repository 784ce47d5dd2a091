"""Logits that are computed when a program first reads them."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._mode_utils import no_dispatch
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten
_SAMPLED_ROWS = 64


class Step(NamedTuple):
    """An elementwise op that has been put off."""

    op: Callable[..., Tensor]
    args: tuple[Any, ...] = ()


class Product:
    """The head's operands. Until `seal`, they are the model's own tensors."""

    def __init__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        self.x, self.weight, self.bias = x.detach(), weight.detach(), None if bias is None else bias.detach()
        self.fingerprint: tuple[int, Tensor] | None = None
        self.is_inference = torch.is_inference_mode_enabled()

    def seal(self, copies_weight: bool) -> None:
        """Make it outlast the forward pass. A weight that nothing should change is only watched."""
        self.x, self.bias = self.x.clone(), None if self.bias is None else self.bias.clone()
        if copies_weight:
            self.weight = self.weight.clone()
        else:
            self.fingerprint = self._fingerprint()

    def _fingerprint(self) -> tuple[int, Tensor]:
        """The sample shows a change through `.data`, which the version misses."""
        sample = self.weight[:: max(1, len(self.weight) // _SAMPLED_ROWS)].clone()
        return 0 if self.weight.is_inference() else self.weight._version, sample

    def _check_weight(self) -> None:
        if self.fingerprint is not None:
            (version, sample), now = self.fingerprint, self._fingerprint()
            if version != now[0] or not torch.allclose(sample, now[1], 0, 0, equal_nan=True):
                raise RuntimeError(
                    "expected a frozen head to keep its weights until these logits are read, got other weights; "
                    "take outputs.logits.clone() before changing them"
                )

    def copy_weight(self) -> None:
        if self.fingerprint is not None:
            self._check_weight()
            self.weight, self.fingerprint = self.weight.clone(), None

    def compute(self, steps: tuple[Step, ...]) -> Tensor:
        self._check_weight()
        with torch.inference_mode(self.is_inference), torch.autocast(self.x.device.type, enabled=False):
            logits = F.linear(self.x, self.weight, self.bias)
            for op, args in steps:
                logits = op(logits, *args)
        return logits


class _Memory:
    """What a tensor shares with its detached aliases."""

    def __init__(self, product: Product, steps: tuple[Step, ...], shape: torch.Size) -> None:
        self.product: Product | None = product
        self.steps, self.shape = steps, shape
        self.values: Any = None

    def read(self) -> Tensor:
        if (product := self.product) is not None:
            self.values, self.product = product.compute(self.steps), None
        values: Tensor = self.values
        return values


class LazyLogits(Tensor):
    """To autograd it is an ordinary result of the head. Casts and scalings give another, and all else computes it."""

    memory: _Memory
    watched: list[Tensor]  # holds the tensor itself, once a program has asked for its gradient
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, memory: _Memory, dtype: torch.dtype, device: torch.device) -> Self:
        lazy = Tensor._make_wrapper_subclass(cls, memory.shape, dtype=dtype, device=device)
        lazy.memory, lazy.watched = memory, []
        return lazy

    def is_pending(self) -> bool:
        return self.memory.product is not None and self.shape == self.memory.shape and self.is_contiguous()

    def _values(self) -> Tensor:
        values = self.memory.read()
        is_whole = self.shape == values.shape and self.stride() == values.stride()
        return values if is_whole else values.as_strided(self.shape, self.stride(), self.storage_offset())

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kwargs = args[0], kwargs or {}
        if isinstance(first, cls) and first.is_pending():
            memory = first.memory
            if op is aten.detach.default:
                with torch.inference_mode(first.is_inference()):
                    return cls(memory, first.dtype, first.device)
            if memory.product is not None and (step := _step_of(op, args[1:], kwargs)) is not None:
                if op is aten.clone.default:
                    memory.product.copy_weight()
                dtype = step.args[0] if step.op is Tensor.to else first.dtype
                return cls(_Memory(memory.product, (*memory.steps, step), memory.shape), dtype, first.device)
        if isinstance(first, cls) and torch.Tag.inplace_view in op.tags:
            if op.overloadpacket in (aten.set_, aten.resize_, aten.resize_as_):
                raise NotImplementedError(f"expected logits that keep their memory, got {op}; clone() them first")
            with no_dispatch():
                return op(*args, **kwargs)
        args, kwargs = tree_map_only(cls, cls._values, (args, kwargs))
        return op(*args, **kwargs)

    def register_hook(self, hook: Any) -> Any:
        # FSDP hooks every output only to learn that the backward pass has begun.
        if not str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith("torch.distributed."):
            self.watched.append(self)
        return super().register_hook(hook)

    def retain_grad(self) -> None:
        self.watched.append(self)
        super().retain_grad()

    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
        return repr(self[...])

    @property
    def __cuda_array_interface__(self) -> Any:
        return self[...].__cuda_array_interface__


def _through_view(name: str) -> Callable[..., Any]:
    return lambda lazy, *args, **kwargs: getattr(lazy.view(lazy.shape), name)(*args, **kwargs)


# These go round the dispatcher.
for _name in (
    *("numpy", "tolist", "data_ptr", "storage", "untyped_storage", "share_memory_", "is_shared"),
    *("__reduce_ex__", "__deepcopy__", "__dlpack__"),
):
    setattr(LazyLogits, _name, _through_view(_name))


def _step_of(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Step | None:
    if op in (aten.mul.Tensor, aten.div.Tensor) and type(args[0]) in (int, float) and not kwargs:
        return Step(torch.mul if op is aten.mul.Tensor else torch.div, args)
    if op in (aten.tanh.default, aten.clone.default) and not kwargs:
        return Step(torch.tanh if op is aten.tanh.default else Tensor.contiguous)
    if op is aten._to_copy.default and kwargs.keys() == {"dtype"} and kwargs["dtype"] == torch.float32:
        return Step(Tensor.to, (torch.float32,))
    return None


class _Head(torch.autograd.Function):
    """Only a gradient that a program sends through the logits themselves comes this way."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, product: Product) -> LazyLogits:
        ctx.save_for_backward(x, weight)
        ctx.set_materialize_grads(False)
        return LazyLogits(_Memory(product, (), torch.Size((*x.shape[:-1], len(weight)))), x.dtype, x.device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None, None
        (x, weight), rows, wanted = ctx.saved_tensors, grad.flatten(0, -2), ctx.needs_input_grad
        grad_weight = rows.T @ x.flatten(0, -2) if wanted[1] else None
        return grad @ weight if wanted[0] else None, grad_weight, rows.sum(0) if wanted[2] else None, None


def lazy_logits(x: Tensor, weight: Tensor, bias: Tensor | None, product: Product) -> LazyLogits:
    logits: LazyLogits = _Head.apply(x, weight, bias, product)
    return logits
