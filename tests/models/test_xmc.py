"""`XmcHead` in one process."""

import copy
import io
import re

import pytest
import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits

from hub_kernels.models.xmc import XmcHead

from ..gemm.cases import integers, random_classifier
from ..gemm.conftest import device, pytest_generate_tests  # noqa: F401 (pytest finds both by name)
from ..harness import assert_same_bits, captured, one_thread  # noqa: F401 (a fixture)

# ruff: noqa: F811 (tests take the imported fixture)


def head_of(classifier):
    labels, width = classifier.weight.shape
    head = XmcHead(width, labels, device=classifier.x.device, dtype=classifier.x.dtype)
    head.load_state_dict({"weight": classifier.weight, "bias": classifier.bias})
    return head


def test_forward_gives_every_gradient(device, dtype):
    classifier = random_classifier(device, dtype)
    head, hidden = head_of(classifier), classifier.x.float().requires_grad_()
    loss = head(hidden, classifier.positives)
    loss.backward()
    classifier.assert_right({"loss": loss, "x": hidden.grad, "weight": head.weight.grad, "bias": head.bias.grad})


def test_step_updates_the_head_and_reaches_the_encoder(device, dtype):
    classifier = random_classifier(device, dtype)
    head, hidden = head_of(classifier), classifier.x.float().requires_grad_()
    options = {"lr": 1000.0, "weight_decay": 1e-4, "reduction": "mean"}
    loss = head.train_step(hidden, classifier.positives, **options)
    classifier.assert_right_step({"loss": loss, "x": hidden.grad, "weight": head.weight, "bias": head.bias}, **options)
    assert head.weight.grad is None
    assert head.steps == 1


@pytest.mark.parametrize(("k", "chunk_size"), [(1, None), (5, 64), (7, 3), (301, 100)])
def test_predict(device, dtype, k, chunk_size):
    """The logits are exact and distinct, and most of the best have a sigmoid of 1."""
    classifier = random_classifier(device, dtype)
    classifier.x, classifier.weight = integers(322, 40, device=device, dtype=dtype).split([21, 301])
    classifier.bias = torch.arange(301, device=device) / 512
    logits, labels = (classifier.x.double() @ classifier.weight.double().T + classifier.bias).topk(k)
    prediction = head_of(classifier).predict(classifier.x, k, chunk_size=chunk_size)
    assert torch.equal(prediction.labels, labels)
    torch.testing.assert_close(prediction.probabilities, logits.sigmoid().float())


@pytest.mark.parametrize("count", [4096, 4133])
def test_predict_among_many_labels(device, count):
    """In the first row the best are neighbours, and the last labels of all."""
    classifier = random_classifier(device, torch.bfloat16, labels=count)
    classifier.x, classifier.weight = integers(21 + count, 40, device=device, dtype=torch.bfloat16).split([21, count])
    classifier.x[0], classifier.bias = 0, torch.arange(count, device=device) / 8192
    expected = (classifier.x.double() @ classifier.weight.double().T + classifier.bias).topk(3).indices
    assert torch.equal(head_of(classifier).predict(classifier.x, 3).labels, expected)


@pytest.mark.parametrize("fused", [False, True], ids=["AdamW under autocast", "train_step"])
def test_an_encoder_and_a_head_learn_together(device, fused):
    torch.manual_seed(0)
    encoder = nn.Embedding(32, 24, device=device)
    head = XmcHead(24, 500, device=device, dtype=torch.bfloat16 if fused else torch.float32)
    optimizer = torch.optim.AdamW([*encoder.parameters(), *([] if fused else head.parameters())], lr=0.05)
    tokens, positives = torch.arange(32, device=device), torch.randperm(500)[:64].view(32, 2).to(device)
    start = encoder.weight.detach().clone()
    for step in range(30):
        if fused:
            head.train_step(encoder(tokens), positives, lr=0.02)
        else:
            with torch.autocast(device, torch.bfloat16):
                head(encoder(tokens), positives).backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=step % 2 == 0)
    with torch.autocast(device, torch.bfloat16):
        assert torch.equal(head.predict(encoder(tokens), 2).labels.sort().values, positives.sort().values)
    assert (encoder.weight - start).abs().mean() > 0.1


@pytest.mark.cpu_only
def test_in_a_transformers_model(device, tmp_path):
    from transformers import BertConfig, BertModel, BertPreTrainedModel

    class Tagger(BertPreTrainedModel):
        def __init__(self, config):
            super().__init__(config)
            self.bert, self.head = BertModel(config, add_pooling_layer=False), XmcHead(config.hidden_size, 50)
            self.post_init()

        def pooled(self, tokens):
            return self.bert(tokens).last_hidden_state[:, 0]

    config = BertConfig(vocab_size=20, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16)
    BertModel(config).save_pretrained(tmp_path / "encoder")
    model = Tagger.from_pretrained(tmp_path / "encoder")
    assert_same_bits(model.head.state_dict(), XmcHead(16, 50).state_dict())

    nn.init.normal_(model.head.weight)
    tokens, positives = torch.randint(20, (4, 6)), torch.randint(50, (4, 3))
    logits = model.pooled(tokens) @ model.head.weight.T + model.head.bias
    dense = binary_cross_entropy_with_logits(logits, torch.zeros(4, 50).scatter(1, positives, 1), reduction="sum")
    embeddings = model.bert.embeddings.word_embeddings.weight
    (expected,) = torch.autograd.grad(dense, embeddings)
    torch.testing.assert_close(model.head.train_step(model.pooled(tokens), positives, lr=0.1), dense)
    assert (embeddings.grad - expected).norm() < 1e-4 * expected.norm()

    model.save_pretrained(tmp_path / "tagger")
    assert_same_bits(Tagger.from_pretrained(tmp_path / "tagger").head.state_dict(), model.head.state_dict())


def test_a_step_that_is_not_finite_leaves_no_trace(device, dtype):
    classifier = random_classifier(device, dtype)
    head, hidden = head_of(classifier), classifier.x.float()
    hidden[3, 5] = torch.nan
    assert head.train_step(hidden.requires_grad_(), classifier.positives, lr=0.1, weight_decay=0.1).isnan()
    assert_same_bits(head.state_dict(), head_of(classifier).state_dict())
    assert not hidden.grad.any()


def test_predict_and_the_step_run_inside_hooks(device):
    classifier = random_classifier(device, torch.bfloat16)
    head, plain, seen = head_of(classifier), head_of(classifier), []
    head.register_forward_pre_hook(lambda _, inputs: (-inputs[0], *inputs[1:]))
    head.register_forward_hook(lambda _, inputs, output: seen.append(output))
    assert torch.equal(head.predict(classifier.x).labels, plain.predict(-classifier.x).labels)
    hidden, negated = classifier.x.clone().requires_grad_(), (-classifier.x).requires_grad_()
    loss = head.train_step(hidden, classifier.positives, lr=0.1)
    assert loss == seen[1] == plain.train_step(negated, classifier.positives, lr=0.1)
    assert torch.equal(hidden.grad, -negated.grad)
    assert_same_bits(head.state_dict(), plain.state_dict())

    head.register_forward_hook(lambda _, inputs, output: 2 * output)
    with pytest.raises(RuntimeError, match="a hook that changes the loss"):
        head.train_step(classifier.x, classifier.positives, lr=0.1)
    plain.register_full_backward_hook(lambda *_: None)
    assert_step_refused(plain, classifier.x, classifier.positives, "backward hooks")


def test_an_offloaded_head_predicts_and_refuses_the_step(device):
    accelerate = pytest.importorskip("accelerate")
    classifier = random_classifier(device, torch.bfloat16)
    head = accelerate.cpu_offload(head_of(classifier), execution_device=torch.device(device))
    assert head.weight.is_meta
    expected = head_of(classifier).predict(classifier.x)
    assert_same_bits(head.predict(classifier.x)._asdict(), expected._asdict())
    with pytest.raises(RuntimeError, match="offloaded weights"):
        head.train_step(classifier.x, classifier.positives, lr=0.1)


def test_training_resumes_with_the_same_bits(device):
    classifier = random_classifier(device, torch.bfloat16)
    head, resumed, file = head_of(classifier), head_of(classifier), io.BytesIO()
    head.train_step(classifier.x, classifier.positives, lr=0.01)
    torch.save(head.state_dict(), file)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    restarted = copy.deepcopy(head)
    restarted.steps.zero_()
    for one in (head, resumed, restarted):
        one.train_step(classifier.x, classifier.positives, lr=0.01)
    assert_same_bits(resumed.state_dict(), head.state_dict())
    assert not torch.equal(restarted.weight, head.weight)


def assert_step_refused(head, hidden, positives, message):
    before = copy.deepcopy(head.state_dict())
    with pytest.raises(RuntimeError, match=message):
        head.train_step(hidden, positives, lr=0.1)
    assert_same_bits(head.state_dict(), before)


def test_step_refuses_gradient_accumulation(device):
    classifier = random_classifier(device, torch.bfloat16)
    x, _, positives, _ = classifier.arguments
    head, encoder = head_of(classifier), nn.Linear(40, 40, device=device, dtype=torch.bfloat16)
    head(x, positives).backward()
    assert_step_refused(head, x, positives, "refuses gradient accumulation: expected no stored gradient")
    head.zero_grad()
    for set_to_none in (True, False):
        head.train_step(encoder(x).tanh(), positives, lr=0.1)
        assert_step_refused(head, encoder(x).tanh(), positives, "still has the last step's gradients")
        encoder.zero_grad(set_to_none)
    head.train_step(encoder(x).tanh(), positives, lr=0.1)
    assert head.steps == 3


def test_step_refuses_loss_scaling(device):
    classifier = random_classifier(device, torch.float16)
    loss = head_of(classifier).train_step(classifier.x.requires_grad_(), classifier.positives, lr=0.1)
    with pytest.raises(RuntimeError, match="refuses loss scaling"):
        torch.amp.GradScaler(device).scale(loss).backward()


def test_step_refuses_frozen_and_wrapped_weights(device):
    classifier = random_classifier(device, torch.bfloat16)
    assert_step_refused(head_of(classifier).requires_grad_(False), classifier.x, classifier.positives, "frozen")
    wrapped = nn.utils.parametrize.register_parametrization(head_of(classifier), "weight", nn.Tanh())
    assert_step_refused(wrapped, classifier.x, classifier.positives, "expected a plain parameter")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda head, x, ids: head(x[:, None], ids), ValueError, "shape [rows, 40], got [21, 1, 40]"),
        (lambda head, x, ids: head.train_step({"hidden": x}, ids, lr=1), TypeError, "got dict; pool the encoder's"),
        (lambda head, x, ids: head(ids, x), TypeError, "expected hidden as a floating-point tensor"),
        (lambda head, x, ids: head(x, ids > 0), TypeError, "expected positives as a tensor of signed integers"),
        (lambda head, x, ids: head(x, ids[:, 0]), ValueError, "expected positives of shape [21, most], got [21]"),
        (lambda head, x, ids: head.predict(x, 302), ValueError, "expected k from 1 to the 301 labels"),
        (lambda head, x, ids: head.predict(x, chunk_size=0), ValueError, "expected a chunk_size of at least 1"),
        (lambda head, x, ids: XmcHead(40, 2**30 + 1), ValueError, "from 1 to 2^30 labels"),
    ],
)
def test_bad_arguments(device, call, error, message):
    classifier = random_classifier(device, torch.bfloat16)
    with pytest.raises(error, match=re.escape(message)):
        call(head_of(classifier), classifier.x, classifier.positives)


def test_forward_and_predict_compile(device):
    classifier = random_classifier(device, torch.bfloat16)
    head = head_of(classifier)

    def both(x, positives):
        return head(x, positives), *head.predict(x, chunk_size=200)

    got = torch.compile(both, fullgraph=True, backend="eager")(classifier.x, classifier.positives)
    assert_same_bits(dict(enumerate(got)), dict(enumerate(both(classifier.x, classifier.positives))))


@pytest.mark.gpu
def test_step_in_a_cuda_graph(device):
    classifier = random_classifier(device, torch.bfloat16)
    head, eager = head_of(classifier), head_of(classifier)
    graph, _ = captured(lambda: head.train_step(classifier.x, classifier.positives, lr=0.01))  # warms up by one step
    graph.replay()
    graph.replay()
    for _ in range(3):
        eager.train_step(classifier.x, classifier.positives, lr=0.01)
    assert_same_bits(head.state_dict(), eager.state_dict())
