"""Each page's Python runs from top to bottom, with tiny models in place of the Hub's, and its links lead somewhere."""

import re

import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import save_file

import hub_kernels
from hub_kernels.models import Mamba3Config, Mamba3ForCausalLM, XmcHead

from .harness import one_thread  # noqa: F401 (a fixture)
from .integrations.mra_models import no_stock_kernel, tiny_mra  # noqa: F401 (one is a fixture)
from .packed import checkpoints
from .pages import ROOT, snippets

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# These need several processes or a Hub. tests/distributed/jobs.py and tests/hub/test_pages.py run them.
ELSEWHERE = ("distributed.md", "using.md")
SMALLER = {".cuda()": "", 'device="cuda"': 'device="cpu"', "3_000_000": "30"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A working directory in which each name that the pages load is a folder."""
    folder = tmp_path_factory.mktemp("pages")
    torch.manual_seed(0)
    sizes = {"vocab_size": 8, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    bert = transformers.BertModel(transformers.BertConfig(**sizes))
    mamba = Mamba3Config(vocab_size=8, hidden_size=64, num_hidden_layers=1, intermediate_size=32, is_mimo=True)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "</s>": 1}, "?"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>")
    for name, saved in [
        (
            "ibm-granite/granite-3.1-1b-a400m-instruct",
            transformers.GraniteMoeForCausalLM(transformers.GraniteMoeConfig(hidden_size=64, **sizes)),
        ),
        ("uw-madison/mra-base-512-4", tiny_mra()),
        (
            "FacebookAI/roberta-base",
            transformers.RobertaForMaskedLM(transformers.RobertaConfig(hidden_size=64, **sizes)),
        ),
        ("state-spaces/mamba3-mimo-187m", Mamba3ForCausalLM(mamba)),
        ("meta-llama/Llama-3.1-8B", tokenizer),
        ("google-bert/bert-base-uncased", bert),
        ("out", bert),
        ("out", tokenizer),
    ]:
        saved.save_pretrained(folder / name)
    save_file(XmcHead(768, 30).state_dict(), folder / "out/head.safetensors")
    packed, _ = checkpoints.write(folder / "openai", checkpoints.CASES["mxfp4"])
    packed.rename(folder / "openai/gpt-oss-20b")
    return folder


@pytest.mark.parametrize(
    "page", [page for page in PAGES if snippets(page) and page.name not in ELSEWHERE], ids=lambda page: page.name
)
def test_snippets(page, folder, monkeypatch, request):
    monkeypatch.chdir(folder)
    monkeypatch.setenv("HUB_KERNELS_STRICT", "1")
    request.addfinalizer(hub_kernels.disable)
    # What the pages leave to the reader.
    names = {
        "model": torch.nn.LayerNorm(8),
        "batches": [({"input_ids": torch.tensor([[2, 3]])}, torch.tensor([[7, -1]]))],
    }
    for code in snippets(page):
        for large, small in SMALLER.items():
            code = code.replace(large, small)
        exec(compile(code, page.name, "exec"), names)
    assert [name for name, value in names.items() if torch.is_tensor(value) and not value.isfinite().all()] == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
