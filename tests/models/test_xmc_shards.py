"""An `XmcHead` sharded over two gloo ranks does what one process does. The ranks run this file as a module."""

import datetime
import multiprocessing
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import hub_kernels
from hub_kernels.models.xmc import XmcHead

from ..gemm.cases import exact_classifier, random_classifier
from ..harness import HUNG_SECONDS, assert_same_bits, run_python
from ..ranks import leave_group

pytestmark = pytest.mark.slow
LABELS = 301
BATCHES = {"unequal": (8, 12), "equal": (10, 10), "one empty": (20, 0)}


def head_of(classifier, **options):
    head = XmcHead(classifier.x.shape[1], LABELS, dtype=classifier.x.dtype, **options)
    head.load_state_dict({"weight": classifier.weight, "bias": classifier.bias})
    return head


def exercise(counts, rank=None):
    """All results, by what they are split over. Without a rank, one process has all rows and labels."""
    options = {} if rank is None else {"process_group": dist.group.WORLD, "equal_batches": counts[0] == counts[1]}
    classifier = random_classifier("cpu", torch.float32, rows=20, labels=LABELS)
    exact = exact_classifier("cpu", torch.bfloat16, rows=20, labels=LABELS)
    classifier.positives[: counts[0], 3:] = -1

    def own(rows):
        return rows if rank is None else rows.split(counts)[rank]

    hidden, positives = own(classifier.x).clone().requires_grad_(), own(classifier.positives)
    positives = positives[:, :3] if rank == 0 and not options["equal_batches"] else positives
    head, by_row, by_label, common = head_of(classifier, **options), {}, {}, {}

    for reduction in ("sum", "mean", "none"):
        loss = head(hidden, positives, reduction=reduction)
        (by_row if reduction == "none" else common)[f"{reduction} loss"] = loss.detach()
        weighted = loss @ own(classifier.row_grads) if reduction == "none" else loss
        grads = torch.autograd.grad(weighted, [hidden, head.weight, head.bias])
        by_row[f"{reduction} x"], by_label[f"{reduction} weight"], by_label[f"{reduction} bias"] = grads
    by_row["probabilities"], by_row["labels"] = head.predict(hidden, 5, chunk_size=64)
    by_row["more than a shard has"] = head.predict(hidden, 200).probabilities

    for step, reduction in enumerate(("sum", "mean")):
        common[f"step {step}"] = head.train_step(
            hidden, positives, lr=0.1, weight_decay=0.1, reduction=reduction
        ).detach()
        by_row[f"step {step} x"], hidden.grad = hidden.grad, None
    # Only the last rank has the fault, and no rank may take the step.
    spoiled, lr = classifier.x.clone(), torch.tensor(0.1 if rank == 0 else torch.nan)
    spoiled[-1, 0] = torch.inf
    for name, rows, rate in (("x", own(spoiled), 0.1), ("lr", hidden.detach(), lr)):
        before = head.full_state_dict()
        assert head.train_step(rows, positives, lr=rate, weight_decay=0.1).isnan(), name
        assert_same_bits(head.full_state_dict(), before)
    common |= head.full_state_dict()

    rounded = head_of(exact, **options)
    rounded.train_step(own(exact.x), own(exact.positives), lr=0.3, weight_decay=0.125)
    by_label["stochastically rounded"] = rounded.weight.detach()
    return {"rows": by_row, "labels": by_label, "common": common}


def misuse(rank, folder):
    """The message of each refusal."""
    classifier = random_classifier("cpu", torch.float32, labels=LABELS - 1)
    x, _, positives, _ = classifier.arguments
    head = XmcHead(40, LABELS - 1, process_group=dist.group.WORLD)
    torch.save(head.state_dict(), folder / f"shard{rank}")
    dist.barrier()
    head.load_state_dict(torch.load(folder / f"shard{rank}"))
    calls = {
        "replicas": lambda: XmcHead(40, LABELS).train_step(x, positives, lr=0.1),
        "other shard": lambda: head.load_state_dict(torch.load(folder / f"shard{1 - rank}")),
        "wrong id on one rank": lambda: head.train_step(x, positives + rank, lr=0.1),
        "in DDP": lambda: torch.nn.parallel.DistributedDataParallel(head)(x, positives),
    }
    messages = {}
    for name, call in calls.items():
        with pytest.raises((RuntimeError, ValueError)) as caught:
            call()
        messages[name] = str(caught.value)
    return messages


def run_rank(rank, folder):
    store, timeout = dist.FileStore(str(folder / "store"), 2), datetime.timedelta(seconds=HUNG_SECONDS)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timeout)
    results = {name: exercise(counts, rank) for name, counts in BATCHES.items()}
    torch.save(results | {"refusals": misuse(rank, folder)}, folder / f"rank{rank}")
    leave_group()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    run_python("-m", "tests.models.test_xmc_shards", str(folder), OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
    return [torch.load(folder / f"rank{rank}") for rank in range(2)]


@pytest.mark.parametrize("batches", BATCHES)
def test_two_ranks_match_one_process(ranks, batches):
    expected, (first, second) = exercise(BATCHES[batches]), (results[batches] for results in ranks)
    assert_same_bits(first["common"], second["common"])
    for split, tensors in expected.items():
        for name, whole in tensors.items():
            got = first[split][name] if split == "common" else torch.cat([first[split][name], second[split][name]])
            tolerance = 1e-5 * whole.abs().max().item() if whole.dtype == torch.float32 else 0
            torch.testing.assert_close(got, whole, rtol=0, atol=tolerance, msg=name)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("replicas", "refuses replicated weights: expected the labels to be sharded over all 2 ranks"),
        ("other shard", "load each rank's own state"),
        ("wrong id on one rank", "expected label ids from 0 to 299 in positives, got 300"),
        ("in DDP", "wrap the encoder alone"),
    ],
)
def test_both_ranks_refuse(ranks, name, message):
    for results in ranks:
        assert message in results["refusals"][name]


if __name__ == "__main__":
    hub_kernels.get_kernel("gemm", device="cpu")
    other = multiprocessing.get_context("fork").Process(target=run_rank, args=(1, Path(sys.argv[1])), daemon=True)
    other.start()
    run_rank(0, Path(sys.argv[1]))
    other.join()
    sys.exit(other.exitcode)
