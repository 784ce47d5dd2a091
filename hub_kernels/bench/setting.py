"""Where a measurement is made: the device, the versions, and the builds in use."""

from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch

from .. import __version__
from ..loader import get_kernel, loaded
from ..loader.record import LoadedKernel

_LARGE_MEMORY = 15 * 2**30  # what a card of 16 GB reports, at least


def pick_device(name: str | None) -> torch.device:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    choices = ["cpu", "cuda", *gpus] if gpus else ["cpu"]
    if name is not None and name not in choices:
        raise ValueError(f"expected --device among this machine's {', '.join(choices)}, got {name!r}")
    device = torch.device(name or ("cuda" if gpus else "cpu"))
    if device.index is not None:
        torch.cuda.set_device(device)
    return device


def default_size(device: torch.device) -> str:
    large = device.type == "cuda" and torch.cuda.get_device_properties(device).total_memory >= _LARGE_MEMORY
    return "large" if large else "small"


def hardware_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = torch.cpu.get_capabilities().get("cpu_name") or "CPU"
    threads = torch.get_num_threads()
    return f"{name}, {torch.backends.cpu.get_cpu_capability()}, {threads} thread{'s' * (threads > 1)}"


def versions() -> dict[str, str]:
    found = {"hub-kernels": __version__, "torch": str(torch.__version__)}
    try:
        return found | {"transformers": version("transformers")}
    except PackageNotFoundError:
        return found


def build_in_use(kernel: str, device: torch.device) -> LoadedKernel:
    """A process may have loaded several builds of a kernel. This is the one that the device gets."""
    package = Path(get_kernel(kernel, device=device).__file__ or "")
    return next(record for record in loaded() if package.is_relative_to(record.path))
