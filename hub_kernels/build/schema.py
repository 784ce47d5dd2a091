"""What a build.toml may hold, in Hugging Face's editions 4 to 6. A warm load does not import this."""

from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from ..errors import KernelError
from ..formats.documents import Document

Texts = tuple[str, ...]
Packages = tuple[Annotated[str, Meta(pattern=r"\A\w[\w.-]*\Z")], ...]


class _Strict(Struct, forbid_unknown_fields=True, rename="kebab"):
    pass


class _KernelDependency(_Strict):
    repo_id: str
    version: int = 0
    revision: str = ""


class _Hub(_Strict):
    repo_id: str = ""
    branch: str = ""


class _ForBackend(_Strict):
    minver: str = ""
    maxver: str = ""
    python_depends: Packages = ()
    kernel_depends: tuple[_KernelDependency, ...] = ()


class _General(_Strict):
    name: str
    version: Annotated[int, Meta(ge=0)]
    license: str
    backends: Texts
    edition: int = 4
    upstream: str = ""
    source: str = ""
    build_layout: str = ""
    python_depends: Packages = ()
    kernel_depends: tuple[_KernelDependency, ...] = ()
    hub: _Hub | None = None
    cann: _ForBackend | None = None
    cpu: _ForBackend | None = None
    cuda: _ForBackend | None = None
    metal: _ForBackend | None = None
    neuron: _ForBackend | None = None
    rocm: _ForBackend | None = None
    tpu: _ForBackend | None = None
    xpu: _ForBackend | None = None


class _Python(_Strict):
    pyext: Texts = ()


class _Noarch(_Python):
    cuda_capabilities: Texts = msgspec.field(default=(), name="cuda_capabilities")
    rocm_archs: Texts = msgspec.field(default=(), name="rocm_archs")


class _Binding(_Python):
    src: Texts = ()
    include: Texts = ()
    cxx_flags: Texts = ()


class _Torch(_Binding):
    minver: str = ""
    maxver: str = ""
    stable_abi: str | dict[str, str] = ""


class _Kernel(_Strict):
    src: Texts
    backend: str = ""
    language: str = ""
    depends: Texts = ()
    include: Texts = ()
    cxx_flags: Texts = ()
    cuda_capabilities: Texts = ()
    cuda_flags: Texts = ()
    cuda_minver: str = ""
    rocm_archs: Texts = ()
    hip_flags: Texts = ()
    sycl_flags: Texts = ()
    cargo_manifest: str = ""
    tileiras_minver: str = ""


class _File(_Strict):
    general: _General
    torch: _Torch | None = None
    torch_noarch: _Noarch | None = None
    tvm_ffi: _Binding | None = None
    mlx_noarch: _Python | None = None
    kernel: dict[str, object] = {}


def check_schema(document: Document) -> None:
    """Keys and types. The manifest itself checks what their values mean."""
    _convert(document, _File, "")
    for name, table in document.get("kernel", {}).items():  # One by one, since msgspec's paths leave out a dict's keys.
        _convert(table, _Kernel, f"[kernel.{name}]: ")


def _convert(table: object, schema: type[Struct], where: str) -> None:
    try:
        msgspec.convert(table, schema)
    except msgspec.ValidationError as error:
        words = str(error).replace("`$.", "`")
        raise KernelError(f"{where}{words}. The keys are those of Hugging Face's kernel builder.") from None
