"""What the ranks exchange when each owns some of a classifier's labels and some of the batch's rows."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import pad

Exchange = Callable[[Tensor], Tensor]


def label_ranges(num_labels: int, ranks: int) -> list[range]:
    return [range(num_labels * rank // ranks, num_labels * (rank + 1) // ranks) for rank in range(ranks)]


def gather(tensor: Tensor, group: dist.ProcessGroup, counts: list[int] | None = None) -> list[Tensor]:
    """Every rank's tensor. `counts` are their lengths, if those differ."""
    if counts is not None:
        longest = pad(tensor, (0, 0) * (tensor.dim() - 1) + (0, max(counts) - len(tensor)))
        return [part[:count] for part, count in zip(gather(longest, group), counts, strict=True)]
    parts = [tensor.new_empty(tensor.shape) for _ in range(group.size())]
    dist.all_gather(parts, tensor.contiguous(), group=group)
    return parts


class _Linear(torch.autograd.Function):
    """An exchange, with the one that carries its gradient back."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, forward: Exchange, backward: Exchange) -> Tensor:
        ctx.carry_back = backward
        return forward(tensor)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.carry_back(grad), None, None


class Batch:
    """One call's rows on all ranks, in rank order. Without a group, they are this process's rows."""

    def __init__(self, group: dist.ProcessGroup | None, hidden: Tensor, most: int, equal: bool) -> None:
        self.group, self.most = group, most
        if group is None:
            return
        self.counts = [len(hidden)] * group.size()
        if not equal:  # This waits for the device.
            shapes = torch.stack(gather(torch.tensor([len(hidden), most], device=hidden.device), group))
            self.counts, mosts = shapes.T.tolist()
            self.most = max(mosts)
        first = sum(self.counts[: group.rank()])
        self.own = slice(first, first + len(hidden))

    def all_rows(self, rows: Tensor) -> Tensor:
        return self._exchange(rows, self._gather, self._sum_own)

    def all_positives(self, positives: Tensor) -> Tensor:
        if self.group is None:
            return positives
        return self._gather(pad(positives.long(), (0, self.most - positives.shape[1]), value=-1))

    def own_sums(self, rows: Tensor) -> Tensor:
        """This rank's rows of the sum over the ranks."""
        return self._exchange(rows, self._sum_own, self._gather)

    def total(self, loss: Tensor) -> Tensor:
        """The sum over the ranks. All of them differentiate that one number, so its gradient needs no exchange."""
        return self._exchange(loss, self._sum, lambda grad: grad)

    def own_candidates(self, candidates: Tensor) -> Tensor:
        """This rank's rows, with the columns of all ranks side by side."""
        if self.group is None:
            return candidates
        return torch.cat([part[self.own] for part in gather(candidates, self.group)], dim=1)

    def _exchange(self, tensor: Tensor, forward: Exchange, backward: Exchange) -> Tensor:
        result: Tensor = tensor if self.group is None else _Linear.apply(tensor, forward, backward)
        return result

    def _gather(self, rows: Tensor) -> Tensor:
        assert self.group is not None
        return torch.cat(gather(rows, self.group, self.counts))

    def _sum(self, tensor: Tensor) -> Tensor:
        wide = torch.promote_types(tensor.dtype, torch.float32)
        total = tensor.to(wide, copy=True, memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=self.group)
        return total.to(tensor.dtype)

    def _sum_own(self, rows: Tensor) -> Tensor:
        return self._sum(rows)[self.own].clone()
