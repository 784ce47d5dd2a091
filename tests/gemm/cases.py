"""Random operands, and a float64 oracle with bounds on the error of each element."""

import dataclasses

import torch
from torch.nn.functional import binary_cross_entropy_with_logits

from hub_kernels import ops

from ..harness import among_nans


def integers(*shape, device, dtype, seed=0):
    """Sums of their products are exact in fp32, so a right result is right to the bit."""
    return torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(seed)).to(device, dtype)


def laid_out(matrix, layout, **gaps):
    """Row-major for "r" or column-major for "c", among NaNs."""
    return among_nans(matrix, **gaps) if layout == "r" else among_nans(matrix.T, **gaps).T


def precision(dtype):
    """The relative size of a last place, but no less than the error of fp32 sums and functions."""
    return max(torch.finfo(dtype).eps, 1e-5)


def assert_within(got, expected, bound, name="the result"):
    assert got.shape == expected.shape, name
    smallest = torch.finfo(got.dtype).tiny * torch.finfo(got.dtype).eps
    error = (got.double() - expected).abs()
    assert (error <= bound + smallest).all(), f"{name} is off by up to {(error / (bound + smallest)).max():.3g} bounds"


@dataclasses.dataclass
class Classifier:
    x: torch.Tensor
    weight: torch.Tensor
    positives: torch.Tensor
    bias: torch.Tensor | None
    row_grads: torch.Tensor

    @property
    def arguments(self):
        return self.x, self.weight, self.positives, self.bias

    def clone(self):
        return Classifier(*(None if tensor is None else tensor.clone() for tensor in vars(self).values()))

    def results(self, function=ops.linear_bce, *, scale=1.0, frozen=(), reduction="sum", **options):
        """The loss and the gradients of `scale` times it. With "none", the rows are weighted by `row_grads`."""
        leaves = {name: getattr(self, name) for name in ("x", "weight", "bias") if getattr(self, name) is not None}
        leaves = {name: tensor.detach().requires_grad_(name not in frozen) for name, tensor in leaves.items()}
        loss = function(
            leaves["x"], leaves["weight"], self.positives, leaves.get("bias"), reduction=reduction, **options
        )
        wanted = {name: leaf for name, leaf in leaves.items() if leaf.requires_grad}
        weighted = loss * self.row_grads if reduction == "none" else loss
        grads = torch.autograd.grad(scale * weighted.sum(), list(wanted.values()))
        return {"loss": loss.detach(), **dict(zip(wanted, grads, strict=True))}

    def step(self, function=ops.linear_bce_step, **options):
        """The results of a step on a copy."""
        copy = self.clone()
        loss, grad_x = function(*copy.arguments, **options)
        results = {"loss": loss, "x": grad_x, "weight": copy.weight, "bias": copy.bias}
        return {name: tensor for name, tensor in results.items() if tensor is not None}

    def expected(self, *, scale=1.0, reduction="sum"):
        """Each result by torch's own loss on dense targets, and the sum of the sizes of its terms."""
        x, weight = self.x.detach().double().requires_grad_(), self.weight.detach().double().requires_grad_()
        bias = x.new_zeros(len(weight)) if self.bias is None else self.bias.detach().double()
        logits = x @ weight.T + bias.requires_grad_()
        targets = (self.positives[:, :, None] == torch.arange(len(weight), device=x.device)).any(1).double()
        terms = binary_cross_entropy_with_logits(logits, targets, reduction="none")

        def reduce(values):
            return values.sum(1) if reduction == "none" else values.mean() if reduction == "mean" else values.sum()

        weighted = reduce(terms) * self.row_grads if reduction == "none" else reduce(terms)
        grads = torch.autograd.grad(scale * weighted.sum(), [x, weight, bias, logits])
        with torch.no_grad():
            sizes = grads[3].abs()
            return {
                "loss": (reduce(terms), reduce(terms + targets * (x.abs() @ weight.abs().T + bias.abs()))),
                "x": (grads[0], sizes @ weight.abs()),
                "weight": (grads[1], sizes.T @ x.abs()),
                "bias": (grads[2], sizes.sum(0)),
            }

    def assert_right(self, results, **options):
        """A gradient is rounded twice, by half a place each: in its terms and as a sum."""
        expected = self.expected(**options)
        for name, got in results.items():
            value, size = expected[name]
            place = precision(torch.float32 if name == "loss" else self.x.dtype)
            assert_within(got, value, 1.1 * place * size, name)
            if name != "loss" and got.numel() > 100:  # the errors of many terms mostly cancel
                assert (got.double() - value).norm() <= place * value.norm(), name

    def assert_right_step(self, results, *, lr, weight_decay=0.0, reduction="sum"):
        self.assert_right({name: results[name] for name in ("loss", "x") if name in results}, reduction=reduction)
        expected = self.expected(reduction=reduction)
        for name in results.keys() & {"weight", "bias"}:
            (grad, size), before = expected[name], getattr(self, name).double()
            after = before * (1 - lr * weight_decay * (name == "weight")) - lr * grad
            bound = precision(results[name].dtype) * after.abs() + precision(self.x.dtype) * lr * size
            assert_within(results[name], after, bound + 1e-6 * before.abs(), name)


def random_classifier(device, dtype, *, rows=21, width=40, labels=301, most=5, bias="wide", seed=0):
    """Most logits are negative, as in a trained head. The first and the last label are among the positives."""
    generator = torch.Generator().manual_seed(seed)
    x, weight = torch.randn(rows, width, generator=generator), torch.randn(labels, width, generator=generator)
    positives = torch.randint(labels, (rows, most), generator=generator)
    positives[torch.rand(rows, most, generator=generator) < 0.3] = -1
    positives[:1, :1], positives[-1:, -1:] = 0, labels - 1
    biases = (torch.randn(labels, generator=generator) - 3).to(device, dtype if bias == "own" else torch.float32)
    return Classifier(
        x.to(device, dtype),
        (weight / max(width, 1) ** 0.5).to(device, dtype),
        positives.to(device),
        biases if bias else None,
        torch.randn(rows, generator=generator).to(device),
    )


def check(classifier, *, chunk_size=None, **options):
    results = classifier.results(chunk_size=chunk_size, **options)
    classifier.assert_right(results, **options)
    return results


def check_step(classifier, *, chunk_size=None, lr=0.25, **options):
    results = classifier.step(chunk_size=chunk_size, seed=7, lr=lr, **options)
    classifier.assert_right_step(results, lr=lr, **options)
    return results


def exact_classifier(device, dtype, *, rows=9, width=45, labels=333):
    """All logits are zero: x has the even columns and the weight the odd ones. So an update has one fp32 value."""
    classifier = random_classifier(device, dtype, rows=rows, width=width, labels=labels, bias="own")
    classifier.x = integers(rows, width, device=device, dtype=dtype)
    classifier.x[:, 1::2] = classifier.weight[:, ::2] = 0
    classifier.weight[::3] *= 2**-14  # subnormal in fp16
    classifier.bias.zero_()
    return classifier
