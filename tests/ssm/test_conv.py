"""The causal convolution against a float64 oracle."""

import functools
import math
import random

import pytest
import torch
import torch.nn.functional as F

from hub_kernels import ops

from ..harness import among_nans, assert_same_bits
from .conv_cases import DTYPES, conv_case  # noqa: F401 (conftest.py reads the first)
from .lti_cases import TOLERANCE, assert_close, assert_matches, assert_zeros_are_noticed, check


def test_equals_a_padded_conv1d(device):
    x, weight, bias = conv_case(device, torch.float32).inputs.values()
    y = ops.causal_conv1d(x, weight, bias)
    expected = F.conv1d(*(one.cpu().double() for one in (F.pad(x, (3, 0)), weight[:, None], bias)), groups=len(bias))
    assert_close(y, expected, TOLERANCE[torch.float32])
    assert y.mT.is_contiguous()


@pytest.mark.parametrize(
    ("batch", "channels", "length", "width"),
    [
        (1, 1, 1, 1),
        (3, 7, 2, 4),
        (2, 132, 129, 4),
        (1, 531, 300, 3),
        (5, 1028, 27, 2),
        (2, 18, 131, 1),
        (2, 132, 140, 7),
    ],
)
def test_shapes(device, dtype, batch, channels, length, width):
    check(conv_case(device, dtype, batch, channels, length, width))
    check(conv_case(device, dtype, batch, channels, length, width, bias=False, activation=None))


@pytest.mark.gpu
@pytest.mark.parametrize("length", [700, 1500])
def test_enough_work_for_longer_tiles(device, length):
    bounds = [[0, 61, 62, 120, 699, length]] * 2 + [[0, 58, 115, 300, 300, 650]] * 2
    check(conv_case(device, torch.bfloat16, 4, 6144, length, bounds=bounds))


def test_empty_sequences_and_unused_positions(device, dtype):
    results = check(conv_case(device, dtype, 1, length=70, bounds=[[0, 0, 40, 64, 64]]))
    assert not results["y"][..., 64:].any()
    assert not results["grad x"][..., 64:].any()


def test_packed_sequences(device, dtype):
    bounds = [[0, 13, 83, 91, 150], [0, 0, 1, 3, 129], [0, 127, 128, 130, 150], [0, 0, 0, 0, 0]]
    check(conv_case(device, dtype, 4, bounds=bounds))
    check(conv_case(device, dtype, 4, bounds=bounds, slots=4, index_dtype=torch.int64))


@pytest.mark.parametrize(
    ("length", "width", "slots"),
    [(1, 4, 3), (1, 4, 4), (3, 2, 9), (4, 3, 2), (5, 4, 3), (140, 4, 6), (1, 7, 7), (9, 8, 7)],
)
def test_state(device, dtype, length, width, slots):
    check(conv_case(device, dtype, 3, 530, length, width, slots=slots))


def random_case(device, dtype, seed):
    pick = random.Random(seed)
    batch, length, width = pick.randint(1, 3), pick.choice([1, 2, 5, 9, 40, 135]), pick.randint(1, 8)
    count = pick.randint(0, 6)
    bounds = [[0, *sorted(pick.choices(range(length + 1), k=count)), length] for _ in range(batch)]
    for edges in bounds[1:]:
        edges[-1] = pick.randint(edges[-2], length)
    slots = pick.choice([None, max(width - 1, 1), width + pick.randint(0, 6)])
    sizes = (batch, pick.choice([3, 20, 33]), length, width)
    return conv_case(device, dtype, *sizes, slots=slots, bounds=pick.choice([None, bounds, bounds]), seed=seed)


def test_random_problems(device):
    for seed in range(100):
        check(random_case(device, torch.float32, seed))


@pytest.mark.cpu_only
def test_reference_on_random_problems(device, fallbacks):
    for seed in range(50):
        check(random_case(device, torch.float64, seed))
    assert "got an argument in float64" in fallbacks[0]


def test_wider_filters_run_in_plain_pytorch(device, fallbacks):
    case = conv_case(device, torch.bfloat16, 1, width=9, slots=8, bounds=[[0, 4, 147, 150]])
    assert_matches(case, case.results())
    assert fallbacks == ["causal_conv1d: the kernels take a width of at most 8"]


def test_decoding_gives_the_bits_of_one_call(device, dtype):
    x, weight, bias = conv_case(device, dtype, length=40).inputs.values()
    buffer = x.new_full((2, 36, 9), math.nan)
    state = buffer[..., 1::2].zero_()
    run = functools.partial(ops.causal_conv1d, weight=weight, bias=bias, activation="swish")
    pieces = [run(piece, state=state) for piece in x.split([2, 0, 11, 3, 4] + [1] * 20, 2)]
    assert torch.equal(torch.cat(pieces, 2), run(x))
    assert torch.equal(state, x[..., -4:])
    assert buffer[..., ::2].isnan().all()


@pytest.mark.parametrize("layout", [{"row_gap": 12, "offset": 4}, {"row_gap": 1}, {"offset": 1}, {"step": 2}], ids=str)
def test_strided_views(device, dtype, layout):
    case = conv_case(device, dtype, bounds=[[0, 70, 150], [0, 2, 140]])
    strided = case.map(lambda tensor: among_nans(tensor, **layout))
    results, expected = strided.results(), case.results()
    assert_matches(case, results)
    assert_same_bits({name: results[name] for name in ("y", "grad x")}, expected)


def test_other_layouts(device):
    case = conv_case(device, torch.bfloat16, slots=3)
    check(case.map(torch.Tensor.contiguous))
    case = conv_case(device, torch.bfloat16)
    case.inputs["x"] = case.inputs["x"][:1].expand(2, -1, -1)
    case.inputs["weight"] = case.inputs["weight"].mT.contiguous().mT
    case.cotangents["y"] = case.cotangents["y"][0, 0, 0].expand(2, 36, 150)
    check(case)


@pytest.mark.cpu_only
def test_a_slice_of_a_projection_is_not_copied(device):
    x = torch.randn(2, 50, 100)[..., 30:67].mT
    with torch.profiler.profile(profile_memory=True) as profile:
        y = ops.causal_conv1d(x, torch.empty_like(x[0, :, :4]).zero_())
    assert sum(max(event.self_cpu_memory_usage, 0) for event in profile.events()) == y.nbytes + 37 * 4 * 4


def test_mixed_dtypes_and_autocast(device):
    case = conv_case(device, torch.float32, slots=4)
    narrow = conv_case(device, torch.float32, slots=4)
    narrow.inputs["x"], narrow.cotangents["y"] = case.inputs["x"].bfloat16(), case.cotangents["y"].bfloat16()
    narrow.inputs["bias"] = case.inputs["bias"] = case.inputs["bias"].half()
    expected = check(narrow)
    with torch.autocast(device, torch.bfloat16):
        assert_same_bits(case(), expected)
        results = case.results()
    assert torch.equal(results.pop("grad x"), expected["grad x"].float())
    assert_same_bits(results, expected)


@pytest.mark.parametrize("width", [2, 4])
def test_a_nan_reaches_only_the_tokens_that_see_it(device, width):
    case = conv_case(device, torch.float32, 1, length=30, width=width, bounds=[[0, 10, 25]])
    case.inputs["x"][0, 3, [9, 15, 25]] = math.nan
    results = case.results()
    assert results["y"][0].isnan().nonzero().tolist() == [[3, token] for token in (9, *range(15, 15 + width))]
    reached = [*range(10 - width, 10), *range(16 - width, 15 + width)]
    assert results["grad x"][0].isnan().nonzero().tolist() == [[3, token] for token in reached]


@pytest.mark.parametrize("width", [4, 5, 9], ids=["few taps", "more taps", "reference"])
@pytest.mark.parametrize(("begin", "end"), [(0, 10), (10, 12), (12, 25), (25, 30)])
@pytest.mark.parametrize("fault", [math.nan, math.inf])
def test_a_nan_or_an_infinity_stays_in_its_sequence(device, fallbacks, width, begin, end, fault):
    """The state goes with the first sequence and comes from the third. The last five positions are unused."""
    case = conv_case(
        device, torch.float32, 1, length=30, width=width, slots=max(4, width - 1), bounds=[[0, 10, 12, 25]]
    )
    clean = case.results()
    case.inputs["x"][..., begin:end] = case.cotangents["y"][..., begin:end] = fault
    if begin == 0:
        case.inputs["state"].fill_(fault)
    if end == 25:
        case.cotangents["updated"].fill_(fault)
    results = case.results()
    assert bool(fallbacks) == (width > 8)
    if begin < 25:
        for name in ("y", "grad x"):
            assert not results[name][..., begin:end].isfinite().any(), name
            results[name][..., begin:end] = clean[name][..., begin:end]
        for name in ("grad weight", "grad bias", *{0: ["grad state"], 12: ["updated"]}.get(begin, [])):
            assert not results.pop(name).isfinite().all(), name
    assert_same_bits(results, clean)


def test_large_sums(device):
    x = torch.tensor([-3e38, -200, -88.5, 0, 100, 3e38], device=device, requires_grad=True)
    y = ops.causal_conv1d(x[None, None], torch.ones(1, 1, device=device), activation="silu")
    torch.testing.assert_close(y[0, 0], x.relu())
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0].cpu(), torch.tensor([0, 0, 0, 0.5, 1, 1]))


@pytest.mark.parametrize("shape", [(0, 5, 3), (2, 0, 3), (2, 5, 0)])
def test_empty_input(device, shape):
    x, weight = (torch.ones(size, device=device, requires_grad=True) for size in (shape, (shape[1], 4)))
    state = torch.ones(*shape[:2], 3, device=device)
    y = ops.causal_conv1d(x, weight, state=state)
    y.sum().backward()
    assert y.shape == x.grad.shape == shape
    assert (state == 1).all() and not weight.grad.any()


def test_any_boundaries_stay_within_the_row(device, kernel):
    """Their values are checked only on the CPU, and not in a compiled graph."""
    x, weight, bias, state = conv_case(device, torch.float32, 8, slots=4).map(among_nans).inputs.values()
    bounds = torch.randint(-200, 400, (8, 9), device=device) * torch.tensor([1] * 7 + [2**40], device=device)[:, None]
    native = kernel._ops.ops
    y = native.causal_conv1d_update(x.mT, weight, bias, bounds, True, state)
    for result in (y, state, *native.causal_conv1d_backward(x.mT, weight, bias, bounds, True, x.mT)):
        assert result.isfinite().all()


def test_same_bits_20_times(device):
    case = conv_case(device, torch.bfloat16, 3, 600, 300)
    first = case.results()
    for _ in range(19):
        assert_same_bits(case.results(), first)


def test_a_wrong_result_is_noticed(device):
    assert_zeros_are_noticed(conv_case(device, torch.bfloat16, slots=4))


@pytest.mark.cpu_only
def test_threads_change_no_bit(device):
    case = conv_case(device, torch.float32, 2, 600, 300)
    expected = case.results()
    torch.set_num_threads(3)
    assert_same_bits(case.results(), expected)


def test_autograd_notices_the_update(device):
    x, weight, _, state = conv_case(device, torch.float32, slots=3).inputs.values()
    loss = (state * torch.ones_like(state, requires_grad=True)).sum()
    ops.causal_conv1d(x, weight, state=state)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": [1.0]}, TypeError, "x as a tensor"),
        ({"x": torch.ones(6, 9)}, ValueError, r"\[batch, channels, length\], got \[6, 9\]"),
        ({"x": torch.ones(1, 9, 6)}, ValueError, "as x.mT"),
        ({"x": torch.ones(1, 6, 9).long()}, TypeError, "x in float32"),
        ({"weight": torch.ones(6, 1, 4)}, ValueError, r"weight of shape \[channels, width\]"),
        ({"weight": torch.ones(6, 0)}, ValueError, "width of 1 or more"),
        ({"bias": torch.ones(5)}, ValueError, r"bias of shape \[6\]"),
        ({"bias": torch.ones(6, device="meta")}, ValueError, "bias on cpu"),
        ({"activation": "gelu"}, ValueError, "got 'gelu'"),
        ({"state": torch.ones(1, 6, 2)}, ValueError, r"state of shape \[1, 6, 3\], got \[1, 6, 2\]"),
        ({"state": torch.ones(1, 6, 1).expand(1, 6, 3)}, ValueError, "expanded"),
        ({"cu_seqlens": torch.tensor([0, 5, 10])}, ValueError, "at most 9"),
        ({"cu_seqlens": torch.tensor([0.0, 9.0])}, TypeError, "int32 or int64"),
        ({"x": torch.ones(1, 6, 1).expand(1, 6, 2**30 + 1)}, RuntimeError, r"at most 2\^30"),
    ],
)
def test_bad_input_leaves_the_state_alone(device, change, error, message):
    arguments = {"x": torch.zeros(1, 6, 9), "weight": torch.ones(6, 4), "state": torch.ones(1, 6, 3)} | change
    with pytest.raises(error, match=message):
        ops.causal_conv1d(**arguments)
    assert (arguments["state"] == 1).all()
