"""One call of `generate`: when its steps are replayed, and when the caller's cache gets its contents back."""

import math
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from ..calls import is_cast_by_autocast
from ..compat import CACHE_KEYWORDS
from ..plans import Forward, note_stock_call
from . import caches
from .rings import UnreplayableError
from .shelf import Shelf
from .step import Step
from .watch import Watch

# A capture costs about as much as a few eager steps. So it waits until that many have run, and at least as many remain.
_EAGER_STEPS = {"cuda": 3, "cpu": 8}
_LEAST_ROOM, _ROUND = 512, 256  # positions
_TENSORS = ("input_ids", "position_ids", "attention_mask")


class Call:
    """Gets each call of the model from the loop.

    Args:
        remaining: how many tokens are to be made at most.
        keeps_cache: whether the caller can go on from the cache.
        calls_back: whether the loop runs any of the program's code, which may change the model between two steps.
    """

    def __init__(self, model: Any, cache: Any, remaining: float, *, keeps_cache: bool, calls_back: bool) -> None:
        self._calls_back = calls_back
        self.model, self._cache, self._remaining, self._keeps_cache = model, cache, remaining, keeps_cache
        self._most_positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or math.inf
        self._patience = _EAGER_STEPS[model.device.type]
        self._calls = self._eager_steps = 0
        self._is_refused = self._was_wasted = False
        self._watch: Watch | None = None
        self._shelf: Shelf
        # While a step has the cache's contents:
        self._step: Step | None = None
        self._form: Hashable = None
        self._inputs: Hashable = None
        self._length = self._launches = 0
        self._is_ahead = False

    def forward(self, stock: Forward, inputs: dict[str, Any]) -> Any:
        if self._calls and not any(inputs.get(name) is self._cache for name in CACHE_KEYWORDS):
            return stock(self.model, **inputs)  # a logits processor's own call
        self._calls += 1
        self._remaining -= 1
        if self._calls > 1 and not self._is_refused:
            try:
                if self._is_ahead or self._launch(stock, inputs):
                    return self._outputs()
            except UnreplayableError as error:
                self._is_refused = True
                note_stock_call(self.model, str(error), "attention")
        self.reclaim()
        outputs = stock(self.model, **inputs)
        if self._calls == 1 and isinstance(outputs, dict):
            self._cache = next((outputs[name] for name in CACHE_KEYWORDS if name in outputs), None)
        return outputs

    def run_ahead(self, tokens: Tensor) -> None:
        """Launches the next step before the loop has waited to see whether there is one. A state can't take it back."""
        step = self._step
        if step is None or self._launches < 2 or self._remaining < 1 or (step.twin.states and self._keeps_cache):
            return
        if self._has_room(step) and self._length < self._most_positions and self._is_current():
            step.launch({"input_ids": tokens})
            self._is_ahead = True

    def reclaim(self) -> None:
        """Gives the cache its contents back, and puts the step away."""
        step, self._step = self._step, None
        if step is None:
            return
        step.graph.join()
        self._is_ahead = False
        caches.end_loan(self._cache)
        is_kept = self._shelf.has_room_for(step) and self._has_room(step)
        with torch.no_grad():
            step.twin.give_keys_back(self._cache, self._length, for_good=not is_kept)
            step.twin.copy_states(self._cache, back=True)
        if is_kept:
            step.graph.release()
            self._shelf.put(self._form, step)
        self._was_wasted = not is_kept and self._has_room(step) and self._launches <= 1

    def _outputs(self) -> Any:
        assert self._step is not None
        self._is_ahead = False
        self._length, self._launches = self._length + 1, self._launches + 1
        return self._step.outputs(self._cache)

    def _has_room(self, step: Step) -> bool:
        return not step.twin.rings or self._length < step.capacity

    def _is_worth_capturing(self) -> bool:
        return min(self._eager_steps + self._launches, self._remaining) >= self._patience

    def _is_current(self) -> bool:
        if self._watch is None or self.model._kernel_slot.kept.get(Shelf) is not self._shelf:
            return False
        return not self.model._kernel_slot.stale and not (self._calls_back and self._watch.has_changed())

    def _launch(self, stock: Forward, inputs: dict[str, Any]) -> bool:
        """False if this step is to run eagerly."""
        form = _form_of(inputs)
        if self._step is None and Shelf not in self.model._kernel_slot.kept and not self._is_worth_capturing():
            self._eager_steps += 1
            return False
        is_current = self._is_current()
        if self._step is not None and not (is_current and form == self._inputs and self._has_room(self._step)):
            self.reclaim()
        if not is_current:
            self._examine(inputs["input_ids"].device)
        if self._step is None and not self._borrow(stock, inputs, form):
            self._eager_steps += 1
            return False
        assert self._step is not None
        _check_mask(inputs, self._length if self._step.twin.rings else None)
        self._step.launch(inputs)
        return True

    def _examine(self, device: torch.device) -> None:
        if self._watch is not None:  # A model that changes at each token would be captured at each.
            self._eager_steps = 0
        self._watch, kept = Watch(self.model), self.model._kernel_slot.kept
        fingerprint, shelf = self._watch.fingerprint(), kept.get(Shelf)
        if shelf is None or shelf.fingerprint != fingerprint:
            kept.pop(Shelf, None)
            if reason := self._watch.obstacle(device):
                raise UnreplayableError(reason)
            shelf = kept[Shelf] = Shelf(fingerprint, device)
        self._shelf = shelf

    def _borrow(self, stock: Forward, inputs: dict[str, Any], of_inputs: Hashable) -> bool:
        cache = self._cache
        if reason := caches.obstacle_in(cache):
            raise UnreplayableError(reason)
        form, length = (of_inputs, caches.form_of(cache)), caches.length_of(cache)
        if reason := self._shelf.refusals.get(form, ""):
            raise UnreplayableError(reason)
        if self._was_wasted:
            raise UnreplayableError("its cache is large, and is used between the steps, as in beam search")
        _check_mask(inputs, length)
        _check_autocast(self.model)
        self._length, step = length or 0, self._shelf.take(form)
        is_new = step is None or not self._has_room(step)
        if is_new and not self._is_worth_capturing():
            return False
        try:
            if step is None or is_new:
                step = None  # Its memory may be needed.
                room = min(self._remaining + 1, max(_LEAST_ROOM, self._length // 4))
                step = Step(cache, inputs, math.ceil((self._length + room + 1) / _ROUND) * _ROUND)
            self._fill(step, stock if is_new else None)
        except BaseException as error:
            if step is not None:
                step.twin.give_keys_back(cache, self._length, for_good=True)
            if not isinstance(error, Exception):
                raise
            reason = _reason_for(error)
            if not isinstance(error, torch.OutOfMemoryError):
                self._shelf.refusals[form] = reason
            raise UnreplayableError(reason) from None
        self._step, self._form, self._inputs, self._launches = step, form, of_inputs, 0
        caches.lend(cache, None if length is None else lambda: self._length, self.reclaim)
        return True

    def _fill(self, step: Step, forward: Forward | None) -> None:
        """With `forward`, the step is captured too."""
        assert self._watch is not None
        if forward is None:
            step.graph.resume(self._watch.tensors)
        step.twin.take_keys(self._cache, self._length)
        if forward is not None:
            step.start_at(self._length)
            step.capture(self.model, forward)
            if self._watch.has_changed():
                raise UnreplayableError("a step changes the model's own attributes")
        step.twin.copy_states(self._cache)
        step.start_at(self._length)


def _reason_for(error: Exception) -> str:
    if isinstance(error, UnreplayableError):
        return str(error)
    if isinstance(error, torch.OutOfMemoryError):
        return "there was no memory for a graph"
    return f"a step can't be captured, as when it waits for the GPU or is random: {str(error).partition(chr(10))[0]}"


def _check_mask(inputs: dict[str, Any], length: int | None) -> None:
    mask = inputs.get("attention_mask")
    if mask is not None and (length is None or mask.shape != (len(inputs["input_ids"]), length + 1)):
        raise UnreplayableError("its attention mask does not have one value for each position of the cache")


def _check_autocast(model: Any) -> None:
    """Outside a graph, the experts keep their cast weights from one step to the next."""
    if model.device.type == "cpu" and torch.is_autocast_enabled("cpu"):
        raise UnreplayableError("on the CPU, autocast is on")
    if is_cast_by_autocast(model.device, model.dtype) and "moe" in model._kernel_slot.kernels_of_model():
        raise UnreplayableError("under autocast, a graph would cast all experts for each token")


def _form_of(inputs: dict[str, Any]) -> Hashable:
    """All that a step depends on, besides the model, the cache and the values of its tensors."""
    tokens = inputs.get("input_ids")
    if type(tokens) is not Tensor or tokens.ndim != 2 or tokens.shape[1] != 1:
        raise UnreplayableError("a step takes other than one token for each row")
    form: list[Any] = []
    for name, one in inputs.items():
        if name in _TENSORS and type(one) is Tensor and one.device == tokens.device:
            form.append(name if name == "attention_mask" else (name, one.shape, one.dtype))
        elif one is True and name.startswith("output_"):
            raise UnreplayableError(f"{name} is set")
        elif name not in CACHE_KEYWORDS:
            if not isinstance(one, bool | int | None):
                raise UnreplayableError(f"a step takes {name}")
            form.append((name, one))
    device = tokens.device.type
    autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
    return *form, autocast, torch.backends.cuda.matmul.fp32_precision, torch.are_deterministic_algorithms_enabled()
