"""RoPE in each pairing and layout, with and without the norms of q and k."""

import itertools

import pytest
import torch

from hub_kernels import ops

from .cases import assert_close
from .decoder_cases import check, normal, rope_case, upstream_of

PAIRINGS = ("split", "adjacent", "adjacent_to_split")
FLOATS = (torch.float32, torch.bfloat16, torch.float16)

# A head's size and its turned part. Multiples of 16 move as vectors, and up to 256 features take their norm along.
FUSED = [(16, 16), (48, 48), (64, 64), (80, 32), (96, 16), (128, 128), (192, 64), (256, 256), (256, 64)]
OTHERS = [(2, 2), (6, 4), (24, 24), (64, 24), (72, 32), (130, 130), (272, 272), (512, 128), (1040, 1040)]

THROUGH_NORM = ("q", "k", "q_weight", "k_weight")  # their gradients are rounded between the turn and the norm


@pytest.mark.parametrize("pairing", PAIRINGS)
def test_sizes_and_tables(device, dtype, pairing):
    for width, turned in (*FUSED, *OTHERS):
        for table in ((2, 3, turned), (1, 3, turned // 2)):
            check(rope_case(device, dtype, width, table=table, pairing=pairing, rotary_dim=turned))


@pytest.mark.parametrize("pairing", PAIRINGS)
def test_sizes_with_norms(device, dtype, pairing):
    for width, turned in (*FUSED, *OTHERS):
        case = rope_case(device, dtype, width, normed=True, pairing=pairing, rotary_dim=turned)
        check(case, coarse=THROUGH_NORM if (width, turned) in FUSED else (0, 1, *THROUGH_NORM))


@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize("head_axis", [1, 2])
def test_numbers_of_heads_and_tokens(device, dtype, head_axis, normed):
    """A GPU thread takes four heads."""
    on_gpu = [((32, 4), 2, 1031)] if device == "cuda" else []
    for heads, batch, tokens in [((1,), 1, 1), ((1, 1), 3, 1), ((4, 9), 1, 7), ((7,), 2, 33), ((16, 4), 3, 5), *on_gpu]:
        case = rope_case(device, dtype, 32, heads=heads, batch=batch, tokens=tokens, head_axis=head_axis, normed=normed)
        results = check(case, coarse=THROUGH_NORM * normed)
        assert results[0].transpose(head_axis, 2).is_contiguous()


@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize("width", [20, 32])
def test_layouts_of_heads(device, dtype, width, normed):
    case = rope_case(device, dtype, width, normed=normed)
    q, k, cos = (case.tensors[name] for name in ("q", "k", "cos"))
    both = torch.cat([q.transpose(1, 2), k.transpose(1, 2)], 2).transpose(1, 2)
    wider = torch.cat([torch.full_like(q, torch.nan), q], -1)
    coarse = (*THROUGH_NORM, *((0, 1) if width == 20 else ())) * normed
    for views in (
        {"q": q.contiguous(), "k": k.contiguous()},
        {"q": both[:, :5], "k": both[:, 5:]},  # as from one projection
        {"q": wider[..., width:], "k": k[:, :1].expand(k.shape), "cos": cos[:1].expand(cos.shape)},
    ):
        check(case.given(**views), coarse=coarse)


def test_weights_that_are_absent_offset_or_frozen(device, dtype):
    for width, coarse in ((32, THROUGH_NORM), (20, (0, 1, *THROUGH_NORM))):
        case = rope_case(device, dtype, width, normed=True)
        check(case.given(q_weight=None, k_weight=None), coarse=coarse)
        check(case.given(q_weight=None, k_weight=case.tensors["k_weight"] - 1, weight_offset=1.0), coarse=coarse)
        for frozen in (("q_weight",), ("q_weight", "k_weight"), ("q", "k")):
            check(case.but(frozen=(*case.frozen, *frozen)), coarse=coarse)


def test_mixed_dtypes(device, dtype):
    for width, table_dtype, weight_dtype in itertools.product((20, 32), FLOATS, FLOATS):
        case = rope_case(device, dtype, width, normed=True, table=(2, 3, width // (1 + (weight_dtype == dtype))))
        dtypes = {"cos": table_dtype, "sin": table_dtype, "q_weight": weight_dtype}
        case = case.given(**{name: case.tensors[name].to(to) for name, to in dtypes.items()})
        check(case, coarse=THROUGH_NORM if width == 32 else (0, 1, *THROUGH_NORM))


@pytest.mark.parametrize("pairing", PAIRINGS)
@pytest.mark.parametrize("normed", [False, True])
def test_learned_tables(device, dtype, pairing, normed):
    for table, heads, head_axis in (((2, 3, 16), (5, 2), 1), ((1, 3, 8), (3,), 2)):
        options = {"pairing": pairing, "rotary_dim": 16, "head_axis": head_axis}
        case = rope_case(device, dtype, 32, table=table, heads=heads, normed=normed, **options)
        check(case.but(frozen=()), coarse=THROUGH_NORM * normed)


@pytest.mark.parametrize("used", [0, 1])
def test_only_one_result_is_used(device, used):
    case = rope_case(device, torch.float32, 32, normed=True)
    check(case.but(upstream=lambda result, place: upstream_of(result, place) if place == used else None))


def test_it_is_a_complex_product(device):
    q, angles = normal((2, 3, 5, 32), device, torch.float32, 0), normal((1, 5, 16), device, torch.float32, 1, 3)
    got, nothing = ops.rope(q, None, angles.cos(), angles.sin(), pairing="adjacent")
    turned = torch.view_as_complex(q.double().view(2, 3, 5, 16, 2)) * torch.complex(angles.cos(), angles.sin())
    assert_close(got, torch.view_as_real(turned).flatten(-2), floor=1)
    assert nothing is None


def test_heads_of_an_odd_size_take_the_reference(device, fallbacks):
    check(rope_case(device, torch.float32, 7, rotary_dim=4))
    assert "even size" in fallbacks[0]
