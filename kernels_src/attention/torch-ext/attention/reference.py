"""The ops in plain PyTorch, which stores every score."""

import math

import torch
from torch import Tensor

from ._runtime import without_autocast
from .scores import Scores, visible


def attend(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, scores: Scores) -> Tensor:
    (batch, queries, heads, _), keys, dtype = q.shape, k.shape[1], q.dtype
    with without_autocast(q):
        q, k, v = (x.transpose(1, 2).to(torch.promote_types(dtype, torch.float32)) for x in (q, k, v))
        k, v = (x.repeat_interleave(heads // x.shape[1], dim=1) for x in (k, v))
        seen = visible(scores, torch.arange(keys - queries, keys, device=q.device), 0, keys)
        logits = torch.where(seen[:, None], q @ k.mT * scores.scale, -math.inf)

        sinks = q.new_full((heads,), -math.inf) if sinks is None else sinks.to(q.dtype)
        sinks = torch.where(seen.any(-1)[:, None], sinks[:, None], 0)  # Any will do where there is no key.
        logits = torch.cat([logits, sinks.expand(batch, heads, queries)[..., None]], -1)
        return (logits.softmax(-1)[..., :-1] @ v).transpose(1, 2).to(dtype).contiguous()


def decode(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    keys: Tensor,
    values: Tensor,
    position: Tensor,
    sinks: Tensor | None,
    key_mask: Tensor | None,
    scale: float,
) -> Tensor:
    capacity = keys.shape[2]
    slot = (position % capacity)[None]
    for cache, new in ((keys, k), (values, v)):
        if new is not None:
            cache.index_copy_(2, slot, torch.where(position < 0, cache.index_select(2, slot), new[:, :, None]))
    seen = (torch.arange(capacity, device=q.device) <= position).expand(len(q), -1)
    seen = seen if key_mask is None else seen & key_mask
    keys, values = (torch.where(seen[:, None, :, None], cache, 0).transpose(1, 2) for cache in (keys, values))
    return attend(q[:, None], keys, values, sinks, Scores(seen, None, capacity, None, scale))[:, 0]
