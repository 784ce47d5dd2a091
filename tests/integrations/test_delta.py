"""The layers with a gated delta rule, and the other layers with a convolution, against their stock code on the CPU."""

import copy
import functools
from unittest import mock

import accelerate
import pytest
import torch
import transformers
from transformers.models.jamba import modeling_jamba
from transformers.models.qwen3_5 import modeling_qwen3_5

import hub_kernels
from hub_kernels.integrations import calls
from hub_kernels.integrations.compat import set_checkpointing
from hub_kernels.integrations.ssm import conv_calls

from .. import harness
from ..harness import native_device
from .causal import _config, enabled
from .compare import enable_without_a_trace, error, results
from .delta_models import (
    CHANGES,
    assert_like_stock,
    each_layout,
    layers_of,
    new_model,
    rows_of,
    states_of,
    stock,
    switched,
)
from .families import tiny_model, tokens
from .mamba2_models import cache_keyword, in_pieces, with_rollbacks

LENGTHS = [13, 66, 1, 2]
POSITIONS = torch.cat([torch.arange(length) for length in LENGTHS])[None]
fallbacks = harness.fallbacks


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """The test fails if a reference runs in place of native code."""
    native_device("ssm", request, ["conv.reference.convolve"])
    return native_device("delta", request, ["reference.delta_rule"])


@pytest.fixture
def kernel(device):
    return hub_kernels.get_kernel("delta", device=device)


def with_gradients(model, logits):
    """The gradients of a few values each cancel, and are too noisy in 16 bits to be judged alone."""
    grads = results(model, logits)
    small = [name for name, one in grads.items() if one.numel() <= 32]
    return {name: grads[name] for name in grads.keys() - small} | {
        "small": torch.cat([grads[n].flatten() for n in small])
    }


def trained(model, ids=None, **inputs):
    inputs = {name: tensor.to(model.device) for name, tensor in inputs.items()}
    ids = tokens(2, 37) if ids is None else ids
    return with_gradients(model, model.train()(ids.to(model.device), use_cache=False, **inputs).logits)


def packed(model):
    return trained(model, tokens(1, sum(LENGTHS)), position_ids=POSITIONS)


def separate(model):
    logits = [model.train()(one, use_cache=False).logits for one in tokens(1, sum(LENGTHS)).split(LENGTHS, 1)]
    return with_gradients(model, torch.cat(logits, 1))


@torch.no_grad()
def decoded(model, sizes=(2, 1, 9, 1, 3)):
    logits, cache = in_pieces(model, tokens(2, sum(sizes)), list(sizes))
    return {"logits": logits} | states_of(cache)


@each_layout
def test_training_and_continuing_from_a_cache(device, name):
    assert_like_stock(lambda model: decoded(model) | trained(model), stock(name), device)


@pytest.mark.parametrize("name", CHANGES)
def test_packed_sequences_equal_separate_ones(device, name):
    """In 16 bits, Qwen4's mixed residual streams leave too much noise in a gradient to judge it."""
    dtype = torch.float32 if name == "qwen4_exp_text" else None
    assert_like_stock(packed, stock(name), device, run_stock=separate, dtype=dtype)


@pytest.mark.parametrize("name", ["qwen3_5_text", "lfm2"])
@torch.no_grad()
def test_a_packed_batch_stays_packed_and_leaves_each_rows_last_sequence_in_the_cache(device, name):
    ids, numbers = tokens(), torch.tensor([[0] * 22 + [1] * 2, [0] * 9 + [1] * 15])

    def run(model):
        cache = in_pieces(model, ids, [24])[1]  # belongs to the first sequences, and must be forgotten
        model(ids.to(device), seq_idx=numbers.to(device), **{cache_keyword(model): cache})
        return states_of(cache)

    def run_stock(model):
        rows = [states_of(in_pieces(model, one[None], [len(one)])[1]) for one in (ids[0, 22:], ids[1, 9:])]
        return {name: torch.cat([row[name] for row in rows]) for name in rows[0]}

    assert_like_stock(run, stock(name), device, run_stock)


@pytest.mark.parametrize("name", ["qwen3_5_text", "kimi_linear", "lfm2"])
@torch.no_grad()
def test_padding_leaves_the_states_as_they_are(device, name):
    ids = tokens(3)
    mask = torch.tensor([[token in row for token in range(24)] for row in (range(24), range(7, 24), range(15))])

    def run(model):
        logits, cache = in_pieces(model, ids, [5, 19], mask=mask.long())
        return {"logits": logits[mask]} | states_of(cache)

    def run_stock(model):
        alone = [in_pieces(model, row[kept][None], [int(kept.sum())]) for row, kept in zip(ids, mask, strict=True)]
        rows = [{"logits": logits[0]} | states_of(cache) for logits, cache in alone]
        return {name: torch.cat([row[name] for row in rows]) for name in rows[0]}

    assert_like_stock(run, stock(name), device, run_stock)


@torch.no_grad()
def test_stock_code_and_ours_go_on_from_each_others_cache():
    theirs, ids = stock(), tokens()
    ours, cache, logits = switched(theirs), None, []
    for model, piece in zip([theirs, ours] * 3, ids.split([9, 1, 1, 7, 5, 1], 1), strict=True):
        output, cache = in_pieces(model, piece, [piece.shape[1]], cache)
        logits.append(output)
    assert error(torch.cat(logits, 1), theirs(ids).logits) < 5e-5
    assert getattr(cache.layers[0], "cumulative_length_linear", 24) == 24


def test_beams_with_padding():
    mask, theirs = torch.tensor([[1] * 9, [0] * 4 + [1] * 5]), stock()
    options = {"input_ids": tokens(2, 9) * mask, "attention_mask": mask, "max_new_tokens": 4, "num_beams": 2}
    assert torch.equal(switched(theirs).generate(**options), theirs.generate(**options))


@torch.no_grad()
def test_a_cache_that_records_its_past_rolls_back():
    def run(model):
        logits, cache = with_rollbacks(model)
        return {"logits": logits} | states_of(cache)

    assert_like_stock(run, stock(), "cpu")


def test_gradients_pass_through_the_cache():
    model = switched(stock())
    whole, pieces = (with_gradients(model, in_pieces(model, tokens(), sizes)[0]) for sizes in ([24], [2, 1, 1, 20]))
    assert all(error(got, whole[name]) < 1e-5 for name, got in pieces.items())


def test_packed_under_autocast_with_gradient_checkpointing(device):
    model, expected = switched(stock(), device, torch.float32), separate(stock())
    set_checkpointing(model, on=True)
    with torch.autocast(device, torch.bfloat16):
        logits = model.train()(
            tokens(1, sum(LENGTHS), device), position_ids=POSITIONS.to(device), use_cache=False
        ).logits
    assert all(0 < error(got.cpu(), expected[name]) < 0.1 for name, got in with_gradients(model, logits).items())


def test_a_compiled_layer_keeps_packed_sequences_apart(device):
    model = switched(stock(), device)
    twin = copy.deepcopy(model)
    torch.compiler.reset()
    layers_of(twin)[0].compile(fullgraph=True, backend="eager")
    expected = packed(model)
    assert all(error(got, expected[name]) < (1e-5 if device == "cpu" else 3e-2) for name, got in packed(twin).items())


@each_layout
@torch.no_grad()
def test_stocks_children_are_called_in_its_order_and_with_its_shapes(name):
    model, called = stock(name), []
    for path, module in model.named_modules():
        module.register_forward_hook(lambda _, args, out, path=path: called.append((path, getattr(out, "shape", None))))
    model(tokens())
    expected, called[:] = called.copy(), []
    hub_kernels.enable(model, kernels=["delta", "ssm"])
    model(tokens())
    assert called == expected


@torch.no_grad()
def test_offloaded_weights_and_saved_files(device, tmp_path):
    model = stock()
    expected = model(tokens()).logits
    enable_without_a_trace(model, tmp_path)
    assert error(accelerate.cpu_offload(model, device)(tokens()).logits.cpu(), expected) < 1e-3
    assert rows_of(model) == [("delta", "")]


@pytest.mark.parametrize("family", ["bailing_hybrid", "glm5_next", "lara_mini", "qwen3_5_moe", "qwen4", "qwen4_moe"])
def test_the_other_families_are_switched_with_their_norms(family):
    """test_causal_families.py and test_families.py compare their results."""
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip("this release lacks the family")
    name = f"{family}_text" if f"{family}_text" in transformers.CONFIG_MAPPING else family
    model = enabled(tiny_model(family) if family == "glm5_next" else stock(name))
    rows = hub_kernels.report(model)
    assert rows_of(model) == [("delta", "")]
    assert [row.kernel for row in rows if row.layer.endswith("NormGated")] == ["rowwise"]


@torch.no_grad()
def test_the_model_with_an_encoder_of_images_takes_packed_text():
    changes = {"text_config": stock().config.to_dict(), "vision_config": {"depth": 1, "out_hidden_size": 64}}
    torch.manual_seed(0)
    model = transformers.Qwen3_5ForConditionalGeneration(_config(transformers.Qwen3_5Config, changes)).eval()
    model.model.language_model.load_state_dict(stock().model.state_dict())
    ids = tokens(1, sum(LENGTHS))
    out = switched(model)(ids, position_ids=POSITIONS)
    assert error(out.logits, torch.cat([model(one).logits for one in ids.split(LENGTHS, 1)], 1)) < 5e-5
    assert cache_keyword(model) in out  # which a batch of rows would lack


def test_a_model_with_another_convolution_too_is_run_in_rows():
    """Qwen4's embeddings of n-grams look back at earlier tokens."""
    model = new_model(
        "qwen4_exp_text", ple_layer_ids=[1], ngram_vocab_size_base=50, heads_per_ngram=2, split_ngram_parts=1
    )
    ours, ids = switched(model), tokens(1, sum(LENGTHS))
    with torch.no_grad():
        out = ours(ids, position_ids=POSITIONS)
        assert error(out.logits, torch.cat([model(one).logits for one in ids.split(LENGTHS, 1)], 1)) < 5e-5
        assert error(decoded(ours)["logits"], decoded(model)["logits"]) < 5e-5
    assert ("delta", "") in rows_of(ours) and cache_keyword(model) not in out


@pytest.mark.parametrize("helper", ["torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"])
def test_a_later_transformers_changes_the_rule(helper, monkeypatch):
    original = getattr(modeling_qwen3_5, helper)
    monkeypatch.setattr(modeling_qwen3_5, helper, lambda *args, g, **kwargs: original(*args, g=1.1 * g, **kwargs))
    with pytest.warns(UserWarning, match="switched no layer"):
        assert rows_of(switched(stock())) == [(None, "its stock code computes something else than the kernel")]


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_without_a_build_stock_code_runs_unless_sequences_are_packed(device, fallbacks, monkeypatch):
    monkeypatch.setattr(calls, "_failures", {("delta", torch.device("cpu")): "there is no build"})
    theirs, ids = stock(), tokens(1, sum(LENGTHS))
    ours, one_sequence = switched(theirs), torch.tensor([0, sum(LENGTHS)])
    with torch.no_grad():
        assert torch.equal(ours(ids, cu_seq_lens_q=one_sequence).logits, theirs(ids).logits)
    assert rows_of(ours) == [("delta", "some calls: there is no build")]
    assert error(packed(ours)["output"], separate(theirs)["output"]) < 5e-5


@pytest.mark.parametrize("name", ["jamba", "inkling_text"])
def test_other_layers_call_our_convolution(device, name):
    with mock.patch.object(hub_kernels.ops, "causal_conv1d", wraps=hub_kernels.ops.causal_conv1d) as spy:
        assert_like_stock(functools.partial(decoded, sizes=(5, 1, 1)), stock(name), device)
    assert spy.call_count == 3 * len(layers_of(stock(name)))  # and none from the stock model


def test_a_patched_convolution_is_called(monkeypatch):
    original = modeling_jamba.causal_conv1d_fn
    monkeypatch.setattr(modeling_jamba, "causal_conv1d_fn", lambda *args, **kwargs: -original(*args, **kwargs))
    theirs = stock("jamba")
    ours = enabled(theirs)
    assert error(ours(tokens()).logits, theirs(tokens()).logits) < 5e-5
    assert rows_of(ours) == [(None, f"its convolution has been patched, or {conv_calls.probes.NO_FORMULA}")]
