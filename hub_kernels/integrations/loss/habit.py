"""Tells whether a program reads a head's logits after every call. Putting them off would then cost a second product."""

from collections import deque
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
from torch import nn

CALLS_SEEN, CALLS_TRUSTED = 2, 32


@dataclass
class Call:
    tokens: int
    was_read: bool = False


class _Habit:
    def __init__(self) -> None:
        self.calls: deque[Call] = deque(maxlen=CALLS_SEEN)  # the last whose logits were put off
        self.trusted = 0  # calls since then

    def next_call(self, tokens: int) -> Call | None:
        read = [call.tokens for call in tuple(self.calls) if call.was_read]
        # Far larger logits than were read might not fit.
        if len(read) == CALLS_SEEN and tokens <= 2 * max(read) and self.trusted < CALLS_TRUSTED:
            self.trusted += 1
            return None
        self.trusted = 0
        self.calls.append(call := Call(tokens))
        return call


_habits: WeakKeyDictionary[nn.Module, tuple[_Habit, _Habit]] = WeakKeyDictionary()


def next_call(head: nn.Module, tokens: int) -> Call | None:
    """None if the logits will probably be read. Training and evaluation each have a habit of their own."""
    # The two paths round differently and save other tensors, so a call that must be repeatable takes no history.
    if torch.are_deterministic_algorithms_enabled() or torch._C._autograd._top_saved_tensors_default_hooks(True):
        return Call(tokens)
    if head not in _habits:
        _habits[head] = _Habit(), _Habit()
    return _habits[head][torch.is_grad_enabled()].next_call(tokens)
