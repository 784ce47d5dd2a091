"""Compares a switched model, or our experts function, with the stock one."""

import copy
import pickle

import torch

import hub_kernels


def error(got, expected):
    """Relative to the whole tensor's size, so that zeros or a wrong scale never pass."""
    expected = expected.double()
    return ((got.double() - expected).norm() / expected.norm().clamp(min=1e-30)).item()


def enable_without_a_trace(model, tmp_path):
    """Switches the model, checks that what it saves doesn't show that, and returns its pickle."""
    model.save_pretrained(tmp_path / "stock")
    hub_kernels.enable(model)
    model.save_pretrained(tmp_path / "ours")
    for path in (tmp_path / "stock").iterdir():
        assert (tmp_path / "ours" / path.name).read_bytes() == path.read_bytes()
    data = pickle.dumps(model)
    assert b"hub_kernels" not in data
    return data


def results(module, out, **inputs):
    """The output, and the gradients of a fixed random projection of it."""
    module.zero_grad()
    direction = torch.randn(out.shape, generator=torch.Generator().manual_seed(2)).bfloat16().to(out)
    out.backward(direction)
    leaves = dict(module.named_parameters()) | inputs
    return {"output": out.detach()} | {name: leaf.grad for name, leaf in leaves.items() if leaf.grad is not None}


def layer_results(experts, hidden, index, weights, call=None):
    hidden, weights = hidden.detach().requires_grad_(), weights.detach().requires_grad_()
    out = (experts if call is None else call)(hidden, index, weights)
    assert out.dtype == hidden.dtype
    return results(experts, out, hidden=hidden, weights=weights)


def eager_copy(module):
    twin = copy.deepcopy(module)
    twin.config._experts_implementation = "eager"
    return twin


def assert_as_good_as(got, eager, exact):
    """In float32 all is within 1e-5. In 16 bits, a value that rounds across a clamp's limit changes its whole
    gradient, so the bound also follows the error of the eager code in that dtype."""
    assert got.keys() == exact.keys()
    floor = 1e-5 if got["output"].dtype == torch.float32 else 1e-2
    for name, expected in exact.items():
        assert expected.any(), name
        assert error(got[name], expected) <= floor + 2 * error(eager[name], expected), name


def assert_layer_matches_eager(experts, hidden, index, weights, call=None):
    got = layer_results(experts, hidden, index, weights, call)
    twin = eager_copy(experts)
    # Some families' loops refuse the id of another rank. A choice with no weight adds nothing either.
    local = index < experts.down_proj.shape[0]

    def loop(hidden, index, weights):
        return twin(hidden, index * local, weights * local)

    # This family's loop computes in float32 whatever its dtype, so stock's other code shows what 16 bits can do.
    if twin.config.model_type == "openai_privacy_filter":
        twin.config._experts_implementation = "grouped_mm"
    eager = copy.deepcopy(layer_results(twin, hidden, index, weights, loop))
    twin.config._experts_implementation = "eager"
    exact = layer_results(twin.double(), hidden.double(), index, weights.double(), loop)
    assert_as_good_as(got, eager, exact)


def layer_inputs(experts, tokens=48, top_k=2):
    generator = torch.Generator().manual_seed(3)
    count, width = experts.down_proj.shape[0], experts.down_proj.shape[2 if experts.is_transposed else 1]
    weights, index = torch.rand(tokens, count, generator=generator).topk(top_k)
    hidden = torch.randn(tokens, width, generator=generator).to(experts.down_proj)
    return hidden, index.to(hidden.device), weights.to(hidden.device)
