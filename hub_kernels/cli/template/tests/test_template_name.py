from pathlib import Path

import pytest
import torch

import hub_kernels

KERNEL = Path(__file__).parent.parent
DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("shape", [(0, 3), (1, 1), (37, 1001)])
def test_scale(device, shape, monkeypatch):
    monkeypatch.setenv("HUB_KERNELS_STRICT", "1")  # Fail if the reference runs in place of native code.
    kernel = hub_kernels.get_kernel(KERNEL, device=device)
    x = torch.randn(shape, device=device, requires_grad=True)

    out = kernel.scale(x.T, 1.5)
    out.sum().backward()

    torch.testing.assert_close(out, (x.T.double() * 1.5).float())
    torch.testing.assert_close(x.grad, torch.full_like(x, 1.5))
