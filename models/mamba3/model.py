"""The Mamba-3 backbone and language model."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers import initialization as init
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast
from transformers.utils import can_return_tuple

from .._checks import check_signal
from .cache import CACHE_NAME, Mamba3Cache
from .config import Mamba3Config
from .generation import Mamba3GenerationMixin, given_cache
from .layers import Mamba3Block, Mamba3Mixer, Mamba3RMSNorm
from .sequences import find_sequences


class Mamba3PreTrainedModel(PreTrainedModel):
    config: Mamba3Config
    config_class = Mamba3Config
    base_model_prefix = "backbone"
    supports_gradient_checkpointing = True
    _can_compile_fullgraph = True
    _input_embed_layer = "embedding"
    _is_stateful = True
    _no_split_modules = ["Mamba3Block"]  # noqa: RUF012
    _skip_keys_device_placement = ["cache", "past_key_values"]  # noqa: RUF012
    _keep_in_fp32_modules_strict = ["dt_bias", "B_bias", "C_bias", "mimo_x", "mimo_z", "mimo_o", "mixer.D"]  # noqa: RUF012

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, nn.Linear):
            # torch's own bound. What adds to the residual stream shrinks with the depth.
            depth = self.config.num_hidden_layers if getattr(module, "feeds_residual", False) else 1
            bound = 1 / math.sqrt(module.in_features * depth)
            init.uniform_(module.weight, -bound, bound)
        elif isinstance(module, Mamba3Mixer):
            module.reset_parameters()
        else:
            super()._init_weights(module)


class Mamba3Model(Mamba3PreTrainedModel):
    def __init__(self, config: Mamba3Config) -> None:
        config.check()
        super().__init__(config)
        self.embedding = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(Mamba3Block(config) for _ in range(config.num_hidden_layers))
        self.norm_f = Mamba3RMSNorm(config.hidden_size)
        self.gradient_checkpointing = False
        for name, module in self.layers.named_modules():
            if name.endswith(("out_proj", "fc2")):
                module.feeds_residual = True
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Mamba3Cache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        output_hidden_states: bool | None = None,
        seq_idx: Tensor | None = None,
        cu_seq_lens_q: Tensor | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPast:
        """
        Args:
            attention_mask: 0 marks padding, anywhere in a row. Its results are zeros. It may cover the past too.
            position_ids, seq_idx, cu_seq_lens_q: each can mark packed sequences, as `DataCollatorWithFlattening` does.
            cache: the state to go on from, which is updated. `past_key_values` and `cache_params` mean the same.
            use_cache: whether to make a cache if none is given. By default the config's value, but not in training.
        """
        hidden = self.embed(input_ids, inputs_embeds)
        cache = self._cache_for(hidden, given_cache(cache, kwargs), use_cache)
        marks = kwargs | {"position_ids": position_ids, "seq_idx": seq_idx, "cu_seq_lens_q": cu_seq_lens_q}
        has_past = cache is not None and cache.is_initialized
        sequences = find_sequences(hidden, attention_mask, marks, keeps_state=cache is not None, has_past=has_past)
        if cache is not None and hidden.shape[1]:
            cache.settle(self, attention_mask, hidden.shape[1])
        if output_hidden_states is None:
            output_hidden_states = self.config.output_hidden_states

        hidden, inputs = sequences.without_padding(hidden), []
        for index, layer in enumerate(self.layers):
            if output_hidden_states:
                inputs.append(sequences.without_padding(hidden))
            memory = None if cache is None else cache.layers[index]
            hidden = layer(hidden, cache=memory, cu_seqlens=sequences.boundaries, order=sequences.order)
        hidden = sequences.without_padding(self.norm_f(hidden))
        if cache is not None:
            cache.advance(hidden.shape[1], hidden.device)
        results: dict[str, Any] = {"hidden_states": (*inputs, hidden) if inputs else None, CACHE_NAME: cache}
        return BaseModelOutputWithPast(last_hidden_state=hidden, **results)

    def embed(self, input_ids: Tensor | None, inputs_embeds: Tensor | None = None) -> Tensor:
        """The start of the residual stream."""
        if input_ids is not None and inputs_embeds is None:
            if input_ids.dim() != 2:
                raise ValueError(f"expected input_ids of shape [batch, length], got {list(input_ids.shape)}")
            inputs_embeds = self.embedding(input_ids)
        elif input_ids is not None or inputs_embeds is None:
            raise ValueError("expected exactly one of input_ids and inputs_embeds")
        check_signal("inputs_embeds", inputs_embeds, ("batch", "length"), self.config.hidden_size)
        if self.config.residual_in_fp32:
            return inputs_embeds.to(torch.promote_types(inputs_embeds.dtype, torch.float32))
        return inputs_embeds

    def _cache_for(self, hidden: Tensor, cache: Mamba3Cache | None, use_cache: bool | None) -> Mamba3Cache | None:
        recomputes = self.gradient_checkpointing and self.training and torch.is_grad_enabled()
        if cache is None:
            wanted = self.config.use_cache and not self.training if use_cache is None else use_cache
            return Mamba3Cache(self.config) if wanted and not recomputes else None
        if recomputes:
            raise ValueError("gradient checkpointing would advance the cache twice; train with one or the other")
        if len(cache.layers) != len(self.layers):
            raise ValueError(f"expected a cache of {len(self.layers)} layers, got one of {len(cache.layers)}")
        if cache.batch_size not in (-1, hidden.shape[0]):
            raise ValueError(f"expected the cache's batch size, {cache.batch_size}, got {hidden.shape[0]} rows")
        return cache


class Mamba3ForCausalLM(Mamba3PreTrainedModel, Mamba3GenerationMixin):
    _tied_weights_keys = {"lm_head.weight": "backbone.embedding.weight"}  # noqa: RUF012

    def __init__(self, config: Mamba3Config) -> None:
        super().__init__(config)
        self.backbone = Mamba3Model(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Mamba3Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        output_hidden_states: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        seq_idx: Tensor | None = None,
        cu_seq_lens_q: Tensor | None = None,
        past_key_values: Mamba3Cache | None = None,
        cache_params: Mamba3Cache | None = None,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        """The arguments of `Mamba3Model`, and:

        Args:
            labels: [batch, length], which the loss shifts by one. -100 is left out.
            logits_to_keep: the number of last positions that get logits, with 0 for all, or their indices.
        """
        cache = given_cache(cache, {"past_key_values": past_key_values, "cache_params": cache_params})
        if output_hidden_states is None:
            output_hidden_states = self.config.output_hidden_states
        results: dict[str, Any] = {CACHE_NAME: cache}
        if cache is not None and cache.replay is not None and input_ids is not None and not output_hidden_states:
            others = (attention_mask, position_ids, inputs_embeds, labels, seq_idx, cu_seq_lens_q, cache.last_turn)
            if all(one is None for one in others) and (logits := cache.replay(self, input_ids)) is not None:
                return CausalLMOutputWithPast(logits=logits, **results)

        outputs = self.backbone(
            input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            cache=cache,
            inputs_embeds=inputs_embeds,
            use_cache=use_cache,
            output_hidden_states=output_hidden_states,
            seq_idx=seq_idx,
            cu_seq_lens_q=cu_seq_lens_q,
            cu_seqlens=kwargs.get("cu_seqlens"),
            return_dict=True,
        )
        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        logits = self.lm_head(outputs.last_hidden_state[:, kept])
        results = {"hidden_states": outputs.hidden_states, CACHE_NAME: getattr(outputs, CACHE_NAME)}
        if labels is not None:
            results["loss"] = self.loss_function(logits=logits, labels=labels, vocab_size=logits.shape[-1], **kwargs)
        return CausalLMOutputWithPast(logits=logits, **results)
