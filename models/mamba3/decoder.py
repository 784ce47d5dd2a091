"""Decoding under a CUDA graph."""

import logging
import operator
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from hub_kernels.integrations.calls import native_for
from hub_kernels.integrations.generation.graph import Graph, obstacle_to_graphs
from hub_kernels.integrations.generation.step import capturable, capture
from hub_kernels.integrations.generation.watch import Watch
from hub_kernels.plain import is_hooked

from .._checks import check_sizes
from .cache import CACHE_NAME, Mamba3Cache, Mamba3CacheLayer
from .model import Mamba3ForCausalLM
from .run import Run, current_run

# All runs of this many layers share one compiled function, so the time to compile doesn't grow with the depth.
_LAYERS_A_CALL = 4

_log = logging.getLogger(__name__)


def _run_layers(layers: list[nn.Module], caches: list[Mamba3CacheLayer], hidden: Tensor) -> Tensor:
    for layer, cache in zip(layers, caches, strict=True):
        hidden = layer(hidden, cache=cache)
    return hidden


def _has_inner_hooks(model: nn.Module) -> bool:
    """The model's own hooks run around a replayed step too."""
    return any(is_hooked(module, backward=False) for module in model.modules() if module is not model)


class Mamba3Decoder:
    """A cache of a fixed batch size, with the step from one token to its logits captured in a CUDA graph.

    On other devices the same step runs without a graph. One decoder serves one thread at a time. While the model
    has hooks, or differs from the captured one, its ordinary forward pass runs instead. `reset` captures it anew.

    Args:
        model: a `Mamba3ForCausalLM` on one device, or a PEFT model with adapters inside one.
        batch_size: the rows of every call, times the beams or returned sequences.
        compile: first fuse the step's small kernels with `torch.compile`. A mapping holds options for Inductor.
    """

    def __init__(self, model: nn.Module, batch_size: int = 1, *, compile: bool | Mapping[str, Any] = False) -> None:
        check_sizes(batch_size=batch_size)
        self.model: Any = model
        self._core = core = _language_model_in(model)
        devices = {weight.device for weight in core.parameters()}
        is_spread = len(devices) > 1 or core.device.type == "meta"
        if is_spread and not _has_inner_hooks(core):  # A device map's hooks carry the tensors to where they are needed.
            raise ValueError(f"expected a model on one device, got {sorted(map(str, devices))}; use its own generate")
        self._run_layers: Callable[..., Tensor] = _run_layers
        if compile is not False:
            options = {} if compile is True else dict(compile)
            self._run_layers = torch.compile(_run_layers, fullgraph=True, options=options)

        self.cache = Mamba3Cache(core.config)
        self._graph: Graph[Tensor] | None = None
        self._watch: Watch | None = None  # of the model as it was captured
        self._checked_in: weakref.ref[Run] | None = None
        self._has_warned = False
        if not is_spread:
            self.cache.allocate(batch_size, [core.device] * len(self.cache.layers))
        with torch.inference_mode(False):
            self._tokens = torch.zeros(batch_size, 1, dtype=torch.int64, device=None if is_spread else core.device)
        self._states = [layer.state for layer in self.cache.layers]
        self.reset()
        # In a cycle, the graph's memory would wait for the garbage collector.
        replay = weakref.WeakMethod(self._replay)
        self.cache.replay = lambda *arguments: None if (method := replay()) is None else method(*arguments)

    @torch.no_grad()
    def __call__(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """Feeds [batch, length] further tokens, and returns the logits of the next one, [batch, vocabulary]."""
        outputs = self._core(input_ids, attention_mask, cache=self.cache, logits_to_keep=1, return_dict=True)
        return outputs.logits[:, -1]

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """The model's `generate`, from an empty cache."""
        self.reset()
        return self.model.generate(*args, **kwargs, **{CACHE_NAME: self.cache})

    def reset(self) -> None:
        """Forgets all tokens."""
        if self._watch is not None and self._watch.has_moved():
            raise RuntimeError("the model's weights were moved or replaced; make a new Mamba3Decoder")
        for layer, state in zip(self.cache.layers, self._states, strict=True):
            layer.state = state
        is_outdated = self._watch is None or self._watch.has_changed()
        if is_outdated and self.cache.is_initialized and not _has_inner_hooks(self._core):
            self._watch = self._graph = None
            if switch_new_layers := getattr(self._core, "_update_kernel_slots", None):  # as its next call would
                switch_new_layers()
            self._graph = self._capture()
            self._watch = Watch(self._core)
        self.cache.reset()

    def _is_as_captured(self) -> bool:
        """`generate` waits for each token, so there only hooks are looked for after the first."""
        if self._watch is None:
            return False
        run = current_run.get()
        if run is not None and self._checked_in is not None and self._checked_in() is run:
            return not self._watch.has_other_hooks()
        if self._watch.has_changed():
            return False
        self._checked_in = None if run is None else weakref.ref(run)
        return True

    def _step(self) -> Tensor:
        backbone, caches = self._core.backbone, self.cache.layers
        layers = list(backbone.layers)
        # Autocast would keep its copies of the weights where a graph can't rely on them.
        with torch.autocast(self._tokens.device.type, enabled=False):
            hidden = backbone.embed(self._tokens)
            for first in range(0, len(layers), _LAYERS_A_CALL):
                run = slice(first, first + _LAYERS_A_CALL)
                hidden = self._run_layers(layers[run], caches[run], hidden)
            self.cache.advance(1, hidden.device)
            return self._core.lm_head(backbone.norm_f(hidden))

    def _capture(self) -> Graph[Tensor] | None:
        device = self._tokens.device
        if reason := obstacle_to_graphs(device):
            if device.type == "cuda":
                _log.warning("Mamba3Decoder runs without a CUDA graph, and so more slowly: %s.", reason)
            with capturable():
                self._step()  # loads and compiles whatever the step needs
            return None
        sample = torch.empty(0, dtype=self._core.dtype, device=device)
        has_few_rows = self._run_layers is _run_layers and sample.element_size() == 2
        return capture(self._step, native_for(self._core, sample, "gemm") if has_few_rows else None, device)

    def _replay(self, model: nn.Module, input_ids: Tensor) -> Tensor | None:
        """None for a call that isn't the captured one, or when the model or the cache's tensors have changed."""
        if model is not self._core or input_ids.shape != self._tokens.shape or torch.is_grad_enabled():
            return None
        if not self._is_as_captured():
            if not self._has_warned:
                _log.warning(
                    "Mamba3Decoder runs the model's ordinary forward pass, since the model has hooks or offloaded "
                    "weights, or has changed. To use the captured step again, remove the hooks and call reset()."
                )
            self._has_warned = True
            return None
        if not all(map(operator.is_, (layer.state for layer in self.cache.layers), self._states)):
            return None
        self._tokens.copy_(input_ids)
        if self._graph is None:
            with capturable():
                return self._step()
        self._graph.launch()
        self._graph.join()
        return self._graph.result.clone()


def _language_model_in(model: nn.Module) -> Mamba3ForCausalLM:
    for module in model.modules() if isinstance(model, nn.Module) else ():
        if isinstance(module, Mamba3ForCausalLM):
            return module
    raise TypeError(f"expected a Mamba3ForCausalLM, got {type(model).__name__}")
