"""The modules of one Mamba-3 layer. Parameters have the names that they have in the authors' checkpoints."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import initialization as init
from transformers.modeling_layers import GradientCheckpointingLayer

from hub_kernels import ops

from .._checks import check_signal
from .cache import Mamba3CacheLayer
from .config import Mamba3Config


class Mamba3RMSNorm(nn.RMSNorm):
    """Returns the dtype of its weight, so it also takes a residual stream in float32."""

    def __init__(self, width: int) -> None:
        super().__init__(width, eps=1e-5)  # as in the scan's own norm

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight
        if weight.dtype == torch.float16 and x.dtype == torch.float32:  # x may be beyond the range of float16
            return F.rms_norm(x, self.normalized_shape, weight.float(), self.eps).half()
        return F.rms_norm(x.to(weight.dtype), self.normalized_shape, weight, self.eps)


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
        self.norm = Mamba3RMSNorm(inner) if config.output_norm else None  # the scan applies its weight, head by head
        self.out_proj = nn.Linear(inner, self.hidden_size, bias=False)
        self.reset_parameters()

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
        self, hidden_states: Tensor, *, cache: Mamba3CacheLayer | None = None, cu_seqlens: Tensor | None = None
    ) -> Tensor:
        """From [batch, length, hidden_size] to the same.

        Args:
            cache: holds the state to go on from, and gets the one after the last token.
            cu_seqlens: the boundaries of packed sequences, as `ops.mimo_scan` takes them.
        """
        check_signal("hidden_states", hidden_states, ("batch", "length"), self.hidden_size)
        projected = self.in_proj(hidden_states)
        if cache is None:
            y = ops.mimo_scan(**self._operands(projected), cu_seqlens=cu_seqlens)
        elif projected.shape[1] == 1 and cu_seqlens is None and not torch.is_grad_enabled() and cache.is_writable():
            y = ops.mimo_step(**self._operands(projected[:, 0]), state=cache.state or ())[:, None]
        else:
            operands = self._operands(projected)
            y, last = ops.mimo_scan(**operands, state=cache.state, cu_seqlens=cu_seqlens, return_state=True)
            cache.store(last)
        return self.out_proj(y.flatten(-2))

    def _operands(self, projected: Tensor) -> dict[str, Any]:
        """The scan reads x, z, trap and omega where the projection left them."""
        z, x, b, c, delta, a, trap, omega = projected.split(self.widths, -1)
        precision = torch.promote_types(projected.dtype, torch.float32)
        dt = F.softplus(delta + self.dt_bias.to(precision))
        return {
            "x": x.unflatten(-1, (self.heads, self.head_dim)),
            "z": z.unflatten(-1, (self.heads, self.head_dim)),
            "b": self.B_norm(b.unflatten(-1, self.key_shape)).to(x.dtype),
            "c": self.C_norm(c.unflatten(-1, self.key_shape)).to(x.dtype),
            "dt": dt,
            "log_decay": self._negative_rate(a.to(precision)).clamp_max(-self.decay_floor) * dt,
            "trap": trap,
            "omega": omega.unsqueeze(-2).expand(*trap.shape, -1),
            "b_bias": self.B_bias,
            "c_bias": self.C_bias,
            "w_x": self.mimo_x,
            "w_z": self.mimo_z,
            "w_o": self.mimo_o,
            "skip": self.D,
            "norm_w": None if self.norm is None else self.norm.weight.view(self.heads, self.head_dim),
            "pairing": self.pairing,
        }

    def _negative_rate(self, a: Tensor) -> Tensor:
        if self.decay_activation == "softplus":
            return -F.softplus(a)
        # A choice between 1 + a and 1 / (1 - a) would have a gradient of NaN at a = 1.
        below = a.clamp_max(0)
        return (below - a) + (below - 1).reciprocal()


class Mamba3MLP(nn.Module):
    def __init__(self, config: Mamba3Config) -> None:
        super().__init__()
        self.fc1 = nn.Linear(config.hidden_size, 2 * config.intermediate_size, bias=False)
        self.fc2 = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)

    def forward(self, hidden_states: Tensor) -> Tensor:
        values, gate = self.fc1(hidden_states).chunk(2, -1)
        return self.fc2(values * F.silu(gate))


class Mamba3Block(GradientCheckpointingLayer):
    """Adds the mixer's and then the MLP's result to the residual stream."""

    def __init__(self, config: Mamba3Config) -> None:
        super().__init__()
        self.norm = Mamba3RMSNorm(config.hidden_size)
        self.mixer = Mamba3Mixer(config)
        self.norm2 = Mamba3RMSNorm(config.hidden_size) if config.intermediate_size else None
        self.mlp = Mamba3MLP(config) if config.intermediate_size else None

    def forward(
        self, hidden_states: Tensor, *, cache: Mamba3CacheLayer | None = None, cu_seqlens: Tensor | None = None
    ) -> Tensor:
        hidden_states = hidden_states + self.mixer(self.norm(hidden_states), cache=cache, cu_seqlens=cu_seqlens)
        if self.mlp is not None and self.norm2 is not None:
            hidden_states = hidden_states + self.mlp(self.norm2(hidden_states))
        return hidden_states
