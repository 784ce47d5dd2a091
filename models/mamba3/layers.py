"""The modules of one Mamba-3 layer. Parameters have the names that they have in the authors' checkpoints."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import initialization as init
from transformers.modeling_layers import GradientCheckpointingLayer

from hub_kernels import ops
from hub_kernels.integrations.calls import native_for
from hub_kernels.integrations.ssm.step_sizes import fused_step_sizes
from hub_kernels.plain import is_plain_module, is_plain_tensor

from .._checks import check_signal
from .._missing import reset_if_missing
from .cache import Mamba3CacheLayer
from .config import Mamba3Config
from .sequences import in_order, in_place_again

_EPSILON = 1e-5  # as in the scan's own norm


def _rowwise_for(layer: Any, x: Tensor) -> Any:
    """The kernel for a norm. Torch's ops run instead for a compiler, in float64, or if it is locked to version 1.0."""
    return native_for(layer, x) if is_plain_tensor(layer.weight) else None


def _wide_step(layer: Any, residual: Tensor, branch: Tensor | None, norm: Any = None) -> Any:
    """In inference, one launch adds a branch to a residual stream in float32 and normalises the sum. Otherwise None."""
    if torch.is_grad_enabled() or residual.dtype != torch.float32 or (rowwise := native_for(layer, residual)) is None:
        return None
    if norm is None:
        return rowwise.wide_residual(residual, branch, None)
    is_plain = norm.eps is not None and is_plain_tensor(norm.weight)
    return rowwise.wide_residual(residual, branch, norm.weight, norm.eps) if is_plain else None


class Mamba3RMSNorm(nn.RMSNorm):
    """Returns the dtype of its weight, so it also takes a residual stream in float32."""

    def __init__(self, width: int) -> None:
        super().__init__(width, eps=_EPSILON)

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight
        if weight.element_size() == 2 and (step := _wide_step(self, x, None, self)):
            return step[1]
        if weight.dtype == torch.float16 and x.dtype == torch.float32:  # x may be beyond the range of float16
            return self._normalise(x, weight.float()).half()
        return self._normalise(x.to(weight.dtype), weight)

    def _normalise(self, x: Tensor, weight: Tensor) -> Tensor:
        if self.eps is None or (rowwise := _rowwise_for(self, x)) is None:
            return F.rms_norm(x, self.normalized_shape, weight, self.eps)
        return rowwise.rms_norm(x, weight, self.eps)


class Mamba3HeadRMSNorm(nn.Module):
    """Normalises each head of [..., heads * head_dim]. The scan does that itself while this module is plain."""

    def __init__(self, heads: int, head_dim: int) -> None:
        super().__init__()
        self.head_dim = head_dim
        self.weight = nn.Parameter(torch.ones(heads * head_dim))

    def forward(self, x: Tensor) -> Tensor:
        if (rowwise := _rowwise_for(self, x)) is not None:
            return rowwise.rms_norm(x, self.weight, _EPSILON, groups=x.shape[-1] // self.head_dim)
        heads = x.unflatten(-1, (-1, self.head_dim)).to(torch.promote_types(x.dtype, torch.float32))
        return (F.rms_norm(heads, (self.head_dim,), eps=_EPSILON).flatten(-2) * self.weight).to(x.dtype)


class Mamba3Mixer(nn.Module):
    """Mixes tokens: one projection, the selective scan, and a projection back."""

    def __init__(self, config: Mamba3Config) -> None:
        super().__init__()
        config.check()
        self.config = config
        self.hidden_size, self.heads, self.head_dim = config.hidden_size, config.num_heads, config.head_dim
        self.key_shape = (config.rank, config.n_groups, config.state_size)
        self.decay_activation, self.decay_floor = config.decay_activation, config.decay_floor
        self.pairing = "split" if config.is_mimo else "adjacent"
        inner, keys = self.heads * self.head_dim, math.prod(self.key_shape)
        self.widths = (inner, inner, keys, keys, self.heads, self.heads, self.heads, config.num_angles)

        def per_head(*shape: int) -> nn.Parameter:
            """In float32 even in a 16-bit model, which would round small updates away."""
            dtype = torch.promote_types(torch.get_default_dtype(), torch.float32)
            return nn.Parameter(torch.empty(self.heads, *shape, dtype=dtype))

        self.in_proj = nn.Linear(self.hidden_size, sum(self.widths), bias=False)
        self.dt_bias, self.D = per_head(), per_head()
        self.B_bias, self.C_bias = (per_head(config.rank, config.state_size) for _ in "BC")
        self.B_norm, self.C_norm = (Mamba3RMSNorm(config.state_size) for _ in "BC")
        self.mimo_x, self.mimo_z, self.mimo_o = (
            per_head(config.rank, self.head_dim) if config.is_mimo else None for _ in "xzo"
        )
        self.norm = Mamba3HeadRMSNorm(self.heads, self.head_dim) if config.output_norm else None
        self.out_proj = nn.Linear(inner, self.hidden_size, bias=False)
        self.reset_parameters()
        reset_if_missing(self)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """The mixer's own parameters, but for those that `from_pretrained` has loaded."""
        config = self.config
        low, high = math.log(config.time_step_min), math.log(config.time_step_max)
        dt = torch.empty_like(self.dt_bias).uniform_(low, high).exp().clamp_min(config.time_step_floor)
        init.copy_(self.dt_bias, dt + torch.log(-torch.expm1(-dt)))  # the inverse of softplus
        for weight in (self.D, self.B_bias, self.C_bias, self.mimo_z):
            if weight is not None:
                init.ones_(weight)
        for weight in (self.mimo_x, self.mimo_o):
            if weight is not None:
                init.constant_(weight, 1 / config.rank)

    def forward(
        self,
        hidden_states: Tensor,
        *,
        cache: Mamba3CacheLayer | None = None,
        cu_seqlens: Tensor | None = None,
        order: Tensor | None = None,
    ) -> Tensor:
        """From [batch, length, hidden_size] to the same.

        Args:
            cache: holds the state to go on from, and gets the one after the last token.
            cu_seqlens: the boundaries of packed sequences, as `ops.mimo_scan` takes them.
            order: [batch, length], the position from which the scan takes each one. `cu_seqlens` counts in this order.
        """
        check_signal("hidden_states", hidden_states, ("batch", "length"), self.hidden_size)
        projected = self.in_proj(hidden_states)
        if cache is not None:
            cache.thaw()
        if self.norm is not None and not is_plain_module(self.norm, Mamba3HeadRMSNorm):
            return self.out_proj(self._scan_then_norm(self.norm, projected, cache, cu_seqlens, order))
        norm_w = None if self.norm is None else self.norm.weight.view(self.heads, self.head_dim)
        steps = projected.shape[1] == 1 and cu_seqlens is None and not torch.is_grad_enabled()
        if cache is not None and steps and cache.is_writable():
            y = ops.mimo_step(**self._operands(projected[:, 0]), norm_w=norm_w, state=cache.state or ())[:, None]
        else:
            y = _scan(self._operands(projected, order) | {"norm_w": norm_w}, cache, cu_seqlens)
        return self.out_proj(in_place_again(y.flatten(-2), order))

    def _scan_then_norm(
        self,
        norm: nn.Module,
        projected: Tensor,
        cache: Mamba3CacheLayer | None,
        cu_seqlens: Tensor | None,
        order: Tensor | None,
    ) -> Tensor:
        """Calls the norm, on [batch, length, rank, width]. A scan returns the sum of its ranks, so each takes one."""
        operands: dict[str, Any] = self._operands(projected, order) | {"z": None, "w_z": None}
        state, rank = None if cache is None else cache.state, self.key_shape[0]
        alone = torch.eye(rank, device=projected.device)[:, None, :, None].expand(-1, self.heads, -1, self.head_dim)
        ranks = [ops.mimo_scan(**operands | {"w_o": one}, state=state, cu_seqlens=cu_seqlens) for one in alone[:-1]]
        ranks.append(_scan(operands | {"w_o": alone[-1]}, cache, cu_seqlens))
        y = norm(in_place_again(torch.stack(ranks, 2).flatten(-2), order))
        z = projected[..., None, : y.shape[-1]]
        if self.mimo_z is not None and self.mimo_o is not None:
            z, y = z * self.mimo_z.transpose(0, 1).flatten(1), y * self.mimo_o.transpose(0, 1).flatten(1)
        return (y * F.silu(z)).sum(2).to(ranks[0].dtype)

    def _operands(self, projected: Tensor, order: Tensor | None = None) -> dict[str, Any]:
        """The scan reads x, z, trap and omega where the projection left them."""
        z, x, b, c, delta, a, trap, omega = projected.split(self.widths, -1)
        b, c = self.B_norm(b.unflatten(-1, self.key_shape)), self.C_norm(c.unflatten(-1, self.key_shape))
        if order is not None:
            z, x, _, _, delta, a, trap, omega = in_order(projected, order).split(self.widths, -1)
            b, c = in_order(b, order), in_order(c, order)
        dt, log_decay = self._step_sizes(delta, a)
        return {
            "x": x.unflatten(-1, (self.heads, self.head_dim)),
            "z": z.unflatten(-1, (self.heads, self.head_dim)),
            "b": b.to(x.dtype),
            "c": c.to(x.dtype),
            "dt": dt,
            "log_decay": log_decay,
            "trap": trap,
            "omega": omega.unsqueeze(-2).expand(*trap.shape, -1),
            "b_bias": self.B_bias,
            "c_bias": self.C_bias,
            "w_x": self.mimo_x,
            "w_z": self.mimo_z,
            "w_o": self.mimo_o,
            "skip": self.D,
            "pairing": self.pairing,
        }

    def _step_sizes(self, delta: Tensor, a: Tensor) -> tuple[Tensor, Tensor]:
        if delta.ndim == 2 and (
            sizes := fused_step_sizes(delta, self.dt_bias, a, self.decay_activation, self.decay_floor)
        ):
            return sizes
        precision = torch.promote_types(delta.dtype, torch.float32)
        dt = F.softplus(delta + self.dt_bias.to(precision))
        return dt, self._negative_rate(a.to(precision)).clamp_max(-self.decay_floor) * dt

    def _negative_rate(self, a: Tensor) -> Tensor:
        if self.decay_activation == "softplus":
            return -F.softplus(a)
        # A choice between 1 + a and 1 / (1 - a) would have a gradient of NaN at a = 1.
        below = a.clamp_max(0)
        return (below - a) + (below - 1).reciprocal()


def _scan(operands: dict[str, Any], cache: Mamba3CacheLayer | None, cu_seqlens: Tensor | None) -> Tensor:
    if cache is None:
        return ops.mimo_scan(**operands, cu_seqlens=cu_seqlens)
    y, last = ops.mimo_scan(**operands, state=cache.state, cu_seqlens=cu_seqlens, return_state=True)
    cache.store(last)
    return y


class Mamba3MLP(nn.Module):
    def __init__(self, config: Mamba3Config) -> None:
        super().__init__()
        self.fc1 = nn.Linear(config.hidden_size, 2 * config.intermediate_size, bias=False)
        self.fc2 = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)

    def forward(self, hidden_states: Tensor) -> Tensor:
        values, gate = self.fc1(hidden_states).chunk(2, -1)
        rowwise = native_for(self, gate)
        return self.fc2(values * F.silu(gate) if rowwise is None else rowwise.gated_activation(gate, values))


class Mamba3Block(GradientCheckpointingLayer):
    """Adds the mixer's and then the MLP's result to the residual stream."""

    def __init__(self, config: Mamba3Config) -> None:
        super().__init__()
        self.norm = Mamba3RMSNorm(config.hidden_size)
        self.mixer = Mamba3Mixer(config)
        self.norm2 = Mamba3RMSNorm(config.hidden_size) if config.intermediate_size else None
        self.mlp = Mamba3MLP(config) if config.intermediate_size else None

    def forward(
        self,
        hidden_states: Tensor,
        *,
        cache: Mamba3CacheLayer | None = None,
        cu_seqlens: Tensor | None = None,
        order: Tensor | None = None,
    ) -> Tensor:
        mixed = self.mixer(self.norm(hidden_states), cache=cache, cu_seqlens=cu_seqlens, order=order)
        if self.mlp is None or self.norm2 is None:
            return self._add(hidden_states, mixed)
        normed, hidden_states = _add_and_normalise(self.norm2, mixed, hidden_states)
        return self._add(hidden_states, self.mlp(normed))

    def _add(self, residual: Tensor, branch: Tensor) -> Tensor:
        step = branch.dtype != residual.dtype and _wide_step(self.norm, residual, branch)
        return step[0] if step else residual + branch


def _add_and_normalise(norm: Any, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    """The norm of the sum, and the sum."""
    is_plain = is_plain_module(norm, Mamba3RMSNorm)
    if is_plain and x.dtype != residual.dtype and (step := _wide_step(norm, residual, x, norm)):
        return step[1], step[0]
    fuses = is_plain and x.dtype == residual.dtype == norm.weight.dtype
    if fuses and norm.eps is not None and (rowwise := native_for(norm, x)) is not None:
        return rowwise.add_rms_norm(x, residual, norm.weight, norm.eps)
    total = residual + x
    return norm(total), total
