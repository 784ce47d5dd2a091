"""Builds a tiny language model of any of transformers' causal families."""

import copy
import dataclasses
import re

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CLASS_NAMES

import hub_kernels

from .compare import error
from .families import _EXTRA, _FIELDS, _mrope
from .mamba2_models import CONFIGS as _MAMBA2

_MOST_PARAMETERS = 5_000_000

# Beside those of the MoE families. Each config takes the fields that it has.
_SIZES = {
    "d_model n_embd n_embed dim emb_dim embedding_size word_embed_proj_dim": 64,
    "n_layer n_layers num_layers decoder_layers encoder_layers num_decoder_layers num_encoder_layers": 2,
    "n_head n_heads num_heads decoder_attention_heads encoder_attention_heads": 2,
    "num_decoder_attention_heads num_encoder_attention_heads": 2,
    "n_inner ffn_dim decoder_ffn_dim encoder_ffn_dim d_inner dff": 24,
    "rotary_dim": 16,
    "n_positions": 256,
    "decoder_start_token_id": 1,
    "is_decoder": True,
}
_COMMON = _FIELDS | {name: value for names, value in _SIZES.items() for name in names.split()}
_MIXED = {"layer_types": ["linear_attention", "full_attention"]}
_INDEXED = {"num_hidden_layers": 4, "hc_lowrank": 8, "indexer_n_heads": 2}
_INDEXED |= {"indexer_kv_heads": 1, "indexer_head_dim": 32, "indexer_budget": 8, "indexer_compress_ratio": 2}
_GROUPED = {"n_routed_experts": 12, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3}
_LOCAL = {"hidden_size_global": 64}
_CHANGES = _EXTRA | {family: changes | {"hidden_size": 32} for family, changes in _MAMBA2.items()}
_CHANGES |= dict.fromkeys(("kimi_linear", "qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"), _MIXED)
_CHANGES |= dict.fromkeys(("qwen4_text", "qwen4_exp_text", "qwen4_moe_text"), _INDEXED)
_CHANGES |= dict.fromkeys(("deepseek_v3", "glm4_moe"), _GROUPED)
_CHANGES |= {
    "bailing_hybrid": _MIXED,
    "blt": {"encoder_hash_byte_group_vocab": 50, "encoder_config": _LOCAL, "decoder_config": _LOCAL},
    "codegen": {"n_head": 4},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _mrope(6, 5, 5)["rope_parameters"]}},
    "cpmant": {"init_std": 0.02, "dim_head": 16, "dim_ff": 24},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": _GROUPED | {"topk_method": "group_limited_greedy"},
    "deepseek_v4": {"mlp_layer_types": ["hash_moe", "moe"], "o_groups": 2},
    "gemma3n_text": {"num_kv_shared_layers": 0, "activation_sparsity_pattern": [0.95, 0.0]},
    "gemma4_text": {"enable_moe_block": True},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "moshi": {"audio_vocab_size": 16},
    "phi4_multimodal": {"audio_config": {"num_blocks": 1, "nemo_conv_channels": 8, "ext_pw_out_channel": 64}},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {"attn_layers": ["local", "local"], "axial_pos_embds": False, "hidden_dropout_prob": 0.0}
    | {"local_attention_probs_dropout_prob": 0.0},
    "roc_bert": {"shape_vocab_size": 8, "pronunciation_vocab_size": 8},
    "xlstm": {"qk_dim_factor": 1.0},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 6, "attn_layer_period": 2, "attn_layer_offset": 0, "use_mamba_kernels": False},
}

# These put another family's language model behind an encoder of images or sound.
_WRAPPERS = {"fuyu", "gemma3", "gemma3n", "gemma4", "gemma4_unified", "got_ocr2", "moss_transcribe_diarize"}
# These need more than text: another model's states, an image, or several codebooks.
_NOT_FOR_TEXT = {"gemma4_assistant", "gemma4_unified_assistant", "git", "musicgen", "musicgen_melody"}
_LEFT_OUT = _WRAPPERS | _NOT_FOR_TEXT | {"mamba3"}  # The last is ours, and is listed once it has been imported.
# Of two names for one class, this keeps that of the text model.
_BY_CLASS = {name: family for family, name in sorted(CLASS_NAMES.items()) if family not in _LEFT_OUT}
FAMILIES = sorted(_BY_CLASS.values())


def _config(config_class, changes):
    known = {field.name for field in dataclasses.fields(config_class)}
    fields = {name: value for name, value in _COMMON.items() if name in known}
    for name, inner in config_class.sub_configs.items():
        if inner not in (transformers.AutoConfig, transformers.PreTrainedConfig):
            fields[name] = _config(inner, changes.get(name, {}))
    return config_class(**fields | {name: one for name, one in changes.items() if name not in config_class.sub_configs})


@torch.no_grad()
def tiny_causal(family, attention="sdpa", experts_implementation=None, **changes):
    """No weight is left at zero or one. A family without SDPA gets eager attention."""
    model_class = getattr(transformers, CLASS_NAMES[family])
    config = _config(model_class.config_class, copy.deepcopy(_CHANGES.get(family, {})) | changes)
    options = {"attn_implementation": attention if model_class._supports_sdpa else "eager"}
    options |= {"experts_implementation": experts_implementation} if experts_implementation else {}
    with torch.device("meta"):  # A size that is left at its default can take gigabytes.
        size = sum(one.numel() for one in model_class._from_config(copy.deepcopy(config), **options).parameters())
    assert size < _MOST_PARAMETERS, f"{family} has {size} parameters"
    torch.manual_seed(0)
    model = model_class._from_config(config, dtype=torch.float32, **options)
    biases = [one for name, one in model.named_buffers() if re.search("correction_bias|expert_bias", name)]
    for weight in (*model.parameters(), *biases):
        if weight.is_floating_point():
            weight.add_(0.1 * torch.randn_like(weight))
    return model.train(family == "reformer")  # It has no backward pass otherwise.


def enabled(model, **options):
    model = copy.deepcopy(model)
    hub_kernels.enable(model, **options)
    return model


def step(model, ids, **options):
    """The logits, the loss and the gradients, by name."""
    model.zero_grad()
    out = model(input_ids=ids, labels=ids, use_cache=False, **options)
    out.loss.backward()
    grads = {name: one.grad for name, one in model.named_parameters() if one.grad is not None}
    return {"logits": out.logits.detach(), "loss": out.loss.detach()} | grads


def assert_same_step(got, expected):
    assert got.keys() == expected.keys()
    # Some gradients, such as a key bias's, are zero but for rounding.
    noise = 1e-6 * max(tensor.norm() for tensor in expected.values())
    for name, tensor in expected.items():
        assert error(got[name], tensor) < 1e-4 or (got[name] - tensor).norm() < noise, name


def row_of(model, layer):
    (row,) = (row for row in hub_kernels.report(model) if row.layer == layer)
    return row
