"""The S5 layer of Smith, Warrington and Linderman, "Simplified State Space Layers for Sequence Modeling" (2023)."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hub_kernels import ops

from ._checks import check_signal, check_sizes
from ._missing import reset_if_missing, start_at

_LARGEST_REAL_PART = -1e-4


class S5Layer(nn.Module):
    """One complex diagonal system over the whole width: s[t] = a * s[t - 1] + b @ u[t], y[t] = Re(C @ s[t]) + D * u[t].

    `a` and `b` discretise the poles `Lambda_re + i * Lambda_im` and `B`. The real parts are capped at -1e-4, so no
    update can make the system unstable. The parameters have the names and shapes of the authors' code.

    Args:
        width: the last axis of the signals, which are [batch, steps, width].
        states: the complex states that are stored.
        conj_sym: each state stands for a conjugate pair, which doubles its part of y.
        bidirectional: a second scan runs from the last step to the first, and `C` reads both.
        discretization: "zoh" (zero-order hold) or "bilinear".
        blocks: the initial poles are those of this many HiPPO-N matrices. It divides `states`.
        dt_min, dt_max: the initial steps are log-uniform between these.
    """

    def __init__(
        self,
        width: int,
        states: int,
        *,
        conj_sym: bool = True,
        bidirectional: bool = False,
        discretization: str = "zoh",
        blocks: int = 1,
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_sizes(width=width, states=states, blocks=blocks)
        if states % blocks:
            raise ValueError(f"expected a number of blocks that divides the {states} states, got {blocks}")
        if discretization not in ("zoh", "bilinear"):
            raise ValueError(f"expected discretization 'zoh' or 'bilinear', got {discretization!r}")
        if not 0 < dt_min <= dt_max < math.inf:
            raise ValueError(f"expected 0 < dt_min <= dt_max, got {dt_min} and {dt_max}")
        self.width, self.states, self.blocks, self.dt_min, self.dt_max = width, states, blocks, dt_min, dt_max
        self.conj_sym, self.bidirectional, self.discretization = conj_sym, bidirectional, discretization

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        self.Lambda_re, self.Lambda_im = parameter(states), parameter(states)
        self.B = parameter(states, width, 2)
        self.C = parameter(width, 2 * states if bidirectional else states, 2)
        self.D = parameter(width)
        self.log_step = parameter(states, 1)
        self.reset_parameters()
        reset_if_missing(self)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Random real maps into and out of HiPPO-N's state, expressed in its eigenvectors."""
        kept = self.states // self.blocks
        frequencies, vectors = _hippo_spectrum(2 * kept if self.conj_sym else kept)
        basis = torch.block_diag(*[vectors[:, :kept]] * self.blocks)
        into = torch.randn(len(basis), self.width, device="cpu") / math.sqrt(self.width)
        out_of = torch.randn(self.width, self.C.shape[1] // self.states, len(basis), device="cpu")
        start_at(self.Lambda_re, -0.5)
        start_at(self.Lambda_im, frequencies[:kept].repeat(self.blocks))
        start_at(self.B, torch.view_as_real(basis.mH @ into.to(basis.dtype)))
        start_at(self.C, torch.view_as_real(out_of.to(basis.dtype) @ basis).flatten(1, 2) / math.sqrt(len(basis)))
        start_at(self.D, torch.randn_like(self.D))
        start_at(self.log_step, torch.empty_like(self.log_step).uniform_(math.log(self.dt_min), math.log(self.dt_max)))

    def discretize(self, step_scale: float = 1.0) -> tuple[Tensor, Tensor]:
        """The complex `a` [states] and `b` [states, width], in single precision at least."""
        if not step_scale > 0:
            raise ValueError(f"expected a positive step_scale, got {step_scale}")
        precision = torch.promote_types(self.B.dtype, torch.float32)
        real = self.Lambda_re.to(precision).clamp_max(_LARGEST_REAL_PART)
        poles = torch.complex(real, self.Lambda_im.to(precision))
        step = step_scale * self.log_step[:, 0].to(precision).exp()
        scaled = poles * step
        if self.discretization == "zoh":
            a, gain = scaled.exp(), scaled.expm1() / poles
        else:
            a, gain = (2 + scaled) / (2 - scaled), 2 * step / (2 - scaled)
        return a, gain[:, None] * torch.complex(*self.B.to(precision).unbind(-1))

    def forward(
        self, u: Tensor, state: Tensor | None = None, *, return_state: bool = False, step_scale: float = 1.0
    ) -> Any:
        """y of the shape of `u`, and with `return_state` also the last state, complex [batch, states].

        `step_scale` multiplies the steps: 2 suits a signal that is sampled at half the rate of training.
        """
        check_signal("u", u, ("batch", "steps"), self.width)
        if self.bidirectional and (state is not None or return_state):
            raise ValueError("a bidirectional layer has no state to carry and no step mode; give it whole sequences")
        a, b = self.discretize(step_scale)
        # Both maps are real products, with the parts of a complex number side by side.
        drive = F.linear(u, torch.view_as_real(b).mT.flatten(0, 1).to(u.dtype))
        drive = torch.view_as_complex(drive.to(a.real.dtype).unflatten(-1, (self.states, 2)))
        states = ops.diagonal_scan(a, drive, state=state)
        read = torch.view_as_real(states).to(u.dtype)
        if self.bidirectional:
            read = torch.cat([read, torch.view_as_real(ops.diagonal_scan(a, drive, reverse=True)).to(u.dtype)], -2)
        c = torch.stack([self.C[..., 0], -self.C[..., 1]], -1) * (2 if self.conj_sym else 1)
        y = F.linear(read.flatten(-2), c.flatten(1).to(u.dtype))
        y = torch.addcmul(y, u, self.D).to(y.dtype)
        if not return_state:
            return y
        if u.shape[1] == 0:
            return y, states.sum(1) if state is None else state
        return y, states[:, -1].clone()  # a view would keep every state alive

    def step(self, u: Tensor, state: Tensor | None = None, *, step_scale: float = 1.0) -> tuple[Tensor, Tensor]:
        """One step, for `u` of [batch, width]. Returns y and the next state."""
        check_signal("u", u, ("batch",), self.width)
        y, last = self(u[:, None], state, return_state=True, step_scale=step_scale)
        return y[:, 0], last

    def extra_repr(self) -> str:
        names = ("width", "states", "conj_sym", "bidirectional", "discretization")
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)


def _hippo_spectrum(size: int) -> tuple[Tensor, Tensor]:
    """HiPPO-N is -1/2 plus a skew-symmetric matrix. Returns its rising frequencies, and its eigenvectors as columns."""
    scale = (torch.arange(size, dtype=torch.float64, device="cpu") + 0.5).sqrt()
    outer = torch.outer(scale, scale)
    frequencies, vectors = torch.linalg.eigh(-1j * (outer.triu(1) - outer.tril(-1)))
    return frequencies, vectors
