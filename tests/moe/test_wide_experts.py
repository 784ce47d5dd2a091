"""Experts so wide that the Hopper tier gathers ahead of its GEMMs, and orders its tiles by size."""

import pytest

from .layers import check, random_layer

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("hidden", [72, 2048 + 136])
def test_wide_experts(device, dtype, hidden, transposed):
    counts = [2101, 0, 1, 2590, 700, 1033]
    check(random_layer(device, dtype, hidden=hidden, inner=12296, counts=counts, transposed=transposed, bias=True))


def test_every_tile_size_among_many_experts(device, dtype):
    counts = [1 + 61 * expert for expert in range(37)]
    check(random_layer(device, dtype, hidden=24, inner=8200, counts=counts, top_k=4))
