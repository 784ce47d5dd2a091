"""Layers for Hugging Face's `kernelize`, which lends a layer's `forward` to a model's module.

So a layer has no `__init__` and no other method. Annotations name the attributes that it expects of that module.
"""

from torch import Tensor, nn

from . import scale

__all__ = ["Scale"]


class Scale(nn.Module):
    can_torch_compile = True
    factor: float

    def forward(self, x: Tensor) -> Tensor:
        return scale(x, self.factor)
