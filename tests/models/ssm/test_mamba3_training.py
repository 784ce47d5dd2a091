"""Training: the loss, packing, checkpointing, PEFT, compilation, and a run on real text."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from transformers import DataCollatorWithFlattening, Trainer, TrainingArguments

from hub_kernels.models import Mamba3Cache, Mamba3Decoder

from .cases import USUAL_DTYPE, VECTORS, assert_all_near, assert_near, gradients, small_model, tokens

LENGTHS = [13, 70, 1, 8]


def summed_loss(model, rows):
    return sum(F.cross_entropy(model(row[None]).logits[0, :-1].float(), row[1:], reduction="sum") for row in rows)


def packed(rows, device="cpu", **options):
    batch = DataCollatorWithFlattening(**options)([{"input_ids": row.tolist()} for row in rows])
    return {name: value.to(device) if torch.is_tensor(value) else value for name, value in batch.items()}


@pytest.mark.parametrize("marks", ["return_position_ids", "return_seq_idx", "return_flash_attn_kwargs"])
def test_packed_sequences_equal_separate_ones(device, marks):
    model, rows = small_model(device).train(), tokens(sum(LENGTHS), device=device).split(LENGTHS)
    batch = packed(rows, device, **{"return_position_ids": False, marks: True})
    output = model(**batch, num_items_in_batch=1)
    assert_near(output.logits[0], torch.cat([model(row[None]).logits[0] for row in rows]), model.dtype)
    if device == "cpu":
        assert_all_near(gradients(model, output.loss), gradients(model, summed_loss(model, rows)))


@pytest.mark.cpu_only
def test_rows_that_are_both_packed_and_padded(device):
    model, ids = small_model().train(), tokens(2, 10)
    positions = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 0, 0, 0], [1, 1, 0, 1, 2, 3, 4, 0, 1, 2]])
    mask = torch.tensor([[1] * 7 + [0] * 3, [0] * 2 + [1] * 8])
    labels = ids.masked_fill((positions == 0) | (mask == 0), -100)
    loss = model(ids, mask, positions, labels=labels, num_items_in_batch=1).loss
    expected = summed_loss(model, [ids[0, :3], ids[0, 3:7], ids[1, 2:7], ids[1, 7:]])
    assert_all_near(gradients(model, loss), gradients(model, expected))


def test_gradients_pass_through_a_cache():
    model, ids = small_model().train(), tokens(2, 12)
    cache = Mamba3Cache(model.config)
    logits = torch.cat([model(piece, cache=cache).logits for piece in ids.split([6, 1, 5], 1)], 1)
    with torch.no_grad():
        model(ids[:, :1], cache=cache)
    assert_all_near(gradients(model, logits.square().sum()), gradients(model, model(ids).logits.square().sum()))


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_changes_nothing(device, reentrant):
    model, batch = small_model(device).train(), packed(tokens(30).split([9, 21]), device)
    expected = gradients(model, model(**batch).loss)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    calls = []
    model.backbone.layers[0].mixer.register_forward_pre_hook(lambda *_: calls.append(1))
    assert_all_near(gradients(model, model(**batch, use_cache=True).loss), expected, model.dtype)
    assert len(calls) == 2
    with pytest.raises(ValueError, match="gradient checkpointing"):
        model(**batch, cache=Mamba3Cache(model.config))


def test_a_residual_beyond_the_range_of_float16():
    model, embeddings = small_model(), 1e6 * torch.randn(1, 5, 32)
    expected = model(inputs_embeds=embeddings).logits
    assert_near(model.half()(inputs_embeds=embeddings).logits, expected, torch.bfloat16)


def test_lora_trains_every_projection_and_generates(tmp_path):
    peft = pytest.importorskip("peft", exc_type=ImportError)
    config = peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM", init_lora_weights=False)
    model, ids = peft.get_peft_model(small_model(), config).train(), tokens(2, 11)
    model.gradient_checkpointing_enable()
    grads = gradients(model, model(input_ids=ids, labels=ids).loss)
    assert len(grads) == 1 + 2 * 4 * 2 and all(grad.any() for grad in grads.values())

    model.eval().save_pretrained(tmp_path)
    merged = peft.PeftModel.from_pretrained(small_model(), tmp_path).merge_and_unload()
    assert_near(model(input_ids=ids).logits, merged(ids).logits)
    expected = merged.generate(ids, max_new_tokens=5)
    assert not torch.equal(small_model().generate(ids, max_new_tokens=5), expected)
    assert torch.equal(model.generate(input_ids=ids, max_new_tokens=5), expected)
    assert torch.equal(Mamba3Decoder(model, 2).generate(input_ids=ids, max_new_tokens=5), expected)


@pytest.mark.slow
def test_one_compiled_graph_trains_on_every_length(device):
    model = small_model(device, num_hidden_layers=1).train()
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for length in (20, 30, 40):
        batch = packed(tokens(length).split([7, length - 7]), device)
        batch["attention_mask"] = (torch.arange(length, device=device) < length - 3)[None]
        assert_all_near(gradients(model, compiled(**batch).loss), gradients(model, model(**batch).loss), model.dtype)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1


@pytest.mark.cpu_only
def test_the_trainer_trains_and_evaluates_on_packed_rows(device, tmp_path):
    pytest.importorskip("accelerate")
    model, rows = small_model(), tokens(sum(LENGTHS)).split(LENGTHS)
    data = [{"input_ids": row.tolist()} for row in rows]
    options = {"max_steps": 3, "learning_rate": 1e-2, "use_cpu": True, "save_strategy": "no", "disable_tqdm": True}
    arguments = TrainingArguments(tmp_path, report_to=[], **options)
    trainer = Trainer(model, arguments, DataCollatorWithFlattening(), train_dataset=data, eval_dataset=data)
    before = trainer.evaluate()["eval_loss"]
    assert before == pytest.approx(summed_loss(model, rows).item() / (sum(LENGTHS) - len(LENGTHS)), rel=1e-4)
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < before - 0.2


@pytest.mark.cpu_only
def test_label_smoothing_is_on_the_next_token(device, tmp_path):
    pytest.importorskip("accelerate")
    model, ids = small_model(), tokens(3, 9)
    arguments = TrainingArguments(tmp_path, label_smoothing_factor=0.1, use_cpu=True, report_to=[])
    loss = Trainer(model, arguments).compute_loss(model, {"input_ids": ids, "labels": ids})
    assert_near(loss, F.cross_entropy(model(ids).logits[:, :-1].mT, ids[:, 1:], label_smoothing=0.1))


@pytest.mark.cpu_only
@pytest.mark.parametrize("hidden", [(0, 1, 2), (0, 4, 5, 11)], ids=["left", "anywhere"])
def test_gradients_skip_padding(device, hidden):
    model, ids, mask = small_model().train(), tokens(2, 12), torch.ones(2, 12, dtype=torch.bool)
    mask[0, list(hidden)] = False
    expected = sum(model(row[kept][None]).logits.square().sum() for row, kept in zip(ids, mask, strict=True))
    assert_all_near(gradients(model, model(ids, mask).logits.square().sum()), gradients(model, expected))


def losses_on_text(model, text, autocast):
    optimizer, losses = torch.optim.AdamW(model.parameters(), 5e-3), []
    starts = torch.randint(len(text) - 48, (40, 4), generator=torch.Generator().manual_seed(0))
    for batch in text.unfold(0, 48, 1)[starts].to(model.device):
        with torch.autocast(model.device.type, torch.bfloat16, enabled=autocast):
            loss = model(batch, labels=batch).loss
        gradients(model, loss)
        optimizer.step()
        losses.append(loss.item())
    return torch.tensor(losses)


@pytest.mark.parametrize("mimo", [False, True])
def test_the_loss_on_real_text_falls_as_the_references_does(device, fallbacks, mimo):
    text = torch.tensor(list((VECTORS / "gettysburg.txt").read_text().encode()))
    options = {"vocab_size": 128, "initializer_range": 0.02, "tie_word_embeddings": True, "is_mimo": mimo}
    model = small_model(device, torch.float32, **options).train()
    in_float64 = copy.deepcopy(model).double()
    losses = losses_on_text(model, text, autocast=USUAL_DTYPE[device] != torch.float32)
    assert not fallbacks
    expected = losses_on_text(in_float64, text, autocast=False)
    assert fallbacks

    assert (losses - expected).abs().max() < (1e-3 if device == "cpu" else 0.1)
    # No model that ignores the context can do better than the entropy of the letters.
    entropy = torch.special.entr(text.bincount() / len(text)).sum()
    assert losses[0] > math.log(128) - 0.2 and losses[-5:].mean() < entropy - 0.3
