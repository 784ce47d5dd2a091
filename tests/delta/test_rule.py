"""The gated delta rule and its gradients, against the recurrence."""

import pytest
import torch
import torch.nn.functional as F

from hub_kernels import ops

from ..harness import among_nans, assert_same_bits, change_limit, reference_package, run_with_capability
from .cases import EXTREMES, assert_close, assert_right, make_call, outcome, recurrence

gpu = pytest.mark.gpu


@pytest.mark.parametrize("length", [1, 63, 64, 65, 200])
def test_lengths(device, dtype, kda, length):
    assert_right(make_call(device, dtype, kda, batch=2, length=length))


@pytest.mark.parametrize(
    ("heads", "widths"),
    [((1, 1), (1, 2)), ((2, 6), (5, 3)), ((3, 3), (17, 70)), ((1, 1), (96, 192)), ((1, 1), (256, 256))],
)
def test_sizes(device, dtype, kda, heads, widths):
    length = 66 if device == "cuda" or max(widths) < 100 else 5
    assert_right(make_call(device, dtype, kda, length=length, heads=heads, widths=widths, normalize_qk=widths[0] > 1))


@gpu
@pytest.mark.parametrize("widths", [(32, 32), (64, 64), (64, 128), (128, 64), (128, 128), (128, 256), (256, 128)])
def test_sizes_of_models(device, dtype, kda, widths):
    assert_right(make_call(device, dtype, kda, batch=2, length=300, heads=(2, 4), widths=widths))


@pytest.mark.cpu_only
@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16])
def test_16_bits_on_the_cpu(device, narrow):
    assert_right(make_call(device, narrow, False, widths=(20, 35)))


@pytest.mark.parametrize("extreme", EXTREMES)
def test_where_shortcuts_fail(device, dtype, kda, extreme):
    sizes = {"length": 200, "widths": (128, 128)} if device == "cuda" else {}
    call = make_call(device, dtype, kda, **sizes)
    assert_right(call | EXTREMES[extreme](call))


@pytest.mark.parametrize(
    "options",
    [{"state": None}, {"return_state": False}, {"state": None, "return_state": False}, {"scale": 0.7}],
    ids=str,
)
def test_options(device, dtype, options):
    assert_right(make_call(device, dtype, False, **options))


def test_without_the_norm(device, dtype, kda):
    call = make_call(device, dtype, kda, normalize_qk=False)
    assert_right(call | {"k": call["k"] / 5})


def test_gates_and_states_in_16_bits(device):
    call = make_call(device, torch.bfloat16, False)
    assert_right(call | {name: call[name].bfloat16() for name in ("g", "beta", "state")})


def test_a_gradient_of_the_last_state_alone(device, dtype):
    def last_of(function):
        return lambda **call: function(**call | {"return_state": True})[1]

    call = make_call(device, dtype, False, return_state=False)
    assert_close(outcome(call, last_of(ops.gated_delta_rule)), outcome(call, last_of(recurrence), wide=True), dtype)


def assert_right_by_chunks(call):
    """test_the_reference holds this quicker oracle to the recurrence."""
    assert_right(call, reference_package("delta").gated_delta_rule)


@pytest.mark.parametrize("by_channel", [False, pytest.param(True, marks=gpu)], ids=["gated", "kda"])
def test_100_000_tokens(device, dtype, by_channel):
    """The first head never decays."""
    heads, widths = ((1, 2), (64, 64)) if device == "cuda" else ((1, 1), (8, 8))
    call = make_call(device, dtype, by_channel, length=100_000, heads=heads, widths=widths)
    call["g"][:, :, 0] = 0
    assert_right_by_chunks(call)


@gpu
@pytest.mark.parametrize("decay", [0, 1e-3, 1, 30])
@pytest.mark.parametrize(
    "shape", [{"length": 8192}, {"batch": 4, "length": 2048}, {"lengths": (1, 3000, 0, 700, 4491)}]
)
def test_the_heads_of_qwen(device, shape, decay):
    call = make_call(device, torch.bfloat16, False, heads=(16, 32), widths=(128, 128), **{"length": 8192} | shape)
    assert_right_by_chunks(call | {"g": call["g"] * decay})


@pytest.mark.parametrize("with_states", [False, True])
@pytest.mark.parametrize("lengths", [(0, 1, 63, 0, 0, 65, 2, 0), (64, 64, 3), (7, 70), (0, 1), (1,) * 20], ids=str)
def test_packed_sequences(device, dtype, kda, lengths, with_states):
    """Some leave positions unused."""
    options = {} if with_states else {"state": None}
    assert_right(make_call(device, dtype, kda, length=131, lengths=lengths, **options))


def test_a_sequence_that_is_not_finite_spoils_no_other(device, dtype, kda):
    call = make_call(device, dtype, kda, length=140, lengths=(30, 40, 60))
    expected = outcome(call)
    for name in ("q", "k", "v", "g", "beta"):
        call[name][:, 30:70] = call[name][:, 130:] = torch.nan
    call["state"][1] = torch.nan
    for name, got in outcome(call).items():
        kept = [0, 2] if name in ("last", "grad_state") else (0, [*range(30), *range(70, 140)])
        assert torch.equal(got[kept], expected[name][kept]), name


@pytest.mark.parametrize("bounds", [[-5, 90, 10, 2**31 - 1], [70, 0, 70, 0], [-(2**31), 2**31 - 1, 3, 40]], ids=str)
def test_bounds_that_nobody_checked_lead_to_no_stray_read(kernel, device, dtype, bounds):
    """On a GPU or in a graph they reach the kernel."""
    call = make_call(device, dtype, False, lengths=(1, 1, 1))
    operands = [among_nans(call[name], offset=4096) for name in ("q", "k", "v", "g", "beta", "state")]
    arguments = (*operands, torch.tensor(bounds, device=device, dtype=torch.int32), True, 1.0)
    y, last = kernel.autograd.delta_rule(*arguments, True)
    grads = kernel.autograd.delta_rule_backward(*arguments, torch.ones_like(y), last)
    assert last.isfinite().all() and grads[-1].isfinite().all()


def test_views_of_one_projection(device, dtype, kda):
    call = make_call(device, dtype, kda, batch=2, heads=(2, 4))
    parts = [call[name].flatten(2) for name in "qkv"]
    views = among_nans(torch.cat(parts, 2), row_gap=16).split([part.shape[2] for part in parts], 2)
    split = {name: view.view(call[name].shape) for name, view in zip("qkv", views, strict=True)}
    assert_same_bits(outcome(call | split), outcome(call))


def test_heads_first_and_expanded_operands(device, dtype):
    call = make_call(device, dtype, False, batch=2, heads=(2, 4))
    views = {name: call[name].transpose(1, 2).contiguous().transpose(1, 2) for name in ("q", "v", "g")}
    views |= {name: call[name][:1].expand_as(call[name]) for name in ("k", "beta", "state")}
    assert_same_bits(outcome(call | views), outcome(call | {name: one.contiguous() for name, one in views.items()}))


@gpu
@pytest.mark.slow
def test_offsets_past_32_bits(device):
    if torch.cuda.mem_get_info()[0] < 12 * 2**30:
        pytest.skip("needs 12 GiB")
    call = make_call(device, torch.bfloat16, False, length=130, widths=(128, 128))
    room = torch.empty(130, 2**25, device=device, dtype=torch.bfloat16)
    views = {name: room[None, :, 256 * at :] for at, name in enumerate("qkv")}
    views = {name: one[..., : call[name][0, 0].numel()].view(call[name].shape) for name, one in views.items()}
    assert_same_bits(outcome(call | {name: one.copy_(call[name]) for name, one in views.items()}), outcome(call))


@pytest.mark.cpu_only
def test_any_number_of_threads_gives_the_same_bits(device):
    call = make_call(device, torch.float32, False, length=200, heads=(3, 6), lengths=(130, 70))
    expected = outcome(call)
    torch.set_num_threads(3)
    assert_same_bits(outcome(call), expected)


@pytest.mark.cpu_only
def test_heads_are_padded_as_on_a_gpu(kernel, device, kda, monkeypatch):
    change_limit(kernel, monkeypatch, kernel.functional, "WIDTH_STEP", 8)
    assert_right(make_call(device, torch.float32, kda, length=9, widths=(5, 11)))


@pytest.mark.parametrize("shape", [{"length": 0}, {"batch": 0}, {"length": 0, "lengths": (0, 0)}], ids=str)
def test_no_tokens(device, shape, fallbacks):
    call = make_call(device, torch.float32, False, **shape)
    got = outcome(call)
    assert got["y"].shape == call["v"].shape and torch.equal(got["last"], call["state"]) and not fallbacks


def test_wider_heads_take_the_reference(device, fallbacks):
    assert_right(make_call(device, torch.float32, False, length=3, widths=(264, 8)))
    assert fallbacks == ["gated_delta_rule: the kernels take head sizes of at most 256"]


@pytest.mark.parametrize("change", ["weak decays after a very strong one", "cleared states", "beta up to 2"])
@pytest.mark.parametrize("lengths", [None, (0, 1, 66, 0)])
def test_the_reference(kda, lengths, change):
    call = make_call("cpu", torch.float32, kda, lengths=lengths)
    call |= EXTREMES[change](call)
    got = outcome(call, reference_package("delta").gated_delta_rule, wide=True)
    assert_close(got, outcome(call, recurrence, wide=True), torch.float64)


def test_the_oracle_recalls_what_it_was_told():
    """With beta 1, a key's old value is replaced, and that of an orthogonal key only decays."""
    k, v = F.one_hot(torch.tensor([0, 1, 0]), 2).double(), torch.tensor([[3.0], [5.0], [7.0]]).double()
    g, beta = torch.full((1, 3, 1), 0.5).double().log(), torch.ones(1, 3, 1).double()
    _, state = recurrence(k[None, :, None], k[None, :, None], v[None, :, None], g, beta, return_state=True)
    assert state.flatten().tolist() == [7.0, 2.5]


ON_ANOTHER_INSTRUCTION_SET = """
import torch
from tests.delta.cases import assert_right, make_call

for dtype, kda in ((torch.float32, True), (torch.bfloat16, False)):
    assert_right(make_call("cpu", dtype, kda, widths=(19, 70), lengths=(3, 66)))
print("right")
"""


@pytest.mark.slow
@pytest.mark.parametrize("capability", ["default", "avx2"])
def test_lower_instruction_sets(capability):
    assert run_with_capability(capability, "-c", ON_ANOTHER_INSTRUCTION_SET) == "right\n"
