"""Bad arguments get a clear error, before anything is written."""

import re

import pytest
import torch

from hub_kernels import ops

from ..harness import assert_same_bits
from .cases import random_classifier


def replaced(arguments, changes):
    return arguments | {name: new(arguments[name]) if callable(new) else new for name, new in changes.items()}


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"a": [[1.0]]}, TypeError, "expected a as a tensor, got list"),
        ({"b": lambda b: b[0]}, ValueError, "expected b of shape [k, n], got [5]"),
        ({"b": lambda b: b.T}, ValueError, "expected b of shape [4, 4], got [5, 4]"),
        ({"b": lambda b: b.half()}, TypeError, "got torch.bfloat16 and torch.float16"),
        ({"b": lambda b: b.to("meta")}, ValueError, "got meta; move it there"),
        ({"b": lambda b: b[:, :1].expand(4, 2**30 + 1)}, ValueError, "at most 1073741824"),
        ({"out": lambda out: out[:2]}, ValueError, "expected out of shape [3, 5], got [2, 5]"),
        ({"out": lambda out: out.half()}, TypeError, "or in torch.float32, got torch.float16"),
        ({"out": lambda out: out[:1].expand(3, 5)}, ValueError, "got an expanded view"),
        ({"out": None, "beta": 1.0}, ValueError, "expected an `out` for beta=1.0"),
        ({"out": None, "out_dtype": torch.int32}, TypeError, "got torch.int32"),
        ({"out_dtype": torch.float32}, TypeError, "expected out in out_dtype"),
        ({"alpha": torch.ones(())}, TypeError, "expected alpha as a number"),
        ({"a": lambda a: a.requires_grad_()}, ValueError, "no gradient with `out`"),
    ],
)
def test_gemm(device, changes, error, message):
    shapes = {"a": (3, 4), "b": (4, 5), "out": (3, 5)}
    arguments = {name: torch.ones(shape, device=device, dtype=torch.bfloat16) for name, shape in shapes.items()}
    with pytest.raises(error, match=re.escape(message)):
        ops.gemm(**replaced(arguments, changes))
    assert (arguments["out"] == 1).all()


def assert_refused(function, classifier, changes, error, message, **options):
    before = classifier.clone()
    arguments = dict(zip(("x", "weight", "positives", "bias"), classifier.arguments, strict=True)) | options
    with pytest.raises(error, match=re.escape(message)):
        function(**replaced(arguments, changes))
    assert_same_bits(vars(classifier), vars(before))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": lambda x: x[None]}, ValueError, "expected x of shape [rows, width], got [1, 21, 40]"),
        ({"x": lambda x: x.float()}, TypeError, "cast or use autocast"),
        ({"weight": lambda weight: weight.T}, ValueError, "one row a label"),
        ({"positives": [[1]]}, TypeError, "expected positives as a tensor"),
        ({"positives": lambda ids: ids.float()}, TypeError, "instead of giving a matrix of targets"),
        ({"positives": lambda ids: ids.to(torch.uint8)}, TypeError, "expected signed integer label ids"),
        ({"positives": lambda ids: ids.to_sparse()}, TypeError, "expected positives as a dense tensor"),
        ({"positives": lambda ids: ids[1:]}, ValueError, "expected positives of shape [21, 5], got [20, 5]"),
        ({"bias": lambda bias: bias[1:]}, ValueError, "expected bias of shape [301], got [300]"),
        ({"bias": lambda bias: bias.half()}, TypeError, "expected bias in torch.bfloat16"),
        ({"reduction": "batchmean"}, ValueError, "got 'batchmean'"),
        ({"first_label": 1}, ValueError, "from first_label=1 on, among num_labels=301"),
        ({"num_labels": 2**30 + 1}, ValueError, "up to 1073741824"),
        ({"chunk_size": 0}, ValueError, "expected a chunk_size from 1"),
        ({"chunk_size": 1.5}, TypeError, "expected chunk_size as an integer"),
    ],
)
def test_loss_and_step(device, changes, error, message):
    classifier = random_classifier(device, torch.bfloat16)
    assert_refused(ops.linear_bce, classifier, changes, error, message)
    assert_refused(ops.linear_bce_step, classifier, changes, error, message, lr=0.1)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"weight": lambda weight: weight.T.contiguous().T}, ValueError, "expected a row-major weight"),
        ({"weight": lambda weight: weight[:1].expand(301, 40)}, ValueError, "expected a row-major weight"),
        ({"bias": lambda bias: bias[:1].expand(301)}, ValueError, "expected a contiguous bias"),
        ({"reduction": "none"}, ValueError, "got 'none'"),
        ({"lr": -0.1}, ValueError, "expected a finite lr of at least 0"),
        ({"lr": float("nan")}, ValueError, "expected a finite lr"),
        ({"lr": torch.ones(2)}, ValueError, "give one rate"),
        ({"weight_decay": None}, TypeError, "expected weight_decay as a number"),
        ({"seed": 2**63}, TypeError, "expected seed as a 64-bit integer"),
    ],
)
def test_step(device, changes, error, message):
    assert_refused(ops.linear_bce_step, random_classifier(device, torch.bfloat16), changes, error, message, lr=0.1)


WRONG_IDS = [301, -2, -100, 2**32, 2**63 - 1, -(2**63)]


@pytest.mark.cpu_only
@pytest.mark.parametrize("wrong", WRONG_IDS)
def test_id_out_of_range_is_an_error_on_the_cpu(device, kernel, wrong):
    classifier = random_classifier(device, torch.bfloat16)
    classifier.positives[20, 2] = wrong
    message = f"expected label ids from 0 to 300 in positives, got {wrong} in row 20"
    assert_refused(ops.linear_bce, classifier, {}, ValueError, message)
    assert_refused(ops.linear_bce_step, classifier, {}, ValueError, message, lr=0.1)
    with pytest.raises(RuntimeError, match=message):  # what a compiled graph calls
        kernel._ops.ops.bce_forward(*classifier.arguments, 0, 301, 0)


@pytest.mark.gpu
def test_id_out_of_range_makes_its_rows_loss_nan_on_the_gpu(device):
    classifier, count = random_classifier(device, torch.bfloat16), len(WRONG_IDS)
    classifier.positives[:count, 2] = -1
    expected = classifier.results(reduction="none", chunk_size=128)
    classifier.positives[:count, 2] = torch.tensor(WRONG_IDS, device=device)
    results = classifier.results(reduction="none", chunk_size=128)
    loss = results.pop("loss")
    assert loss[:count].isnan().all()
    assert torch.equal(loss[count:], expected["loss"][count:])
    assert_same_bits(results, expected)
    assert classifier.step(lr=0.1)["loss"].isnan()
