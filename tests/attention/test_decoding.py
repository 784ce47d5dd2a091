"""`decode_attention` against softmax in float64, over the tokens that a ring should hold."""

import math

import pytest
import torch

from hub_kernels import ops

from ..harness import among_nans, captured, poisoned_memory

TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 8e-3, torch.float16: 1e-3}  # of each head's norm


def history(device, dtype, batch, heads, key_heads, size, tokens):
    if (device, dtype) == ("cuda", torch.float32):
        pytest.skip("in fp32 a GPU runs the reference")
    torch.manual_seed(tokens)
    shapes = (batch, heads, size), *[(batch, key_heads, tokens, size)] * 2
    return [torch.randn(shape).to(device, dtype) for shape in shapes]


def ring_of(tokens, capacity, fill=math.nan):
    """Along axis 2. The slots that no token has reached hold `fill`."""
    ring = tokens.new_full((*tokens.shape[:2], capacity, *tokens.shape[3:]), fill)
    positions = torch.arange(max(tokens.shape[2] - capacity, 0), tokens.shape[2], device=tokens.device)
    return ring.index_copy_(2, positions % capacity, tokens[:, :, positions])


def exact(q, k, v, window, sinks=None, shown=None, scale=None):
    q, k, v = q.double().unflatten(1, (k.shape[1], -1)), k[:, :, -window:].double(), v[:, :, -window:].double()
    scores = q @ k.mT * (scale or q.shape[-1] ** -0.5)
    if shown is not None:
        scores = scores.masked_fill(~shown[:, None, None, -window:], -math.inf)
    total = scores.logsumexp(-1, True)
    if sinks is not None:
        total = total.logaddexp(sinks.double().view(q.shape[1], -1, 1))
    return ((scores - total).exp().nan_to_num() @ v).flatten(1, 2)


def assert_near(got, expected):
    assert got.shape == expected.shape
    assert ((got - expected).norm(dim=-1) <= TOLERANCES[got.dtype] * expected.norm(dim=-1)).all()


def step(q, k, v, capacity, **options):
    keys, values = (ring_of(one[:, :, :-1], capacity) for one in (k, v))
    position = torch.tensor(k.shape[2] - 1, device=q.device)
    with poisoned_memory():
        out = ops.decode_attention(q, k[:, :, -1], v[:, :, -1], keys, values, position, **options)
    for ring, tokens in ((keys, k), (values, v)):
        torch.testing.assert_close(ring, ring_of(tokens, capacity), rtol=0, atol=0, equal_nan=True)
    assert torch.equal(ops.decode_attention(q, None, None, keys, values, position, **options), out)
    return out


@pytest.mark.parametrize(
    ("batch", "heads", "key_heads", "size", "tokens", "capacity"),
    [
        (1, 1, 1, 8, 1, 1),
        (1, 32, 4, 128, 1, 512),
        (1, 32, 4, 128, 300, 512),
        (2, 6, 6, 64, 65, 65),
        (3, 12, 4, 96, 129, 131),
        (2, 19, 1, 80, 77, 1000),
        (1, 8, 2, 256, 5003, 5120),
        (2, 4, 2, 136, 333, 17),
        (2, 16, 2, 64, 1000, 128),
        (70, 8, 4, 32, 200, 256),
    ],
)
def test_shapes(device, dtype, batch, heads, key_heads, size, tokens, capacity):
    q, k, v = history(device, dtype, batch, heads, key_heads, size, tokens)
    assert_near(step(q, k, v, capacity), exact(q, k, v, capacity))


@pytest.mark.parametrize("capacity", [100, 700])
@pytest.mark.parametrize("has_sinks", [False, True])
def test_padding_is_not_read_and_a_row_without_keys_gives_zeros(device, dtype, capacity, has_sinks):
    q, k, v = history(device, dtype, 4, 6, 2, 64, 450)
    shown = torch.arange(450, device=device) >= torch.tensor([[0], [333], [449], [450]], device=device)
    shown[0] &= torch.rand(450, device=device) < 0.5
    sinks = 3 * torch.randn(6, device=device) if has_sinks else None
    expected = exact(q, k, v, capacity, sinks, shown, 0.3)
    k, v = (one.masked_fill(~shown[:, None, :, None], math.nan) for one in (k, v))
    out = step(q, k, v, capacity, sinks=sinks, key_mask=ring_of(shown[:, None], capacity, True)[:, 0], scale=0.3)
    assert_near(out, expected)
    assert not out[3].any()


def test_large_scores(device, dtype):
    q, k, v = history(device, dtype, 2, 4, 2, 64, 600)
    sinks = torch.tensor([-math.inf, -1e4, 0, 50], device=device)
    assert_near(step(30 * q, k, v, 640, sinks=sinks), exact(30 * q, k, v, 640, sinks))


def test_a_nan_stays_in_its_heads(device, dtype):
    q, k, v = history(device, dtype, 2, 4, 2, 64, 300)
    keys, values, position = ring_of(k, 512), ring_of(v, 512), torch.tensor(299, device=device)
    expected = ops.decode_attention(q, None, None, keys, values, position)
    keys[1, 0, 200, 5] = q[0, 3, 0] = expected[1, :2] = expected[0, 3] = math.nan
    got = ops.decode_attention(q, None, None, keys, values, position)
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("layout", [{"row_gap": 8}, {"offset": 1, "row_gap": 3}, {"step": 2}])
def test_views(device, dtype, layout):
    q, k, v = history(device, dtype, 2, 4, 2, 40, 150)
    keys, values = (among_nans(ring_of(one[:, :, :-1], 200), **layout) for one in (k, v))
    new = (among_nans(one, **layout) for one in (q, k[:, :, -1], v[:, :, -1]))
    assert_near(ops.decode_attention(*new, keys, values, torch.tensor(149, device=device)), exact(q, k, v, 200))
    assert torch.equal(keys[:, :, :150], k) and torch.equal(values[:, :, :150], v)


def test_a_negative_position_has_no_keys(device, dtype):
    q, k, v = history(device, dtype, 1, 2, 2, 16, 300)
    keys, values = k.clone(), v.clone()
    assert not ops.decode_attention(q, q, q, keys, values, torch.tensor(-7, device=device)).any()
    assert torch.equal(keys, k) and torch.equal(values, v)


@pytest.mark.gpu
def test_a_graph_follows_the_position(device):
    q, k, v = history(device, torch.bfloat16, 2, 8, 2, 128, 700)
    keys, values, position = ring_of(k, 768), ring_of(v, 768), torch.tensor(0, device=device)
    graph, out = captured(lambda: ops.decode_attention(q, None, None, keys, values, position))
    for tokens in (1, 17, 700):
        position.fill_(tokens - 1)
        graph.replay()
        assert_near(out, exact(q, k[:, :, :tokens], v[:, :, :tokens], 768))


@pytest.mark.gpu
@pytest.mark.slow
def test_a_cache_of_over_2_to_the_31_values(device):
    q, k, _ = history(device, torch.bfloat16, 3, 2, 1, 256, 40)
    keys = k.new_empty(3, 1, 2**22 + 8, 256)
    keys[:, :, :40] = k
    assert_near(ops.decode_attention(q, None, None, keys, keys, torch.tensor(39, device=device)), exact(q, k, k, 40))
