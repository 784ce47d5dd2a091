"""What `hub-kernels bench` times: each kernel's ops, their shapes, and the stock code that they stand beside."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import ops
from ..errors import KernelError
from ..integrations.compat import undecorated
from ..loader.importer import import_reference
from ..loader.request import make_request
from ..loader.search import Search
from ..machine import this_machine

Side = Callable[[], Tensor]
Random = Callable[..., Tensor]  # from sizes to normal numbers, on the device and by default in the case's dtype

_MOST_BATCHED_TOKENS = 8  # batched_mm copies an expert for every slot
_BLOCK, _HEAD_SIZE, _GROUP, _STATES, _ANGLES, _POSITIVES = 32, 64, 8, 128, 32, 32


class Sides(NamedTuple):
    shape: str
    leaves: list[Tensor]  # what gets a gradient
    ours: Side
    stock: dict[str, Side]  # The fastest one counts.
    exact: Side | None = None  # If `ours` approximates stock: the call that doesn't,
    exact_when: str = ""  # and how it differs.


class Case(NamedTuple):
    kernel: str
    name: str
    make: Callable[..., Sides]
    small: tuple[int, ...]  # the sizes that `make` takes
    large: tuple[int, ...]
    cpu_dtype: torch.dtype = torch.float32
    decode: bool = False  # It has no backward pass, and the host's time counts.


@contextmanager
def _needing_transformers() -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise KernelError(f"the stock side needs transformers ({error}); run `pip install transformers`") from None


def _experts(random: Random, tokens: int, hidden: int, inner: int, count: int, top_k: int) -> Sides:
    with _needing_transformers():
        from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, use_experts_implementation

    @use_experts_implementation
    class Experts(nn.Module):
        """As a model declares them. Importing a real one would take longer than timing it."""

        def __init__(self, config: None) -> None:
            super().__init__()
            self.num_experts, self.act_fn = count, nn.SiLU()
            self.gate_up_proj = nn.Parameter(random(count, 2 * inner, hidden).mul_(0.02))
            self.down_proj = nn.Parameter(random(count, hidden, inner).mul_(0.02))

    layer = Experts(None)
    up, down = layer.gate_up_proj, layer.down_proj
    logits, ids = random(tokens, count, dtype=torch.float32).topk(top_k)
    x, scores = random(tokens, hidden), logits.softmax(1).to(up.dtype)
    names = ["grouped_mm", "batched_mm"] if tokens <= _MOST_BATCHED_TOKENS else ["grouped_mm"]
    return Sides(
        f"{tokens:,} token{'s' * (tokens > 1)}, {top_k} of {count} experts of {hidden} x {inner}",
        [x, scores, up, down],
        partial(ops.moe_experts, x, up, down, ids, scores),
        {f"transformers {name}": partial(ALL_EXPERTS_FUNCTIONS[name], layer, x, ids, scores) for name in names},
    )


def _attention(random: Random, batch: int, length: int, heads: int, per_row: int) -> Sides:
    """transformers' MRA needs a kernel from the Hub, and is slower than exact attention."""
    q, k, v = (random(batch, length, heads, _HEAD_SIZE).transpose(1, 2) for _ in range(3))
    rows = length // _BLOCK
    return Sides(
        f"{batch} x {length:,} tokens, {heads} heads, {per_row} blocks a row",
        [q, k, v],
        partial(ops.mra_attention, q, k, v, num_blocks=rows * per_row),
        {"torch SDPA, which is exact": partial(F.scaled_dot_product_attention, q, k, v)},
        exact=partial(ops.mra_attention, q, k, v, num_blocks=rows * rows),
        exact_when="all blocks are chosen",
    )


def _sink_attention(random: Random, batch: int, length: int, heads: int) -> Sides:
    """Torch's SDPA has no sinks, so transformers stores every score. Its mask is made beforehand."""
    with _needing_transformers():
        from transformers.models.gpt_oss.modeling_gpt_oss import eager_attention_forward

    q, k, v = (random(batch, count, length, _HEAD_SIZE) for count in (heads, heads // _GROUP, heads // _GROUP))
    layer: Any = SimpleNamespace(sinks=random(heads), num_key_value_groups=_GROUP, training=False)
    mask = q.new_full((length, length), torch.finfo(q.dtype).min).triu(1)
    return Sides(
        f"{batch} x {length:,} tokens, {heads} heads",
        [q, k, v, layer.sinks],
        lambda: ops.sink_attention(q, k, v, layer.sinks).transpose(1, 2),
        {"transformers eager": lambda: eager_attention_forward(layer, q, k, v, mask, _HEAD_SIZE**-0.5)[0]},
    )


def _scan(random: Random, batch: int, length: int, heads: int, rank: int) -> Sides:
    """Rank 1 is Mamba-2's case. transformers has no Mamba-3, and 5.17's Mamba-2 scan takes gigabytes a sequence."""
    wide = partial(random, dtype=torch.float32)
    dt, decay = 0.1 * wide(2, batch, length, heads).sigmoid()
    inputs = {"x": random(batch, length, heads, _HEAD_SIZE), "dt": dt.clone(), "log_decay": -decay, "skip": wide(heads)}
    inputs |= {name: random(batch, length, rank, 1, _STATES) for name in ("b", "c")}
    if rank > 1:
        inputs |= {"z": random(batch, length, heads, _HEAD_SIZE), "trap": random(batch, length, heads)}
        inputs |= {"omega": wide(batch, length, heads, _ANGLES)}
        inputs |= {name: wide(heads, rank, _STATES) for name in ("b_bias", "c_bias")}
        inputs |= {name: wide(heads, rank, _HEAD_SIZE) for name in ("w_x", "w_z", "w_o")}
    found = Search(make_request("ssm", this_machine(dt.device))).reference()
    assert found is not None  # Its source ships with this package.
    arguments: dict[str, Any] = inputs
    return Sides(
        f"{batch} x {length:,} tokens, {heads} heads, state {_STATES}" + f", rank {rank}" * (rank > 1),
        list(inputs.values()),
        partial(ops.mimo_scan, **arguments),
        {"plain PyTorch, chunked, in fp32": partial(import_reference(found.build, found.folder).mimo_scan, **inputs)},
    )


def _delta_rule(random: Random, batch: int, length: int, heads: int) -> Sides:
    """Qwen3.5's heads. transformers' loop gets q and k repeated, as its oldest layers give them."""
    from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

    q, k, v = (random(batch, length, count, _STATES) for count in (heads // 2, heads // 2, heads))
    g, beta = (random(batch, length, heads, dtype=torch.float32).sigmoid() * factor for factor in (-0.1, 1))
    loop = undecorated(torch_chunk_gated_delta_rule)  # even if fla is installed

    def stock() -> Tensor:
        return loop(q.repeat_interleave(2, 2), k.repeat_interleave(2, 2), v, g, beta, use_qk_l2norm_in_kernel=True)[0]

    return Sides(
        f"{batch} x {length:,} tokens, {heads // 2} and {heads} heads of {_STATES}",
        [q, k, v, g, beta],
        partial(ops.gated_delta_rule, q, k, v, g, beta, normalize_qk=True),
        {"transformers' loop": stock},
    )


def _classifier(random: Random, rows: int, width: int, labels: int) -> tuple[str, Tensor, Tensor]:
    return f"{rows} rows of {width}, {labels:,} labels", random(rows, width), random(labels, width).mul_(0.02)


def _label_scores(random: Random, *sizes: int) -> Sides:
    shape, x, weight = _classifier(random, *sizes)
    stock: dict[str, Side] = {"torch matmul and sigmoid": lambda: (x @ weight.T).sigmoid_()}
    return Sides(shape, [x, weight], lambda: ops.gemm(x, weight.T, sigmoid=True), stock)


def _label_loss(random: Random, *sizes: int) -> Sides:
    """Torch's dense targets are made beforehand, and cost it no time."""
    shape, x, weight = _classifier(random, *sizes)
    positives = torch.randint(len(weight), (len(x), _POSITIVES), device=x.device)
    targets = x.new_zeros(len(x), len(weight)).scatter_(1, positives, 1)

    def dense() -> Tensor:
        return F.binary_cross_entropy_with_logits(x @ weight.T, targets, reduction="sum")

    return Sides(shape, [x, weight], partial(ops.linear_bce, x, weight, positives), {"torch matmul and BCE": dense})


def _layer_norm(random: Random, rows: int, width: int) -> Sides:
    x, weight, bias = random(rows, width), random(width), random(width)
    stock: dict[str, Side] = {"torch layer_norm": partial(F.layer_norm, x, (width,), weight, bias)}
    return Sides(f"{rows:,} rows of {width}", [x, weight, bias], partial(ops.layer_norm, x, weight, bias), stock)


def _softmax(random: Random, rows: int, width: int) -> Sides:
    x = random(rows, width)
    return Sides(f"{rows:,} rows of {width}", [x], partial(ops.softmax, x), {"torch softmax": partial(x.softmax, -1)})


_GRANITE, _QWEN3_30B = (1024, 512, 32, 8), (2048, 768, 128, 8)
# Amazon-670K has 670,091 labels. An odd count would put torch's product on its slow path.
_LABELS = (256, 768, 32_768), (256, 768, 670_096)
CASES = [
    Case("moe", "MoE experts", _experts, (256, *_GRANITE), (8192, *_QWEN3_30B), torch.bfloat16),
    Case("moe", "MoE decode", _experts, (1, *_GRANITE), (1, *_QWEN3_30B), torch.bfloat16, decode=True),
    Case("mra", "MRA attention", _attention, (1, 4096, 12, 8), (8, 4096, 12, 8)),
    Case("attention", "Sink attention", _sink_attention, (1, 1024, 16), (1, 4096, 64)),
    Case("ssm", "Mamba-2 scan", _scan, (1, 2048, 24, 1), (4, 2048, 32, 1)),
    Case("ssm", "Mamba-3 MIMO scan", _scan, (1, 512, 24, 4), (4, 2048, 32, 4)),
    Case("delta", "Gated delta rule", _delta_rule, (1, 1024, 16), (1, 8192, 32)),
    Case("gemm", "Label scores", _label_scores, *_LABELS),
    Case("gemm", "Label loss", _label_loss, *_LABELS),
    Case("rowwise", "Layer norm", _layer_norm, (4096, 768), (32_768, 4096)),
    Case("rowwise", "Softmax", _softmax, (4096, 768), (32_768, 4096)),
]
