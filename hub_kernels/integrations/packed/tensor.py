"""The tensor in which a model holds a packed weight."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ... import ops
from ...ops import PackedWeight
from ...plain import is_plain_tensor
from . import pieces

FROZEN = (
    "a packed weight can't be trained or changed. To fine-tune the model, add LoRA adapters with PEFT. "
    "To train the weights themselves, first expand them with model.dequantize()"
)
_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
aten = torch.ops.aten


class View(NamedTuple):
    """Of the values as they would lie in a contiguous [..., out, in] tensor."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        return cls(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    @classmethod
    def whole(cls, size: tuple[int, ...]) -> Self:
        return cls(size, tuple(math.prod(size[dim + 1 :]) for dim in range(len(size))), 0)

    def flipped(self) -> "View":
        size, stride = ((*one[:-2], *one[:-3:-1]) for one in (self.size, self.stride))
        return View(size, stride, self.offset)


class PackedTensor(Tensor):
    """It has the shape and dtype of the weight that it stands for, and holds only codes and scales.

    Moves, casts, copies and views leave those as they are. Any other op of torch gets the unpacked values, so code
    that knows nothing of packing is slow but right. Writing into it is refused.

    Attributes:
        is_flipped: False if it is all of the [..., out, in] weight, True if it is all of the transpose, else None.
    """

    codes: Tensor
    scales: Tensor
    global_scale: Tensor | None
    format: str
    block: tuple[int, int]
    global_divides: bool
    is_flipped: bool | None

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(
        cls, source: Any, dtype: torch.dtype | None = None, view: View | None = None, requires_grad: bool = False
    ) -> Self:
        """From a `PackedWeight`. As with `nn.Parameter`, another such tensor gives a parameter: accelerate needs it."""
        if isinstance(source, PackedTensor):
            return nn.Parameter(source, requires_grad)  # type: ignore[return-value]
        whole = View.whole(pieces.shape_of(source))
        view = view or whole
        self: Self = Tensor._make_wrapper_subclass(cls, *view, dtype=dtype, device=source.codes.device)
        # As parameters, the parts count as weights for a replayed step, which must not keep them alive.
        weight = pieces.each_part(source, lambda part: nn.Parameter(part, False) if type(part) is Tensor else part)
        vars(self).update(weight._asdict(), is_flipped={whole.flipped(): True, whole: False}.get(view))
        return self

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """`__new__` does the work."""

    def packed(self) -> PackedWeight | None:
        """What it shows, if that is a run of whole rows, in one matrix or in a run of them."""
        weight = held_by(self)
        if self.is_flipped is False:
            return weight
        *_, height, width = pieces.shape_of(weight)
        size, stride, offset = View.of(self)
        first, start = divmod(offset // width, height)
        if len(size) not in (2, 3) or not self.numel() or offset % width or size[-1] != width:
            return None
        steps = zip(size[::-1], stride[::-1], (1, width, height * width), strict=False)
        if start + size[-2] > height or any(count > 1 and step != due for count, step, due in steps):
            return None
        chosen = first if len(size) == 2 else slice(first, first + size[0])
        return pieces.rows(_matrices(weight, chosen), start, start + size[-2])

    def unpacked(self) -> Tensor:
        """A plain tensor with its values. Only the matrices that it shows are decoded."""
        size, stride, offset = View.of(self)
        if self.is_meta or not self.numel():
            return torch.empty_strided(size, stride, dtype=self.dtype, device=self.device)
        each = math.prod(pieces.shape_of(held_by(self))[-2:])
        first, last = offset // each, (offset + sum((n - 1) * s for n, s in zip(size, stride, strict=True))) // each
        dtype = torch.float32 if self.dtype is torch.float64 else self.dtype
        values: Tensor = ops.unpack(_matrices(held_by(self), slice(first, last + 1)), dtype)
        return values.to(self.dtype).contiguous().as_strided(size, stride, offset - first * each)

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return sum(part.nbytes for part in pieces.parts_of(held_by(self)).values())

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, new: Tensor) -> None:
        """torch's own would keep the old codes. Given plain values, it becomes a plain tensor."""
        new = nn.Parameter(new, self.requires_grad) if isinstance(self, nn.Parameter) else new.detach()
        torch.utils.swap_tensors(self, new)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PackedTensor({self.format}, size={tuple(self.shape)}, dtype={self.dtype}, device='{self.device}')"

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return _rebuilt, (tuple(held_by(self)), self.dtype, tuple(View.of(self)), isinstance(self, nn.Parameter))

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        weight = tuple(pieces.each_part(held_by(self), Tensor.clone))
        return _rebuilt(weight, self.dtype, View.of(self), isinstance(self, nn.Parameter))

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        settings = self.format, self.block, self.global_divides, self.dtype, self.storage_offset()
        return list(pieces.parts_of(held_by(self))), settings

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], settings: Any, size: Any, stride: Any) -> "PackedTensor":
        name, block, divides, dtype, offset = settings
        weight = PackedWeight(name, parts["codes"], parts["scales"], block, parts.get("global_scale"), divides)
        return PackedTensor(weight, dtype, View(tuple(size), tuple(stride), offset))

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if (result := op.decompose(*args, **kwargs)) is not NotImplemented:  # Inference mode leaves that to us.
            return result
        keep = _viewed if op.is_view else _KEPT_PACKED.get(op)
        if keep is not None and (result := keep(op, *args, **kwargs)) is not None:
            return result
        given = dict(zip((one.name for one in op._schema.arguments), args, strict=False)) | kwargs
        written = [given.get(one.name) for one in op._schema.arguments if one.alias_info and one.alias_info.is_write]
        if op.namespace == "c10d" or any(isinstance(one, PackedTensor) for one in tree_leaves(written)):
            raise RuntimeError(f"{op} would write into a packed weight, but {FROZEN}")
        args, kwargs = tree_map_only(PackedTensor, PackedTensor.unpacked, (args, kwargs))
        return op(*args, **kwargs)


def held_by(one: PackedTensor) -> PackedWeight:
    """All that it holds, whichever view of that it is. Dynamo could not trace this as a method."""
    return PackedWeight(one.format, one.codes, one.scales, one.block, one.global_scale, one.global_divides)


def is_readable(weight: object) -> bool:
    """Whether the experts' kernel takes it, which it doesn't with other libraries' quantised weights."""
    return type(weight) is PackedTensor or is_plain_tensor(weight)


def stack_for_kernel(weight: Tensor, is_transposed: bool) -> Tensor | PackedWeight:
    """An experts' projection as [E, out, in]."""
    if type(weight) is PackedTensor and weight.is_flipped is is_transposed:
        return for_kernel(weight)
    values = weight.unpacked() if type(weight) is PackedTensor else weight
    return values.mT if is_transposed else values


def for_kernel(weight: PackedTensor) -> PackedWeight:
    """The argument of an op, which has no gradient for it."""
    if weight.requires_grad and torch.is_grad_enabled():
        raise RuntimeError(f"expected packed weights with requires_grad=False: {FROZEN}")
    return held_by(weight)


def expand(module: nn.Module, name: str, dtype: torch.dtype | None = None) -> nn.Parameter:
    """Replace a packed parameter by a plain one, which is frozen too."""
    weight: Any = module._parameters[name]
    values = weight.detach().to(dtype or weight.dtype).unpacked().contiguous()
    module._parameters[name] = plain = nn.Parameter(values, requires_grad=False)
    return plain


def _rebuilt(fields: tuple[Any, ...], dtype: torch.dtype, view: tuple[Any, ...], is_parameter: bool) -> Tensor:
    tensor = PackedTensor(PackedWeight(*fields), dtype, View(*view))
    return nn.Parameter(tensor, False) if is_parameter else tensor


def _matrices(weight: PackedWeight, chosen: int | slice) -> PackedWeight:
    is_stack = weight.codes.dim() == 3
    return pieces.each_part(weight, lambda part: (part if is_stack else part[None])[chosen])


def _viewed(op: Any, tensor: PackedTensor, *args: Any, **kwargs: Any) -> Any:
    if op is aten.view.dtype:
        return None
    weight = held_by(tensor)
    with torch.inference_mode(tensor.is_inference()):  # A view shares the version counter, if there is one.
        if op is aten.detach.default:
            return PackedTensor(weight, tensor.dtype, View.of(tensor))
        values = torch.empty(pieces.shape_of(weight), device="meta").as_strided(*View.of(tensor))
        views = op(values, *args, **kwargs)
        return tree_map_only(Tensor, lambda one: PackedTensor(weight, tensor.dtype, View.of(one)), views)


def _copied(op: Any, tensor: PackedTensor, **options: Any) -> PackedTensor | None:
    dtype, device = options.get("dtype") or tensor.dtype, options.get("device") or tensor.device
    if dtype not in _FLOATS:
        return None
    view = None
    if not tensor.is_flipped:
        weight = tensor.packed()
    elif options.get("memory_format") is torch.contiguous_format:
        weight = pieces.transposed(held_by(tensor))
    else:
        weight, view = held_by(tensor), View.of(tensor)
    if weight is None:
        return None
    is_cast = op is aten._to_copy.default and dtype is not tensor.dtype
    moved = pieces.each_part(weight, lambda part: part.to(device, copy=not is_cast).contiguous())
    return PackedTensor(moved, dtype, view)


def _overwritten(op: Any, tensor: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor | None:
    """As in `load_state_dict`, by a weight that is packed in the same way."""
    if not (isinstance(tensor, PackedTensor) and isinstance(source, PackedTensor)):
        return None
    both = [(one.is_flipped, one.format, one.block, one.global_divides) for one in (tensor, source)]
    ours, theirs = (pieces.parts_of(held_by(one)).values() for one in (tensor, source))
    sizes = [[(part.dtype, part.shape) for part in parts] for parts in (ours, theirs)]
    if tensor.is_flipped is None or both[0] != both[1] or sizes[0] != sizes[1]:
        return None
    for part, new in zip(ours, theirs, strict=True):
        part.copy_(new)
    return tensor


def _joined(op: Any, tensors: Sequence[Tensor], dim: int = 0) -> PackedTensor | None:
    weights = [weight for one in tensors if isinstance(one, PackedTensor) and (weight := one.packed()) is not None]
    if len(weights) < len(tensors) or len({one.dtype for one in tensors}) > 1:
        return None
    if op is aten.stack.default:
        joined = pieces.stacked(weights) if dim == 0 else None
    else:
        joined = pieces.on_top_of_each_other(weights) if dim in (-2, tensors[0].dim() - 2) else None
    return None if joined is None else PackedTensor(joined, tensors[0].dtype)


_KEPT_PACKED: dict[Any, Callable[..., Any]] = {
    aten._to_copy.default: _copied,
    aten.clone.default: _copied,
    aten.copy_.default: _overwritten,
    aten.stack.default: _joined,
    aten.cat.default: _joined,
}
