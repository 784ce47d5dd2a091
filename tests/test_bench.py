"""`hub-kernels bench`, on tiny shapes. Nothing here asserts a speed."""

import contextlib
import json
import math
import os
import random
import signal
import sys
import time
from xml.etree import ElementTree

import pytest
import torch

from hub_kernels import ops
from hub_kernels.bench import cases as bench_cases
from hub_kernels.bench import measure as bench_measure
from hub_kernels.bench import timing as bench_timing
from hub_kernels.bench.plot import draw
from hub_kernels.bench.report import BOTH, FORWARD, Report, Result, Timing, figure, read_report, to_document
from hub_kernels.bench.worker import Worker
from hub_kernels.build import workspace
from hub_kernels.errors import KernelError

from .harness import one_thread  # noqa: F401 (a fixture that every test uses)
from .hub.fixtures import cli, cli_json
from .pages import DOCS, run_commands, snippets

TINY = {
    "MoE experts": (24, 64, 32, 4, 2),
    "MoE decode": (1, 64, 32, 4, 2),
    "MRA attention": (1, 128, 2, 1),
    "Sink attention": (1, 40, 8),
    "Mamba-2 scan": (1, 80, 4, 1),
    "Mamba-3 MIMO scan": (1, 40, 4, 4),
    "Gated delta rule": (1, 40, 2),
    "Label scores": (16, 64, 304),
    "Label loss": (16, 64, 304),
    "Layer norm": (16, 64),
    "Softmax": (16, 64),
}
SVG = "{http://www.w3.org/2000/svg}"


@pytest.fixture
def in_process(monkeypatch):
    """Tiny cases, measured in this process, where a test can reach them."""
    monkeypatch.setattr(bench_measure, "CASES", [case._replace(small=TINY[case.name]) for case in bench_cases.CASES])
    monkeypatch.setattr(bench_measure, "_CPU_PASS_MS", 0)
    monkeypatch.setattr(bench_measure, "_GPU_TURN_MS", 1)
    monkeypatch.setattr(bench_timing, "_larger_than_caches", lambda device="cuda": torch.empty(1, device=device))
    monkeypatch.setattr(Worker, "call", lambda _, function, *args: getattr(bench_measure, function)(*args))
    monkeypatch.setenv("HUB_KERNELS_STRICT", "1")  # The worker sets it; this puts it back.


def report_of(text="Card"):
    timings = [Timing(FORWARD, 1.0, 4.0, text), Timing(BOTH, 6.0, 3.0, text)]
    sound = Result("moe", text, text, text, "1.0.0", 0.01, text, timings)
    return Report(text, "cuda", "large", {text: text}, [sound, Result("mra", "Broken", error=text)])


def saved(tmp_path, report):
    (tmp_path / "saved.json").write_text(json.dumps(to_document(report)))
    return tmp_path / "saved.json"


def texts(svg):
    return [element.text for element in ElementTree.fromstring(svg).iter(SVG + "text")]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_kernel_is_checked_timed_and_drawn(in_process, tmp_path, device):
    document = cli_json("bench", "--device", device, "--size", "small", "--plot", tmp_path / "now.svg")
    assert document["format"] == 1
    assert {result["kernel"] for result in document["results"]} == set(workspace.members())
    for result in document["results"]:
        passes = [FORWARD] if "decode" in result["name"] else [FORWARD, BOTH]
        assert [timing["passes"] for timing in result["timings"]] == passes
        assert result["error"] is None and result["difference"] < (4e-2 if result["dtype"] == "bfloat16" else 1e-5)
        assert ("-cpu-" in result["build"]) == (device == "cpu")

    (tmp_path / "saved.json").write_text(json.dumps(document, indent=2), encoding="utf-8-sig", newline="\r\n")
    table = cli("bench", "--from", tmp_path / "saved.json", "--plot", tmp_path / "later.svg")
    assert "(transformers grouped_mm)" in table and "agree when all blocks are chosen" in table
    assert (tmp_path / "later.svg").read_bytes() == (tmp_path / "now.svg").read_bytes()


def test_the_documented_commands(in_process, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (script,) = [script for script in snippets(DOCS / "using.md", "sh") if "hub-kernels bench moe" in script]
    every, two, saved = ({name for name in TINY if name in table} for table in run_commands(script, monkeypatch))
    assert every == saved == set(TINY) and two == {"MoE experts", "MoE decode", "MRA attention"}
    assert ElementTree.parse("speed.svg").getroot().tag == f"{SVG}svg"


def test_the_command_measures_in_a_worker():
    """With no native code to time, it must not time the reference as ours."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HUB_KERNELS_DISABLE", "1")
        results = cli_json("bench", "rowwise", "--device", "cpu", status=1)["results"]
    assert [result["name"] for result in results] == ["Layer norm", "Softmax"]
    assert all("expected a native build of rowwise" in result["error"] and not result["timings"] for result in results)


def out_of_memory(*_):
    raise torch.OutOfMemoryError


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda right, x: right * 0, "to differ by at most 0.001, got 1"),
        (lambda right, x: right + (x - x.detach()), "to differ by at most"),  # in a gradient alone
        (lambda right, x: right * math.nan, "got nan"),
        (lambda right, x: right.no_such_thing, "no_such_thing"),
        (out_of_memory, "out of memory"),
    ],
)
def test_a_wrong_case_fails_alone(in_process, monkeypatch, fault, message):
    op = ops.layer_norm
    monkeypatch.setattr(ops, "layer_norm", lambda x, *rest: fault(op(x, *rest), x))
    wrong, sound = cli_json("bench", "rowwise", "--device", "cpu", status=1)["results"]
    assert message in wrong["error"] and (wrong["difference"] is None or math.isfinite(wrong["difference"]))
    assert sound["error"] is None and len(sound["timings"]) == 2


def test_a_lost_worker_costs_one_case(in_process, monkeypatch):
    def call(_, function, *args):
        if args[0] == "Layer norm":
            raise KernelError("killed")
        return getattr(bench_measure, function)(*args)

    monkeypatch.setattr(Worker, "call", call)
    assert [one["error"] for one in cli_json("bench", "rowwise", "--device", "cpu", status=1)["results"]] == [
        "killed",
        None,
    ]


def test_a_worker_is_replaced_after_a_crash_or_an_error():
    with contextlib.closing(Worker("os")) as worker:
        first = worker.call("getpid")
        assert first == worker.call("getpid") != os.getpid()
        with pytest.raises(KernelError, match="crashed or was killed"):
            worker.call("kill", first, signal.SIGKILL)
        second = worker.call("getpid")
        with pytest.raises(KernelError, match="Bad file descriptor"):
            worker.call("close", -1)
        assert len({first, second, worker.call("getpid")}) == 3


def test_only_moe_needs_transformers(in_process, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers.integrations.moe", None)
    for result in cli_json("bench", "moe", "gemm", "--device", "cpu", status=1)["results"]:
        assert ("pip install transformers" in str(result["error"])) == (result["kernel"] == "moe")


def test_times_go_to_their_sides_and_the_fastest_stock_counts(in_process, monkeypatch):
    clock = [0.0]

    def make(random, *_):
        x = random(4)

        def side(seconds):
            return lambda: (clock.append(clock.pop() + seconds), x * 2)[1]

        return bench_cases.Sides("", [x], side(0.002), {"slow": side(0.009), "fast": side(0.005)})

    monkeypatch.setattr(bench_measure, "CASES", [bench_cases.Case("rowwise", "Fixed", make, (), ())])
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    timing = bench_measure.measure("Fixed", "cpu", "small").timings[0]
    assert timing == Timing(FORWARD, pytest.approx(2), pytest.approx(5), "fast")


def test_bars_start_at_stock_and_are_as_long_as_the_logarithm():
    svg = draw(report_of())
    root = ElementTree.fromstring(svg)
    par = float(root.find(f"{SVG}line[@class='par']").get("x1"))
    gain, loss = (root.findall(f"{SVG}rect[@class='{name}']")[-1].attrib for name in ("forward", "both"))
    assert float(gain["x"]) == par == pytest.approx(float(loss["x"]) + float(loss["width"]), abs=0.2)
    assert float(gain["width"]) == pytest.approx(2 * float(loss["width"]), abs=0.2)
    assert {"4.00\xd7", "0.500\xd7", "against Card", "failed: Card"} <= set(texts(svg))


def test_text_stays_text(tmp_path):
    text = "<b>&[red]\x1b\0\ud800\uffff\xe9"
    table = cli("bench", "--from", saved(tmp_path, report_of(text)), "--plot", tmp_path / "chart.svg", status=1)
    spelled, svg = "<b>&[red]\\x1b\\x00\\ud800\\uffff\xe9", (tmp_path / "chart.svg").read_bytes()
    assert spelled in table and "\x1b" not in table
    assert spelled in texts(svg) and b"<b>" not in svg


def test_kernels_are_picked_from_a_saved_report(tmp_path):
    document = cli_json("bench", "moe", "--from", saved(tmp_path, report_of()))
    assert document["results"] == to_document(report_of())["results"][:1]


@pytest.mark.parametrize(("number", "text"), [(1234.5, "1234"), (99.96, "100"), (9.996, "10.0"), (0.066, "0.0660")])
def test_figures(number, text):
    assert figure(number) == text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nope"], r"expected kernels among \[.*'moe'.*\], got 'nope'"),
        (["--plot", "chart.png"], r"an \.svg file"),
        (["--plot", "absent/chart.svg"], "a folder that exists"),
        (["--from", "absent.json"], "cannot read absent.json"),
        (["--from", "saved.json", "--size", "small"], "leave out --device and --size"),
        (["--from", "saved.json", "ssm"], r"among \['moe', 'mra'\], got 'ssm'"),
        (["--from", "newer.json"], "expected format 1, got 2. Upgrade"),
    ],
)
def test_bad_arguments_are_refused_before_any_work(monkeypatch, tmp_path, arguments, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(Worker, "call")
    saved(tmp_path, report_of())
    (tmp_path / "newer.json").write_text('{"format": 2}')
    with pytest.raises(KernelError, match=message):
        cli("bench", *arguments)


def test_a_damaged_report_is_refused_or_drawn(tmp_path):
    def places(node):
        for key in list(node) if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
            yield node, key
            yield from places(node[key])

    generator, path, refused = random.Random(0), tmp_path / "damaged.json", 0
    values = [None, True, 0, -1, 1e-6, 1e9, 10**400, math.nan, math.inf, "", "x" * 500, [], [1], {}, {"a": 1}]
    for _ in range(300):
        document = to_document(report_of())
        node, key = generator.choice(list(places(document)))
        node[key] = generator.choice(values)
        if generator.random() < 0.2:
            del node[key]
        path.write_text(json.dumps(document))
        try:
            assert max(map(len, filter(None, texts(draw(read_report(path)))))) <= 120
        except KernelError as error:
            assert "damaged.json" in str(error)
            refused += 1
    assert 0 < refused < 300


def test_a_busy_machine_is_named(tmp_path):
    report = report_of()
    report.results[0].busy = True
    assert "timings are unreliable" in cli("bench", "moe", "--from", saved(tmp_path, report))
    assert texts(draw(report))[-1].endswith("The machine was busy.")
