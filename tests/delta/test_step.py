"""The step for decoding, against the recurrence."""

import pytest
import torch

from hub_kernels import ops

from ..harness import among_nans, poisoned_memory
from .cases import EXTREMES, assert_close, make_call, outcome, recurrence


def by_steps(q, k, v, g, beta, *, state, return_state, **options):
    tokens = zip(*(one.unbind(1) for one in (q, k, v, g, beta)), strict=True)
    return torch.stack([ops.gated_delta_step(*token, state, **options) for token in tokens], 1), state


def assert_steps_are_right(call):
    """The state is as exact as float32, whatever the inputs' dtype."""
    y, last = recurrence(**{name: one.double() if torch.is_tensor(one) else one for name, one in call.items()})
    with poisoned_memory():
        got, state = by_steps(**call)
    assert_close({"y": got}, {"y": y}, call["v"].dtype)
    assert_close({"state": state}, {"state": last}, torch.float32)


@pytest.mark.parametrize("widths", [(8, 8), (16, 24), (96, 192), (128, 128), (256, 256)], ids=str)
def test_sizes(device, dtype, kda, widths):
    assert_steps_are_right(make_call(device, dtype, kda, batch=3, length=3, heads=(2, 4), widths=widths))


def test_odd_sizes(device, kda):
    assert_steps_are_right(make_call(device, torch.float32, kda, length=3, heads=(1, 3), widths=(5, 11)))


@pytest.mark.gpu
def test_a_large_batch(device, kda):
    call = make_call(device, torch.bfloat16, kda, batch=128, length=2, heads=(16, 32), widths=(128, 128))
    assert_steps_are_right(call)


@pytest.mark.parametrize("extreme", ["no decay", "cleared states", "beta 0", "one key, beta up to 2, no decay"])
def test_extremes(device, dtype, kda, extreme):
    call = make_call(device, dtype, kda, length=20)
    assert_steps_are_right(call | EXTREMES[extreme](call))


def test_a_scale_and_no_norm(device, dtype):
    assert_steps_are_right(make_call(device, dtype, False, length=2, normalize_qk=False, scale=0.1))


@pytest.mark.parametrize("layout", [{"offset": 1}, {"row_gap": 8}, {"step": 2}], ids=str)
def test_a_state_that_is_a_view(device, layout):
    call = make_call(device, torch.float32, False, batch=2, length=2)
    assert_steps_are_right(call | {name: among_nans(call[name], **layout) for name in ("q", "v", "g", "state")})


def test_autograd_follows_the_updates(device, kda):
    call = make_call(device, torch.float32, kda, length=3)
    got = outcome(call, lambda state, **others: by_steps(state=state.clone(), **others))
    assert_close(got, outcome(call, recurrence, wide=True), torch.float32)
