"""Which positions a mask marks as tokens."""

import torch
from torch import Tensor

from ._runtime import is_transformed, read_values

_HIDING = -100  # an additive mask hides a position with this or less
_MIXED = (
    "expected a mask that is nonzero for a token, or an additive one of 0 for a token and -100 or less for padding, "
    "got one with NaN or with values of both kinds; MRA adds no bias to its logits, so pass a bool mask"
)


def refuse_pairs(mask: object, batch: int, length: int) -> None:
    if isinstance(mask, Tensor) and mask.dim() > 2:
        raise ValueError(
            f"expected mask of shape [{batch}, {length}], got {list(mask.shape)}; MRA averages over blocks of tokens, "
            "so it can leave out padding but follow no causal or block mask. Give each sequence a row of its own"
        )


def tokens_of(mask: Tensor) -> Tensor:
    """[batch, length] in any dtype but bool -> bool."""
    if not mask.dtype.is_signed:
        return mask != 0
    zero, hidden = mask == 0, mask <= _HIDING
    additive = (zero | hidden).all()
    valid = additive | (mask > _HIDING).all()
    verdict = read_values(valid) if mask.is_cpu else None
    if verdict is False:
        raise ValueError(_MIXED)
    if verdict is None and not is_transformed():  # an assertion can't be mapped over
        torch._assert_async(valid, _MIXED)
    # Float zeros alone are an additive mask without padding, and integer zeros a tokenizer's mask without tokens.
    return zero == (additive if mask.is_floating_point() else hidden.any())
