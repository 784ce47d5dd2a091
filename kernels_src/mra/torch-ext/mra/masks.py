"""Which positions a mask marks as tokens."""

import torch
from torch import Tensor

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
    if not mask.is_floating_point():
        # On a GPU this check would take more launches than the attention does.
        if _is_readable(mask) and mask.dtype.is_signed and (mask <= _HIDING).any():
            raise ValueError("expected an additive mask in a float dtype, got one of integers; pass `mask == 0`")
        return mask != 0

    zero, hidden = mask == 0, mask <= _HIDING
    # Zeros alone are an additive mask without padding. Read the other way, the whole batch would have no token.
    additive = (zero | hidden).all()
    valid = additive | (mask > _HIDING).all()
    if not _is_readable(mask):
        torch._assert_async(valid, _MIXED)
    elif not valid:
        raise ValueError(_MIXED)
    return zero == additive


def _is_readable(mask: Tensor) -> bool:
    return mask.is_cpu and not torch.compiler.is_compiling()
