"""MRA models in use: LoRA, checkpointing, compilation and CUDA graphs."""

import copy

import peft
import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import hub_kernels

from ..harness import captured
from .compare import error
from .mra_models import (  # noqa: F401 (one is a fixture)
    ALL_BLOCKS,
    assert_close,
    batch,
    fused,
    no_stock_kernel,
    run,
    run_exact,
    tiny_mra,
)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(device, reentrant, fused_calls):
    model, inputs = fused(tiny_mra().to(device)).train(), batch([128, 100], device)
    expected = run(model, inputs)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_close(run(model, inputs), expected, 1e-6)
    assert len(fused_calls) == 2 + 4


@pytest.mark.parametrize("head", ["MraForMaskedLM", "MraForSequenceClassification", "MraForTokenClassification"])
def test_accumulated_batches_equal_one_large_batch(head, tmp_path):
    """The samples have different counts of labels, and one has none."""
    inputs = batch([40, 40, 40, 40])
    labels = (inputs["input_ids"] % 2).masked_fill(torch.arange(40) >= torch.tensor([[30], [0], [3], [11]]), -100)
    inputs["labels"] = labels[:, 0] if "Sequence" in head else labels
    rows = [{name: tensor[row] for name, tensor in inputs.items()} for row in range(4)]

    def train(steps):
        model = tiny_mra(head, num_hidden_layers=1)
        sizes = {"per_device_train_batch_size": 4 // steps, "gradient_accumulation_steps": steps, "max_steps": 1}
        options = {"logging_steps": 1, "save_strategy": "no", "use_cpu": True, "disable_tqdm": True}
        trainer = transformers.Trainer(model, transformers.TrainingArguments(tmp_path, **sizes, **options), None, rows)
        hub_kernels.enable(model)
        trainer.train()
        return [trainer.state.log_history[0][name] for name in ("loss", "grad_norm")]

    whole = train(1)
    assert whole[0] == pytest.approx(fused(tiny_mra(head, num_hidden_layers=1))(**inputs).loss.item(), rel=1e-4)
    assert train(4) == pytest.approx(whole, rel=1e-4)


def test_lora(device):
    lora = peft.LoraConfig(task_type="SEQ_CLS", target_modules=["query", "key", "value"], init_lora_weights=False)
    model = peft.get_peft_model(tiny_mra("MraForSequenceClassification", **ALL_BLOCKS).to(device), lora)
    inputs = batch([70, 33], device)
    got = run(fused(model), inputs)
    assert sum("lora_" in name for name in got) == 12
    assert_close(got, run_exact(model, inputs))


def test_prompt_tuning():
    prompt = peft.PromptTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=5)
    model = fused(peft.get_peft_model(tiny_mra("MraForSequenceClassification"), prompt))
    inputs = batch([70, 33])
    got = run(model, inputs)
    assert got["prompt_encoder.default.embedding.weight"].any()
    assert error(got["output"][1:], model(**{name: tensor[1:, :33] for name, tensor in inputs.items()}).logits) < 1e-5


def test_compiled_model_matches_eager(device):
    torch.compiler.reset()
    model = fused(tiny_mra(num_hidden_layers=1).to(device))
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    inputs = batch([128, 100], device)
    assert_close(run(model, inputs, compiled), run(model, inputs), 1e-5)


@pytest.mark.usefixtures("everywhere")
@torch.no_grad()
def test_compiled_model_follows_lengths_and_the_switch():
    """The count of graphs rules out a break. `fullgraph` would too, but torch 2.11 can't trace the stock code whole."""
    graphs = []
    torch.compiler.reset()
    model = tiny_mra("MraModel", num_hidden_layers=1)
    stock, ours = copy.deepcopy(model), fused(model)
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    hub_kernels.enable()
    for length in (40, 70, 128):
        ids = batch([length, length])["input_ids"]
        assert error(compiled(ids)[0], ours(ids)[0]) < 1e-5
    assert len(graphs) == 2
    hub_kernels.disable(stock)
    hub_kernels.disable(model)
    assert error(compiled(ids)[0], stock(ids)[0]) < 1e-5 < error(stock(ids)[0], ours(ids)[0])


@torch.no_grad()
def test_nothing_grows_with_the_square_of_the_length():
    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            out = op(*args, **kwargs or {})
            sizes.extend(each.numel() for each in (out if isinstance(out, tuple) else [out]) if torch.is_tensor(each))
            return out

    sizes, model, inputs = [], fused(tiny_mra("MraModel", max_position_embeddings=2048)), batch([2048, 900])
    with Sizes():
        hidden = model(**inputs).last_hidden_state
    assert max(sizes) == hidden.numel()


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize("masked", [False, True])
@torch.no_grad()
def test_cuda_graph(device, masked):
    """A capture fails if anything waits for the GPU."""
    model, inputs = fused(tiny_mra().to(device)), batch([128, 100], device)
    ids, mask = inputs["input_ids"], inputs["attention_mask"] if masked else None
    graph, logits = captured(lambda: model(ids, mask).logits)
    for tensor in inputs.values():
        tensor.copy_(tensor.flip(0))
    graph.replay()
    assert error(logits, model(ids, mask).logits) < 1e-5
