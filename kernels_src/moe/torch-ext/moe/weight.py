"""The descriptor of a projection's weights."""

from typing import Any, NamedTuple

from torch import Tensor

from ._runtime.formats import PackedWeight


class Weight(NamedTuple):
    """Stands for `data + lora_scale * lora_b @ lora_a`, which is never formed.

    `data` is [E, out, in], `lora_a` is [E, r, in] and `lora_b` is [E, out, r]. The factors may have any strides, and
    any floating-point dtype: they are multiplied in that of the activations.
    """

    data: Tensor | PackedWeight
    lora_a: Tensor | None = None
    lora_b: Tensor | None = None
    lora_scale: float = 1.0


def parts_of(weight: Any) -> tuple[Any, ...]:
    """The four fields of a `Weight`, for any projection. Each build has its own copy of the class."""
    return weight if isinstance(weight, tuple) and hasattr(weight, "lora_a") else (weight, None, None, 1.0)
