"""The ops of the `attention` kernel. `make ops` writes this file from that kernel's package."""

from torch import Tensor

from ._dispatch import forwarded


@forwarded("attention")
def decode_attention(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    keys: Tensor,
    values: Tensor,
    position: Tensor,
    *,
    sinks: Tensor | None = None,
    key_mask: Tensor | None = None,
    scale: float | None = None,
) -> Tensor:
    """Stores a new token's key and value in a cache, and attends to the cache. It has no gradient.

    The cache is a ring: position `p` lies in slot `p % capacity`, so a capacity of 128 is a window of 128. Slots that
    no position has reached are not read, and cost no time. A query that sees no key gives zeros.

    Args:
        q: [batch, heads, head size].
        k, v: [batch, key heads, head size], or both None if the cache has them already.
        keys, values: the cache, [batch, key heads, capacity, head size], which is updated in place. The key heads
            divide the heads.
        position: an int64 scalar on the same device, the number of tokens before the new one, padding included.
        sinks: [heads], one more score in each softmax, whose value is zero. They are not scaled.
        key_mask: bool [batch, capacity]. A slot that is False, such as padding, is not read.
        scale: of the scores. By default `head size ** -0.5`.

    Returns:
        [batch, heads, head size], in the dtype of `q` whatever autocast says.
    """


@forwarded("attention")
def sink_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None = None,
    *,
    window: int | None = None,
    scale: float | None = None,
    key_mask: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Causal attention in which each head has a sink: one more score in every softmax, whose value is zero.

    The last query is at the last key. A query that sees no key gives zeros.

    Args:
        q: [batch, heads, queries, head size].
        k, v: [batch, key heads, keys, head size]. The key heads divide the heads. `v` may have another head size.
        sinks: [heads], in any floating-point dtype. They are not scaled.
        window: how many keys a query sees at most, counting its own.
        scale: of the scores. By default `head size ** -0.5`.
        key_mask: bool [batch, keys]. No query sees a key that is False, such as padding.
        cu_seqlens: [sequences + 1], the boundaries of packed sequences, rising from 0 to `batch * queries`. There must
            be as many keys as queries.
        max_seqlen: no packed sequence is longer. On CUDA this saves time if there are many.

    Returns:
        [batch, heads, queries, v's head size], whose `transpose(1, 2)` is contiguous.
    """
