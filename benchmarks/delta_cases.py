"""The operands of the delta rule's benchmarks, and transformers' code for it."""

from collections.abc import Callable

import torch
from torch import Tensor
from transformers.models.kimi_linear.modeling_kimi_linear import chunk_kimi_delta_attention
from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

from hub_kernels.integrations.compat import undecorated

HEADS, HEAD_SIZE = 32, 128
PACKED_LENGTHS = [2950, 37, 1411, 512, 5, 803, 190, 1729, 66, 489]  # 8192 in all


def operands(
    device: str, dtype: torch.dtype, batch: int, length: int, *, kda: bool = False, decay: float = 1
) -> list[Tensor]:
    """q, k and v are views of one projection. The heads' decays span three orders of magnitude."""
    key_heads = HEADS if kda else HEADS // 2
    projected = torch.randn(batch, length, 2 * key_heads + HEADS, HEAD_SIZE, device=device, dtype=dtype)
    rates = -decay * torch.logspace(-3, 0, HEADS, device=device)[:, None]
    g = (rates * torch.rand(batch, length, HEADS, HEAD_SIZE if kda else 1, device=device)).squeeze(3)
    given = (*projected.split([key_heads, key_heads, HEADS], 2), g, torch.rand(batch, length, HEADS, device=device))
    return [one.detach().requires_grad_() for one in given]


def stock_loop(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    """In plain PyTorch, even if fla is installed."""
    loop = undecorated(chunk_kimi_delta_attention if g.dim() == 4 else torch_chunk_gated_delta_rule)
    q, k = (one.repeat_interleave(HEADS // one.shape[2], 2) for one in (q, k))
    return loop(q, k, v, g, beta, use_qk_l2norm_in_kernel=True)[0]


def training_step(forward: Callable[[], Tensor], leaves: list[Tensor]) -> Callable[[], tuple[Tensor, ...]]:
    grad_y = torch.randn_like(leaves[2], memory_format=torch.contiguous_format)
    return lambda: torch.autograd.grad(forward(), leaves, grad_y)


def difference(ours: Tensor, theirs: Tensor) -> float:
    return float((ours.float() - theirs).norm() / theirs.float().norm())
