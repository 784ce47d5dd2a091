"""The scripts that learn labels, and what they report on held-out rows."""

import json

import pytest
import torch
import transformers

NAMES = ["cup", "jug", "lid", "mug", "pot", "urn"]


def rows(multi):
    return [{"text": name * 4, "labels": [name, NAMES[row - 1]][: 1 + multi]} for row, name in enumerate(NAMES)]


def precision(logits, held_out, k):
    best = [{NAMES[index] for index in row} for row in logits.topk(k).indices.tolist()]
    return sum(len(some & {*row["labels"]}) for some, row in zip(best, held_out, strict=True)) / k / len(held_out)


def test_the_label_head_keeps_its_names_and_reports_precision(finetune, saved, tmp_path):
    held_out = [*rows(multi=True)[:4], {"text": "new", "labels": ["pot", "never seen"]}]
    data = ["--data", saved(rows(multi=True)), "--eval-data", saved(held_out, "test.jsonl")]
    trainer = finetune("xmc", "--tiny", "--max-steps", 8, *data, "--per-device-eval-batch-size", 2)
    inputs = trainer.processing_class([row["text"] for row in held_out], padding=True, return_tensors="pt")
    logits = trainer.model(**inputs).last_hidden_state[:, 0] @ trainer.head.weight.T + trainer.head.bias
    for k in (1, 3, 5):
        assert trainer.scores[-1][1][f"eval_P@{k}"] == pytest.approx(precision(logits, held_out, k))
    assert json.loads((tmp_path / "out/labels.json").read_text()) == NAMES

    fewer = saved([{"text": "a", "label": "pot"}])
    again = finetune("xmc", "--model", tmp_path / "out", "--data", fewer, "--max-steps", 1, folder="again")
    assert (again.train_dataset[0]["labels"], again.names) == ([4], NAMES)


def test_held_out_sparse_rows_need_the_same_header(finetune, saved):
    arguments = ["xmc", "--max-steps", 1, "--data", saved("0 0:1\n1 1:1\n", "a.txt"), "--eval-data"]
    trainer = finetune(*arguments, saved("1,7 1:1 9:1\n", "b.txt"))
    assert list(trainer.eval_dataset) == [{"features": [1], "values": [1], "labels": [1]}]
    with pytest.raises(SystemExit, match="their headers differ"):
        finetune(*arguments, saved("1 10 8\n1,7 1:1 9:1\n", "b.txt"), folder="other")


def test_a_model_that_cannot_fit_is_refused_before_it_is_made(finetune, saved):
    with pytest.raises(SystemExit, match="1000000000 labels and 1000000000 features need 5120 GB"):
        finetune("xmc", "--data", saved("1 1000000000 1000000000\n0 0:1\n", "a.txt"))


@pytest.mark.parametrize("multi", [False, True])
def test_bert_becomes_a_classifier_of_long_texts(finetune, saved, with_tokenizer, tmp_path, multi):
    sizes = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=260, max_position_embeddings=8, **sizes)
    tokenizer = with_tokenizer(transformers.BertForMaskedLM(config), "bert")
    data = saved(rows(multi))
    arguments = ["mra", "--model", tmp_path / "bert", "--classify", "--data", data, "--eval-data", data, "--resume"]
    arguments += ["--length", 32, "--learning-rate", 0.01, "--per-device-train-batch-size", 6]
    finetune(*arguments, "--max-steps", 1)
    (_, before), (_, after) = finetune(*arguments, "--max-steps", 10).scores
    assert after["eval_loss"] < before["eval_loss"] - 0.05

    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "out")
    assert (model.config.model_type, list(model.config.id2label.values())) == ("mra", NAMES)
    logits = model(torch.tensor([tokenizer.encode(f"<s>{row['text']}</s>") for row in rows(multi)])).logits
    expected = {f"eval_P@{k}": k for k in (1, 3, 5)} if multi else {"eval_accuracy": 1}
    assert after == pytest.approx(after | {name: precision(logits, rows(multi), k) for name, k in expected.items()})
    assert after.keys() == {"eval_loss", *expected}


def test_held_out_masks_are_the_same_at_each_evaluation_and_batch_size(finetune, saved):
    text = saved("Four score and seven years ago. " * 9, "a.txt")
    trainer = finetune("mra", "--tiny", "--max-steps", 2, "--eval-data", text, "--eval-steps", 1)
    assert [step for step, _ in trainer.scores] == [0, 1, 2]
    losses = []
    for row in trainer.eval_dataset:
        logits, labels = trainer.model(torch.tensor([row["input_ids"]])).logits[0], torch.tensor(row["labels"])
        losses += torch.nn.functional.cross_entropy(logits, labels, reduction="none")[labels >= 0].tolist()
    assert trainer.scores[-1][1]["eval_loss"] == pytest.approx(sum(losses) / len(losses), rel=1e-5)
