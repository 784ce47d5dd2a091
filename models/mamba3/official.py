"""Reads the config.json of the authors' checkpoints. Their tensors need no translation: the models use their names."""

from collections.abc import Collection, Mapping
from typing import Any

from .._checks import check_sizes

_MODEL_FIELDS = {
    "d_model": "hidden_size",
    "n_layer": "num_hidden_layers",
    "d_intermediate": "intermediate_size",
    "tie_embeddings": "tie_word_embeddings",
}
_MIXER_FIELDS = {
    "d_state": "state_size",
    "expand": "expand",
    "headdim": "head_dim",
    "ngroups": "n_groups",
    "is_mimo": "is_mimo",
    "mimo_rank": "mimo_rank",
    "rope_fraction": "rope_fraction",
    "dt_min": "time_step_min",
    "dt_max": "time_step_max",
    "dt_init_floor": "time_step_floor",
    "A_floor": "decay_floor",
    "is_outproj_norm": "output_norm",
}
RENAMED = {theirs: ours for theirs, ours in (_MODEL_FIELDS | _MIXER_FIELDS).items() if theirs != ours}
# These choose kernels, or describe attention layers when there are none.
_WITHOUT_EFFECT = ("fused_add_norm", "attn_cfg")
_MLP_MULTIPLE = 128


def is_official(config: Mapping[str, Any]) -> bool:
    return "d_model" in config or "ssm_cfg" in config


def translate(official: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    """The arguments of `Mamba3Config`. Keys in `known` pass as they are, and unknown ones are refused."""
    rest = {"d_intermediate": 0} | {key: value for key, value in official.items() if key not in _WITHOUT_EFFECT}
    mixer = rest.pop("ssm_cfg", {})
    if not isinstance(mixer, Mapping):
        raise ValueError(f"expected ssm_cfg as a mapping, got {mixer!r}")
    if mixer.get("layer") != "Mamba3":
        raise ValueError(f"expected ssm_cfg.layer 'Mamba3', got {mixer.get('layer')!r}; this is another architecture")
    if (value := rest.pop("rms_norm", True)) is not True:
        raise ValueError(f"expected rms_norm true, got {value!r}; models with LayerNorm are not supported")
    if value := rest.pop("attn_layer_idx", None):
        raise ValueError(f"expected an empty attn_layer_idx, got {value!r}; attention layers are not supported")

    multiple = rest.pop("pad_vocab_size_multiple", 8)
    check_sizes(d_model=rest.get("d_model"), n_layer=rest.get("n_layer"), vocab_size=rest.get("vocab_size"))
    check_sizes(pad_vocab_size_multiple=multiple)
    check_sizes(d_intermediate=rest["d_intermediate"], least=0)
    rest["vocab_size"] += -rest["vocab_size"] % multiple
    rest["d_intermediate"] += -rest["d_intermediate"] % _MLP_MULTIPLE

    unknown = [key for key in rest if key not in _MODEL_FIELDS and key not in known]
    unknown += [f"ssm_cfg.{key}" for key in mixer if key not in (*_MIXER_FIELDS, "layer", "chunk_size")]
    if unknown:
        raise ValueError(f"unsupported options: {', '.join(unknown)}; remove those that don't change the model")
    arguments = {_MODEL_FIELDS.get(key, key): value for key, value in rest.items()}
    return arguments | {ours: mixer[theirs] for theirs, ours in _MIXER_FIELDS.items() if theirs in mixer}
