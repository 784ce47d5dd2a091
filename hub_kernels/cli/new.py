"""`hub-kernels new`."""

import keyword
from pathlib import Path
from typing import Annotated

import typer

from ..build.manifest import NAME
from ..errors import KernelError
from ..formats.metadata import files_under
from .common import Json, print_json

_TEMPLATE = Path(__file__).parent / "template"


def new(
    folder: Annotated[Path, typer.Argument(help="A new or empty folder. Its name becomes the kernel's.")],
    as_json: Json = False,
) -> None:
    """Start a kernel from a template: one op for CPU and CUDA, its reference and its test."""
    name = folder.resolve().name.replace("_", "-")
    if not NAME.fullmatch(name) or keyword.iskeyword(name):
        raise KernelError(f"expected a name of lowercase letters, digits and dashes, such as fast-norm, got {name!r}")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise KernelError(f"{folder} exists and is not empty. Choose another folder.")

    def named(text: str) -> str:
        return text.replace("template-name", name).replace("template_name", name.replace("-", "_"))

    files = {folder / named(path): named((_TEMPLATE / path).read_text()) for path in files_under(_TEMPLATE)}
    for path, text in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    if as_json:
        print_json({"name": name, "files": list(files)})
    else:
        print(f"Created the kernel {name} in {folder}. In that folder:")
        print("  hub-kernels verify .   builds it, and compares it with its reference")
        print("  python -m pytest       runs its tests, after `pip install pytest`")
        print("  hub-kernels build      makes wheels")
