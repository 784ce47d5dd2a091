"""A label id that is out of range is an error where it can be read, and else shows in the loss."""

import pytest
import torch

from hub_kernels import ops

from ..harness import assert_same_bits
from .cases import random_classifier

WRONG_IDS = [301, -2, -100, 2**32, 2**63 - 1, -(2**63)]


@pytest.mark.cpu_only
@pytest.mark.parametrize("wrong", WRONG_IDS)
def test_id_out_of_range_is_an_error_on_the_cpu(device, kernel, wrong):
    classifier = random_classifier(device, torch.bfloat16)
    classifier.positives[20, 2] = wrong
    before, message = classifier.clone(), f"expected label ids from 0 to 300 in positives, got {wrong} in row 20"
    with pytest.raises(ValueError, match=message):
        ops.linear_bce(*classifier.arguments)
    with pytest.raises(ValueError, match=message):
        ops.linear_bce_step(*classifier.arguments, lr=0.1)
    with pytest.raises(RuntimeError, match=message):  # what a compiled graph calls
        kernel.native.bce_forward(*classifier.arguments, 0, 301, 0)
    assert_same_bits(vars(classifier), vars(before))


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
