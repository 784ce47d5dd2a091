"""The op in plain PyTorch, which stores every score."""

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
