"""`ops.linear_bce_step` and its stochastic rounding."""

import pytest
import torch

from hub_kernels import ops

from ..harness import among_nans, assert_same_bits, captured
from .cases import check_step, exact_classifier, random_classifier


@pytest.mark.parametrize(("reduction", "lr"), [("sum", 0.25), ("mean", 1000.0)])
@pytest.mark.parametrize("bias", [None, "own", "wide"])
def test_step_is_sgd_with_the_gradient_from_before_it(device, dtype, reduction, lr, bias):
    classifier = random_classifier(device, dtype, bias=bias)
    results = check_step(classifier, chunk_size=128, reduction=reduction, lr=lr, weight_decay=0.1 / lr)
    assert results["x"].dtype == results["loss"].dtype == torch.float32


def test_options_as_tensors_and_no_input_gradient(device, dtype):
    classifier = random_classifier(device, dtype)
    lr, seed = torch.tensor(0.25, device=device), torch.tensor(7, device=device)
    results = classifier.step(lr=lr, seed=seed, weight_decay=0.5, input_grad=False)
    assert "x" not in results
    assert_same_bits(results, check_step(classifier, weight_decay=0.5))


def test_weight_in_a_wider_buffer(device, dtype):
    classifier = random_classifier(device, dtype, bias="own")
    weight, bias = (among_nans(one, offset=1, row_gap=3) for one in (classifier.weight, classifier.bias))
    ops.linear_bce_step(classifier.x, weight, classifier.positives, bias, lr=0.25, chunk_size=100)
    classifier.assert_right_step({"weight": weight, "bias": bias}, lr=0.25)
    assert [(~one._base.isnan()).sum() for one in (weight, bias)] == [weight.numel(), bias.numel()]


def test_x_may_be_a_view_of_the_weight(device, dtype):
    classifier = random_classifier(device, dtype, bias=None)
    classifier.x = classifier.weight[:21].clone()
    weight = classifier.weight.clone()
    ops.linear_bce_step(weight[:21], weight, classifier.positives, lr=0.25, chunk_size=64)
    classifier.assert_right_step({"weight": weight}, lr=0.25)


@pytest.mark.parametrize(("width", "chunk_size", "seed"), [(45, None, 0), (45, 50, -(2**63)), (776, 104, 2**40 + 5)])
def test_rounding_has_the_references_bits_in_any_chunks(device, half, kernel, width, chunk_size, seed):
    classifier, first = exact_classifier(device, half, width=width), 2**29
    grads = {name: value.float() for name, (value, _) in classifier.expected().items()}
    lr = torch.tensor(0.3, device=device)
    unrounded = {"weight": (1 - 0.125 * lr) * classifier.weight.float() - lr * grads["weight"]}
    unrounded["bias"] = -lr * grads["bias"][:, None]
    classifier.positives = torch.where(classifier.positives < 0, -1, classifier.positives + first)
    options = {"lr": 0.3, "weight_decay": 0.125, "chunk_size": chunk_size, "first_label": first, "num_labels": 2**30}
    stochastic, nearest = classifier.step(seed=seed, **options), classifier.step(stochastic_rounding=False, **options)

    rounding, rows = kernel.rounding, torch.arange(first, first + 333, device=device)
    cols = {"weight": torch.arange(width, device=device), "bias": rows.new_tensor([rounding.BIAS_COLUMN])}
    for name, values in unrounded.items():
        noise = rounding.noise(torch.tensor(seed, device=device), rows, cols[name])
        assert torch.equal(stochastic[name], rounding.round_stochastically(values, half, noise).squeeze(1)), name
        assert torch.equal(nearest[name], values.to(half).squeeze(1)), name
        assert not torch.equal(stochastic[name], nearest[name])


def decayed(value, half, device, *, steps=1, decay, **options):
    """With x = 0, a step only scales the weight."""
    weight = torch.full((512, 256), value, device=device, dtype=half)
    x, positives = weight.new_zeros(1, 256), torch.zeros(1, 0, device=device, dtype=torch.int64)
    for _ in range(steps):
        ops.linear_bce_step(x, weight, positives, lr=1.0, weight_decay=decay, **options)
    return weight.double()


@pytest.mark.parametrize("value", [1.5, -1.5, 1.5 * 2**-16])
def test_updates_below_the_last_place_count_on_average(device, half, value):
    torch.manual_seed(0)
    place = torch.finfo(half).eps * max(abs(value) / 1.5, torch.finfo(half).tiny)
    decay, steps = place / abs(value) / 16, 16
    assert (decayed(value, half, device, steps=steps, decay=decay, stochastic_rounding=False) == value).all()
    error = (decayed(value, half, device, steps=steps, decay=decay) - value * (1 - decay) ** steps) / place
    assert error.mean().abs() < 5 / error.numel() ** 0.5
    assert error.var().item() == pytest.approx(steps * (1 / 16) * (15 / 16), rel=0.05)  # the steps are independent


def test_noise_is_independent_between_neighbours_and_seeds(device, half):
    def coins(seed):
        return (decayed(2.0, half, device, decay=torch.finfo(half).eps / 4, seed=seed) == 2).double() * 2 - 1

    first = coins(1)
    others = [first.roll(shift, axis) for shift in (1, 2) for axis in (0, 1)]
    for other in (*others, coins(2), coins(2).roll(1, 0), coins(1 + 2**32), torch.ones_like(first)):
        assert (first * other).mean().abs() < 5 / first.numel() ** 0.5


def test_rounding_leaves_exact_values_alone(device, half):
    classifier = random_classifier(device, half, bias="own")
    results = classifier.step(lr=0.0)
    assert torch.equal(results["weight"], classifier.weight)
    assert torch.equal(results["bias"], classifier.bias)


def test_a_nan_in_the_weight_shows_in_the_loss_and_stays_in_its_label(device, half):
    classifier = random_classifier(device, half, bias="own")
    classifier.weight[5, 0] = torch.nan
    results = classifier.step(lr=0.1)
    assert results["loss"].isnan()
    assert results["weight"].isnan().any(1).nonzero().tolist() == results["bias"].isnan().nonzero().tolist() == [[5]]


def with_odd_parameters(classifier):
    """Adding zero can change the sign of a zero, and flush a subnormal number. Label 0 has a negative gradient."""
    for tensor in (classifier.weight, classifier.bias):
        tensor[0], tensor[1], tensor[2] = -0.0, 0.0, torch.finfo(tensor.dtype).tiny / 4
    classifier.positives[:, 0] = 0
    return classifier


def assert_not_taken(classifier, results):
    assert results["loss"].isnan()
    assert not results["x"].any()
    for name in ("weight", "bias"):
        assert torch.equal(results[name].view(torch.uint8), getattr(classifier, name).view(torch.uint8)), name


@pytest.mark.parametrize("fault", ["nan", "inf", "-inf", "huge x", "nan lr", "inf lr", "huge lr", "huge decay"])
@pytest.mark.parametrize(("width", "bias", "stochastic"), [(40, "wide", True), (45, "own", True), (40, "own", False)])
def test_a_step_that_is_not_finite_changes_no_bit(device, dtype, fault, width, bias, stochastic):
    classifier = with_odd_parameters(random_classifier(device, dtype, width=width, bias=bias))
    options = {"lr": 0.25, "weight_decay": 0.5, "chunk_size": 128, "stochastic_rounding": stochastic}
    largest = torch.finfo(dtype).max
    if fault == "huge x":
        classifier.x[:] = largest
    elif fault == "huge lr":
        options |= {"lr": largest / 2, "weight_decay": 0.0}
    elif fault == "huge decay":
        classifier.weight[7], options["weight_decay"] = 8, largest
    elif fault.endswith("lr"):
        options["lr"] = torch.tensor(float(fault.split()[0]), device=device)
    else:
        classifier.x[3, 5] = float(fault)
    assert_not_taken(classifier, classifier.step(**options))


def test_the_reference_takes_no_such_step_either(device, fallbacks):
    classifier = with_odd_parameters(random_classifier(device, torch.float64, bias="own"))
    classifier.x[3, 5] = torch.nan
    assert_not_taken(classifier, classifier.step(lr=0.25, weight_decay=0.5))
    assert fallbacks


def test_large_steps_that_fit_are_taken(device, dtype):
    classifier = random_classifier(device, dtype)
    check_step(classifier, lr=torch.finfo(torch.float16).max / 64)


@pytest.mark.gpu
@pytest.mark.parametrize("wrong", [-2, 301, 2**40])
def test_a_wrong_id_on_the_gpu_changes_no_bit(device, dtype, wrong):
    classifier = with_odd_parameters(random_classifier(device, dtype))
    classifier.positives[4, 1] = wrong
    assert_not_taken(classifier, classifier.step(lr=0.25, weight_decay=0.5))


@pytest.mark.gpu
def test_each_replay_of_a_graph_decides_anew(device, dtype):
    classifier = with_odd_parameters(random_classifier(device, dtype))
    live, lr = classifier.clone(), torch.tensor(torch.nan, device=device)
    graph, (loss, grad_x) = captured(lambda: ops.linear_bce_step(*live.arguments, lr=lr, seed=7))
    results = {"loss": loss, "x": grad_x, "weight": live.weight, "bias": live.bias}
    graph.replay()
    assert_not_taken(classifier, results)
    lr.fill_(0.25)
    graph.replay()
    assert_same_bits(results, classifier.step(lr=0.25, seed=7))


def test_default_seed_follows_torchs_generator(device):
    classifier = random_classifier(device, torch.bfloat16)
    torch.manual_seed(3)
    first, second = classifier.step(lr=0.01), classifier.step(lr=0.01)
    torch.manual_seed(3)
    assert_same_bits(classifier.step(lr=0.01), first)
    assert not torch.equal(first["weight"], second["weight"])


def test_autocast_casts_x_and_updates_the_weight_itself(device):
    classifier = random_classifier(device, torch.float16)
    expected = check_step(classifier)
    classifier.x = classifier.x.float()
    with torch.autocast(device, torch.bfloat16):
        assert_same_bits(classifier.step(lr=0.25, seed=7), expected)


def test_a_loss_from_before_the_step_cannot_be_differentiated_after_it(device):
    classifier = random_classifier(device, torch.bfloat16)
    classifier.weight.requires_grad_()
    loss = ops.linear_bce(*classifier.arguments)
    assert not any(result.requires_grad for result in ops.linear_bce_step(*classifier.arguments, lr=0.1))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.gpu
def test_each_replay_draws_a_new_seed(device):
    classifier = random_classifier(device, torch.bfloat16)
    graph, outputs = captured(lambda: classifier.step(lr=0.01))
    graph.replay()
    first = outputs["weight"].clone()
    graph.replay()
    assert not torch.equal(outputs["weight"], first)
    classifier.assert_right_step(outputs, lr=0.01)
