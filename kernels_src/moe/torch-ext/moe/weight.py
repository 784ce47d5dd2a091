"""The descriptor of a projection's weights."""

from typing import NamedTuple

from torch import Tensor


class Weight(NamedTuple):
    """Stands for `data + lora_scale * lora_b @ lora_a`, which is never formed.

    `data` is [E, out, in], `lora_a` is [E, r, in] and `lora_b` is [E, out, r]. The factors may have any strides, and
    any floating-point dtype: they are multiplied in that of `data`.
    """

    data: Tensor
    lora_a: Tensor | None = None
    lora_b: Tensor | None = None
    lora_scale: float = 1.0
