"""One decoding step of a model, captured with inputs and a cache of its own."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...ops._loading import expected_kernels
from ..calls import native_for
from ..compat import CACHE_KEYWORDS
from ..plans import Forward
from .attention import Attention, UnreadMask
from .caches import Twin
from .graph import Graph
from .products import Products
from .recording import Recording
from .rings import UnreplayableError


@contextmanager
def capturable() -> Iterator[None]:
    """Tensors that are made here serve in any later mode. Autocast keeps no copy for a graph to rely on."""
    was_caching = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        with torch.inference_mode(False), torch.no_grad():
            yield
    finally:
        torch.set_autocast_cache_enabled(was_caching)


def capture(run: Callable[[], Any], gemm: Any, device: torch.device, trial: Any = None) -> Any:
    """Runs the step once, inside the context manager `trial`, and captures it. `gemm` is that kernel, or None."""
    products = None if gemm is None else Products(gemm.few_rows)
    with capturable(), products or nullcontext():
        with trial or nullcontext():
            run()
        if products is not None:
            products.plan()
        return (Graph if device.type == "cuda" else Recording)(run, device)


class Step:
    """Each launch takes the tokens in `inputs`, and moves the positions on. It holds no weight and no module.

    Attributes:
        capacity: how many positions it has room for.
        graph: a `Graph` or a `Recording`, once it is captured.
    """

    def __init__(self, cache: Any, inputs: dict[str, Any], capacity: int) -> None:
        tokens = inputs["input_ids"]
        self.capacity, self._device = capacity, tokens.device
        self._cache_name = next(name for name in CACHE_KEYWORDS if inputs.get(name) is cache)
        with capturable():
            self.twin = Twin(cache, capacity, self._device)
            self._inputs = {name: one.clone() if isinstance(one, Tensor) else one for name, one in inputs.items()}
            self._inputs[self._cache_name] = self.twin.cache
            if inputs.get("attention_mask") is not None:
                self._inputs["attention_mask"] = tokens.new_ones(len(tokens), capacity, dtype=torch.bool)

    def capture(self, model: Any, forward: Forward) -> None:
        """The twin must have the keys. Its states and its position are spoiled."""
        attention, gemm = self._kernels_for(model)
        rings, padding = list(self.twin.rings.values()), self._inputs.get("attention_mask")

        advances = iter((0, 1))  # In the trial the positions stay, since on the CPU a capture runs the step too.

        def run() -> Any:
            advance, before = next(advances), self.twin.snapshot()
            attending = Attention(attention, rings, padding, takes_static=model._can_compile_fullgraph)
            outputs = attending.call(partial(forward, model), **self._inputs)
            names = [name for name, one in outputs.items() if name == "logits" or one is self.twin.cache]
            if len(names) != 2 or len(outputs) > 2:
                raise UnreplayableError("a step returns more than its logits and its cache")
            if self.twin.snapshot() != before:
                raise UnreplayableError("a step replaces tensors of its cache")
            for counter in (self.twin.position if rings else None, self._inputs.get("position_ids")):
                if counter is not None:
                    counter.add_(advance)
            return type(outputs), names[-1], outputs.logits

        self.graph = capture(run, gemm, self._device, None if padding is None else UnreadMask(padding))

    def _kernels_for(self, model: Any) -> list[Any]:
        chosen = {adapter.kernel for adapter in model._kernel_slot.chosen}
        wanted = {"attention": bool(self.twin.rings), "gemm": "gemm" in chosen}
        sample = torch.empty(0, dtype=model.dtype, device=self._device)
        is_narrow = sample.element_size() == 2 or not sample.is_cuda
        names = [name for name, is_wanted in wanted.items() if is_wanted and is_narrow]
        token = expected_kernels.set(lambda: names)
        try:
            return [native_for(model, sample, name) if name in names else None for name in wanted]
        finally:
            expected_kernels.reset(token)

    def launch(self, inputs: dict[str, Any]) -> None:
        for name, one in inputs.items():
            if isinstance(one, Tensor):
                own = self._inputs[name]
                (own[:, : one.shape[1]] if name == "attention_mask" else own).copy_(one)
        self.graph.launch()

    def start_at(self, length: int) -> None:
        self.twin.position.fill_(length)
        if (padding := self._inputs.get("attention_mask")) is not None:
            padding[:, length:] = True

    def outputs(self, cache: Any) -> Any:
        """Those of the last launch, as if the model had been given this cache."""
        self.graph.join()
        kind, cache_name, logits = self.graph.result
        return kind(logits=logits.clone(), **{cache_name: cache})
