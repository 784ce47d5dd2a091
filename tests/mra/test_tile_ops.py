"""The five stock ops against loops over tiles, and under transformers' own MRA code."""

import math

import pytest
import torch

from ..harness import among_nans, assert_same_bits, poisoned_memory
from .cases import MODES, TOLERANCE, assert_close, assert_matches, random_case


def random_operands(device, heads=2, tiles=13, rows=5, columns=3, dim=20):
    generator = torch.Generator().manual_seed(0)
    shapes = {
        "values": (heads, 32, tiles),
        "queries": (heads, rows, dim, 32),
        "keys": (heads, columns, dim, 32),
        "sparse": (heads, tiles, 32, 32),
        "by_row": (heads, rows, 32),
    }
    tensors = {name: torch.randn(shape, generator=generator).to(device) for name, shape in shapes.items()}
    # Indices repeat, and the last of several query blocks gets no tile.
    indices = torch.randint(max((rows - 1) * columns, columns, 1), (heads, tiles), generator=generator)
    return tensors, indices.to(device)


def run_ops(kernel, indices, values, queries, keys, sparse, by_row):
    rows, columns = queries.shape[1], keys.shape[1]
    maxima, by_tile = kernel.index_max(values, indices, rows, columns)
    return {
        "maxima": maxima,
        "by_tile": by_tile,
        "mm_to_sparse": kernel.mm_to_sparse(queries, keys, indices),
        "sparse_dense_mm": kernel.sparse_dense_mm(sparse, indices, keys, rows),
        "reduce_sum": kernel.reduce_sum(sparse, indices, rows, columns),
        "scatter": kernel.scatter(by_row, indices, columns),
    }


def run_oracle(indices, values, queries, keys, sparse, by_row):
    """Tiles are tied to their blocks by one-hot matrices, whose rows are zero for an index out of range."""
    rows, columns = queries.shape[1], keys.shape[1]
    pair = indices[..., None, None] == torch.arange(rows * columns, device=indices.device).view(rows, columns)
    a, b = pair.any(3).double(), pair.any(2).double()
    tile_keys = torch.einsum("ntb,nbdj->ntdj", b, keys)
    candidates = torch.where(pair.any(3).mT[:, :, None], values.detach()[:, None], -math.inf)
    maxima = torch.nn.functional.pad(candidates, (0, 1), value=-math.inf).amax(3)
    maxima = maxima.masked_fill(maxima == -math.inf, -1e5)
    return {
        "maxima": maxima.flatten(1),
        "by_tile": torch.einsum("nta,nai->nit", a, maxima),
        "mm_to_sparse": tile_keys.mT @ torch.einsum("nta,nadi->ntdi", a, queries),
        "sparse_dense_mm": torch.einsum("nta,ntdi->nadi", a, tile_keys @ sparse),
        "reduce_sum": torch.einsum("nta,ntji->nai", a, sparse),
        "scatter": torch.einsum("nta,nai->nti", a, by_row)[:, :, None].expand(sparse.shape),
    }


def with_gradients(run, tensors, dtype):
    leaves = {name: tensor.detach().to(dtype).requires_grad_() for name, tensor in tensors.items()}
    results = run(**leaves)
    assert not results["maxima"].requires_grad and not results["by_tile"].requires_grad
    outputs = [one for one in results.values() if one.requires_grad]
    weights = [torch.arange(one.numel(), device=one.device).view(one.shape) * 7 % 11 - 5 for one in outputs]
    del leaves["values"]
    grads = torch.autograd.grad(outputs, list(leaves.values()), [one.to(dtype) for one in weights])
    return {name: one.detach() for name, one in results.items()} | dict(zip(leaves, grads, strict=True))


def check_ops(kernel, tensors, indices, dtype=torch.float32):
    expected = with_gradients(lambda **leaves: run_oracle(indices, **leaves), tensors, torch.float64)
    with poisoned_memory():
        results = with_gradients(lambda **leaves: run_ops(kernel, indices, **leaves), tensors, dtype)
    for name, got in results.items():
        assert got.dtype == dtype, name
        if name in ("maxima", "by_tile", "scatter"):
            assert torch.equal(got, expected[name].clamp(min=torch.finfo(dtype).min).to(dtype)), name
        else:
            assert_close(got, expected[name], TOLERANCE[dtype], name)
    return results


@pytest.mark.parametrize(
    "sizes",
    [
        (2, 13, 5, 3, 20),
        (1, 1, 1, 1, 1),
        (3, 70, 2, 7, 64),
        (1, 301, 400, 2, 3),
        (2, 9, 3, 3, 200),
        (1, 1100, 2, 2, 33),
    ],
    ids=str,
)
def test_sizes(device, kernel, sizes):
    tensors, indices = random_operands(device, *sizes)
    assert_same_bits(check_ops(kernel, tensors, indices), check_ops(kernel, tensors, indices.int()))


def test_views(device, kernel):
    tensors, indices = random_operands(device)
    expected = run_ops(kernel, indices, **tensors)
    for layout in ({"offset": 1}, {"step": 2, "row_gap": 3}):
        views = {name: among_nans(tensor, **layout) for name, tensor in tensors.items()}
        assert_same_bits(run_ops(kernel, among_nans(indices.int(), **layout), **views), expected)


def test_16_bit_operands(device, kernel):
    tensors, indices = random_operands(device)
    for dtype in (torch.bfloat16, torch.float16):
        check_ops(kernel, {name: tensor.to(dtype) for name, tensor in tensors.items()}, indices, dtype)


def test_float64_takes_the_reference(device, kernel, fallbacks):
    check_ops(kernel, *random_operands(device), torch.float64)
    assert len({reason.partition(":")[0] for reason in fallbacks}) == 5


def test_empty_sizes(device, kernel, fallbacks):
    for sizes in ({"heads": 0}, {"tiles": 0}, {"dim": 0}, {"tiles": 0, "rows": 0}, {"tiles": 0, "columns": 0}):
        check_ops(kernel, *random_operands(device, **sizes))
    assert not fallbacks


def test_index_max_is_exact_at_any_size(device, kernel):
    values = torch.tensor([-3e7, -4e7, 5e9, 1e-5, -math.inf, 1.0, math.nan, 2.0], device=device).expand(1, 32, 8)
    indices = torch.tensor([[0, 1, 2, 4, 6, 8, 9, 8]], device=device)
    maxima, by_tile = kernel.index_max(values, indices, 6, 2)
    expected = torch.tensor([-3e7, 5e9, 1e-5, -math.inf, math.nan, -1e5], device=device)
    exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
    torch.testing.assert_close(maxima, expected.repeat_interleave(32)[None], **exactly)
    torch.testing.assert_close(by_tile, expected[indices // 2].expand(1, 32, 8), **exactly)


@pytest.mark.cpu_only
@pytest.mark.parametrize("index", [-1, 15, 2**32 + 1])
def test_index_out_of_range_is_refused(device, kernel, fallbacks, index):
    tensors, indices = random_operands(device)
    indices[1, 4] = index
    for dtype, message in ((torch.float32, f"from 0 to 14, got {index};"), (torch.float64, "expected indices from 0")):
        values, queries, keys, sparse, by_row = (tensor.to(dtype) for tensor in tensors.values())
        for op, *arguments in (
            (kernel.index_max, values, indices, 5, 3),
            (kernel.mm_to_sparse, queries, keys, indices),
            (kernel.sparse_dense_mm, sparse, indices, keys, 5),
            (kernel.reduce_sum, sparse, indices, 5, 3),
            (kernel.scatter, by_row, indices, 3),
        ):
            with pytest.raises(RuntimeError, match=message):
                op(*arguments)


@pytest.mark.gpu
def test_index_out_of_range_is_harmless(device, kernel, fallbacks):
    tensors, indices = random_operands(device)
    indices[1, :6] = torch.tensor([-1, 15, 2**32 + 1, -(2**40), 2**31 - 1, -(2**31)])
    check_ops(kernel, tensors, indices)
    assert not fallbacks
    check_ops(kernel, tensors, indices, torch.float64)


@pytest.mark.slow
@pytest.mark.gpu
def test_over_65535_heads(device, kernel):
    tensors, indices = random_operands(device, heads=3, tiles=3, rows=2, columns=2, dim=4)
    many = {name: tensor.repeat(22_000, *[1] * (tensor.dim() - 1)) for name, tensor in tensors.items()}
    results = run_ops(kernel, indices.repeat(22_000, 1), **many)
    assert_same_bits({name: one[-3:] for name, one in results.items()}, run_ops(kernel, indices, **tensors))


@pytest.mark.slow
@pytest.mark.gpu
def test_over_2_to_the_31_elements(device, kernel):
    tensors, indices = random_operands(device, heads=1, tiles=1024, rows=32, columns=32, dim=4)
    queries, keys, by_row = (tensors[name] for name in ("queries", "keys", "by_row"))

    def last_head(heads):
        many_queries, many_keys, many_rows, many = (
            one.expand(heads, *one.shape[1:]) for one in (queries, keys, by_row, indices)
        )
        sums = kernel.reduce_sum(kernel.scatter(many_rows, many, 32), many, 32, 32)
        out = kernel.sparse_dense_mm(kernel.mm_to_sparse(many_queries, many_keys, many), many, many_keys, 32)
        return {"sums": sums[-1], "out": out[-1]}

    assert_same_bits(last_head(2050), last_head(1))


def test_compile(device, kernel):
    torch.compiler.reset()
    function = torch.compile(run_ops, fullgraph=True, backend="aot_eager")
    tensors, indices = random_operands(device)
    got = with_gradients(lambda **leaves: function(kernel, indices, **leaves), tensors, torch.float32)
    assert_same_bits(got, check_ops(kernel, tensors, indices))


@pytest.fixture
def stock(kernel, monkeypatch):
    from transformers.models.mra import modeling_mra

    monkeypatch.setattr(modeling_mra, "mra_cuda_kernel", kernel)
    return modeling_mra


@pytest.mark.parametrize("mode", MODES)
def test_stock_attention_runs_on_the_five_ops(device, stock, mode):
    """Stock code leaves the gradient of its coarse row maximum in, so `full` mode differs by its 1e-6."""
    case = random_case(device, torch.float32, length=256, dim=40, num_blocks=43, approx_mode=mode)
    case = case.replace(first_n_blocks=1, diagonal_n_blocks=3)

    def attend(q, k, v, mask, *, num_blocks, approx_mode, first_n_blocks, diagonal_n_blocks):
        ones = q.new_ones(q.shape[0] * q.shape[1], q.shape[2])
        return stock.mra2_attention(q, k, v, ones, num_blocks, approx_mode, 32, first_n_blocks, diagonal_n_blocks)

    assert_matches(case, case.results(attend), case.expected())


def test_stock_model_attends_and_learns(device, stock):
    torch.manual_seed(0)
    sizes = {"hidden_size": 48, "num_attention_heads": 2, "intermediate_size": 32, "num_hidden_layers": 1}
    config = stock.MraConfig(vocab_size=50, max_position_embeddings=96, block_per_row=2, initializer_range=0.2, **sizes)
    model = stock.MraForMaskedLM(config).to(device).eval()
    ids = torch.randint(3, 49, (1, 96), device=device)
    result = model(ids, labels=ids)
    result.loss.backward()
    attention = model.mra.encoder.layer[0].attention.self
    assert all(part.weight.grad.norm() > 1e-3 for part in (attention.query, attention.key, attention.value))
    ids[0, 1:] += 1
    assert (model(ids).logits[0, 0] - result.logits[0, 0]).norm() > 1e-2
