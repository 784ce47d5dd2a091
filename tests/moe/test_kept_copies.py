"""A weight that has to be cast, padded or aligned is copied once, and again after any change."""

import copy
import gc
import io
import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from hub_kernels import ops
from hub_kernels.ops.moe import Weight

from ..harness import among_nans, assert_same_bits, change_limit, reference_package, run_python
from .layers import assert_all_close, assert_close, random_layer

BF16 = torch.bfloat16
WEIGHTS = ("up_proj", "down_proj")
ODD = {"hidden": 36, "inner": 21}
# The layer's options, and what becomes of its weights.
KINDS = {
    "fp32": ({}, torch.Tensor.float),
    "fp32 transposed": ({"transposed": True}, torch.Tensor.float),
    "odd": (ODD, torch.clone),
    "odd interleaved": (ODD | {"interleaved": True, "transposed": True}, torch.clone),
    "odd fp32 ungated": (ODD | {"gated": False}, torch.Tensor.float),
    "offset": ({}, partial(among_nans, offset=1)),
    "gaps": ({}, partial(among_nans, row_gap=3)),
    "steps": ({}, partial(among_nans, step=2)),
}
every_kind = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture
def kind():
    return "fp32"


@pytest.fixture
def layer(device, kind, kernel, monkeypatch):
    change_limit(kernel, monkeypatch, kernel.native, "WIDTH_STEP", 8)  # as on CUDA
    monkeypatch.setattr(torch.cuda.graph, "default_capture_stream", None)  # whatever other tests have captured
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (2**40, 2**40))  # and whatever memory they hold
    options, convert = KINDS[kind]
    layer = random_layer(device, BF16, tokens=6, **options)
    layer.tensors |= {name: convert(layer.tensors[name]) for name in WEIGHTS}
    with torch.autocast(device, BF16, cache_enabled=False) if "fp32" in kind else nullcontext():
        yield layer


class Watcher(TorchDispatchMode):
    """Notes the weights that the kernel gets, and the other ops that fill a tensor with an axis of experts."""

    def __init__(self):
        super().__init__()
        self.given, self.copies = [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result, name = op(*args, **(kwargs or {})), op.overloadpacket.__name__
        if name in ("experts", "experts_with_pre"):
            self.given = [StorageWeakRef(weight.untyped_storage()) for weight in args[1:3]]
        elif not op.is_view and torch.is_tensor(result) and result.dim() > 2:
            self.copies.append(name)
        return result


def watched(call, **replacements):
    with Watcher() as watcher:
        call(**replacements)
    return watcher


def kept(layer):
    """For each projection, whether a copy outlives a call."""
    own = [StorageWeakRef(layer.tensors[name].untyped_storage()) for name in WEIGHTS]
    return [not given.expired() and given not in own for given in watched(layer).given]


def assert_current(layer):
    """The expected result comes from clones, so that computing it leaves the weights alone."""
    clones = {name: layer.tensors[name].detach().clone() for name in WEIGHTS}
    with torch.no_grad():
        assert_close(layer(), layer(**clones).double(), BF16)


@every_kind
@pytest.mark.parametrize("mode", [nullcontext, torch.no_grad, torch.inference_mode])
def test_nothing_is_copied_again(layer, mode):
    with mode():
        first = watched(layer)
        again = watched(layer, **{name: layer.tensors[name].mT.mT for name in WEIGHTS})
        out = layer()
    assert first.copies
    assert not again.copies
    assert again.given == first.given
    assert kept(layer) == [True, True]
    assert_close(out, layer.expected()["out"], BF16)


@every_kind
def test_gradients_flow_through_a_kept_copy(layer):
    with torch.inference_mode():
        given = watched(layer).given
    assert watched(layer.results).given == given
    results = layer.results()
    assert all(results[name].dtype == tensor.dtype for name, tensor in layer.tensors.items())
    assert_all_close(results, layer.expected(), BF16)


@pytest.mark.parametrize("kind", ["fp32", "odd"])
def test_so_do_second_derivatives_and_batches(layer, fallbacks, kernel, monkeypatch):
    def derivatives():
        up = layer.tensors["up_proj"].detach().requires_grad_()
        out = layer(up_proj=up)
        grads = torch.stack([layer.grad_out, -layer.grad_out])
        (batch,) = torch.autograd.grad(out, up, grads, is_grads_batched=True, retain_graph=True)
        (first,) = torch.autograd.grad(out, up, layer.grad_out, create_graph=True)
        return {"batch": batch, "second": torch.autograd.grad(first.square().sum(), up)[0]}

    through_copies = derivatives()
    assert kept(layer) == [True, True]
    monkeypatch.setattr(kernel.forms, "kept_copy", lambda *_: None)
    assert_same_bits(through_copies, derivatives())


@pytest.mark.parametrize("kind", ["fp32", "odd", "offset"])
def test_a_low_rank_term_needs_no_new_copy(layer):
    up = layer.tensors["up_proj"]
    a, b = (torch.randn(5, *shape, device=up.device) / 8 for shape in ((3, up.shape[2]), (up.shape[1], 3)))
    given = watched(layer).given
    assert watched(layer, up_proj=Weight(up, a, b, 2.0)).given == given
    out = layer(up_proj=Weight(up, a, b, 2.0))
    layer.tensors["up_proj"] = up.double() + 2 * b.double() @ a.double()
    assert_close(out, layer.expected()["out"], BF16)


def step(**options):
    def change(weight):
        weight.grad = torch.ones_like(weight)
        torch.optim.AdamW([weight], lr=0.5, **options).step()

    return change


def offload_and_change(weight):
    storage, values = weight.untyped_storage(), -weight
    size = storage.nbytes()
    storage.resize_(0).resize_(size)
    weight.data.copy_(values)


def load(weight):
    holder = torch.nn.ParameterList([weight])
    holder.load_state_dict({"0": -weight})


CHANGES = {
    "in place": lambda weight: weight.neg_(),
    "data": lambda weight: weight.data.neg_(),
    "a view's data": lambda weight: weight.data[:, 1::2].neg_(),
    "out": lambda weight: torch.neg(weight, out=weight.data),
    "foreach": lambda weight: torch._foreach_neg_([weight.data]),
    "foreach copy": lambda weight: torch._foreach_copy_([weight.data], [-weight]),
    "foreach average": lambda weight: torch._foreach_lerp_([weight.data], [-weight], 0.75),
    "copy from the host": lambda weight: weight.data.copy_(-weight.cpu()),
    "index": lambda weight: weight.data.index_put_((torch.arange(len(weight)),), -weight),
    "random": lambda weight: weight.data.normal_(std=0.1),
    "cat": lambda weight: torch.cat(weight.neg().split(2), out=weight.data),
    "new data": lambda weight: setattr(weight, "data", -weight),
    "set": lambda weight: weight.set_(-weight),
    "swap": lambda weight: torch.utils.swap_tensors(weight, torch.nn.Parameter(-weight)),
    "storage": lambda weight: weight.untyped_storage().copy_(torch.neg(weight).untyped_storage()),
    "offload": offload_and_change,
    "dlpack": lambda weight: torch.from_dlpack(weight.detach()).neg_(),
    "state dict": load,
    "optimizer": step(foreach=True),
    "fused optimizer": step(fused=True),
    "compiled": lambda weight: torch.compile(lambda one: one.neg_(), backend="aot_eager")(weight.data),
}


@pytest.mark.parametrize("kind", ["fp32", "odd"])
@pytest.mark.parametrize("change", CHANGES)
def test_every_change_is_seen(layer, change):
    weight = layer.tensors["up_proj"] = torch.nn.Parameter(layer.tensors["up_proj"])
    with torch.no_grad():
        for _ in range(2):
            before = layer()
            assert kept(layer) == [True, True]
            CHANGES[change](weight)
            assert not torch.equal(layer(), before)
            assert_current(layer)


@pytest.mark.slow
def test_watched_ops_on_lists_give_the_same_results(device):
    """The watch lasts for the process, and begins by itself only on CUDA."""
    script = f"""
import torch, hub_kernels
from tests.harness import reference_package

def results():
    torch.manual_seed(0)
    weights = [torch.randn(5, device={device!r}, requires_grad=True) for _ in range(3)]
    for options in ({{"foreach": True}}, {{"fused": True}}):
        torch.stack(weights).square().sum().backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
        torch.optim.AdamW(weights, **options).step()
    others = [weights[0].detach().to_sparse()], [weights[1] * 1], [weights[2].detach().clone()]
    torch._foreach_mul_(others[0], 2)
    torch._foreach_mul_(others[1], 3)
    torch.compile(lambda given: torch._foreach_neg_(given), backend="aot_eager", fullgraph=True)(others[2])
    grads = torch.autograd.grad(others[1][0].sum(), weights[1])
    return torch.stack([*weights, *grads, *(one.to_dense() for (one,) in others)])

before = results()
for build in (hub_kernels.get_kernel("moe", device={device!r}), reference_package("moe")):
    build.list_writes.watch_list_writes()
print(torch._C._dispatch_has_kernel_for_dispatch_key("aten::_fused_adamw_", "BackendSelect"))
print(torch.equal(results(), before))
"""
    assert run_python("-c", script).split()[-2:] == ["True", "True"]


@every_kind
def test_a_changed_weight_is_kept_again_once_it_rests(layer):
    weight = layer.tensors["up_proj"]
    address, first = weight.data_ptr(), watched(layer).given[0]
    for _ in range(3):
        weight.data.mul_(-1.25)
        assert kept(layer) == [False, True]
    assert first.expired()
    assert kept(layer) == [True, True]
    assert_current(layer)
    assert weight.data_ptr() == address


def test_a_write_through_an_old_pointer_can_be_declared(layer):
    weight = layer.tensors["up_proj"]
    alias = torch.from_dlpack(weight)
    layer()
    alias.neg_()
    torch.autograd.graph.increment_version(weight)
    assert_current(layer)


def test_inference_tensors(layer):
    with torch.inference_mode():
        weight = layer.tensors["up_proj"] = layer.tensors["up_proj"].clone()
        assert kept(layer) == [True, True]
        weight.neg_()
    assert_current(layer)


def test_weights_that_share_a_storage(layer):
    """The call that finds the first one changed marks the storage again, which must not vouch for the second."""
    weights = [layer.tensors[name] for name in WEIGHTS]
    parts = torch.cat([weight.flatten() for weight in weights]).split([weight.numel() for weight in weights])
    layer.tensors |= {name: part.view_as(weight) for name, part, weight in zip(WEIGHTS, parts, weights, strict=True)}
    assert kept(layer) == [True, True]
    layer.tensors["down_proj"].data.neg_()
    assert_current(layer)
    assert kept(layer) == [True, True]


def test_views_and_dtypes_of_one_weight_are_told_apart(device, fallbacks):
    layer = random_layer(device, torch.float32, hidden=48, inner=24)
    square = layer.tensors["up_proj"]
    for dtype, weight in [(BF16, square), (BF16, square.mT), (torch.float16, square), (BF16, square)]:
        with torch.autocast(device, dtype):
            assert torch.equal(layer(up_proj=weight), layer(up_proj=weight.to(dtype)))


def test_overlapping_views_do_not_pile_up(layer):
    many = layer.tensors["up_proj"].repeat(2, 1, 1)
    copies = [watched(layer, up_proj=many[start : start + 5]).given[0] for start in range(6)]
    assert 0 < sum(not one.expired() for one in copies) <= 4


def test_another_build_does_not_hide_a_change(layer):
    layer()
    layer.tensors["up_proj"].data.neg_()
    layer(reference_package("moe").moe_experts)
    assert_current(layer)


@pytest.mark.parametrize("sharing", ["numpy before", "numpy after", "from numpy", "shared memory"])
def test_memory_that_others_can_write_is_not_kept(device, layer, sharing):
    if device != "cpu":
        pytest.skip("these share host memory")
    if sharing != "numpy before":
        layer()
    weight = layer.tensors["up_proj"]
    if sharing == "shared memory":
        alias = torch.from_dlpack(weight.share_memory_())
    else:
        alias = weight.numpy()
        layer.tensors["up_proj"] = torch.from_numpy(alias) if sharing == "from numpy" else weight
    for _ in range(3):
        assert kept(layer) == [False, True]
    alias *= -1
    assert_current(layer)


@every_kind
def test_the_copy_dies_with_its_weight(layer):
    given = watched(layer).given
    gc.disable()
    try:
        del layer.tensors["up_proj"]
        layer.tensors["down_proj"].untyped_storage().resize_(0)
        assert [one.expired() for one in given] == [True, True]
    finally:
        gc.enable()


def test_a_watched_weight_is_saved_and_cloned_without_its_copy(layer):
    def saved(weight):
        torch.save(weight, file := io.BytesIO())
        return file.getvalue()

    weight = layer.tensors["up_proj"]
    size = len(saved(weight))
    for twin_of in (copy.deepcopy, lambda one: pickle.loads(pickle.dumps(one))):
        layer()
        twin = twin_of(weight)
        assert "resize_" not in vars(twin.untyped_storage())
        assert torch.equal(layer(up_proj=twin), layer())
    assert len(saved(weight)) == size


@pytest.mark.parametrize("kind", ["fp32", "odd", "offset"])
@pytest.mark.parametrize("tracer", ["compile", "make_fx"])
def test_a_trace_holds_no_copy(layer, tracer):
    def call(weight):
        return layer(up_proj=weight)

    weight = layer.tensors["up_proj"]
    torch.compiler.reset()
    call(weight)
    traced = torch.compile(call, fullgraph=True, backend="eager") if tracer == "compile" else make_fx(call)(weight)
    traced(weight)
    weight.data.neg_()
    assert torch.equal(traced(weight), call(weight))


@pytest.mark.parametrize("selective", [False, True])
def test_checkpointing(layer, selective):
    """The second run has a copy that the first had to make."""
    saved_ops = [torch.ops.aten._to_copy.default]
    options = {"context_fn": partial(create_selective_checkpoint_contexts, saved_ops)} if selective else {}
    results = layer.results(
        lambda **given: checkpoint(partial(ops.moe_experts, **given), use_reentrant=False, **options)
    )
    assert_all_close(results, layer.expected(), BF16)


def test_threads_share_a_copy(device, layer):
    def call(_):
        with torch.autocast(device, BF16):
            return layer()

    with ThreadPoolExecutor(4) as pool:
        for _ in range(5):
            layer.tensors["up_proj"].data.mul_(-1.25)
            expected = layer(up_proj=layer.tensors["up_proj"].to(BF16))
            assert all(torch.equal(out, expected) for out in list(pool.map(call, range(8))))
        assert pool.submit(watched, call, _=0).result().given == watched(layer).given


def test_nothing_is_kept_if_torch_marks_otherwise(layer, kernel, monkeypatch):
    monkeypatch.setattr(kernel.kept, "_marks_work", lambda device: False)
    assert kept(layer) == [False, False]
    assert_all_close(layer.results(), layer.expected(), BF16)


@pytest.mark.slow
def test_weights_that_fsdp_gathers_are_not_kept(device, tmp_path):
    script = f"""
import torch
from torch.distributed.fsdp import fully_shard
from tests.moe.layers import random_layer
from tests.moe.test_kept_copies import WEIGHTS, watched

layer = random_layer({device!r}, torch.float32)

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up_proj, self.down_proj = (torch.nn.Parameter(layer.tensors[name]) for name in WEIGHTS)

    def forward(self, _):
        weights = {{name: getattr(self, name) for name in WEIGHTS}}
        with torch.autocast({device!r}, torch.bfloat16):
            with torch.no_grad():
                print(*(given.expired() for _ in range(2) for given in watched(layer, **weights).given))
            return layer(**weights)

backend = {"nccl" if device == "cuda" else "gloo"!r}
torch.distributed.init_process_group(backend, "file://{tmp_path}/store", rank=0, world_size=1)
model = fully_shard(Model(), mesh=torch.distributed.init_device_mesh({device!r}, (1,)))
for _ in range(2):
    model(None).sum().backward()
torch.distributed.destroy_process_group()
"""
    assert run_python("-c", script).split()[-8:] == ["True"] * 8


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["fp32", "odd", "offset"])
def test_a_graph_makes_its_own_copy_and_may_write(layer):
    weight = layer.tensors["up_proj"]
    assert kept(layer) == [True, True]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = layer()
        weight.neg_()
    for _ in range(3):
        assert kept(layer) == [False, False]
        expected = layer()
        graph.replay()
        assert torch.equal(out, expected)
        assert_current(layer)


@pytest.mark.gpu
def test_a_graph_that_only_writes(layer):
    """As a captured optimizer does, beside a forward pass that is not captured."""
    assert kept(layer) == [True, True]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        layer.tensors["up_proj"].neg_()
    for _ in range(4):
        graph.replay()
        assert_current(layer)
    assert kept(layer) == [False, True]


@pytest.mark.gpu
def test_a_stream_reads_no_copy_that_another_is_still_making(layer):
    expected = layer(**{name: layer.tensors[name].to(BF16) for name in WEIGHTS})
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        slow = watched(layer).given
    out = layer()
    torch.cuda.synchronize()
    assert torch.equal(out, expected)
    assert not set(watched(layer).given) & set(slow)


@pytest.mark.gpu
def test_a_copy_leaves_a_quarter_of_the_device_free(layer, monkeypatch):
    total = 2**50
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (total // 5, total))
    assert kept(layer) == [False, False]
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (total // 3, total))
    assert kept(layer) == [True, True]
