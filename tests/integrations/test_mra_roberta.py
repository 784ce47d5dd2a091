"""Real weights: roberta-base inside `MraForMaskedLM`."""

import pytest
import torch

import hub_kernels
from hub_kernels.demo import MODELS
from hub_kernels.demo import model as demo_model
from hub_kernels.demo import mra_model as demo_mra_model
from hub_kernels.demo import mra_text as demo_mra_text

from .mra_models import no_stock_kernel  # noqa: F401 (a fixture)

pytestmark = pytest.mark.parametrize("device", ["cpu"], indirect=True)


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def twins():
    try:
        return demo_mra_model.load(MODELS["mra"], torch.device("cpu"), torch.float32)
    except (demo_model.HubUnreachable, OSError) as reason:
        pytest.skip(f"needs {MODELS['mra']}, but {reason}")
    except ValueError as reason:
        if "on the Hub" not in str(reason):
            raise
        pytest.skip(str(reason))


@pytest.fixture(scope="module")
def cases(twins):
    """Inputs, and RoBERTa's logits for their tokens."""
    whole = twins.cloze(demo_mra_text.PROMPT).tokens
    texts = [demo_mra_text.PASSAGE[:600], demo_mra_text.PROMPT, demo_mra_text.PASSAGE[-300:]]
    inputs = {
        "whole": {"input_ids": whole, "attention_mask": torch.ones_like(whole)},
        "padded": twins.tokenizer(texts, padding=True, return_tensors="pt"),
        "short": twins.tokenizer(["ok.", "Hello world"], padding=True, return_tensors="pt"),
    }
    with torch.no_grad():
        return {name: (each, token_logits(twins.roberta, each)) for name, each in inputs.items()}


def token_logits(model, inputs):
    return model(**inputs).logits[inputs["attention_mask"].bool()]


@pytest.mark.parametrize("case", ["whole", "padded", "short"])
@pytest.mark.parametrize("mode", ["full", "sparse"])
def test_all_blocks_equal_roberta(device, twins, cases, mode, case, record_property):
    model, (inputs, expected) = demo_mra_model.as_mra(twins.roberta, block_per_row=16, approx_mode=mode), cases[case]
    hub_kernels.enable(model)
    difference = (token_logits(model, inputs) - expected).abs().max().item()
    record_property("difference", difference)
    assert difference < 1e-4


def test_the_default_budget_gives_a_sensible_loss(device, twins, cases, record_property):
    cloze, (inputs, exact) = twins.cloze(demo_mra_text.PROMPT), cases["whole"]
    hub_kernels.enable(twins.mra)
    ours = token_logits(twins.mra, inputs)
    losses = [torch.nn.functional.cross_entropy(each[cloze.hidden], cloze.answers).item() for each in (exact, ours)]
    record_property("losses", losses)
    assert losses[0] < 2
    assert losses[1] < losses[0] + 0.5
    assert (ours - exact).abs().max() > 0.1  # 64 of 256 blocks
    assert twins.decode(ours[cloze.gap].argmax().item()) == "Paris"
