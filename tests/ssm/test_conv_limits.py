"""The causal convolution at huge offsets."""

import pytest
import torch

from hub_kernels import ops

from .conv_cases import conv_case
from .lti_cases import assert_matches, check


def test_strides_past_32_bits(device):
    """On the CPU, the pages between the tokens are never touched."""
    wide = torch.empty(2**31 + 2**13, dtype=torch.bfloat16, device=device)
    for strides in ((2**31, 1, 64), (64, 1, 2**30)):
        for slots in (None, 3):
            case = conv_case(device, torch.bfloat16, length=3, slots=slots)
            case.inputs["x"] = wide.as_strided((2, 36, 3), strides).copy_(case.inputs["x"])
            check(case)
        x, weight, bias, state = conv_case(device, torch.bfloat16, length=2, slots=3).inputs.values()
        apart = wide.as_strided((2, 36, 3), strides).copy_(state)
        assert torch.equal(*(ops.causal_conv1d(x, weight, bias, state=one) for one in (apart, state)))
        assert torch.equal(apart, state)


@pytest.mark.gpu
@pytest.mark.slow
def test_more_than_2_to_the_31_elements(device):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GiB of free GPU memory")
    case = conv_case(device, torch.bfloat16, 1, 4096, 64)
    huge = case.map(lambda tensor: tensor)
    for part, name in ((huge.inputs, "x"), (huge.cotangents, "y")):
        tail = part[name]
        part[name] = tail.new_zeros(1, 2**19 + 64, 4096).mT
        part[name][..., -64:] = tail
    assert_matches(case, {name: got[..., -64:] for name, got in huge.results(["x", "weight"]).items()})
