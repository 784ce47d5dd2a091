"""The ops of the `attention` kernel. `make ops` writes this file from that kernel's package."""

from torch import Tensor

from ._dispatch import forwarded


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
