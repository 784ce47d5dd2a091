"""A switched model's loss and gradients are stock's."""

import accelerate
import peft
import pytest
import torch
import transformers
from torch.utils.checkpoint import checkpoint

import hub_kernels
from hub_kernels.integrations.loss import habit

from ..models.ssm import cases as mamba
from .compare import error
from .loss_places import in_all_dtypes, on_both_paths, step, trained_and_frozen
from .losses import HEADS, batch, gradients, stock_lm, switched

# The loss


@in_all_dtypes
@on_both_paths
@pytest.mark.parametrize("head", HEADS)
def test_loss_and_gradients(place, head, kernel, path):
    place.check(step(place.batch()), place.stock(head), [kernel])
    assert place.counts == {path: 1}


def options_of(name, labels):
    return {
        "count": {"num_items_in_batch": 150},
        "count as a tensor": {"num_items_in_batch": torch.tensor(150)},
        "shift_labels": {"shift_labels": labels.flip(1)},
        "ignore_index": {"labels": labels.clamp_min(7), "ignore_index": 7},
        "last logits": {"logits_to_keep": 20, "labels": labels[:, -20:]},
        "chosen logits": {"logits_to_keep": torch.arange(1, 21, device=labels.device), "labels": labels[:, 1:21]},
        "tuple": {"return_dict": False},
    }[name]


@on_both_paths
@pytest.mark.parametrize(
    "name", ["count", "count as a tensor", "shift_labels", "ignore_index", "last logits", "chosen logits", "tuple"]
)
def test_options(place, name, kernel, path):
    place.check(step(place.batch(**options_of(name, place.batch()["labels"]))), place.stock("capped"), [kernel])
    assert place.counts == {path: 1}


@in_all_dtypes
@on_both_paths
@pytest.mark.parametrize("count", [None, 0, 5])
def test_a_batch_of_ignored_tokens_has_no_gradient(place, count, kernel, path):
    stock = place.stock("biased")
    inputs = place.batch(labels=torch.full_like(place.batch()["labels"], -100), num_items_in_batch=count)
    got, expected = step(inputs)(switched(stock, [kernel])), step(inputs)(stock)
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)
    assert place.counts == {path: 1}


@on_both_paths
@trained_and_frozen
def test_autocast(place, frozen, kernel, path):
    place.dtype, stock = torch.bfloat16, stock_lm("biased", frozen=frozen).to(place.device)
    place.check(step(place.batch(), lambda: torch.autocast(place.device, torch.bfloat16)), stock, [kernel])
    assert place.counts == {path: 1}


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_layers(place, reentrant):
    stock = place.stock("capped").train()
    stock.gradient_checkpointing_enable({"use_reentrant": reentrant})
    place.check(step(place.batch()), stock, ["gemm", "rowwise"])
    assert place.counts == {"fused": 1}


def test_a_checkpointed_model_takes_the_same_path_again(place):
    def program(model):
        for _ in range(habit.CALLS_SEEN + 1):
            outputs = checkpoint(lambda: model(**place.batch()), use_reentrant=False)
            outputs.logits.max()
            outputs.loss.backward()
        return gradients(model)

    place.check(program, place.stock("capped"))


def test_a_retained_graph(place):
    def program(model):
        loss = model(**place.batch()).loss
        (3 * loss).backward(retain_graph=True)
        loss.backward()
        return gradients(model)

    place.check(program, place.stock("tied"))


def test_our_own_language_model(place):
    stock = mamba.small_model().to(place.device)
    ids = mamba.tokens(4, 40).to(place.device)
    place.dtype, inputs = torch.bfloat16, {"input_ids": ids, "labels": ids}
    got, expected = (
        step(inputs, lambda: torch.autocast(place.device, torch.bfloat16))(model) for model in (switched(stock), stock)
    )
    assert place.counts == {"fused": 1}
    assert error(got["loss"], expected["loss"]) < 1e-3
    assert all(error(got[name], one) < mamba.GRADIENT_BOUNDS[torch.bfloat16] for name, one in expected.items())


# Heads and losses that aren't stock's


def with_hook(model):
    model.lm_head.register_forward_hook(lambda module, args, logits: logits.sin())
    return model


def with_lora(model):
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False))


@pytest.mark.parametrize("change", [with_hook, with_lora])
def test_a_changed_head_is_called(place, change):
    stock = change(place.stock())
    place.check(step(place.batch()), stock, ["gemm", "rowwise"])
    assert place.counts == {"rows": 1}


def test_lora_elsewhere_leaves_the_head_fused(place):
    stock = peft.get_peft_model(place.stock(), peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
    place.check(step(place.batch()), stock)
    assert place.counts == {"fused": 1}


def test_an_offloaded_head_is_called(place):
    stock = place.stock()
    model = switched(stock, ["gemm", "rowwise"])
    accelerate.cpu_offload(model.lm_head, execution_device=torch.device(place.device))
    with torch.no_grad():
        assert error(model(**place.batch()).loss, stock(**place.batch()).loss) < 1e-3
    assert place.counts == {"rows": 1}
    assert any("a head with hooks" in row.reason for row in hub_kernels.report(model))


def test_a_loss_function_of_ones_own_gets_real_logits(place):
    def loss_function(logits, labels, **_):
        assert type(logits) is torch.Tensor
        return logits.float().square().mean()

    stock = place.stock()
    stock.loss_function = loss_function
    place.check(step(place.batch()), stock, ["gemm", "rowwise"])
    assert not place.counts


# Trainer and Accelerate


@pytest.fixture
def _fresh_accelerate():
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def trained(model, folder, device, **options):
    inputs = batch(rows=16)
    rows = [
        {"input_ids": ids, "labels": labels} for ids, labels in zip(inputs["input_ids"], inputs["labels"], strict=True)
    ]
    sizes = {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 4, "gradient_accumulation_steps": 2}
    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "use_cpu": device == "cpu"}
    arguments = transformers.TrainingArguments(
        folder, optim="sgd", learning_rate=0.5, max_steps=2, **sizes | quiet | options
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)
    return trainer, trainer.train().training_loss


@pytest.mark.usefixtures("_fresh_accelerate")
@pytest.mark.parametrize("options", [{}, {"bf16": True}, {"label_smoothing_factor": 0.1}], ids=str)
def test_trainer(place, options, tmp_path):
    stock = place.stock("divided") if "bf16" not in options else stock_lm("divided")
    model, start = switched(stock), stock.lm_head.weight.detach().cpu().clone()
    (ours, loss), (theirs, expected) = (trained(one, tmp_path, place.device, **options) for one in (model, stock))
    bound = 1e-4 if place.dtype == torch.float32 and "bf16" not in options else 2e-2
    assert loss == pytest.approx(expected, rel=bound / 10)
    if model.dtype == torch.float32:  # 16 bits round most of a step away
        assert error(model.lm_head.weight.cpu() - start, stock.lm_head.weight.cpu() - start) < bound
    assert ours.evaluate()["eval_loss"] == pytest.approx(theirs.evaluate()["eval_loss"], rel=bound / 10)
    # To smooth labels, Trainer keeps them from the model.
    assert place.counts == ({} if "label_smoothing_factor" in options else {"fused": 8})

    ours.compute_metrics = theirs.compute_metrics = lambda results: {"spread": results.predictions.std(-1).mean()}
    assert ours.evaluate()["eval_spread"] == pytest.approx(theirs.evaluate()["eval_spread"], rel=bound / 10)


@pytest.mark.usefixtures("_fresh_accelerate")
@pytest.mark.parametrize("precision", ["bf16", pytest.param("fp16", marks=pytest.mark.gpu)])
@trained_and_frozen
def test_accelerate(place, precision, frozen):
    if (precision, place.device) == ("fp16", "cpu"):
        pytest.skip("Accelerate has fp16 only on a GPU")
    scaler = accelerate.GradScalerKwargs(init_scale=256)  # so that the first step does not overflow
    accelerator = accelerate.Accelerator(mixed_precision=precision, cpu=place.device == "cpu", kwargs_handlers=[scaler])
    stock, results = stock_lm("capped", frozen=frozen), []
    for model in (switched(stock), stock):
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=1))
        outputs = model(**place.batch())
        accelerator.backward(outputs.loss)
        optimizer.step()
        results.append((outputs, gradients(model)))
    assert place.counts == {"fused": 1}
    (outputs, got), (stock_outputs, expected) = results
    torch.testing.assert_close(accelerator.gather_for_metrics(outputs.logits), stock_outputs.logits)
    assert all(error(got[name], one) < 3e-2 for name, one in expected.items())
