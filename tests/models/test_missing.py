"""What a checkpoint lacks gets its usual start, and what it has is kept."""

import pytest
import torch
from safetensors.torch import save_file
from transformers import PreTrainedConfig, PreTrainedModel

from hub_kernels import models

from ..harness import assert_same_bits, poisoned_memory, run_python
from .ssm.cases import small_config, small_model

LAYERS = {
    "XmcHead": lambda: models.XmcHead(16, 50),
    "LtiSSM": lambda: models.LtiSSM(2, 8, 4),
    "S5Layer": lambda: models.S5Layer(8, 4),
    "Mamba3Mixer": lambda: models.Mamba3Mixer(small_config(output_norm=True)),
}


class Config(PreTrainedConfig):
    layer: str = ""


class Holder(PreTrainedModel):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        self.other, self.layer = torch.nn.Linear(2, 2), LAYERS[config.layer]()
        self.post_init()


class Resetting(Holder):
    def _init_weights(self, module):
        super()._init_weights(module)
        if module is self.layer:
            module.reset_parameters()


def loaded(kind, config, state, folder):
    config.save_pretrained(folder)
    save_file(state, folder / "model.safetensors")
    with poisoned_memory():
        return kind.from_pretrained(folder).state_dict()


def assert_like_a_start(tensor, usual, name):
    if usual.unique().numel() == 1:
        assert torch.equal(tensor, usual), name
    else:
        assert 0.2 < tensor.norm() / usual.norm() < 5, name


@pytest.mark.parametrize("kind", [Holder, Resetting])
@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_in_any_model(kind, layer, tmp_path):
    torch.manual_seed(0)
    config = Config(layer=layer)
    start = Holder(config).state_dict()
    own = [name for name in start if name.startswith("layer.")]
    for missing in (own, own[:1], own[1:], []):
        kept = {name: tensor + 3 for name, tensor in start.items() if name not in missing}
        state = loaded(kind, config, kept, tmp_path)
        assert_same_bits(kept, state)
        for name in missing:
            if name != "layer.b" or missing == own:  # its size follows the poles
                assert_like_a_start(state[name], start[name], name)


def test_a_whole_mamba3(tmp_path):
    model = small_model(output_norm=True)
    start = model.state_dict()
    kept = {name: start[name] + 3 for name in ("backbone.layers.0.mixer.D", "backbone.norm_f.weight")}
    state = loaded(type(model), model.config, kept, tmp_path)
    assert_same_bits(kept, state)
    for name in start.keys() - kept.keys():
        assert_like_a_start(state[name], start[name], name)


@pytest.mark.parametrize("layer", ["XmcHead", "LtiSSM", "S5Layer"])
def test_reset_parameters_fills_a_layer_from_the_meta_device(layer):
    with torch.device("meta"):
        late = LAYERS[layer]()
    with poisoned_memory():
        late.to_empty(device="cpu")
    torch.manual_seed(0)
    late.reset_parameters()
    torch.manual_seed(0)
    assert_same_bits(late.state_dict(), LAYERS[layer]().state_dict())


@pytest.mark.slow
def test_after_enable_mamba3_loads_by_path(tmp_path):
    """TRL reads `auto_map` of any architecture that transformers lacks."""
    small_model().save_pretrained(tmp_path)
    program = f"""
import transformers, hub_kernels
hub_kernels.enable(kernels=["moe"])
assert not transformers.AutoConfig.from_pretrained({str(tmp_path)!r}).auto_map
assert type(transformers.AutoModelForCausalLM.from_pretrained({str(tmp_path)!r})).__name__ == "Mamba3ForCausalLM"
"""
    run_python("-c", program)
