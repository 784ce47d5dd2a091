"""The package, installed away from the checkout, still has what it needs to build its kernels."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from hub_kernels.build import workspace

from .fixtures import run_python

ROOT = Path(__file__).parents[2]
WHERE_MODELS_ARE = """
    import sys, hub_kernels.models
    assert hub_kernels.models is sys.modules["hub_kernels.models"]
    assert not {"models", "torch", "transformers"} & set(sys.modules)
    print(*hub_kernels.models.__path__)
"""


@pytest.mark.skipif(workspace.ROOT != ROOT, reason="needs the checkout")
def test_a_built_wheel_holds_the_package_and_its_kernels(tmp_path):
    checkout = tmp_path / "checkout"
    shutil.copytree(ROOT, checkout, ignore=lambda folder, names: ignored(Path(folder), names))
    code = "import sys, setuptools.build_meta as backend; backend.build_wheel(sys.argv[1])"
    # An isolated build has no torch, and the machine may have no compiler.
    code = f"import sys; sys.modules.update(dict.fromkeys(['torch', 'ninja'])); {code}"
    bare = {"PATH": "", "CXX": "/absent"}
    subprocess.run([sys.executable, "-c", code, tmp_path], cwd=checkout, env=bare, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("hub_kernels-*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")

    installed = tmp_path / "site/hub_kernels"
    assert files_in(checkout / "hub_kernels") <= files_in(installed)
    assert files_in(checkout / "kernels_src") == files_in(installed / "_bundled/kernels_src")
    assert files_in(checkout / "models") == files_in(installed / "models")
    assert not (tmp_path / "site/models").exists()
    assert run_python(WHERE_MODELS_ARE, PYTHONPATH=str(tmp_path / "site")).strip() == str(installed / "models")
    code = """
        from hub_kernels.build import workspace
        print(workspace.ROOT, *(workspace.member(name).hash("cpu") for name in workspace.members()))
    """
    hashes = [workspace.member(name).hash("cpu") for name in workspace.members()]
    copied = run_python(code, PYTHONPATH=str(tmp_path / "site"))
    assert copied.split() == [str(installed / "_bundled"), *hashes]


@pytest.mark.skipif(workspace.ROOT != ROOT, reason="needs the checkout")
def test_a_checkout_has_the_models_under_the_same_name():
    assert run_python(WHERE_MODELS_ARE).strip() == str(ROOT / "models")


def ignored(folder, names):
    hidden = [name for name in names if name.startswith(".") or name == "__pycache__" or name.endswith(".egg-info")]
    return hidden + (["build", "dist"] if folder == ROOT else [])


def files_in(folder):
    return {os.path.relpath(path, folder) for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc"}
