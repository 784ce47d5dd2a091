"""Small models, golden vectors, and the measure of error."""

import json
from pathlib import Path

import torch
from safetensors import safe_open

from hub_kernels import models

VECTORS = Path(__file__).with_name("vectors")
# Of the largest expected value. In bfloat16 every projection and norm rounds its result to 8 bits.
BOUNDS = {torch.float64: 1e-6, torch.float32: 1e-4, torch.bfloat16: 4e-2}
GRADIENT_BOUNDS = BOUNDS | {torch.bfloat16: 8e-2}  # The backward pass rounds as often again.
USUAL_DTYPE = {"cpu": torch.float32, "cuda": torch.bfloat16}
VOCABULARY = 48


def assert_near(got, expected, dtype=torch.float32, name="", bounds=BOUNDS):
    assert got.shape == expected.shape, name
    got, expected = (tensor.detach().cpu().to(torch.complex128) for tensor in (got, expected))
    error, scale = (got - expected).abs().max(), expected.abs().max()
    assert scale > 0 and error <= bounds[dtype] * scale, f"{name} is off by {error / scale:.2e}"


def golden(path):
    """The file's config, and a function that gives its tensors under a prefix."""
    with safe_open(path, "pt") as file:
        config = json.loads(file.metadata()["config"])
        stored = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118 (it is not a dict)
    return config, lambda prefix: {key.removeprefix(prefix): stored[key] for key in stored if key.startswith(prefix)}


def small_config(**options):
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 2, "intermediate_size": 48}
    mixer = {"state_size": 32, "head_dim": 16, "is_mimo": True, "mimo_rank": 2, "time_step_min": 0.05}
    # With a tied head and random weights, greedy decoding would repeat the last token.
    return models.Mamba3Config(**sizes | mixer | {"tie_word_embeddings": False, "initializer_range": 1.0} | options)


def small_model(device="cpu", dtype=None, **options):
    torch.manual_seed(0)
    return models.Mamba3ForCausalLM(small_config(**options)).to(device, dtype or USUAL_DTYPE[device]).eval()


def tokens(*shape, device="cpu", seed=0):
    return torch.randint(1, VOCABULARY, shape, generator=torch.Generator().manual_seed(seed)).to(device)


def gradients(model, loss):
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    model.zero_grad()
    loss.backward()
    return {"loss": loss.detach()} | {name: weight.grad for name, weight in trained.items()}


def assert_all_near(results, expected, dtype=torch.float32, bounds=BOUNDS):
    assert results.keys() == expected.keys()
    for name, got in results.items():
        assert_near(got, expected[name], dtype, name, bounds)
