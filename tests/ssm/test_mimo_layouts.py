"""Strided inputs, other dtypes, autocast, and what a backward pass keeps."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from hub_kernels import ops

from ..harness import among_nans, assert_same_bits, poisoned_memory
from .mimo_cases import PER_TOKEN, assert_matches, check, decode, random_case, without

LAYOUTS = {
    "aligned rows": lambda tensor: among_nans(tensor, offset=8, row_gap=24),
    "odd start": lambda tensor: among_nans(tensor, offset=1),
    "odd rows": lambda tensor: among_nans(tensor, row_gap=3),
    "every other": lambda tensor: among_nans(tensor, step=2),
    "time first": lambda tensor: tensor.transpose(0, 1).contiguous().transpose(0, 1) if tensor.dim() > 1 else tensor,
    "time last": lambda tensor: tensor.movedim(1, -1).contiguous().movedim(-1, 1) if tensor.dim() > 1 else tensor,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_views(device, layout):
    case = random_case(device, length=37, carried=True)
    expected = case.expected()
    case = case.replace(**{name: LAYOUTS[layout](tensor) for name, tensor in case.tensors.items()})
    case.cotangents = {name: LAYOUTS[layout](tensor) for name, tensor in case.cotangents.items()}
    with poisoned_memory():
        assert_matches(case, case.results(), expected)


def test_expanded_inputs_and_gradient(device):
    case = random_case(device)
    omega, b, grad_y = case.tensors["omega"], case.tensors["b"], case.cotangents["y"]
    case.cotangents["y"] = grad_y[:1, :1, :1, :1].expand_as(grad_y)
    check(case.replace(omega=omega[:, :, :1].expand_as(omega), b=b[:1].expand_as(b)))


@pytest.mark.slow
def test_offsets_past_2_to_the_31(device):
    """It has no norm: among this many tokens some o is near zero, and the norm of that is ill-conditioned."""
    sizes = {"batch": 1, "length": 66_000, "heads": 2, "width": 8, "rank": 1, "groups": 1, "states": 16}
    case = random_case(device, torch.bfloat16, present=without("norm_w"), **sizes)
    compact = case.results()
    assert_matches(case, compact, case.expected())
    projection = torch.empty(1, 66_000, 32_768, dtype=torch.bfloat16, device=device)
    places = [(case.tensors, name) for name in ("x", "z", "b", "c", "omega")] + [(case.cotangents, "y")]
    for columns, (owner, name) in zip(projection.split(16, -1), places, strict=False):
        owner[name] = columns.unflatten(-1, owner[name].shape[2:]).copy_(owner[name])
    assert_same_bits(case.results(), compact)


def test_every_input_in_16_bits(device):
    case = random_case(device, torch.bfloat16, carried=True)
    results = check(case.replace(**{name: tensor.bfloat16() for name, tensor in case.tensors.items()}))
    assert results["last.state"].dtype == torch.float32


@pytest.mark.cpu_only
def test_small_inputs_in_float64(device):
    case = random_case(device, carried=True)
    check(case.widened().replace(**{name: case.tensors[name] for name in "xbcz"}))


def test_autocast(device):
    def under_autocast(**arguments):
        with torch.autocast(device, torch.bfloat16):
            return ops.mimo_scan(**arguments)

    case = random_case(device, torch.bfloat16, carried=True)
    results = case.replace(x=case.tensors["x"].float(), c=case.tensors["c"].float()).results(under_autocast)
    assert (results["y"].dtype, results["x"].dtype) == (torch.bfloat16, torch.float32)
    assert_same_bits(results, case.results())
    token = case.tokens(0).replace(x=case.tensors["x"][:, 0].float()).arguments()
    del token["return_state"]
    with torch.autocast(device, torch.bfloat16):
        assert ops.mimo_step(**token).dtype == torch.bfloat16


@pytest.mark.cpu_only
def test_only_some_inputs_need_a_gradient(device):
    case = random_case(device, length=9, carried=True)
    case.cotangents = {"y": case.cotangents["y"]}
    expected = case.results()
    for name, tensor in case.tensors.items():
        leaf = tensor.clone().requires_grad_()
        case.replace(**{name: leaf}).outputs()["y"].backward(case.cotangents["y"])
        assert torch.equal(leaf.grad, expected[name]), name


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls.append((op.__name__.split(".")[0], op(*args, **(kwargs or {}))))
        return self.calls[-1][1]


@pytest.mark.cpu_only
def test_mamba2_and_a_step_are_one_op_each(device):
    token = random_case(device, torch.bfloat16, carried=True).tokens(0).arguments()
    del token["return_state"]
    case = random_case(device, torch.bfloat16, rank=1, present=("z", "skip"))
    with Calls() as seen:
        case.outputs()
        ops.mimo_step(**token)
    assert [name for name, _ in seen.calls] == ["mimo_scan", "mimo_step"]
    assert [result.numel() for result in seen.calls[0][1][1:]] == [0, 0]


@pytest.mark.cpu_only
def test_what_is_saved(device, kernel):
    case = random_case(device, length=256, present=without("trap"))
    case = case.replace(**{name: among_nans(case.tensors[name], row_gap=8) for name in PER_TOKEN if name != "trap"})
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        case.results()
    inputs = {tensor.data_ptr() for tensor in case.tensors.values()}
    checkpoints = 256 // kernel.mimo.native.checkpoint_interval(2)
    assert [one.shape for one in saved if one.data_ptr() not in inputs] == [
        (2, 256, 4, 8),
        (checkpoints * 2 * 4 * 16 * 32,),
    ]


@pytest.mark.slow
@pytest.mark.parametrize("axis", [0, 1, 2], ids=["samples", "tokens", "heads"])
@pytest.mark.parametrize("stride", [2**31 - 64, 2**31 + 64], ids=["under", "over"])
def test_strides_around_4_gib(device, axis, stride):
    case = random_case(device, torch.bfloat16, batch=2, length=2, heads=2, carried=True)
    x = case.tensors["x"]
    strides = [stride if one == axis else x.stride(one) for one in range(4)]
    spread = case.replace(x=torch.empty_strided(x.shape, strides, dtype=x.dtype, device=device).copy_(x))
    assert_same_bits(spread.results(), case.results())
    assert_same_bits(decode(spread), decode(case))
