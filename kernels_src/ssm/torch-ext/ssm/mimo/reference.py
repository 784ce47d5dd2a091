"""The selective scan in plain PyTorch, for any device and dtype.

Axes in the formulas: b batch, c chunk, t and s tokens of a chunk, h head, r and u ranks, p width, n state.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ..precision import precision_for
from .isolation import isolated
from .operands import Inputs, MimoState, Recurrence, Scanned

NORM_EPSILON = 1e-5


def scan(terms: Recurrence, pairing: str, want_last: bool, norm_width: int | None = None) -> Scanned:
    """`norm_width` is the width before any padding with zeros."""
    if terms.restarts is None or terms.bounds is None:
        return _in_chunks(terms, pairing, want_last, norm_width)
    end = terms.bounds[:, -1]
    return isolated(lambda sound: _in_chunks(sound, pairing, want_last, norm_width), terms, terms.restarts, end)


def _in_chunks(terms: Recurrence, pairing: str, want_last: bool, norm_width: int | None) -> Scanned:
    """Matrix products within each chunk, and a loop that takes U from one chunk to the next."""
    dtype, (batch, length, heads, width) = precision_for(terms.x), terms.x.shape
    phases = None if terms.omega is None else _phases(terms, terms.omega).to(dtype)
    keys = head_vectors(terms.b.to(dtype), terms.b_bias, phases, heads, pairing)
    queries = head_vectors(terms.c.to(dtype), terms.c_bias, phases, heads, pairing)
    values = by_rank(terms.x.to(dtype), terms.w_x, keys.shape[-2])

    size = max(64 // keys.shape[-2], 16)
    now, later = (terms.dt if weight is None else weight for weight in (terms.now, terms.later))
    k, q, v = (_chunks(tensor, size) for tensor in (keys, queries, values))
    log_decay, now, later = (_chunks(tensor, size).transpose(2, 3) for tensor in (terms.log_decay, now, later))

    # decay[t, s] takes what token s wrote to token t. A difference of running sums would be NaN after a -inf.
    earlier = torch.ones(size, size, dtype=torch.bool, device=v.device).tril(-1)
    decay = torch.where(earlier, log_decay[..., None], 0).cumsum(-2).exp()
    mixing = torch.where(earlier, decay * later[..., None, :], torch.diag_embed(now))
    scores = torch.einsum("bcthrn,bcshun->bchtrsu", q, k) * mixing[..., None, :, None]
    within = torch.einsum("bchtrsu,bcshup->bcthrp", scores, v)

    since_entry = log_decay.cumsum(-1).exp()
    until_exit = (decay[..., -1, :] * later).transpose(2, 3)
    written = torch.einsum("bcshrp,bcshrn->bchpn", v * until_exit[..., None, None], k)
    states = [v.new_zeros(batch, heads, width, k.shape[-1]) if terms.first is None else terms.first]
    for kept, added in zip(since_entry[..., -1, None, None].unbind(1), written.unbind(1), strict=True):
        states.append(kept * states[-1] + added)
    entered = torch.einsum("bchpn,bcthrn->bcthrp", torch.stack(states[:-1], 1), q)

    read = within + entered * since_entry.transpose(2, 3)[..., None, None]
    y = _output(read.flatten(1, 2)[:, :length], values, terms, norm_width)
    if not want_last:
        return Scanned(y)
    return Scanned(y, states[-1].contiguous(), None if phases is None else phases[:, -1].clone())


def trapezoid(dt: Tensor, trap: Tensor, restarts: Tensor | None) -> tuple[Tensor, Tensor]:
    """`now` and `later` of a `Recurrence`."""
    now = trap.sigmoid() * dt
    previous = dt - now  # how much a token's step takes of the token before
    if restarts is not None:
        previous = previous.masked_fill(restarts[..., None], 0)
    return now, now + F.pad(previous, (0, 0, -1, 1))


def step(inputs: Inputs, carried: MimoState, pairing: str) -> Tensor:
    """One token, by the recurrence with two terms. Updates the state in place."""
    dtype, heads, rank = precision_for(inputs.x), inputs.x.shape[1], inputs.b.shape[1]
    x, dt = inputs.x.to(dtype), inputs.dt.to(dtype)
    w_x, b_bias, c_bias = (None if w is None else w.to(dtype) for w in (inputs.w_x, inputs.b_bias, inputs.c_bias))
    phase = None
    if inputs.omega is not None:
        phase = carried.phase.copy_((carried.phase + _turns(inputs.omega.to(dtype), dt)) % math.tau)
    k = head_vectors(inputs.b.to(dtype), b_bias, phase, heads, pairing)
    q = head_vectors(inputs.c.to(dtype), c_bias, phase, heads, pairing)
    v = by_rank(x, w_x, rank)

    state, now = carried.state, dt
    if inputs.trap is not None:
        now = inputs.trap.to(dtype).sigmoid() * dt
        state = with_previous_token(carried, dt - now, w_x)
    state = inputs.log_decay.to(dtype).exp()[..., None, None] * state + now[..., None, None] * (v.mT @ k)
    carried.state.copy_(state)
    if carried.k_prev is not None:
        carried.k_prev.copy_(k.transpose(1, 2))
        carried.x_prev.copy_(x)
    return _output(q @ state.mT, v, inputs)


def with_previous_token(carried: MimoState, share: Tensor, w_x: Tensor | None) -> Tensor:
    """The state plus `share` [B, H] of what the token before it writes."""
    v = by_rank(share[..., None] * carried.x_prev, w_x, carried.k_prev.shape[1])
    return carried.state + v.mT @ carried.k_prev.transpose(1, 2)


def by_rank(values: Tensor, weights: Tensor | None, rank: int) -> Tensor:
    """[..., H, P] -> [..., H, R, P]"""
    values = values[..., None, :]
    return values.expand(*values.shape[:-2], rank, -1) if weights is None else values * weights


def head_vectors(shared: Tensor, bias: Tensor | None, phases: Tensor | None, heads: int, pairing: str) -> Tensor:
    """Each head's k from b, or q from c: [..., R, G, N] -> [..., H, R, N]."""
    *outer, rank, groups, states = shared.shape
    vectors = shared.transpose(-3, -2).unsqueeze(-3).expand(*outer, groups, heads // groups, rank, states)
    vectors = vectors.flatten(-4, -3) if bias is None else vectors.flatten(-4, -3) + bias
    if phases is None:
        return vectors
    angles, cos, sin = phases.shape[-1], phases.cos().unsqueeze(-2), phases.sin().unsqueeze(-2)
    if pairing == "split":
        e, between, f, rest = vectors.split([angles, states // 2 - angles] * 2, -1)
        return torch.cat([e * cos - f * sin, between, e * sin + f * cos, rest], -1)
    e, f, rest = vectors[..., : 2 * angles : 2], vectors[..., 1 : 2 * angles : 2], vectors[..., 2 * angles :]
    return torch.cat([torch.stack([e * cos - f * sin, e * sin + f * cos], -1).flatten(-2), rest], -1)


def _turns(omega: Tensor, dt: Tensor) -> Tensor:
    return math.pi * omega.tanh() * dt[..., None]


def _phases(terms: Recurrence, omega: Tensor) -> Tensor:
    """A long sum in float32 would lose the angle, so it is taken in float64 on every device that has it."""
    dtype = torch.float32 if omega.device.type == "mps" else torch.float64
    sums = _turns(omega.to(dtype), terms.dt.to(dtype)).cumsum(1)
    if terms.start is not None:
        sums = sums + terms.start[:, None]
    if terms.restarts is not None:
        tokens = torch.arange(omega.shape[1], device=omega.device)
        begin = (terms.restarts * tokens).cummax(1).values
        rows = torch.arange(omega.shape[0], device=omega.device)[:, None]
        sums = sums - F.pad(sums, (0, 0, 0, 0, 1, 0))[rows, begin]
    return sums % math.tau


def _chunks(tensor: Tensor, size: int) -> Tensor:
    """[B, T, ...] -> [B, chunks, size, ...]. The zeros that fill the last chunk neither decay nor write."""
    chunks = (tensor.shape[1] + size - 1) // size
    padding = (0, 0) * (tensor.dim() - 2) + (0, chunks * size - tensor.shape[1])
    return F.pad(tensor, padding).unflatten(1, (chunks, size))


def _output(o: Tensor, v: Tensor, inputs: Inputs | Recurrence, norm_width: int | None = None) -> Tensor:
    """Skip, norm, gate and the sum over the ranks: [..., H, R, P] -> [..., H, P]."""
    if inputs.skip is not None:
        o = o + inputs.skip[:, None, None] * v
    if inputs.norm_w is not None:
        o = o * torch.rsqrt(o[..., :norm_width].square().mean(-1, keepdim=True) + NORM_EPSILON) * inputs.norm_w[:, None]
    if inputs.z is not None:
        o = o * F.silu(by_rank(inputs.z.to(o.dtype), inputs.w_z, 1))
    if inputs.w_o is not None:
        o = o * inputs.w_o
    return o.sum(-2).to(inputs.x.dtype).contiguous()
