"""Who may attend to whom, from a model's mask and its marks of packing.

MRA can do one thing: the tokens of a sequence all see each other, and nothing else. So every input is read as "sequence
numbers", an int32 [batch, length] with 0 for padding and one positive number for each sequence of a row, or is refused.
Where a row has one sequence, a bool stands for them.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...packing import BOUNDS, find_packing, is_readable, require

FIRST_POSITION = 2  # the row of the position table at which an MRA model starts
MARKS = frozenset({"seq_idx", *BOUNDS, "cu_seq_lens_k", "is_causal"})
_HIDING = -100  # an additive mask hides a position with this or less


def sequences_of(mask: Tensor | None, positions: Tensor | None, inputs: Tensor) -> Tensor:
    """The sequence numbers for ids, embeddings or hidden states. A square mask overrules the positions."""
    batch, length = inputs.shape[:2]
    if mask is None:
        tokens = torch.ones(batch, length, dtype=torch.bool, device=inputs.device)
    elif mask.shape in ((batch, length), (batch, 1, 1, length), (batch, 1, length)):
        tokens = visible(mask).to(inputs.device).reshape(batch, length)
    elif mask.shape in ((batch, 1, length, length), (batch, length, length)):
        square = mask.reshape(batch, length, length)
        if square.stride(1) == 0:  # one row, expanded
            return visible(square[:, 0]).to(inputs.device)
        return _of_square(visible(square).to(inputs.device))
    else:
        raise ValueError(
            f"expected attention_mask of shape [{batch}, {length}] like the input, got {list(mask.shape)}; "
            "pass the tokenizer's mask, with 1 for a token and 0 for padding"
        )
    return tokens if positions is None else _of_positions(positions.to(inputs.device).expand(batch, length), tokens)


def visible(mask: Tensor) -> Tensor:
    """A mask of ones and zeros, or an additive one, as a bool."""
    if mask.dtype == torch.bool:
        return mask
    zero, hidden = mask == 0, (mask <= _HIDING if mask.dtype.is_signed else torch.zeros_like(mask, dtype=torch.bool))
    additive = (zero | hidden).all()
    require(
        additive | (zero | (mask == 1)).all(),
        "expected an attention_mask of 1 and 0, or an additive one of 0 and -100 or less, got other values; "
        "MRA adds no bias to its logits, so mark only tokens and padding, and packed sequences by position_ids",
    )
    # Float zeros alone are an additive mask without padding, and integer zeros a tokenizer's mask without tokens.
    return zero == (additive if mask.is_floating_point() else hidden.any())


def marked_positions(marks: Mapping[str, Any], mask: Tensor | None, positions: Tensor | None, inputs: Tensor) -> Any:
    """`position_ids` that restart where the keyword arguments of `MARKS` say that a sequence starts."""
    if marks.get("is_causal"):
        raise ValueError("expected is_causal=False, got True; MRA attends in both directions, so use a causal model")
    for name in sorted(MARKS - {"is_causal"}):
        if marks.get(name) is None:
            continue
        mark, tokens = torch.as_tensor(marks[name]), sequences_of(mask, None, inputs).bool()
        mark = mark.flatten(0, 1) if mark.dim() == 3 else mark  # as multiple choice does with its inputs
        packing = find_packing({"cu_seq_lens_q" if name == "cu_seq_lens_k" else name: mark}, inputs, tokens)
        if packing is None:
            continue
        if positions is None:
            positions = packing.positions() + FIRST_POSITION
        require(
            packing.starts == _rises(sequences_of(mask, positions, inputs).int()) & (tokens.cumsum(1) > 1),
            f"expected {name} to mark the same sequences as position_ids and attention_mask, got others; pass one mark",
        )
    return positions


def is_packed(numbers: Tensor) -> bool:
    """Whether any row has several sequences. Their lengths decide shapes, which a graph can't follow."""
    several = (_rises(numbers).sum(1) > 1).any() | ((numbers > 0) & (numbers < numbers.cummax(1).values)).any()
    if is_readable(numbers):
        return bool(several)
    require(
        ~several,
        "expected one sequence a row under torch.compile or in a CUDA graph, got packed sequences; "
        "pad them instead, or run the model eagerly",
    )
    return False


def _of_square(seen: Tensor) -> Tensor:
    """From a bool [batch, queries, keys]. A token sees itself; the rows of padding may be masked or not."""
    tokens = seen.diagonal(dim1=1, dim2=2)
    numbers = torch.where(tokens, seen.to(torch.uint8).argmax(2).int() + 1, 0)  # by the first token that each sees
    wrong = torch.where(tokens[:, :, None], seen != (numbers[:, :, None] == numbers[:, None]), seen & ~tokens[:, None])
    require(
        ~wrong,
        "expected an attention_mask of padding, or of sequences whose tokens all see each other, got a causal, "
        "windowed or other pattern; MRA averages over blocks of tokens and can't follow it, so use a dense model",
    )
    return numbers if is_packed(numbers) else tokens


def _of_positions(positions: Tensor, tokens: Tensor) -> Tensor:
    packing = find_packing({"position_ids": positions}, tokens, tokens)
    if packing is None or not is_packed(numbers := torch.where(tokens, packing.numbers() + 1, 0)):
        return tokens
    require(
        ~packing.starts | (positions == FIRST_POSITION),
        "expected the position_ids of each packed sequence to start at 2, as they do for a sequence alone, got a step "
        "back to another; give DataCollatorWithFlattening position_ids_start=2, or pass a [batch, length, length] mask",
    )
    return numbers


def _rises(numbers: Tensor) -> Tensor:
    """Where a number is above all before it."""
    highest = numbers.cummax(1).values
    return highest.diff(dim=1, prepend=torch.zeros_like(highest[:, :1])) > 0
