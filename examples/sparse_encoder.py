"""An encoder for rows of sparse features. Importing this module registers it with `AutoModel`."""

from torch import Tensor, nn
from transformers import AutoConfig, AutoModel, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput


class SparseConfig(PreTrainedConfig):
    model_type = "sparse_encoder"

    num_features: int = 1
    hidden_size: int = 256
    dropout: float = 0.2
    format_version: int = 1


class SparseEncoder(PreTrainedModel):
    """The weighted sum of the features' embeddings, normalised, as a sequence of one token."""

    config_class = SparseConfig
    main_input_name = "features"

    def __init__(self, config: SparseConfig) -> None:
        if config.format_version != 1:
            raise ValueError(f"expected format_version 1, got {config.format_version}; use a newer sparse_encoder.py")
        super().__init__(config)
        self.embedding = nn.Embedding(config.num_features, config.hidden_size)
        self.finish = nn.Sequential(nn.LayerNorm(config.hidden_size), nn.GELU(), nn.Dropout(config.dropout))
        self.post_init()

    def forward(self, features: Tensor, values: Tensor) -> BaseModelOutput:
        """Both are [rows, most], padded with zeros."""
        weights = nn.functional.normalize(values)
        total = nn.functional.embedding_bag(features, self.embedding.weight, mode="sum", per_sample_weights=weights)
        return BaseModelOutput(last_hidden_state=self.finish(total)[:, None])


AutoConfig.register(SparseConfig.model_type, SparseConfig, exist_ok=True)
AutoModel.register(SparseConfig, SparseEncoder, exist_ok=True)
