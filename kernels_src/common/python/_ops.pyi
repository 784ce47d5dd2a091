"""For editors and type checkers: the builder writes the module itself."""

from typing import Any

ops: Any

def add_op_namespace_prefix(name: str) -> str: ...
