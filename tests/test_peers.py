"""benchmarks/peers_gpu.py on the CPU. Stand-ins with the peers' signatures and layouts do the peers' maths."""

import math
import sys
from functools import partial
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from .harness import one_thread  # noqa: F401 (a fixture that every test uses)
from .pages import ROOT


def moe_general_routing_inputs(
    x, router_scores, token_indices, expert_indices, w1, b1, w2, b2, E, stream_id, activation_type,
    is_inference_mode_enabled=False, concat_layout=False,
):  # fmt: skip
    assert is_inference_mode_enabled != torch.is_grad_enabled() and w2.shape[2] == E
    assert token_indices.dtype == expert_indices.dtype == torch.int32
    both = torch.einsum("sh,ihs->si", x[token_indices], w1[..., expert_indices]).float()
    gate, up = both.chunk(2, 1) if concat_layout else (both[:, ::2], both[:, 1::2])
    rows = torch.einsum("si,his->sh", F.silu(gate) * up * router_scores[:, None], w2[..., expert_indices].float())
    return torch.zeros(x.shape).index_add(0, token_indices, rows).to(x.dtype), None


def mamba_chunk_scan_combined(x, dt, A, B, C, chunk_size, D=None):
    state, out = 0, []
    for t in range(x.shape[1]):
        state = (dt[:, t] * A).exp()[..., None, None] * state + (dt[:, t, :, None] * x[:, t])[..., None] * B[
            :, t, :, None
        ]
        out.append((state * C[:, t, :, None]).sum(-1) + D[:, None] * x[:, t])
    return torch.stack(out, 1).to(x.dtype)


def mamba3_mimo(
    Q, K, V, ADT, DT, Trap, Q_bias, K_bias, MIMO_V, MIMO_Z, MIMO_Out, Angles, D, Z,
    chunk_size, rotary_dim_divisor, dtype, adjacent=False,
):  # fmt: skip
    states = Q.shape[-1]
    turned = torch.arange(states // rotary_dim_divisor)
    first, second = (2 * turned, 2 * turned + 1) if adjacent else (turned, turned + states // 2)
    phases = (math.pi * Angles.tanh() * DT.mT[..., None]).cumsum(1)[:, :, :, None]

    def rotated(vectors, bias):
        out = vectors.transpose(2, 3) + bias
        pairs = torch.complex(out[..., first], out[..., second]) * torch.polar(torch.ones(()), phases)
        return out.index_copy(-1, first, pairs.real).index_copy(-1, second, pairs.imag)

    q, k, v = rotated(Q, Q_bias), rotated(K, K_bias), V[:, :, :, None].float() * MIMO_V
    state, before, out = 0, 0, []
    for t in range(V.shape[1]):
        decay, step, share = (one[:, :, t, None, None] for one in (ADT.exp(), DT, Trap.float().sigmoid()))
        written = k[:, t].mT @ v[:, t]
        state, before = decay * (state + (1 - share) * step * before) + share * step * written, written
        out.append(q[:, t] @ state + D[:, None, None] * v[:, t])
    return (torch.stack(out, 1) * F.silu(Z[:, :, :, None] * MIMO_Z) * MIMO_Out).sum(3).to(dtype)


def mamba3_siso_combined(Q, K, V, ADT, DT, Trap, Q_bias, K_bias, Angles, D=None, Z=None):
    ranked = Q[:, :, None], K[:, :, None], V, ADT, DT, Trap, Q_bias[:, None], K_bias[:, None]
    return mamba3_mimo(*ranked, 1, 1, 1, Angles, D, Z, 64, Q.shape[-1] // Angles.shape[-1], V.dtype, adjacent=True)


STAND_INS = {
    "sonicmoe": SimpleNamespace(moe_general_routing_inputs=moe_general_routing_inputs),
    "sonicmoe.enums": SimpleNamespace(ActivationType=SimpleNamespace(SWIGLU="swiglu")),
    "mamba_ssm.ops.triton.ssd_combined": SimpleNamespace(mamba_chunk_scan_combined=mamba_chunk_scan_combined),
    "mamba_ssm.ops.triton.mamba3.mamba3_siso_combined": SimpleNamespace(mamba3_siso_combined=mamba3_siso_combined),
    "mamba_ssm.ops.tilelang.mamba3.mamba3_mimo": SimpleNamespace(mamba3_mimo=mamba3_mimo),
}


class OnTheCpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        return function(*args, **kwargs | {"device": "cpu"} if "device" in kwargs else kwargs)


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    script = import_module("peers_gpu")
    monkeypatch.setattr(script, "SCAN_SIZES", [(2, 12)])
    monkeypatch.setattr(script.ssm_gpu, "HEADS", 3)
    monkeypatch.setattr(script.moe_gpu, "SHAPES", {"Tiny": (64, 32, 4, 2)})
    monkeypatch.setattr(script.moe_gpu, "TOKENS", 12)
    monkeypatch.setattr(script, "in_turns", partial(script.in_turns, rounds=1, timer=lambda call: len([call()])))
    for name in ("kernels_ms", "peak_mib"):
        monkeypatch.setattr(script, name, lambda call: 0)
    for name, module in STAND_INS.items():
        monkeypatch.setitem(sys.modules, name, module)
    with OnTheCpu(), torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield script


def test_each_peer_gets_our_inputs_in_its_own_layout(script, capsys):
    assert script.run(script.all_cases(full_search=True)), capsys.readouterr().out
    assert capsys.readouterr().out.count("| peer |") == 4


def test_a_missing_peer_is_left_out_and_a_wrong_one_fails_alone(script, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "sonicmoe", None)
    assert script.run({"tiny": script.all_cases(full_search=True)["tiny"]})
    assert "tiny is left out" in capsys.readouterr().out

    wrong = SimpleNamespace(mamba_chunk_scan_combined=lambda **named: 2 * mamba_chunk_scan_combined(**named))
    monkeypatch.setitem(sys.modules, "mamba_ssm.ops.triton.ssd_combined", wrong)
    assert not script.run(script.all_cases(full_search=True))
    shown = capsys.readouterr().out
    assert "mamba2 failed: expected the outputs to differ" in shown and shown.count("| peer |") == 3
