"""Forward mode, second derivatives and `torch.func` give right answers, and say that plain PyTorch gave them."""

import pytest
import torch
from torch.autograd import forward_ad

from hub_kernels.verification import directions, widen

from .subjects import as_function, assert_close, inexact, mix, with_tensor


def by_dual_tensors(function, variables, tangents):
    with forward_ad.dual_level():
        results = function(*map(forward_ad.make_dual, variables, tangents))
        return [forward_ad.unpack_dual(result).tangent for result in results]


def by_jvp(function, variables, tangents):
    return torch.func.jvp(function, tuple(variables), tuple(tangents))[1]


@pytest.mark.parametrize("forward_mode", [by_dual_tensors, by_jvp])
def test_forward_mode(differentiable, fallbacks, forward_mode):
    example = differentiable.example()
    wide, tangents = example.widened(), directions(example.variables, seed=1)
    got = forward_mode(as_function(example, differentiable.function), example.variables, tangents)
    # This takes the product with the Jacobian by two backward passes, so it needs no forward mode.
    plain = as_function(wide, differentiable.reference)
    _, expected = torch.autograd.functional.jvp(plain, tuple(wide.variables), tuple(map(widen, tangents)))
    assert_close(got, expected, example)
    assert fallbacks


def curved(example, function):
    """A number with second derivatives in all variables, even if the op is linear."""
    call = as_function(example, function)

    def loss(*variables):
        results = [result.to(torch.promote_types(result.dtype, torch.float32)) for result in call(*variables)]
        sizes = [result.detach().abs().max() for result in results]
        return mix([one + one * one / size for one, size in zip(results, sizes, strict=True)], directions(results))

    return loss


def test_second_derivatives(differentiable, fallbacks):
    example = differentiable.example()
    wide, tangents = example.widened(), directions(example.variables, seed=1)
    variables = [tensor.detach().requires_grad_() for tensor in example.variables]
    first = torch.autograd.grad(curved(example, differentiable.function)(*variables), variables, create_graph=True)
    second = torch.autograd.grad(first, variables, tangents)

    gradient = torch.func.grad(curved(wide, differentiable.reference), tuple(range(len(variables))))
    expected = torch.func.jvp(gradient, tuple(wide.variables), tuple(map(widen, tangents)))
    assert_close([*first, *second], [*expected[0], *expected[1]], example)
    assert fallbacks


def test_an_argument_that_is_computed_from_another(differentiable, fallbacks):
    """A backward pass that is recorded must give each argument its own share, and leave the chain rule to autograd."""
    example = differentiable.example()

    def gradient(create_graph):
        first, *others = example.variables
        first = first.detach().requires_grad_()
        link = (first - first.detach()).real.flatten()[0]
        # Along a direction, since the plain sum of a gradient may be zero but for its rounding errors.
        linked = [other + link * direction for other, direction in zip(others, directions(others, 1), strict=True)]
        results = as_function(example, differentiable.function)(first, *linked)
        return torch.autograd.grad(results, first, directions(results), create_graph=create_graph)

    assert_close(gradient(True), gradient(False), example)


def test_func_grad(differentiable, fallbacks):
    example = differentiable.example()
    wide = example.widened()
    results, pull_back = torch.func.vjp(as_function(example, differentiable.function), *example.variables)
    expected = [*inexact(wide.call(differentiable.reference)), *wide.gradients(differentiable.reference)]
    assert_close([*results, *pull_back(tuple(directions(results)))], expected, example)
    assert fallbacks


def stacked(rows):
    return [torch.stack(column) for column in zip(*rows, strict=True)]


def over_tensors(example, function):
    def call(*tensors):
        values = iter(tensors)
        return tuple(example.map(lambda _: next(values)).call(function))

    return call


def test_vmap_over_all_arguments(subject, fallbacks):
    examples = [subject.example(seed=seed) for seed in range(2)]
    expected = [example.results(subject.function) for example in examples]
    batched = stacked(example.tensors for example in examples)
    with torch.no_grad():
        got = torch.vmap(over_tensors(examples[0], subject.function))(*batched)
    assert_close([*got, *batched], stacked([*results, *changed] for results, changed in expected), examples[0])
    assert fallbacks


def test_vmap_over_each_argument_alone(differentiable, fallbacks):
    example, other = differentiable.example(), differentiable.example(seed=1)
    for place, pair in enumerate(zip(example.tensors, other.tensors, strict=True)):

        def call(tensor, place=place):
            return with_tensor(example, place, tensor).call(differentiable.function)

        assert_close(torch.vmap(call)(torch.stack(pair)), stacked(map(call, pair)), example)


def test_gradients_of_each_sample(differentiable, fallbacks):
    examples = [differentiable.example(seed=seed) for seed in range(2)]
    call, cotangents = over_tensors(examples[0], differentiable.function), differentiable.cotangents(examples[0])
    places = tuple(place for place, tensor in enumerate(examples[0].tensors) if examples[0].is_variable(tensor))
    gradient = torch.func.grad(lambda *tensors: mix(inexact(call(*tensors)), cotangents), places)
    got = torch.vmap(gradient)(*stacked(example.tensors for example in examples))
    assert_close(got, stacked(example.gradients(differentiable.function) for example in examples), examples[0])


@pytest.mark.parametrize("way", ["is_grads_batched", "vmap"])
def test_a_batch_of_cotangents(differentiable, fallbacks, way):
    example = differentiable.example()
    variables = [tensor.detach().requires_grad_() for tensor in example.variables]
    results = as_function(example, differentiable.function)(*variables)
    rows = [directions(results, seed) for seed in range(2)]

    def pull_back(cotangents, **options):
        return torch.autograd.grad(results, variables, cotangents, retain_graph=True, **options)

    got = torch.vmap(pull_back)(stacked(rows)) if way == "vmap" else pull_back(stacked(rows), is_grads_batched=True)
    assert_close(got, stacked(map(pull_back, rows)), example)
