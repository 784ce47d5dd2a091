"""Multi-resolution attention in float64, as one dense matrix over the tokens of a sample. It shares no code with the
kernel's package, and never touches padding."""

import math

import torch


def _sample(mask, *tensors):
    """The tokens' positions and blocks, their rows of each tensor, and the mean of each block."""
    positions = mask.nonzero()[:, 0]
    block = positions // 32
    member = (torch.arange(math.ceil(len(mask) / 32), device=mask.device)[:, None] == block).double()
    averaging = member / (member.sum(1, keepdim=True) + 1e-6)
    rows = [tensor[:, positions].double() for tensor in tensors]
    return positions, block, rows, [averaging @ one for one in rows]


def attention(q, k, v, mask, selection, scale, full):
    outputs = []
    for sample in range(len(q)):
        positions, block, (queries, keys, values), means = _sample(mask[sample], q[sample], k[sample], v[sample])
        mean_q, mean_k, mean_v = (mean[:, block] for mean in means)
        exact = selection[sample][:, block][:, :, block]
        fine = (scale * queries @ keys.mT).masked_fill(~exact, -math.inf)
        plain = exact.all(2, keepdim=True) if full else exact.any(2, keepdim=True)  # rows that are a softmax
        coarse = (scale * mean_q @ mean_k.mT).masked_fill(plain | (not full), -math.inf)
        lowest = fine.new_full((*fine.shape[:2], 1), -1e300)
        top = torch.cat([fine, coarse, lowest], 2).detach().amax(2, keepdim=True)
        # Each token of a block that is not selected stands in for itself with the block's means.
        fine, coarse = (fine - top).exp(), (coarse - top).exp() * ~exact
        rows = (fine @ values + coarse @ mean_v) / ((fine + coarse).sum(2, keepdim=True) + 1e-6 * ~plain)
        outputs.append(rows.new_zeros(q.shape[1:]).index_copy(1, positions, rows))
    return torch.stack(outputs)


def scores(q, k, mask, scale, first_n, diagonal_n):
    """[batch, heads, blocks, blocks], with -inf for a pair that can't be selected; and the largest logit's size."""
    by_sample, largest = [], 0.0
    for sample in range(len(q)):
        _, block, _, (mean_q, mean_k) = _sample(mask[sample], q[sample], k[sample])
        index = torch.arange(mean_q.shape[1], device=q.device)
        filled = torch.isin(index, block)
        logits = scale * mean_q @ mean_k.mT
        largest = max(largest, logits.abs().max().item())
        relative = logits - logits.masked_fill(~filled, -math.inf).amax(2, keepdim=True)
        by_sample.append(relative.masked_fill(~(filled[:, None] & filled), -math.inf))
    return torch.stack(by_sample) + bonuses(index, first_n, diagonal_n), largest


def bonuses(index, first_n, diagonal_n):
    a, b = torch.meshgrid(index, index, indexing="ij")
    near = (2 * (a - b).abs() <= diagonal_n) & (diagonal_n > 0)
    return 5000 * (near.double() + (a < first_n) + (b < first_n))
