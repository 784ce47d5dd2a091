"""Linear layers in bfloat16 on the CPU."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import hub_kernels
from hub_kernels.integrations import linear

from ..moe.test_training import Recorder
from .compare import assert_as_good_as, error, results
from .families import tiny_config, tokens


@pytest.fixture(autouse=True)
def slow_cpu(monkeypatch):
    monkeypatch.setattr(linear, "IS_BFLOAT16_QUICK", False)


def layer(bias=True, dtype=torch.bfloat16):
    torch.manual_seed(0)
    module = nn.Linear(517, 515, bias=bias, dtype=dtype)
    hub_kernels.enable(nn.Sequential(module, nn.Linear(512, 512, dtype=torch.bfloat16)))
    return module


def runs_natively(module, x):
    with Recorder() as recorder:
        module(x)
    return "product" in recorder.names


def outcome(module, x):
    x = x.to(module.weight.dtype).detach().requires_grad_()
    return copy.deepcopy(results(module, module(x), x=x))


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("shape", [(), (1, 1), (3,), (2, 19)], ids=str)
def test_results_and_gradients(bias, shape):
    ours, x = layer(bias), torch.randn(*shape, 2 * 517).bfloat16()[..., ::2]
    stock = copy.deepcopy(ours)
    hub_kernels.disable(stock)
    assert runs_natively(ours, x)
    assert not runs_natively(stock, x)
    assert_as_good_as(outcome(ours, x), outcome(stock, x), outcome(stock.double(), x))


def test_a_cpu_with_quick_products_gives_us_only_a_few_rows(monkeypatch):
    monkeypatch.setattr(linear, "IS_BFLOAT16_QUICK", True)
    module, x = layer(), torch.randn(5, 517).bfloat16()
    assert runs_natively(module, x[:4])
    assert not runs_natively(module, x)
    assert "as fast for many tokens" in hub_kernels.report(module)[0].reason


def test_other_dtypes_keep_torchs_product():
    module, x = layer(dtype=torch.float32), torch.randn(3, 517)
    assert torch.equal(module(x), F.linear(x, module.weight, module.bias))
    assert hub_kernels.report(module)[0].kernel is None
    assert hub_kernels.report(module.bfloat16())[0].kernel == "gemm"
    with torch.autocast("cpu", torch.float16):
        assert module(x.bfloat16()).dtype == torch.float16
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        module(torch.randn(517, 3).bfloat16())
    assert module(x[:0].bfloat16()).shape == (0, 515)


def test_a_model_generates_as_stock_does():
    torch.manual_seed(0)
    config = tiny_config(transformers.LlamaConfig, hidden_size=512, intermediate_size=512)
    ours = transformers.LlamaForCausalLM(config).bfloat16().eval()
    exact = copy.deepcopy(ours).float()
    hub_kernels.enable(ours)
    out = ours.generate(
        tokens(1, 8), min_new_tokens=4, max_new_tokens=4, return_dict_in_generate=True, output_logits=True
    )
    assert error(torch.stack(out.logits, 1), exact(out.sequences).logits[:, 7:-1]) < 1e-2
    assert ("Linear", 6, "gemm", "") in hub_kernels.report(ours)
