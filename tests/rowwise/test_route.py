"""A router's choices and their weights."""

import itertools
import math

import pytest
import torch

from hub_kernels import ops

from ..harness import force_reference
from .cases import assert_close
from .decoder_cases import check, route_case
from .formulas import SCORES

FLOATS = (torch.float32, torch.bfloat16, torch.float16)

# Tokens, experts and choices. On a GPU a lane looks after every 32nd expert, and a block takes four tokens.
SIZES = [
    (1, 1, 1),
    (3, 2, 2),
    (5, 8, 2),
    (9, 31, 1),
    (4, 32, 32),
    (7, 33, 4),
    (37, 128, 8),
    (6, 385, 10),
    (5, 2048, 32),
]


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("normalize", [False, True])
def test_sizes(device, dtype, score, normalize):
    """Logits of 16 bits have many ties."""
    for sizes, biased in itertools.product(SIZES, (False, True)):
        check(route_case(device, dtype, *sizes, biased=biased, score=score, normalize=normalize, scale=2.5))


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("group_top", [1, 2])
def test_groups(device, dtype, score, group_top):
    for experts, top_k, groups, top_groups in [
        (4, 2, 2, 1),
        (15, 6, 5, 2),
        (256, 8, 8, 4),
        (96, 5, 32, 3),
        (8, 3, 4, 4),
    ]:
        options = {"score": score, "groups": groups, "top_groups": top_groups, "group_top": group_top}
        for biased in (False, True):
            check(route_case(device, dtype, 13, experts, top_k, biased=biased, **options))


def test_many_tokens(device, dtype):
    check(route_case(device, dtype, 1001, 16, 4))


def test_mixed_dtypes(device, dtype):
    for bias_dtype, weights_dtype in itertools.product(FLOATS, FLOATS):
        case = route_case(device, dtype, 9, 40, 4, biased=True, score="sigmoid")
        check(case.given(bias=case.tensors["bias"].to(bias_dtype), dtype=weights_dtype))


@pytest.mark.parametrize("score", SCORES)
def test_of_equals_the_lowest_is_chosen(device, dtype, score):
    logits = torch.zeros(3, 96, device=device, dtype=dtype)
    logits[0, ::2], logits[1, [90, 70, 38]], logits[2, 48:] = -0.0, 1, 2
    expected = [[0, 1, 2, 3], [38, 70, 90, 0], [48, 49, 50, 51]]
    assert ops.route(logits, 4, score=score)[0].tolist() == expected
    assert ops.route(logits, 4, score=score, bias=torch.ones(96, device=device))[0].tolist() == expected
    in_groups = ops.route(logits, 4, score=score, groups=4, top_groups=2)[0]
    assert in_groups.tolist() == [[0, 1, 2, 3], [38, 70, 24, 25], [48, 49, 50, 51]]


@pytest.mark.parametrize("score", SCORES)
def test_masked_experts_come_last_and_weigh_nothing(device, dtype, score):
    check_masked_experts(device, dtype, score)


@pytest.mark.parametrize("score", SCORES)
def test_so_they_do_in_the_reference(device, score, kernel, fallbacks, monkeypatch):
    force_reference(kernel, monkeypatch)
    check_masked_experts(device, torch.float32, score)


def check_masked_experts(device, dtype, score):
    case = route_case(device, dtype, 5, 40, 4, score=score)
    case.tensors["logits"][:, ::2] = case.tensors["logits"][0, 4:] = -math.inf
    results = check(case)
    assert results[0][0, 2:].tolist() == [0, 2]
    assert results[1][0, 2:].tolist() == [0, 0]


@pytest.mark.parametrize("score", SCORES)
def test_logits_decide_where_scores_are_saturated(device, dtype, score):
    logits = torch.tensor([[-400, 100, 1000, -300, 200]], device=device, dtype=dtype)
    ids, weights = ops.route(logits, 4, score=score, normalize=False)
    assert ids.tolist() == [[2, 4, 1, 3]]
    assert_close(weights, SCORES[score](logits.double()).gather(1, ids))


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("options", [{}, {"score": "sigmoid", "groups": 4, "top_groups": 2}], ids=str)
def test_ids_are_distinct_experts_whatever_the_logits(device, dtype, value, options):
    logits = route_case(device, dtype, 2, 40, 6).tensors["logits"]
    logits[0], logits[1, 7] = value, value
    for ids in ops.route(logits, 6, **options)[0].tolist():
        assert len(set(ids)) == 6 and set(ids) <= set(range(40))


def test_the_bias_has_no_gradient(device):
    logits, bias = (
        one.requires_grad_() for one in route_case(device, torch.float32, 5, 8, 2, biased=True).tensors.values()
    )
    assert not ops.route(logits.detach(), 2, bias=bias)[1].requires_grad
    ids, weights = ops.route(logits, 2, bias=bias)
    weights[:, 0].sum().backward()
    assert bias.grad is None and logits.grad.any() and not ids.requires_grad


@pytest.mark.parametrize(("experts", "top_k", "groups"), [(2049, 2, 1), (40, 33, 1), (66, 2, 33)])
def test_beyond_the_limits_the_reference_runs(device, fallbacks, experts, top_k, groups):
    check(route_case(device, torch.float32, 3, experts, top_k, groups=groups))
    assert "at most 2048 experts" in fallbacks[0]
