"""Sizes on both sides of every tile's edge, and operands in every layout."""

import pytest
import torch

from ..harness import among_nans, change_limit
from .layers import check, random_layer

layouts = pytest.mark.parametrize("transposed", [False, True], ids=["plain", "transposed"])

# hidden and inner: each is a tile's width in one product and its depth in another.
WIDTHS = [(8, 8), (16, 56), (64, 64), (136, 72), (128, 256), (264, 200), (384, 328), (1032, 24), (24, 520)]
ROWS = {
    "decode": {"tokens": 1, "experts": 8, "top_k": 4},
    "ragged": {"counts": [1, 2, 3, 4, 0, 5, 17, 70]},
    "tall": {"counts": [530, 0, 257]},  # over 160 rows an expert, on average
}


@layouts
@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize(("hidden", "inner"), WIDTHS)
def test_widths(device, dtype, hidden, inner, rows, transposed):
    check(random_layer(device, dtype, hidden=hidden, inner=inner, transposed=transposed, **ROWS[rows]))


@layouts
@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize(("hidden", "inner"), [(4096, 40), (40, 4096)])
def test_long_sums(device, hidden, inner, rows, transposed):
    check(random_layer(device, torch.bfloat16, hidden=hidden, inner=inner, transposed=transposed, **ROWS[rows]))


@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize(
    "options", [{"interleaved": True, "transposed": True}, {"gated": False}, {"activation": "gelu"}], ids=str
)
def test_other_gates_over_several_tiles(device, dtype, options, rows):
    check(random_layer(device, dtype, hidden=136, inner=584, bias=True, **options, **ROWS[rows]))


# Decoding takes 8 tokens here: at width 1, one token's gradient is a single sum, which may cancel by chance.
@layouts
@pytest.mark.parametrize("rows", [{"tokens": 8, "experts": 64, "top_k": 4}, ROWS["ragged"]], ids=["decode", "ragged"])
@pytest.mark.parametrize(("hidden", "inner"), [(36, 21), (3, 5), (1, 33), (33, 1), (131, 67), (515, 9)])
def test_odd_widths(device, dtype, hidden, inner, rows, transposed):
    options = {"bias": True, "transposed": transposed, "interleaved": transposed}
    layer = random_layer(device, dtype, hidden=hidden, inner=inner, **options, **rows)
    layer.tensors = {name: among_nans(tensor, offset=1) for name, tensor in layer.tensors.items()}
    check(layer)


@pytest.mark.parametrize("options", [{}, {"interleaved": True}, {"gated": False}], ids=str)
@pytest.mark.parametrize("own_gate", [False, True])
def test_padding_is_invisible(device, dtype, kernel, monkeypatch, options, own_gate):
    change_limit(kernel, monkeypatch, kernel.native, "WIDTH_STEP", 8)  # as on CUDA
    activation = (lambda pre: pre[:, -21:] + pre[:, :1]) if own_gate else "gelu"
    check(random_layer(device, dtype, hidden=36, inner=21, bias=True, activation=activation, **options))


@pytest.mark.parametrize("rows", range(16, 161, 16))
def test_equal_experts(device, dtype, rows):
    check(random_layer(device, dtype, hidden=136, inner=72, counts=[rows] * 3))


@layouts
@pytest.mark.parametrize(
    "counts",
    [
        list(range(36)),
        list(range(15, 180, 16)),
        list(range(17, 180, 16)),
        list(range(161, 340, 16)),
        [3000, 1, 0, 159, 161, 255, 256, 257, 1025],
        [3000, *[1, 0, 7] * 10],
    ],
    ids=["small", "below 16n", "above 16n", "tall", "tall and skewed", "one busy"],
)
def test_ragged_experts(device, dtype, counts, transposed):
    check(random_layer(device, dtype, hidden=72, inner=40, transposed=transposed, counts=counts, top_k=3))


@layouts
@pytest.mark.parametrize(
    ("tokens", "top_k"), [(1, 1), (1, 8), (2, 8), (3, 5), (4, 8), (5, 8), (16, 2), (33, 1), (1, 40)]
)
def test_around_the_decode_limit(device, dtype, tokens, top_k, transposed):
    sizes = {"tokens": tokens, "top_k": top_k, "experts": 64, "hidden": 72, "inner": 40}
    check(random_layer(device, dtype, transposed=transposed, **sizes))


@layouts
@pytest.mark.parametrize("rows", ["decode", "ragged"])
@pytest.mark.parametrize("view", [{"offset": 1}, {"offset": 8, "row_gap": 8}, {"row_gap": 3}, {"step": 2}], ids=str)
def test_views(device, dtype, view, rows, transposed):
    layer = random_layer(device, dtype, bias=True, transposed=transposed, **ROWS[rows])
    layer.tensors = {name: among_nans(tensor, **view) for name, tensor in layer.tensors.items()}
    layer.ids, layer.grad_out = among_nans(layer.ids, **view), among_nans(layer.grad_out, **view)
    check(layer)


def test_column_major_and_broadcast_operands(device, dtype):
    layer = random_layer(device, dtype)
    tensors = layer.tensors
    tensors["hidden"] = tensors["hidden"].T.contiguous().T
    tensors["up_proj"] = tensors["up_proj"].transpose(0, 1).contiguous().transpose(0, 1)
    tensors["down_proj"] = tensors["down_proj"][:1].expand(5, -1, -1)
    tensors["top_k_weights"] = tensors["top_k_weights"][:1].expand(24, -1)
    layer.grad_out = layer.grad_out[:1, :1].expand(24, 40)
    check(layer)


@pytest.mark.parametrize("name", ["up_proj", "down_proj"])
def test_only_one_weight_transposed(device, dtype, name):
    layer = random_layer(device, dtype, hidden=48, inner=24)
    layer.tensors[name] = layer.tensors[name].mT.contiguous().mT
    assert check(layer)[name].stride() == layer.tensors[name].stride()


@pytest.mark.gpu
@layouts
@pytest.mark.parametrize("tokens", [1, 16, 256, 2048])
def test_real_width(device, dtype, tokens, transposed):
    """Enough tiles that each block of a persistent kernel takes several."""
    sizes = {"tokens": tokens, "hidden": 1024, "inner": 512, "experts": 16, "top_k": 8}
    check(random_layer(device, dtype, transposed=transposed, **sizes))
