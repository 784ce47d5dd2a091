"""Logits that are computed when a program first reads them."""

import copy
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor
from torch._guards import CompileContext
from torch.utils._pytree import tree_map_only

from ..calls import KERNEL_FLOATS
from .product import Product, Step

aten = torch.ops.aten
_refuse_access = getattr(torch._C, "_set_storage_data_ptr_access_error_msg", None)  # in CUDA builds of torch
_NO_MEMORY = "expected a tensor with memory of its own, got logits that are computed on demand; pass logits[...]"


class Memory:
    """What a tensor shares with its detached aliases: its values, or the way to compute them."""

    def __init__(self, product: Product | None, steps: tuple[Step, ...] = (), values: Any = None) -> None:
        self.product, self.steps, self.values = product, steps, values

    def read(self) -> Tensor:
        if (product := self.product) is not None:
            self.values, self.product = product.compute(self.steps), None
        values: Tensor = self.values
        return values


class LazyLogits(Tensor):
    """To autograd it is an ordinary result of the head. Casts and scalings give another, and all else computes it."""

    memory: Memory
    watchers: list[Any]  # one for each request to see its gradient
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, memory: Memory, shape: Any, dtype: torch.dtype, device: torch.device, **layout: Any) -> Self:
        lazy = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device, **layout)
        lazy.memory, lazy.watchers = memory, []
        if _refuse_access:  # or else code that goes round the dispatcher would follow a null pointer
            _refuse_access(Tensor.untyped_storage(lazy)._cdata, _NO_MEMORY)
        return lazy

    @property
    def plain(self) -> Tensor:
        """The values, unknown to autograd."""
        return self.memory.read()

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kwargs = args[0], kwargs or {}
        if isinstance(first, LazyLogits):
            if op is aten.detach.default:
                with torch.inference_mode(first.is_inference()):
                    return cls(first.memory, first.shape, first.dtype, first.device, strides=first.stride())
            product = first.memory.product
            if product is not None and (step := _step_of(op, args[1:], kwargs, product.is_sealed)) is not None:
                dtype = step.args[0] if step.op is Tensor.to else first.dtype
                return cls(Memory(product, (*first.memory.steps, step)), first.shape, dtype, first.device)
            if torch.Tag.inplace_view in op.tags:
                return first._reshape_in_place(op, args[1:], kwargs)
        args, kwargs = tree_map_only(LazyLogits, lambda lazy: lazy.plain, (args, kwargs))
        return op(*args, **kwargs)

    def _reshape_in_place(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Self:
        values, others = self.plain.detach(), tree_map_only(LazyLogits, lambda lazy: lazy.plain, args)
        self.data = op(values, *others, **kwargs)
        return self

    @property
    def data(self) -> Tensor:
        return self.plain.data

    @data.setter
    def data(self, values: Tensor) -> None:
        values = values.data
        vars(torch._C.TensorBase)["data"].__set__(self, values)
        self.memory = Memory(None, values=values)

    def register_hook(self, hook: Any) -> Any:
        # FSDP hooks every output only to learn that the backward pass has begun.
        if not str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith("torch.distributed."):
            self.watchers.append(None)
        return super().register_hook(hook)

    def retain_grad(self) -> None:
        self.watchers.append(None)
        super().retain_grad()

    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
        return self[...].__repr__(**options)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(self.data.requires_grad_(self.requires_grad) if self.is_leaf else self[...], memo)

    @property
    def __cuda_array_interface__(self) -> Any:
        return self[...].__cuda_array_interface__

    def untyped_storage(self) -> torch.UntypedStorage:
        # The compiler must not find the wrapper in the memory of its own values.
        return super().untyped_storage() if CompileContext.try_get() else self.plain.untyped_storage()

    # With these, a compiled function takes it as its values.
    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["plain"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], _: None, shape: Any, strides: Any) -> "LazyLogits":
        values = inner["plain"]
        return LazyLogits(Memory(None, values=values), shape, values.dtype, values.device, strides=strides)


def _through_view(name: str) -> Callable[..., Any]:
    return lambda lazy, *args, **kwargs: getattr(lazy.view(lazy.shape), name)(*args, **kwargs)


# These go round the dispatcher.
for _name in (
    *("numpy", "tolist", "data_ptr", "const_data_ptr", "storage", "share_memory_", "is_shared"),
    *("apply_", "map_", "as_subclass", "__reduce_ex__", "__dlpack__"),
):
    if hasattr(Tensor, _name):
        setattr(LazyLogits, _name, _through_view(_name))


def _step_of(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], is_sealed: bool) -> Step | None:
    """A model scales its logits, and wrappers cast and clone all outputs. Whoever does more wants the values."""
    if op is aten._to_copy.default and kwargs.keys() == {"dtype"} and kwargs["dtype"] in KERNEL_FLOATS:
        return Step(Tensor.to, (kwargs["dtype"],))
    if kwargs:
        return None
    if is_sealed:
        # DDP clones inside an autograd function. A program's own clone must not depend on the weight.
        is_in_function = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
        return Step(Tensor.contiguous) if op is aten.clone.default and is_in_function else None
    if op in (aten.mul.Tensor, aten.div.Tensor) and type(args[0]) in (int, float):
        return Step(torch.mul if op is aten.mul.Tensor else torch.div, args)
    return Step(torch.tanh) if op is aten.tanh.default else None
