"""Random attention problems, and their comparison with the oracle."""

import dataclasses
import math

import torch

from hub_kernels import ops

from ..harness import assert_same_bits, poisoned_memory
from . import oracle

# Of the relative error's norm. In 16 bits it is one step of the format. TF32 gets two, since it rounds q and k too.
TOLERANCE = {torch.bfloat16: 2**-7, torch.float16: 2**-10, torch.float32: 4e-6, torch.float64: 1e-12}
TF32_TOLERANCE = 2**-9
WORST_ROW_FACTOR = 4
MODES = ("full", "sparse")


@dataclasses.dataclass
class Case:
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    grad_out: torch.Tensor
    mask: torch.Tensor | None
    options: dict

    def __call__(self, function=ops.mra_attention):
        return function(self.q, self.k, self.v, self.mask, **self.options)

    def replace(self, **options):
        return dataclasses.replace(self, options=self.options | options)

    def map(self, function):
        """The case with a function applied to q, k, v and grad_out."""
        return Case(*map(function, (self.q, self.k, self.v, self.grad_out)), self.mask, self.options)

    @property
    def scale(self):
        return self.options.get("scale", self.q.shape[3] ** -0.5)

    @property
    def tokens(self):
        return torch.ones_like(self.q[:, 0, :, 0], dtype=torch.bool) if self.mask is None else self.mask != 0

    def selection(self, function=ops.mra_select_blocks):
        if "selection" in self.options:
            return self.options["selection"]
        options = {name: value for name, value in self.options.items() if name != "approx_mode"}
        return function(self.q, self.k, self.mask, **options)

    def results(self, function=ops.mra_attention):
        """The output and the gradients, by name."""
        leaves = [tensor.detach().requires_grad_() for tensor in (self.q, self.k, self.v)]
        out = function(*leaves, self.mask, **self.options)
        grads = torch.autograd.grad(out, leaves, self.grad_out.to(out.dtype))
        return {"out": out.detach(), **dict(zip("qkv", grads, strict=True))}

    def expected(self):
        selection, full = self.selection(), self.options.get("approx_mode", "full") == "full"
        wide = self.map(torch.Tensor.double)
        return wide.results(
            lambda q, k, v, *_, **__: oracle.attention(q, k, v, self.tokens, selection, self.scale, full)
        )


def random_mask(padding, batch, length, generator):
    """The first sample has the most tokens."""
    position = torch.arange(length)
    lengths = (length * torch.linspace(0.9, 0.3, batch)).ceil()[:, None]
    if padding == "right":
        return position < lengths
    if padding == "left":
        return position >= length - lengths
    chance = torch.rand(batch, length, generator=generator)
    if padding == "scattered":  # every third block or so is empty
        return (chance < 0.6) & ((position // 32 + torch.arange(batch)[:, None]) % 3 != 1)
    assert padding == "thin"  # about one token a block
    return chance < 1 / 32


def random_case(device, dtype, *, batch=2, heads=3, length=150, dim=24, padding=None, seed=0, **options):
    """Logits are of order 1, and so are those of the blocks' means. Padding holds NaN. By default a third of the
    pairs is selected. The values are the same on every device."""
    generator = torch.Generator().manual_seed(seed)
    blocks = math.ceil(length / 32)
    shared = torch.randn(4, batch, heads, blocks, dim, generator=generator).repeat_interleave(32, 3)[..., :length, :]
    values = (torch.randn(shared.shape, generator=generator) + shared) / math.sqrt(2)
    mask = random_mask(padding, batch, length, generator) if isinstance(padding, str) else padding
    if mask is not None:
        values = values.masked_fill(~mask[:, None, :, None], math.nan)
    options = {"num_blocks": math.ceil(blocks**2 / 3)} | options
    return Case(*values.to(device, dtype).unbind(), None if mask is None else mask.to(device), options)


def relative_errors(got, expected, least_size=0.0):
    """By the norm of the whole error, and by the worst row. A small row is measured against a typical one."""
    errors, sizes = (got.double() - expected).norm(dim=-1).flatten(), expected.norm(dim=-1).flatten()
    typical = sizes[sizes > 0].square().mean().sqrt().clamp(min=least_size)
    return (errors[sizes > 0].square().mean().sqrt() / typical).item(), (errors / sizes.maximum(typical)).max().item()


def assert_close(got, expected, tolerance, name="out", least_size=0.0, reached=None):
    """`reached` says which rows have any terms. By default, they are those that are not zero."""
    reached = expected.any(-1) if reached is None else reached
    assert got.shape == expected.shape, name
    assert got.isfinite().all(), f"{name} is not finite"
    assert not (got.any(-1) & ~reached).any(), f"{name} has rows that should be zero"
    if expected.any():
        error, worst = relative_errors(got, expected, least_size)
        message = f"{name}: relative error {error:.2e}, and {worst:.2e} in the worst row; allowed {tolerance:.2e}"
        assert error <= tolerance and worst <= WORST_ROW_FACTOR * tolerance, message
    else:
        assert (got.double().norm(dim=-1) <= tolerance * least_size).all(), f"{name} should cancel"


def assert_matches(case, results, expected, tolerance=None):
    def typical(tensor):
        sizes = tensor.double().transpose(1, 2)[case.tokens].norm(dim=-1)
        return sizes[sizes > 0].square().mean().sqrt().nan_to_num().item()

    # A logit's gradient is a difference of two dot products with grad_out. It cancels where one key has all the
    # weight, but its rounding error still scales with those products.
    uncancelled = abs(case.scale) * typical(case.grad_out * expected["out"]) / 2
    least_sizes = {"q": uncancelled * typical(case.k), "k": uncancelled * typical(case.q)}
    reached = {"q": expected["out"].any(-1), "k": expected["v"].any(-1)}
    for name, got in results.items():
        assert got.dtype == case.q.dtype, name
        allowed = tolerance or TOLERANCE[got.dtype]
        assert_close(got, expected[name], allowed, name, least_sizes.get(name, 0.0), reached.get(name))


def assert_best_selected(case, selection):
    """Scores within fp32's rounding of the threshold may rank either way."""
    priors = (case.options.get(name, 0) for name in ("first_n_blocks", "diagonal_n_blocks"))
    scores, largest = oracle.scores(case.q, case.k, case.tokens, case.scale, *priors)
    assert selection.dtype == torch.bool and selection.shape == scores.shape
    scores, selection = scores.flatten(2), selection.flatten(2)
    eligible = scores > -math.inf
    assert not (selection & ~eligible).any(), "a block without tokens is selected"
    assert torch.equal(selection.sum(2), eligible.sum(2).clamp(max=min(case.options["num_blocks"], 2**62)))
    worst_in = scores.masked_fill(~selection, 1e30).amin(2)
    best_out = scores.masked_fill(selection, -math.inf).amax(2)
    assert (best_out <= worst_in + 2**-22 * worst_in.abs() + 4e-6 * largest).all(), "a better pair is left out"


def check(case, tolerance=None):
    """The selection, the output and the gradients match the oracle. Inference gives the same bits as training, and
    poisoned memory changes none. Returns the training results."""
    selection = case.selection()
    if "selection" not in case.options:
        assert_best_selected(case, selection)
    results = case.results()
    assert_matches(case, results, case.expected(), tolerance)
    with poisoned_memory():
        again = {"inference": case(), "selection": case.selection(), **case.results()}
    assert_same_bits(again, {"inference": results["out"], "selection": selection, **results})
    return results
