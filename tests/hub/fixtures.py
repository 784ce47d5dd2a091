"""Tiny kernels and described machines. The kernels include no torch header, so they build in a blink."""

import json
import os
import subprocess
import sys
import textwrap
import uuid
import zipfile

from typer.testing import CliRunner

from hub_kernels.build.wheel import write_wheel
from hub_kernels.cli import app
from hub_kernels.formats.archs import parse_archs
from hub_kernels.formats.metadata import content_hash, digest_files, to_record
from hub_kernels.formats.variants import Build, Machine, parse_variant
from hub_kernels.formats.versions import parse_release

from ..harness import HUNG_SECONDS

H100 = Machine("cuda", (2, 13), glibc=(2, 35), cuda=(13, 0), gpu=(9, 0))
CUDA_VARIANT = "torch-stable-abi210-cu130-x86_64-linux"

MANIFEST = """\
[general]
name = "{name}"
version = {major}
edition = 5
license = "MIT"
backends = ["cpu", "cuda"]

[torch]
{abi}
src = []

[kernel.cpu]
backend = "cpu"
depends = ["torch"]
include = ["..", "."]
src = ["../common/value.h", "value.cpp"]
"""

PACKAGE = """\
import ctypes, glob, os

from ._ops import add_op_namespace_prefix, ops

SALT = "{salt}"
libraries = glob.glob(os.path.join(glob.escape(os.path.dirname(__file__)), "*.so"))


def value():
    return ctypes.CDLL(libraries[0]).value() if libraries else "reference"
"""

REFERENCE = """
handlers = []
set_fallback_handler = handlers.append
"""


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def write_kernel(parent, name="tiny", *, value=7, major=1, stable=True, reference=True):
    """A kernel whose `value()` is `value` natively, and "reference" without its library."""
    folder = parent / name
    abi = 'stable-abi = "2.10"' if stable else ""
    write(folder / "build.toml", MANIFEST.format(name=name, major=major, abi=abi))
    write(parent / "common/value.h", f"#define VALUE {value}\n")
    write(
        folder / "value.cpp",
        '#include <cstdlib>\n#include "common/value.h"\n'
        'extern "C" __attribute__((visibility("default"))) int value() { return std::getenv("") ? 0 : VALUE; }\n',
    )
    package = PACKAGE.format(salt=uuid.uuid4()) + (REFERENCE if reference else "")
    write(folder / "torch-ext" / name.replace("-", "_") / "__init__.py", package)
    return folder


def replace_in(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def python_wheel(out, variant, *, name="tiny", version="1.0.0", archs="", glibc=None, code="", **fields):
    """A wheel that claims to be any build, and holds only Python."""
    build = Build(name, parse_release(version), parse_variant(variant), parse_archs(archs), glibc, **fields)
    build = build._replace(id=f"_{name.replace('-', '_')}_{uuid.uuid4().hex[:10]}")
    folder = out.parent / "unpacked" / build.id / variant
    write(folder / "__init__.py", f"def value():\n    return {f'{version} {archs}'.strip()!r}\n{code}")
    digests = digest_files(folder)
    record = to_record(build._replace(content_hash=content_hash(digests)))
    metadata = {"license": "MIT", "digest": {"algorithm": "sha256", "files": digests}, "hub-kernels": record}
    write(folder / "metadata.json", json.dumps(metadata))
    return write_wheel(folder, out)


def plain_wheel(out, name, version, *requirements, extra=None):
    """An empty distribution, for pip to resolve."""
    lines = [
        "Metadata-Version: 2.1",
        f"Name: {name}",
        f"Version: {version}",
        *(f"Requires-Dist: {one}" for one in requirements),
    ]
    with zipfile.ZipFile(out / f"{name}-{version}-py3-none-any.whl", "w") as archive:
        archive.writestr(
            f"{name}-{version}.dist-info/METADATA", "\n".join([*lines, f"Provides-Extra: {extra}"] if extra else lines)
        )
        archive.writestr(f"{name}-{version}.dist-info/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any")


def rewrite_zip(path, change):
    """`change` edits the archive's {name: bytes} in place."""
    with zipfile.ZipFile(path) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    change(files)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)


def cli(*args, status=0):
    result = CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.stdout


def cli_json(*args, status=0):
    return json.loads(cli(*args, "--json", status=status))


def start_python(code, *args, **variables):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, args)]
    return subprocess.Popen(
        command, env=os.environ | variables, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def finish(process):
    out, err = process.communicate(timeout=HUNG_SECONDS)
    assert process.returncode == 0, err
    return out.strip(), err


def run_python(code, *args, **variables):
    return finish(start_python(code, *args, **variables))[0]


def run_ranks(count, code, *args):
    """Run `code` in processes that start together. They are forked after one import of torch, which is slow."""
    program = f"""
import os, sys, torch, hub_kernels
for rank in range({count}):
    if os.fork() == 0:
        exec({textwrap.dedent(code)!r})
        sys.stdout.flush()
        os._exit(0)
sys.exit(any([os.wait()[1] for _ in range({count})]))
"""
    out, err = finish(start_python(program, *args, PYTHONUNBUFFERED=""))
    return sorted(out.splitlines()), err


def snapshot(folder):
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in [folder, *folder.rglob("*")]}
