"""Finds compilers, ninja and the headers that kernels depend on."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from ..errors import KernelError, announce
from ..formats.versions import Version, show

HEADERS = Path(__file__).parent / "include"
_CUTLASS_STATES_ITS_VERSION = (3, 5)


class Dependency(NamedTuple):
    includes: tuple[Path, ...] = ()
    version: Version = ()


class Compiler(NamedTuple):
    command: tuple[str, ...]
    identity: str


class Cuda(NamedTuple):
    nvcc: Compiler
    version: Version
    home: Path
    capabilities: frozenset[str]  # as in "90"

    def library_folders(self) -> list[Path]:
        patterns = ("lib64", "lib", "lib/*-linux-gnu", "targets/*/lib")
        return [folder for pattern in patterns for folder in self.home.glob(pattern)]

    def include_folders(self) -> list[Path]:
        patterns = ("include", "include/cccl", "targets/*/include", "targets/*/include/cccl")
        folders = (folder.resolve() for pattern in patterns for folder in self.home.glob(pattern))
        # Naming the system's own folder would break the order of libstdc++'s includes.
        return [folder for folder in dict.fromkeys(folders) if folder != Path("/usr/include")]


def find_cxx() -> Compiler:
    if named := os.environ.get("CXX", "").strip():
        command = (named,) if os.path.isfile(named) else tuple(shlex.split(named))
        if not (path := shutil.which(command[0])):
            raise KernelError(f"CXX is {named!r}, and there is no such program. Point it at a C++ compiler.")
        return _compiler((os.path.abspath(path), *command[1:]))
    for name in ("g++", "c++", "clang++"):
        if path := shutil.which(name):
            return _compiler((path,))
    raise KernelError("no C++ compiler was found. Install g++, or set CXX.")


def find_cuda(torch_cuda: Version | None) -> Cuda:
    """CUDA_HOME's toolkit if that is set, or else the first whose major version is torch's."""
    if home := os.environ.get("CUDA_HOME"):
        if not os.path.isfile(f"{home}/bin/nvcc"):
            raise KernelError(f"CUDA_HOME is {home!r}, which has no bin/nvcc. Point it at a CUDA toolkit, or unset it.")
        return _cuda(os.path.abspath(f"{home}/bin/nvcc"))
    found = []
    for path in _nvcc_paths():
        with suppress(KernelError):
            found.append(_cuda(path))
            if not torch_cuda or found[-1].version[0] == torch_cuda[0]:
                return found[-1]
    if not found:
        raise KernelError(f"nvcc was not found. {how_to_get_nvcc(torch_cuda)}")
    return found[0]


def how_to_get_nvcc(torch_cuda: Version | None) -> str:
    if torch_cuda and torch_cuda < (13, 0):  # PyPI has only parts of those compilers.
        return f"Run `conda install -c conda-forge cuda-nvcc={show(torch_cuda)}`, or set CUDA_HOME to such a toolkit."
    return "Install the `cuda` extra of hub-kernels, or set CUDA_HOME."


def find_ninja() -> str:
    with suppress(ImportError, AttributeError):
        import ninja

        if path := shutil.which("ninja", path=ninja.BIN_DIR):
            return path
    if path := shutil.which("ninja"):
        return path
    raise KernelError("ninja was not found. Install it with `pip install ninja`.")


def torch_folder() -> Path:
    import torch

    return Path(torch.__file__).parent


def nvidia_wheel_includes() -> list[Path]:
    """ATen's CUDA headers include cuBLAS and cuSPARSE, which come with torch when the toolkit lacks them."""
    return [folder for entry in sys.path for folder in sorted(Path(entry).absolute().glob("nvidia/cu*/include"))]


def find_dependency(name: str) -> Dependency:
    if name == "torch":
        return Dependency()
    if name == "torch-stable-abi-shim":
        return Dependency((HEADERS / "shim",))
    if not (match := re.fullmatch(r"cutlass_([0-9]+)_([0-9]+)", name)):
        raise KernelError(
            f"the dependency {name!r} is not supported; expected torch, torch-stable-abi-shim or cutlass_<version>"
        )
    return _cutlass((int(match[1]), int(match[2])))


def _cutlass(wanted: Version) -> Dependency:
    cure = f"Set CUTLASS_DIR to a checkout of github.com/NVIDIA/cutlass at {show(wanted)}."
    if named := os.environ.get("CUTLASS_DIR"):
        home = Path(named).absolute()
    elif (spec := find_spec("cutlass_library")) and spec.origin:
        home = Path(spec.origin).parent / "source"
    else:
        raise KernelError(f"the kernel needs CUTLASS {show(wanted)}. {cure} The `cutlass` extra serves up to 4.2.")
    if not (home / "include/cutlass").is_dir():
        raise KernelError(f"the kernel needs CUTLASS's headers, and {home} has no include/cutlass. {cure}")
    found: Version = ()  # Early releases have no such header.
    with suppress(FileNotFoundError):
        header = (home / "include/cutlass/version.h").read_bytes()
        found = tuple(map(int, re.findall(rb"#define CUTLASS_(?:MAJOR|MINOR|PATCH) +([0-9]+)", header)))
    if found[:2] < wanted and (found or wanted >= _CUTLASS_STATES_ITS_VERSION):
        raise KernelError(
            f"the kernel needs CUTLASS {show(wanted)}, and {home} has {show(found) or 'an older one'}. {cure}"
        )
    if found[:2] > wanted:
        announce(f"building with CUTLASS {show(found)}, where the kernel asks for {show(wanted)}")
    return Dependency((home / "include", home / "tools/util/include"), found)


def check_bounds(what: str, version: Version, bounds: tuple[Version | None, Version | None]) -> None:
    oldest, newest = bounds
    if oldest and version < oldest[:2]:
        raise KernelError(f"the kernel needs {what} {show(oldest)} or later, got {show(version)}")
    if newest and version[: len(newest)] > newest:
        raise KernelError(f"the kernel needs {what} {show(newest)} or earlier, got {show(version)}")


def _nvcc_paths() -> Iterator[str]:
    if path := shutil.which("nvcc"):
        yield path
    for entry in sys.path:
        yield from map(str, Path(entry).absolute().glob("nvidia/cu*/bin/nvcc"))
    yield from map(str, sorted(Path("/usr/local").glob("cuda*/bin/nvcc")))


def _cuda(path: str) -> Cuda:
    nvcc = _compiler((path,))
    release = re.search(r"release (\d+)\.(\d+)", nvcc.identity)
    if not release:
        raise KernelError(f"expected {path} to be nvcc, but it says: {nvcc.identity}")
    # nvcc may be a wrapper script, so it is asked where it lives.
    top = re.search(r"^#\$ TOP=(.+)$", _output([path, "--dryrun", "-E", "-x", "cu", os.devnull]), re.MULTILINE)
    home = Path(top[1]).resolve() if top else Path(path).resolve().parent.parent
    capabilities = frozenset(re.findall(r"compute_(\d+)", _output([path, "--list-gpu-arch"])))
    return Cuda(nvcc, (int(release[1]), int(release[2])), home, capabilities)


def _compiler(command: tuple[str, ...]) -> Compiler:
    return Compiler(command, _output([*command, "--version"]).strip())


def _output(command: list[str]) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=120)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise KernelError(f"cannot run {command[0]}: {error}") from error
    if done.returncode:
        raise KernelError(f"`{shlex.join(command)}` failed with status {done.returncode}. {done.stderr.strip()}")
    return done.stdout + done.stderr
