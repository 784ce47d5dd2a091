"""`diagonal_scan` against the step-by-step recurrence, and as S5 uses it."""

import pytest
import torch

from hub_kernels import ops

from ..harness import among_nans, assert_same_bits
from .lti_cases import Recurrence, assert_close, assert_matches, assert_zeros_are_noticed, check, diagonal_case, golden

REAL, COMPLEX = torch.float32, torch.complex64
each_kind = pytest.mark.parametrize("kind", [REAL, COMPLEX], ids=["real", "complex"])


@pytest.mark.parametrize("name", ["s5_zoh", "s5_bilinear_bidir"])
def test_s5_golden_vectors(device, name):
    vector = golden(name, device)
    u, poles = vector["in.u"], torch.complex(vector["param.Lambda_re"], vector["param.Lambda_im"])
    b, c = (torch.view_as_complex(vector[f"param.{key}"]) for key in "BC")
    step = vector["param.log_step"].squeeze(1).exp()
    if "zoh" in name:
        a, gain = (poles * step).exp(), (poles * step).expm1() / poles
    else:
        a, gain = (2 + poles * step) / (2 - poles * step), 2 * step / (2 - poles * step)
    drive = u.to(COMPLEX) @ b.T * gain
    states = [
        ops.diagonal_scan(a, drive, reverse=reverse) for reverse in ([False, True] if "bidir" in name else [False])
    ]
    assert_close(2 * (torch.cat(states, -1) @ c.T).real + vector["param.D"] * u, vector["out.y"], 1e-5)


@each_kind
@pytest.mark.parametrize(
    ("batch", "steps", "width"),
    [(1, 1, 1), (3, 32, 17), (2, 257, 64), (5, 1000, 300), (1, 20_001, 3), (3, 4096, 7), (61, 40, 900)],
)
def test_sizes(device, kind, batch, steps, width):
    check(diagonal_case(device, kind, batch, steps, width, carried=width % 2 == 1))
    check(diagonal_case(device, kind, batch, steps, width, reverse=True, shared=False))


@each_kind
def test_decays_of_zero_and_one(device, kind):
    for value in (0.0, 1.0, -1.0, 1e-30, *([1j] if kind == COMPLEX else [])):
        case = diagonal_case(device, kind, batch=1, steps=5000)
        case.inputs["a"].fill_(value)
        check(case)


def test_carrying_the_state_equals_one_call(device):
    def in_two_calls(a, drive, state):
        early = ops.diagonal_scan(a, drive[:, :13], state=state)
        return (torch.cat([early, ops.diagonal_scan(a, drive[:, 13:], state=early[:, -1])], 1),)

    check(diagonal_case(device, COMPLEX, steps=21).through(in_two_calls))


@each_kind
def test_strided_and_conjugate_views(device, kind):
    case = diagonal_case(device, kind, reverse=True)
    for view in (
        lambda x: among_nans(x, offset=1, row_gap=3),
        lambda x: among_nans(x, step=2),
        lambda x: x.transpose(0, x.dim() // 2).contiguous().transpose(0, x.dim() // 2),
        lambda x: x.conj_physical().conj(),
    ):
        assert_same_bits(case.map(view).results(), case.results())
    case.inputs["drive"] = case.inputs["drive"][:1, :1].expand(3, 77, 20)
    case.cotangents["states"] = case.inputs["a"].new_ones(()).expand(3, 77, 20)
    check(case)


@pytest.mark.slow
def test_offsets_beyond_32_bits(device):
    case = diagonal_case(device, REAL, batch=1, steps=66_000, width=4, reverse=True)
    expected = case.results()
    # Pages that are never touched take no memory on the CPU.
    rows = torch.empty(1, 66_000, 32_768, device=device)
    case.inputs["drive"] = rows[..., :4].copy_(case.inputs["drive"])
    case.cotangents["states"] = rows[..., 4:8].copy_(case.cotangents["states"])
    assert_matches(case, expected)
    assert_same_bits(case.results(), expected)


def test_mixed_dtypes_and_autocast(device):
    for name in ("a", "drive", "state"):
        case = diagonal_case(device, COMPLEX)
        case.inputs[name] = case.inputs[name].real.bfloat16()
        with torch.autocast(device):
            check(case)
    narrow = diagonal_case(device, torch.float16)
    narrow.cotangents["states"] = narrow.cotangents["states"].float()
    check(narrow)


@pytest.mark.cpu_only
def test_same_bits_on_any_threads_which_keep_their_subnormals(device):
    case = diagonal_case(device, COMPLEX, batch=2, steps=9000)
    first = case.results()
    torch.set_num_threads(3)
    assert_same_bits(case.results(), first)
    assert (torch.full((1 << 20,), 1e-30) * 1e-10).view(torch.int32).all()


@each_kind
def test_same_bits_20_times(device, kind):
    case = diagonal_case(device, kind, batch=2, steps=4500)
    first = case.results()
    for _ in range(19):
        assert_same_bits(case.results(), first)


def test_a_wrong_result_is_noticed(device):
    assert_zeros_are_noticed(diagonal_case(device, COMPLEX))


def test_empty_operands_and_double_precision(device, fallbacks):
    for size in ("batch", "steps", "width"):
        check(diagonal_case(device, COMPLEX, **{size: 0}))
    assert not fallbacks
    for dtype, steps in [(torch.float64, 1), (torch.float64, 64), (torch.complex128, 77)]:
        case = diagonal_case(device, dtype, steps=steps, reverse=steps == 77, shared=False)
        assert_matches(case, case.results())
        assert "double" in fallbacks.pop()


def test_oracle_against_finite_differences():
    torch.manual_seed(0)
    inputs = [torch.randn(shape, dtype=torch.complex128, requires_grad=True) for shape in [(2,), (5, 3, 2)]]
    assert torch.autograd.gradcheck(Recurrence.apply, inputs)


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("name", "spoil", "error", "message"),
    [
        ("drive", lambda x: x[0], ValueError, r"drive of shape \[batch, steps, states\]"),
        ("drive", lambda x: x.long(), TypeError, "drive in a floating-point or complex dtype"),
        ("a", lambda x: 0.5, TypeError, "a as a tensor"),
        ("a", lambda x: x.expand(3, 77, 20), ValueError, r"a of shape \[20\] or \[3, 1, 20\], got \[3, 77, 20\]"),
        ("state", lambda x: x[0], ValueError, r"state of shape \[3, 20\]"),
        ("state", lambda x: x.to("meta"), ValueError, "state on cpu"),
    ],
)
def test_bad_arguments(device, name, spoil, error, message):
    inputs = diagonal_case(device, REAL).inputs
    with pytest.raises(error, match=message):
        ops.diagonal_scan(**inputs | {name: spoil(inputs[name])})
