"""The time-invariant MIMO layer."""

import math
from typing import Any, Self

import torch
from torch import Tensor, nn

from hub_kernels import ops

from ._checks import check_signal, check_sizes
from ._missing import reset_if_missing, start_at

# The last float32 below 1, which tanh alone would reach.
_LARGEST_POLE = 1 - 2.0**-24


class LtiSSM(nn.Module):
    """A real diagonal system for each head: s[t] = a * s[t - 1] + b @ u[t] and y[t] = s[t] @ c + u[t] @ d.

    Signals are [batch, steps, heads * channels]. `a` is a scaled tanh of the parameter `a_raw`, so no update can make
    the system unstable. At first, the states' time constants are log-uniform between 1 and `longest_memory` steps.
    """

    def __init__(
        self,
        heads: int,
        states: int,
        channels: int,
        *,
        longest_memory: int = 1000,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_sizes(heads=heads, states=states, channels=channels, longest_memory=longest_memory)
        self.heads, self.states, self.channels, self.longest_memory = heads, states, channels, longest_memory
        self.a_raw = nn.Parameter(torch.empty(heads, states, device=device, dtype=dtype))
        self.b = nn.Parameter(torch.empty(heads, states, channels, device=device, dtype=dtype))
        self.c = nn.Parameter(torch.empty_like(self.b))
        self.d = nn.Parameter(torch.empty(heads, channels, channels, device=device, dtype=dtype))
        self.reset_parameters()
        reset_if_missing(self)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        log_memory = torch.rand_like(self.a_raw, dtype=torch.float32) * math.log(self.longest_memory)
        start_at(self.a_raw, torch.exp(-torch.exp(-log_memory)).clamp_max(_LARGEST_POLE).atanh())
        # White noise of variance 1 then gives each state a variance of 1.
        start_at(self.b, torch.randn_like(self.b) * ((1 - self.a**2) / self.channels).sqrt()[..., None])
        start_at(self.c, torch.empty_like(self.c).normal_(std=self.states**-0.5))
        start_at(self.d, torch.eye(self.channels, device=self.d.device))

    @classmethod
    def from_matrices(cls, a: Tensor, b: Tensor, c: Tensor, d: Tensor) -> Self:
        """The layer with copies of these operands of `ops.lti_scan`, on the device and in the dtype of `a`."""
        if b.dim() != 3 or a.shape != b.shape[:2] or c.shape != b.shape or d.shape != (len(b), *b.shape[2:] * 2):
            raise ValueError(
                "expected a [heads, states], b and c [heads, states, channels] and d [heads, channels, channels], "
                f"got {', '.join(str(list(matrix.shape)) for matrix in (a, b, c, d))}"
            )
        if not (a.abs() <= 1).all():
            raise ValueError(f"expected a stable system, with |a| up to 1, got {a.abs().max()}; use ops.lti_scan")
        layer = cls(*b.shape, device=a.device, dtype=a.dtype)
        a_raw = (a.detach().cpu().double() / _LARGEST_POLE).clamp(-1, 1).atanh().clamp(-10, 10)
        layer.load_state_dict({"a_raw": a_raw, "b": b, "c": c, "d": d})
        return layer

    @property
    def a(self) -> Tensor:
        return _LARGEST_POLE * self.a_raw.to(torch.promote_types(self.a_raw.dtype, torch.float32)).tanh()

    def forward(self, u: Tensor, state: Tensor | None = None, *, return_state: bool = False) -> Any:
        """y of the shape of `u`, and with `return_state` also the last state, [heads, batch, states]."""
        check_signal("u", u, ("batch", "steps"), self.heads * self.channels)
        by_head = u.unflatten(-1, (self.heads, self.channels)).permute(1, 2, 0, 3)
        y, last = ops.lti_scan(by_head, self.a, self.b, self.c, self.d, state=state, return_state=True)
        y = y.permute(2, 0, 1, 3).flatten(2)
        return (y, last) if return_state else y

    def step(self, u: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """One step, for `u` of [batch, heads * channels]. Returns y and the next state."""
        check_signal("u", u, ("batch",), self.heads * self.channels)
        y, last = self(u[:, None], state, return_state=True)
        return y[:, 0], last

    def extra_repr(self) -> str:
        return f"heads={self.heads}, states={self.states}, channels={self.channels}"
