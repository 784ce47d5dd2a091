"""DDP and FSDP2 leave a language model's logits uncomputed, and give stock's results."""

import pytest
import torch

import hub_kernels

from ..integrations.compare import error
from ..ranks import run_ranks
from . import lazy_logits

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    for name in ("gemm", "rowwise"):
        hub_kernels.get_kernel(name, device="cpu")
    run_ranks(lazy_logits.RANKS, lazy_logits.__name__, folder, CUDA_VISIBLE_DEVICES="")
    return [torch.load(folder / f"rank{rank}") for rank in range(lazy_logits.RANKS)]


@pytest.mark.parametrize(("wrapper", "head"), lazy_logits.CASES)
def test_a_wrapper_changes_nothing(ranks, wrapper, head):
    for rank in ranks:
        (got, counts, shares_weight), (expected, stock_counts, _) = rank[wrapper, head]
        assert counts == {"rows" if "apart" in wrapper else "fused": 1} and not stock_counts
        assert shares_weight == (head == "frozen" and "ddp" in wrapper)
        assert got.keys() == expected.keys()
        for name, value in expected.items():
            assert value.any() and error(got[name], value) < (3e-2 if "bfloat16" in wrapper else 1e-4), name
