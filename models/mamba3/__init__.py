"""Mamba-3 for transformers. Importing this package registers it with the Auto classes."""

from transformers import AutoConfig, AutoModel, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from .cache import Mamba3Cache, Mamba3CacheLayer
from .config import Mamba3Config
from .decoder import Mamba3Decoder
from .layers import Mamba3Mixer
from .model import Mamba3ForCausalLM, Mamba3Model

__all__ = [
    "Mamba3Cache",
    "Mamba3CacheLayer",
    "Mamba3Config",
    "Mamba3Decoder",
    "Mamba3ForCausalLM",
    "Mamba3Mixer",
    "Mamba3Model",
]

AutoConfig.register(Mamba3Config.model_type, Mamba3Config, exist_ok=True)
AutoModel.register(Mamba3Config, Mamba3Model, exist_ok=True)
AutoModelForCausalLM.register(Mamba3Config, Mamba3ForCausalLM, exist_ok=True)
# Only by this table does the Trainer know to shift the labels when it smooths them.
MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.setdefault(Mamba3Config.model_type, Mamba3ForCausalLM.__name__)
