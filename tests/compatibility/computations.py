"""Programs that keep to the released docs, so that the released code and today's can both run them.

As a script, it saves all their results in the file that it is given, and prints the kernels that were loaded.
"""

import json
import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

import hub_kernels
from hub_kernels import models, ops

STORED = Path(__file__).parent / "stored"


def wave(*shape, phase=0.0):
    """Uneven values that do not depend on torch's generator."""
    steps = torch.arange(torch.Size(shape).numel(), dtype=torch.float64)
    return (steps.square() * 0.37 + steps + phase).sin().float().view(shape)


def token_ids(batch, length):
    return (wave(batch, length).abs() * 13).long() + 2


def with_gradients(out, leaves):
    gradients = torch.autograd.grad(out, leaves, wave(*out.shape, phase=1).to(out))
    return [out, torch.cat([gradient.flatten().float() for gradient in gradients])]


def scan_inputs():
    dt = wave(1, 9, 2).abs() / 4
    return wave(1, 9, 2, 8), wave(1, 9, 1, 1, 16, phase=1), wave(1, 9, 1, 1, 16, phase=2), dt, -dt


def mamba3():
    model, ids = models.Mamba3ForCausalLM.from_pretrained(STORED / "mamba3"), token_ids(2, 11)
    output = model(ids, labels=ids)
    generated = model.generate(ids, max_new_tokens=3, do_sample=False, output_logits=True, return_dict_in_generate=True)
    return [output.logits, *with_gradients(output.loss, [model.get_input_embeddings().weight]), *generated.logits]


def mra():
    hub_kernels.enable()
    try:
        model = transformers.AutoModelForMaskedLM.from_pretrained(STORED / "mra")
        return with_gradients(model(token_ids(1, 96)).logits, [model.get_input_embeddings().weight])
    finally:
        hub_kernels.disable()


def xmc():
    head, hidden, positives = models.XmcHead(16, 20, dtype=torch.bfloat16), wave(3, 16).bfloat16(), token_ids(3, 1)
    head.load_state_dict(load_file(STORED / "xmc.safetensors"))
    return [*head.predict(hidden, k=3), head(hidden, positives), head.train_step(hidden, positives, lr=0.1)]


def s5():
    layer = models.S5Layer(width=8, states=8)
    layer.load_state_dict(load_file(STORED / "s5.safetensors"))
    y, state = layer(wave(2, 12, 8), return_state=True)
    return [y, layer.step(wave(2, 8), state)[0]]


def saved_values():
    with torch.serialization.safe_globals([ops.MimoState, ops.ClampedGate]):
        state, gate = torch.load(STORED / "values.pt")
    assert type(state) is ops.MimoState and type(gate) is ops.ClampedGate
    index = torch.tensor([[0, 1], [2, 0], [1, 2]])
    experts = wave(3, 16), wave(3, 16, 16, phase=1), wave(3, 16, 8, phase=2), index, wave(3, 2).abs()
    return [ops.mimo_scan(*scan_inputs(), state=state), ops.moe_experts(*experts, activation=gate)]


def other_ops():
    x, weight, positives = wave(5, 16).requires_grad_(), wave(24, 16, phase=1), token_ids(5, 1)
    q, k, v = wave(3, 1, 2, 64, 16)
    stepped = weight.bfloat16()
    ops.linear_bce_step(x.detach().bfloat16(), stepped, positives, lr=0.1)
    y, state = ops.mimo_scan(*scan_inputs(), return_state=True)
    return [
        *with_gradients(ops.softmax(ops.matmul(ops.relu(ops.layer_norm(x, weight[0], weight[1])), weight.T)), [x]),
        *with_gradients(ops.linear_bce(x.bfloat16(), weight.bfloat16(), positives), [x]),
        *with_gradients(ops.causal_conv1d(x[None], wave(5, 4), activation="silu"), [x]),
        *with_gradients(ops.diagonal_scan(wave(16).abs(), x[None]), [x]),
        stepped,
        ops.gemm(x.detach().bfloat16(), weight.bfloat16().T, sigmoid=True),
        ops.transpose_experts(wave(2, 8, 16)),
        ops.mra_attention(q, k, v, num_blocks=2),
        ops.mra_select_blocks(q, k, num_blocks=2),
        ops.lti_scan(wave(6, 2, 3, 4), wave(2, 8).abs(), wave(2, 8, 4), wave(2, 8, 4, phase=1), wave(2, 4, 4)),
        y,
        ops.mimo_step(*(tensor[:, 0] for tensor in scan_inputs()), state),
    ]


def stock_models():
    sizes = {"vocab_size": 16, "hidden_size": 32, "num_hidden_layers": 1, "initializer_range": 0.2}
    attention = {"num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": 16}
    results, ids = [], token_ids(2, 12)
    for config in (
        transformers.MixtralConfig(**sizes, **attention, num_local_experts=4),
        transformers.Mamba2Config(**sizes, num_heads=4, head_dim=16, n_groups=1, state_size=16, chunk_size=8),
    ):
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
        hub_kernels.enable(model)
        results += with_gradients(model(ids, labels=ids).loss, list(model.parameters()))
        options = {"max_new_tokens": 2, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        results += model.generate(ids, attention_mask=torch.ones_like(ids), **options).logits
    norm = torch.nn.Sequential(torch.nn.LayerNorm(16))
    hub_kernels.enable(norm, kernels=["rowwise"])
    return [*results, norm(wave(3, 16))]


OF_STORED_DATA = (mamba3, mra, xmc, s5, saved_values)


def results_of(*programs):
    return {
        f"{program.__name__}.{index}": tensor.detach().contiguous().clone()
        for program in programs
        for index, tensor in enumerate(program())
    }


def assert_agree(got, expected):
    """Relative to each tensor's size, so that zeros never pass."""
    assert got.keys() == expected.keys()
    for name, value in expected.items():
        assert (got[name].shape, got[name].dtype) == (value.shape, value.dtype), name
        tolerance = {torch.float32: 1e-4, torch.bfloat16: 1e-2}.get(value.dtype, 0)
        assert value.any() and (got[name].double() - value.double()).norm() <= tolerance * value.double().norm(), name


if __name__ == "__main__":
    save_file(results_of(*OF_STORED_DATA, other_ops, stock_models), sys.argv[1])
    print(json.dumps({one.name: [one.version, one.origin, one.fallbacks] for one in hub_kernels.loaded()}))
