"""Runs a kernel's example calls, forward and backward, and compares two packages on them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from .errors import KernelError

# An error is the norm of the difference from a float64 run, over the norm of that run's result.
TOLERANCES = {torch.bfloat16: 2e-2, torch.float16: 3e-3, torch.float32: 1e-4, torch.float64: 1e-10}

Function = Callable[..., Any]


@dataclass(frozen=True)
class Example:
    """One item of a package's `example_calls`."""

    op: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __str__(self) -> str:
        return " ".join([self.op, *(f"{list(first.shape)} {first.dtype}" for first in self.tensors[:1])])

    @property
    def tensors(self) -> list[Tensor]:
        return tensors_in((self.args, self.kwargs))

    @property
    def variables(self) -> list[Tensor]:
        """The arguments that can have a gradient."""
        return [tensor for tensor in self._unquantised if is_inexact(tensor)]

    @property
    def _unquantised(self) -> list[Tensor]:
        return [leaf for leaf in tree_leaves((self.args, self.kwargs), _is_packed) if isinstance(leaf, Tensor)]

    @property
    def tolerance(self) -> float:
        """That of the narrowest argument, in which a gradient's terms are rounded whatever its own dtype."""
        return max(map(tolerance_of, self._unquantised), default=0.0)

    def map(self, change: Callable[[Tensor], Any]) -> "Example":
        args, kwargs = tree_map_only(Tensor, change, (self.args, self.kwargs))
        return replace(self, args=args, kwargs=kwargs)

    def map_unquantised(self, change: Callable[[Tensor], Any]) -> "Example":
        """Packed weights stay as they are: they are constants, whose dtypes belong to their format."""
        args, kwargs = tree_map_only(Tensor, change, (self.args, self.kwargs), is_leaf=_is_packed)
        return replace(self, args=args, kwargs=kwargs)

    def tracked(self) -> "Example":
        return self.map_unquantised(lambda tensor: tensor.detach().requires_grad_(is_inexact(tensor)))

    def copy(self) -> "Example":
        return self.map(lambda tensor: tensor.detach().clone())

    def widened(self) -> "Example":
        return self.map_unquantised(widen)

    def call(self, function: Function) -> list[Tensor]:
        return tensors_in(function(*self.args, **self.kwargs))

    def results(self, function: Function) -> tuple[list[Tensor], list[Tensor]]:
        """What a call on copies of the arguments returns, and those copies afterwards."""
        copy = self.copy()
        with torch.no_grad():
            return copy.call(function), copy.tensors

    def gradients(self, function: Function, cotangents: Sequence[Tensor] | None = None) -> list[Tensor]:
        """Of a mix of the results, by default a fixed random one, for each variable. Empty if no result has one."""
        tracked = self.tracked()
        with torch.enable_grad():
            results = [result for result in tracked.call(function) if result.requires_grad]
        if not results:
            return []
        cotangents = directions(results) if cotangents is None else cotangents
        return list(torch.autograd.grad(results, tracked.variables, cotangents, materialize_grads=True))


def compare(example: Example, native: Function, reference: Function) -> str:
    """Says how far the two are apart, or raises if that is too far. A call that works in place has no gradient."""
    wide = example.widened()
    (got, changed), (expected, written) = example.results(native), wide.results(reference)
    in_place = not all(map(_same, written, wide.tensors))
    if not (got or in_place):
        raise KernelError("expected at least one result, or a change to an argument")
    error = max(largest_error("result", got, expected), largest_error("argument after the call", changed, written))
    if in_place or not (expected := wide.gradients(reference)):
        return f"relative error {error:.2g}"
    try:
        got = example.gradients(native)
    except NotImplementedError:
        return f"relative error {error:.2g}, and it refuses a gradient"
    return f"relative error {error:.2g}, of gradients {largest_error('gradient', got, expected, example.tolerance):.2g}"


def largest_error(kind: str, got: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float = 0.0) -> float:
    """Each tensor must be within the tolerance of its dtype, or within `tolerance` if that is more."""
    shapes = [[list(tensor.shape) for tensor in side] for side in (expected, got)]
    if shapes[0] != shapes[1]:
        raise KernelError(f"expected a {kind} of each of the shapes {shapes[0]}, got {shapes[1]}")
    errors = [0.0]
    for number, (ours, truth) in enumerate(zip(got, expected, strict=True), 1):
        ours, truth, allowed = widen(ours), widen(truth), max(tolerance_of(ours), tolerance * is_inexact(ours))
        # Equal infinities, and NaN on both sides, are no error.
        difference = (ours - truth).abs() if is_inexact(ours) else torch.ones_like(ours, dtype=torch.float64)
        difference = difference.masked_fill((ours == truth) | (ours.isnan() & truth.isnan()), 0)
        size = (truth.abs() if is_inexact(truth) else truth.double()).nan_to_num(0, 0, 0).norm()
        errors.append(float(difference.norm() / size.clamp_min(1e-300)))
        if not errors[-1] <= allowed:
            raise KernelError(
                f"{kind} {number}: expected a relative error of at most {allowed:g}, got {errors[-1]:.2g}"
            )
    return max(errors)


def directions(tensors: Sequence[Tensor], seed: int = 0) -> list[Tensor]:
    """Random tensors like these, whose values are the same in every precision."""
    generator = torch.Generator().manual_seed(seed)

    def draw(like: Tensor) -> Tensor:
        real, imaginary = torch.randn(2, *like.shape, generator=generator).mul(16).round().clamp(-64, 64) / 16
        return (torch.complex(real, imaginary) if like.is_complex() else real).to(like.device, like.dtype)

    return [draw(tensor) for tensor in tensors]


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def widen(tensor: Tensor) -> Tensor:
    dtype = torch.complex128 if tensor.is_complex() else torch.float64 if is_inexact(tensor) else tensor.dtype
    return tensor.detach().to(dtype, copy=True)


def tolerance_of(tensor: Tensor) -> float:
    return TOLERANCES.get(tensor.dtype.to_real(), 0.0)


def _is_packed(node: Any) -> bool:
    return isinstance(node, tuple) and hasattr(node, "codes")


def _same(first: Tensor, second: Tensor) -> bool:
    return bool(((first == second) | (first.isnan() & second.isnan())).all())
