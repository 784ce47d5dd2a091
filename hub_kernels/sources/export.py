"""Writes the folder that Hugging Face's `kernels.get_local_kernel` reads."""

import shutil
import tempfile
from pathlib import Path

from ..errors import KernelError
from ..formats.metadata import verify_build
from ..formats.variants import Build


def export_build(build: Build, folder: Path, out: Path) -> Path:
    """Copy a variant folder into `out`/build. It replaces an untouched build of that kernel, and nothing else."""
    target = out / "build" / folder.name
    if target.exists():
        try:
            if (held := verify_build(target).name) != build.name:
                raise KernelError(f"it holds the kernel {held}")
        except KernelError as error:
            raise KernelError(
                f"expected no {target}, or a build of {build.name} there: {error}. Move it away, or change --out."
            ) from None
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out, prefix=".") as staging:
        copy = shutil.copytree(folder, Path(staging, "new"), ignore=shutil.ignore_patterns("__pycache__"))
        if target.exists():
            target.rename(Path(staging, "old"))
        copy.rename(target)
    return target
