"""`lti_scan` against the step-by-step recurrence."""

import math

import pytest
import torch

from hub_kernels import ops

from ..harness import among_nans, assert_same_bits
from .lti_cases import TOLERANCE, assert_close, assert_matches, assert_zeros_are_noticed, check, golden, lti_case

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
DTYPES = dict.fromkeys(("cpu", "cuda"), (FP32, BF16, FP16))


def test_golden_vector(device, dtype):
    vector = golden("lti_real", device)
    u, b, c, d = (vector[f"in.{name}"].to(dtype) for name in "ubcd")
    assert_close(ops.lti_scan(u, vector["in.a"], b, c, d), vector["out.y"], TOLERANCE[dtype])


@pytest.mark.parametrize("channels", [7, 16, 19, 64])  # each width has a kernel of its own
def test_channels(device, dtype, channels):
    check(lti_case(device, dtype, channels=channels))


@pytest.mark.parametrize(
    ("signals", "steps", "heads", "batch", "states", "channels", "carried"),
    [
        (FP32, 1, 1, 1, 1, 1, True),
        (BF16, 1, 3, 17, 9, 8, False),
        (FP32, 32, 2, 16, 64, 8, True),
        (FP32, 33, 1, 37, 7, 2, False),
        (FP16, 255, 3, 1, 16, 33, True),
        (FP32, 257, 1, 2, 256, 64, True),
        (BF16, 1000, 4, 16, 64, 8, False),
        (FP32, 70, 1, 2, 1024, 40, True),
        (FP32, 100, 40, 230, 3, 1, True),  # so many rows that pieces grow, and sums take several groups
    ],
)
def test_sizes(device, signals, steps, heads, batch, states, channels, carried):
    check(lti_case(device, signals, steps, heads, batch, states, channels, carried))


def test_one_long_sequence(device):
    """On a GPU, even the scan over its pieces is cut into pieces."""
    check(lti_case(device, FP32, steps=70_001, heads=1, batch=1, states=5, channels=2))


def test_decays_of_zero_and_one(device):
    for value in (0.0, 1.0, -1.0, 1e-30, -1.001):
        case = lti_case(device, FP32, steps=257)
        case.inputs["a"].fill_(value)
        check(case)


def test_state_beyond_the_range_of_fp16(device):
    case = lti_case(device, FP16)
    case.inputs["state"] *= 1e6
    case.inputs["c"] /= 1e3
    assert_matches(case, case())


def test_carrying_the_state_equals_one_call(device):
    def in_two_calls(u, state, **system):
        early, state = ops.lti_scan(u[:13], **system, state=state, return_state=True)
        late, state = ops.lti_scan(u[13:], **system, state=state, return_state=True)
        return torch.cat([early, late]), state

    check(lti_case(device, FP32, steps=21).through(in_two_calls))


def test_strided_operands(device):
    def scattered(tensor):
        return among_nans(tensor.transpose(0, -2).contiguous(), offset=1, row_gap=3, step=2).transpose(0, -2)

    for signals in (FP32, BF16):
        case = lti_case(device, signals, channels=5)
        assert_same_bits(case.map(scattered).results(), case.results())
        assert_same_bits(case.map(lambda x: among_nans(x, offset=1)).results(), case.results())
        case.cotangents = {name: x.new_ones(()).expand_as(x) for name, x in case.cotangents.items()}
        check(case)


@pytest.mark.slow
def test_offsets_beyond_32_bits(device):
    case = lti_case(device, BF16, steps=66_000, heads=1, batch=1, states=8, channels=4)
    expected = case.results()
    # Pages that are never touched take no memory on the CPU.
    rows = torch.empty(66_000, 1, 1, 32_768, dtype=BF16, device=device)
    case.inputs["u"] = rows[..., :4].copy_(case.inputs["u"])
    case.cotangents["y"] = rows[..., 4:8].copy_(case.cotangents["y"])
    assert_matches(case, expected)
    assert_same_bits(case.results(), expected)


def test_some_gradients_only(device):
    case = lti_case(device, FP32)
    for names in (["u"], ["state"], ["a"], ["d"]):
        assert_same_bits(case.results(names), case.results())


def test_a_nan_stays_in_its_sequence_and_future(device):
    case = lti_case(device, BF16)
    clean = case()["y"]
    case.inputs["u"][40, 1, 2, 0] = math.nan
    clean[40:, 1, 2] = math.nan
    torch.testing.assert_close(case()["y"], clean, rtol=0, atol=0, equal_nan=True)


def test_autocast_narrows_the_signals_alone(device):
    case = lti_case(device, FP32)
    with torch.autocast(device, dtype=BF16):
        got = case()
    case.inputs["u"], case.cotangents["y"] = case.inputs["u"].to(BF16), case.cotangents["y"].to(BF16)
    results = case.results()
    assert_same_bits(got, results)
    assert_matches(case, results, TOLERANCE[BF16])
    assert results["grad b"].dtype == got["last"].dtype == FP32


def test_same_bits_on_every_run_and_any_threads(device):
    case = lti_case(device, BF16, steps=600, batch=5, states=64)
    first = case.results()
    for run in range(20):
        torch.set_num_threads(1 + run % 3)
        assert_same_bits(case.results(), first)


def test_a_wrong_result_is_noticed(device):
    assert_zeros_are_noticed(lti_case(device, BF16))


def test_empty_operands(device, fallbacks):
    for size in ("steps", "heads", "batch", "states", "channels"):
        check(lti_case(device, FP32, **{size: 0}))
    assert not fallbacks


def test_fallbacks_are_reported(device, fallbacks):
    for signals, sizes, reason in [
        (torch.float64, {}, "got torch.float64"),
        (BF16, {"states": 1025}, "1024 states"),
        (FP32, {"channels": 65, "carried": False}, "64 channels"),
    ]:
        case = lti_case(device, signals, **sizes)
        assert_matches(case, case.results())
        assert reason in fallbacks.pop() and not fallbacks
    with torch.autocast(device, dtype=BF16):
        assert [x.dtype for x in case().values()] == [BF16, FP32]


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("name", "spoil", "error", "message"),
    [
        ("u", lambda x: x[0], ValueError, r"u of shape \[steps, heads, batch, channels\]"),
        ("u", lambda x: x.long(), TypeError, "u in float32"),
        ("u", lambda x: None, TypeError, "u as a tensor"),
        ("a", lambda x: x[:1], ValueError, r"a of shape \[2, states\], got \[1, 20\]"),
        ("a", lambda x: x.cfloat(), TypeError, "a in float32"),
        ("b", lambda x: x.mT, ValueError, r"b of shape \[2, 20, 6\]"),
        ("c", lambda x: x.to("meta"), ValueError, "c on cpu"),
        ("d", lambda x: None, TypeError, "d as a tensor"),
        ("state", lambda x: x.transpose(0, 1), ValueError, r"state of shape \[2, 3, 20\]"),
    ],
)
def test_bad_arguments(device, name, spoil, error, message):
    inputs = lti_case(device, FP32).inputs
    with pytest.raises(error, match=message):
        ops.lti_scan(**inputs | {name: spoil(inputs[name])})


def test_bare_op_checks_its_operands(device, kernel):
    for sizes, message in [({"states": 1025}, "1 to 1024 states"), ({"steps": 0}, "at least one element")]:
        with pytest.raises(RuntimeError, match=message):
            kernel._ops.ops.lti_scan(*lti_case(device, FP32, **sizes).inputs.values())
    u, a, b, c, d, state = lti_case(device, FP32).inputs.values()
    with pytest.raises(RuntimeError, match="expected c of shape"):
        kernel._ops.ops.lti_scan(u, a, b, c[:, 1:], d, state)
