"""What the release wrote still opens, and means the same. README.md says how stored/ was made."""

import json

import pytest
from safetensors.torch import load_file

from ..hub.fixtures import cli, cli_json
from ..integrations.mra_models import no_stock_kernel  # noqa: F401 (a fixture)
from .computations import OF_STORED_DATA, assert_agree, results_of
from .release import STORED


@pytest.mark.parametrize("program", OF_STORED_DATA, ids=lambda program: program.__name__)
def test_checkpoints_give_the_same_results(program, monkeypatch):
    monkeypatch.setenv("HUB_KERNELS_STRICT", "1")
    expected = load_file(STORED / "expected.safetensors")
    own = {name: value for name, value in expected.items() if name.startswith(f"{program.__name__}.")}
    assert_agree(results_of(program), own)


def test_a_bench_report_is_shown_and_drawn(tmp_path):
    stored = json.loads((STORED / "bench.json").read_text())
    shown = cli_json("bench", "--from", STORED / "bench.json", "--plot", tmp_path / "speed.svg")
    for old, new in zip(stored["results"], shown["results"], strict=True):
        assert [new[key] for key in ("name", "difference")] == [old[key] for key in ("name", "difference")]
        assert all(one.items() <= two.items() for one, two in zip(old["timings"], new["timings"], strict=True))
        assert old["name"] in (tmp_path / "speed.svg").read_text()
        assert old["name"] in cli("bench", "--from", STORED / "bench.json")
