"""The `layers` of each shipped kernel, through Hugging Face's `kernelize`, beside the code that they replace."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import hub_kernels
from hub_kernels.build import workspace

from ..delta.cases import recurrence
from ..harness import one_thread  # noqa: F401 (a fixture)

kernels = pytest.importorskip("kernels")
randn = torch.randn


def host(forward, **attributes):
    module = type("Host", (nn.Module,), {"forward": forward})()
    for name, value in attributes.items():
        setattr(module, name, nn.Parameter(value) if torch.is_tensor(value) else value)
    return module


def rms_norm(self, x):
    return functional.rms_norm(x, (8,), self.weight, self.variance_epsilon)


def rotary(self, q, k, cos, sin, unsqueeze_dim=1):
    cos, sin = cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim)
    return tuple(x * cos + torch.cat([-x[..., 4:], x[..., :4]], -1) * sin for x in (q, k))


def layer_norm(self, x):
    return functional.layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)


def silu_and_mul(self, x):
    return functional.silu(x[..., :8]) * x[..., 8:]


def experts(self, x, index, weights):
    inner = silu_and_mul(self, torch.einsum("tkoi,ti->tko", self.gate_up_proj[index], x))
    return torch.einsum("tkoi,tki,tk->to", self.down_proj[index], inner, weights)


def sinks(self, q, k, v):
    seen = torch.ones(5, 5, dtype=torch.bool).tril().triu(1 - self.sliding_window)
    scores = (q @ k.mT / 8**0.5).masked_fill(~seen, -torch.inf)
    return torch.cat([scores, self.sinks.view(1, 2, 1, 1).expand(1, 2, 5, 1)], -1).softmax(-1)[..., :5] @ v


def head(self, x, labels):
    return functional.cross_entropy(functional.linear(x, self.weight, self.bias), labels)


def attention(self, q, k, v, mask=None):
    return functional.scaled_dot_product_attention(q, k, v)


def conv(self, x):
    return functional.conv1d(x, self.weight, self.bias, padding=2, groups=4)[..., :6]


def delta_rule(self, q, k, v, g, beta):
    return recurrence(q, k, v, g, beta, normalize_qk=self.normalize_qk)


CASES = {
    "delta.GatedDeltaRule": lambda: (
        host(delta_rule, normalize_qk=True),
        *(*randn(3, 1, 5, 2, 8), -torch.rand(1, 5, 2), torch.rand(1, 5, 2)),
    ),
    "rowwise.RMSNorm": lambda: (host(rms_norm, weight=randn(8), variance_epsilon=0.1), randn(3, 8)),
    "rowwise.ApplyRotary": lambda: (host(rotary), *randn(2, 1, 5, 2, 8), *randn(2, 1, 5, 8), 2),
    "rowwise.LayerNorm": lambda: (
        host(layer_norm, normalized_shape=(8,), weight=randn(8), bias=None, eps=0.1),
        randn(3, 8),
    ),
    "rowwise.SiluAndMul": lambda: (host(silu_and_mul), randn(3, 16)),
    "moe.SwigluExperts": lambda: (
        host(experts, gate_up_proj=randn(3, 16, 8), down_proj=randn(3, 8, 8)),
        *(randn(2, 8), torch.tensor([[0, 2], [1, 0]]), randn(2, 2)),
    ),
    "attention.SinkAttention": lambda: (host(sinks, sinks=randn(2), sliding_window=3), *randn(3, 1, 2, 5, 8)),
    "gemm.LinearCrossEntropy": lambda: (
        host(head, weight=randn(5, 8), bias=randn(5)),
        randn(2, 8),
        torch.tensor([4, -100]),
    ),
    "mra.MraAttention": lambda: (host(attention, num_blocks=4), *randn(3, 1, 2, 64, 8)),
    "ssm.CausalConv1d": lambda: (host(conv, weight=randn(4, 1, 3), bias=randn(4)), randn(2, 4, 6)),
}


def test_every_layer_has_a_case():
    packages = {name: hub_kernels.get_kernel(name, device="cpu") for name in workspace.members()}
    assert {f"{name}.{layer}" for name, package in packages.items() for layer in package.layers.__all__} == set(CASES)


@pytest.mark.parametrize("case", CASES)
def test_a_layer_computes_what_it_replaces(case):
    torch.manual_seed(0)
    name, layer_name = case.split(".")
    layer = getattr(hub_kernels.get_kernel(name, device="cpu").layers, layer_name)
    module, *arguments = CASES[case]()
    expected = module(*arguments)
    kernels.replace_kernel_forward_from_hub(type(module), case)
    repository = type("Loaded", (), {"load": lambda self: layer})()
    with kernels.use_kernel_mapping({case: {"cpu": repository}}):
        kernels.kernelize(module, mode=kernels.Mode.TRAINING | kernels.Mode.TORCH_COMPILE, device="cpu")
    assert module.forward.__func__ is layer.forward
    torch.testing.assert_close(module(*arguments), expected, atol=1e-4, rtol=1e-4)
