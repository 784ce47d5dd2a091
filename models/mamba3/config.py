"""The configuration of Mamba-3."""

import dataclasses
import json
import math
import os
from pathlib import Path
from typing import Any, ClassVar

from transformers import PreTrainedConfig

from .._checks import check_sizes
from . import official

FORMAT_VERSION = 1
_SIZES = ("vocab_size", "hidden_size", "num_hidden_layers", "state_size", "expand", "head_dim", "n_groups", "mimo_rank")
_NUMBERS = ("decay_floor", "time_step_min", "time_step_max", "time_step_floor", "initializer_range")
_CHOICES = {
    "format_version": (FORMAT_VERSION,),
    "rope_fraction": (0.5, 1.0),
    "decay_activation": ("heavy_tail", "softplus"),
    **dict.fromkeys(("is_mimo", "output_norm", "residual_in_fp32", "tie_word_embeddings"), (False, True)),
}
_BOOKKEEPING = ("model_type", "torch_dtype", "name_or_path", "_name_or_path", "_commit_hash", "quantization_config")


class Mamba3Config(PreTrainedConfig):
    """The defaults are the sizes of the official 187M SISO model.

    Args:
        intermediate_size: the width of each layer's gated MLP. With 0 there is none.
        expand: the mixer's width over `hidden_size`. It is cut into heads of `head_dim`.
        n_groups: how many sets of B and C the heads share.
        is_mimo, mimo_rank: whether a token writes and reads the state `mimo_rank` times, or once.
        rope_fraction: the part of the state's columns that turns, 0.5 or 1.
        decay_activation: makes the decay rate positive. "heavy_tail" is 1 + a from 0 on, and 1 / (1 - a) below.
        decay_floor: the least decay rate.
        output_norm: whether each head's output has an RMS norm before the gate.
        time_step_min, time_step_max, time_step_floor: the initial steps are log-uniform, and at least the floor.
        initializer_range: the deviation of the initial embeddings.
    """

    model_type = "mamba3"
    keys_to_ignore_at_inference: ClassVar[list[str]] = ["cache", "past_key_values"]
    auto_map: ClassVar[dict[str, str]] = {}  # TRL expects one of every model that transformers lacks

    vocab_size: int = 128256
    hidden_size: int = 768
    num_hidden_layers: int = 12
    intermediate_size: int = 1536
    state_size: int = 128
    expand: int = 2
    head_dim: int = 64
    n_groups: int = 1
    is_mimo: bool = False
    mimo_rank: int = 4
    rope_fraction: float = 0.5
    decay_activation: str = "heavy_tail"
    decay_floor: float = 1e-4
    output_norm: bool = False
    time_step_min: float = 0.001
    time_step_max: float = 0.1
    time_step_floor: float = 1e-4
    initializer_range: float = 0.02
    residual_in_fp32: bool = True
    tie_word_embeddings: bool = True
    use_cache: bool = True
    pad_token_id: int | None = None
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    format_version: int = FORMAT_VERSION

    def __post_init__(self, **kwargs: Any) -> None:
        # The base class would keep these as attributes that nothing reads.
        for name in kwargs:
            if name in official.RENAMED or name in ("ssm_cfg", "attn_layer_idx", "rms_norm", "pad_vocab_size_multiple"):
                instead = f"use {official.RENAMED[name]}, or " if name in official.RENAMED else ""
                raise ValueError(f"{name} belongs to the authors' configs; {instead}give a whole one to from_dict")
        super().__post_init__(**kwargs)
        self.check()

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        """Takes the authors' layout too."""
        if config_dict.get("model_type", cls.model_type) != cls.model_type:
            raise ValueError(f"expected model_type {cls.model_type!r}, got {config_dict['model_type']!r}")
        if official.is_official(config_dict):
            known = {*(field.name for field in dataclasses.fields(cls)), *_BOOKKEEPING}
            config_dict = official.translate(config_dict, known)
        return super().from_dict(config_dict, **kwargs)

    @classmethod
    def _dict_from_json_file(cls, json_file: str | os.PathLike[str]) -> Any:
        return json.loads(Path(json_file).read_bytes())  # which takes a byte order mark

    def check(self) -> None:
        """Modules call this too, since `from_pretrained` sets its overrides on a finished config."""
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise ValueError(f"expected {name} {' or '.join(map(repr, choices))}, got {getattr(self, name)!r}")
        check_sizes(**{name: getattr(self, name) for name in _SIZES})
        check_sizes(intermediate_size=self.intermediate_size, least=0)
        for name in _NUMBERS:
            if not isinstance(value := getattr(self, name), int | float) or not 0 <= value < math.inf:
                raise ValueError(f"expected {name} as a finite number of at least 0, got {value!r}")
        if not 0 < self.time_step_min <= self.time_step_max:
            raise ValueError(
                f"expected 0 < time_step_min <= time_step_max, got {self.time_step_min} and {self.time_step_max}"
            )
        if (width := self.expand * self.hidden_size) % self.head_dim:
            raise ValueError(f"expected a head_dim that divides expand * hidden_size, {width}, got {self.head_dim}")
        if self.num_heads % self.n_groups:
            raise ValueError(f"expected an n_groups that divides the {self.num_heads} heads, got {self.n_groups}")
        if self.is_mimo and self.state_size % 2:
            raise ValueError(f"expected an even state_size with is_mimo, got {self.state_size}")

    @property
    def num_heads(self) -> int:
        return self.expand * self.hidden_size // self.head_dim

    @property
    def rank(self) -> int:
        return self.mimo_rank if self.is_mimo else 1

    @property
    def num_angles(self) -> int:
        return int(self.state_size * self.rope_fraction) // 2
