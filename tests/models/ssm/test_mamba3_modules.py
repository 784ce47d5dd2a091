"""Hooks, adapters and offloading reach every module of Mamba-3, and find each token where the caller put it."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook

import hub_kernels
from hub_kernels.models import Mamba3Cache, Mamba3Decoder

from .cases import assert_all_near, assert_near, gradients, small_model, tokens


def normed_model(device="cpu", **options):
    model = small_model(device, output_norm=True, **options)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "norm" in name or "mimo" in name:
                weight.mul_(0.5 + torch.rand_like(weight))
    return model


@pytest.mark.parametrize("hidden", [(0, 1, 2), (0, 4, 5, 11)], ids=["left", "anywhere"])
@pytest.mark.parametrize("past", [0, 3])
@torch.no_grad()
def test_every_module_is_called_with_the_tokens_in_place(device, hidden, past):
    model, ids, seen = normed_model(device), tokens(2, 12, device=device), {}
    mask = torch.ones_like(ids, dtype=torch.bool)
    mask[0, list(hidden)] = False
    modules = {name: one for name, one in model.backbone.named_modules() if name and not isinstance(one, nn.ModuleList)}
    for name, module in modules.items():
        module.register_forward_hook(lambda _, inputs, output, name=name: seen.update({name: output[0]}))

    def run(before, ids, mask=None):
        cache = Mamba3Cache(model.config)
        if past:
            model(before, cache=cache)
        model(ids, mask, cache=cache)
        return dict(seen)

    padded, alone = run(ids[:, :past], ids, mask), run(ids[:1, :past], ids[0, mask[0]][None])
    assert padded.keys() == modules.keys()
    assert_all_near({name: output[mask[0]] for name, output in padded.items()}, alone, model.dtype)


@pytest.mark.parametrize("mimo", [False, True])
def test_the_called_norm_equals_the_fused_one(device, mimo):
    model, ids = normed_model(device, is_mimo=mimo), tokens(2, 9, device=device)
    mask = torch.arange(9, device=device)[None] != 3

    def results():
        cache = Mamba3Cache(model.config)
        with torch.no_grad():
            pieces = torch.cat([model(piece, cache=cache).logits for piece in ids.split([5, 1, 3], 1)], 1)
        return {"pieces": pieces} | (gradients(model, model(ids, mask, labels=ids).loss) if device == "cpu" else {})

    expected, calls = results(), []
    model.backbone.layers[0].mixer.norm.register_forward_hook(lambda *_: calls.append(1))
    assert_all_near(results(), expected, model.dtype)
    assert len(calls) >= 3


@torch.no_grad()
def test_a_replaced_norm_is_called():
    model, ids = normed_model(), tokens(2, 9)
    mixer = model.backbone.layers[0].mixer
    expected = model(ids).logits
    mixer.norm = nn.Sequential(mixer.norm, nn.Identity())
    assert_near(model(ids).logits, expected)


def test_the_fused_norm_compiles_whole():
    model, ids = normed_model(num_hidden_layers=1), tokens(2, 9)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert_near(compiled(ids, use_cache=False).logits, model(ids).logits)


@pytest.mark.cpu_only
def test_an_offloaded_model_generates_the_same(device, tmp_path):
    pytest.importorskip("accelerate")
    model, ids = normed_model(), tokens(2, 6)
    model.save_pretrained(tmp_path)
    places = dict.fromkeys(["backbone.embedding", "backbone.layers.1", "backbone.norm_f", "lm_head"], "cpu")
    spread = type(model).from_pretrained(
        tmp_path, device_map=places | {"backbone.layers.0": "disk"}, offload_folder=tmp_path / "offload"
    )
    expected = model.generate(ids, max_new_tokens=5)
    assert torch.equal(spread.generate(ids, max_new_tokens=5), expected)
    assert torch.equal(Mamba3Decoder(spread, 2).generate(ids, max_new_tokens=5), expected)


def negate(module, inputs, output):
    return -output if isinstance(module, nn.Linear) else None


def replace_forward(module):
    module.forward = lambda x: -nn.Linear.forward(module, x)


CHANGES = {
    "hook": lambda mixer: mixer.out_proj.register_forward_hook(negate),
    "pre-hook": lambda mixer: mixer.out_proj.register_forward_pre_hook(lambda _, inputs: -inputs[0]),
    "global hook": lambda mixer: register_module_forward_hook(negate),
    "forward": lambda mixer: replace_forward(mixer.out_proj),
    "module": lambda mixer: setattr(mixer, "out_proj", nn.Sequential(mixer.out_proj, nn.Tanhshrink())),
    "weight": lambda mixer: setattr(mixer.out_proj, "weight", nn.Parameter(-mixer.out_proj.weight)),
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_the_decoder_gives_way_to_a_change(device, change, ordinary_calls, caplog):
    model, ids = small_model(device), tokens(2, 6, device=device)
    decoder, cache = Mamba3Decoder(model, 2), Mamba3Cache(model.config)
    decoder(ids[:, :5]), model(ids[:, :5], cache=cache)
    handle = CHANGES[change](model.backbone.layers[1].mixer)
    try:
        ordinary_calls.clear()
        assert_near(decoder(ids[:, 5:]), model(ids[:, 5:], cache=cache).logits[:, 0], model.dtype)
        assert len(ordinary_calls) == 2 and "ordinary forward pass" in caplog.text
    finally:
        if handle is not None:
            handle.remove()

    decoder.reset()
    ordinary_calls.clear()
    logits = decoder(ids[:, :1])
    assert len(ordinary_calls) == (change == "forward")
    assert_near(logits, model(ids[:, :1]).logits[:, 0], model.dtype)


@torch.no_grad()
def test_the_decoder_captures_no_hook(device, ordinary_calls):
    model, ids = small_model(device), tokens(1, 1, device=device)
    expected = model(ids).logits[:, 0]
    with model.lm_head.register_forward_hook(negate):
        decoder = Mamba3Decoder(model)
        assert_near(decoder(ids), -expected, model.dtype)
    decoder.reset()
    ordinary_calls.clear()
    assert_near(decoder(ids), expected, model.dtype)
    assert not ordinary_calls


@torch.no_grad()
def test_the_decoder_follows_an_adapters_switches(device, ordinary_calls):
    hub_kernels.enable(small_model(device))  # After any `enable`, a model's first call records its new layers.
    peft = pytest.importorskip("peft", exc_type=ImportError)
    config = peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM", init_lora_weights=False)
    model, ids = peft.get_peft_model(small_model(device), config).eval(), tokens(2, 1, device=device)
    decoder = Mamba3Decoder(model, 2)
    decoder.generate(input_ids=tokens(2, 3, device=device), max_new_tokens=4)
    assert len(ordinary_calls) == 1

    def assert_gives_way():
        ordinary_calls.clear()
        assert_near(decoder(ids), model(input_ids=ids).logits[:, 0], model.dtype)
        assert len(ordinary_calls) == 2

    decoder.reset()
    with model.disable_adapter():
        assert_gives_way()
    decoder.reset()
    model.backbone.layers[0].mixer.in_proj.scale_layer(3.0)
    assert_gives_way()


@pytest.mark.parametrize("is_hooked", [False, True])
def test_norms_and_gates_run_on_rowwise(device, is_hooked, monkeypatch, fallbacks):
    """The model in float64 runs torch's ops."""
    model = normed_model(device, residual_in_fp32=False)
    exact, ids = copy.deepcopy(model).double(), tokens(2, 9, device=device)
    for layer in model.backbone.layers if is_hooked else ():
        for norm in (layer.norm2, layer.mixer.norm):
            norm.register_forward_hook(lambda *_: None)
    rowwise = hub_kernels.get_kernel("rowwise", device=device)
    spies = {op: mock.Mock(wraps=getattr(rowwise, op)) for op in ("rms_norm", "add_rms_norm", "gated_activation")}
    for op, spy in spies.items():
        monkeypatch.setattr(rowwise, op, spy)
    got = model(ids).logits
    assert [spy.call_count for spy in spies.values()] == ([11, 0, 2] if is_hooked else [7, 2, 2])
    assert not fallbacks
    assert_near(got, exact(ids).logits, model.lm_head.weight.dtype)


@torch.no_grad()
def test_in_inference_a_wide_residual_needs_no_casts(device, monkeypatch):
    model, ids = normed_model(device).bfloat16(), tokens(2, 9, device=device)
    rowwise = hub_kernels.get_kernel("rowwise", device=device)
    results, op = [], rowwise.wide_residual
    monkeypatch.setattr(rowwise, "wide_residual", lambda *args: results.append(op(*args)) or results[-1])
    got = model(ids).logits
    assert len(results) == 7 and all(results)
    with torch.enable_grad():
        assert_near(got, model(ids).logits, torch.bfloat16)
