"""Every op gives its reference's results and gradients, with the same bits on every run."""

import inspect

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from hub_kernels import ops
from hub_kernels.verification import Example, compare, directions

from ..harness import among_nans, poisoned_memory
from .subjects import NativeCalls, all_calls, as_function, assert_close, assert_identical


def test_every_op_has_an_example():
    forwarded = {name for name in ops.__all__ if hasattr(getattr(ops, name), "__wrapped__")}
    assert len(forwarded) > 10 and forwarded <= {call.op for call in all_calls()}


@pytest.mark.parametrize("length", [21, 333])
def test_results_and_gradients_are_the_references(subject, length):
    with NativeCalls(subject.kernel) as native:
        compare(subject.example(length), subject.function, subject.reference)
    assert native.calls


def test_the_same_bits_whatever_new_memory_holds(subject):
    example = subject.example(150)
    expected = subject.outcome(example)
    with poisoned_memory():
        assert_identical(subject.outcome(example), expected)


def test_arguments_may_be_given_by_name(op):
    example = op.example()
    named = inspect.signature(op.function).bind(*example.args, **example.kwargs).arguments
    assert_identical(Example(example.op, (), named).results(op.function)[0], example.results(op.function)[0])


def test_views_among_nans(differentiable):
    example = differentiable.example()
    views = example.map(lambda tensor: among_nans(tensor, offset=1, row_gap=3))
    assert_close(views.call(differentiable.function), example.call(differentiable.function), example)
    assert_close(views.gradients(differentiable.function), example.gradients(differentiable.function), example)


def test_each_variable_may_be_the_only_one_with_a_gradient(differentiable):
    example = differentiable.example()
    for place, expected in enumerate(example.gradients(differentiable.function)):
        variables = [tensor.detach().requires_grad_(at == place) for at, tensor in enumerate(example.variables)]
        results = as_function(example, differentiable.function)(*variables)
        reached = [pair for pair in zip(results, directions(results), strict=True) if pair[0].requires_grad]
        outputs, cotangents = zip(*reached, strict=True)
        assert_close(torch.autograd.grad(outputs, variables[place], cotangents), [expected], example)


def test_a_retained_graph_gives_its_gradients_again(differentiable):
    example = differentiable.example()
    variables = [tensor.detach().requires_grad_() for tensor in example.variables]
    results = as_function(example, differentiable.function)(*variables)
    first, second = (torch.autograd.grad(results, variables, directions(results), retain_graph=True) for _ in range(2))
    assert_identical(first, second)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(differentiable, reentrant):
    example = differentiable.example()
    variables = [tensor.detach().requires_grad_() for tensor in example.variables]
    results = checkpoint(as_function(example, differentiable.function), *variables, use_reentrant=reentrant)
    torch.autograd.backward(results, directions(results))
    assert_identical([tensor.grad for tensor in variables], example.gradients(differentiable.function))


def test_inference_mode(subject):
    example = subject.example()
    with torch.inference_mode():
        got = example.results(subject.function)
    assert_identical(got, example.results(subject.function))


def test_autocast_treats_the_kernels_as_it_does_the_reference(subject):
    example = subject.example()
    with torch.autocast(subject.device, torch.bfloat16):
        got, expected = subject.outcome(example), subject.outcome(example, subject.reference)
    assert [tensor.dtype for tensor in got] == [tensor.dtype for tensor in expected]
    for ours, theirs in zip(got, expected, strict=True):
        size = theirs.cdouble().norm()
        assert (ours.cdouble() - theirs.cdouble()).norm() <= 2e-2 * size


def test_a_write_in_place_is_seen_by_autograd(subject):
    example = subject.example()
    copy = example.copy()
    versions = [tensor._version for tensor in copy.tensors]
    with torch.no_grad():
        copy.call(subject.function)
    for before, after, version in zip(example.tensors, copy.tensors, versions, strict=True):
        assert (after._version > version) == (not torch.equal(before, after))


@pytest.mark.cpu_only
def test_meta_tensors_give_the_shapes(subject):
    example = subject.example()
    function = subject.function if hasattr(ops, example.op) else subject.reference
    got, expected = example.map(lambda tensor: tensor.to("meta")).results(function)[0], example.results(function)[0]
    assert [(one.shape, one.dtype, True) for one in expected] == [(one.shape, one.dtype, one.is_meta) for one in got]
