"""Compiles and links a plan's library."""

import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

from .. import cache
from ..errors import KernelError
from ..formats.archs import show_archs
from ..formats.metadata import hash_file
from ..formats.versions import show
from .naming import LINKED_NAME, link_arguments
from .ninja import Step, run_steps
from .plan import Plan
from .toolchain import Compiler, Cuda, torch_folder

_SHIM_HEADERS = ("inductor/aoti_torch/c/shim.h", "inductor/aoti_torch/generated/c_shim_cuda.h", "stable/c/shim.h")
_CUDA_LIBRARY_HEADER = re.compile(rb"#\s*include\s*[<\"](cublas|cudnn|cufft|curand\.|cusolver|cusparse|nvrtc)")


def build_library(plan: Plan, folder: Path, *, verbose: bool = False) -> Path:
    assert plan.cxx is not None
    cwd = _copy_source(plan, folder / "src")
    objects = {unit: folder / f"{unit.key}.o" for unit in plan.units}
    steps = [
        Step(unit.path, [*unit.command, "-c", os.path.join(".", unit.path), "-o", str(output)], output)
        for unit, output in objects.items()
        if not _restore(output)
    ]
    compiled = [step.output for step in steps]
    if plan.cuda and plan.build.variant.kind == "stable":
        steps.append(_torch_cuda_stub(plan.cxx, folder))
    library = folder / f"{plan.build.id}.abi3.so"
    link = [*plan.cxx.command, "-shared", *map(str, objects.values())]
    if any(str(LINKED_NAME) in unit.command for unit in plan.units):
        link += link_arguments(plan.build.id)
    link += ["-o", str(library), *_link_flags(plan, folder)]
    steps.append(Step("link", link, library, after=[step.output for step in steps]))
    target = show_archs(plan.build.archs) or plan.build.variant.backend
    run_steps(steps, folder, cwd, f"{plan.build.name} {show(plan.build.version)} for {target}", verbose=verbose)
    for output in compiled:
        _keep(output)
    return library


def _copy_source(plan: Plan, top: Path) -> Path:
    source, backend = plan.source, plan.build.variant.backend
    files = source.native_files(backend)
    layout = source.layout([".", *files, *source.include_folders(backend)])
    for path in files:
        (top / layout[path]).parent.mkdir(parents=True, exist_ok=True)
        (top / layout[path]).write_bytes(source.read(path))
    for path in (".", *source.include_folders(backend)):
        (top / layout[path]).mkdir(parents=True, exist_ok=True)
    return top / layout["."]


def _restore(output: Path) -> bool:
    """Reuse the object of an earlier build, so that an edit recompiles only the files that it touches."""
    for kept in cache.objects_folder().glob(f"{output.stem}-*.o"):
        with suppress(OSError):
            shutil.copyfile(kept, output)
            if kept.name == _kept_name(output):
                return True
            output.unlink()
    return False


def _keep(output: Path) -> None:
    with suppress(OSError, KernelError), cache.workspace() as staging:
        cache.objects_folder().mkdir(exist_ok=True)
        Path(shutil.copy(output, staging)).rename(cache.objects_folder() / _kept_name(output))


def _kept_name(output: Path) -> str:
    return f"{output.stem}-{hash_file(output).hex()[:16]}.o"


def _link_flags(plan: Plan, folder: Path) -> list[str]:
    stable = plan.build.variant.kind == "stable"
    # No rpath: torch's libraries are loaded before ours, and found by their names.
    flags = [f"-L{folder}", f"-L{torch_folder() / 'lib'}", "-Wl,--exclude-libs,ALL", "-Wl,--as-needed"]
    flags += ["-ltorch_cpu", "-lc10"]
    if plan.cuda:
        flags += ["-ltorch_cuda"] if stable else ["-ltorch_cuda", "-lc10_cuda"]
        flags += _cuda_runtime(plan.cuda)
    if any("-fopenmp" in unit.command for unit in plan.units):
        flags.append("-fopenmp")
    # Calls into Python, or into the CUDA libraries that torch loads, resolve only in a running process.
    files = plan.source.native_files(plan.build.variant.backend)
    if stable and not any(_CUDA_LIBRARY_HEADER.search(plan.source.read(path)) for path in files):
        flags.append("-Wl,--no-undefined")
    return [*flags, "-pthread"]


def _cuda_runtime(cuda: Cuda) -> list[str]:
    folders = cuda.library_folders()
    drivers = [str(path) for folder in folders for path in folder.glob("stubs/libcuda.so")]
    return [*(f"-L{folder}" for folder in folders), "-lcudart_static", *drivers[:1], "-ldl", "-lrt"]


def _torch_cuda_stub(cxx: Compiler, folder: Path) -> Step:
    """A stand-in for libtorch_cuda.so to link against, so that a CPU-only torch can build CUDA wheels."""
    headers = (torch_folder() / "include/torch/csrc" / header for header in _SHIM_HEADERS)
    text = "".join(header.read_text() for header in headers if header.is_file())
    names = set(re.findall(r"\b((?:aoti_)?torch_\w*cuda\w*)\s*\(", text))
    source, stub = folder / "torch_cuda_stub.cpp", folder / "libtorch_cuda.so"
    source.write_text("".join(f'extern "C" void {name}() {{}}\n' for name in sorted(names)))
    command = [*cxx.command, "-shared", "-fPIC", "-Wl,-soname,libtorch_cuda.so", str(source), "-o", str(stub)]
    return Step("libtorch_cuda stub", command, stub)
