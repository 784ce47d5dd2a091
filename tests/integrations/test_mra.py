"""Stock MRA models on the fused op: equal to stock where that is right, and right where it is not."""

import pytest
import torch
import transformers
from transformers.models.mra import modeling_mra

from .compare import error
from .mra_models import (  # noqa: F401 (one is a fixture)
    ALL_BLOCKS,
    assert_close,
    batch,
    fused,
    no_stock_kernel,
    on_five_ops,
    run,
    run_exact,
    tiny_mra,
)

HEADS = [name for name in modeling_mra.__all__ if name == "MraModel" or name.startswith("MraFor")]
MODES = ["full", "sparse"]


def assert_exact(model, inputs, tolerance=1e-4):
    assert_close(run(fused(model), inputs), run_exact(model, inputs), tolerance)


def bare_attention(device, **changes):
    """A layer of one head whose queries, keys and values are the thirds of its input."""
    config = transformers.MraConfig(hidden_size=32, num_attention_heads=1, **changes)
    layer = modeling_mra.MraSelfAttention(config)
    for index, name in enumerate(("query", "key", "value")):
        setattr(layer, name, torch.nn.Linear(96, 32, bias=False))
        getattr(layer, name).weight.data = torch.eye(96)[32 * index : 32 * (index + 1)]
    return fused(layer.to(device))


@pytest.mark.parametrize("head", HEADS)
def test_every_head(device, head, fused_calls):
    model, inputs = tiny_mra(head, approx_mode="sparse", **ALL_BLOCKS).to(device), batch([70, 33, 9, 64], device)
    if head == "MraForMultipleChoice":
        inputs = {name: tensor.view(2, 2, -1) for name, tensor in inputs.items()}
    assert_exact(model, inputs)
    assert len(fused_calls) == 2


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("first", "diagonal"), [(0, 0), (1, 1), (0, 3)])
def test_outputs_and_gradients_equal_stock_code_on_our_five_ops(device, mode, first, diagonal):
    priors = {"initial_prior_first_n_blocks": first, "initial_prior_diagonal_n_blocks": diagonal}
    model = tiny_mra(approx_mode=mode, max_position_embeddings=256, block_per_row=4, **priors).to(device)
    inputs = batch([256, 256], device)
    with on_five_ops(device):
        expected = run(model, inputs)
    assert_close(run(fused(model), inputs), expected)
    assert error(expected["output"], run_exact(model, inputs)["output"]) > 0.05  # the choice of blocks matters


def test_attention_is_never_zeros(device):
    model, inputs = tiny_mra().to(device), batch([128], device)
    other = inputs | {"input_ids": inputs["input_ids"].clone()}
    other["input_ids"][:, 1:] = 7
    assert torch.equal(model(**inputs).logits[:, 0], model(**other).logits[:, 0])  # stock, without its kernel
    model = fused(model)
    assert error(model(**inputs).logits[:, 0], model(**other).logits[:, 0]) > 0.1
    assert run(model, inputs)["mra.encoder.layer.0.attention.self.query.weight"].any()


@pytest.mark.parametrize("mode", MODES)
def test_padding_gives_no_nan(device, mode):
    assert_exact(tiny_mra(approx_mode=mode, **ALL_BLOCKS).to(device), batch([40], device, width=64))


@pytest.mark.parametrize("mode", MODES)
@torch.no_grad()
def test_each_sample_keeps_its_own_mask(device, mode):
    model, lengths = fused(tiny_mra(approx_mode=mode).to(device)), [128, 9, 100]
    inputs = batch(lengths, device)
    for ids, logits, length in zip(inputs["input_ids"], model(**inputs).logits, lengths, strict=True):
        assert error(logits[:length], model(ids[None, :length]).logits[0]) < 1e-5


@pytest.mark.parametrize("length", [1, 31, 64, 65, 250])
def test_a_budget_above_the_count_of_blocks_means_all(device, length, fused_calls):
    model = tiny_mra(max_position_embeddings=512, block_per_row=4).to(device)
    inputs = batch([length], device)
    assert error(run(fused(model), inputs)["output"], run_exact(model, inputs)["output"]) < 1e-5
    assert {call.kwargs["num_blocks"] for call in fused_calls} == {64}


def test_a_model_of_less_than_one_block(device):
    assert_exact(tiny_mra(max_position_embeddings=20, approx_mode="sparse").to(device), batch([20, 7], device))


@pytest.mark.parametrize("autocast", [False, True], ids=["weights", "autocast"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.08), (torch.float16, 0.01)], ids=["bf16", "fp16"])
def test_16_bit_models(device, dtype, tolerance, autocast, fused_calls):
    model, inputs = tiny_mra(num_hidden_layers=1, **ALL_BLOCKS).to(device, dtype), batch([70, 33], device)
    ours = fused(model).to(torch.float32 if autocast else dtype)
    got = run(ours, inputs, torch.autocast(device, dtype, enabled=autocast)(ours.forward))
    assert got["output"].dtype == fused_calls[0].args[0].dtype == dtype
    assert_close(got, run_exact(model, inputs), tolerance)


@pytest.mark.parametrize("mode", MODES)
@torch.no_grad()
def test_padding_never_sets_the_maximum_of_a_row(device, mode):
    """Every logit is -18, so a maximum of 0 from the padding would sink the weights below the denominator's 1e-6."""
    size = (18 / 32**0.5) ** 0.5
    values = torch.randn(1, 64, 32, generator=torch.Generator().manual_seed(0))
    hidden = torch.cat([torch.full_like(values, size), torch.full_like(values, -size), values], dim=2).to(device)
    mask = batch([20], device, width=64)["attention_mask"]
    (out,) = bare_attention(device, approx_mode=mode)(hidden, mask)
    assert error(out[0, :20].cpu(), values[0, :20].mean(0).expand(20, -1)) < 1e-5
    assert not out[0, 20:].any()


@torch.no_grad()
def test_blocks_that_tie_with_the_last_chosen_still_count(device):
    """All logits are 0, so 4 of 16 tied blocks are chosen, and the result is the mean whichever they are."""
    values = torch.randn(1, 128, 32, generator=torch.Generator().manual_seed(0))
    hidden = torch.cat([torch.zeros(1, 128, 64), values], dim=2).to(device)
    (out,) = bare_attention(device, max_position_embeddings=128, block_per_row=1)(hidden)
    assert error(out.cpu(), values.mean(1, keepdim=True).expand_as(values)) < 1e-5


@pytest.mark.parametrize("size", [4, 16])
def test_small_heads_are_scaled_by_their_own_size(device, size):
    assert_exact(tiny_mra(num_attention_heads=64 // size, **ALL_BLOCKS).to(device), batch([64, 64], device))


def test_a_sample_that_is_all_padding(device):
    model, inputs = fused(tiny_mra().to(device)), batch([100, 0], device)
    got = run(model, inputs)
    assert all(value.isfinite().all() for value in got.values())
    assert error(got["output"][:1], model(inputs["input_ids"][:1]).logits) < 1e-5
