"""Ids that are skipped, repeated or very many, and experts and batches that are empty."""

import math

import pytest
import torch

from ..harness import assert_same_bits
from .layers import check, random_layer

sizes = pytest.mark.parametrize("tokens", [2, 40], ids=["decode", "batch"])


@sizes
@pytest.mark.parametrize("bad_id", [-1, 16, 10**6, 2**31, 2**32 + 1, -(2**32) + 1, 2**63 - 1, -(2**63)])
def test_ids_out_of_range_add_nothing(device, dtype, bad_id, tokens):
    layer = random_layer(device, dtype, tokens=tokens, experts=16, top_k=4, bias=True)
    layer.ids[:, 1] = bad_id
    layer.ids[-1] = bad_id
    layer.tensors["top_k_weights"][layer.ids == bad_id] = math.nan
    assert not check(layer)["top_k_weights"][layer.ids == bad_id].any()


@sizes
def test_every_id_out_of_range(device, dtype, tokens):
    layer = random_layer(device, dtype, experts=16, ids=torch.full((tokens, 2), 16), bias=True)
    assert not any(result.any() for result in check(layer).values())


def test_half_the_slots_on_another_rank_over_several_steps(device, dtype):
    for step in range(3):
        ids = torch.randint(8, (50, 4), generator=torch.Generator().manual_seed(step)).clamp(max=4)
        check(random_layer(device, dtype, experts=4, ids=ids, seed=step))


@sizes
def test_one_expert_chosen_several_times_by_a_token(device, dtype, tokens):
    layer = random_layer(device, dtype, tokens=tokens, experts=16, top_k=4, bias=True)
    layer.ids[:, 2] = layer.ids[:, 0]
    layer.ids[0] = 3
    check(layer)


def test_empty_experts_get_gradients_of_exactly_zero(device, dtype):
    results = check(random_layer(device, dtype, counts=[5, 0, 37, 0, 1], bias=True))
    for name in ("up_proj", "down_proj", "up_bias", "down_bias"):
        assert [bool(grad.any()) for grad in results[name]] == [True, False, True, False, True]


@pytest.mark.parametrize("activation", ["silu", "gelu"])  # Hopper fuses the backward of the first
@pytest.mark.parametrize("tokens", [2, 40, 900], ids=["decode", "batch", "tall"])
def test_unused_experts_and_tokens_are_not_read_into_the_result(device, dtype, tokens, activation):
    layer = random_layer(device, dtype, tokens=tokens, experts=16, top_k=3, activation=activation)
    layer.ids |= 1
    layer.ids[0] = -1
    clean = {"inference": layer(), **layer.results()}
    for name in ("up_proj", "down_proj"):
        layer.tensors[name][::2] = math.nan
    layer.tensors["hidden"][0] = layer.grad_out[0] = math.nan
    assert_same_bits({"inference": layer(), **layer.results()}, clean)


@pytest.mark.parametrize("activation", ["silu", "gelu"])
def test_a_score_of_zero_has_a_gradient(device, dtype, activation):
    layer = random_layer(device, dtype, inner=328, counts=[300, 0, 141, 9], activation=activation)
    layer.tensors["top_k_weights"][:, 0] = 0
    assert check(layer)["top_k_weights"][:, 0].any()


@pytest.mark.parametrize("shape", [(0, 2), (3, 0)], ids=["no tokens", "no choices"])
def test_no_slots(device, dtype, fallbacks, shape):
    results = check(random_layer(device, dtype, ids=torch.zeros(shape, dtype=torch.int64), bias=True))
    assert results["out"].shape == (shape[0], 40)
    assert not fallbacks


@pytest.mark.parametrize("id_dtype", [torch.int32, torch.int16, torch.int8, torch.uint8], ids=str)
def test_narrow_ids(device, id_dtype):
    layer = random_layer(device, torch.bfloat16)
    expected = layer.results()
    layer.ids = layer.ids.to(id_dtype)
    assert_same_bits(layer.results(), expected)


@sizes
@pytest.mark.parametrize("score_dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16], ids=str)
def test_scores_in_another_dtype(device, score_dtype, tokens):
    layer = random_layer(device, torch.bfloat16, tokens=tokens, experts=16, top_k=4, bias=True)
    layer.tensors["top_k_weights"] = layer.tensors["top_k_weights"].to(score_dtype)
    assert check(layer)["top_k_weights"].dtype == score_dtype


@pytest.mark.parametrize(
    ("tokens", "top_k", "experts"), [(1, 8, 2048), (40, 8, 2048), (1000, 3, 33), (8200, 8, 512), (70_000, 1, 2)]
)
def test_many_slots_and_experts(device, tokens, top_k, experts):
    ids = torch.randint(experts, (tokens, top_k), generator=torch.Generator().manual_seed(0))
    ids[-1, -1] = experts - 1
    check(random_layer(device, torch.bfloat16, hidden=16, inner=8, experts=experts, ids=ids))


def test_more_experts_than_cuda_takes(device, fallbacks):
    check(random_layer(device, torch.bfloat16, hidden=16, inner=8, experts=2049))
    assert bool(fallbacks) == (device == "cuda")
    assert all("at most 2048 experts" in reason for reason in fallbacks)


@pytest.mark.parametrize(
    ("tokens", "top_k", "experts"),
    [(1, 1, 1), (7, 3, 5), (1025, 1, 31), (300, 8, 2048), (9000, 8, 256), (9000, 8, 2048)],
)
def test_route_is_a_stable_sort(device, kernel, tokens, top_k, experts):
    ids = torch.randint(-1, experts + 1, (tokens, top_k), generator=torch.Generator().manual_seed(1))
    offsets, row_slot, slot_row = (part.cpu().long() for part in kernel._ops.ops.route(ids.to(device), experts))

    align = 16 if device == "cuda" else 1
    expected_offsets, expected_slots = [0], []
    for expert in range(experts):
        slots = torch.where(ids.flatten() == expert)[0].tolist()
        expected_slots += slots + [-1] * (-len(slots) % align)
        expected_offsets.append(len(expected_slots))
    assert offsets.tolist() == expected_offsets
    assert row_slot.tolist() == expected_slots + [-1] * (len(row_slot) - len(expected_slots))
    chosen = (ids >= 0) & (ids < experts)
    assert torch.equal(row_slot[slot_row[chosen]], torch.where(chosen.flatten())[0])
    assert (slot_row[~chosen] == -1).all()
