"""Hooks on the functions of other libraries."""

from collections.abc import Callable
from functools import wraps
from typing import Any


def wrap(owner: object, name: str, hook: Callable[..., Any]) -> None:
    """Replace a function of a class or a module by `hook(original, ...)`."""
    original = getattr(owner, name)

    @wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    setattr(owner, name, wrapper)
