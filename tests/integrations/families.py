"""Finds the families that use transformers' experts interface, and builds a tiny model of each."""

import dataclasses
import importlib
import inspect
import re
from pathlib import Path

import torch
import transformers
from transformers import PreTrainedModel

VOCABULARY = 96
LIMIT = 2.0

# Each config takes the fields that it has.
_SIZES = {
    "vocab_size vocab_size_per_layer_input unpadded_vocab_size": VOCABULARY,
    "hidden_size moe_hidden_size": 64,
    "intermediate_size moe_intermediate_size expert_ffn_hidden_size": 24,
    "shared_expert_intermediate_size shared_intermediate_size moe_shared_expert_intermediate_size": 16,
    "dense_intermediate_size intermediate_size_mlp share_expert_dim first_dense_intermediate_size": 16,
    "ffn_hidden_size mlp_only_intermediate_size": 16,
    "n_shared_experts": 1,
    "num_hidden_layers": 2,
    "num_attention_heads num_key_value_heads swa_num_attention_heads swa_num_key_value_heads": 2,
    "head_dim global_head_dim swa_head_dim": 32,
    "num_experts num_local_experts n_routed_experts moe_num_experts": 6,
    "num_experts_per_tok top_k_experts moe_k moe_topk moe_top_k": 2,
    "n_group topk_group num_expert_groups": 1,
    "first_k_dense_replace num_dense_layers moe_layer_start_index": 0,
    "q_lora_rank kv_lora_rank o_lora_rank": 16,
    "qk_rope_head_dim qk_nope_head_dim": 16,
    "v_head_dim index_head_dim": 32,
    "index_n_heads index_num_heads": 1,
    "linear_num_key_heads linear_num_value_heads linear_num_heads": 2,
    "linear_key_head_dim linear_value_head_dim linear_head_dim": 16,
    "mamba_n_heads mamba_num_heads": 8,
    "mamba_head_dim": 16,
    "mamba_d_state ssm_state_size mamba_chunk_size chunk_size": 8,
    "max_position_embeddings": 256,
    "swiglu_limit": LIMIT,
    "pad_token_id": 0,
    "bos_token_id eos_token_id": 1,
}
_FIELDS = {name: value for names, value in _SIZES.items() for name in names.split()}

_SPARSE = {"mlp_layer_types": ["sparse", "sparse"]}


def _mrope(*sections):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections)}}


_EXTRA = {
    "bailing_hybrid": {"expert_swiglu_limit_list": [LIMIT, 0]},
    "beam": _SPARSE,
    "deepseek_ocr2": _SPARSE,
    "ernie4_5_vl_moe": {"moe_intermediate_size": [24, 16], **_mrope(6, 6, 4)},
    "flint": {"mlp_only_layers": []},
    "gemma4": {"enable_moe_block": True},
    "glm4v_moe": _mrope(2, 3, 3),
    "glm5_next": {"qk_rope_head_dim": 0, **_SPARSE},
    "hy_v4_vl": _mrope(4, 2, 2),
    "inkling2_loop": {"num_hidden_layers": 3, "n_layers_per_attn_res_block": 1}
    | {"loop_layer_index_start": 1, "loop_layer_index_end": 2},
    "kolibri1_1": {"mlp_only_layers": []},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "longcat_flash": {"num_layers": 1, "head_dim": 16, "zero_expert_num": 2},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "step3p7": {"sliding_window": 8, "swiglu_limits": [LIMIT, 0], **_SPARSE},
    "zaya": {"num_experts_per_tok": 1},
}


def discover():
    root = Path(transformers.__file__).parent / "models"
    decorator = re.compile(rb"^@use_experts_implementation", re.MULTILINE)
    return sorted(path.parent.name for path in root.glob("*/modeling_*.py") if decorator.search(path.read_bytes()))


def modeling_module(family):
    return importlib.import_module(f"transformers.models.{family}.modeling_{family}")


def experts_of(model):
    return [module for module in model.modules() if hasattr(module, "has_gate")]


def tiny_config(config_class, **changes):
    known = {field.name for field in dataclasses.fields(config_class)}
    fields = {name: value for name, value in _FIELDS.items() if name in known}
    # Eager attention needs no set-up for each new shape, as a GPU's fused kinds do.
    return config_class(**fields | changes, attn_implementation="eager")


def tiny_model(family):
    """The family's text backbone."""
    model_class = _backbone(family)
    torch.manual_seed(0)
    return excite(model_class(tiny_config(model_class.config_class, **_EXTRA.get(family, {}))))


def cast(model, device, dtype):
    """Inkling 2 only runs with its router in float32, where `from_pretrained` would keep it."""
    kept = model._keep_in_fp32_modules_strict if model.config.model_type.startswith("inkling2") else ()
    model.to(device, dtype)
    for name, parameter in model.named_parameters():
        if any(re.search(pattern, name) for pattern in kept):
            parameter.data = parameter.data.float()
    return model


def tiny_lm(**changes):
    torch.manual_seed(0)
    return excite(transformers.Qwen3MoeForCausalLM(tiny_config(transformers.Qwen3MoeConfig, **changes))).eval()


def tokens(batch=2, length=24, device="cpu"):
    return torch.randint(2, VOCABULARY, (batch, length), generator=torch.Generator().manual_seed(1)).to(device)


@torch.no_grad()
def excite(model):
    """Make the experts count in the output, with pre-activations of about 5, which pass every family's limit."""
    for experts in experts_of(model):
        for name, parameter in experts.named_parameters(recurse=False):
            parameter.normal_(std=0.01 if name == "down_proj" else 0.6)
    return model


def _backbone(family):
    classes = [
        cls
        for name, cls in vars(modeling_module(family)).items()
        if name.endswith("Model") and inspect.isclass(cls) and issubclass(cls, PreTrainedModel)
        if "input_ids" in inspect.signature(cls.forward).parameters
    ]
    return min(classes, key=lambda cls: ("Text" not in cls.__name__, len(cls.__name__)))
