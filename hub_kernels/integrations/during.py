"""Hands a value from a model's entrance to a hook that it reaches, where no argument leads from one to the other."""

from threading import get_ident
from typing import Any, Generic, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

from .plans import Forward

_T = TypeVar("_T")


class DuringCall(Generic[_T]):
    """Each thread has its own value. Dynamo can trace neither a thread's id nor a context variable, and has None."""

    def __init__(self) -> None:
        self._values: dict[int | None, _T] = {}

    def call(self, value: _T, function: Forward, /, *args: Any, **kwargs: Any) -> Any:
        key = None if is_dynamo_compiling() else get_ident()
        self._values[key] = value
        try:
            return function(*args, **kwargs)
        finally:
            self._values.pop(key, None)

    def get(self) -> _T | None:
        if not self._values:
            return None
        return self._values[None] if None in self._values else self._of_this_thread()

    @torch.compiler.disable
    def _of_this_thread(self) -> _T | None:
        return self._values.get(get_ident())
