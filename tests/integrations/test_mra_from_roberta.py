"""`mra_from_roberta`, on tiny random models."""

from unittest import mock

import pytest
import torch
import transformers
from transformers.models.mra import modeling_mra

import hub_kernels
from hub_kernels.integrations.mra import adapter, mra_from_roberta

from .compare import error
from .mra_models import TINY, batch, no_stock_kernel  # noqa: F401 (one is a fixture)


def tiny_roberta(head="RobertaForMaskedLM", **changes):
    torch.manual_seed(0)
    config = transformers.RobertaConfig(**TINY | {"max_position_embeddings": 130} | changes)
    return getattr(transformers, head)(config).eval()


@pytest.mark.parametrize("positions", [64, 128, 300])
def test_with_all_blocks_it_equals_roberta_without_a_call_of_enable(device, positions):
    roberta, inputs = tiny_roberta().to(device), batch([64, 40], device)
    model = mra_from_roberta(roberta, max_position_embeddings=positions, approx_mode="sparse")
    got, expected = (one(**inputs).logits[inputs["attention_mask"].bool()] for one in (model, roberta))
    assert error(got, expected) < 1e-4


@pytest.mark.parametrize("head", ["MaskedLM", "SequenceClassification", "TokenClassification"])
@pytest.mark.parametrize("family", ["Roberta", "XLMRoberta", "Bert"])
def test_each_family_and_head_gives_the_same_logits_also_once_saved(family, head, tmp_path, everywhere):
    torch.manual_seed(0)
    changes = {"max_position_embeddings": 66, "initializer_range": 0.2, "id2label": dict(enumerate("abc"))}
    config = getattr(transformers, f"{family}Config")(**TINY | changes)
    source, inputs = getattr(transformers, f"{family}For{head}")(config).eval(), batch([64, 40])
    model = mra_from_roberta(source, max_position_embeddings=128)
    model.save_pretrained(tmp_path)
    hub_kernels.enable()
    again = getattr(transformers, f"AutoModelFor{head}").from_pretrained(tmp_path)

    tokens = ... if head == "SequenceClassification" else inputs["attention_mask"].bool()
    assert error(model(**inputs).logits[tokens], source(**inputs).logits[tokens]) < 1e-4
    assert torch.equal(again(**inputs).logits, model(**inputs).logits)
    assert again.config.pad_token_id == config.pad_token_id
    assert head == "MaskedLM" or again.config.id2label == config.id2label


def test_stock_transformers_refuses_a_classifier_that_it_would_compute_wrongly(monkeypatch):
    config = mra_from_roberta(tiny_roberta(head="RobertaForSequenceClassification")).config
    monkeypatch.delattr(type(transformers.activations.ACT2FN), "__missing__")
    with pytest.raises(KeyError, match=r"call hub_kernels.enable\(\) before loading"):
        modeling_mra.MraIntermediate(config)


def test_longer_inputs_repeat_the_positions():
    roberta = tiny_roberta()
    model = mra_from_roberta(roberta, max_position_embeddings=300)
    old, new = (one.base_model.embeddings.position_embeddings.weight for one in (roberta, model))
    assert torch.equal(new, torch.cat([old, old[2:], old[2:46]]))
    assert model(**batch([300])).logits.isfinite().all()


@pytest.mark.parametrize("tied", [True, False])
def test_it_is_a_copy_in_the_same_dtype_and_mode(tied):
    roberta = tiny_roberta(tie_word_embeddings=tied, hidden_dropout_prob=0.3).bfloat16().train()
    model = mra_from_roberta(roberta)
    assert (model.dtype, model.training, model.config.hidden_dropout_prob) == (torch.bfloat16, True, 0.3)
    assert (model.get_output_embeddings().weight is model.get_input_embeddings().weight) == tied
    assert not {one.data_ptr() for one in model.parameters()} & {one.data_ptr() for one in roberta.parameters()}
    assert all(one.requires_grad for one in model.parameters())


def test_the_saved_model_loads_with_any_head(tmp_path, everywhere):
    model, inputs = mra_from_roberta(tiny_roberta(), max_position_embeddings=160, block_per_row=1), batch([160])
    model.save_pretrained(tmp_path)
    hub_kernels.enable()
    again = transformers.AutoModelForMaskedLM.from_pretrained(tmp_path)
    assert torch.equal(again(**inputs).logits, model(**inputs).logits)
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    assert torch.equal(classifier.mra(**inputs)[0], model.mra(**inputs)[0])


def test_the_stock_kernel_is_not_fetched_and_disable_says_so(monkeypatch, caplog):
    for name in ("is_torch_cuda_available", "is_cuda_platform", "is_ninja_available"):
        monkeypatch.setattr(modeling_mra, name, lambda: True)
    monkeypatch.setattr(modeling_mra, "load_cuda_kernels", fetch := mock.Mock())
    monkeypatch.setattr(adapter, "_skipped_stock_kernel", False)
    hub_kernels.disable(mra_from_roberta(tiny_roberta()))
    assert not fetch.called and "returns zeros" in caplog.text


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        ({"head": "RobertaModel"}, {}, "with a head, got RobertaModel"),
        ({"pad_token_id": 0}, {}, "pad_token_id 1"),
        ({}, {"blocks_per_row": 8}, "block_per_row.*got 'blocks_per_row'"),
        ({}, {"hidden_size": 8}, "got 'hidden_size'"),
        ({}, {"max_position_embeddings": 0}, "at least 1, got 0"),
        ({}, {"block_per_row": 2.5}, "at least 1, got 2.5"),
        ({}, {"approx_mode": "exact"}, "got 'exact'"),
    ],
)
def test_mistakes_are_explained(model, settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mra_from_roberta(tiny_roberta(**model), **settings)
