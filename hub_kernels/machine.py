"""Describes the machine that this process runs on."""

import os
import platform
import re
import sys
from contextlib import suppress
from typing import TYPE_CHECKING

from .errors import KernelError
from .formats.archs import Arch, best_arch, parse_arch, parse_archs
from .formats.variants import Machine
from .formats.versions import Version, parse_version, show

if TYPE_CHECKING:
    import torch


def this_machine(device: "torch.device | str | int | None" = None) -> Machine:
    """The machine as one device sees it: by default the current GPU, or else the CPU."""
    import torch

    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise KernelError(f'expected a device such as "cpu" or "cuda:0", got {device!r}') from error
    machine = Machine(
        backend="rocm" if device.type == "cuda" and torch.version.hip else device.type,
        torch=_major_minor(torch.__version__),
        cpu={"arm64": "aarch64", "AMD64": "x86_64"}.get(platform.machine(), platform.machine()),
        system=platform.system().lower(),
        glibc=_glibc(),
        cxx11=torch.compiled_with_cxx11_abi(),
        python=sys.version_info[:2],
    )
    if machine.backend != "cuda":
        return machine
    return machine._replace(
        cuda=_major_minor(torch.version.cuda) if torch.version.cuda else None,
        gpu=torch.cuda.get_device_capability(device) if torch.cuda.is_available() else None,
        driver=_driver() if torch.cuda.is_available() else None,
    )


def described_machine(text: str) -> Machine:
    """Reads "cuda=13.0,gpu=9.0,torch=2.11,glibc=2.31,cpu=x86_64". What it leaves out is as on this machine's CPU."""
    machine = this_machine("cpu")
    for entry in filter(None, (part.strip() for part in text.split(","))):
        key, _, value = (part.strip() for part in entry.partition("="))
        if key == "cpu" and value in ("x86_64", "aarch64"):
            machine = machine._replace(cpu=value)
        elif key == "gpu":
            machine = machine._replace(gpu=parse_arch(value).capability)
        elif key in ("cuda", "driver", "torch", "glibc") and len(version := parse_version(value)) > 1:
            machine = machine._replace(**{key: version[:2]})  # type: ignore[arg-type]
        else:
            raise KernelError(
                f"expected entries like cuda=13.0,gpu=9.0,driver=13.0,torch=2.11,glibc=2.31,cpu=x86_64, got {entry!r}"
            )
    if bool(machine.cuda) != bool(machine.gpu):
        raise KernelError(f"expected both cuda= (torch's CUDA version) and gpu=, or neither, got {text!r}")
    return machine._replace(backend="cuda" if machine.gpu else "cpu", system="linux")


def target_text(machine: Machine) -> str:
    """The description that `described_machine` reads."""
    versions = {key: getattr(machine, key) for key in ("cuda", "gpu", "driver", "torch", "glibc")}
    return ",".join([*(f"{key}={show(value)}" for key, value in versions.items() if value), f"cpu={machine.cpu}"])


def listed_archs() -> tuple[Arch, ...]:
    listed = os.environ.get("TORCH_CUDA_ARCH_LIST", "")
    try:
        return () if listed == "native" else parse_archs(listed)
    except KernelError as error:
        raise KernelError(f"TORCH_CUDA_ARCH_LIST: {error}") from error


def jit_archs(machine: Machine) -> tuple[Arch, ...]:
    """What a first-use build targets: the present GPU alone, by its entry in TORCH_CUDA_ARCH_LIST if it has one."""
    if machine.backend != "cuda":
        return ()
    if machine.gpu is None:
        return listed_archs()
    return (best_arch(listed_archs(), machine.gpu) or Arch(machine.gpu),)


def _major_minor(text: str) -> Version:
    return tuple(map(int, re.findall(r"\d+", text)[:2]))


def _driver() -> Version | None:
    import ctypes

    number = ctypes.c_int()
    with suppress(OSError, AttributeError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(number))
    return (number.value // 1000, number.value % 1000 // 10) if number.value else None


def _glibc() -> Version | None:
    try:
        return _major_minor(os.confstr("CS_GNU_LIBC_VERSION") or "") or None
    except (AttributeError, OSError, ValueError):
        return None
