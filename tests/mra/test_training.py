"""Autocast, what is saved, and threads."""

import concurrent.futures
import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from hub_kernels import ops

from ..harness import assert_same_bits
from .cases import check, random_case


def test_autocast(device):
    for dtype in (torch.bfloat16, torch.float16):
        case = random_case(device, torch.float32, padding="right")
        case.k = case.k.to(dtype)
        with torch.autocast(device, dtype):
            results, selection = case.results(), case.selection()
        narrow = case.map(functools.partial(torch.Tensor.to, dtype=dtype))
        assert [one.dtype for one in results.values()] == [dtype, torch.float32, dtype, torch.float32]
        assert_same_bits({name: one.to(dtype) for name, one in results.items()}, narrow.results())
        assert torch.equal(selection, narrow.selection())


def test_little_is_saved_beyond_inputs_and_output(device):
    case = random_case(device, torch.bfloat16, length=1024, dim=64, num_blocks=1024)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        out = case.results()["out"]
    known = {tensor.data_ptr() for tensor in (case.q, case.k, case.v, out)}
    others = [tensor.nbytes for tensor in saved if tensor.data_ptr() not in known]
    assert len(saved) - len(others) == 4 and sum(others) < case.q.nbytes / 4


def test_one_input_needs_a_gradient(device):
    case = random_case(device, torch.float32)
    expected = case.results()
    for name in "qkv":
        leaf = getattr(case, name).requires_grad_()
        assert torch.equal(torch.autograd.grad(case(), leaf, case.grad_out)[0], expected[name])
        leaf.requires_grad_(False)


def test_checkpointing(device):
    case = random_case(device, torch.bfloat16, padding="left")
    assert_same_bits(
        case.results(functools.partial(checkpoint, ops.mra_attention, use_reentrant=False)), case.results()
    )


@pytest.mark.cpu_only
def test_same_bits_at_any_thread_count(device, kernel):
    case = random_case(device, torch.float32, heads=17, length=1100, padding="thin", first_n_blocks=1)
    indices = torch.randint(12, (3, 200), generator=torch.Generator().manual_seed(0))
    dense = torch.randn(3, 4, 9, 32, generator=torch.Generator().manual_seed(0))

    def tile_ops():
        tiles = kernel.mm_to_sparse(dense[:, :3], dense, indices)
        return {
            "product": kernel.sparse_dense_mm(tiles, indices, dense, 3),
            "sums": kernel.reduce_sum(tiles, indices, 3, 4),
        }

    expected = check(case) | tile_ops()
    for threads in (3, 16):
        torch.set_num_threads(threads)
        assert_same_bits(case.results() | tile_ops(), expected)


def test_calls_from_several_python_threads(device):
    cases = [random_case(device, torch.bfloat16, length=300, seed=seed) for seed in range(4)] * 3
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda case: case.results(), cases))
    for case, results in zip(cases, together, strict=True):
        assert_same_bits(results, case.results())
