"""How a build's id, which is its op namespace, gets into its library.

The id covers the kernel's Python too. So a file that only registers ops under it is compiled with a stand-in, which the
link replaces, and its object outlives an edit.
"""

import re
from collections.abc import Iterable

from .toolchain import HEADERS, torch_folder

NAME_MACRO = "TORCH_EXTENSION_NAME"
LINKED_NAME = HEADERS / "linked_name"
STAND_IN = "hub_kernels_linked_name"
_CLASSIC = r"TORCH_LIBRARY(?:_IMPL)?_EXPAND"
_WRAPPED = [f"aoti_torch_library_init_{kind}" for kind in ("def", "fragment", "impl")]
_STABLE = r"STABLE_TORCH_LIBRARY\w*"


def only_registers(texts: Iterable[bytes]) -> bool:
    """Whether these files use the macro for nothing but registrations that the link can rename."""
    text = b"\n".join(texts).decode("latin-1")
    macros = ["REGISTER_EXTENSION"]
    stable_header = (torch_folder() / "include/torch/csrc/stable/library.h").read_bytes()
    if all(function.encode() in stable_header for function in _WRAPPED):  # A later torch may register through others.
        macros += [_STABLE, *re.findall(rf"#\s*define\s+(\w+)\([^)]*\)[\s\\]*{_STABLE}\([^()]*\)[ \t\r]*\n", text)]
    if not re.search(rf"#\s*define\s+{_CLASSIC}\b", text):  # They are ours.
        macros.append(_CLASSIC)
    return len(re.findall(rf"\b(?:{'|'.join(macros)})\s*\(\s*{NAME_MACRO}\b", text)) == text.count(NAME_MACRO)


def link_arguments(build_id: str) -> list[str]:
    wraps = (f"-Wl,--wrap={function}" for function in _WRAPPED)
    defines = (f'-DHUB_KERNELS_STAND_IN="{STAND_IN}"', f'-DHUB_KERNELS_ID="{build_id}"')
    return ["-fPIC", "-fvisibility=hidden", *defines, str(LINKED_NAME / "name.cpp"), *wraps]
