"""Linear layers on a few rows, against float64."""

import pytest
import torch
import torch.nn.functional as F

from ..harness import among_nans, poisoned_memory


@pytest.mark.parametrize("rows", [1, 3, "most"])
@pytest.mark.parametrize(
    ("depth", "outputs"),
    [(8, [1]), (264, [7, 9, 33]), (2048, [1024, 128, 128]), (2880, [32]), (14336, [67]), (136, [20011, 5])],
)
def test_layers_that_share_an_input(kernel, device, dtype, rows, depth, outputs):
    if (device, dtype) == ("cpu", torch.float16):
        pytest.skip("the CPU leaves float16 to torch")
    rows = kernel.few_rows.MOST_ROWS if rows == "most" else rows
    torch.manual_seed(depth)
    x = among_nans(torch.randn(rows, 1, depth, device=device, dtype=dtype), offset=rows - 1, row_gap=rows - 1)
    weights = [among_nans(torch.randn(count, depth, device=device, dtype=dtype) * depth**-0.5) for count in outputs]
    layers = [
        (one, None if index == 1 else among_nans(one[:, 0] * depth**0.5, offset=1)) for index, one in enumerate(weights)
    ]
    assert all(kernel.few_rows.takes(x, *layer) for layer in layers)
    with poisoned_memory():
        results = kernel.few_rows.linears(x, layers)
    for got, (weight, bias) in zip(results, layers, strict=True):
        expected = F.linear(x.double(), weight.double(), None if bias is None else bias.double())
        torch.testing.assert_close(got.double(), expected, rtol=torch.finfo(dtype).eps / 2, atol=5e-5)
        assert got.is_contiguous()


@pytest.mark.gpu
def test_a_weight_that_the_kernel_before_writes(kernel, device):
    x, factor = torch.ones(1, 2048, device=device, dtype=torch.bfloat16), torch.tensor(2.0, device=device)
    weight = torch.ones(4096, 2048, device=device, dtype=torch.bfloat16)
    results = []
    for _ in range(8):
        kernel.native.rescale(weight, factor)
        results += kernel.few_rows.linears(x, [(weight, None)])
    assert all((out == 2048 * 2 ** (step + 1)).all() for step, out in enumerate(results))


@pytest.mark.gpu
def test_what_it_leaves_to_torch(kernel, device):
    x, weight = torch.ones(2, 16, device=device).half(), torch.ones(4, 16, device=device).half()
    for operands in (
        (x.repeat(5, 1), weight, None),
        (x[:, :12], weight[:, :12].contiguous(), None),
        (x.float(), weight.float(), None),
        (x, weight.T.contiguous().T, None),
        (x, among_nans(weight, offset=1), None),
        (x, weight, weight[:, 0].float()),
    ):
        assert not kernel.few_rows.takes(*operands)
    with pytest.raises(RuntimeError, match="expected x with at most 8 rows"):
        kernel.few_rows.linears(x.repeat(5, 1), [(weight, None)])
    with pytest.raises(RuntimeError, match="expected weight of shape"):
        kernel.few_rows.linears(x, [(weight, None), (weight[:, :8], None)])
