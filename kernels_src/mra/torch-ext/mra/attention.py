"""The attention: checks its arguments and picks the way to run them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from . import native, reference
from ._ops import ops
from .autograd import Attend
from .blocks import MAX_BLOCKS, pack, unpack
from .checks import check_inputs, check_selection, checked_count
from .masks import tokens_of

_AUTOCAST_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def mra_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    *,
    num_blocks: int,
    approx_mode: str = "full",
    first_n_blocks: int = 0,
    diagonal_n_blocks: int = 0,
    scale: float | None = None,
    selection: Tensor | None = None,
) -> Tensor:
    """Attention that is exact within the best `num_blocks` 32 x 32 blocks of each head.

    q, k, v: [B, heads, L, D], mask: [B, L], nonzero for a token -> [B, heads, L, D], stored as [B, L, heads, D].
    The other blocks count by their means in "full" mode, and not at all in "sparse" mode.
    `selection`, a bool [B, heads, blocks, blocks], replaces the choice of blocks.
    """
    device_type, q, k, v, mask = _prepare(q, k, v, mask)
    budget = _budget(num_blocks, first_n_blocks, diagonal_n_blocks)
    if approx_mode not in ("full", "sparse"):
        raise ValueError(f"expected approx_mode 'full' or 'sparse', got {approx_mode!r}")
    if selection is not None:
        check_selection(selection, q)
    dim, full = q.shape[3], approx_mode == "full"
    scale = dim**-0.5 if scale is None else float(scale)

    if q.numel() == 0 or not native.takes("mra_attention", device_type, q.dtype, dim):
        return reference.mra_attention(q, k, v, mask, budget, scale, full, selection)

    if dim % native.DIM_STEP:
        q, k, v = _pad_dim(q), _pad_dim(k), _pad_dim(v)
    options = (scale, full, q.dtype == torch.float32 and native.allows_tf32())
    words = None if selection is None else pack(selection)
    out: Tensor
    if torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad):
        if torch.compiler.is_compiling():
            k, v = k.view_as(k), v.view_as(v)  # Dynamo refuses a node that gets one tensor twice
        out = Attend.apply(q, k, v, mask, words, budget, options)
    elif words is None:
        out = ops.attention.default(q, k, v, mask, *budget, *options)
    else:
        out = ops.attend.default(q, k, v, *ops.summarize.default(q, k, v, mask), words, *options)[0]
    if dim % native.DIM_STEP:
        out = out[..., :dim].contiguous()
    return out.transpose(1, 2)


def mra_select_blocks(
    q: Tensor,
    k: Tensor,
    mask: Tensor | None = None,
    *,
    num_blocks: int,
    first_n_blocks: int = 0,
    diagonal_n_blocks: int = 0,
    scale: float | None = None,
) -> Tensor:
    """The blocks that `mra_attention` would choose, as a bool [B, heads, query blocks, key blocks]."""
    device_type, q, k, _, mask = _prepare(q, k, k, mask)
    budget = _budget(num_blocks, first_n_blocks, diagonal_n_blocks)
    q, k, dim = q.detach(), k.detach(), q.shape[3]
    scale = dim**-0.5 if scale is None else float(scale)

    if q.numel() == 0 or not native.takes("mra_select_blocks", device_type, q.dtype, dim):
        return reference.mra_select_blocks(q, k, mask, budget, scale)

    if dim % native.DIM_STEP:
        q, k = _pad_dim(q), _pad_dim(k)
    return unpack(ops.select.default(*ops.summarize.default(q, k, k, mask), scale, *budget))


def _prepare(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> tuple[str, Tensor, Tensor, Tensor, Tensor | None]:
    """The type of device, and the checked operands: q, k and v as autocast has them for attention, the mask as bool."""
    device_type = q.device.type if isinstance(q, Tensor) else "meta"
    if device_type != "meta" and torch.is_autocast_enabled(device_type):
        dtype = torch.get_autocast_dtype(device_type)
        q, k, v = (x.to(dtype) if getattr(x, "dtype", None) in _AUTOCAST_DTYPES else x for x in (q, k, v))
    check_inputs(q, k, v, mask)
    return device_type, q, k, v, mask if mask is None or mask.dtype == torch.bool else tokens_of(mask)


def _budget(num_blocks: int, first_n_blocks: int, diagonal_n_blocks: int) -> reference.Budget:
    """Counts beyond these limits mean the same as the limits."""
    return (
        min(checked_count("num_blocks", num_blocks), MAX_BLOCKS**2),
        min(checked_count("first_n_blocks", first_n_blocks), MAX_BLOCKS),
        min(checked_count("diagonal_n_blocks", diagonal_n_blocks), 2 * MAX_BLOCKS),
    )


def _pad_dim(tensor: Tensor) -> Tensor:
    return F.pad(tensor, (0, -tensor.shape[3] % native.DIM_STEP))
