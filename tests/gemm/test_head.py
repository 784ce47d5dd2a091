"""`linear_cross_entropy`, against torch's own loss on float64 logits."""

import dataclasses
import itertools
import math

import pytest
import torch
import torch.nn.functional as F

from hub_kernels import ops

from ..harness import among_nans, assert_same_bits, force_reference, poisoned_memory
from ..loss_formula import cross_entropy, gradient_terms, random_labels
from .cases import assert_within, integers, laid_out, precision

LEAVES = ("x", "weight", "bias")
REDUCTIONS = ("mean", "sum", "none")


@dataclasses.dataclass
class Head:
    x: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor | None
    labels: torch.Tensor
    token_grads: torch.Tensor

    def but(self, **fields):
        return dataclasses.replace(self, **fields)

    def upstream(self, factor, options):
        return factor * (self.token_grads if options.get("reduction") == "none" else self.token_grads.new_ones(()))

    def results(self, function=ops.linear_cross_entropy, *, factor=1.0, frozen=(), **options):
        """The loss and the gradients of `factor` times it. With "none", the tokens are weighted by `token_grads`."""
        leaves = {name: getattr(self, name) for name in LEAVES if getattr(self, name) is not None}
        leaves = {name: tensor.detach().requires_grad_(name not in frozen) for name, tensor in leaves.items()}
        loss = function(labels=self.labels, **leaves, **options)
        wanted = {name: leaf for name, leaf in leaves.items() if leaf.requires_grad}
        grads = torch.autograd.grad(loss, list(wanted.values()), self.upstream(factor, options)) if wanted else ()
        return {"loss": loss.detach(), **dict(zip(wanted, grads, strict=True))}

    def widened(self):
        return self.but(
            **{name: one.double() for name, one in vars(self).items() if name != "labels" and one is not None}
        )

    def assert_right(self, results, *, factor=1.0, roundings=3, **options):
        """A gradient is rounded by half a place in its terms, as a sum, and with the caller's factor."""
        wide = self.widened()
        expected = wide.results(plain, factor=factor, **options)
        terms = gradient_terms(
            F.linear(wide.x, wide.weight, wide.bias), self.labels, wide.upstream(factor, options), **options
        )
        rows, x = terms.flatten(0, -2), wide.x.flatten(0, -2)
        sizes = {"x": terms @ wide.weight.abs(), "weight": rows.T @ x.abs(), "bias": rows.sum(0)}
        assert results["loss"].dtype == torch.float32
        assert_within(results["loss"], expected["loss"], 2e-5 * (expected["loss"].abs() + 1), "loss")
        for name in results.keys() - {"loss"}:
            assert results[name].dtype == getattr(self, name).dtype
            assert_within(results[name], expected[name], roundings / 2 * precision(self.x.dtype) * sizes[name], name)


def plain(x, weight, labels, bias=None, **options):
    return cross_entropy(F.linear(x, weight, bias), labels, **options)


def random_head(device, dtype, tokens=21, width=40, classes=301, *, bias=True, ignored=0.25):
    """Its logits are small multiples of a power of two, so rounding them to 16 bits changes nothing."""
    x, weight, biases = (
        integers(*shape, device=device, dtype=dtype, seed=seed)
        for seed, shape in enumerate(((tokens, width), (classes, width), (classes,)))
    )
    unit = 2.0 ** -round(math.log2(width) / 2 - 1)
    return Head(
        (x / 2).trunc(),
        (weight / 2).trunc() * unit,
        biases / 2 if bias else None,
        random_labels((tokens,), classes, device, ignored),
        torch.randn(tokens, generator=torch.Generator().manual_seed(3)).to(device),
    )


def check(head, *, chunk_size=None, frozen=(), **options):
    """In bf16, the weight's gradient is rounded after each of up to eight chunks."""
    with poisoned_memory():
        results = head.results(chunk_size=chunk_size, frozen=frozen, **options)
    chunks = math.ceil(head.labels.numel() / (chunk_size or (512 if head.x.is_cpu else 2048)))
    head.assert_right(results, roundings=2 + (chunks if chunks <= 8 else 1), **options)
    return results


# Tokens, width and classes. On a GPU, only widths of a multiple of 8 reach the sm90 tier, and the sum over many classes
# is split.
SIZES = [(1, 1, 1), (3, 1, 2), (1, 8, 7), (5, 7, 1), (21, 37, 301), (65, 64, 128), (130, 136, 257), (9, 264, 4104)]
GPU_SIZES = [(257, 128, 1000), (1025, 72, 5003), (2500, 520, 2056), (300, 1031, 2049), (70, 2048, 50_257)]


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_sizes(device, dtype, bias, reduction):
    for sizes in [*SIZES, (3, 16, 40_001), *(GPU_SIZES if device == "cuda" else [])]:
        check(random_head(device, dtype, *sizes, bias=bias), reduction=reduction)


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_options(device, dtype, reduction):
    head = random_head(device, dtype)
    all_three = {"label_smoothing": 0.125, "scale": 2.0, "cap": 10.0}
    for options in ({"label_smoothing": 0.25}, {"scale": 0.125}, {"scale": -1.5}, {"cap": 2.0}, all_three):
        check(head, reduction=reduction, **options)


@pytest.mark.parametrize("ignored", [0.0, 0.3, 0.9])
@pytest.mark.parametrize("width", [37, 136])
def test_chunks(device, dtype, ignored, width):
    """On a GPU the last chunks may have no token that counts, and one is only as long as its tiles with tokens."""
    head = random_head(device, dtype, 45, width, 301, ignored=ignored)
    for chunk_size, reduction in ((1, "sum"), (4, "none"), (7, "mean"), (44, "none"), (45, "sum"), (2**40, "mean")):
        check(head, chunk_size=chunk_size, reduction=reduction)
    if device == "cuda":
        head = random_head(device, dtype, 2300, width, 2056, ignored=ignored)
        for chunk_size in (100, 256, 300, 700, 1024, None):
            check(head, chunk_size=chunk_size)
            check(head, chunk_size=chunk_size, reduction="none")


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_frozen_operands(device, dtype, reduction):
    head = random_head(device, dtype)
    for count in (1, 2, 3):
        for frozen in itertools.combinations(LEAVES, count):
            assert check(head, frozen=frozen, reduction=reduction, chunk_size=8).keys() == {"loss", *LEAVES} - {*frozen}


def test_other_kinds_of_labels_and_tokens(device, dtype):
    head = random_head(device, dtype, 24, classes=5)
    check(head.but(labels=head.labels.int()))
    check(head.but(labels=head.labels.clamp(min=0)), ignore_index=0)
    x, labels, grads = head.x.view(3, 8, -1), head.labels.view(3, 8), head.token_grads.view(3, 8)
    check(head.but(x=x[:, :-1], labels=labels[:, 1:], token_grads=grads[:, 1:]), reduction="none")


def test_a_bias_in_fp32(device, half):
    head = random_head(device, half)
    check(head.but(bias=head.bias.float()))


@pytest.mark.parametrize("gaps", [{}, {"offset": 1}, {"row_gap": 3}, {"row_gap": 8}, {"step": 2}], ids=str)
def test_views(device, dtype, gaps):
    head = random_head(device, dtype, classes=304)
    vectors = {name: among_nans(getattr(head, name), **gaps) for name in ("bias", "labels", "token_grads")}
    for first, second in ("rr", "rc", "cr"):
        views = head.but(x=laid_out(head.x, first, **gaps), weight=laid_out(head.weight, second, **gaps), **vectors)
        check(views, reduction="none", chunk_size=16)


def test_expanded_views(device, dtype):
    head = random_head(device, dtype)
    for name, tensor in vars(head).items():
        check(head.but(**{name: tensor[:1].expand(tensor.shape)}), reduction="none")


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_a_scaled_loss(device, dtype, reduction):
    """As with a gradient scaler, and with a loss that is one of many."""
    head = random_head(device, dtype, 64, 16, 3001)
    for factor in (2.0**16 if reduction == "mean" else 2.0**10, -0.3, 1e-3, 0.0):
        check(head, factor=factor, reduction=reduction)
        check(head, factor=factor, reduction=reduction, frozen=("weight", "bias"))


def test_a_sum_beyond_fp16_whose_mean_fits(device):
    head = random_head(device, torch.float16, 300, 8, 5, ignored=0)
    check(head.but(x=head.x.abs() * 1024, weight=head.weight / 1024, labels=head.labels * 0))


def test_ordinary_values(device, dtype):
    """Their logits are rounded to the dtype, as those of `nn.Linear` are."""
    head, generator = random_head(device, dtype, 100, 136, 1003), torch.Generator().manual_seed(0)
    head.x, head.weight = (torch.randn(one.shape, generator=generator).to(one) for one in (head.x, head.weight))
    head.weight /= 8
    expected = head.widened().results(plain, reduction="none")
    for name, got in head.results(reduction="none", chunk_size=32).items():
        assert (got - expected[name]).norm() <= precision(dtype) * expected[name].norm(), name


def test_classes_that_the_bias_masks(device, dtype):
    head = random_head(device, dtype)
    head.bias[100:] = -math.inf
    results = check(head.but(labels=head.labels.clamp(max=99)))
    assert not results["weight"][100:].any()


@pytest.mark.parametrize("frozen", [(), ("weight", "bias")], ids=str)
@pytest.mark.parametrize("value", [math.nan, math.inf, 1e30])
def test_ignored_tokens_may_hold_anything(device, dtype, frozen, value):
    head = random_head(device, dtype)
    options, ignored = {"reduction": "none", "frozen": frozen, "chunk_size": 8}, head.labels == -100
    expected = head.results(**options)
    head.x[ignored], head.token_grads[ignored] = math.nan, value
    assert_same_bits(head.results(**options), expected)
    assert ignored.any() and not expected["x"][ignored].any() and not expected["loss"][ignored].any()


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("tokens", [0, 21])
def test_no_token_counts(device, dtype, fallbacks, reduction, tokens):
    head = random_head(device, dtype, tokens)
    with poisoned_memory():
        results = head.but(labels=torch.full_like(head.labels, -100)).results(reduction=reduction, chunk_size=8)
    assert results["loss"].isnan() if reduction == "mean" else not results["loss"].any()
    assert all(torch.equal(results[name], torch.zeros_like(getattr(head, name))) for name in LEAVES)
    assert fallbacks == []


def test_a_sum_over_no_token_may_be_divided_by_their_count(device, dtype):
    head = random_head(device, dtype)
    x, weight = head.x.detach().requires_grad_(), head.weight.detach().requires_grad_()
    loss = ops.linear_cross_entropy(x, weight, torch.full_like(head.labels, -100), reduction="sum")
    assert not any(grad.any() for grad in torch.autograd.grad(loss / 0, (x, weight)))


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_bad_token_spoils_no_other(device, dtype, value):
    head = random_head(device, dtype, ignored=0)
    expected = head.results(reduction="none", chunk_size=8)
    head.x[7, 3] = value
    results, others = head.results(reduction="none", chunk_size=8), torch.arange(21, device=device) != 7
    for name in ("loss", "x"):
        assert results[name][7].isnan().all() and torch.equal(results[name][others], expected[name][others])
    assert results["weight"].isnan().all()


@pytest.mark.parametrize("label", [-1, 301, 2**32 + 1])
def test_a_label_outside_the_classes(device, label):
    head = random_head(device, torch.bfloat16)
    head.labels[7] = label
    if device == "cpu":
        with pytest.raises(ValueError, match=f"expected labels from 0 to 300, or -100 .* got {label}"):
            head.results()
    else:
        results = head.results(reduction="none")
        assert results["loss"].isnan().nonzero().tolist() == [[7]]
        assert results["x"][7].isnan().all() and results["weight"].isnan().all()


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("frozen", [(), ("weight", "bias")], ids=str)
def test_a_retained_graph_takes_other_factors(device, dtype, reduction, frozen):
    head = random_head(device, dtype)
    leaves = {name: getattr(head, name).requires_grad_() for name in LEAVES if name not in frozen}
    loss = ops.linear_cross_entropy(head.x, head.weight, head.labels, bias=head.bias, reduction=reduction)
    factors = (3.0, 1.0, -0.5)
    upstreams = [head.upstream(factor, {"reduction": reduction}) for factor in factors]
    passes = [torch.autograd.grad(loss, list(leaves.values()), one, retain_graph=True) for one in upstreams]
    for factor, grads in zip(factors, passes, strict=True):
        expected = head.results(factor=factor, frozen=frozen, reduction=reduction)
        assert_same_bits(dict(zip(leaves, grads, strict=True)), expected)


def test_same_bits_on_every_run_and_without_gradients(device, dtype):
    head = random_head(device, dtype, *((1500, 264, 9001) if device == "cuda" else (70, 40, 3001)))
    head.x *= 1.1
    expected = head.results(chunk_size=600)
    for threads in (1,) * 5 if device == "cuda" else (2, 3):
        torch.set_num_threads(threads)
        assert_same_bits(head.results(chunk_size=600), expected)
    assert_same_bits(head.results(chunk_size=600, frozen=LEAVES), expected)


def test_autocast(device, half):
    head = random_head(device, half)
    with torch.autocast(device, half):
        results = head.but(x=head.x.float(), weight=head.weight.float(), bias=head.bias.float()).results(factor=64.0)
    assert {result.dtype for result in results.values()} == {torch.float32}
    assert_same_bits(results, {name: one.float() for name, one in head.results(factor=64.0).items()})


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_the_reference(device, kernel, fallbacks, monkeypatch, reduction):
    force_reference(kernel, monkeypatch)
    check(random_head(device, torch.float32), chunk_size=8, reduction=reduction, label_smoothing=0.125, cap=10.0)
    assert fallbacks


@pytest.mark.gpu
def test_only_one_chunk_of_logits_is_held(device):
    head = random_head(device, torch.bfloat16, 8192, 64, 32768)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    head.results(chunk_size=512)
    assert torch.cuda.max_memory_allocated() - before < 3 * 512 * 32768 * 2
