"""What this build can run natively, and the shapes of its ops' results for tracing."""

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ._ops import add_op_namespace_prefix, ops
from .fallback import report_fallback

MAX_WIDTH = 2**30  # kMaxWidth in rowwise.h
MASK_BLOCK = 512  # kMaskBlock in cpu/relu.h
DTYPES = (torch.float32, torch.bfloat16, torch.float16)

DEVICE_TYPE: str | None = None  # stays None in the build that is only the reference
if hasattr(ops, "softmax"):
    _on_cuda = torch._C._dispatch_has_kernel_for_dispatch_key(add_op_namespace_prefix("softmax"), "CUDA")
    DEVICE_TYPE = "cuda" if _on_cuda else "cpu"


def takes(op: str, x: Tensor) -> bool:
    """Whether the call can run natively. A native build that can't run it reports why, unless there is no work."""
    if DEVICE_TYPE is None:
        return False
    if not (x.is_cuda if DEVICE_TYPE == "cuda" else x.is_cpu):
        reason = f"this build is for {DEVICE_TYPE} tensors, got {x.device.type}; load the kernel for that device"
    elif x.dtype not in DTYPES:
        reason = f"the kernels take float32, bfloat16 and float16, got {x.dtype}; cast the input"
    elif x.layout != torch.strided or x.is_nested or hasattr(x, "__tensor_flatten__"):
        reason = "the kernels take dense tensors, not sparse, nested or distributed ones"
    elif torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        reason = "the kernels have no rules for torch.func's transforms or for forward-mode derivatives"
    elif op != "relu" and x.ndim and x.shape[-1] > MAX_WIDTH:
        reason = "the kernels take rows of at most 2^30 elements"
    else:
        return x.numel() > 0
    report_fallback(op, reason)
    return False


def _like_first(rows: Tensor, *_: object) -> Tensor:
    return rows.new_empty(rows.shape)


def _with_moments(x: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(x.numel() // x.shape[-1], 2, dtype=torch.float32)


def _with_mask(x: Tensor) -> tuple[Tensor, Tensor]:
    blocks = (x.numel() + MASK_BLOCK - 1) // MASK_BLOCK
    return x.new_empty(x.shape), x.new_empty(blocks, MASK_BLOCK // 8, dtype=torch.uint8)


def _all_gradients(grad_out: Tensor, x: Tensor, moments: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return x.new_empty(x.shape), weight.new_empty(weight.shape), weight.new_empty(weight.shape)


if DEVICE_TYPE is not None:
    for _name in ("layer_norm", "layer_norm_input_grad", "softmax", "softmax_backward", "relu", "relu_backward"):
        torch.library.register_fake(add_op_namespace_prefix(_name), _like_first)
    torch.library.register_fake(add_op_namespace_prefix("layer_norm_with_moments"), _with_moments)
    torch.library.register_fake(add_op_namespace_prefix("layer_norm_backward"), _all_gradients)
if DEVICE_TYPE == "cpu":
    torch.library.register_fake(add_op_namespace_prefix("relu_with_mask"), _with_mask)
    torch.library.register_fake(add_op_namespace_prefix("relu_backward_by_mask"), _like_first)
