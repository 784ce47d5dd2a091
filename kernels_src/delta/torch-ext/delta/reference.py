"""The gated delta rule in plain PyTorch, chunk by chunk, for any device and dtype."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ._runtime import without_autocast

NORM_EPSILON = 1e-6  # kNormEpsilon in delta.h


def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor | None,
    cu_seqlens: Tensor | None,
    normalize_qk: bool,
    scale: float,
) -> tuple[Tensor, Tensor]:
    """y and the last states."""
    dtype, (batch, length, heads, width) = torch.promote_types(v.dtype, torch.float32), v.shape
    size = max(1, min(length, 64 if g.dim() == 3 else 16))  # of a chunk, which holds the decays of all its pairs
    if state is None:
        sequences = batch if cu_seqlens is None else cu_seqlens.shape[0] - 1
        state = v.new_zeros(sequences, heads, q.shape[3], width, dtype=dtype)
    given = [one.to(dtype) for one in (q, k, v, g if g.dim() == 4 else g[..., None], beta[..., None])]
    with without_autocast(v):
        if cu_seqlens is None:
            count = max(1, -(-length // size))
            chunks = [F.pad(one, (0, 0, 0, 0, 0, count * size - length)).unflatten(1, (count, size)) for one in given]
            y, states = _sweep(chunks, state.to(dtype), None, normalize_qk, scale)
            return y[:, :length].to(v.dtype).contiguous(), states[-1]
        y, last = _packed(given, state.to(dtype), cu_seqlens, size, normalize_qk, scale)
        return y.to(v.dtype), last


def _packed(
    given: list[Tensor], state: Tensor, cu_seqlens: Tensor, size: int, normalize_qk: bool, scale: float
) -> tuple[Tensor, Tensor]:
    """Each sequence gets chunks of its own, and at least one. Only their greatest possible number is known here."""
    length, sequences = given[0].shape[1], state.shape[0]
    bounds, count = cu_seqlens.long().clamp(0, length), length // size + sequences
    own = ((bounds.diff() + size - 1) // size).clamp_min(1)
    firsts = F.pad(own.cumsum(0), (1, 0))
    chunk, token = torch.arange(count, device=bounds.device), torch.arange(length, device=bounds.device)

    owner = (chunk[:, None] >= firsts[1:-1]).sum(1)
    sources = (bounds[owner] + (chunk - firsts[owner]) * size)[:, None] + torch.arange(size, device=bounds.device)
    sources = sources.where(sources < bounds[owner + 1, None], length)  # where a token of zeros is put
    chunks = [F.pad(one, (0, 0, 0, 0, 0, 1))[:, sources] for one in given]
    y, states = _sweep(chunks, state[:1], (chunk == firsts[owner], state[owner]), normalize_qk, scale)

    owner = (token[:, None] >= bounds[1:-1]).sum(1)
    places = (firsts[owner] * size + token - bounds[owner]).clamp(0, count * size - 1)
    is_used = (token >= bounds[0]) & (token < bounds[-1])
    return y[:, places].where(is_used[:, None, None], 0), torch.cat(states)[(firsts[1:] - 1).clamp_max(count - 1)]


def _sweep(
    chunks: list[Tensor], state: Tensor, restarts: tuple[Tensor, Tensor] | None, normalize_qk: bool, scale: float
) -> tuple[Tensor, list[Tensor]]:
    """Takes operands [B, chunks, tokens, heads, any], and returns y and the state after each chunk.

    `restarts` says for each chunk whether it begins a sequence, and from which state.
    """
    q, k, v, g, beta = (one.transpose(2, 3) for one in chunks)
    if normalize_qk:
        q, k = (one * (one.square().sum(-1, keepdim=True) + NORM_EPSILON).rsqrt() for one in (q, k))
    q, k = (one.repeat_interleave(v.shape[2] // one.shape[2], 2) for one in (q * scale, k))

    # A difference of two running sums would lose a weak decay that follows a strong one.
    index = torch.arange(g.shape[3], device=g.device)
    between = g[..., None, :].where((index[:, None] > index)[..., None], 0).cumsum(3).exp()
    since_start, until_end = g.cumsum(3).exp(), between[..., -1, :, :]

    def with_earlier_keys(x: Tensor) -> Tensor:
        if g.shape[-1] == 1:
            return (x @ k.mT) * between[..., 0]
        return (x[..., None, :] * k[..., None, :, :] * between).sum(-1)

    scores, overlaps = with_earlier_keys(q).tril(), (beta * with_earlier_keys(k)).tril(-1)
    identity = torch.eye(g.shape[3], dtype=g.dtype, device=g.device)
    mix = torch.linalg.solve_triangular(identity + overlaps, identity.expand_as(overlaps), upper=False) * beta.mT
    terms = (mix @ v, mix @ (k * since_start), q * since_start, scores, (k * until_end).mT, since_start[..., -1:, :].mT)

    results, states = [], []
    by_chunk = zip(*(one.unbind(1) for one in terms), strict=True)
    for at, (values, reads, queries, score, writes, decay) in enumerate(by_chunk):
        if restarts is not None:
            state = torch.where(restarts[0][at], restarts[1][at], state)
        updates = values - reads @ state
        results.append((queries @ state + score @ updates).transpose(1, 2))
        state = decay * state + writes @ updates
        states.append(state)
    return torch.cat(results, 1), states
