"""Fits `generate` to a recurrent cache."""

import functools
from typing import Any

from torch import Tensor
from transformers import GenerationConfig, GenerationMixin
from transformers.generation import GenerationMode

from .cache import CACHE_NAME, Mamba3Cache
from .config import Mamba3Config
from .run import Run, current_run


def given_cache(cache: Any, kwargs: dict[str, Any]) -> Mamba3Cache | None:
    """Takes the cache out of `kwargs`, under any name that transformers has had for it."""
    named = [kwargs.pop(name, None) for name in ("cache", "past_key_values", "cache_params")]
    caches = [one for one in (cache, *named) if one is not None]
    if len(caches) > 1:
        raise ValueError("expected one of cache, past_key_values and cache_params, got several")
    if caches and not isinstance(caches[0], Mamba3Cache):
        raise TypeError(f"expected a Mamba3Cache, got {type(caches[0]).__name__}; make one with Mamba3Cache(config)")
    return caches[0] if caches else None


class Mamba3GenerationMixin(GenerationMixin):
    config: Mamba3Config
    backbone: Any

    @functools.wraps(GenerationMixin.generate)
    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        token = current_run.set(run := Run())
        try:
            return super().generate(*args, **kwargs)
        finally:
            current_run.reset(token)
            run.end()

    def _has_unfinished_sequences(self, this_peer_finished: bool, *args: Any, **kwargs: Any) -> bool:
        if run := current_run.get():
            run.idles = this_peer_finished
        return super()._has_unfinished_sequences(this_peer_finished, *args, **kwargs)

    def adjust_generation_fn(self: Any, *args: Any, **kwargs: Any) -> None:
        """Without a generation_config.json, transformers reads config.json again, and fails at a byte order mark."""
        try:
            GenerationMixin.adjust_generation_fn(self, *args, **kwargs)
        except OSError as error:  # The settings that the model took from its config stand.
            if "UTF-8 BOM" not in str(error.__context__):
                raise

    def _prepare_cache_for_generation(  # type: ignore[override]
        self,
        generation_config: GenerationConfig,
        model_kwargs: dict[str, Any],
        generation_mode: GenerationMode,
        batch_size: int,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if generation_mode == GenerationMode.ASSISTED_GENERATION or generation_config.is_assistant:
            raise ValueError("assisted generation is not supported: a recurrent state can't take tokens back")
        kind = generation_config.cache_implementation
        if kind not in (None, "dynamic", "static"):
            raise ValueError(f"expected cache_implementation 'dynamic' or 'static', got {kind!r}")
        cache = given_cache(None, model_kwargs)
        is_kept = cache is not None or generation_config.return_dict_in_generate
        copies = max(generation_config.num_beams or 1, generation_config.num_return_sequences or 1)
        if cache is not None:
            if kind is not None or not generation_config.use_cache:
                raise ValueError("a given cache goes with neither cache_implementation nor use_cache=False")
            if generation_config.prefill_chunk_size and CACHE_NAME != "cache" and cache.has_previous_state():
                raise ValueError("this transformers can't go on from a cache with prefill_chunk_size; leave it out")
            if copies > 1 and cache.batch_size == batch_size:
                cache.batch_repeat_interleave(copies)
            cache._is_user_defined = True  # type: ignore[attr-defined]
        elif generation_config.use_cache:
            cache = Mamba3Cache(self.config, compileable=kind == "static")
        if cache is None:
            return
        model_kwargs[CACHE_NAME] = cache
        if is_kept and (run := current_run.get()):
            run.cache, run.pad_token = cache, getattr(generation_config, "_pad_token_tensor", None)
            run.beams = (generation_config.num_beams or 1) > 1
        if cache.compileable and not cache.is_initialized:
            devices = [layer.mixer.D.device for layer in self.backbone.layers]
            if all(device.type != "meta" for device in devices):  # An offloaded model is never compiled.
                cache.allocate(batch_size * copies, devices)

    def _prepare_position_ids_for_generation(self, *args: Any, **kwargs: Any) -> None:
        """The model reads positions only to find packed sequences."""

    def prepare_inputs_for_generation(
        self,
        input_ids: Tensor,
        next_sequence_length: int | None = None,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        is_first_iteration: bool | None = False,
        **kwargs: Any,
    ) -> dict[str, Any]:
        if next_sequence_length is not None and next_sequence_length < 1:
            raise ValueError(
                "expected the tokens that the cache has seen and at least one more, got no more; "
                "pass the whole sequence, or reset() the cache for a new one"
            )
        # Shown a cache, the base class would make a mask for attention.
        cache = given_cache(None, kwargs)
        base: Any = super()
        inputs: dict[str, Any] = base.prepare_inputs_for_generation(
            input_ids,
            next_sequence_length=next_sequence_length,
            inputs_embeds=inputs_embeds,
            is_first_iteration=is_first_iteration,
            **kwargs,
        )
        # A generated token is never padding, and a mask that grows would defeat a compiled step.
        decoding = cache is not None and next_sequence_length == 1 and not is_first_iteration
        if attention_mask is not None and not decoding:
            inputs["attention_mask"] = attention_mask
        if cache is not None:
            inputs[CACHE_NAME] = cache
            if not decoding:
                new = inputs["input_ids"] if inputs.get("inputs_embeds") is None else inputs["inputs_embeds"]
                cache.settle(self.backbone, attention_mask, new.shape[1])
            if (run := current_run.get()) and run.cache is cache:
                run.record(cache, inputs, decoding=decoding)
        return inputs
