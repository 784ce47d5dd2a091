"""Calls of the gated delta rule, and its oracle: the recurrence, token by token, in float64."""

import itertools

import torch
import torch.nn.functional as F

from hub_kernels import ops
from hub_kernels.verification import TOLERANCES, directions

from ..harness import poisoned_memory

VARIABLES = ("q", "k", "v", "g", "beta", "state")


def recurrence(q, k, v, g, beta, *, normalize_qk=False, scale=None, state=None, cu_seqlens=None, return_state=False):
    if cu_seqlens is not None:
        bounds, options = cu_seqlens.tolist(), {"normalize_qk": normalize_qk, "scale": scale, "return_state": True}
        parts = [
            recurrence(
                *(one[:, begin:end] for one in (q, k, v, g, beta)),
                state=None if state is None else state[at : at + 1],
                **options,
            )
            for at, (begin, end) in enumerate(itertools.pairwise(bounds))
        ]
        y = torch.cat([*(y for y, _ in parts), torch.zeros_like(v[:, bounds[-1] :])], 1)
        return (y, torch.cat([last for _, last in parts])) if return_state else y
    if normalize_qk:
        q, k = (one / (one.square().sum(-1, keepdim=True) + 1e-6).sqrt() for one in (q, k))
    q = q * (q.shape[-1] ** -0.5 if scale is None else scale)
    q, k = (one.repeat_interleave(v.shape[2] // one.shape[2], 2)[..., None] for one in (q, k))
    decay = (g if g.dim() == 4 else g[..., None]).exp()[..., None]
    state = v.new_zeros(len(v), v.shape[2], q.shape[3], v.shape[3]) if state is None else state
    y = []
    operands = (q, k, v[..., None, :], decay, beta[..., None, None])
    for q_t, k_t, v_t, decay_t, beta_t in zip(*(one.unbind(1) for one in operands), strict=True):
        state = decay_t * state
        state = state + beta_t * k_t * (v_t - (k_t * state).sum(-2, keepdim=True))
        y.append((q_t * state).sum(-2))
    y = torch.stack(y, 1) if y else v
    return (y, state) if return_state else y


def make_call(device, dtype, kda, *, batch=1, length=70, heads=(1, 2), widths=(16, 24), lengths=None, **options):
    """The keyword arguments of a call with states. `lengths` are those of packed sequences."""
    torch.manual_seed(0)
    (key_heads, heads), (key_width, value_width) = heads, widths
    call = {
        "q": torch.randn(batch, length, key_heads, key_width).to(dtype),
        "k": torch.randn(batch, length, key_heads, key_width).to(dtype),
        "v": torch.randn(batch, length, heads, value_width).to(dtype),
        "g": -torch.rand(batch, length, heads, *[key_width] * kda).square() / 8,
        "beta": torch.rand(batch, length, heads),
        "state": torch.randn(len(lengths) if lengths else batch, heads, key_width, value_width),
    }
    if lengths:
        call["cu_seqlens"] = F.pad(torch.tensor(lengths).cumsum(0), (1, 0)).int()
    return {name: one.to(device) for name, one in call.items()} | {"normalize_qk": True, "return_state": True} | options


def outcome(call, function=ops.gated_delta_rule, *, wide=False):
    """The results and all gradients, by name."""
    variables = {name: call[name] for name in VARIABLES if call.get(name) is not None}
    variables = {name: (one.double() if wide else one).detach().requires_grad_() for name, one in variables.items()}
    results = function(**call | variables)
    results = results if call["return_state"] else (results,)
    grads = torch.autograd.grad(results, list(variables.values()), directions(results), materialize_grads=True)
    named = dict(zip(("y", "last"), results, strict=False))
    return named | {f"grad_{name}": grad for name, grad in zip(variables, grads, strict=True)}


def assert_close(got, expected, dtype):
    """By the norm of each tensor. What is too small for float32 counts as zero."""
    assert got.keys() == expected.keys()
    errors = {}
    for name, truth in expected.items():
        assert got[name].shape == truth.shape, name
        errors[name] = ((got[name].double() - truth).norm() / truth.double().norm().clamp_min(1e-25)).item()
    assert all(error <= TOLERANCES[dtype] for error in errors.values()), errors


def assert_right(call, oracle=recurrence):
    with poisoned_memory():
        got = outcome(call)
    assert got["y"].dtype == call["v"].dtype
    assert_close(got, outcome(call, oracle, wide=True), call["v"].dtype)
    return got


def _repeat_keys(call):
    return {"k": call["k"][:, :1].expand_as(call["k"])}


# Where shortcuts fail. Each gives the changes to a call.
EXTREMES = {
    "no decay": lambda call: {"g": call["g"] * 0},
    "decays from weak to very strong": lambda call: {"g": -(torch.rand_like(call["g"]) * 16 - 6).exp()},
    "weak decays after a very strong one": lambda call: {"g": call["g"].where(torch.rand_like(call["g"]) > 0.05, -1e6)},
    "strong decay throughout": lambda call: {"g": call["g"] - 8},
    "nothing is remembered": lambda call: {"g": call["g"] - 300},
    "cleared states": lambda call: {"g": call["g"].where(torch.rand_like(call["g"]) > 0.05, -torch.inf)},
    "beta 0": lambda call: {"beta": call["beta"] * 0},
    "beta up to 2": lambda call: {"beta": call["beta"] * 2},
    "beta 2 and no decay": lambda call: {"beta": call["beta"] * 0 + 2, "g": call["g"] * 0},
    "one key": _repeat_keys,
    "one key, beta 1, no decay": lambda call: _repeat_keys(call) | {"beta": call["beta"] * 0 + 1, "g": call["g"] * 0},
    "one key, beta up to 2, no decay": lambda call: _repeat_keys(call) | {"beta": call["beta"] * 2, "g": call["g"] * 0},
    "padding of zeros": lambda call: {
        name: call[name] * (torch.arange(call[name].shape[1], device=call[name].device) > 20)[:, None, None]
        for name in "qkv"
    },
}
