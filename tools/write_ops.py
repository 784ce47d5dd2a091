"""Writes the modules of `hub_kernels.ops` from the kernels' own definitions. Run it with `make ops`.

Editors and type checkers need those signatures and docstrings in a file, and a call needs them before any kernel is
loaded. `hub_kernels/ops/__init__.py` says which names each kernel gives.
"""

import ast
import builtins
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
FRONT = ROOT / "hub_kernels/ops"
SHARED = ROOT / "kernels_src/common/python"
# Those that a module doesn't use are taken out again.
_IMPORTS = """
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._dispatch import forwarded
from .moe import ClampedGate, PackedWeight
"""

Definition = ast.FunctionDef | ast.ClassDef


def modules() -> dict[Path, str]:
    """The text that each module should have."""
    imports = [node for node in ast.parse((FRONT / "__init__.py").read_text()).body if isinstance(node, ast.ImportFrom)]
    return {
        FRONT / f"{node.module}.py": _module(str(node.module), [one.name for one in node.names]) for node in imports
    }


def _module(kernel: str, names: list[str]) -> str:
    package = ROOT / f"kernels_src/{kernel}/torch-ext/{kernel}"
    homes = {
        one.name: (SHARED if node.module.startswith("_runtime") else package) / f"{node.module.replace('.', '/')}.py"
        for node in ast.parse((package / "__init__.py").read_text()).body
        if isinstance(node, ast.ImportFrom) and node.module
        for one in node.names
    }
    definitions = [_definition(kernel, name, homes[name].read_text(), names) for name in names]
    head = f'"""The ops of the `{kernel}` kernel. `make ops` writes this file from that kernel\'s package."""\n'
    imports = _IMPORTS.replace(f"from .{kernel} import ClampedGate, PackedWeight\n", "")
    text = head + imports + "".join(f"\n\n{definition}\n" for definition in definitions)
    return _ruff("format", text=_ruff("check", "--fix-only", "--select", "F401", text=text))


def _definition(kernel: str, name: str, source: str, exported: list[str]) -> str:
    """A class, or a function that needs nothing of its kernel, is copied. An op keeps its signature and docstring."""
    tree, lines = ast.parse(source), source.splitlines()
    node = next(one for one in tree.body if isinstance(one, Definition) and one.name == name)
    if isinstance(node, ast.ClassDef) or _needs_only(node, {"torch", "Tensor", *exported}):
        return "\n".join(lines[node.lineno - 1 : node.end_lineno])
    return "\n".join([f'@forwarded("{kernel}")', *lines[node.lineno - 1 : node.body[0].end_lineno]])


def _needs_only(function: ast.FunctionDef, known: set[str]) -> bool:
    inside = list(ast.walk(function))
    local = {node.arg for node in inside if isinstance(node, ast.arg)}
    local |= {node.name for node in inside if isinstance(node, ast.FunctionDef)}
    local |= {node.id for node in inside if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    return {node.id for node in inside if isinstance(node, ast.Name)} <= known | local | set(dir(builtins))


def _ruff(*arguments: str, text: str) -> str:
    command = [sys.executable, "-m", "ruff", *arguments, "--quiet", "--stdin-filename", str(FRONT / "module.py")]
    return subprocess.run(command, input=text, stdout=subprocess.PIPE, text=True, check=True, cwd=ROOT).stdout


if __name__ == "__main__":
    for path, text in modules().items():
        path.write_text(text)
