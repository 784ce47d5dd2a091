"""The reference, and the calls that a native build hands to it."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hub_kernels import ops

from ..harness import force_reference
from .cases import MODES, TOLERANCE, assert_close, assert_matches, check, random_case
from .test_attention import assert_exact_attention, far_below_the_peak
from .test_not_finite import SETTINGS, assert_damage_shows, assert_only_doubtful_rows_are_lost
from .test_selection import assert_ties_go_first


@pytest.fixture
def reference_only(kernel, fallbacks, monkeypatch):
    force_reference(kernel, monkeypatch)


@pytest.mark.parametrize("mode", MODES)
def test_float64(device, fallbacks, mode):
    empty_sample = torch.arange(150) < torch.tensor([[0], [33]])
    for options in (
        {"length": 1},
        {"length": 33, "num_blocks": 0},
        {"padding": "left", "num_blocks": 10**30},
        {"padding": "scattered", "first_n_blocks": 1, "diagonal_n_blocks": 3, "num_blocks": 7},
        {"padding": empty_sample},
        {"padding": "scattered", "selection": (torch.arange(150).view(2, 3, 5, 5) % 7 < 3).to(device)},
    ):
        case = random_case(device, torch.float64, approx_mode=mode, **options)
        assert_matches(case, case.results(), case.expected())
    assert {reason.partition(":")[0] for reason in fallbacks} == {"mra_attention", "mra_select_blocks"}
    assert all("got torch.float64" in reason for reason in fallbacks)


@pytest.mark.cpu_only
def test_wide_heads(device, dtype, fallbacks):
    check(random_case(device, dtype, dim=129, padding="right", first_n_blocks=1))
    assert fallbacks and all("at most 128" in reason for reason in fallbacks)


@pytest.mark.cpu_only
def test_selection_follows_the_same_rules(device, reference_only):
    assert_ties_go_first(ops.mra_select_blocks, device, 45, 2, -0.5, 2, 3)
    check(random_case(device, torch.float32, length=700, padding="scattered", num_blocks=90, diagonal_n_blocks=2))


@pytest.mark.cpu_only
def test_logits_far_below_zero(device, fallbacks):
    for mode in MODES:
        case = random_case(device, torch.float64, dim=16, padding="right", approx_mode=mode)
        case.q[..., 0], case.k[..., 0] = 16, -256
        check(case)


@pytest.mark.cpu_only
def test_all_blocks_give_exact_attention(device, fallbacks):
    for mode in MODES:
        assert_exact_attention(far_below_the_peak(device, torch.float64, 1024, num_blocks=9, approx_mode=mode), 1e-11)


@pytest.mark.cpu_only
def test_values_that_are_not_finite(device, reference_only):
    for mode in MODES:
        for options in SETTINGS.values():
            assert_damage_shows(device, torch.float32, approx_mode=mode, **options)
    assert_only_doubtful_rows_are_lost(device, 40, 200)


@pytest.mark.slow
@pytest.mark.parametrize(("length", "dim"), [(4096, 64), (33_000, 8)])
def test_long_sequences_without_padding(device, fallbacks, length, dim):
    """These are too long for the dense oracle, so the reference in float64 stands in for it."""
    options = {"num_blocks": length // 4, "first_n_blocks": 3, "diagonal_n_blocks": 1}
    case = random_case(device, torch.float32, batch=1, heads=1, length=length, dim=dim, **options)
    results, selection = case.results(), case.selection()
    assert not fallbacks
    assert_matches(case, results, case.map(torch.Tensor.double).replace(selection=selection).results())


def test_memory_follows_the_budget(fallbacks, device):
    """Tensors without data show too that no shape depends on a value."""

    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            out = function(*args, **kwargs or {})
            self.elements = max(self.elements, *(x.numel() for x in tree_leaves([out, args]) if torch.is_tensor(x)), 0)
            return out

    q = torch.empty(1, 1, 4096, 64, device="meta", requires_grad=True)
    with Largest() as largest:
        out = ops.mra_attention(q, q, q, torch.empty(1, 4096, device="meta"), num_blocks=1024)
        out.sum().backward()
    assert q.grad.shape == q.shape and largest.elements == 1024 * 32 * 64


@pytest.mark.cpu_only
def test_autocast_leaves_the_sums_in_fp32(device, reference_only):
    case = random_case(device, torch.float32)
    with torch.autocast(device, torch.bfloat16):
        out = case()
    assert torch.equal(out, case.map(torch.Tensor.bfloat16)())


@pytest.mark.cpu_only
def test_compile(device, fallbacks):
    torch.compiler.reset()
    function = torch.compile(ops.mra_attention, fullgraph=True, backend="eager")
    for length in (70, 130):
        case = random_case(device, torch.float64, length=length, padding="right", diagonal_n_blocks=1)
        assert_close(case(function), case.expected()["out"], TOLERANCE[torch.float64])


def test_empty_tensors(device, fallbacks):
    for shape in ((0, 2, 40, 8), (2, 0, 40, 8), (2, 2, 0, 8)):
        q = torch.empty(shape, device=device, requires_grad=True)
        out = ops.mra_attention(q, q, q, torch.ones(shape[0], shape[2], device=device), num_blocks=3)
        assert out.shape == torch.autograd.grad(out.sum(), q)[0].shape == shape
        blocks = 2 if shape[2] else 0
        assert ops.mra_select_blocks(q, q, num_blocks=3).shape == (*shape[:2], blocks, blocks)
    assert not fallbacks
