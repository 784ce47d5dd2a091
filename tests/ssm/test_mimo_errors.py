"""Bad arguments. The ops check theirs too, since a caller may reach them directly."""

import pytest
import torch

from hub_kernels import ops

from ..harness import assert_same_bits
from .mimo_cases import native_calls, random_case

pytestmark = pytest.mark.cpu_only


def change(name, function):
    return lambda given: {name: function(given[name])}


def change_state(**functions):
    return change("state", lambda state: state._replace(**{n: f(getattr(state, n)) for n, f in functions.items()}))


FAULTS = [
    (change("x", lambda x: x.tolist()), TypeError, "expected x as a tensor, got list"),
    (change("x", lambda x: x.flatten(-2)), ValueError, r"expected x of shape \[batch, .*heads, width\]"),
    (change("x", lambda x: x.long()), TypeError, "expected x in float32, .* got torch.int64"),
    (change("b", lambda b: b[..., 0, :, :]), ValueError, "expected b of shape .*rank, groups, states"),
    (change("b", lambda b: None), TypeError, "expected b as a tensor"),
    (change("c", lambda c: c[..., :8]), ValueError, r"expected c of shape .*32\], got .*8\]"),
    (change("dt", lambda dt: None), TypeError, "expected dt as a tensor"),
    (change("dt", lambda dt: 0.1), TypeError, "expected dt as a tensor .* got float"),
    (change("trap", lambda trap: trap.to("meta")), ValueError, "expected trap on cpu, got meta"),
    (change("omega", lambda omega: omega[..., :1, :]), ValueError, "expected omega of shape .* expand it"),
    (change("omega", lambda omega: torch.cat([omega] * 3, -1)), ValueError, "at most 16 angles for 32 states, got 24"),
    (change("z", lambda z: None), ValueError, "pass z or leave out w_z"),
    (change("skip", lambda skip: skip[:, None]), ValueError, r"expected skip of shape \[4\], got \[4, 1\]"),
    (change("pairing", lambda pairing: "half"), ValueError, "'split' or 'adjacent', got 'half'"),
    (lambda given: {name: torch.cat([given[name]] * 3, -2) for name in "bc"}, ValueError, "divides the 4 heads, got 6"),
    (lambda given: {name: given[name][..., :0, :] for name in "bc"}, ValueError, "at least one head"),
    (
        lambda given: {name: given[name][..., :31] for name in ("b", "c", "b_bias", "c_bias")},
        ValueError,
        "even number of states",
    ),
    (change("state", lambda state: state.state), TypeError, "make one with mimo_state"),
    (change("state", lambda state: state[:3]), TypeError, "make one with mimo_state"),
    (change_state(state=lambda state: state.mT), ValueError, "expected state.state of shape"),
    (change_state(phase=lambda phase: None), TypeError, "expected state.phase as a tensor"),
    (change_state(x_prev=lambda x_prev: None), TypeError, "expected state.x_prev as a tensor"),
]


@pytest.mark.parametrize(("fault", "error", "message"), FAULTS, ids=[message for _, _, message in FAULTS])
def test_scan_and_step(device, fault, error, message):
    case = random_case(device, length=3, carried=True, pairing="split")
    before = {name: tensor.clone() for name, tensor in case.tensors.items()}
    for function, arguments in ((ops.mimo_scan, case.arguments()), (ops.mimo_step, case.tokens(0).arguments())):
        del arguments["return_state"]
        with pytest.raises(error, match=message):
            function(**arguments | fault(arguments))
    assert_same_bits(case.tensors, before)


def test_mixed_dtypes(device):
    case = random_case(device, length=3, carried=True)
    with pytest.raises(TypeError, match=r"expected c in torch\.float32 like x, got torch\.bfloat16"):
        case.replace(c=case.tensors["c"].bfloat16()).outputs()
    arguments = case.tokens(0).replace(state=case.tensors["state"].bfloat16()).arguments()
    del arguments["return_state"]
    with pytest.raises(TypeError, match=r"expected state\.state in torch\.float32, since it is updated in place"):
        ops.mimo_step(**arguments)


@pytest.mark.parametrize(
    ("batch", "bounds", "error", "message"),
    [
        (1, [0, 9], TypeError, "as a tensor, got list"),
        (1, torch.tensor([0.0, 9.0]), TypeError, "int32 or int64"),
        (2, torch.tensor([0, 9]), ValueError, "give each row its boundaries"),
        (1, torch.tensor([], dtype=torch.int32), ValueError, r"got \[0\]"),
        (1, torch.tensor([0, 9], device="meta"), ValueError, "on cpu, got meta"),
        (1, torch.tensor([4, 9]), ValueError, "rise from 0 to at most 9"),
        (1, torch.tensor([0, 5, 4]), ValueError, "rise from 0 to at most 9"),
        (1, torch.tensor([0, 10]), ValueError, "rise from 0 to at most 9"),
    ],
)
def test_boundaries(device, batch, bounds, error, message):
    with pytest.raises(error, match=message):
        random_case(device, batch=batch, length=9, cu_seqlens=bounds).outputs()


def test_ops_check_every_tensor(device, kernel):
    for op, arguments in native_calls(kernel, random_case(device, length=3, carried=True)):
        for index, tensor in enumerate(arguments):
            if not isinstance(tensor, torch.Tensor):
                continue
            for wrong in (tensor[:0], tensor[1:], tensor[None], tensor.long()):
                with pytest.raises(RuntimeError, match="expected"):
                    op(*arguments[:index], wrong, *arguments[index + 1 :])
