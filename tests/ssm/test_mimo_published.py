"""The sizes and inputs of Mamba-2 and of Mamba-3's two kinds of model, for which the CUDA scan has code of its own."""

import pytest
import torch

from ..harness import among_nans, assert_same_bits, poisoned_memory
from .mimo_cases import BOUNDS, OPTIONAL, PER_HEAD, Case, assert_matches, check, packed_case, random_case, without

_HEAD = {"width": 64, "states": 128, "angles": 32}
_SISO = without("norm_w", "w_x", "w_z", "w_o")
MODELS = {
    "mimo": _HEAD | {"rank": 4, "present": without("norm_w")},
    "mimo in bfloat16": _HEAD | {"rank": 4, "present": without("norm_w"), "dtype": torch.bfloat16},
    "siso": _HEAD | {"rank": 1, "present": _SISO, "pairing": "adjacent", "dtype": torch.bfloat16},
    "mamba2": _HEAD | {"rank": 1, "present": ("skip",), "dtype": torch.bfloat16},
}


@pytest.fixture(params=MODELS)
def model(request, device):
    if device == "cpu" and request.param != "mimo":
        pytest.skip("the CPU has the same code for every model")
    return MODELS[request.param]


@pytest.fixture(autouse=True)
def poison():
    with poisoned_memory():
        yield


@pytest.mark.parametrize("length", [1, 15, 16, 33, 64, 257])
def test_lengths(device, model, length):
    check(random_case(device, **model, length=length, carried=length != 16))


@pytest.mark.parametrize("name", OPTIONAL)
def test_one_input_more_or_less(device, model, name):
    present = set(model["present"]) ^ {name}
    present -= set() if "z" in present else {"w_z"}
    check(random_case(device, **model | {"present": present}, length=20))


@pytest.mark.parametrize("name", BOUNDS)
def test_packed_sequences(device, model, name):
    check(packed_case(device, name, heads=2, groups=1, **model))


def test_views(device, model):
    case = random_case(device, **model, length=77, carried=True)
    expected = case.expected()
    views = {name: among_nans(tensor, offset=8, row_gap=24) for name, tensor in case.tensors.items()}
    views["c"] = case.tensors["c"].permute(3, 2, 1, 0, 4).contiguous().permute(3, 2, 1, 0, 4)
    case.cotangents["y"] = case.cotangents["y"].transpose(1, 2).contiguous().transpose(1, 2)
    assert_matches(case, case.replace(**views).results(), expected)


@pytest.mark.parametrize("axis", range(3), ids=["samples", "tokens", "ranks and heads"])
def test_expanded_inputs_and_gradient(device, model, axis):
    def expanded(tensor, axis=axis):
        return tensor.narrow(axis, 0, 1).expand_as(tensor)

    case = random_case(device, **model, length=21)
    case.cotangents["y"] = expanded(case.cotangents["y"])
    check(case.replace(**{name: expanded(case.tensors[name]) for name in "xb"}, c=expanded(case.tensors["c"], 3)))


@pytest.mark.slow
@pytest.mark.parametrize(("batch", "rows", "heads"), [(9, 2120, 31), (1, 16400, 5)], ids=["windows", "pieces"])
def test_many_heads_for_each_thread_block(device, model, batch, rows, heads):
    batch, length = (1, 130) if device == "cpu" else (batch, rows // model["rank"])
    case = random_case(device, **model, batch=batch, length=length, heads=heads, groups=1, carried=True)
    assert_same_bits(case.results(), check(case))


@pytest.mark.slow
def test_a_long_batch_matches_its_samples(device, model):
    """Only the whole batch is long enough for pieces of two spans. Its reference would take 40 GiB."""
    length = 20 if device == "cpu" else 16500 // model["rank"]
    case = random_case(device, **model, batch=4, length=length, heads=31, groups=1, carried=True)

    def of_sample(index):
        def own(tensors):
            return {name: one if name in PER_HEAD else one[index : index + 1] for name, one in tensors.items()}

        return Case(own(case.tensors), own(case.cotangents), case.options).results()

    samples = [of_sample(index) for index in range(4)]
    parts = {name: [sample[name].double() for sample in samples] for name in samples[0]}
    expected = {name: sum(each) if name in PER_HEAD else torch.cat(each) for name, each in parts.items()}
    assert_matches(case, case.results(), expected)
