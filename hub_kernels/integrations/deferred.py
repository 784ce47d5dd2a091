"""Lets a stock `forward` run as it is while two of its steps become one.

The first step returns a `Deferred` in place of its result, and the second takes that up.
"""

import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only


class Deferred:
    """A tensor that has not been computed. Any use that a subclass doesn't expect computes it, and goes on."""

    def compute(self) -> Tensor:
        raise NotImplementedError

    def value(self) -> Tensor:
        if "_value" not in vars(self):
            self._value = self.compute()
        return self._value

    def is_pending(self) -> bool:
        return "_value" not in vars(self)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.value(), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Deferred, Deferred.value, (args, kwargs or {}))
        return function(*args, **kwargs)


def value_of(one: Any) -> Any:
    return one.value() if isinstance(one, Deferred) else one


def _on_values(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    return lambda *operands: function(*map(value_of, operands[::-1] if reflected else operands))


for _name in ("add", "sub", "mul", "truediv", "matmul", "pow"):
    setattr(Deferred, f"__{_name}__", _on_values(getattr(operator, _name)))
    setattr(Deferred, f"__r{_name}__", _on_values(getattr(operator, _name), reflected=True))
for _name in ("neg", "getitem", "setitem"):
    setattr(Deferred, f"__{_name}__", _on_values(getattr(operator, _name)))


class View:
    """Stands for a module as `self` in one call, with some attributes replaced. The module itself is untouched."""

    def __init__(self, module: Any, replaced: dict[str, Any]) -> None:
        replaced["_viewed"] = module
        object.__setattr__(self, "__dict__", replaced)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._viewed, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._viewed, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self._viewed.__class__
