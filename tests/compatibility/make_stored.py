"""Writes stored/. Run it with the released code on the path, as README.md says."""

import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import torch
import transformers
from computations import OF_STORED_DATA, STORED, results_of, scan_inputs
from safetensors.torch import save_file

from hub_kernels import models, ops
from hub_kernels.integrations.mra import mra_from_roberta
from tests.hub.fixtures import replace_in, write, write_kernel
from tests.hub.servers import Hub


def command(*words, **variables):
    line = [sys.executable, "-m", "hub_kernels", *map(str, words)]
    return subprocess.run(line, env=os.environ | variables, check=True, stdout=subprocess.PIPE, text=True).stdout


def write_kernels():
    native, plain = write_kernel(Path("src"), "native"), write_kernel(Path("src"), "plain")
    write(plain / "build.toml", (plain / "build.toml").read_text().split("[torch]")[0] + "[torch-noarch]\n")
    replace_in(plain / "torch-ext/plain/__init__.py", '"reference"', '"plain"')
    command("build", plain, "--backend", "cpu", "--out", "plain")
    command("build", native, "--out", "native")
    dist = shutil.copytree("plain", STORED / "dist")
    shutil.copy(*Path("native").glob("*.zip"), dist)
    command("index", dist)
    command("lock", "plain", "native", "--source", dist, HUB_KERNELS_LOCK=str(STORED / "hub-kernels.lock"))

    command("install", "plain", "native", "--source", dist, HUB_KERNELS_CACHE="cache")
    for folder in ("cache/v1/objects", *(library.parents[1] for library in Path("cache").rglob("*.so"))):
        shutil.rmtree(folder)  # These are for one kind of machine.
    shutil.make_archive(STORED / "cache", "zip", "cache")

    hub = Hub()
    command("publish", "plain", "--repo", "org/plain", HF_ENDPOINT=hub.url, HF_TOKEN=Hub.TOKEN, HF_HUB_DISABLE_XET="1")
    with zipfile.ZipFile(STORED / "repo.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for path, data in hub.repos["kernel", "org/plain"].files("v1").items():
            archive.writestr(path, data)
    write(STORED / "bench.json", command("bench", "rowwise", "--device", "cpu", "--json"))


@torch.no_grad()
def stirred(module):
    """No weight stays at zero or one."""
    for parameter in module.parameters():
        parameter.add_(0.1 * torch.randn_like(parameter))
    return module


def write_checkpoints():
    torch.manual_seed(0)
    sizes = {"vocab_size": 16, "hidden_size": 16, "num_hidden_layers": 1, "intermediate_size": 16}
    config = models.Mamba3Config(**sizes, state_size=16, head_dim=16, is_mimo=True)
    stirred(models.Mamba3ForCausalLM(config)).save_pretrained(STORED / "mamba3")
    config = transformers.RobertaConfig(**sizes, num_attention_heads=1, max_position_embeddings=34)
    roberta = stirred(transformers.RobertaForMaskedLM(config))
    mra_from_roberta(roberta, max_position_embeddings=96, block_per_row=2).save_pretrained(STORED / "mra")
    save_file(stirred(models.XmcHead(16, 20, dtype=torch.bfloat16)).state_dict(), STORED / "xmc.safetensors")
    save_file(stirred(models.S5Layer(width=8, states=8)).state_dict(), STORED / "s5.safetensors")
    _, state = ops.mimo_scan(*scan_inputs(), return_state=True)
    torch.save((state, ops.ClampedGate(1.5, alpha=1.702, up_offset=1.0)), STORED / "values.pt")
    save_file(results_of(*OF_STORED_DATA), STORED / "expected.safetensors")


if __name__ == "__main__":
    STORED.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ["HUB_KERNELS_CACHE"] = f"{scratch}/own"
        write_kernels()
        write_checkpoints()
