"""A classifier head for millions of labels, of which each row has a few."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import pad

from hub_kernels import ops
from hub_kernels.plain import is_hooked

from . import xmc_refusals as refusals
from ._missing import reset_if_missing, start_at
from .xmc_shards import Batch, gather, label_ranges

_LOGITS_AT_ONCE = 2**24  # in `predict`
_GROUP = 128  # of labels, which `predict` rules out together
_LABEL_STEP = 256  # a chunk of labels is a whole number of the kernels' tiles


class Prediction(NamedTuple):
    """Both are [rows, k], with the likeliest label first."""

    probabilities: Tensor
    labels: Tensor


class XmcHead(nn.Module):
    """A linear layer with a sigmoid for each label, trained on binary cross-entropy. Its logits are never held whole.

    Args:
        hidden_size: the width of the encoder's pooled output.
        num_labels: of the whole classifier.
        bias: whether each label has a bias. It is made in fp32, and starts at the logit of one label in `num_labels`.
        process_group: shards the labels over its ranks. Each then passes its own rows, and all make the same calls.
        equal_batches: promises that all ranks pass the same shapes, which spares each call a wait for the device.
    """

    _version = 1  # of the state dict
    bias: nn.Parameter | None
    steps: Tensor  # how many steps `train_step` has taken; it seeds the stochastic rounding

    def __init__(
        self,
        hidden_size: int,
        num_labels: int,
        *,
        bias: bool = True,
        process_group: dist.ProcessGroup | None = None,
        equal_batches: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        rank, ranks = (0, 1) if process_group is None else (process_group.rank(), process_group.size())
        if hidden_size < 1 or not ranks <= num_labels <= 2**30:
            raise ValueError(
                f"expected a positive hidden_size and from {ranks} to 2^30 labels, got {hidden_size} and {num_labels}"
            )
        self.hidden_size, self.num_labels = hidden_size, num_labels
        self.process_group, self.equal_batches = process_group, equal_batches
        self.labels = label_ranges(num_labels, ranks)[rank]
        self.weight = nn.Parameter(torch.empty(len(self.labels), hidden_size, device=device, dtype=dtype))
        biases = nn.Parameter(torch.empty(len(self.labels), device=device, dtype=self._wide_dtype)) if bias else None
        self.register_parameter("bias", biases)
        self.register_buffer("steps", torch.empty((), device=device, dtype=torch.int64))
        self.reset_parameters()
        reset_if_missing(self)

    def reset_parameters(self) -> None:
        """The loss is convex in these, so they need no random start, and every sharding starts alike."""
        start_at(self.weight, 0)
        start_at(self.steps, 0)
        if self.bias is not None:
            start_at(self.bias, -math.log(self.num_labels))

    def forward(
        self, hidden: Tensor, positives: Tensor, *, reduction: str = "sum", _instead: Callable[..., Any] | None = None
    ) -> Tensor:
        """The loss, for any optimizer: `ops.linear_bce` of [rows, hidden_size] and [rows, most] ids padded with -1.

        If the head is sharded, "sum" and "mean" cover all ranks' rows, and "none" gives this rank's.
        """
        if _instead is not None:  # `predict` or `train_step`, inside the module's hooks
            return _instead(hidden, positives)
        batch = self._batch(hidden, positives)
        x, ids = batch.all_rows(hidden.to(self.weight.dtype)), batch.all_positives(positives)
        loss = ops.linear_bce(x, self.weight, ids, self.bias, reduction=reduction, **self._shard)
        return batch.own_sums(loss) if reduction == "none" else batch.total(loss)

    @torch.compiler.disable
    def train_step(
        self,
        hidden: Tensor,
        positives: Tensor,
        *,
        lr: float | Tensor,
        weight_decay: float = 0.0,
        reduction: str = "sum",
    ) -> Tensor:
        """Update the head by SGD with no gradient stored, run the encoder's backward pass, and return the loss.

        Step the encoder's optimizer next. The loss is from before the update, and has no backward pass left. A
        step that is not finite leaves the head as it was, and its loss is NaN.
        """
        refusals.refuse_replicas(self, self.process_group)
        step = partial(self._step, lr=lr, weight_decay=weight_decay, reduction=reduction)
        return refusals.step_inside_hooks(self, step, hidden, positives) if is_hooked(self) else step(hidden, positives)

    def _step(
        self, hidden: Tensor, positives: Tensor, lr: float | Tensor, weight_decay: float, reduction: str
    ) -> Tensor:
        witness = refusals.witness_of(hidden) if isinstance(hidden, Tensor) else None
        refusals.refuse_accumulation(self, witness)
        if not all(parameter.requires_grad for parameter in self.parameters()):
            raise RuntimeError("train_step would update a frozen parameter of the head; unfreeze it, or use `forward`")
        batch = self._batch(hidden, positives)
        if self.process_group is not None and isinstance(lr, Tensor) and lr.device == hidden.device:
            lr = lr + batch.total(0 * lr.detach())  # If it is not finite on one rank, none takes the step.
        loss, grad = ops.linear_bce_step(
            batch.all_rows(hidden.detach().to(self.weight.dtype)),
            self.weight,
            batch.all_positives(positives),
            self.bias,
            lr=lr,
            weight_decay=weight_decay,
            reduction=reduction,
            seed=self.steps,
            input_grad=hidden.requires_grad,
            **self._shard,
        )
        loss = batch.total(loss)
        self.steps.add_(loss < math.inf)
        if grad is not None:
            hidden.backward(batch.own_sums(grad).to(hidden.dtype))
            refusals.remember_gradient(self, witness)
        return refusals.spent(loss)

    @torch.no_grad()
    def predict(self, hidden: Tensor, k: int = 5, *, chunk_size: int | None = None) -> Prediction:
        """Each row's `k` likeliest labels, ranked by their fp32 logits. `chunk_size` labels are scored at a time."""
        if not 1 <= k <= self.num_labels:
            raise ValueError(f"expected k from 1 to the {self.num_labels} labels, got {k}")
        if chunk_size is not None and chunk_size < 1:
            raise ValueError(f"expected a chunk_size of at least 1, got {chunk_size}; or leave it out")
        if is_hooked(self, backward=False):
            return self(hidden, None, _instead=lambda hidden, _: self._predict(hidden, k, chunk_size))
        return self._predict(hidden, k, chunk_size)

    def _predict(self, hidden: Tensor, k: int, chunk_size: int | None) -> Prediction:
        batch = self._batch(hidden)
        x = batch.all_rows(hidden.to(self.weight.dtype))
        chunk_size = chunk_size or (_LOGITS_AT_ONCE // max(len(x), 1) // _LABEL_STEP + 1) * _LABEL_STEP

        best = x.new_empty(len(x), 0, dtype=self._wide_dtype), x.new_empty(len(x), 0, dtype=torch.int64)
        for first in range(0, len(self.weight), chunk_size):
            found = self._best_of(x, slice(first, first + chunk_size), k)
            best = _top(torch.cat((best[0], found[0]), dim=1), torch.cat((best[1], found[1]), dim=1), k)
        if self.process_group is not None:
            missing = (0, k - best[0].shape[1])  # a shard may have fewer than k labels
            logits, labels = pad(best[0], missing, value=-math.inf), pad(best[1], missing, value=-1)
            best = _top(batch.own_candidates(logits), batch.own_candidates(labels), k)
        return Prediction(best[0].sigmoid(), best[1])

    def full_state_dict(self) -> dict[str, Tensor]:
        """The state of the whole classifier, on the CPU. All ranks must call it. A head of any sharding loads it."""
        state = {"steps": self.steps.to("cpu", copy=True)}
        for name, parameter in self.named_parameters():
            parts = [parameter.detach()]
            if self.process_group is not None:
                counts = [len(labels) for labels in label_ranges(self.num_labels, self.process_group.size())]
                parts = gather(parts[0], self.process_group, counts)
            state[name] = torch.cat([part.cpu() for part in parts])
        return state

    def extra_repr(self) -> str:
        shard = "" if self.process_group is None else f", labels={self.labels}"
        return f"hidden_size={self.hidden_size}, num_labels={self.num_labels}, bias={self.bias is not None}{shard}"

    @property
    def _wide_dtype(self) -> torch.dtype:
        return torch.promote_types(self.weight.dtype, torch.float32)

    @property
    def _shard(self) -> dict[str, Any]:
        return {"first_label": self.labels.start, "num_labels": self.num_labels}

    def _best_of(self, x: Tensor, labels: slice, k: int) -> tuple[Tensor, Tensor]:
        logits = ops.gemm(x, self.weight[labels].T, out_dtype=self._wide_dtype)
        if self.bias is not None:
            logits += self.bias[labels]
        values, places = _top_of_many(logits, k)
        return values, places + (self.labels.start + labels.start)

    def _batch(self, hidden: Tensor, *positives: Tensor) -> Batch:
        """Checks what an exchange or a cast would hide from the ops."""
        advice = "pool the encoder's output first, for instance as output.last_hidden_state[:, 0]"
        if not isinstance(hidden, Tensor) or not hidden.is_floating_point():
            raise TypeError(f"expected hidden as a floating-point tensor, got {_describe(hidden)}; {advice}")
        if hidden.shape[1:] != (self.hidden_size,):
            raise ValueError(f"expected hidden of shape [rows, {self.hidden_size}], got {_describe(hidden)}; {advice}")
        for ids in positives:
            advice = "list each row's labels, and pad with -1"
            if not isinstance(ids, Tensor) or ids.is_floating_point() or not ids.dtype.is_signed:
                raise TypeError(f"expected positives as a tensor of signed integers, got {_describe(ids)}; {advice}")
            if ids.shape[:-1] != hidden.shape[:1]:
                raise ValueError(f"expected positives of shape [{len(hidden)}, most], got {_describe(ids)}; {advice}")
        if self.process_group is not None and not torch.compiler.is_compiling():
            refusals.refuse_data_parallel(self)
        return Batch(self.process_group, hidden, positives[0].shape[1] if positives else 0, self.equal_batches)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if len(self.labels) < self.num_labels:
            destination[prefix + "first_label"] = torch.tensor(self.labels.start)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Takes this rank's shard, or a whole classifier, which may be an nn.Linear."""
        first = int(state.pop(prefix + "first_label", self.labels.start))
        if first != self.labels.start:
            raise ValueError(
                f"expected the shard from label {self.labels.start} on, got the one from {first} on; "
                "load each rank's own state, or save full_state_dict()"
            )
        for key in (prefix + "weight", prefix + "bias"):
            if key in state and len(self.labels) < len(state[key]) == self.num_labels:
                state[key] = state[key][self.labels.start : self.labels.stop]
        if prefix + "weight" in state:
            state.setdefault(prefix + "steps", state[prefix + "weight"].new_zeros((), dtype=torch.int64))
        super()._load_from_state_dict(state, prefix, *rest)


def _top(logits: Tensor, labels: Tensor, k: int) -> tuple[Tensor, Tensor]:
    values, places = logits.topk(min(k, logits.shape[1]))
    return values, labels.gather(1, places)


def _top_of_many(logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The values and places of `topk`, from one cheap pass: they lie in the k groups with the highest peaks."""
    groups, rest = divmod(logits.shape[1], _GROUP)
    if groups < 8 * k:
        values, places = logits.topk(min(k, logits.shape[1]))
        return values, places
    peaks = logits[:, : groups * _GROUP].unflatten(1, (groups, _GROUP)).amax(2)
    offsets = torch.arange(_GROUP, device=logits.device)
    places = torch.add(offsets, peaks.topk(k, sorted=False).indices[..., None], alpha=_GROUP).flatten(1)
    if rest:
        places = torch.cat((places, (groups * _GROUP + offsets[:rest]).expand(len(logits), rest)), dim=1)
    return _top(logits.gather(1, places), places, k)


def _describe(value: object) -> str:
    return f"{list(value.shape)} in {value.dtype}" if isinstance(value, Tensor) else type(value).__name__
