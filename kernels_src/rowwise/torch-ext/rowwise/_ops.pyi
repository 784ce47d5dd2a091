"""The interface of the module that the builder generates."""

from typing import Any

ops: Any

def add_op_namespace_prefix(name: str) -> str: ...
