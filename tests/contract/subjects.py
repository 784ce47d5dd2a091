"""The example calls of the shipped kernels, and ways to run and compare them."""

import functools
import itertools
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import hub_kernels
from hub_kernels import ops
from hub_kernels.build import workspace
from hub_kernels.verification import Example, directions, is_inexact, largest_error

from ..harness import reference_package

SHORT = 21
CONSTANTS = {"route": "bias"}  # the floating-point keyword arguments that have no gradient


class Arguments(Example):
    @property
    def variables(self):
        constant = self.kwargs.get(CONSTANTS.get(self.op))
        return [tensor for tensor in super().variables if tensor is not constant]

    def is_variable(self, tensor):
        return any(tensor is variable for variable in self.variables)


class Call(NamedTuple):
    kernel: str
    number: int
    op: str
    is_first: bool
    in_place: bool
    has_gradient: bool


@functools.cache
def all_calls():
    calls = []
    for name in workspace.members():
        package = reference_package(name)
        for number, example in enumerate(Example(*call) for call in package.example_calls(torch.device("cpu"), SHORT)):
            function = getattr(package, example.op)
            in_place = not all(map(torch.equal, example.results(function)[1], example.tensors))
            is_first = all(call.op != example.op for call in calls)
            has_gradient = not in_place and bool(example.gradients(function))
            calls.append(Call(name, number, example.op, is_first, in_place, has_gradient))
    return calls


class Subject:
    """One example call on one device. `function` is the op as users call it, and `reference` its plain twin."""

    def __init__(self, device, call):
        self.device, self.call = device, call
        self.kernel = hub_kernels.get_kernel(call.kernel, device=device)
        self.function = getattr(ops, call.op, None) or getattr(self.kernel, call.op)
        self.reference = getattr(reference_package(call.kernel), call.op)

    def example(self, length=SHORT, seed=0, device=None):
        torch.manual_seed(seed)
        calls = self.kernel.example_calls(torch.device(device or self.device), length)
        return Arguments(*next(itertools.islice(calls, self.call.number, None)))

    def cotangents(self, example):
        return directions(inexact(example.results(self.function)[0])) if self.call.has_gradient else None

    def outcome(self, example, function=None, cotangents=None):
        """All that a call shows: its results, its arguments afterwards and its gradients."""
        function = function or self.function
        results, arguments = example.results(function)
        return [*results, *arguments, *(example.gradients(function, cotangents) if self.call.has_gradient else [])]


def inexact(results):
    """Those that can have a gradient, as ids can't."""
    return tuple(filter(is_inexact, results))


def as_function(example, function):
    """A function of the example's variables alone, which returns a tuple of its inexact results."""

    def call(*variables):
        return inexact(with_variables(example, variables).call(function))

    return call


def with_variables(example, variables):
    values = iter(variables)
    return example.map(lambda tensor: next(values) if example.is_variable(tensor) else tensor)


def with_tensor(example, place, value):
    places = itertools.count()
    return example.map(lambda tensor: value if next(places) == place else tensor)


def mix(results, cotangents):
    """A real number whose gradient is that of the results with these cotangents."""
    return sum((result * cotangent.conj()).real.sum() for result, cotangent in zip(results, cotangents, strict=True))


def assert_close(got, expected, example):
    largest_error("tensor", got, expected, example.tolerance)


def assert_identical(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


class NativeCalls(TorchDispatchMode):
    """Records the native ops of a kernel that run, with copies of their arguments."""

    def __init__(self, kernel):
        super().__init__()
        self.namespace, self.calls = kernel._ops.ops.name, []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == self.namespace:
            self.calls.append((op, [one.detach().clone() if torch.is_tensor(one) else one for one in args]))
        return op(*args, **(kwargs or {}))
