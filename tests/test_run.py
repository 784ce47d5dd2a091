"""`hub-kernels run`. Most tests are quick, with small stand-ins for torch, transformers and our package."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import hub_kernels

from .harness import HUNG_SECONDS

RUN = [sys.executable, "-m", "hub_kernels", "run"]
STARTUP = Path(hub_kernels.__file__).parent / "startup"
STAND_INS = {
    "torch.py": "",
    "transformers/__init__.py": "",
    "transformers/base.py": "import torch",
    "transformers/model.py": "from . import base\nModel = object",
    "hub_kernels/__init__.py": "def enable():\n from .adapter import Model\n print('enabled')",
    "hub_kernels/adapter.py": "from transformers.model import Model",
}


def finish(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, check=False, timeout=HUNG_SECONDS, **options)


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)


def start_among(folder, files, program):
    """Starts Python as `run` does, with only these packages. `-S` leaves out the installed ones, and the start-up."""
    write(folder, files)
    start = "import site; site.execsitecustomize()\n"
    return finish(sys.executable, "-S", "-P", "-c", start + program, env={"PYTHONPATH": f"{STARTUP}:{folder}"})


@pytest.mark.parametrize(
    "imports",
    [
        "import transformers.model",
        "import transformers, torch",
        "import torch, transformers",
        "import hub_kernels.adapter",
    ],
)
def test_it_enables_once_and_never_amid_an_import(tmp_path, imports):
    loader = "transformers.__loader__ is transformers.__spec__.loader, type(transformers.__loader__).__name__"
    done = start_among(tmp_path, STAND_INS, f"{imports}; print('next'); import transformers.model; print({loader})")
    assert done.stdout.splitlines() == ["enabled", "next", "True SourceFileLoader"]
    assert done.stderr.startswith("hub-kernels: enabled in process") and done.stderr.count("\n") == 1


@pytest.mark.parametrize("package", ["torch", "transformers"])
def test_one_of_the_two_packages_is_not_enough(tmp_path, package):
    program = f"import sys, {package}; print(*{{'torch', 'transformers', 'hub_kernels'}} & set(sys.modules))"
    done = start_among(tmp_path, STAND_INS, program)
    assert (done.stdout, done.stderr) == (f"{package}\n", "")


def test_a_python_without_our_package_says_so_and_goes_on(tmp_path):
    files = {name: text for name, text in STAND_INS.items() if not name.startswith("hub_kernels")}
    done = start_among(tmp_path, files, "import transformers.model; print('done')")
    assert (done.returncode, done.stdout) == (0, "done\n")
    assert f"{sys.executable}: it can't import hub_kernels; install hub-kernels" in done.stderr


@pytest.mark.parametrize("lose", ["sys.stderr = None", "sys.stderr.close()"])
def test_a_program_needs_no_standard_error(tmp_path, lose):
    done = start_among(tmp_path, STAND_INS, f"import sys; {lose}; import transformers.model; print('done')")
    assert done.stdout == "enabled\ndone\n"


def test_a_fault_in_the_users_sitecustomize_is_shown_as_usual(tmp_path):
    done = start_among(tmp_path, STAND_INS | {"sitecustomize.py": "import absent"}, "import transformers.model")
    assert done.stdout == "enabled\n" and "Error in sitecustomize" in done.stderr and "'absent'" in done.stderr


def test_the_users_sitecustomize_runs_once_under_its_own_name(tmp_path, monkeypatch):
    write(tmp_path, {"sitecustomize.py": "import sys; sys.starts = getattr(sys, 'starts', 0) + 1"})
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{os.environ['PYTHONPATH']}")
    program = "import sys, sitecustomize; print(sys.starts, sitecustomize.__file__, 'torch' in sys.modules)"
    done = finish(*RUN, "--", *RUN, "--", sys.executable, "-c", program)
    assert (done.stdout, done.stderr) == (f"1 {tmp_path / 'sitecustomize.py'} False\n", "")


def test_arguments_streams_and_the_exit_status_pass_through():
    arguments = ["--help", "--", "a b", "$HOME", "*", ""]
    done = finish(*RUN, "sh", "-c", 'cat; printf "[%s]" "$@" >&2; exit 7', "sh", *arguments, input="text")
    assert (done.returncode, done.stdout, done.stderr) == (7, "text", "[--help][--][a b][$HOME][*][]")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGPIPE])
def test_signals_reach_the_program(number):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*RUN, "--", "sh", "-c", "echo $$; read line"], **pipes) as process:
        assert int(process.stdout.readline()) == process.pid
        process.send_signal(number)
    assert process.returncode == -number


@pytest.mark.parametrize(("program", "status"), [("./absent", 127), (__file__, 126)])
def test_a_program_that_cannot_start(program, status):
    done = finish(*RUN, "--", program)
    assert done.returncode == status and f"expected a program to run, got {program!r}" in done.stderr


@pytest.mark.slow
def test_too_old_a_transformers_is_named_and_the_program_goes_on(tmp_path):
    write(tmp_path, {"transformers.py": "__version__ = '4.57.0'"})
    done = finish(*RUN, "--", sys.executable, "-c", "import torch, transformers; print('done')", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, "done\n")
    assert "not enabled" in done.stderr and "or later, got 4.57.0; run `pip install" in done.stderr


@pytest.mark.slow
def test_a_child_runs_a_stock_model_on_our_kernel():
    child = """if True:
        from transformers.models.mra.modeling_mra import MraConfig, MraModel
        import sys, torch
        MraModel(MraConfig(vocab_size=8, hidden_size=64, num_attention_heads=2, num_hidden_layers=1))(
            torch.randint(2, 8, (1, 40))
        )
        print(*(kernel.name for kernel in sys.modules["hub_kernels"].loaded()))
    """
    parent = "import subprocess, sys; sys.exit(subprocess.call([sys.executable, '-c', sys.argv[1]]))"
    done = finish(*RUN, "--", sys.executable, "-c", parent, child, env=os.environ | {"HUB_KERNELS_STRICT": "1"})
    assert "mra" in done.stdout.split(), done.stderr
    assert done.stderr.count("hub-kernels: enabled") == 1
