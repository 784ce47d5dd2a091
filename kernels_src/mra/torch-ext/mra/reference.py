"""The attention in plain PyTorch, for any device and dtype. The public functions have checked the arguments.

mra.h states the arithmetic. Here a "tile" is a selected pair of blocks, and only tiles are computed token by token.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ._runtime import read_values, without_autocast
from .blocks import BLOCK, count_blocks

Budget = tuple[int, int, int]  # num_blocks, first_n_blocks, diagonal_n_blocks
EPSILON = 1e-6
PRIOR_BONUS = 5e3


def mra_select_blocks(q: Tensor, k: Tensor, mask: Tensor | None, budget: Budget, scale: float) -> Tensor:
    tokens = _tokens(q, mask)
    if q.numel() == 0:
        return tokens.new_zeros((*q.shape[:2], tokens.shape[2], tokens.shape[2]))
    with without_autocast(q):
        mean_q, mean_k = _marked_means(_blocks(q, tokens), tokens), _marked_means(_blocks(k, tokens), tokens)
        return _select(_coarse(mean_q, mean_k, tokens, scale), tokens, budget, _is_spoilt(mean_q, mean_k))


def mra_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    budget: Budget,
    scale: float,
    full: bool,
    selection: Tensor | None,
) -> Tensor:
    if q.numel() == 0:
        return q + k + v
    length, dtype, tokens = q.shape[2], q.dtype, _tokens(q, mask)
    q, k, v = _blocks(q, tokens), _blocks(k, tokens), _blocks(v, tokens)
    with without_autocast(q):
        mean_q, mean_k, mean_v = _marked_means(q, tokens), _marked_means(k, tokens), _means(v, tokens)
        coarse, spoilt = _coarse(mean_q, mean_k, tokens, scale), _is_spoilt(mean_q, mean_k)
        k = k + 0 * mean_k.detach()[..., None, :]  # a spoilt key could have a logit of -inf, and drop out unseen
        if selection is None:
            selection, most = _select(coarse.detach(), tokens, budget, spoilt), min(budget[0], tokens.shape[2] ** 2)
        else:
            most = _most_tiles(selection)
        rows, columns, used = _list_tiles(selection, most)

        def of_tiles(by_block: Tensor, blocks: Tensor) -> Tensor:
            return by_block.flatten(0, 2).index_select(0, blocks)

        def by_row(by_tile: Tensor) -> Tensor:
            sums = by_tile.new_zeros((math.prod(q.shape[:3]), *by_tile.shape[1:]))
            return sums.index_add(0, rows, by_tile).unflatten(0, q.shape[:3])

        counted = of_tiles(tokens.expand(q.shape[:4]), columns) & used[:, None]
        logits = torch.where(counted[:, None], scale * (of_tiles(q, rows) @ of_tiles(k, columns).mT), -math.inf)

        filled = tokens.any(3)[:, :, None]
        by_means = ~selection & filled & full
        has_tiles, has_coarse = (selection & filled).any(3, keepdim=True), by_means.any(3, keepdim=True)
        peak = torch.where(has_coarse, _peak(coarse.detach()), torch.finfo(coarse.dtype).min)
        top = peak.expand(q.shape[:4]).flatten(0, 2)
        top = top.scatter_reduce(0, rows[:, None].expand(-1, BLOCK), logits.detach().amax(-1), "amax")
        top = top.view(q.shape[:4])[..., None]

        weights = torch.exp(logits - of_tiles(top, rows))
        total, out = by_row(weights.sum(-1, keepdim=True)), by_row(weights @ of_tiles(v, columns))
        if full:
            weights = torch.exp(torch.where(by_means, coarse - peak, -math.inf)) * tokens.sum(-1)[:, :, None]
            share = torch.exp(peak[..., None] - top)
            total = total + share * weights.sum(-1)[..., None, None]
            out = out + share * (weights @ mean_v)[..., None, :]
        out = out / torch.where((has_coarse | ~has_tiles)[..., None], total + EPSILON, total)

        # A lost row could have met any block, so its NaN is made from all of them, and reaches their gradients.
        lost = spoilt & filled.mT & ~has_tiles
        nan = (torch.where(lost.any(2, keepdim=True), math.nan, 0) * (mean_q + mean_k + mean_v)).sum(2, keepdim=True)
        out = torch.where(lost[..., None], nan[..., None, :], out)

    out = torch.where(tokens[..., None], out, 0).flatten(2, 3)[:, :, :length]
    return out.transpose(1, 2).to(dtype).contiguous().transpose(1, 2)


def _tokens(q: Tensor, mask: Tensor | None) -> Tensor:
    """bool [batch, 1, blocks, BLOCK]."""
    batch, _, length, _ = q.shape
    if mask is None:
        mask = q.new_ones(batch, length, dtype=torch.bool)
    blocks = count_blocks(length)
    return F.pad(mask, (0, blocks * BLOCK - length)).reshape(batch, 1, blocks, BLOCK)


def _blocks(x: Tensor, tokens: Tensor) -> Tensor:
    """[batch, heads, blocks, BLOCK, dim] in at least fp32, with zeros for padding."""
    blocks = tokens.shape[2]
    x = F.pad(x.to(torch.promote_types(x.dtype, torch.float32)), (0, 0, 0, blocks * BLOCK - x.shape[2]))
    return torch.where(tokens[..., None], x.unflatten(2, (blocks, BLOCK)), 0)


def _means(x: Tensor, tokens: Tensor) -> Tensor:
    return x.sum(3) / (tokens.sum(3, keepdim=True).to(x.dtype) + EPSILON)


def _marked_means(x: Tensor, tokens: Tensor) -> Tensor:
    """Of q or k. The mean of a spoilt block is all NaN."""
    means = _means(x, tokens)
    return means + torch.where(means.isfinite().all(3, keepdim=True), 0, math.nan)


def _is_spoilt(mean_q: Tensor, mean_k: Tensor) -> Tensor:
    """bool [batch, heads, 1, 1]."""
    return (mean_q[..., :1].isnan() | mean_k[..., :1].isnan()).any(2, keepdim=True)


def _coarse(mean_q: Tensor, mean_k: Tensor, tokens: Tensor, scale: float) -> Tensor:
    """The logits of the means, [batch, heads, blocks, blocks]; -inf for a key block without tokens."""
    return torch.where(tokens.any(3)[:, :, None], scale * (mean_q @ mean_k.mT), -math.inf)


def _peak(coarse: Tensor) -> Tensor:
    return coarse.amax(-1, keepdim=True).clamp(min=torch.finfo(coarse.dtype).min)


def _select(coarse: Tensor, tokens: Tensor, budget: Budget, spoilt: Tensor) -> Tensor:
    count, first_n, diagonal_n = budget
    peak = coarse.amax(-1, keepdim=True)
    scores = (coarse - peak).float()
    column = torch.arange(scores.shape[-1], device=scores.device)
    row = column[:, None]
    if diagonal_n > 0:
        scores = scores + PRIOR_BONUS * ((row - column).abs() <= diagonal_n // 2).float()
    scores = scores + PRIOR_BONUS * (row < first_n).float() + PRIOR_BONUS * (column < first_n).float()

    filled = tokens.any(3)
    eligible = filled[..., None] & filled[..., None, :]
    scores = torch.where(peak.isfinite(), scores.nan_to_num(), math.inf)
    order = torch.where(eligible, scores, -math.inf).flatten(2).argsort(dim=2, descending=True, stable=True)
    places = torch.arange(order.shape[2], device=order.device).expand_as(order)
    places = torch.zeros_like(order).scatter(2, order, places).view_as(scores)

    # The unknown pairs have ranked first. If they ranked last, as many others would move up into the budget.
    unknown = eligible & ~peak.isfinite() & spoilt & (eligible.sum((2, 3), keepdim=True) > count)
    doubtful = unknown | (eligible & (places >= count) & (places < count + unknown.sum((2, 3), keepdim=True)))
    return eligible & (places < count) & ~doubtful.any(3, keepdim=True)


def _most_tiles(selection: Tensor) -> int:
    """A bound on the tiles of a head. It is tight only where the selection can be read."""
    most = read_values(selection.sum((2, 3)).max())
    return selection.shape[-1] ** 2 if most is None else most


def _list_tiles(selection: Tensor, most: int) -> tuple[Tensor, Tensor, Tensor]:
    """`most` slots a head: the query block and key block of each, counted over all heads, and whether it is used."""
    blocks, by_head = selection.shape[-1], selection.flatten(2).flatten(0, 1)
    pairs = by_head.to(torch.uint8).argsort(dim=1, descending=True, stable=True)[:, :most]
    start = blocks * torch.arange(by_head.shape[0], device=pairs.device)[:, None]
    return (start + pairs // blocks).flatten(), (start + pairs % blocks).flatten(), by_head.gather(1, pairs).flatten()
