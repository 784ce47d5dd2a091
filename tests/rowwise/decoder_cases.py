"""Calls of the ops of a decoder, and their comparison with formulas.py. Operands and gradients are about 1 in size."""

import dataclasses
import math
from collections.abc import Callable

import torch

from hub_kernels import ops

from ..harness import poisoned_memory
from ..loss_formula import gradient_terms, random_labels
from . import formulas
from .cases import assert_close

NOISE = 2e-5  # of fp32 arithmetic
EPS = 0.25  # so large that it counts, and that no norm enlarges the noise much


def normal(shape, device, dtype, seed, spread=1.0, mean=0.0):
    """All but large tensors are the same on every device."""
    source = device if math.prod(shape) > 2**20 else "cpu"
    values = torch.randn(shape, device=source, generator=torch.Generator(source).manual_seed(seed))
    return (spread * values + mean).to(device, dtype)


def upstream_of(result, seed):
    """Its values are the same in every dtype. It has a mean, so that every term of a gradient counts."""
    values = normal(result.shape, result.device, torch.float32, 100 + seed, 32, 16).round().clamp(-128, 128) / 32
    return values.to(result.dtype) if result.dim() else torch.full_like(result, -1.5)


@dataclasses.dataclass
class Case:
    op: str
    arguments: dict
    frozen: tuple = ()
    upstream: Callable = upstream_of  # which gives None for a result that is not used

    def __call__(self):
        return named(getattr(ops, self.op)(**self.arguments))

    @property
    def tensors(self):
        return {name: one for name, one in self.arguments.items() if torch.is_tensor(one)}

    def given(self, **arguments):
        return dataclasses.replace(self, arguments=self.arguments | arguments)

    def but(self, **fields):
        return dataclasses.replace(self, **fields)

    def with_tensors(self, change):
        return self.given(**{name: change(tensor) for name, tensor in self.tensors.items()})

    def results(self, function=None):
        """The results by their places, and the gradient of each float that isn't frozen by its name."""
        floats = {name: one for name, one in self.tensors.items() if one.is_floating_point()}
        trained = {name: one.detach().requires_grad_() for name, one in floats.items() if name not in self.frozen}
        outs = named((function or getattr(ops, self.op))(**self.arguments | trained))
        pairs = [(out, self.upstream(out, place)) for place, out in outs.items() if out.requires_grad]
        used, upstreams = zip(*(pair for pair in pairs if pair[1] is not None), strict=True)
        grads = torch.autograd.grad(used, list(trained.values()), upstreams, materialize_grads=True)
        return {place: out.detach() for place, out in outs.items()} | dict(zip(trained, grads, strict=True))

    def expected(self):
        wide = self.with_tensors(lambda tensor: tensor.double() if tensor.is_floating_point() else tensor)
        if self.op == "add_rms_norm":
            wide = wide.given(rounded_to=self.dtype_of(0))
        return wide.results(getattr(formulas, self.op))

    def dtype_of(self, name):
        tensors = self.tensors
        if name in tensors:
            return tensors[name].dtype
        if self.op == "add_rms_norm":
            return torch.promote_types(tensors["x"].dtype, tensors["residual"].dtype)
        if self.op == "route":
            return torch.int64 if name == 0 else self.arguments.get("dtype", tensors["logits"].dtype)
        return torch.float32 if self.op == "cross_entropy" else next(iter(tensors.values())).dtype

    def floor_of(self, name, got):
        """The size of the terms that an element is the sum of."""
        if self.op == "cross_entropy" and name == "logits":
            options = {key: one for key, one in self.arguments.items() if key not in self.tensors}
            logits, labels = self.arguments["logits"].double(), self.arguments["labels"]
            loss = logits[..., 0] if options.get("reduction") == "none" else logits.new_zeros(())
            return gradient_terms(logits, labels, self.upstream(loss, 0), **options)
        if self.op in ("cross_entropy", "route", "gated_activation"):
            return 1 if self.op == "cross_entropy" else 0.25
        return 4 * max(next(iter(self.tensors.values())).numel() / got.numel(), 1) ** 0.5


def named(results):
    results = results if isinstance(results, tuple) else (results,)
    return {place: result for place, result in enumerate(results) if result is not None}


def assert_right(case, results, *, twice=(), coarse=()):
    """Each result is rounded once, but for those rounded `twice`. The `coarse` ones are sums of rounded terms."""
    expected, place = case.expected(), torch.finfo(next(iter(case.tensors.values())).dtype).eps
    assert results.keys() == expected.keys()
    for name, got in results.items():
        title = f"{name!r} with { {key: getattr(one, 'shape', one) for key, one in case.arguments.items()} }"
        assert got.dtype == case.dtype_of(name), title
        if got.is_floating_point():
            noise, floor = max(NOISE, place * (name in coarse)), case.floor_of(name, got)
            assert_close(got, expected[name], title, roundings=1 + (name in twice), floor=floor, noise=noise)
        else:
            assert torch.equal(got, expected[name]), title


def check(case, **allowances):
    with poisoned_memory():
        results, inference = case.results(), case()
    assert_right(case, results, **allowances)
    assert all(torch.equal(got, results[place]) for place, got in inference.items())
    return results


def norm_case(device, dtype, *shape, gated=False, **options):
    spreads = 1 + normal((*shape[:-1], 1), device, dtype, 3).abs()
    x, weight = normal(shape, device, dtype, 0, mean=0.25) * spreads, normal(shape[-1:], device, dtype, 1, 0.5, 1)
    gate = {"gate": normal(shape, device, dtype, 2, 2)} if gated else {}
    return Case("rms_norm", {"x": x, "weight": weight, "eps": EPS, **gate, **options})


def added_norm_case(device, dtype, *shape, **options):
    case = norm_case(device, dtype, *shape, **options)
    return case.but(op="add_rms_norm").given(residual=normal(shape, device, dtype, 2, 2))


def rope_case(device, dtype, width, *, heads=(5, 2), batch=2, tokens=3, table=None, normed=False, **options):
    """Cos and sin are unrelated numbers, so a mix-up between the entries of a pair's two features shows."""

    def heads_of(count, seed):
        by_token = normal((batch, tokens, count, width), device, dtype, seed)
        return by_token if options.get("head_axis") == 2 else by_token.transpose(1, 2)

    table = table or (batch, tokens, options.get("rotary_dim", width))
    tensors = {"q": heads_of(heads[0], 0), "k": heads_of(heads[1], 1) if heads[1:] else None}
    tensors |= {name: normal(table, device, dtype, 2 + seed).sin() for seed, name in enumerate(("cos", "sin"))}
    for seed, name in enumerate(("q_weight", "k_weight")[: len(heads) * normed]):
        tensors |= {name: normal((width,), device, dtype, 4 + seed, 0.25, 1), "eps": EPS}
    return Case("rope", tensors | options, frozen=("cos", "sin"))


def gate_case(device, dtype, *shape, joined=False, **options):
    gate, up = (normal(shape, device, dtype, seed, 2) for seed in range(2))
    tensors = {"gate": torch.cat([gate, up], -1)} if joined else {"gate": gate, "up": up}
    return Case("gated_activation", tensors | options)


def route_case(device, dtype, tokens, experts, top_k, *, biased=False, **options):
    bias = {"bias": normal((experts,), device, torch.float32, 1, 0.1)} if biased else {}
    logits = normal((tokens, experts), device, dtype, 0, 1.5)
    return Case("route", {"logits": logits, "top_k": top_k, **bias, **options}, frozen=("bias",))


def loss_case(device, dtype, *shape, **options):
    labels = random_labels(shape[:-1], shape[-1], device)
    return Case("cross_entropy", {"logits": normal(shape, device, dtype, 0, 3), "labels": labels, **options})
