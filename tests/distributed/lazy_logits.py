"""The ranks train a switched language model and its stock twin under each wrapper, and save what both gave."""

import datetime
import itertools
import os
import sys
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from hub_kernels.integrations.loss import product

from ..harness import HUNG_SECONDS
from ..integrations.losses import batch, counted, gradients, stock_lm, switched
from .jobs import RANKS, own, whole


def sharded(model, head_apart=False, **options):
    options["mesh"] = dist.init_device_mesh("cpu", (RANKS,))
    for module in [*model.model.layers, *([model.lm_head] if head_apart else [])]:
        fully_shard(module, **options)
    return fully_shard(model, **options)


WRAPPERS = {
    "ddp": DistributedDataParallel,
    "ddp-unused": partial(DistributedDataParallel, find_unused_parameters=True),
    "ddp-static": partial(DistributedDataParallel, static_graph=True),
    "fsdp": sharded,
    "fsdp-reshard": partial(sharded, reshard_after_forward=True),
    "fsdp-bfloat16": partial(sharded, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32)),
    "fsdp-head-apart": partial(sharded, head_apart=True),
}
CASES = list(itertools.product(WRAPPERS, ["trained", "frozen"]))


def run(model, wrap):
    """The second step sends a gradient through the logits. The first one's are only read at the end."""
    call, results, inputs = wrap(model), {}, batch(rows=4 * RANKS)
    inputs |= {name: own(inputs[name]) for name in ("input_ids", "labels")}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step(number):
        optimizer.zero_grad()
        outputs = call(**inputs)
        (outputs.loss + outputs.logits.square().mean() if number else outputs.loss).backward()
        results[f"loss {number}"] = outputs.loss.detach()
        results.update({f"{name} {number}": whole(grad) for name, grad in gradients(model).items()})
        optimizer.step()
        return outputs.logits.detach()

    with counted() as counts:
        logits = step(0)
    shares_weight = any(one.parameter is model.lm_head.weight for one in product._watching.values())
    step(1)
    dist.all_gather(parts := [torch.empty(logits.shape, dtype=logits.dtype) for _ in range(RANKS)], logits)
    return results | {"logits": torch.cat(parts)}, dict(counts), shares_weight


def main(folder):
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=HUNG_SECONDS))
    report = {}
    for name, head in CASES:
        stock = stock_lm("divided", frozen=head == "frozen")
        ours = switched(stock, ["gemm", "rowwise"] if "apart" in name else ["gemm"])
        report[name, head] = [run(model, WRAPPERS[name]) for model in (ours, stock)]
    torch.save(report, folder / f"rank{dist.get_rank()}")
    dist.barrier()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
    os._exit(0)  # as in jobs.py
