"""What a machine is, what a build needs, and how builds rank. Pure functions, so any machine can be described."""

import re
from functools import lru_cache
from typing import NamedTuple

from .archs import Arch, best_arch, show_archs
from .versions import Version, show


class Machine(NamedTuple):
    backend: str  # "cpu", "cuda", or a device type that has no native builds
    torch: Version
    cpu: str = "x86_64"
    system: str = "linux"
    glibc: Version | None = None
    cxx11: bool = True
    python: Version = (3, 11)
    cuda: Version | None = None  # torch's, not the driver's or nvcc's
    gpu: Version | None = None  # compute capability
    driver: Version | None = None  # the newest CUDA version whose PTX the driver loads

    def __str__(self) -> str:
        gpu = f", CUDA {show(self.cuda)}, GPU {show(self.gpu)}" if self.cuda and self.gpu else ""
        glibc = f", glibc {show(self.glibc)}" if self.glibc else ""
        return f"{self.backend} (torch {show(self.torch)}{gpu}, {self.cpu} {self.system}{glibc})"


class Variant(NamedTuple):
    """What Hugging Face's name for a build folder says."""

    kind: str  # "stable" (torch's stable ABI), "torch" (one torch version) or "noarch" (pure Python)
    backend: str
    torch: Version = ()
    cuda: Version | None = None
    cpu: str = ""
    system: str = ""
    cxx11: bool | None = None
    python: Version = (3, 9)

    def __str__(self) -> str:
        if self.kind == "noarch":
            return f"torch-{self.backend}"
        abi = {None: "", True: "-cxx11", False: "-cxx98"}[self.cxx11]
        prefix = "torch-stable-abi" if self.kind == "stable" else "torch"
        return f"{prefix}{compact(self.torch)}{abi}-{self.backend_tag}-{self.cpu}-{self.system}"

    @property
    def backend_tag(self) -> str:
        return f"cu{compact(self.cuda)}" if self.cuda else self.backend


class Build(NamedTuple):
    """One build of a kernel, as far as it is known. A wheel's name gives the first four fields."""

    name: str
    version: Version
    variant: Variant
    archs: tuple[Arch, ...] = ()
    glibc: Version | None = None
    id: str = ""  # the op namespace
    source_hash: str = ""
    content_hash: str = ""
    python_depends: tuple[str, ...] = ()
    kernel_depends: tuple[str, ...] = ()
    kernels_minver: Version = ()  # the oldest of Hugging Face's loaders that reads it rightly


UNIVERSAL = Variant("noarch", "universal")
_KERNELS_VERSION = (0, 19, 3)  # We read builds as this version of Hugging Face's loader does.

_NOARCH = re.compile(r"torch-(?P<backend>[a-z]+)")
_ABI = r"(?:-(?P<abi>cxx11|cxx98))?"
_PLATFORM = r"-(?P<cpu>x86_64|aarch64)-(?P<system>linux|darwin|windows)"
_COMPACT = (
    rf"torch(?P<stable>-stable-abi)?(?P<major>\d)(?P<minor>\d+){_ABI}"
    rf"-(?:cu(?P<cuda_major>\d+)(?P<cuda_minor>\d)|(?P<backend>[a-z]+)\d*){_PLATFORM}"
)
_LONG = (
    rf"torch(?P<stable>-stable-abi)?-(?P<major>\d+)\.(?P<minor>\d+){_ABI}"
    r"-(?:cuda-(?P<cuda_major>\d+)\.(?P<cuda_minor>\d+)|(?P<backend>[a-z]+)(?:-[\d.]+)?)"
    rf"-cpython-3\.(?P<python>\d+)-abi3t?{_PLATFORM}"
)


def compact(version: Version) -> str:
    return "".join(map(str, version))


@lru_cache(maxsize=1024)
def parse_variant(name: str) -> Variant | None:
    """None for a name that is no torch variant."""
    if match := _NOARCH.fullmatch(name):
        return Variant("noarch", match["backend"])
    match = re.fullmatch(_COMPACT, name) or re.fullmatch(_LONG, name)
    if not match:
        return None
    return Variant(
        kind="stable" if match["stable"] else "torch",
        backend=match["backend"] or "cuda",
        torch=(int(match["major"]), int(match["minor"])),
        cuda=None if match["backend"] else (int(match["cuda_major"]), int(match["cuda_minor"])),
        cpu=match["cpu"],
        system=match["system"],
        cxx11=match["abi"] == "cxx11" if match["abi"] else None,
        python=(3, int(match.groupdict().get("python", 9))),
    )


def misfit(build: Build, machine: Machine) -> str | None:
    """Why this build cannot run on this machine, or None if it can."""
    variant = build.variant
    if build.kernels_minver > _KERNELS_VERSION:
        needed, known = show(build.kernels_minver), show(_KERNELS_VERSION)
        return f"needs kernels {needed}, and we read the formats of {known}. Upgrade hub-kernels."
    if variant.backend not in (machine.backend, "universal"):
        return f"built for {variant.backend}, not {machine.backend}"
    if variant.kind == "noarch":
        return None
    return _platform_misfit(build, machine) or _torch_misfit(variant, machine) or _gpu_misfit(build, machine)


def rank(build: Build, machine: Machine) -> tuple[object, ...]:
    """Higher is better: native code, the newest version, the closest GPU code, then Hugging Face's order."""
    variant = build.variant
    arch = best_arch(build.archs, machine.gpu) if machine.gpu else None
    return (
        variant.backend != "universal",
        build.version,
        (arch.capability, arch.suffix == "a") if arch else ((), False),
        ("noarch", "torch", "stable").index(variant.kind),
        variant.torch,
        variant.cuda or (),
        -len(build.archs),  # the smaller download
    )


def _platform_misfit(build: Build, machine: Machine) -> str | None:
    variant = build.variant
    if (variant.cpu, variant.system) != (machine.cpu, machine.system):
        return f"built for {variant.cpu} {variant.system}, not {machine.cpu} {machine.system}"
    if build.glibc and build.glibc > (machine.glibc or ()):
        return f"needs glibc {show(build.glibc)}, and the machine has {show(machine.glibc or ()) or 'none'}"
    if variant.python > machine.python:
        return f"needs Python {show(variant.python)}, and the machine has {show(machine.python)}"
    return None


def _torch_misfit(variant: Variant, machine: Machine) -> str | None:
    if variant.kind == "stable" and variant.torch > machine.torch:
        return f"needs torch {show(variant.torch)} or later, and the machine has {show(machine.torch)}"
    if variant.kind == "torch" and variant.torch != machine.torch:
        return f"built for torch {show(variant.torch)}, and the machine has {show(machine.torch)}"
    if variant.cxx11 not in (None, machine.cxx11):
        return f"built for the {'cxx11' if variant.cxx11 else 'cxx98'} C++ ABI, and torch uses the other"
    return None


def _gpu_misfit(build: Build, machine: Machine) -> str | None:
    needed, present = build.variant.cuda, machine.cuda
    if needed and (not present or needed[0] != present[0] or needed > present):
        return f"built for CUDA {show(needed)}, and torch has {show(present or ()) or 'none'}"
    if build.archs and machine.gpu and not best_arch(build.archs, machine.gpu):
        return f"holds code for {show_archs(build.archs)}, and the GPU is {show(machine.gpu)}"
    return driver_misfit(needed, build.archs, machine) if needed else None


def driver_misfit(cuda: Version, archs: tuple[Arch, ...], machine: Machine) -> str | None:
    """A driver runs machine code from any later minor version of CUDA, but no PTX from one."""
    held = best_arch(archs, machine.gpu) if machine.gpu else None
    if held and machine.gpu and held.capability[0] != machine.gpu[0] and machine.driver and cuda > machine.driver:
        driver = show(machine.driver)
        return (
            f"reaches this GPU only through PTX of CUDA {show(cuda)}, and the driver loads that of {driver}. "
            f"Upgrade the driver, or build with nvcc {driver}."
        )
    return None
