"""Random experts layers, an independent float64 oracle, and the comparison of the two."""

import dataclasses
import math

import torch
import torch.nn.functional as F

from hub_kernels import ops
from hub_kernels.ops.moe import ClampedGate

from ..harness import assert_same_bits, poisoned_memory

# Of the relative error's norm. In 16 bits it is one step of the format: a gradient passes through four roundings.
TOLERANCE = {torch.bfloat16: 2**-7, torch.float16: 2**-10, torch.float32: 2e-6, torch.float64: 1e-13}
WORST_ROW_FACTOR = 4

FUNCTIONS = {
    "identity": lambda x: x,
    "silu": lambda x: x / (1 + torch.exp(-x)),
    "gelu": lambda x: x * (1 + torch.erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "relu": lambda x: x * (x > 0),
    "relu2": lambda x: x * x * (x > 0),
}


@dataclasses.dataclass
class Layer:
    tensors: dict  # the differentiable arguments, by name
    ids: torch.Tensor
    grad_out: torch.Tensor
    options: dict

    def __call__(self, function=ops.moe_experts, **replacements):
        return function(top_k_index=self.ids, **(self.tensors | self.options | replacements))

    def results(self, function=ops.moe_experts, trainable=None):
        """The output and the gradients, by name."""
        leaves = {name: self.tensors[name].detach().requires_grad_() for name in trainable or self.tensors}
        out = self(function, **leaves)
        grads = torch.autograd.grad(out, list(leaves.values()), self.grad_out.to(out.dtype))
        return {"out": out.detach(), **dict(zip(leaves, grads, strict=True))}

    def expected(self):
        wide = {name: tensor.double() for name, tensor in self.tensors.items()}
        return dataclasses.replace(self, tensors=wide).results(oracle)


def random_layer(
    device, dtype, *, tokens=24, hidden=40, inner=24, experts=5, top_k=2, ids=None, counts=None, bias=False,
    transposed=False, seed=0, **options,
):  # fmt: skip
    """Pre-activations and outputs are of order 1. The values are the same on every device."""
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape, scale=1.0):
        return (torch.randn(shape, generator=generator).to(device) * scale).to(dtype)

    def weight(width_out, width_in):
        shape = (width_in, width_out) if transposed else (width_out, width_in)
        values = normal(experts, *shape, scale=width_in**-0.5)
        return values.mT if transposed else values

    if counts is not None:
        experts, ids = len(counts), ids_with_counts(counts, top_k)
    elif ids is None:
        ids = torch.rand(tokens, experts, generator=generator).topk(top_k).indices
    tokens, up_width = len(ids), 2 * inner if options.get("gated", True) else inner
    tensors = {
        "hidden": normal(tokens, hidden),
        "up_proj": weight(up_width, hidden),
        "down_proj": weight(hidden, inner),
        "top_k_weights": (0.25 + torch.rand(ids.shape, generator=generator)).to(device, dtype),
    }
    if bias:
        tensors |= {"up_bias": normal(experts, up_width, scale=0.5), "down_bias": normal(experts, hidden, scale=0.5)}
    return Layer(tensors, ids.to(device), normal(tokens, hidden), options)


def ids_with_counts(counts, top_k):
    """A shuffled routing in which expert e has counts[e] slots. Spare slots of the last token are skipped."""
    ids = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    ids = F.pad(ids, (0, -len(ids) % top_k), value=-1)
    return ids[torch.randperm(len(ids), generator=torch.Generator().manual_seed(0))].view(-1, top_k)


def clamped_gate(dtype, near, *, alpha=1.0, up_offset=0.0, clamp_output=False):
    """A gate that clamps midway between two values of the dtype, so that rounding moves no value across the kink."""
    limit = near + 2 ** math.floor(math.log2(near)) * torch.finfo(dtype).eps / 2
    if not clamp_output:
        return ClampedGate(limit, alpha, up_offset)
    # The limit applies to swish(gate) and to up, so choose the alpha at which both kinks lie at such midpoints.
    gate_kink = limit + 2 ** math.floor(math.log2(near)) / 4
    return ClampedGate(limit, math.log(limit / (gate_kink - limit)) / gate_kink, up_offset, True)


def oracle_gate(pre, activation, gated, interleaved):
    if callable(activation):
        return activation(pre)
    if not gated:
        return FUNCTIONS[activation](pre)
    gate, up = pre.unflatten(1, (-1, 2)).unbind(2) if interleaved else pre.unflatten(1, (2, -1)).unbind(1)
    if isinstance(activation, str):
        return FUNCTIONS[activation](gate) * up
    limit = activation.limit
    if not activation.clamp_output:
        gate = torch.where(gate > limit, limit, gate)
    swish = gate * torch.sigmoid(activation.alpha * gate)
    if activation.clamp_output:
        swish = torch.where(swish > limit, limit, swish)
    return swish * (torch.where(up.abs() > limit, limit * up.sign(), up) + activation.up_offset)


def oracle(
    hidden, up_proj, down_proj, top_k_index, top_k_weights, activation="silu", gated=True, interleaved=False,
    up_bias=None, down_bias=None,
):  # fmt: skip
    """One expert after another."""
    ups, downs = up_proj.unbind(), down_proj.unbind()
    tokens, outputs = [], []
    # The first expert always runs, so that every input has a gradient.
    for expert in sorted({0, *top_k_index.unique().tolist()} & set(range(len(ups)))):
        token, choice = torch.where(top_k_index == expert)
        pre = hidden[token] @ ups[expert].T + (0 if up_bias is None else up_bias[expert])
        act = oracle_gate(pre, activation, gated, interleaved)
        rows = act @ downs[expert].T + (0 if down_bias is None else down_bias[expert])
        tokens.append(token)
        outputs.append(rows * top_k_weights[token, choice, None])
    return torch.zeros_like(hidden).index_add(0, torch.cat(tokens), torch.cat(outputs))


def assert_close(got, expected, dtype, name="out", least_sizes=None):
    """By the norm of the whole error, and by the worst row. A small row is measured against a typical one."""
    assert got.shape == expected.shape, name
    assert got.isfinite().all(), f"{name} is not finite"
    if not expected.any():
        assert not got.any(), f"{name} should be zero"
        return
    errors, sizes = (got.double() - expected).norm(dim=-1).flatten(), expected.norm(dim=-1).flatten()
    assert not errors[sizes == 0].any(), f"{name} has rows that should be zero"
    if least_sizes is not None:
        sizes = sizes.maximum(least_sizes)
    error = (errors.norm() / sizes.norm()).item()
    worst, row = (errors / sizes.clamp(min=sizes[sizes > 0].square().mean().sqrt())).max(0)
    message = f"{name}: relative error {error:.2e}, and {worst:.2e} in row {row} of {len(sizes)}"
    assert error <= TOLERANCE[dtype], message
    assert worst <= WORST_ROW_FACTOR * TOLERANCE[dtype], message


def assert_all_close(results, expected, dtype):
    for name, got in results.items():
        # A score's gradient is an expert's output times a gradient of order 1, summed. The sum may cancel by chance,
        # but its rounding error still scales with the output.
        least_sizes = expected["out"].norm(dim=-1) if name == "top_k_weights" else None
        assert_close(got, expected[name], dtype, name, least_sizes)


def check(layer):
    """Inference and training match the oracle, and poisoned memory changes no bit. Returns the training results."""
    dtype, expected = layer.tensors["hidden"].dtype, layer.expected()
    out = layer()
    assert out.dtype == dtype
    assert_close(out, expected["out"], dtype, "out without gradients")
    results = layer.results()
    assert_all_close(results, expected, dtype)
    with poisoned_memory():
        assert_same_bits({"inference": layer(), **layer.results()}, {"inference": out, **results})
    return results
