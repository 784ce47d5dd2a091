"""The selective scan as its definition has it: token by token, with two terms, and each packed sequence alone."""

import itertools
import math

import torch
import torch.nn.functional as F


def rotated(vectors, phase, pairing):
    """vectors [B, R, H, N], phase [B, H, K]"""
    pairs = torch.arange(phase.shape[-1], device=phase.device)
    e, f = (pairs, pairs + vectors.shape[-1] // 2) if pairing == "split" else (2 * pairs, 2 * pairs + 1)
    first, second, cos, sin = vectors[..., e], vectors[..., f], phase.cos()[:, None], phase.sin()[:, None]
    return vectors.index_copy(-1, e, first * cos - second * sin).index_copy(-1, f, first * sin + second * cos)


def sequence(tokens, weights, carried, pairing):
    """tokens: each [B, T, ...]; weights: each [R, H, ...]"""
    phase, state, k_prev, x_prev = carried
    heads, outputs = x_prev.shape[1], []
    for values in zip(*(tensor.unbind(1) for tensor in tokens.values()), strict=True):
        token = dict(zip(tokens, values, strict=True))
        x, dt = token["x"], token["dt"][..., None]
        if "omega" in token:
            phase = (phase + math.pi * token["omega"].tanh() * dt) % (2 * math.pi)
        b, c = (token[name].repeat_interleave(heads // token[name].shape[2], 2) for name in "bc")
        k, q = rotated(b + weights["b_bias"], phase, pairing), rotated(c + weights["c_bias"], phase, pairing)
        v, v_prev = weights["w_x"] * x[:, None], weights["w_x"] * x_prev[:, None]
        alpha = token["log_decay"].exp()[..., None, None]
        share = token["trap"].sigmoid()[..., None, None] if "trap" in token else 1
        state = (
            alpha * state
            + (1 - share) * dt[..., None] * alpha * (v_prev[..., None] * k_prev[..., None, :]).sum(1)
            + share * dt[..., None] * (v[..., None] * k[..., None, :]).sum(1)
        )
        o = (state[:, None] * q[..., None, :]).sum(-1) + weights["skip"] * v
        if "norm_w" in weights:
            o = F.rms_norm(o, o.shape[-1:], eps=1e-5) * weights["norm_w"]
        if "z" in token:
            o = o * F.silu(weights["w_z"] * token["z"][:, None])
        outputs.append((weights["w_o"] * o).sum(1))
        k_prev, x_prev = k, x
    return torch.stack(outputs, 1), (phase, state, k_prev, x_prev)


def mimo_scan(*, pairing="split", state=None, cu_seqlens=None, return_state=False, **tensors):
    x, (rank, _, states) = tensors["x"], tensors["b"].shape[2:]
    batch, length, heads, width = x.shape
    angles = tensors["omega"].shape[-1] if "omega" in tensors else 0
    shapes = [(heads, angles), (heads, width, states), (rank, heads, states), (heads, width)]
    zeros = [x.new_zeros(batch, *shape) for shape in shapes]
    state = [zero if part is None else part for part, zero in zip(state or zeros, zeros, strict=True)]

    one = x.new_ones(rank, heads, width)
    weights = {"b_bias": 0, "c_bias": 0, "w_x": one, "w_z": one, "w_o": one}
    weights |= {name: tensors.pop(name).transpose(0, 1) for name in list(weights) if name in tensors}
    weights["skip"] = tensors.pop("skip")[:, None] if "skip" in tensors else 0
    if "norm_w" in tensors:
        weights["norm_w"] = tensors.pop("norm_w")

    if cu_seqlens is None:
        y, state = sequence(tensors, weights, state, pairing)
    else:
        rows, lasts = [], []
        for row, bounds in enumerate(cu_seqlens.view(batch, -1).tolist()):
            pieces, last = [], [part[row, None] for part in state]
            for begin, end in itertools.pairwise(sorted(set(bounds))):
                tokens = {name: tensor[row, None, begin:end] for name, tensor in tensors.items()}
                piece, last = sequence(tokens, weights, [zero[:1] for zero in zeros] if begin else last, pairing)
                pieces.append(piece)
            rows.append(torch.cat([*pieces, x.new_zeros(1, length - bounds[-1], heads, width)], 1))
            lasts.append(last)
        y, state = torch.cat(rows), [torch.cat(parts) for parts in zip(*lasts, strict=True)]
    return (y, state) if return_state else y
