"""Other people's kernels behind our ops' arguments. None is a dependency: without it, its function raises ImportError.

The calls are those of sonic-moe 0.1.2.post1, and of state-spaces/mamba at e9594ce. Inputs are put in a peer's own
layout beforehand, so that its time has no copy of ours in it.
"""

import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

# Rows, columns and ping-pong of the tiles that SonicMoE's authors pick on an H100.
SONIC_TILES = [(128, 256, False), (128, 192, True), (128, 128, True)]
MAMBA2_CHUNK, MIMO_CHUNK_ROWS = 256, 64  # the authors' defaults


class Side(NamedTuple):
    forward: Callable[[], Tensor]
    leaves: list[Tensor]  # what a training step takes gradients for


@functools.cache
def narrow_sonic_search() -> None:
    """Its full search takes many minutes. This has to come before the first import of sonicmoe."""
    from quack import gemm_config

    def is_kept(config: Any) -> bool:
        is_picked = (config.tile_m, config.tile_n, config.pingpong) in SONIC_TILES
        return config.device_capacity != 9 or (is_picked and config.cluster_m == 2 and not config.swap_ab)

    every = gemm_config.get_all_configs
    gemm_config.get_all_configs = lambda *args, **kwargs: list(filter(is_kept, every(*args, **kwargs)))
    os.environ.setdefault("QUACK_COMPILE_WORKERS", "1")


def sonic_moe(hidden: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, scores: Tensor) -> Side:
    from sonicmoe import moe_general_routing_inputs
    from sonicmoe.enums import ActivationType

    slot_experts = ids.flatten().int()
    slot_tokens = torch.arange(ids.numel(), dtype=torch.int32, device=ids.device) // ids.shape[1]
    x, slot_scores, w1, w2 = leaves = _leaves(hidden, scores.flatten(), gate_up.permute(1, 2, 0), down.permute(1, 2, 0))
    options = {"b1": None, "b2": None, "E": len(down), "stream_id": None, "activation_type": ActivationType.SWIGLU}

    def forward() -> Tensor:
        modes = {"is_inference_mode_enabled": not torch.is_grad_enabled(), "concat_layout": True}
        return moe_general_routing_inputs(x, slot_scores, slot_tokens, slot_experts, w1=w1, w2=w2, **options, **modes)[
            0
        ]

    return Side(forward, leaves)


def mamba2(inputs: dict[str, Tensor]) -> Side:
    """It has one rate of decay for each head, so `log_decay` must be a multiple of `dt` there."""
    from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined

    rates = inputs["log_decay"].sum((0, 1)) / inputs["dt"].sum((0, 1))
    named = {"x": inputs["x"], "dt": inputs["dt"], "A": rates, "D": inputs["skip"]}
    named |= {"B": inputs["b"].squeeze(2), "C": inputs["c"].squeeze(2)}
    return _side(mamba_chunk_scan_combined, named, chunk_size=MAMBA2_CHUNK)


def mamba3_siso(inputs: dict[str, Tensor]) -> Side:
    from mamba_ssm.ops.triton.mamba3.mamba3_siso_combined import mamba3_siso_combined

    named = _mamba3_tensors(inputs)
    named |= {name: named[name].squeeze(rank) for name, rank in {"Q": 2, "K": 2, "Q_bias": 1, "K_bias": 1}.items()}
    return _side(mamba3_siso_combined, named)


def mamba3_mimo(inputs: dict[str, Tensor]) -> Side:
    from mamba_ssm.ops.tilelang.mamba3.mamba3_mimo import mamba3_mimo

    named = _mamba3_tensors(inputs) | {"MIMO_V": inputs["w_x"], "MIMO_Z": inputs["w_z"], "MIMO_Out": inputs["w_o"]}
    _, _, rank, _, states = inputs["b"].shape
    options = {"chunk_size": MIMO_CHUNK_ROWS // rank, "rotary_dim_divisor": states // inputs["omega"].shape[-1]}
    return _side(mamba3_mimo, named, dtype=inputs["x"].dtype, **options)


def _mamba3_tensors(inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    same = {
        "Q": "c",
        "K": "b",
        "V": "x",
        "Z": "z",
        "Q_bias": "c_bias",
        "K_bias": "b_bias",
        "Angles": "omega",
        "D": "skip",
    }
    time_last = {"ADT": "log_decay", "DT": "dt", "Trap": "trap"}
    return {theirs: inputs[ours] for theirs, ours in same.items()} | {
        theirs: inputs[ours].mT.contiguous() for theirs, ours in time_last.items()
    }


def _side(function: Callable[..., Tensor], tensors: dict[str, Tensor], **options: Any) -> Side:
    leaves = _leaves(*tensors.values())
    return Side(functools.partial(function, **dict(zip(tensors, leaves, strict=True)), **options), leaves)


def _leaves(*tensors: Tensor) -> list[Tensor]:
    return [tensor.detach().requires_grad_() for tensor in tensors]
