"""`ops.linear_bce` against torch's loss on dense targets."""

import pytest
import torch

from hub_kernels import ops

from ..harness import among_nans, assert_same_bits, poisoned_memory
from .cases import assert_within, check, check_step, laid_out, precision, random_classifier


@pytest.mark.parametrize(
    ("rows", "width", "labels", "chunk_size"),
    [
        (1, 1, 1, None),
        (1, 72, 130, None),
        (21, 37, 301, 100),
        (8, 16, 7, 3),
        (64, 128, 1024, 256),
        (256, 136, 1003, 504),
        (531, 24, 259, None),
        (5, 776, 515, 257),
        (12, 24, 20_011, 9000),
        (4100, 8, 20, None),
    ],
)
def test_shapes(device, dtype, rows, width, labels, chunk_size):
    classifier = random_classifier(device, dtype, rows=rows, width=width, labels=labels)
    with poisoned_memory():
        check(classifier, chunk_size=chunk_size, reduction="none")
        check_step(classifier, chunk_size=chunk_size, weight_decay=0.5)


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "width", "labels"), [(5, 8, 70_001), (256, 264, 25_003), (133, 504, 20_001)])
def test_many_steps_for_each_thread_block(device, half, rows, width, labels):
    classifier = random_classifier(device, half, rows=rows, width=width, labels=labels if device == "cuda" else 700)
    with poisoned_memory():
        assert_same_bits(classifier.results(), check(classifier))
        check_step(classifier, weight_decay=0.5)


@pytest.mark.parametrize("reduction", ["sum", "mean", "none"])
@pytest.mark.parametrize("bias", [None, "own", "wide"])
def test_reductions_and_biases(device, dtype, reduction, bias):
    classifier = random_classifier(device, dtype, bias=bias)
    results = check(classifier, reduction=reduction, scale=-300.0, chunk_size=128)
    assert results["loss"].dtype == torch.float32
    assert torch.equal(ops.linear_bce(*classifier.arguments, reduction=reduction), results["loss"])


@pytest.mark.parametrize("frozen", [("x",), ("weight",), ("x", "weight"), ("weight", "bias")], ids="+".join)
def test_frozen_operands_leave_the_other_gradients_alone(device, frozen):
    classifier = random_classifier(device, torch.bfloat16)
    assert_same_bits(classifier.results(frozen=frozen), check(classifier))


def test_repeated_ids_count_once(device, dtype):
    classifier = random_classifier(device, dtype, most=40)
    expected = check(classifier, chunk_size=64)
    classifier.positives = torch.cat([classifier.positives, classifier.positives.flip(1)], dim=1).int()
    results = check(classifier, chunk_size=64)
    assert_same_bits({name: results[name] for name in ("x", "weight", "bias")}, expected)


@pytest.mark.parametrize("most", [0, 3])
def test_rows_without_positives(device, dtype, most):
    classifier = random_classifier(device, dtype, most=most)
    classifier.positives.fill_(-1)
    check(classifier)


def test_every_label_positive(device, dtype):
    classifier = random_classifier(device, dtype, rows=3)
    classifier.positives = torch.arange(301, device=device).expand(3, 301)
    check(classifier, chunk_size=200)


@pytest.mark.parametrize("gaps", [{"offset": 1}, {"row_gap": 3}, {"row_gap": 8}, {"step": 2}], ids=str)
@pytest.mark.parametrize("layout", ["r", "c"])
def test_strided_views(device, dtype, gaps, layout):
    classifier = random_classifier(device, dtype, bias="own")
    classifier.x, classifier.weight = (laid_out(one, layout, **gaps) for one in (classifier.x, classifier.weight))
    classifier.positives, classifier.bias = (among_nans(one, **gaps) for one in (classifier.positives, classifier.bias))
    check(classifier, chunk_size=101, reduction="none")


def test_confident_logits_keep_their_relative_precision(device, dtype):
    """A sigmoid of 1e-7 is subnormal in fp16, and millions of such terms make up a trained head's loss."""
    classifier = random_classifier(device, dtype)
    classifier.bias -= 10
    classifier.positives.fill_(-1)
    check(classifier, scale=2.0**16)
    classifier.bias += 26
    classifier.positives = torch.arange(301, device=device).expand(21, 301)
    check(classifier, scale=2.0**16)


def test_huge_logits(device, dtype):
    classifier = random_classifier(device, dtype)
    classifier.bias = torch.where(classifier.bias > -3, 200.0, -200.0)
    results = classifier.results(reduction="none")
    for name, (expected, size) in classifier.expected(reduction="none").items():
        assert_within(results[name], expected, 1.1 * precision(dtype) * size + 1e-30, name)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_tiny_and_huge_factors_never_enter_the_16_bit_terms(device, half, reduction):
    classifier = random_classifier(device, half)
    for scale in (1e-12, 1e12):
        results = classifier.results(reduction=reduction, scale=scale, frozen=("x", "weight"))
        classifier.assert_right(results, reduction=reduction, scale=scale)


def test_rows_of_zero_weight_get_zero_and_a_nan_stays_in_its_row(device, dtype):
    classifier = random_classifier(device, dtype)
    classifier.row_grads[::2] = 0
    expected = check(classifier, reduction="none")["x"]
    assert not expected[::2].any()
    classifier.row_grads[0] = torch.nan
    got = classifier.results(reduction="none")["x"]
    assert got[0].isnan().all()
    assert torch.equal(got[1:], expected[1:])
    classifier.row_grads.zero_()
    assert not classifier.results(reduction="none")["weight"].any()


def test_nan_in_x_reaches_its_own_loss(device, dtype):
    classifier = random_classifier(device, dtype)
    classifier.x[3, 5] = torch.nan
    classifier.positives[3] = -1
    assert ops.linear_bce(*classifier.arguments, reduction="none").isnan().nonzero().tolist() == [[3]]


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_shards_add_up(device, dtype, reduction):
    whole = random_classifier(device, dtype)
    parts = []
    for labels in (slice(0, 101), slice(101, 301)):
        shard = whole.clone()
        shard.weight, shard.bias = whole.weight[labels], whole.bias[labels]
        parts.append(shard.results(reduction=reduction, scale=100.0, first_label=labels.start, num_labels=301))
    results = {name: torch.cat([part[name] for part in parts]) for name in ("weight", "bias")}
    results |= {name: parts[0][name].float() + parts[1][name].float() for name in ("loss", "x")}
    whole.assert_right(results, reduction=reduction, scale=100.0)


def test_autocast(device, half):
    rounded = random_classifier(device, half)
    wide = rounded.clone()
    wide.x, wide.weight = rounded.x.float(), rounded.weight.float()
    with torch.autocast(device, half):
        results = wide.results()
    assert {tensor.dtype for tensor in results.values()} == {torch.float32}
    assert_same_bits(results, {name: tensor.float() for name, tensor in rounded.results().items()})


def test_same_bits_on_every_run_and_any_number_of_threads(device, dtype):
    classifier = random_classifier(device, dtype, rows=70, width=72, labels=9001)

    def run():
        step = {f"step {name}": tensor for name, tensor in classifier.step(lr=0.1, seed=1).items()}
        return classifier.results(reduction="none") | step

    expected = run()
    for threads in (2, 3) if device == "cpu" else [1] * 20:
        torch.set_num_threads(threads)
        assert_same_bits(run(), expected)


def test_a_wrong_result_is_noticed(device, dtype):
    classifier = random_classifier(device, dtype)
    for name, result in classifier.results().items():
        with pytest.raises(AssertionError, match=f"^{name} is off"):
            classifier.assert_right({name: torch.zeros_like(result)})
    for name in ("weight", "bias"):  # a step that updates nothing
        with pytest.raises(AssertionError, match=f"^{name} is off"):
            classifier.assert_right_step({name: getattr(classifier, name)}, lr=0.25)
