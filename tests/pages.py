"""The snippets of the docs, and a shell that is just enough for their commands."""

import glob
import re
import shlex
from pathlib import Path

from .hub.fixtures import cli

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"


def snippets(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def run_commands(script, monkeypatch, **programs):
    """Returns what each `hub-kernels` printed. `programs` has a function of the arguments for each other command."""
    printed = []
    for command in filter(str.strip, re.split("\n|&&", script)):
        program, *words = shlex.split(command, comments=True)
        words = [match for word in words for match in (glob.glob(word) if "*" in word else [word])]
        if program == "export":
            monkeypatch.setenv(*words[0].split("=", 1))
        elif program == "cd":
            monkeypatch.chdir(*words)
        elif program != "hub-kernels":
            programs[program](*words)
        elif ">" in words:
            Path(words[-1]).write_text(cli(*words[:-2]))
        else:
            printed.append(cli(*words))
    return printed
