"""What training relies on: repeatable bits, frozen inputs, adapters, autocast and checkpointing."""

import dataclasses

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from hub_kernels import ops

from ..harness import assert_same_bits
from .layers import assert_all_close, assert_close, oracle, random_layer


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.append(op.overloadpacket.__name__)
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("tokens", [1, 100, 400])
def test_twenty_runs_give_the_same_bits(device, tokens):
    layer = random_layer(device, torch.bfloat16, tokens=tokens, hidden=136, inner=72, experts=16, top_k=8, bias=True)
    first = {"inference": layer(), **layer.results()}
    for _ in range(19):
        assert_same_bits({"inference": layer(), **layer.results()}, first)


@pytest.mark.parametrize("name", ["hidden", "up_proj", "down_proj", "top_k_weights", "up_bias", "down_bias"])
def test_one_trainable_input(device, dtype, name):
    layer = random_layer(device, dtype, bias=True)
    assert_all_close(layer.results(trainable=[name]), layer.expected(), dtype)


def test_frozen_experts_cost_no_weight_gradient(device):
    with Recorder() as recorder:
        random_layer(device, torch.bfloat16).results(trainable=["hidden", "top_k_weights"])
    assert "down_backward" in recorder.names
    assert "weight_grad" not in recorder.names


def test_inference_is_one_op(device):
    layer = random_layer(device, torch.bfloat16)
    layer.tensors["up_proj"].requires_grad_()
    with torch.no_grad(), Recorder() as recorder:
        layer()
    assert recorder.names == ["experts"]


def test_only_the_pre_activation_is_saved_besides_inputs_and_routing(device):
    layer = random_layer(device, torch.bfloat16)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        layer.results()
    inputs = {tensor.data_ptr() for tensor in layer.tensors.values()}
    widths = [tensor.shape[1] for tensor in saved if tensor.is_floating_point() and tensor.data_ptr() not in inputs]
    assert widths == [layer.tensors["up_proj"].shape[1]]


def test_inputs_are_left_alone_and_backward_can_repeat(device, dtype):
    layer = random_layer(device, dtype, bias=True)
    inputs = {**layer.tensors, "ids": layer.ids, "grad_out": layer.grad_out}
    before = {name: tensor.clone() for name, tensor in inputs.items()}
    hidden = layer.tensors["hidden"].detach().requires_grad_()
    out = layer(hidden=hidden)
    first, second = (torch.autograd.grad(out, hidden, layer.grad_out, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second)
    assert_same_bits(inputs, before)


@pytest.mark.parametrize("tokens", [1, 40])
def test_weights_changed_in_place_are_read_anew(device, dtype, tokens):
    layer = random_layer(device, dtype, tokens=tokens)
    layer()
    for name, tensor in random_layer(device, dtype, tokens=tokens, seed=1).tensors.items():
        layer.tensors[name].data.copy_(tensor)
    assert_close(layer(), layer.expected()["out"], dtype)


@pytest.mark.parametrize("transposed", [False, True])
def test_adapter_on_square_frozen_weights(device, dtype, transposed):
    """With hidden = 2 * inner, up_proj's shape doesn't tell its layout."""

    def adapted(experts):
        def run(up_proj, left, right, **arguments):
            merged = torch.empty_like(up_proj).copy_(up_proj + left @ right)
            return experts(up_proj=merged, **arguments)

        return run

    layer = random_layer(device, dtype, hidden=48, inner=24, transposed=transposed)
    for step in range(2):
        generator = torch.Generator().manual_seed(step)
        for name, shape in (("left", (5, 48, 8)), ("right", (5, 8, 48))):
            layer.tensors[name] = torch.randn(shape, generator=generator).to(device) / 8
        wide = dataclasses.replace(layer, tensors={name: tensor.double() for name, tensor in layer.tensors.items()})
        trainable = ["left", "right"]
        assert_all_close(
            layer.results(adapted(ops.moe_experts), trainable), wide.results(adapted(oracle), trainable), dtype
        )


def test_autocast(device):
    layer = random_layer(device, torch.bfloat16, bias=True)
    expected = layer.expected()
    layer.tensors = {name: tensor.float() for name, tensor in layer.tensors.items()}
    with torch.autocast(device, torch.bfloat16):
        results = layer.results()
    assert results["out"].dtype == torch.bfloat16
    assert results["up_proj"].dtype == torch.float32
    assert_all_close(results, expected, torch.bfloat16)


def test_ids_are_not_saved(device):
    """So they may come from a rollout under inference mode, or be overwritten before the backward pass."""
    layer = random_layer(device, torch.bfloat16)
    expected = layer.results()
    with torch.inference_mode():
        layer.ids = layer.ids.clone()
    assert_same_bits(layer.results(), expected)


def test_the_pre_activation_is_freed_before_the_larger_weight_gradient(device):
    layer, watched, alive = random_layer(device, torch.bfloat16), [], []

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.overloadpacket.__name__ == "down_backward":
                watched.append(StorageWeakRef(args[8].untyped_storage()))
            if op.overloadpacket.__name__ == "weight_grad":
                alive.append(not watched[0].expired())
            return op(*args, **(kwargs or {}))

    with Watcher():
        layer.results()
    assert alive == [True, False]


def test_a_tensor_that_outlived_a_transform_passes_its_gradient_on(device):
    layer, escaped = random_layer(device, torch.bfloat16), []
    hidden = layer.tensors["hidden"].detach().requires_grad_()
    torch.func.grad(lambda x: escaped.append(x) or x.sum())(hidden)
    (grad,) = torch.autograd.grad(layer(hidden=escaped[0]), hidden, layer.grad_out)
    assert torch.equal(grad, layer.results(trainable=["hidden"])["hidden"])
