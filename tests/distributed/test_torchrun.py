"""Two gloo ranks, started by `torchrun` on an empty kernel cache, get the results of one process."""

import shutil

import pytest
import torch

import hub_kernels
from hub_kernels import cache

from ..harness import assert_same_bits, one_thread  # noqa: F401 (a fixture that every test uses)
from ..integrations.compare import error
from ..integrations.mra_models import no_stock_kernel  # noqa: F401 (likewise)
from ..models.ssm.cases import GRADIENT_BOUNDS
from ..ranks import run_ranks
from . import jobs

pytestmark = pytest.mark.slow
USED = {"moe": {"moe", "rowwise"}, "dense": {"rowwise"}, "mra": {"mra", "rowwise"}, "labels": {"gemm"}}
USED |= {"mamba2": {"ssm", "rowwise"}, "mamba3": {"ssm", "rowwise"}}
KERNELS = sorted(set.union(*USED.values()))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    jobs.save_checkpoints(folder)
    return folder


@pytest.fixture(scope="module")
def ranks(folder):
    """The new cache has no kernel, but it has this run's object files, so a build has only to link."""
    for name in KERNELS:
        hub_kernels.get_kernel(name, device="cpu")
    if cache.objects_folder().exists():
        shutil.copytree(cache.objects_folder(), folder / "cache" / cache.root().name / "objects")
    variables = {"HUB_KERNELS_CACHE": str(folder / "cache"), "HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
    run_ranks(jobs.RANKS, jobs.__name__, folder, **variables)
    return [torch.load(folder / f"rank{rank}") for rank in range(jobs.RANKS)]


@pytest.mark.parametrize("kernel", KERNELS)
def test_one_rank_builds_and_the_other_takes_its_build(ranks, folder, kernel):
    origins, paths = zip(*(rank["kernels"][kernel] for rank in ranks), strict=True)
    if "installed" in origins:
        pytest.skip("an installed wheel needs no cache")
    assert sorted(origins) in (["cache", "jit"], ["cache", "download"])  # the latter with HUB_KERNELS_SOURCES
    assert paths[0] == paths[1] and paths[0].startswith(str(folder / "cache"))


@pytest.mark.parametrize("job", jobs.JOBS)
def test_two_ranks_match_one_process(ranks, folder, job):
    expected, (first, second) = jobs.JOBS[job](folder), (rank["results"][job] for rank in ranks)
    used = USED[job.split("-")[0]]
    assert all(rank["kernels used"][job] in (used, used | {"gemm"}) for rank in ranks)  # The loss may take it.
    assert first.keys() == expected.keys()
    assert_same_bits(first, second)
    for name, value in expected.items():
        assert value.any(), name
        assert error(first[name], value) < (GRADIENT_BOUNDS[torch.bfloat16] if "bfloat16" in job else 1e-4), name


def test_the_idle_rank_has_no_tokens(ranks):
    results = ranks[1]["results"]["moe-expert-parallel-idle-rank"]
    for busy, idle in (grad.chunk(2) for name, grad in results.items() if ".experts." in name):
        assert busy.any() and not idle.any()
