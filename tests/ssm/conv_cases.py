"""Random problems for the causal convolution, and their oracle, which takes one sequence at a time."""

import functools
import itertools

import torch
import torch.nn.functional as F

from hub_kernels import ops

from .lti_cases import Case

DTYPES = dict.fromkeys(("cpu", "cuda"), (torch.float32, torch.bfloat16, torch.float16))


def oracle(x, weight, bias=None, state=None, *, activation, bounds):
    (batch, channels, length), width = x.shape, weight.shape[1]
    past = x.new_zeros(batch, channels, width - 1) if state is None else state
    rows, states = [], []
    for row, edges in enumerate(bounds or [[0, length]] * batch):
        pieces, seen = [], past[row]
        for begin, end in itertools.pairwise(edges):
            if end > begin:
                seen = torch.cat([past[row] * (begin == 0), x[row, :, begin:end]], 1)
                sums = (seen.unfold(1, width, 1)[:, begin - end :] * weight[:, None]).sum(2)
                sums = sums if bias is None else sums + bias[:, None]
                pieces.append(F.silu(sums) if activation else sums)
        rows.append(torch.cat([*pieces, x.new_zeros(channels, length - edges[-1])], 1))
        states.append(seen[:, seen.shape[1] - past.shape[2] :])
    return (torch.stack(rows),) if state is None else (torch.stack(rows), torch.stack(states))


def convolve(x, weight, bias=None, state=None, **options):
    """Leaves the given state as it is, and returns the updated one."""
    if state is None:
        return (ops.causal_conv1d(x, weight, bias, **options),)
    state = state.clone()
    return ops.causal_conv1d(x, weight, bias, state=state, **options), state


def conv_case(
    device,
    dtype,
    batch=2,
    channels=36,
    length=150,
    width=4,
    *,
    bias=True,
    activation="silu",
    slots=None,
    bounds=None,
    index_dtype=torch.int32,
    seed=0,
):
    torch.manual_seed(seed)
    x, grad_y = torch.randn(2, batch, length, channels).mT
    inputs, cotangents = {"x": x, "weight": torch.randn(channels, width)}, {"y": grad_y}
    if bias:
        inputs["bias"] = torch.randn(channels)
    if slots is not None:
        inputs["state"], cotangents["updated"] = torch.randn(2, batch, channels, slots)
    cu_seqlens = None if bounds is None else torch.tensor(bounds, dtype=index_dtype, device=device)
    return Case(
        functools.partial(convolve, activation=activation, cu_seqlens=cu_seqlens),
        functools.partial(oracle, activation=activation, bounds=bounds),
        inputs,
        cotangents,
    ).map(lambda tensor: tensor.to(device, dtype))
