"""The released user docs, held against today's code. Rewriting today's docs takes nothing away from these tests."""

import json
import re
import shlex

import pytest
import typer

from hub_kernels import loader
from hub_kernels.cli import app

from .. import test_docs
from ..pages import ROOT, snippets
from ..test_docs import folder, no_stock_kernel  # noqa: F401 (fixtures)
from . import surface
from .release import HERE, run

PAGES = ["README.md"] + [
    f"docs/{name}.md"
    for name in ("conv1d", "finetuning", "labels", "models", "moe", "mra", "rowwise", "ssm", "transformers")
]
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


@pytest.fixture(scope="module")
def manual(released):
    pages = [released / "README.md", *released.glob("docs/*.md")]
    return "\n".join(page.read_text() for page in pages if page.name != "architecture.md")


@pytest.fixture(scope="module")
def promised(released):
    return json.loads(run(released, HERE / "surface.py", cwd=released))


@pytest.mark.parametrize("page", PAGES)
def test_snippets(released, page, monkeypatch, request):
    old, today = snippets(released / page), ROOT / page
    assert old
    if today.exists() and today.name not in test_docs.ELSEWHERE and snippets(today)[: len(old)] == old:
        pytest.skip("today's page starts with the same snippets, which tests/test_docs.py runs")
    test_docs.test_snippets(released / page, request.getfixturevalue("folder"), monkeypatch, request)


def broken_calls(old, new):
    """How a call that suited the old parameters may fail, or mean something else, with the new ones."""
    old_order, new_order = ([name for name, kind, _ in listed if kind in POSITIONAL] for listed in (old, new))
    if new_order[: len(old_order)] != old_order:
        yield f"took {old_order} by position, and now {new_order}"
    defaults, kinds = {name: default for name, _, default in new}, {kind for _, kind, _ in new}
    for name, kind, default in old:
        if kind.startswith("VAR_"):
            if kind not in kinds:
                yield f"lost *{name}"
        elif name not in defaults or default not in (None, defaults[name]):
            yield f"lost {name}, or its default {default}"
    for name, kind, default in new:
        if default is None and not kind.startswith("VAR_") and name not in [one[0] for one in old]:
            yield f"now needs {name}"


@pytest.mark.parametrize(
    ("new", "fits"),
    [
        (lambda x, y=1, w=0, *, z=2, more=3: None, True),
        (lambda x, y=1, z=2: None, True),
        (lambda y, x=1, *, z=2: None, False),
        (lambda x, *, y=1, z=2: None, False),
        (lambda x, y=0, *, z=2: None, False),
        (lambda x, y=1: None, False),
        (lambda x, y=1, *, z=2, more: None, False),
    ],
)
def test_the_comparison_of_signatures(new, fits):
    assert fits != any(broken_calls(surface.parameters(lambda x, y=1, *, z=2: None), surface.parameters(new)))


def test_names_and_signatures(promised, manual, monkeypatch):
    monkeypatch.setattr(loader, "_outcomes", {})  # Other tests are not to see these references.
    words, today = {*re.findall(r"\w+", manual), "__call__"}, surface.signatures(inherited=True)
    shown = {name: old for name, old in promised["signatures"].items() if words.issuperset(name.split(".")[-2:])}
    assert {"ops.moe_experts", "models.XmcHead.predict", "mra.index_max", "loaded.origin"} <= shown.keys()
    assert sorted(shown.keys() - today.keys()) == []
    faults = []
    for name, old in shown.items():
        new = today[name]
        if name.startswith("ops.") and new and all(kind.startswith("VAR_") for _, kind, _ in new):
            # The op hands its arguments to the function of that name in a kernel.
            (new,) = filter(None, (today.get(kernel + name.removeprefix("ops")) for kernel in surface.KERNELS))
        if old is not None and name != "loaded":
            faults += [f"{name} {fault}" for fault in broken_calls(old, new or [])]
    assert faults == []


def test_commands_and_options(promised, manual):
    today, words = surface.options(), set(re.findall(r"--[\w-]+", manual))
    for command, options in promised["options"].items():
        assert words.intersection(options) <= set(today[command]), command


def test_every_command_line_is_understood(manual):
    commands = typer.main.get_command(app).commands
    lines = re.findall(r"^hub-kernels ([a-z]+\b[^&>\n]*)", "".join(fenced(manual)), re.MULTILINE)
    assert len(lines) > 15
    for name, *arguments in (shlex.split(line, comments=True) for line in lines):
        commands[name].make_context(name, arguments)


def fenced(text):
    return re.findall(r"^```sh\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def test_the_examples_keep_their_options(released, manual):
    def options(checkout, name):
        text = (checkout / "examples" / name).read_text() + (checkout / "examples/training.py").read_text()
        return set(re.findall(r'add_argument\(\s*"(--[\w-]+)"', text))

    scripts, words = sorted(released.glob("examples/finetune_*.py")), set(re.findall(r"--[\w-]+", manual))
    assert len(scripts) == 4
    for script in scripts:
        assert {"--tiny"} <= options(released, script.name) & words <= options(ROOT, script.name), script.name
