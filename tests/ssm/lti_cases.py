"""Random problems for the time-invariant scans, their float64 oracles, and the comparison."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from hub_kernels import ops

from ..harness import assert_same_bits, poisoned_memory

# Of the largest error, relative to the largest value. In 16 bits it is one step of the format.
TOLERANCE = {torch.bfloat16: 2**-7, torch.float16: 2**-10, torch.float32: 1e-5, torch.float64: 1e-12}
TOLERANCE |= {torch.complex64: TOLERANCE[torch.float32], torch.complex128: TOLERANCE[torch.float64]}
TF32_TOLERANCE = 2**-9  # for results in fp32 from 16-bit signals


def _step_by_step(a, drive):
    states, a = drive.numpy().copy(), a.resolve_conj().numpy()
    for step in range(1, len(states)):
        states[step] += a * states[step - 1]
    return torch.from_numpy(states)


class Recurrence(torch.autograd.Function):
    """s[t] = a * s[t - 1] + drive[t] from s[0] = drive[0]. Autograd through the loop would take 30 times as long."""

    @staticmethod
    def forward(ctx, a, drive):
        states = _step_by_step(a.detach(), drive.detach().resolve_conj())
        ctx.save_for_backward(a, states)
        return states

    @staticmethod
    def backward(ctx, grad):
        a, states = ctx.saved_tensors
        grad_drive = _step_by_step(a.detach().conj(), grad.flip(0).resolve_conj()).flip(0)
        return (grad_drive[1:] * states[:-1].conj()).sum_to_size(a.shape), grad_drive


def lti_oracle(u, a, b, c, d, state=None):
    drive = torch.einsum("thbi,hni->thbn", u, b)
    start = drive.new_zeros(drive.shape[1:]) if state is None else state
    states = Recurrence.apply(a[:, None], torch.cat([start[None], drive]))
    return torch.einsum("thbn,hnj->thbj", states[1:], c) + torch.einsum("thbi,hij->thbj", u, d), states[-1]


def diagonal_oracle(a, drive, state=None, reverse=False):
    steps = (drive.flip(1) if reverse else drive).transpose(0, 1)
    start = steps.new_zeros(steps.shape[1:]) if state is None else state
    a, steps = a.squeeze(1) if a.dim() == 3 else a, torch.cat([start[None], steps])
    dtype = torch.promote_types(a.dtype, steps.dtype)
    states = Recurrence.apply(a.to(dtype), steps.to(dtype))[1:].transpose(0, 1)
    return (states.flip(1) if reverse else states,)


def _in_double(tensor):
    return tensor.detach().cpu().to(torch.complex128 if tensor.is_complex() else torch.float64)


@dataclasses.dataclass
class Case:
    function: Callable  # from the inputs by name to a tuple of outputs
    oracle: Callable
    inputs: dict
    cotangents: dict  # by the outputs' names

    def __call__(self):
        return dict(zip(self.cotangents, self.function(**self.inputs), strict=True))

    def map(self, function):
        inputs, cotangents = (
            {name: function(x) for name, x in part.items()} for part in (self.inputs, self.cotangents)
        )
        return dataclasses.replace(self, inputs=inputs, cotangents=cotangents)

    def through(self, function):
        return dataclasses.replace(self, function=function)

    def results(self, names=None):
        """The outputs, and the gradients of these inputs or of all."""
        inputs = {name: x.detach().requires_grad_(name in (names or self.inputs)) for name, x in self.inputs.items()}
        leaves = {f"grad {name}": x for name, x in inputs.items() if x.requires_grad}
        outputs = self.function(**inputs)
        used = [pair for pair in zip(outputs, self.cotangents.values(), strict=True) if pair[0].requires_grad]
        grads = torch.autograd.grad([out for out, _ in used], list(leaves.values()), [grad for _, grad in used])
        return {name: x.detach() for name, x in zip([*self.cotangents, *leaves], [*outputs, *grads], strict=True)}

    def expected(self):
        return self.map(_in_double).through(self.oracle).results()


def _randn(*shape, dtype):
    return torch.randn(shape, dtype=dtype if dtype.is_complex or dtype == torch.float64 else None).to(dtype)


def _decays(*shape, dtype):
    """Of either sign or any angle, with memories of 1 to 1000 steps."""
    return _randn(*shape, dtype=dtype).sgn() * (1 - 10 ** (-3 * torch.rand(shape)))


def lti_with_state(**inputs):
    return ops.lti_scan(**inputs, return_state=True)


def lti_case(device, dtype, steps=77, heads=2, batch=3, states=20, channels=6, carried=True, seed=0):
    torch.manual_seed(seed)
    precise = torch.promote_types(dtype, torch.float32)
    u, grad_y = _randn(2, steps, heads, batch, channels, dtype=dtype)
    b, c = _randn(2, heads, states, channels, dtype=dtype) / 4
    state, grad_last = _randn(2, heads, batch, states, dtype=precise)
    a, d = _decays(heads, states, dtype=precise), _randn(heads, channels, channels, dtype=dtype)
    inputs = {"u": u, "a": a, "b": b, "c": c, "d": d} | ({"state": state} if carried else {})
    return Case(lti_with_state, lti_oracle, inputs, {"y": grad_y, "last": grad_last}).map(lambda x: x.to(device))


def diagonal_case(device, dtype, batch=3, steps=77, width=20, reverse=False, carried=True, shared=True, seed=0):
    torch.manual_seed(seed)
    drive, grad = _randn(2, batch, steps, width, dtype=dtype)
    inputs = {"a": _decays(*((width,) if shared else (batch, 1, width)), dtype=dtype), "drive": drive}
    inputs |= {"state": _randn(batch, width, dtype=dtype)} if carried else {}
    return Case(
        lambda **inputs: (ops.diagonal_scan(**inputs, reverse=reverse),),
        lambda **inputs: diagonal_oracle(**inputs, reverse=reverse),
        inputs,
        {"states": grad},
    ).map(lambda x: x.to(device))


def assert_close(got, expected, tolerance, name="out"):
    assert got.shape == expected.shape, name
    if got.numel():
        error, size = (_in_double(got) - _in_double(expected)).abs().max(), expected.abs().max().item()
        assert error <= tolerance * size, f"{name}: error {error:.2e} of {size:.2e}; allowed {tolerance:.2e} of that"


def assert_matches(case, results, tolerance=None):
    expected = case.expected()
    like = case.cotangents | {f"grad {name}": x for name, x in case.inputs.items()}
    rounds_states = "u" in case.inputs and case.inputs["u"].element_size() == 2
    for name, got in results.items():
        assert got.dtype == like[name].dtype, name
        in_tf32 = rounds_states and got.dtype == torch.float32 and name not in ("last", "grad state")
        assert_close(got, expected[name], tolerance or (TF32_TOLERANCE if in_tf32 else TOLERANCE[got.dtype]), name)


def assert_zeros_are_noticed(case):
    for name, result in case.results().items():
        with pytest.raises(AssertionError, match=f"^{name}: error"):
            assert_matches(case, {name: torch.zeros_like(result)})


def check(case, tolerance=None):
    """Outputs and gradients match the oracle. Inference gives the same bits, and poisoned memory changes none."""
    results = case.results()
    assert_matches(case, results, tolerance)
    with poisoned_memory():
        assert_same_bits(case.results(), results)
        assert_same_bits(case(), results)
    return results


def golden(name, device):
    return load_file(Path(__file__).with_name("vectors") / f"{name}.safetensors", device=device)
