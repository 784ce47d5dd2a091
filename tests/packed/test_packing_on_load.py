"""`PackedConfig`, and its rounding."""

import json
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForSequenceClassification

import hub_kernels
from hub_kernels import PackedConfig
from hub_kernels.integrations.packed import quantizer
from hub_kernels.integrations.packed.rounding import to_int4

from ..generation.cases import assert_near
from ..integrations.causal import row_of
from ..integrations.compare import error
from ..integrations.families import tokens
from .checkpoints import WEIGHTS, assert_same_files, change_config, save_plain
from .conftest import load, load_stock, packed_names


def decoded(codes, scales):
    numbers = torch.stack([(codes.long() >> shift) % 16 - 8 for shift in range(0, 32, 4)], -1).flatten(-2)
    return numbers * scales.double().repeat_interleave(32, -1)


def test_the_search_beats_the_plain_scale(device, dtype):
    torch.manual_seed(0)
    weight = (torch.randn(3, 64, 96) * torch.randn(3, 64, 96).mul(0.3).exp()).to(device, dtype)
    groups = weight.double().unflatten(-1, (-1, 32))
    step = groups.abs().amax(-1, keepdim=True) / 7.5
    plain = ((groups / step).round().clamp(-8, 7) * step).flatten(-2)
    packed = to_int4(weight)
    ours, sizes = decoded(packed.codes, packed.scales), weight.double()
    assert error(ours, weight) < error(plain, weight)
    assert error(ours * sizes, sizes * sizes) < 0.7 * error(plain * sizes, sizes * sizes)
    for other in map(to_int4, (weight.mT.contiguous().mT, weight.cpu().float(), weight.bfloat16())):
        assert torch.equal(other.codes.to(device), packed.codes) and torch.equal(other.scales.to(device), packed.scales)


@pytest.mark.parametrize("size", [0, 2.0**-120, 1, 2.0**120])
def test_values_on_the_grid_are_kept(size, device, dtype):
    weight = (size * (torch.arange(64) % 16 - 8) * torch.tensor([[1], [-1]])).to(device, dtype)
    packed = to_int4(weight)
    assert torch.equal(decoded(packed.codes, packed.scales), weight.double())


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "granitemoe", "llama4_text", "gemma3n_text"])
def test_it_packs_one_weight_at_a_time_and_reads_what_it_saves(family, device, dtype, monkeypatch, tmp_path):
    given = []

    def watched(weight):
        assert not any(one() is not None for one in given)
        given.append(weakref.ref(weight))
        return to_int4(weight)

    monkeypatch.setattr(quantizer, "to_int4", watched)
    plain = save_plain(tmp_path / "plain", family)
    hub_kernels.disable()
    model, stock = (
        load(plain, device, dtype, quantization_config=PackedConfig("int4")),
        load_stock(plain, device, dtype),
    )
    names = packed_names(model)
    assert len(names) == len(given) and not any(
        "mlp.gate." in name or "router" in name or "head" in name for name in names
    )
    assert all(any(part in name for name in names) for part in ("k_proj", "down_proj"))
    assert any(row.kernel == "gemm" and row.layer == "Linear" for row in hub_kernels.report(model))
    with torch.no_grad():
        for name in names:
            assert 0.05 < error(model.get_parameter(name), stock.get_parameter(name)) < 0.09
            stock.get_parameter(name).copy_(model.get_parameter(name))
    ids = tokens(device=device)
    assert_near(model(ids).logits, stock(ids).logits, dtype)

    model.save_pretrained(tmp_path / "packed")
    hub_kernels.enable()
    again = load(tmp_path / "packed", device, dtype)
    assert packed_names(again) == names
    assert_near(again(ids).logits, stock(ids).logits, dtype)
    again.save_pretrained(tmp_path / "again")
    assert_same_files(tmp_path / "again", tmp_path / "packed")


def test_the_files_have_compressed_tensors_layout(folders, tmp_path):
    _, plain = folders("int4")
    model = load(plain, quantization_config=PackedConfig("int4", skip=["layers.1.self_attn"]))
    model.save_pretrained(tmp_path)
    tensors, name = load_file(tmp_path / WEIGHTS), "model.layers.1.mlp.experts.3.up_proj.weight"
    assert tensors[f"{name}_shape"].tolist() == [32, 64]
    values = decoded(tensors[f"{name}_packed"], tensors[f"{name}_scale"])
    assert torch.equal(values.float(), model.model.layers[1].mlp.experts.gate_up_proj[3, 32:])
    ignored = json.loads((tmp_path / "config.json").read_text())["quantization_config"]["ignore"]
    assert {"lm_head", "model.layers.0.mlp.gate", "model.layers.1.self_attn.q_proj"} <= set(ignored)
    assert {f"{one}.weight" for one in ignored} == {
        name for name in tensors if name.endswith("weight") and "norm" not in name
    }


def test_a_new_head_stays_plain(folders):
    model = AutoModelForSequenceClassification.from_pretrained(
        folders("dense")[1], num_labels=40, quantization_config=PackedConfig("int4")
    )
    assert packed_names(model) and "score.weight" not in packed_names(model)
    assert "from_pretrained" not in str(hub_kernels.report(model))
    assert row_of(model, "Qwen2MLP").kernel == "rowwise"


def test_bad_requests(folders, tmp_path):
    packed, plain = folders("nvfp4")
    with pytest.raises(ValueError, match="expected the format 'int4', got 'nf4'"):
        PackedConfig("nf4")
    with pytest.raises(ValueError, match=r"in skip, got \['attention'\]"):
        load(plain, quantization_config=PackedConfig("int4", skip="attention"))
    with pytest.raises(ValueError, match="has none outside skip"):
        load(plain, quantization_config=PackedConfig("int4", skip="layers"))
    with pytest.warns(match="already packed, in nvfp4"):
        assert (
            load(packed, quantization_config=PackedConfig("int4")).model.layers[0].mlp.experts.down_proj.format
            == "nvfp4"
        )

    tensors = load_file(save_plain(tmp_path, "qwen2") / WEIGHTS)
    tensors["model.layers.0.mlp.up_proj.weight"][3, 5] = torch.nan
    save_file(tensors, tmp_path / WEIGHTS, {"format": "pt"})
    with pytest.raises(ValueError, match=r"layers.0.mlp.up_proj.weight has an infinity or a NaN"):
        load(tmp_path, quantization_config=PackedConfig("int4"))
    change_config(tmp_path, intermediate_size=64)
    with pytest.raises(ValueError, match=r"of size \[64, 64\], as the config says, got \[64, 96\]"):
        load(tmp_path, quantization_config=PackedConfig("int4"))
    change_config(tmp_path, quantization_config={"quant_method": "gptq", "bits": 4})
    with pytest.raises(ValueError, match="can't pack this model: there is no kernel for its quant_method"):
        load(tmp_path, quantization_config=PackedConfig("int4"))
