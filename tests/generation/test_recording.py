"""A recording repeats a step on new values, with fewer views than the step made."""

import pytest
import torch

from hub_kernels.integrations.generation.recording import Recording


def chained(x):
    y = x * 2
    return y.view(6, 4).T[1:, ::2].unsqueeze(0).select(1, 2) + y.flatten()[5:8], y.view(24).view(4, 6)


def written_through_a_view(x):
    y = x.clone()
    before = y.flatten()[6:12].sum()
    y.T[:, 1].mul_(3)
    return before, y.flatten()[6:12].sum(), y[1].expand(2, 6) + 0


def in_other_dtypes(x):
    y = torch.view_as_complex((x + 1).view(4, 3, 2))
    return y.conj()[1:].mul(y[:3]), y.conj().imag[0] + 1, (x + 2).view(torch.int32)[2].view(2, 3) + 1


def split(x):
    first, second = (x + 1)[1:].chunk(2, 1)
    return torch.cat([second[1:], first.T[:2]]), x.T[1] * 2


def turned_in_place(x):
    y = x[:, :4] + 1
    same = y.view(4, 4)
    y.t_()
    return same - 2 * y, y[0] + 0


@pytest.mark.parametrize("step", [chained, written_through_a_view, in_other_dtypes, split, turned_in_place])
def test_views_show_the_new_values(step):
    torch.manual_seed(0)
    x = torch.randn(4, 6)
    recording = Recording(lambda: step(x), x.device)
    for _ in range(2):
        x.normal_()
        recording.launch()
        torch.testing.assert_close(recording.result, step(x), rtol=0, atol=0)


def test_a_chain_of_views_is_one_call_or_none():
    x = torch.ones(4, 6)
    recording = Recording(lambda: (x + 1).view(24).view(4, 6).neg().T[1:].unsqueeze(0).sum(), x.device)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        recording.launch()
    called = [event.name for event in profile.events() if event.cpu_parent is None]
    assert called == ["aten::add", "aten::neg", "aten::as_strided", "aten::sum", "aten::copy_"]
