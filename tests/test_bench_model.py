"""`hub-kernels bench --model` and benchmarks/whole_models.py, on tiny models. Nothing here asserts a speed."""

import json
import random
import runpy
import sys

import pytest
import torch
import transformers

import hub_kernels
from hub_kernels.bench.model import Job, Options, Source, costs, measure, measure_models, work
from hub_kernels.bench.model.costs import without_overlap
from hub_kernels.bench.model.jobs import JOB_NAMES, USUAL_JOBS
from hub_kernels.bench.model.lora import with_lora
from hub_kernels.bench.report import figure
from hub_kernels.bench.worker import Worker, _call
from hub_kernels.errors import KernelError
from hub_kernels.integrations.moe import forward

from .harness import one_thread  # noqa: F401 (a fixture that every test uses)
from .hub.fixtures import cli, cli_json
from .pages import DOCS, ROOT, run_commands, snippets

SCRIPT = runpy.run_path(str(ROOT / "benchmarks/whole_models.py"))
CONFIG = SCRIPT["SHAPES"]["tiny"] | {"max_position_embeddings": 16, "initializer_range": 0.2}
TINY = Source("tiny", CONFIG)


@pytest.fixture
def in_process(monkeypatch):
    """Measures in this process, where a test can reach the model."""
    monkeypatch.setattr(Worker, "call", lambda worker, *args: _call(worker._module, *args))
    monkeypatch.setattr(measure, "_models", {})
    monkeypatch.setattr(costs, "_bytes_per_second", lambda _: 1e9)
    monkeypatch.setattr("gc.collect", lambda: 0)  # which takes most of a tiny job's time
    monkeypatch.setenv("HUB_KERNELS_STRICT", "1")
    monkeypatch.setattr(measure, "loaded", list)  # Earlier tests used references; strict mode forbids them here.


@pytest.fixture
def config_file(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    return tmp_path / "config.json"


def measured(*jobs, source=TINY, **options):
    options = Options(**{"device": "cpu", "rounds": 1} | options)
    return [job for _, job in measure_models([(source, list(map(Job.parse, jobs)))], options) if job]


def is_ours(model):
    return any(row.kernel for row in hub_kernels.report(model))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_job_is_timed_compared_and_profiled(in_process, device):
    for job in measured(*JOB_NAMES, device=device, profile=2):
        assert (job.errors, job.notes) == ([], [])
        assert job.speedup == pytest.approx(job.sides["stock"].ms / job.sides["ours"].ms)
        assert job.sides["ours"].peak_gib > 0 and job.agreement.difference > 0
        assert (job.rate_limit is not None) == Job(job.name).generates
        on_device, in_python = job.profiles
        assert on_device.kinds["ours"] > 0 and len(on_device.top) == len(in_python.top) == 2


def test_the_jobs_leave_the_model_as_it_was(in_process):
    measured()
    model = measure._models["tiny"]
    before = {name: weight.clone() for name, weight in model.named_parameters()}
    assert not any(job.errors for job in measured("lora", "full", "generate-lora", check=False))
    torch.testing.assert_close(dict(model.named_parameters()), before, rtol=0, atol=0)
    assert all(weight.requires_grad and weight.grad is None for weight in model.parameters())
    assert not (model.training or model.model.layers[0].gradient_checkpointing or is_ours(model))
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


def test_the_sides_take_turns_and_times_go_to_their_sides(in_process, monkeypatch):
    calls = []
    monkeypatch.setattr(work.Generation, "run", lambda self, job: calls.append((is_ours(self.model), job.new_tokens)))
    monkeypatch.setattr(measure, "now", lambda _: sum(count * (1 if ours else 3) for ours, count in calls))
    (job,) = measured("generate@2x4+8", rounds=2, stock_tokens=4, check=False)
    assert calls[:8] == [(False, 4), (False, 4), (True, 8), (True, 8)] * 2
    assert (job.sides["ours"].each_ms, job.sides["ours"].rate) == ([8000, 8000], 2)
    assert job.speedup == pytest.approx(3)


def test_no_gain_is_claimed_where_a_long_prompt_weighs_more_on_stock(in_process):
    (job,) = measured("generate@1x8+4", stock_tokens=2, check=False)
    assert len(job.sides) == 2 and job.speedup is None


def test_the_limit_counts_only_the_weights_that_a_step_reads(in_process):
    (job,) = measured("generate+2", check=False)
    sizes = {name: weight.nbytes for name, weight in measure._models["tiny"].named_parameters()}
    read = sum(size / (2 if ".experts." in name else 1) for name, size in sizes.items() if "embed" not in name)
    assert job.rate_limit == pytest.approx(1e9 / read)  # a token uses 8 of 16 experts


def test_an_adapter_lowers_the_limit_only_by_the_factors_that_a_step_reads(in_process):
    plain, adapted = measured("generate+2", "generate-lora+2", check=False)
    with with_lora(measure._models["tiny"], experts=True) as model:
        sizes = {name: weight.nbytes for name, weight in model.named_parameters() if ".lora_" in name}
    added = sum(size / (2 if ".experts." in name else 1) for name, size in sizes.items())
    assert 1e9 / adapted.rate_limit == pytest.approx(1e9 / plain.rate_limit + added)


@pytest.mark.parametrize(
    ("job", "fault", "message"),
    [
        ("prefill", lambda right: right * 0, "expected the logits to differ by at most"),
        ("generate", lambda right: right * 0, "expected the logits to differ by at most"),
        ("lora", lambda right: right + (right - right.detach()), "expected the gradients of"),
        ("full", lambda right: right * torch.nan, "got a NaN"),
    ],
)
def test_a_wrong_kernel_fails_its_job(in_process, monkeypatch, job, fault, message):
    op = forward.moe_experts
    monkeypatch.setattr(forward, "moe_experts", lambda *args, **kwargs: fault(op(*args, **kwargs)))
    (result,) = measured(job, dtype="float32")
    assert message in result.errors[0]


@pytest.mark.parametrize(("noisy_draw", "fails"), [(3, False), (7, True)])
def test_noise_that_comes_only_now_and_then_counts(in_process, monkeypatch, noisy_draw, fails):
    values = iter([1.2, 1.0, *(1.1 if draw == noisy_draw else 1.0 for draw in range(1, 8))])  # ours, stock, the draws
    monkeypatch.setattr(work.Prefill, "results", lambda _: {"logits": [torch.tensor([next(values)])]})
    (job,) = measured("prefill")
    assert bool(job.errors) == fails and job.agreement.difference == pytest.approx(0.2)


def test_a_side_that_raises_costs_only_its_figures(in_process, monkeypatch):
    def run(self, job):
        if not is_ours(self.model):
            raise torch.OutOfMemoryError("no room")

    monkeypatch.setattr(work.Training, "run", run)
    failed, too_long, sound = measured("full", "prefill@1x17", "prefill", rounds=2)
    assert list(failed.sides) == ["ours"] and [error[:32] for error in failed.errors] == [
        "stock: OutOfMemoryError: no room"
    ]
    assert "at most the model's 16 tokens, got 17" in too_long.errors[0]
    assert sound.errors == [] and sound.speedup > 0


def test_the_documented_commands(in_process, config_file, monkeypatch):
    monkeypatch.chdir(config_file.parent)
    config = transformers.AutoConfig.for_model(**CONFIG | {"max_position_embeddings": 32})
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained("ibm-granite/granite-3.1-1b-a400m-instruct")
    (script,) = [script for script in snippets(DOCS / "using.md", "sh") if "bench --model" in script]
    usual, chosen = run_commands(script.replace("4x1024+128", "2x4+2"), monkeypatch)
    assert all(f"  {job}, " in usual for job in USUAL_JOBS) and "random weights" not in usual
    assert "random weights" in chosen and "generate, 2 x 4 tokens and 2 new" in chosen and "full" not in chosen


def test_json_holds_the_model_and_its_jobs(in_process, config_file):
    document = cli_json("bench", "--model", config_file.parent, "--job", "prefill@1x99", "--job", "prefill", status=1)
    (model,) = document["models"]
    assert document["format"] == 1 and model["random_weights"]
    assert [set(job["sides"]) for job in model["jobs"]] == [set(), {"stock", "ours"}]
    config_file.write_text(json.dumps(document))
    with pytest.raises(KernelError, match="is of whole models"):
        cli("bench", "--from", config_file)


@pytest.mark.parametrize(
    ("config", "arguments", "message"),
    [
        ("{", [], r"config\.json"),
        ("{}", [], "has no model_type"),
        ('{"model_type": "vit"}', [], "expected a model that generates text"),
        ("{}", ["--job", "train"], "expected a job among"),
        ("{}", ["--job", "full+3"], "leave out"),
        ("{}", ["moe"], "leave out the names of kernels"),
        ('{"model_type": "llama"}', ["--device", "cuda:99"], "expected --device among"),
    ],
)
def test_bad_input(in_process, config_file, config, arguments, message):
    config_file.write_text(config)
    with pytest.raises(KernelError, match=message):
        cli("bench", "--model", config_file, *arguments)


def test_any_spelling_of_a_job_is_read_or_refused():
    generator, read = random.Random(0), 0
    for _ in range(2000):
        parts = generator.choices(["@", "x", "+", "0", "7", "@2x16", "+4", " ", "-", "9" * 9], k=generator.randrange(4))
        text = generator.choice([*JOB_NAMES, ""]) + "".join(parts)
        try:
            job = Job.parse(text)
        except KernelError:
            continue
        read += 1
        sizes = f"@{job.batch}x{job.length}" * bool(job.batch) + f"+{job.new_tokens}" * bool(job.new_tokens)
        assert job.name + sizes == text.strip()
    assert 0 < read < 2000


@pytest.mark.parametrize(
    ("shape", "billions"),
    [("qwen3-30b", 30.5), ("gpt-oss-20b", 20.9), ("granite4-tiny", 6.9), ("llama-8b", 8.0), ("mamba3-1.5b", 1.5)],
)
def test_the_shapes_have_their_models_sizes(shape, billions):
    model = measure.load(Source(shape, SCRIPT["SHAPES"][shape]), torch.device("meta"), torch.bfloat16)
    assert round(model.num_parameters() / 1e9, 1) == billions


@pytest.mark.slow
def test_the_script_goes_on_after_a_model_that_fails(tmp_path, monkeypatch, capsys):
    (tmp_path / "empty.json").write_text("{}")
    models = ["tiny:generate@1x2", f"{tmp_path}/empty.json"]
    options = ["--tokens", "2", "--rounds", "1", "--device", "cpu", "--json", str(tmp_path / "out.json")]
    monkeypatch.setattr(
        sys, "argv", ["whole_models.py", *reversed(models), *options, "--plot", str(tmp_path / "out.svg")]
    )
    with pytest.raises(SystemExit, match="True"):
        SCRIPT["main"]()
    failed, sound = json.loads((tmp_path / "out.json").read_text())["models"]
    assert "no model_type" in failed["error"] and sound["jobs"][0]["sides"]["ours"]["tokens"] == 2
    assert "generate, 1 x 2 tokens and 2 new" in capsys.readouterr().out
    chart = (tmp_path / "out.svg").read_text()
    assert ">tiny: generate<" in chart and f">{figure(sound['jobs'][0]['speedup'])}\N{MULTIPLICATION SIGN}<" in chart


@pytest.mark.parametrize("kind", SCRIPT["FORMATS"])
def test_a_packed_config_gets_random_packed_weights(in_process, kind):
    source = Source("packed", CONFIG | {"quantization_config": SCRIPT["FORMATS"][kind], "num_hidden_layers": 1})
    model = measure._model(source, Options(device="cpu"))
    weight = model.model.layers[0].mlp.experts.down_proj
    assert weight.format == kind and 0.01 < weight.float().std() < 0.04
    for job in measured("generate@1x2+2", "lora@1x8", source=source):
        assert not job.errors and job.agreement and job.speedup is None and "unpacks" in job.notes[-1]


def test_a_kernel_that_starts_early_is_not_counted_while_it_waits():
    costs = without_overlap([(3000, 500, "b"), (1000, 0, "a"), (9000, 8000, "a")])
    assert [(cost.name, cost.count, cost.ms) for cost in costs] == [("a", 2, 2.0), ("b", 1, 2.0)]
