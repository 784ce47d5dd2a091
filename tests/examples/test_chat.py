"""Supervised fine-tuning learns the assistant's turns, and its adapters fit the model that they were made for."""

import importlib
import itertools
import math

import peft
import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

import hub_kernels

from .conftest import chat

CHATS = [chat("a" * (row % 4), "b" * (1 + row % 3), "c", "d" * row) for row in range(7)]
TURNS = "{% for m in messages %}<s>{{ m.role[0] }}:{{ BODY }}END{% endfor %}{{ '<s>a:' * add_generation_prompt }}"


@pytest.fixture
def learnt(finetune, monkeypatch):
    """Runs the script up to its training, and returns the conversations that it would learn."""
    monkeypatch.setattr(importlib.import_module("training"), "run", lambda trainer, *_: trainer)
    return lambda *arguments: conversations(finetune("moe", "--tiny", "--full", *arguments))


def conversations(trainer):
    """The text of each one, with its labelled tokens in brackets."""
    texts = []
    for row in trainer.train_dataset:
        starts = [index for index, position in enumerate(row["position_ids"]) if position == 0]
        for start, end in itertools.pairwise([*starts, None]):
            pairs = zip(row["input_ids"][start:end], row["labels"][start:end], strict=True)
            runs = itertools.groupby(pairs, key=lambda pair: pair[0] == pair[1])
            parts = [(kept, trainer.processing_class.decode([one for one, _ in run])) for kept, run in runs]
            texts.append("".join(f"[{text}]" if kept else text for kept, text in parts))
    return sorted(texts)


def loss_alone(model, tokenizer, chats):
    """The loss of a token of the answers, with each of them after its own prompt."""
    losses = []
    for row, turn in itertools.product(chats, (1, 3)):
        prompt = tokenizer.apply_chat_template(row["messages"][:turn], add_generation_prompt=True)["input_ids"]
        ids = torch.tensor(tokenizer.apply_chat_template(row["messages"][: turn + 1])["input_ids"])
        logits = model.eval()(ids[None]).logits[0, len(prompt) - 1 : -1]
        losses += torch.nn.functional.cross_entropy(logits, ids[len(prompt) :], reduction="none").tolist()
    return sum(losses) / len(losses)


@pytest.mark.parametrize(
    ("body", "end", "expected"),
    [
        ("m.content", "</s> ", ["<s>u:q</s> <s>a:[x-y</s>] <s>u:r</s> <s>a:[z</s>]"]),
        ("m.content[0].text", "</s>", ["<s>u:q</s><s>a:[x-y</s>]<s>u:r</s><s>a:[z</s>]"]),
        (  # It drops the reasoning of earlier turns.
            "m.content.split('-')[-1] if not loop.last else m.content",
            "</s>",
            ["<s>u:q</s><s>a:[x-y</s>]", "<s>u:q</s><s>a:y</s><s>u:r</s><s>a:[z</s>]"],
        ),
        ("m.content", "", ["<s>u:q<s>a:[x-y</s>]", "<s>u:q<s>a:x-y<s>u:r<s>a:[z</s>]"]),  # It never ends a turn.
    ],
)
def test_only_answers_have_labels(learnt, saved, body, end, expected):
    template = saved(TURNS.replace("BODY", body).replace("END", end), "chat.jinja")
    assert learnt("--data", saved([chat("q", "x-y", "r", "z", "unanswered")]), "--chat-template", template) == expected


def test_prompts_and_completions(learnt, saved):
    pairs = saved('prompt,completion\n"1, 2,", 3\n', "a.csv")
    assert learnt("--data", pairs) == ["<s>user: 1, 2,</s><s>assistant: [ 3</s>]"]
    assert learnt("--data", pairs, "--chat-template", "none") == ["1, 2,[ 3</s>]"]

    *prompt, answer = chat("q", "given", "r", "z")["messages"]
    turns = saved([{"prompt": prompt, "completion": [answer]}])
    assert learnt("--data", turns) == ["<s>user: q</s><s>assistant: given</s><s>user: r</s><s>assistant: [z</s>]"]


def test_nothing_is_left_out_unasked(learnt, saved):
    arguments = ["--length", 24, "--data", saved([chat("", ""), chat("", "b" * 9)])]
    with pytest.raises(SystemExit, match=r"line 2: expected at most 24 tokens .* pass --length 30, or --truncate"):
        learnt(*arguments)
    assert learnt(*arguments, "--truncate")[1] == "<s>user: </s><s>assistant: [bbbb]"

    call = {"role": "assistant", "tool_calls": [{"function": {"name": "add"}}]}
    saved([{"messages": [*chat("q")["messages"], call]}])
    with pytest.raises(SystemExit, match=r'line 1: .* leaves out "tool_calls"'):
        learnt(*arguments)
    with pytest.raises(SystemExit, match="expected a chat template"):
        learnt(*arguments, "--chat-template", "none")


@pytest.mark.parametrize("script", ["moe", "mamba3"])
def test_the_held_out_loss_of_packed_rows_is_that_of_each_answer_alone(finetune, saved, script, capsys):
    data = saved(CHATS)
    arguments = ["--data", data, "--eval-data", data, "--length", 128, "--per-device-eval-batch-size", 3]
    trainer = finetune(script, "--tiny", "--max-steps", 4, *arguments)
    (_, before), (_, after) = trainer.scores
    assert len(trainer.train_dataset) == 4 and len(conversations(trainer)) == len(CHATS)
    assert after["eval_loss"] == pytest.approx(loss_alone(trainer.model, trainer.processing_class, CHATS), rel=1e-6)
    assert after["eval_loss"] < before["eval_loss"]
    shown = f"at step 4: eval_loss {after['eval_loss']:.4f}, eval_perplexity {math.exp(after['eval_loss']):.4f}"
    assert shown in capsys.readouterr().out


def qwen_with_vision():
    text = {"vocab_size": 264, "hidden_size": 64, "num_hidden_layers": 2, "num_experts": 4, "num_experts_per_tok": 2}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32, "moe_intermediate_size": 32}
    text |= {"shared_expert_intermediate_size": 32, "layer_types": ["linear_attention", "full_attention"]}
    text |= {f"linear_{part}_head_dim": 16 for part in ("key", "value")}
    text |= {f"linear_num_{part}_heads": 2 for part in ("key", "value")}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
    config = transformers.Qwen3_5MoeConfig(text_config=text, vision_config=vision | {"num_position_embeddings": 16})
    return transformers.Qwen3_5MoeForConditionalGeneration(config)


def dense():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=260, **sizes))


@pytest.mark.filterwarnings("ignore:Found unexpected adapter keys")
@pytest.mark.parametrize(
    ("make", "parts"),
    [(qwen_with_vision, ["linear_attn.", "self_attn.", ".experts."]), (dense, ["self_attn.", "mlp."])],
)
def test_adapters_fit_each_class_and_merge(finetune, saved, with_tokenizer, tmp_path, make, parts, capsys):
    with_tokenizer(base := make(), "base")
    saved("{}", "base/preprocessor_config.json")
    arguments = ["moe", "--model", tmp_path / "base", "--data", saved(CHATS[:2]), "--learning-rate", 0.01, "--resume"]
    finetune(*arguments, "--max-steps", 1)
    trainer = finetune(*arguments, "--max-steps", 2, "--eval-data", saved(CHATS[:2]))
    moved = [name for name, one in trainer.model.named_parameters() if "lora_B" in name and one.any()]
    assert {next(part for part in parts if part in name) for name in moved} == {*parts}

    merge = importlib.import_module("merge_lora").main
    merge([str(tmp_path / "out"), str(tmp_path / "merged")])
    hub_kernels.disable()
    ids, out = torch.arange(4, 20)[None], tmp_path / "out"
    expected = trainer.model.eval()(ids).logits
    assert (expected - base.eval()(ids).logits).abs().max() > 0.01
    for model in [
        peft.PeftModel.from_pretrained(type(base).from_pretrained(tmp_path / "base"), out),
        peft.AutoPeftModelForCausalLM.from_pretrained(out),
        AutoModelForCausalLM.from_pretrained(tmp_path / "merged"),
        merged := type(base).from_pretrained(tmp_path / "merged"),
    ]:
        torch.testing.assert_close(model(ids).logits, expected, rtol=1e-4, atol=1e-5)
    held_out = loss_alone(merged, AutoTokenizer.from_pretrained(tmp_path / "merged"), CHATS[:2])
    assert trainer.scores[-1][1]["eval_loss"] == pytest.approx(held_out, rel=1e-5)
    assert merged.state_dict().keys() == base.state_dict().keys()
    assert (tmp_path / "merged/preprocessor_config.json").exists() == (make is qwen_with_vision)

    for arguments, message in [
        ([out, tmp_path / "base"], "expected a new folder"),
        ([out, tmp_path / "again", "--model", tmp_path / "merged"], "has other weights"),
    ]:
        with pytest.raises(SystemExit):
            merge(list(map(str, arguments)))
        assert message in capsys.readouterr().err


@pytest.mark.parametrize("packs", ["as it loads", "a packed checkpoint"])
def test_four_bits_train_resume_and_merge(packs, finetune, saved, with_tokenizer, tmp_path):
    with_tokenizer(AutoModelForCausalLM.from_config(importlib.import_module("finetune_moe").TINY), "base")
    arguments = ["moe", "--model", tmp_path / "base", "--data", saved(CHATS[:2]), "--learning-rate", 0.01, "--resume"]
    if packs == "a packed checkpoint":
        config = hub_kernels.PackedConfig("int4")
        with_tokenizer(AutoModelForCausalLM.from_pretrained(tmp_path / "base", quantization_config=config), "packed")
        arguments[2] = tmp_path / "packed"
        assert all(
            one.requires_grad
            for one in finetune(*arguments, "--max-steps", 1, "--full", folder="full").model.parameters()
        )
    four_bits = ["--4bit"] * (packs == "as it loads")
    finetune(*arguments, *four_bits, "--max-steps", 1)
    if four_bits:
        with pytest.raises(SystemExit, match="expected the --4bit that made"):
            finetune(*arguments, "--max-steps", 2)
    model = finetune(*arguments, *four_bits, "--max-steps", 2).model.eval()
    assert sum(hasattr(one, "codes") for one in model.parameters()) == 12

    importlib.import_module("merge_lora").main([str(tmp_path / "out"), str(tmp_path / "merged")])
    hub_kernels.disable()
    ids, merged = torch.arange(4, 20)[None], AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(merged(ids).logits, model(ids).logits, rtol=1e-4, atol=1e-5)
    with model.disable_adapter():
        assert (merged(ids).logits - model(ids).logits).abs().max() > 0.01
