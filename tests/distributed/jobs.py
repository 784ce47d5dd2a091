"""Short training runs, each of which works on the ranks of `torchrun` and in one process.

A job returns losses and whole gradients, which must not depend on the number of ranks.
"""

import contextlib
import datetime
import os
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from transformers.distributed import DistributedConfig

import hub_kernels
from hub_kernels.models import XmcHead
from hub_kernels.ops import _dispatch

from ..harness import HUNG_SECONDS
from ..integrations import causal, families, mamba2_models, mra_models
from ..models.ssm import cases as mamba
from ..packed import checkpoints
from ..pages import DOCS, snippets

RANKS, STEPS, RATE = 2, 2, 0.1
DOCUMENTED_MODEL = "Qwen/Qwen3-30B-A3B"
HAS_EP_SIZE = hasattr(DistributedConfig, "ep_size")


def own(rows):
    return rows.chunk(RANKS)[dist.get_rank()] if dist.is_initialized() else rows


def mean_of_ranks(tensor):
    tensor = tensor.detach().clone()
    if dist.is_initialized():
        dist.all_reduce(tensor, dist.ReduceOp.AVG)
    return tensor


def whole(tensor):
    if not isinstance(tensor, DTensor):
        return tensor.clone()
    placement = tensor.placements[-1]
    if not hasattr(placement, "split_factor"):
        return tensor.full_tensor()
    # Each rank has its part of the gate, then of the up-projection. torch 2.11 can't gather that.
    parts = [torch.empty_like(tensor.to_local()) for _ in range(RANKS)]
    dist.all_gather(parts, tensor.to_local())
    halves = zip(*(part.chunk(2, placement.dim) for part in parts), strict=True)
    return torch.cat([piece for half in halves for piece in half], placement.dim)


def train(model, ids, call=None):
    """The second step's results depend on the first one's update, so they would show stale weights."""
    results = {}
    trained = {name: weight for name, weight in model.train().named_parameters() if weight.requires_grad}
    optimizer = torch.optim.SGD(trained.values(), lr=RATE)
    for step in range(STEPS):
        optimizer.zero_grad()
        loss = (call or model)(input_ids=ids, labels=ids).loss
        loss.backward()
        results[f"loss {step}"] = mean_of_ranks(loss)
        # A key's bias can't change a softmax, so its gradient is only noise.
        results |= {f"{name} {step}": whole(one.grad) for name, one in trained.items() if "key.bias" not in name}
        optimizer.step()
    return results


def ddp(model, ids):
    return train(model, own(ids), DistributedDataParallel(model) if dist.is_initialized() else None)


def fsdp(model, ids, dtype=None):
    if not dist.is_initialized():
        return train(model, ids)
    options = {"mesh": dist.init_device_mesh("cpu", (RANKS,)), "mp_policy": MixedPrecisionPolicy(dtype, torch.float32)}
    for layer in [module for module in model.modules() if isinstance(module, transformers.GradientCheckpointingLayer)]:
        fully_shard(layer, **options)
    return train(fully_shard(model, **options), own(ids))


def experts(_, *, wrap, **changes):
    """One process runs transformers' own experts, since only the ranks call `enable()`."""
    return wrap(families.tiny_lm(**changes), families.tokens(4))


def recomputed(model, ids):
    model.gradient_checkpointing_enable()
    return fsdp(model, ids)


def with_lora(model, modules=(), seed=0):
    torch.manual_seed(seed)
    stacks = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(r=3, target_modules=list(modules), target_parameters=stacks, init_lora_weights=False)
    return peft.get_peft_model(model, config)


def lora(_, *, wrap):
    model = with_lora(families.tiny_lm(), ["q_proj"])
    results = wrap(model, families.tokens(4))
    assert_adapters_are_fused(model)
    return results


def packed_lora(folder):
    """One process has the checkpoint's plain twin. Only DDP takes packed weights."""
    load = partial(transformers.AutoModelForCausalLM.from_pretrained, folder / "int4" / "packed")
    if not dist.is_initialized():
        return ddp(with_lora(load.func(folder / "int4" / "twin"), ["q_proj"]), families.tokens(4))
    with pytest.raises(NotImplementedError, match="FSDP2 can't shard packed weights"):
        fsdp(load(), families.tokens(4))
    options = {"distributed_config": DistributedConfig(**EXPERT_PARALLEL)}
    with pytest.raises(ValueError, match="can't be split by a distributed_config"):
        load.func(folder / "usual", quantization_config=hub_kernels.PackedConfig("int4"), **options)
    model = with_lora(load(), ["q_proj"])
    results = ddp(model, families.tokens(4))
    assert_adapters_are_fused(model)
    return results


def assert_adapters_are_fused(model):
    rows = [row for row in hub_kernels.report(model) if row.layer == "ParamWrapper"]
    assert not dist.is_initialized() or [(row.kernel, row.reason) for row in rows] == [("moe", "")], rows


def planned_lora(folder, *, checkpoint="usual", **plan):
    """Each rank draws adapters of its own, and rank 0 those of one process."""
    config, rank = (DistributedConfig(**plan), dist.get_rank()) if dist.is_initialized() else (None, 0)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / checkpoint, distributed_config=config)
    model = with_lora(model, seed=rank)
    results = train(model, own(families.tokens(4)) if "fsdp_size" in plan else families.tokens(4))
    assert_adapters_are_fused(model)
    return results | peft.get_peft_model_state_dict(model, save_embedding_layers=False)


def attention(_, *, wrap):
    model = mra_models.tiny_mra()
    hub_kernels.enable(model, kernels=["mra", "rowwise"])
    return wrap(model, mra_models.batch([128] * 4)["input_ids"])


def scan(_, *, wrap):
    return wrap(mamba.small_model(), mamba.tokens(4, 40))


def stock_scan(_, *, wrap):
    """One process runs transformers' own scan."""
    return wrap(mamba2_models.new_model(), families.tokens(4))


def save_checkpoints(folder):
    families.tiny_lm().save_pretrained(folder / "usual")
    checkpoints.write(folder / "int4", checkpoints.CASES["int4"])
    causal.tiny_causal("qwen3").save_pretrained(folder / "dense")
    families.tiny_lm(num_experts_per_tok=6).save_pretrained(folder / DOCUMENTED_MODEL)
    model = families.tiny_lm(num_hidden_layers=1)
    # All tokens share a large feature, for which the router shuns the second rank's experts.
    with torch.no_grad():
        model.model.embed_tokens.weight[:, 0] = 0.3
        model.model.layers[0].mlp.gate.weight[3:, 0] = -1
    model.save_pretrained(folder / "lopsided")


def planned(folder, *, checkpoint="usual", **plan):
    """transformers shards the model as it loads it. Ranks share one batch, except under FSDP."""
    config = DistributedConfig(**plan) if dist.is_initialized() else None
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / checkpoint, distributed_config=config)
    ids, results = families.tokens(4), {}
    if config:
        weight = families.experts_of(model)[0].down_proj
        assert RANKS * weight.to_local().numel() == weight.numel(), "the experts are not sharded"
    if "fsdp_size" in plan:
        return train(model, own(ids))
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    results["decoded"] = torch.stack(model.generate(ids, attention_mask=torch.ones_like(ids), **options).logits)
    return results | train(model, ids)


def dense(folder, **plan):
    """No call of a norm, of RoPE or of an MLP may go to stock code on the ranks."""
    config = DistributedConfig(**plan) if dist.is_initialized() else None
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "dense", distributed_config=config)
    results = train(model, own(families.tokens(4)) if "fsdp_size" in plan else families.tokens(4))
    if config:
        weight = model.model.layers[0].mlp.up_proj.weight
        assert RANKS * weight.to_local().numel() == weight.numel(), "the MLP is not sharded"
        rows = [row for row in hub_kernels.report(model) if row.layer.endswith(("RMSNorm", "Attention", "MLP"))]
        assert len(rows) >= 3 and {row[2:] for row in rows} == {("rowwise", "")}, rows
    return results


def documented(folder, *, last):
    """The ranks run docs/distributed.md down to the snippet `last`, beside a tiny model of the name that it loads."""
    if not dist.is_initialized():
        return train(transformers.AutoModelForCausalLM.from_pretrained(folder / DOCUMENTED_MODEL), families.tokens(4))
    names = {}
    # FSDP2 takes the kind of device that torch was built for, even if none is visible.
    with contextlib.chdir(folder), mock.patch("torch._C._get_accelerator", lambda: torch.device("cpu")):
        for code in snippets(DOCS / "distributed.md")[: last + 1]:
            exec(compile(code, "distributed.md", "exec"), names)
    weight = families.experts_of(names["model"])[0].down_proj
    assert RANKS * weight.to_local().numel() == weight.numel(), "the experts are not sharded"
    return train(names["model"], own(families.tokens(4)))


def labels(_):
    """An encoder under DDP, and a sharded head that updates itself."""
    torch.manual_seed(0)
    encoder, x, positives = nn.Linear(12, 32), torch.randn(8, 12), torch.randint(-1, 301, (8, 3))
    head = XmcHead(32, 301, process_group=dist.group.WORLD)
    head.load_state_dict(nn.Linear(32, 301).state_dict())
    call, ranks = (DistributedDataParallel(encoder), RANKS) if dist.is_initialized() else (encoder, 1)
    optimizer, results = torch.optim.SGD(encoder.parameters(), lr=0.01 * ranks), {}
    for step in range(STEPS):
        optimizer.zero_grad()
        results[f"loss {step}"] = head.train_step(call(own(x)), own(positives), lr=RATE).detach()
        results[f"encoder {step}"] = encoder.weight.grad * ranks
        optimizer.step()
    return results | head.full_state_dict()


EXPERT_PARALLEL = {"tp_size": RANKS} | ({"ep_size": RANKS} if HAS_EP_SIZE else {"enable_expert_parallel": True})
JOBS = {
    "moe-ddp": partial(experts, wrap=ddp),
    "moe-fsdp": partial(experts, wrap=fsdp),
    "moe-fsdp-checkpointing": partial(experts, wrap=recomputed),
    # With all experts chosen, rounding can't change the routing.
    "moe-fsdp-bfloat16": partial(experts, wrap=partial(fsdp, dtype=torch.bfloat16), num_experts_per_tok=6),
    "moe-docs-fsdp-bfloat16": partial(documented, last=0),
    "moe-fsdp-plan": partial(planned, fsdp_size=RANKS),
    "moe-expert-parallel": partial(planned, **EXPERT_PARALLEL),
    "moe-expert-parallel-idle-rank": partial(planned, checkpoint="lopsided", **EXPERT_PARALLEL),
    "moe-lora-ddp": partial(lora, wrap=ddp),
    "moe-lora-fsdp-checkpointing": partial(lora, wrap=recomputed),
    "moe-lora-expert-parallel": partial(planned_lora, **EXPERT_PARALLEL),
    "moe-lora-expert-parallel-idle-rank": partial(planned_lora, checkpoint="lopsided", **EXPERT_PARALLEL),
    "dense-fsdp": partial(dense, fsdp_size=RANKS),
    "dense-tensor-parallel": partial(dense, tp_size=RANKS),
    "mra-ddp": partial(attention, wrap=ddp),
    "mra-fsdp": partial(attention, wrap=fsdp),
    "mamba2-ddp": partial(stock_scan, wrap=ddp),
    "mamba2-fsdp": partial(stock_scan, wrap=fsdp),
    "moe-packed-lora-ddp": packed_lora,
    "mamba3-ddp": partial(scan, wrap=ddp),
    "mamba3-fsdp": partial(scan, wrap=fsdp),
    "mamba3-fsdp-bfloat16": partial(scan, wrap=partial(fsdp, dtype=torch.bfloat16)),
    "labels": labels,
}
if HAS_EP_SIZE:
    JOBS["moe-expert-parallel-all-reduce"] = partial(planned, ep_implementation="all_reduce", **EXPERT_PARALLEL)
    JOBS["moe-expert-parallel-fsdp"] = partial(planned, ep_size=RANKS, fsdp_size=RANKS)
    JOBS["moe-lora-expert-parallel-fsdp"] = partial(planned_lora, ep_size=RANKS, fsdp_size=RANKS)
    JOBS["moe-docs-expert-parallel"] = partial(documented, last=len(snippets(DOCS / "distributed.md")) - 1)
else:  # Later versions don't split an expert over ranks.
    JOBS["moe-tensor-parallel"] = partial(planned, tp_size=RANKS)


def main(folder):
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=HUNG_SECONDS))
    hub_kernels.enable()
    report = {"results": {}, "kernels used": {}}
    for name, job in JOBS.items():
        with mock.patch.object(_dispatch, "_kernels", {}) as used:
            report["results"][name] = job(folder)
        report["kernels used"][name] = {kernel for kernel, _ in used}
    report["kernels"] = {kernel.name: (kernel.origin, str(kernel.path)) for kernel in hub_kernels.loaded()}
    torch.save(report, folder / f"rank{dist.get_rank()}")
    dist.barrier()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
    os._exit(0)  # DTensor's caches keep the groups, and so gloo's threads, which can abort Python's own exit.
