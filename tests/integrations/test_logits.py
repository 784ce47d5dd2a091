"""A switched model holds no more logits than it must, and those that a program reads are stock's."""

import copy
import gc
import io
import pickle
import weakref

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from hub_kernels.integrations.loss import habit
from hub_kernels.integrations.loss.lazy import LazyLogits

from .compare import error
from .loss_places import in_all_dtypes, on_both_paths, step, trained_and_frozen
from .losses import CLASSES, batch, gradients, switched

# What is held


class Allocations(TorchDispatchMode):
    """Remembers the memory of each new tensor that has an axis for the classes."""

    def __init__(self, model):
        super().__init__()
        self.known, self.made = {one.untyped_storage() for one in model.parameters()}, []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        for one in result if isinstance(result, tuple | list) else [result]:
            is_wide = type(one) is torch.Tensor and one.ndim > 1 and CLASSES in one.shape
            if is_wide and one.untyped_storage() not in self.known:
                self.made.append((tuple(one.shape), weakref.ref(one.untyped_storage())))
        return result

    def alive(self):
        return set({storage(): shape for shape, storage in self.made if storage() is not None}.values())


@pytest.fixture
def _no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("head", ["plain", "divided", "capped", "biased"])
@pytest.mark.parametrize("training", [False, True])
def test_a_frozen_head_makes_no_logits_and_no_copy(place, head, training):
    model = switched(place.stock(head, frozen=True), ["gemm", "rowwise"])
    model.get_input_embeddings().requires_grad_(False)
    optimizer = torch.optim.SGD([one for one in model.parameters() if one.requires_grad])
    with Allocations(model) as allocations, torch.set_grad_enabled(training):
        outputs = model(**place.batch())
        kept = outputs.logits.float().detach()
        if training:
            outputs.loss.backward()
            optimizer.step()
    assert kept.shape == (4, 24, CLASSES) and kept.device.type == place.device
    assert not allocations.made and place.counts == {"fused": 1}


@pytest.mark.usefixtures("_no_collector")
@pytest.mark.parametrize("head", ["plain", "capped"])
@pytest.mark.parametrize("use", ["none", "read", "retain_grad", "hook"])
def test_nothing_outlives_the_outputs(place, head, use):
    model = switched(place.stock(head))
    with Allocations(model) as allocations:
        outputs = model(**place.batch())
        if use == "retain_grad":
            outputs.logits.retain_grad()
        elif use == "hook":
            outputs.logits.register_hook(lambda grad: None)
        outputs.loss.backward()
        model.zero_grad()
        if use == "none":
            assert allocations.alive() == {(CLASSES, 64)}
        elif use == "read":
            outputs.logits.max()
        loss, memory = outputs.loss, weakref.ref(outputs.logits.memory)
        del outputs
    assert loss.grad_fn is not None and memory() is None and not allocations.alive()
    reference = weakref.ref(model.lm_head)
    del model
    gc.collect(0)
    assert reference() is None


def test_few_tokens_get_real_logits(place):
    inputs = batch(place.device, rows=2)
    place.check(step(inputs), place.stock(), ["gemm", "rowwise"])
    assert place.counts == {"rows": 1}


def test_a_steady_reader_gets_its_logits_at_once(place, monkeypatch):
    monkeypatch.setattr(habit, "CALLS_TRUSTED", 3)
    model = switched(place.stock(frozen=True))

    def is_lazy(reads, rows=2):
        logits = model(**batch(place.device, rows)).logits
        if reads:
            logits.max()
        return type(logits) is LazyLogits

    assert all(is_lazy(reads) for reads in (True, False, True, False))
    assert [is_lazy(True) for _ in range(7)] == [True, True, False, False, False, True, False]
    with torch.no_grad():
        assert is_lazy(False)
    assert [is_lazy(False) for _ in range(5)] == [False, False, True, True, True]
    assert [is_lazy(True) for _ in range(3)] == [True, True, False]
    assert is_lazy(False, rows=5)


# Reading the logits


def saved(logits):
    torch.save(logits, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def written(logits):
    alias = logits.detach()
    alias[..., 3] = -7
    alias[0].mul_(2)
    alias += 1
    return logits


def copied_before_a_write(logits):
    copies = logits.clone(), logits.to(torch.float16), logits * 2
    logits.detach().zero_()
    return torch.stack([one.float() for one in copies])


def with_new_data(logits):
    logits.data = logits.data[1:] * 2
    return logits + 0


READS = {
    "index": lambda logits: logits[:, :-1, [5, 2]],
    "mask": lambda logits: logits[logits > 0],
    "item": lambda logits: logits[1, 2, 3].item(),
    "argmax": lambda logits: logits.argmax(-1),
    "softmax": lambda logits: F.log_softmax(logits / 2, -1, dtype=torch.float32),
    "reshape": lambda logits: logits.contiguous().view(-1, CLASSES).T,
    "iterate": lambda logits: list(logits)[1],
    "cat": lambda logits: torch.cat([logits, logits.detach()]),
    "second operand": lambda logits: torch.ones_like(logits).copy_(logits),
    "out": lambda logits: torch.neg(logits.detach(), out=logits.detach()) + logits,
    "cpu": lambda logits: logits.cpu(),
    "to": lambda logits: logits.to("cpu", torch.float64),
    "casts": lambda logits: logits.half().float(),
    "data": lambda logits: logits.data,
    "new data": with_new_data,
    "write": written,
    "copy and write": copied_before_a_write,
    "transpose_": lambda logits: logits.detach().transpose_(0, 1).unsqueeze_(0).detach() + 0,
    "resize_": lambda logits: logits.detach().resize_(7) + 0,
    "numpy": lambda logits: logits.detach().float().cpu().numpy(),
    "forced numpy": lambda logits: logits.float().numpy(force=True),
    "asarray": lambda logits: np.asarray(logits.detach().float().cpu()),
    "tolist": lambda logits: logits.tolist()[1][2],
    "dlpack": lambda logits: torch.from_dlpack(logits.detach()),
    "tensor": lambda logits: torch.asarray(logits.detach(), copy=True),
    "parameter": lambda logits: torch.nn.Parameter(logits) + 0,
    "pickle": lambda logits: pickle.loads(pickle.dumps(logits)),
    "torch.save": saved,
    "safetensors": lambda logits: safetensors.torch.load(safetensors.torch.save({"logits": logits}))["logits"],
    "deepcopy": lambda logits: torch.stack(copy.deepcopy([logits.detach(), logits.half().detach()])),
    "copy": lambda logits: copy.copy(logits),
}


@pytest.fixture(scope="module")
def pairs():
    return {}


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_ways_to_read(place, pairs, mode, read, monkeypatch):
    monkeypatch.setattr(habit, "CALLS_TRUSTED", 0)
    if place.device not in pairs:
        pairs[place.device] = switched(stock := place.stock("divided")), stock
    with mode():
        logits, expected = (model(**place.batch()).logits for model in pairs[place.device])
        assert place.counts == {"fused": 1} and logits.requires_grad == expected.requires_grad
        torch.testing.assert_close(READS[read](logits), READS[read](expected))


@pytest.mark.parametrize("made", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("read", [torch.enable_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_read_in_another_mode(place, made, read):
    stock = place.stock("capped", frozen=True)
    with made():
        logits, expected = (model(**place.batch()).logits for model in (switched(stock), stock))
    with read():
        torch.testing.assert_close(logits.detach()[1:], expected[1:])
        torch.testing.assert_close(logits.float(), expected.float())
    assert logits.is_inference() == expected.is_inference()
    torch.testing.assert_close(logits * 2, expected * 2)


def test_printed_and_saved_outputs_show_nothing_of_ours(place):
    stock = place.stock()
    with torch.no_grad():
        outputs, expected = (model(**place.batch()) for model in (switched(stock), stock))
    assert f"{outputs.logits}" == str(expected.logits) and str(expected.logits) in repr(outputs)
    assert b"hub_kernels" not in pickle.dumps(outputs)
    assert type(copy.deepcopy(outputs).logits) is torch.Tensor


@pytest.mark.skipif(torch.version.cuda is None, reason="only a CUDA build of torch can refuse it")
def test_a_read_that_goes_round_the_dispatcher_is_refused(place):
    logits, other = switched(place.stock())(**place.batch()).logits, torch.zeros(1, device=place.device)
    with pytest.raises(RuntimeError, match=r"pass logits\[\.\.\.\]"):
        other.data = logits
        other.sum()
    other.data = logits[...]
    assert torch.equal(other, logits)


def test_read_by_a_compiled_function(place):
    entropy = torch.compile(lambda logits: logits[:, 1:].float().logsumexp(-1), backend="aot_eager", fullgraph=True)

    def program(model):
        for rows in (4, 5):  # The second makes the size symbolic.
            outputs = model(**batch(place.device, rows))
            result = entropy(outputs.logits)
            (outputs.loss + result.mean()).backward()
        return {"result": result} | gradients(model)

    place.check(program, place.stock())
    assert place.counts == {"fused": 2, "computed": 2}


@in_all_dtypes
@trained_and_frozen
@pytest.mark.parametrize("head", ["tied", "capped", "biased"])
@pytest.mark.parametrize("autocast", [False, True], ids=["", "autocast"])
def test_read_after_everything_has_changed(place, head, frozen, autocast):
    stock = place.stock(head, frozen=frozen)
    model = switched(stock)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    with torch.autocast(place.device, torch.bfloat16, enabled=autocast):
        outputs, expected = model(**place.batch(), output_hidden_states=True), stock(**place.batch()).logits
    outputs.loss.backward()
    optimizer.step()
    outputs.hidden_states[-1].detach().zero_()
    model(**place.batch())
    assert place.counts == {"fused": 2}
    torch.testing.assert_close(outputs.logits, expected)


def reloaded(model):
    model.load_state_dict({name: one + 1 for name, one in model.state_dict().items()})


def unfrozen(model):
    model.requires_grad_()(**batch(model.device)).loss.backward()
    torch.optim.SGD(model.parameters(), lr=1).step()


@pytest.mark.parametrize("head", ["tied", "biased"])
@pytest.mark.parametrize("change", [reloaded, unfrozen, lambda model: reloaded(model.to("cpu", torch.float64))])
def test_a_frozen_head_may_be_loaded_or_trained_before_the_read(place, head, change):
    stock = place.stock(head, frozen=True)
    logits = (model := switched(stock))(**place.batch()).logits
    change(model)
    assert not place.counts["computed"] and error(model.lm_head.weight.cpu(), stock.lm_head.weight.cpu()) > 1e-2
    torch.testing.assert_close(logits, stock(**place.batch()).logits)


@pytest.mark.parametrize(
    "change",
    [
        lambda weight: weight.neg_(),
        lambda weight: weight.data[101, 5].add_(0.1),
        lambda weight: weight.data.copy_(weight.roll(1, 0)),
        lambda weight: weight.untyped_storage().resize_(0),
    ],
)
def test_any_other_change_of_a_frozen_head_is_noticed(place, change):
    stock = place.stock(frozen=True)
    model = switched(stock)
    logits, cloned = model(**place.batch()).logits, model(**place.batch()).logits.clone()
    change(model.lm_head.weight)
    with pytest.raises(RuntimeError, match=r"take outputs\.logits\.clone\(\)"):
        logits.max()
    torch.testing.assert_close(cloned, stock(**place.batch()).logits)


# Gradients at the logits


def distilled(outputs, model):
    teacher = torch.linspace(-2, 2, CLASSES).to(outputs.logits).softmax(-1)
    (outputs.loss - (teacher * (outputs.logits / 2).log_softmax(-1)).sum(-1).mean()).backward()


def own_loss(outputs, model):
    outputs.logits.float().square().mean().backward()


def masked_in_place(outputs, model):
    outputs.logits[..., :50] = 0
    outputs.logits.div_(2)
    (outputs.loss + outputs.logits.square().mean()).backward()


def retained(outputs, model):
    outputs.logits.retain_grad()
    distilled(outputs, model)
    return {"at the logits": outputs.logits.grad}


def hooked(outputs, model):
    outputs.logits.register_hook(lambda grad: grad.clamp(min=-1e-3))
    outputs.logits.detach().zero_()
    outputs.logits = None
    outputs.loss.backward()


def asked(outputs, model):
    (alone,) = torch.autograd.grad(outputs.loss, outputs.logits, retain_graph=True)
    total = outputs.loss + outputs.logits.mean()
    both = torch.autograd.grad(total, [outputs.logits, model.lm_head.weight], retain_graph=True)
    outputs.loss.backward(inputs=[outputs.logits, *model.parameters()])
    return {"alone": alone, "with the weight": both[0], "the weight": both[1], "named": outputs.logits.grad}


@on_both_paths
@pytest.mark.parametrize("head", ["tied", "capped", "biased"])
@pytest.mark.parametrize("use", [distilled, own_loss, masked_in_place, retained, hooked, asked])
def test_gradients_at_the_logits(place, head, use, kernel, path):
    def program(model):
        return (use(model(**place.batch()), model) or {}) | gradients(model)

    place.check(program, place.stock(head), [kernel])
    assert place.counts[path]
