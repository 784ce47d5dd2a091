"""Turns packed weights back into a checkpoint's tensors."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from ...ops import PackedWeight
from . import pieces
from .layouts import Layout, module_of
from .reading import Contents, Header, header_of


def stored_parts(name: str, weight: PackedWeight, layout: Layout) -> dict[str, Tensor]:
    parts = pieces.parts_of(weight) | {"shape": torch.tensor(pieces.shape_of(weight), device="cpu")}
    if layout.block_bytes:
        parts["codes"] = weight.codes.unflatten(-1, (-1, layout.block_bytes))
    return {stored_as: parts[role] for role, stored_as in layout.names(name).items()}


@dataclass
class Original:
    """What a model doesn't hold of its checkpoint, and `save_pretrained` needs to write the same again.

    Attributes:
        layouts: by format.
        headers: of the tensors that stored packed weights, by name.
        unused: small tensors that no kernel reads, by name.
        modules: the names of the modules with a packed weight.
    """

    layouts: dict[str, Layout] = field(default_factory=dict)
    headers: dict[str, Header] = field(default_factory=dict)
    unused: dict[str, Tensor] = field(default_factory=dict)
    modules: set[str] = field(default_factory=set)

    def note(self, contents: Contents) -> None:
        for weight, stored in contents.packed.items():
            names = stored.layout.names(weight)
            self.layouts[stored.layout.format] = stored.layout
            self.headers.update({names[role]: header_of(one) for role, one in stored.tensors.items()})
            self.modules.add(module_of(weight))
        self.unused.update({name: one[...].to("cpu", copy=True) for name, one in contents.unused.items()})

    def tensors_of(self, weights: dict[str, PackedWeight]) -> dict[str, Tensor]:
        """Copies on the CPU."""
        dropped = self.modules - set(map(module_of, weights))  # such as layers that this class of model lacks
        tensors = {name: one for name, one in self.unused.items() if module_of(name) not in dropped}
        for name, weight in weights.items():
            for stored_as, part in stored_parts(name, weight, self.layouts[weight.format]).items():
                dtype, shape = self.headers.get(stored_as) or header_of(part)
                tensors[stored_as] = part.to("cpu", dtype, copy=True).reshape(shape).contiguous()
            if not self.headers and weight.codes.dim() == 3:
                # Without us, transformers can't read a packed stack. This makes it say so, and not use random weights.
                tensors[name] = torch.empty(0, device="cpu")
        return tensors
