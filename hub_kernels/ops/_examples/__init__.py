"""Small calls of the shipped kernels for `hub-kernels verify`, as other kernels give them in `example_calls`.

Each module is named after its kernel, and has the function `calls(device)`.
"""

from collections.abc import Callable, Iterator
from importlib import import_module
from pkgutil import iter_modules
from typing import Any

import torch

Call = tuple[str, tuple[Any, ...], dict[str, Any]]  # the name of a function in the kernel's package, and its arguments

EXAMPLE_CALLS: dict[str, Callable[[torch.device], Iterator[Call]]] = {
    module.name: import_module(f"{__name__}.{module.name}").calls for module in iter_modules(__path__)
}
