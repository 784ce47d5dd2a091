"""Millions of labels, offsets past 2^31 elements, and what a call holds in memory."""

import pytest
import torch

from hub_kernels import ops

from .cases import assert_within, check, integers, precision, random_classifier

pytestmark = pytest.mark.slow
LABELS, WIDTH = 3_000_003, 768


@pytest.fixture
def weight(device):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GiB of free GPU memory")
    generator = torch.Generator(device).manual_seed(0)
    return torch.empty(LABELS, WIDTH, device=device, dtype=torch.bfloat16).normal_(0, WIDTH**-0.5, generator=generator)


def peak_mib_of(function):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    return function(), (torch.cuda.max_memory_allocated() - before) / 2**20


@pytest.mark.gpu
def test_three_million_labels(device, weight):
    """The biases of all but a few labels are so low that those few give the whole result."""
    few = random_classifier(device, torch.bfloat16, rows=256, width=WIDTH)
    places = torch.arange(301, device=device) * (LABELS - 1) // 300
    huge = few.clone()
    huge.weight, huge.bias = weight, torch.full((LABELS,), -60.0, device=device)
    huge.weight[places], huge.bias[places] = few.weight, few.bias
    huge.positives = torch.where(few.positives < 0, -1, places[few.positives])

    results, peak = peak_mib_of(lambda: huge.results(reduction="none"))
    assert peak - (results["weight"].nbytes + results["bias"].nbytes) / 2**20 < 128
    few.assert_right(results | {name: results[name][places] for name in ("weight", "bias")}, reduction="none")
    assert results["weight"][-9000:-1].abs().max() < 1e-15

    (loss, grad_x), peak = peak_mib_of(lambda: ops.linear_bce_step(*huge.arguments, lr=0.25))
    assert peak < 256
    few.assert_right_step({"loss": loss, "x": grad_x, "weight": weight[places], "bias": huge.bias[places]}, lr=0.25)


@pytest.mark.gpu
def test_products_with_three_million_labels(device, weight):
    x = integers(720, WIDTH, device=device, dtype=torch.bfloat16)
    scores = ops.gemm(x, weight.T, sigmoid=True)
    for labels in (slice(0, 300), slice(-300, None)):
        expected = (x.double() @ weight[labels].double().T).sigmoid()
        assert_within(scores[:, labels], expected, precision(x.dtype) * expected)

    places = torch.arange(720, device=device) * (LABELS - 1) // 719
    choices = scores.zero_().scatter_(1, places[:, None], 1)
    assert torch.equal(ops.gemm(choices, weight), weight[places])
    ops.gemm(choices.T, x, weight)
    assert torch.equal(weight[places], x)
    assert not weight[-4000:-1].any()


def test_small_weight_spread_over_a_huge_buffer(device):
    """On the CPU, only the pages that the view touches take memory."""
    classifier = random_classifier(device, torch.bfloat16, labels=33)
    spread = torch.empty_strided((33, 40), (2**26 + 8, 1), dtype=torch.bfloat16, device=device)
    classifier.weight, before = spread.copy_(classifier.weight), classifier.clone()
    check(classifier, chunk_size=16)
    ops.linear_bce_step(*classifier.arguments, lr=0.25)
    before.assert_right_step({"weight": spread}, lr=0.25)


@pytest.mark.cpu_only
def test_a_step_allocates_no_more_for_more_chunks(device):
    def allocated(labels):
        classifier = random_classifier(device, torch.bfloat16, rows=32, width=16, labels=labels)
        with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
            ops.linear_bce_step(*classifier.arguments, lr=0.1, chunk_size=4096)
        return sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())

    assert 32 * 4096 * 2 < allocated(10 * 4096) == allocated(4096) < 2 * 32 * 4096 * 2
