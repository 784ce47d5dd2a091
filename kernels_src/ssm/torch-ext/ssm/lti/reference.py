"""The time-invariant scan in plain PyTorch."""

import torch
from torch import Tensor

from ..diagonal.reference import diagonal_scan


def lti_scan(u: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
    """y and the last state, which is computed in the dtype of `a`."""
    signal, b, c, d = (tensor.to(a.dtype) for tensor in (u, b, c, d))
    if state is None:
        state = a.new_zeros(*u.shape[1:3], a.shape[1])
    states = diagonal_scan(a[:, None, None], torch.einsum("thbi,hni->hbtn", signal, b), state, reverse=False)
    y = torch.einsum("hbtn,hnj->thbj", states, c) + torch.einsum("thbi,hij->thbj", signal, d)
    return y.to(u.dtype).contiguous(), (states[:, :, -1] if u.shape[0] else state).clone()
