"""Bad arguments, and calls that the native kernels can't take."""

import pytest
import torch

from hub_kernels import ops

from .cases import OPS, assert_matches, random_case


def test_bad_arguments(device):
    x, weight = torch.ones(3, 8, device=device), torch.ones(8, device=device)
    refused = [
        (TypeError, "x as a tensor, got list", ops.relu, [1.0]),
        (TypeError, "x in a floating-point dtype, got torch.int64", ops.softmax, x.long()),
        (TypeError, "x in a floating-point dtype, got torch.int64", ops.layer_norm, x.long()),
        (ValueError, "at least one axis", ops.layer_norm, x[0, 0]),
        (TypeError, "weight as a tensor, got tuple", ops.layer_norm, x, (8,)),
        (ValueError, r"weight of shape \[8\], as x's last axis, got \[7\]", ops.layer_norm, x, weight[1:]),
        (ValueError, r"bias of shape \[8\], as x's last axis, got \[3, 8\]", ops.layer_norm, x, weight, x),
        (ValueError, "bias on .*, as x is, got meta", ops.layer_norm, x, weight, weight.to("meta")),
        (TypeError, "at most 32 bits", ops.layer_norm, x, weight.double()),
        (TypeError, "eps as a number, got NoneType", ops.layer_norm, x, weight, weight, None),
    ]
    for kind, message, op, *arguments in refused:
        with pytest.raises(kind, match=message):
            op(*arguments)


def test_the_bare_ops_check_their_operands(device, kernel):
    native, x = kernel._ops.ops, torch.ones(3, 8, device=device)
    moments = x[:, :2]
    refused = [
        ("at least one element", native.softmax, x[:0]),
        ("in float32, bfloat16 or float16", native.relu, x.double()),
        (r"2\^30", native.softmax, x[0, :1].expand(2**30 + 1)),
        (r"weight of shape \[8\]", native.layer_norm, x, x[0, 1:], None, 1e-5),
        ("bias in Float", native.layer_norm, x, x[0], x[0].half(), 1e-5),
        (r"grad_out as \[3, 8\] in Float, got \[2, 8\]", native.softmax_backward, x[1:], x),
        ("grad_out as .* got .* in Half", native.relu_backward, x.half(), x),
        (r"moments of shape \[3, 2\]", native.layer_norm_backward, x, x, moments[1:], x[0]),
        ("weight in Float", native.layer_norm_backward, x, x, moments, x[0].half()),
    ]
    for message, op, *arguments in refused:
        with pytest.raises(RuntimeError, match=message):
            op(*arguments)


@pytest.mark.cpu_only
def test_out_of_memory(device):
    with pytest.raises(RuntimeError, match="can't allocate memory"):
        ops.softmax(torch.ones(1, 1).expand(2**30, 2**20))


@pytest.mark.parametrize("op", OPS)
def test_float64_runs_in_plain_pytorch(device, fallbacks, op):
    case = random_case(op, device, torch.float64, 3, 10)
    assert_matches(case, case.results(), noise=1e-12)
    assert fallbacks == [f"{op}: the kernels take float32, bfloat16 and float16, got torch.float64; cast the input"]


@pytest.mark.cpu_only
def test_other_kinds_of_tensor_run_in_plain_pytorch(device, fallbacks):
    x = torch.tensor([[-1.0, 2.0], [3.0, -4.0]])
    assert ops.relu(x.long()).tolist() == ops.relu(x.to_sparse()).to_dense().tolist() == [[0, 2], [3, 0]]
    nested = torch.nested.nested_tensor([x, x[:1]], layout=torch.jagged)
    torch.testing.assert_close(ops.layer_norm(nested).unbind()[0], ops.layer_norm(x))
    assert len(fallbacks) == 3


@pytest.mark.cpu_only
@pytest.mark.parametrize("op", OPS)
def test_a_build_that_is_only_the_reference(device, kernel, fallbacks, monkeypatch, op):
    monkeypatch.setattr(kernel.native, "DEVICE_TYPE", None)
    monkeypatch.setattr(kernel.functional, "ops", None)
    monkeypatch.setattr(kernel.autograd, "ops", None)
    case = random_case(op, device, torch.float32, 5, 37)
    assert_matches(case, case.results())
    assert fallbacks == []


@pytest.mark.parametrize(
    ("count", "dtype", "trained", "stock"),
    [
        (2**21 - 1, torch.float32, True, True),
        (2**21, torch.float32, True, False),
        (2**23 - 1, torch.float32, False, True),
        (2**23, torch.float32, False, False),
        (9, torch.half, False, False),
    ],
)
def test_small_fp32_relu_on_the_cpu_is_torchs(count, dtype, trained, stock):
    x = torch.ones(count, dtype=dtype, requires_grad=trained)
    with torch.autograd.profiler.profile(use_kineto=False) as profile:
        ops.relu(x)
    assert any(event.name == "aten::relu" for event in profile.function_events) == stock


@pytest.mark.cpu_only
def test_a_mask_must_fit_its_gradient(device, kernel):
    _, mask = kernel._ops.ops.relu_with_mask(torch.ones(512))
    with pytest.raises(RuntimeError, match=r"mask of shape \[2, 64\], got \[1, 64\]"):
        kernel._ops.ops.relu_backward_by_mask(torch.ones(513), mask)
