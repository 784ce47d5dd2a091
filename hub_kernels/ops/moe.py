"""The ops of the `moe` kernel. `make ops` writes this file from that kernel's package."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from ._dispatch import forwarded


class ClampedGate(NamedTuple):
    """`swish(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset)`, with `swish(x) = x * sigmoid(alpha * x)`.

    With `clamp_output`, the first factor is `min(swish(gate), limit)` instead.
    """

    limit: float
    alpha: float = 1.0
    up_offset: float = 0.0
    clamp_output: bool = False


class PackedWeight(NamedTuple):
    """A quantised matrix [out, in], or a stack of them, as its checkpoint stores it. It gets no gradient.

    A weight is its code's value times its block's scale, taken in fp32. The first code of a word is in its lowest bits.

    Attributes:
        format: "mxfp4", "nvfp4", "int4" or "fp8".
        codes: uint8 [..., out, in / 2] with two e2m1 numbers a byte, for the FP4 formats; int32 [..., out, in / 8]
            with eight numbers that are 8 too large, for "int4"; float8_e4m3fn [..., out, in] for "fp8".
        scales: [..., ceil(out / block[0]), ceil(in / block[1])]. They are float8_e8m0fnu or its bytes as uint8 for
            "mxfp4", and float8_e4m3fn for "nvfp4". The other two take the first kind, float32, bfloat16 or float16.
        block: how many outputs and how many inputs share a scale.
        global_scale: for "nvfp4", None or float32 [..., parts]. It multiplies the scales, with one value for each of
            `parts` equal runs of the outputs.
        global_divides: whether it divides them instead.
    """

    format: str
    codes: Tensor
    scales: Tensor
    block: tuple[int, int]
    global_scale: Tensor | None = None
    global_divides: bool = False


class Weight(NamedTuple):
    """Stands for `data + lora_scale * lora_b @ lora_a`, which is never formed.

    `data` is [E, out, in], `lora_a` is [E, r, in] and `lora_b` is [E, out, r]. The factors may have any strides, and
    any floating-point dtype: they are multiplied in that of the activations.
    """

    data: Tensor | PackedWeight
    lora_a: Tensor | None = None
    lora_b: Tensor | None = None
    lora_scale: float = 1.0


@forwarded("moe")
def moe_experts(
    hidden: Tensor,
    up_proj: Tensor | PackedWeight | Weight,
    down_proj: Tensor | PackedWeight | Weight,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    *,
    activation: str | ClampedGate | Callable[[Tensor], Tensor] = "silu",
    gated: bool = True,
    interleaved: bool = False,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
) -> Tensor:
    """Run each token through its chosen experts and sum the results by weight.

    Args:
        hidden: [T, H].
        up_proj: [E, 2I, H] with the gate first, or [E, I, H] if not gated. Pass transposed weights as `weight.mT`.
        down_proj: [E, H, I]. Either projection may be a `PackedWeight`, or a `Weight`, which adds a low-rank term.
        top_k_index: [T, k] expert ids. An id outside [0, E) adds nothing and gets no gradient.
        top_k_weights: [T, k], in any floating-point dtype.
        activation: "silu", "gelu", "gelu_tanh", "relu", "relu2", "identity" or a `ClampedGate`, which are fused; or a
            function that maps the up-projection's output [rows, 2I] to [rows, I], row by row.
        gated: whether the activation of the gate columns multiplies the up columns.
        interleaved: whether gate and up alternate, gate first, instead of filling one half each.
        up_bias: [E, 2I], or [E, I] if not gated.
        down_bias: [E, H], added before the weighting.

    Returns:
        [T, H], in the dtype of `hidden`, or autocast's.
    """


@forwarded("moe")
def transpose_experts(weight: Tensor) -> Tensor:
    """A new contiguous tensor with the last two axes swapped, bit for bit: [E, in, out] -> [E, out, in]."""
