"""Blocks of positions, and selections of their pairs as the native ops store them."""

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK = 32  # kBlock in mra.h
MAX_BLOCKS = 8192  # kMaxBlocks
_WORD = 32


def count_blocks(length: int) -> int:
    return (length + BLOCK - 1) // BLOCK


def count_words(blocks: int) -> int:
    return (blocks + _WORD - 1) // _WORD


def pack(selection: Tensor) -> Tensor:
    """bool [..., blocks] -> int32 [..., words], lowest bit first."""
    blocks = selection.shape[-1]
    words = count_words(blocks)
    bits = F.pad(selection, (0, words * _WORD - blocks)).unflatten(-1, (words, _WORD))
    return (bits.int() << _places(bits)).sum(-1, dtype=torch.int32)


def unpack(words: Tensor) -> Tensor:
    """int32 [..., blocks, words] -> bool [..., blocks, blocks]."""
    return _bits(words, words.shape[-2])


def unpack_tokens(words: Tensor, length: int) -> Tensor:
    """int32 [batch, blocks], a bit for each position -> bool [batch, length]."""
    return _bits(words, length)


def _bits(words: Tensor, count: int) -> Tensor:
    return ((words[..., None] >> _places(words)) & 1).flatten(-2)[..., :count] != 0


def _places(like: Tensor) -> Tensor:
    return torch.arange(_WORD, dtype=torch.int32, device=like.device)
