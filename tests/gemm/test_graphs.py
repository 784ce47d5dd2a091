"""The ops when they are traced, captured or put on another stream."""

import pytest
import torch

from hub_kernels import ops

from ..harness import assert_same_bits, captured, on_side_stream
from .cases import random_classifier


def compiled(function, backend="aot_eager"):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend=backend)


def scores_and_update(x, weight):
    out = weight.detach().clone()
    scores = ops.gemm(x, weight.T, sigmoid=True)
    return scores, ops.gemm(scores.detach().T, x.detach(), out, alpha=-0.5, beta=0.75)


def products(classifier, function=scores_and_update):
    leaves = [tensor.detach().requires_grad_() for tensor in (classifier.x, classifier.weight)]
    scores, updated = function(*leaves)
    grad_a, grad_b = torch.autograd.grad(scores, leaves, scores.detach())
    return {"scores": scores.detach(), "updated": updated.detach(), "grad_a": grad_a, "grad_b": grad_b}


CALLS = {
    "product": (scores_and_update, products),
    "rows": (ops.linear_bce, lambda classifier, function: classifier.results(function, reduction="none")),
    "mean": (ops.linear_bce, lambda classifier, function: classifier.results(function, reduction="mean")),
    "step": (
        ops.linear_bce_step,
        lambda classifier, function: classifier.step(function, lr=64.0, weight_decay=2**-10, reduction="mean", seed=3),
    ),
}


@pytest.mark.parametrize(("function", "run"), CALLS.values(), ids=CALLS)
def test_compile_with_changing_rows(device, function, run):
    traced = compiled(function)
    for rows in (20, 30, 40):
        classifier = random_classifier(device, torch.bfloat16, rows=rows)
        with torch.compiler.set_stance("fail_on_recompile" if rows == 40 else "default"):
            assert_same_bits(run(classifier, traced), run(classifier, function))


@pytest.mark.cpu_only
def test_compile_with_one_tensor_twice(device):
    def tied(x):
        return ops.gemm(x, x, sigmoid=True).sum() + ops.linear_bce(x, x, torch.arange(len(x))[:, None])

    x = torch.randn(8, 8, requires_grad=True)
    got, expected = ([out, *torch.autograd.grad(out, x)] for out in (compiled(tied)(x), tied(x)))
    torch.testing.assert_close(got, expected)


@pytest.mark.slow
@pytest.mark.gpu
def test_inductor_updates_the_weight_in_place(device):
    classifier = random_classifier(device, torch.bfloat16)
    results = classifier.step(compiled(ops.linear_bce_step, "inductor"), lr=0.25)
    classifier.assert_right_step(results, lr=0.25)


def test_fakes_match_the_ops(device, kernel):
    native, classifier = kernel._ops.ops, random_classifier(device, torch.bfloat16, bias="own")
    x, weight, positives, _ = classifier.arguments
    one, seed, labels = torch.ones((), device=device), torch.tensor(1, device=device), (0, 301, 0)
    calls = [
        (native.product, (x, weight.T, 1.0, True, True)),
        (native.product_into, (x, weight.T, x.new_zeros(21, 301), 1.0, 0.0, False)),
        (native.bce_forward, (*classifier.arguments, *labels)),
        (native.bce_backward, (*classifier.arguments, *labels, one, classifier.row_grads.tanh(), True, True, True)),
        (native.bce_backward, (x, weight, positives, None, *labels, one, None, False, False, False)),
        (native.bce_step, (*classifier.arguments, *labels, one, one / 8, one, seed, True)),
    ]
    for op, arguments in calls:
        report = torch.library.opcheck(op.default, arguments, test_utils=("test_schema", "test_faketensor"))
        assert set(report.values()) == {"SUCCESS"}


def everything(classifier, **options):
    step = {f"step {name}": tensor for name, tensor in classifier.step(weight_decay=0.5, **options).items()}
    return classifier.results(reduction="none", chunk_size=2048) | products(classifier) | step


@pytest.mark.gpu
def test_cuda_graph_follows_new_operands_rate_and_seed(device, dtype):
    classifier = random_classifier(device, dtype, labels=5003)
    lr, seed = torch.tensor(0.1, device=device), torch.tensor(0, device=device)
    graph, outputs = captured(lambda: everything(classifier, lr=lr, seed=seed))
    for turn in (1, 2):
        for name, tensor in vars(random_classifier(device, dtype, labels=5003, seed=turn)).items():
            getattr(classifier, name).copy_(tensor)
        lr.fill_(turn / 8)
        seed.fill_(turn)
        graph.replay()
        assert_same_bits(outputs, everything(classifier, lr=turn / 8, seed=turn))


@pytest.mark.gpu
def test_each_replay_draws_a_new_seed(device):
    classifier = random_classifier(device, torch.bfloat16)
    graph, outputs = captured(lambda: classifier.step(lr=0.01))
    graph.replay()
    first = outputs["weight"].clone()
    graph.replay()
    assert not torch.equal(outputs["weight"], first)
    classifier.assert_right_step(outputs, lr=0.01)


@pytest.mark.gpu
def test_side_stream_without_a_wait_for_the_host(device):
    classifier = random_classifier(device, torch.bfloat16, labels=5003)
    expected = everything(classifier, lr=0.1, seed=1)
    assert_same_bits(on_side_stream(lambda: everything(classifier, lr=0.1, seed=1), classifier.x), expected)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_another_gpu(device):
    classifier = random_classifier("cuda:1", torch.bfloat16)
    classifier.assert_right(classifier.results())
    assert torch.cuda.current_device() == 0
