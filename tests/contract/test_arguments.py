"""A bad argument gets a message that says what was expected, before anything is written."""

import inspect

import pytest
import torch
from torch.utils._pytree import tree_flatten_with_path

from hub_kernels.verification import Example, compare

from .refusals import NATIVE_REFUSALS, REFUSALS
from .subjects import NativeCalls, Subject, all_calls, assert_identical, with_tensor


def by_name(subject):
    example = subject.example()
    return dict(inspect.signature(subject.function).bind(*example.args, **example.kwargs).arguments)


def assert_refused(example, function, error, message):
    real = [tensor for tensor in example.tensors if tensor.layout == torch.strided and 0 < tensor.numel() < 2**20]
    real = [tensor for tensor in real if not tensor.is_meta]
    before = [tensor.clone() for tensor in real]
    with pytest.raises(error, match=message):
        example.call(function)
    assert_identical(real, before)


def test_something_else_in_place_of_a_tensor(subject):
    example = Example(subject.call.op, (), by_name(subject))
    leaves = [(path[0].key, leaf) for path, leaf in tree_flatten_with_path(example.kwargs)[0] if torch.is_tensor(leaf)]
    example.results(subject.function)  # A check that this call has passed must not count for the others.
    for place, (name, tensor) in enumerate(leaves):
        assert_refused(with_tensor(example, place, [1.0]), subject.function, TypeError, f"expected {name}.* got ")
        if place > 0:
            elsewhere = with_tensor(example, place, tensor.to("meta"))
            assert_refused(
                elsewhere, subject.function, ValueError, f"expected .* on ({subject.device}|meta).*; move it"
            )


def misfits(tensor):
    yield tensor[None]
    yield tensor.real.long() if tensor.is_floating_point() or tensor.is_complex() else tensor.float()
    for axis, size in enumerate(tensor.shape):
        if size > 1:
            yield tensor.narrow(axis, 0, size - 1)


def test_a_tensor_of_another_shape_or_dtype_is_refused_or_right(subject, fallbacks):
    example, refused = subject.example(), 0
    for place, tensor in enumerate(example.tensors):
        for misfit in misfits(tensor):
            changed = with_tensor(example, place, misfit)
            try:
                changed.results(subject.reference)
            except (TypeError, ValueError) as error:
                assert_refused(changed, subject.function, type(error), "^expected .* got ")
                refused += 1
            except RuntimeError as error:  # for a value that no longer fits, which the CPU alone can refuse
                assert "expected indices" in str(error)
                assert_refused(changed, subject.function, RuntimeError, "expected .* got ")
            else:
                compare(changed, subject.function, subject.reference)
    assert refused > 0 or example.op == "relu"


@pytest.mark.parametrize(("name", "number"), REFUSALS)
def test_what_one_op_alone_refuses(name, number):
    subject = Subject("cpu", next(call for call in all_calls() if (call.op, call.number) == (name, number)))
    given = by_name(subject)
    Example(name, (), given).results(subject.function)
    for changes, error, message in REFUSALS[name, number]:
        changed = {key: new(given[key]) if inspect.isfunction(new) else new for key, new in changes.items()}
        assert_refused(Example(name, (), given | changed), subject.function, error, message)


def test_native_ops_check_their_operands(subject):
    """A compiled graph, or a caller, reaches them without the checks in Python."""
    with NativeCalls(subject.kernel) as native:
        subject.outcome(subject.example())
    for op, arguments in native.calls:
        places = [place for place, one in enumerate(arguments) if torch.is_tensor(one)]
        wrong = [(place, arguments[place].to(torch.complex128), "expected") for place in places]
        if len(places) > 1:  # The offsets of a routing alone say how many experts a weight gradient has.
            sized = [place for place in places if (op._opname, place) != ("weight_grad", 2)]
            wrong += [(place, shrunk(arguments[place]), "expected") for place in sized]
        name = f"{subject.call.kernel}.{op._opname}"
        for place, change, message in NATIVE_REFUSALS.get(name) or NATIVE_REFUSALS.get(op._opname, ()):
            wrong.append((place, change(arguments[place]), message))
        for place, value, message in wrong:
            with pytest.raises(RuntimeError, match=message):
                op(*arguments[:place], value, *arguments[place + 1 :])


def shrunk(tensor):
    return tensor[(slice(1, None),) * tensor.dim()] if tensor.dim() else tensor[None]
