"""Masks and marks of packing: each is honoured, or refused with the cause."""

import math

import pytest
import torch
import transformers

import hub_kernels

from .compare import error
from .mra_models import assert_close, batch, fused, no_stock_kernel, run, tiny_mra  # noqa: F401 (one is a fixture)

LOWEST = torch.finfo(torch.float32).min


def additive(visible, hiding=LOWEST):
    return torch.where(visible, 0.0, hiding)


MASK_FORMS = {
    "bool": lambda mask: mask,
    "float": lambda mask: mask.float(),
    "3d": lambda mask: mask[:, None].float(),
    "4d": lambda mask: mask[:, None, None].long(),
    "4d-int32": lambda mask: mask[:, None, None].int(),
    "4d-float": lambda mask: mask[:, None, None].float(),
    "additive-2d": lambda mask: additive(mask, -1e9),
    "additive-2d-bf16": lambda mask: additive(mask, -1e4).bfloat16(),
    "additive-3d": lambda mask: additive(mask[:, None], -math.inf),
    "expanded": lambda mask: mask[:, None, None].expand(-1, 1, mask.shape[1], -1),
    "additive": lambda mask: additive(mask[:, None, None]),
    "additive-square": lambda mask: additive(mask[:, None, None].expand(-1, 1, mask.shape[1], -1)),
    "rows-masked-too": lambda mask: mask[:, :, None] & mask[:, None],
}


@pytest.mark.parametrize("form", MASK_FORMS)
@torch.no_grad()
def test_forms_of_the_mask(device, form, fused_calls):
    model, inputs = fused(tiny_mra("MraModel").to(device)), batch([70, 33], device)
    ids, mask = inputs["input_ids"], inputs["attention_mask"].bool()
    mask[0, :5] = mask[1, 20] = False
    model(ids, MASK_FORMS[form](mask))
    model(inputs_embeds=model.embeddings.word_embeddings(ids), attention_mask=MASK_FORMS[form](mask))
    model.encoder(model.embeddings(ids), MASK_FORMS[form](mask))
    assert [torch.equal(call.args[3], mask) for call in fused_calls] == [True] * 6
    assert fused_calls[0].args[3].data_ptr() == fused_calls[1].args[3].data_ptr()  # made once for all layers


@pytest.mark.parametrize("shape", [(70,), (1, 70), (2, 64), (2, 2, 70, 70)])
def test_a_mask_of_another_shape_is_an_error(shape):
    with pytest.raises(ValueError, match=r"expected attention_mask of shape \[2, 70\] like the input, got"):
        fused(tiny_mra())(batch([70, 33])["input_ids"], torch.ones(shape))


@pytest.mark.parametrize("lengths", [[40, 40], [40, 9]])
def test_an_additive_mask_gives_the_same_loss(device, lengths):
    model, inputs = fused(tiny_mra("MraForTokenClassification").to(device)), batch(lengths, device)
    ids, mask = inputs["input_ids"], inputs["attention_mask"]
    assert model(ids, additive(mask.bool()), labels=ids % 2).loss == model(ids, mask, labels=ids % 2).loss


STEPS = torch.arange(40) - torch.arange(40)[:, None]
HALVES = torch.arange(40)[None] // 20
REFUSED = {
    "causal": ({"attention_mask": (STEPS <= 0)[None]}, "got a causal"),
    "causal-additive": ({"attention_mask": additive(STEPS <= 0)[None, None]}, "got a causal"),
    "window": ({"attention_mask": (STEPS.abs() < 9)[None].long()}, "windowed"),
    "all-but-itself": ({"attention_mask": (STEPS != 0)[None]}, "other pattern"),
    "bias": ({"attention_mask": -STEPS.abs()[None, None] / 8}, "no bias"),
    "is_causal": ({"is_causal": True}, "both directions"),
    "positions-from-0": ({"position_ids": torch.arange(40)[None] % 20}, "position_ids_start=2"),
    "marks-that-differ": ({"position_ids": torch.arange(2, 42)[None], "seq_idx": HALVES}, "the same sequences"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_cannot_be_honoured_is_refused(device, case):
    arguments, message = REFUSED[case]
    for head in ("MraModel", "MraForMaskedLM"):
        with pytest.raises(ValueError, match=message):
            fused(tiny_mra(head).to(device))(batch([40], device)["input_ids"], **arguments)


def test_an_additive_mask_may_hold_integers(device):
    model, ids, hidden = fused(tiny_mra().to(device)), batch([40], device)["input_ids"], HALVES.to(device)
    assert torch.equal(model(ids, hidden * -10000)[0], model(ids, 1 - hidden)[0])


def test_other_integers_are_refused(device):
    with pytest.raises(ValueError, match="attention_mask of 1 and 0"):
        fused(tiny_mra().to(device))(batch([40], device)["input_ids"], HALVES.to(device) + 1)


def packed(rows, device):
    """Rows of sequences of these lengths, padded on the right, and each way to mark them."""
    inputs = batch([sum(row) for row in rows], device)
    mask = inputs["attention_mask"]
    numbers, positions = torch.full_like(mask, -1), torch.ones_like(mask)
    numbers[mask == 1] = torch.cat([torch.arange(len(row)).repeat_interleave(torch.tensor(row)) for row in rows]).to(
        device
    )
    positions[mask == 1] = torch.cat([torch.arange(2, 2 + size) for row in rows for size in row]).to(device)
    sizes = [size for row in rows for size in (*row, mask.shape[1] - sum(row))]
    bounds = torch.tensor([0, *sizes], dtype=torch.int32, device=device).cumsum(0)
    square = (numbers[:, :, None] == numbers[:, None]) & mask[:, None].bool()
    return inputs, {
        "position_ids": {"position_ids": positions},
        "seq_idx": {"seq_idx": numbers},
        "cu_seq_lens": {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds},
        "all": {"position_ids": positions, "seq_idx": numbers, "cu_seq_lens_q": bounds},
        "square": {"position_ids": positions, "attention_mask": additive(square[:, None])},
    }


@pytest.mark.parametrize("mark", ["position_ids", "seq_idx", "cu_seq_lens", "all", "square"])
def test_packed_sequences_equal_separate_ones(device, mark, fused_calls):
    """The row is longer than the table of positions, and two of its sequences have more blocks than the budget."""
    rows = [[5, 128, 1, 40], [100, 33]]
    model, (inputs, marks) = fused(tiny_mra().to(device)).train(), packed(rows, device)
    model.gradient_checkpointing_enable({"use_reentrant": True})
    tokens = inputs["attention_mask"].bool()
    sequences = inputs["input_ids"][tokens].split([size for row in rows for size in row])
    got = run(model, inputs | marks[mark], lambda **given: [model(**given).logits[tokens]])
    assert [call.args[3].shape for call in fused_calls[:3]] == [(2, 5), (2, 128), (2, 40)]
    assert_close(got, run(model, {}, lambda: [torch.cat([model(ids[None]).logits[0] for ids in sequences])]))


@torch.no_grad()
def test_the_flattening_collator():
    model, sequences = fused(tiny_mra()), batch([50, 50])["input_ids"]
    collator = transformers.DataCollatorWithFlattening(
        position_ids_start=2, return_seq_idx=True, return_flash_attn_kwargs=True
    )
    logits = model(**collator([{"input_ids": ids} for ids in sequences])).logits
    assert error(logits.view(2, 50, -1), model(sequences).logits) < 1e-5


@torch.no_grad()
def test_gaps_and_padding_in_the_positions_are_no_restart(device, fused_calls):
    inputs = batch([40, 9], device)
    mask = inputs["attention_mask"]
    mask[0, :3] = mask[0, 20] = 0
    fused(tiny_mra().to(device))(**inputs, position_ids=2 * mask.cumsum(1) * mask + 1)
    assert torch.equal(fused_calls[0].args[3], mask.bool())


def test_packed_sequences_are_refused_where_a_layer_is_stock():
    model, (inputs, marks) = fused(tiny_mra()), packed([[20, 12]], "cpu")
    hub_kernels.disable(model.mra.encoder.layer[0])
    with pytest.raises(ValueError, match="some layers run transformers' own"):
        model(**inputs, **marks["position_ids"])


@torch.no_grad()
def test_a_compiled_model_checks_too():
    torch.compiler.reset()
    model, (inputs, marks) = fused(tiny_mra(num_hidden_layers=1)), packed([[20, 12], [9]], "cpu")
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    ids, mask = inputs["input_ids"], additive(inputs["attention_mask"].bool())
    loss = compiled(ids, mask, position_ids=torch.arange(2, 34).repeat(2, 1), labels=ids).loss
    assert error(loss, model(**inputs, labels=ids).loss) < 1e-5
    with pytest.raises(RuntimeError, match="got packed sequences"):
        compiled(ids, mask, **marks["position_ids"], labels=ids)
