"""The released commit, taken from git's history."""

import io
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

COMMIT = "5338bd1"
HERE = Path(__file__).parent
ROOT = HERE.parents[1]
STORED = HERE / "stored"
_PARTS = ("README.md", "build.toml", "docs", "examples", "hub_kernels", "kernels_src", "models")


def unpack(folder):
    try:
        done = subprocess.run(["git", "archive", COMMIT, *_PARTS], cwd=ROOT, capture_output=True, check=True)
    except (FileNotFoundError, subprocess.CalledProcessError):
        pytest.skip(f"needs git, and a clone whose history has the released commit {COMMIT}")
    with tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
        archive.extractall(folder, filter="data")
    return folder


def run(code, *arguments, cwd, **variables):
    """The output of Python with the `hub_kernels` of the checkout `code`."""
    path = os.pathsep.join([str(code), *filter(None, [variables.pop("PYTHONPATH", ""), os.environ["PYTHONPATH"]])])
    environment = os.environ | {name: str(value) for name, value in variables.items()} | {"PYTHONPATH": path}
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
