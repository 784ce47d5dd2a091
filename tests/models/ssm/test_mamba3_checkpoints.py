"""Configs, loading and saving."""

import json
import random
import re

import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from hub_kernels.models import Mamba3Config, Mamba3ForCausalLM, Mamba3Model

from .cases import VECTORS, assert_near, golden, small_config, small_model, tokens

OFFICIAL, UNDER = golden(VECTORS / "lm_mimo.safetensors")


def with_mixer(**options):
    return OFFICIAL | {"ssm_cfg": OFFICIAL["ssm_cfg"] | options}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(OFFICIAL))
    weights = {name: weight.bfloat16() for name, weight in UNDER("param.").items()}
    weights["lm_head.weight"] = weights["backbone.embedding.weight"]
    torch.save(weights, tmp_path / "pytorch_model.bin")
    return tmp_path


def assert_golden(model):
    assert_near(model(UNDER("in.")["ids"]).logits, UNDER("out.")["y"], model.dtype)


def test_the_official_layout_loads_as_it_is(folder):
    model, report = Mamba3ForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert model.lm_head.weight is model.backbone.embedding.weight
    for name, weight in model.named_parameters():
        assert weight.dtype == (torch.bfloat16 if name.endswith(".weight") else torch.float32), name
    assert_golden(model)
    assert_golden(Mamba3ForCausalLM.from_pretrained(folder, dtype=torch.float32))
    assert_golden(AutoModelForCausalLM.from_pretrained(folder, config=Mamba3Config.from_pretrained(folder)))
    assert torch.equal(Mamba3Model.from_pretrained(folder).norm_f.weight, model.backbone.norm_f.weight)


def test_a_config_with_a_byte_order_mark_reads_the_same(folder):
    (folder / "config.json").write_text(json.dumps(OFFICIAL, indent=1), encoding="utf-8-sig", newline="\r\n")
    assert_golden(Mamba3ForCausalLM.from_pretrained(folder))


def test_a_checkpoint_is_read_as_weights_only(folder):
    torch.save(UNDER("param.") | {"generator": random.Random(0)}, folder / "pytorch_model.bin")
    with pytest.raises(Exception, match=r"(?i)weights.only"):
        Mamba3ForCausalLM.from_pretrained(folder)


def test_a_saved_model_comes_back_through_the_auto_classes(folder, tmp_path_factory):
    model = Mamba3ForCausalLM.from_pretrained(folder, decay_activation="softplus")
    model.save_pretrained(saved := tmp_path_factory.mktemp("saved"))
    assert {path.name for path in saved.iterdir()} == {"config.json", "generation_config.json", "model.safetensors"}
    assert json.loads((saved / "config.json").read_text())["format_version"] == 1
    assert AutoConfig.from_pretrained(saved).decay_activation == "softplus"
    assert type(AutoModel.from_pretrained(saved)) is Mamba3Model
    ids = tokens(2, 9)
    assert torch.equal(AutoModelForCausalLM.from_pretrained(saved)(ids).logits, model(ids).logits)
    assert not torch.equal(Mamba3ForCausalLM.from_pretrained(folder)(ids).logits, model(ids).logits)


def test_only_missing_weights_are_initialised(folder):
    weights = {name: weight for name, weight in UNDER("param.").items() if not name.endswith("0.mixer.D")}
    torch.save(weights, folder / "pytorch_model.bin")
    loaded = Mamba3ForCausalLM.from_pretrained(folder).state_dict()
    assert loaded["backbone.layers.0.mixer.D"].tolist() == [1] * 4
    assert all(torch.equal(loaded[name], weight) for name, weight in weights.items())


def test_a_model_with_offloaded_layers_generates(tmp_path):
    pytest.importorskip("accelerate")
    model = small_model()
    model.save_pretrained(tmp_path)
    places = dict.fromkeys(["backbone.embedding", "backbone.layers.0", "backbone.norm_f", "lm_head"], "cpu")
    spread = Mamba3ForCausalLM.from_pretrained(
        tmp_path, device_map=places | {"backbone.layers.1": "disk"}, offload_folder=tmp_path / "offload"
    )
    ids = tokens(2, 5)
    assert torch.equal(spread.generate(ids, max_new_tokens=4), model.generate(ids, max_new_tokens=4))


@pytest.mark.parametrize(
    ("width", "layers", "mlp", "mimo", "millions"), [(768, 12, 1500, False, 186.8), (2048, 24, 3824, True, 1497.1)]
)
def test_the_published_sizes(width, layers, mlp, mimo, millions):
    sizes = {"d_model": width, "n_layer": layers, "d_intermediate": mlp, "vocab_size": 128256}
    config = Mamba3Config.from_dict(sizes | {"ssm_cfg": {"layer": "Mamba3", "is_mimo": mimo}})
    with torch.device("meta"):
        assert round(Mamba3ForCausalLM(config).num_parameters() / 1e6, 1) == millions


def test_the_initial_weights():
    model = small_model(num_hidden_layers=4, time_step_min=0.001, initializer_range=0.02)
    mixer, mlp = model.backbone.layers[3].mixer, model.backbone.layers[3].mlp
    for linear, fan_in in ((mixer.in_proj, 32), (mixer.out_proj, 64 * 4), (mlp.fc1, 32), (mlp.fc2, 48 * 4)):
        assert 0.98 < linear.weight.abs().max() * fan_in**0.5 <= 1
    assert model.backbone.embedding.weight.std().item() == pytest.approx(0.02, rel=0.1)
    steps = torch.nn.functional.softplus(mixer.dt_bias)
    assert steps.min() >= 0.001 and steps.max() <= 0.1
    for name, value in {"D": 1, "B_bias": 1, "C_bias": 1, "mimo_x": 0.5, "mimo_z": 1, "mimo_o": 0.5}.items():
        assert (getattr(mixer, name) == value).all()


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (OFFICIAL | {"rms_norm": False}, "rms_norm"),
        (OFFICIAL | {"attn_layer_idx": [1]}, "attn_layer_idx"),
        (OFFICIAL | {"moe_cfg": {}}, "moe_cfg"),
        (OFFICIAL | {"ssm_cfg": {}}, "ssm_cfg.layer"),
        (with_mixer(layer="Mamba2"), "Mamba2"),
        (with_mixer(d_conv=4), "ssm_cfg.d_conv"),
        (with_mixer(rope_fraction=0.25), "rope_fraction"),
        (with_mixer(headdim=24), "head_dim"),
        (with_mixer(ngroups=3), "n_groups"),
        ({"model_type": "mamba2"}, "mamba2"),
        ({"format_version": 2}, "format_version"),
        ({"decay_activation": "relu"}, "decay_activation"),
        ({"d_state": 64}, "use state_size"),
    ],
)
def test_an_unsupported_option_is_refused_by_name(config, named):
    with pytest.raises(ValueError, match=re.escape(named)):
        Mamba3Config.from_dict(config)


def test_a_bad_override_is_refused(folder):
    with pytest.raises(ValueError, match="decay_activation"):
        Mamba3ForCausalLM.from_pretrained(folder, decay_activation="relu")


def test_a_damaged_official_config_is_refused_or_makes_a_model():
    rng, refused = random.Random(0), 0
    for _ in range(200):
        config = with_mixer()
        part = rng.choice([config, config["ssm_cfg"]])
        part[rng.choice(sorted(part))] = rng.choice([None, -1, 0, 1, 3, 0.5, float("nan"), "2", True, [], {}, [0]])
        try:
            parsed = Mamba3Config.from_dict(config)
        except ValueError:
            refused += 1
        else:
            assert Mamba3Config.from_dict(parsed.to_dict()).to_dict() == parsed.to_dict()
            assert Mamba3ForCausalLM(parsed)(torch.zeros(1, 3, dtype=torch.long)).logits.isfinite().all()
    assert 100 < refused < 200


def test_the_vocabulary_can_grow():
    model = AutoModelForCausalLM.from_config(small_config(tie_word_embeddings=True, intermediate_size=0))
    model.resize_token_embeddings(60, mean_resizing=False)
    assert model.lm_head.weight is model.get_input_embeddings().weight
    assert model(torch.tensor([[59]])).logits.shape == (1, 1, 60)
