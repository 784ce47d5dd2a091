"""Calls of the ops, and what float64 makes of them."""

import dataclasses

import torch

from hub_kernels import ops

OPS = ("layer_norm", "softmax", "relu")


def plain_layer_norm(x, weight=None, bias=None, eps=1e-5):
    deviation = x - x.mean(-1, keepdim=True)
    out = deviation / (deviation.square().mean(-1, keepdim=True) + eps).sqrt()
    return out * (1 if weight is None else weight) + (0 if bias is None else bias)


PLAIN = {"layer_norm": plain_layer_norm, "softmax": lambda x: x.softmax(-1), "relu": torch.relu}


@dataclasses.dataclass
class Case:
    op: str
    inputs: dict
    grad_out: torch.Tensor
    frozen: tuple = ()

    def __call__(self, function=None):
        return (function or getattr(ops, self.op))(**self.inputs)

    def results(self, function=None):
        """The result, and the gradient of each input that isn't frozen."""
        trained = {name: one.detach().requires_grad_() for name, one in self.inputs.items() if name not in self.frozen}
        out = (function or getattr(ops, self.op))(**self.inputs | trained)
        grads = torch.autograd.grad(out, list(trained.values()), self.grad_out.to(out.dtype))
        return {"out": out.detach(), **dict(zip(trained, grads, strict=True))}

    def expected(self):
        return self.with_tensors(torch.Tensor.double).results(lambda x, **others: PLAIN[self.op](x, **others))

    def with_tensors(self, change):
        inputs = {name: change(tensor) for name, tensor in self.inputs.items()}
        return dataclasses.replace(self, inputs=inputs, grad_out=change(self.grad_out))


def random_case(op, device, dtype, *shape):
    generator = torch.Generator(device).manual_seed(0)

    def normal(*shape):
        return torch.randn(shape, device=device, generator=generator)

    # Rows differ in their mean and spread, and the gradient has a mean too, so that every term of the formulas counts.
    inputs = {"x": normal(*shape) * (1 + normal(*shape[:-1], 1).abs()) + normal(*shape[:-1], 1)}
    if op == "layer_norm":
        inputs |= {"weight": 1 + normal(shape[-1]) / 2, "bias": normal(shape[-1])}
    return Case(op, inputs, normal(*shape) + 0.5).with_tensors(lambda tensor: tensor.to(dtype))


def assert_close(got, expected, name="out", *, roundings=1, floor=0.0, noise=2e-5):
    """Allows that many roundings to the dtype, and fp32's noise on the element and on `floor`."""
    info = torch.finfo(got.dtype)
    assert got.shape == expected.shape, name
    allowed = roundings * info.eps / 2 * (expected.abs() + info.tiny) + noise * (expected.abs() + floor) + 1e-34
    wrong = ~((got.double() - expected).abs() <= allowed)
    assert not wrong.any(), f"{name} of {list(got.shape)} is wrong at {wrong.nonzero()[:3].tolist()}"


def assert_matches(case, results, expected=None, noise=2e-5):
    """Sums cancel, so their floor is the size of their terms."""
    expected = expected or case.expected()
    x, grad_out = case.inputs["x"].double(), case.grad_out.double()
    assert results.keys() == expected.keys()
    floors = {}
    if case.op == "layer_norm":
        scale = (x.var(-1, correction=0, keepdim=True) + 1e-5).rsqrt()
        column_terms = grad_out.reshape(-1, x.shape[-1]).norm(dim=0)
        floors = {"out": 1, "x": scale * grad_out.abs().amax(), "weight": column_terms, "bias": column_terms}
    elif case.op == "softmax":
        # The gradient is of the rounded result, as torch's is.
        out = results["out"].double()
        expected = expected | {"x": out * (grad_out - (grad_out * out).sum(-1, keepdim=True))}
        floors = {"x": out * grad_out.abs().amax()}
    for name, got in results.items():
        assert got.dtype == case.inputs.get(name, case.inputs["x"]).dtype, name
        assert_close(got, expected[name], name, floor=floors.get(name, 0), noise=0 if case.op == "relu" else noise)
