"""Packed checkpoints stay packed, give their twins' results, and are saved as they were read."""

import copy
import io
import json
import re
import shutil

import accelerate
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import hub_kernels
from hub_kernels.formats.lockfile import Pin, write_lock
from hub_kernels.integrations.packed.tensor import PackedTensor

from ..generation.cases import assert_near, forcing, generate, prompt, reason_of
from ..generation.conftest import seen  # noqa: F401 (a fixture)
from ..integrations.causal import row_of
from ..integrations.families import tokens
from . import checkpoints
from .checkpoints import CASES, FORMATS, WEIGHTS, assert_same_files, change_config
from .conftest import load, load_stock, packed_names


@torch.no_grad()
def assert_same_logits(model, stock):
    ids = tokens(device=stock.device)
    assert_near(model(ids).logits, stock(ids).logits, stock.dtype)


@pytest.mark.parametrize("case", CASES)
def test_it_runs_packed_and_is_saved_as_it_was_read(case, folders, device, dtype, never_unpacked, tmp_path):
    packed, twin = folders(case)
    never_unpacked()
    (model, info), stock = load(packed, device, dtype, output_loading_info=True), load_stock(twin, device, dtype)
    assert not any(info.values())
    wanted = "experts.*proj$" if case == "mxfp4" else r"proj(\.weight)?$"
    assert packed_names(model) == {name for name in stock.state_dict() if re.search(wanted, name)}
    assert model.dtype == dtype and model.num_parameters() == stock.num_parameters()
    assert_same_logits(model, stock)
    assert not any(model.get_parameter(name).requires_grad for name in packed_names(model))
    if dtype == torch.float32:
        model.to(torch.bfloat16).to(dtype).load_state_dict(load(packed).state_dict())
        model.save_pretrained(tmp_path)
        assert_same_files(tmp_path, packed)


@pytest.mark.parametrize("case", [*FORMATS, "dense"])
def test_generation_is_replayed(case, folders, device, dtype, never_unpacked, seen):  # noqa: F811
    packed, twin = folders(case)
    never_unpacked()
    model, expected = load(packed, device, dtype), generate(load_stock(twin, device, dtype), prompt(device))
    for _ in range(2):
        got = generate(model, prompt(device), logits_processor=[forcing(expected.sequences)])
        assert_near(torch.stack(got.logits), torch.stack(expected.logits), dtype)
    assert seen.captures == 1 and seen.launches >= 8 + 11, reason_of(model)


@pytest.mark.parametrize("case", ["mxfp4", "nvfp4"])
def test_moves_copies_and_stock_code_keep_the_values(case, folders, device, dtype):
    packed, twin = folders(case)
    model, stock = load(packed).to(device, dtype), load_stock(twin, device, dtype)
    names, weights = packed_names(model), dict(stock.named_parameters())
    torch.save(model, file := io.BytesIO())
    for one in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert packed_names(one) == names != set()
        assert_same_logits(one, stock)
    hub_kernels.disable(model)
    with torch.inference_mode():
        assert_same_logits(model, stock)
    model.dequantize()
    assert not packed_names(model) and not hasattr(model.config, "quantization_config")
    for name, weight in model.named_parameters():
        assert weight.requires_grad and weight.is_contiguous()
        torch.testing.assert_close(weight, weights[name])


def test_compiled(folders, never_unpacked):
    packed, twin = folders("dense")
    never_unpacked()
    model, ids = load(packed).model.layers[0].mlp, torch.randn(3, 64)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(ids), load_stock(twin).model.layers[0].mlp(ids))


def test_offloaded_by_accelerate(folders):
    packed, twin = folders("nvfp4")
    model = accelerate.cpu_offload(load(packed), torch.device("cpu"))
    with torch.no_grad():
        assert_near(model(tokens()).logits, load_stock(twin)(tokens()).logits, torch.float32)
    assert all(model.get_parameter(name).is_meta for name in packed_names(model)) and packed_names(model)


@pytest.mark.gpu
def test_split_between_the_gpu_and_the_cpu(folders, device, dtype, tmp_path):
    packed, twin = folders("int4")
    places = dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"], 0)
    model = load(packed, places | {"model.layers.1": "cpu"}, dtype)
    assert_same_logits(model, load_stock(twin, device, dtype))
    with pytest.warns(match="offloaded"):
        model.save_pretrained(tmp_path)
    assert packed_names(load(tmp_path)) == packed_names(model)


def test_a_device_map_counts_the_packed_bytes(folders):
    packed, _ = folders("int4")
    room = int(1.6 * (packed / WEIGHTS).stat().st_size)
    assert room < 2 * load(packed).num_parameters() + 2 * 96 * 64 * 2
    assert packed_names(load(packed, "auto", max_memory={"cpu": room}))
    with pytest.raises(ValueError, match="got one with 'disk'"):
        load(packed, "auto", max_memory={"cpu": room // 3})


@pytest.mark.parametrize(
    ("case", "config"), [("mxfp4", transformers.Mxfp4Config), ("fp8", transformers.FineGrainedFP8Config)]
)
def test_transformers_expands_the_same_values_on_request(case, config, folders):
    packed, twin = folders(case)
    model = load(packed, dtype=torch.bfloat16, quantization_config=config(dequantize=True))
    assert not packed_names(model)
    assert "dequantize=True" in row_of(model, f"{type(model).__name__}.from_pretrained").reason
    for name, weight in load_stock(twin, dtype=torch.bfloat16).named_parameters():
        torch.testing.assert_close(model.get_parameter(name).bfloat16(), weight)


def test_after_disable_transformers_loads_it(folders):
    hub_kernels.disable()
    model = load(folders("fp8")[0], dtype=torch.bfloat16)
    assert not packed_names(model) and "from_pretrained" not in str(hub_kernels.report(model))


def test_a_project_that_is_locked_to_older_kernels_is_left_to_transformers(folders, tmp_path, monkeypatch):
    write_lock(tmp_path / "lock", {"moe": Pin((1, 0, 0), {}, {})})
    monkeypatch.setenv("HUB_KERNELS_LOCK", str(tmp_path / "lock"))
    model = load(folders("fp8")[0], dtype=torch.bfloat16)
    assert not packed_names(model) and "too old" in row_of(model, "Qwen3MoeForCausalLM.from_pretrained").reason


@pytest.mark.parametrize("case", [*FORMATS, "modelopt"])
def test_packed_weights_without_their_config_are_refused(case, folders):
    with pytest.raises(ValueError, match="If you passed quantization_config=None"):
        load(folders(case)[0], quantization_config=None)


def test_modelopt_with_its_own_config_file(folders, tmp_path):
    packed, twin = folders("modelopt")
    shutil.copytree(packed, tmp_path, dirs_exist_ok=True)
    change_config(tmp_path, quantization_config=None)
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": CASES["modelopt"].config}))
    assert_same_logits(load(tmp_path), load_stock(twin))


def test_the_backbone_alone_and_shards(folders, tmp_path):
    packed, twin = folders("nvfp4")
    transformers.AutoModel.from_pretrained(packed).save_pretrained(tmp_path, max_shard_size=20_000)
    model = transformers.AutoModel.from_pretrained(tmp_path)
    assert packed_names(model) and not (tmp_path / WEIGHTS).exists()
    assert_near(model(tokens())[0], load_stock(twin).model(tokens())[0], torch.float32)


@pytest.mark.filterwarnings("ignore::hub_kernels.FallbackWarning")
@pytest.mark.parametrize(
    ("case", "options"),
    [
        pytest.param(CASES["fp8"], {"moe_intermediate_size": 48}, id="a block across gate and up"),
        pytest.param(CASES["dense"], {"packs": re.compile("(embed_tokens|q_proj).weight")}, id="embeddings"),
        pytest.param(CASES["dense"], {"intermediate_size": 44}, id="a word that isn't full"),
    ],
)
def test_what_no_kernel_reads_is_expanded_and_reported(case, options, tmp_path):
    packed, twin = checkpoints.write(tmp_path, case, **options)
    with pytest.warns(match="packed weights were expanded"):
        model = load(packed)
    assert "no kernel reads" in row_of(model, f"{type(model).__name__}.from_pretrained").reason
    assert packed_names(model)
    assert_same_logits(model, load_stock(twin))
    model.save_pretrained(tmp_path / "saved")
    assert_same_files(tmp_path / "saved", twin)


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (checkpoints.compressed(checkpoints.group("pack-quantized", "int", 4, symmetric=False)), "zero points"),
        (checkpoints.compressed(checkpoints.group("pack-quantized", "int", 4, actorder="group")), "g_idx"),
        (checkpoints.compressed(checkpoints.group("pack-quantized", "int", 8)), "no kernel for int8"),
        (checkpoints.INT4 | {"transform_config": {"config_groups": {"u": {}}}}, "rotates"),
        (checkpoints.INT4 | {"config_groups": 3}, "can't be read"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
        (checkpoints.FP8 | {"weight_block_size": [0, 128]}, "positive"),
        ({"quant_method": "gptq", "bits": 4}, "'gptq'"),
    ],
)
def test_other_checkpoints_are_left_to_transformers(config, reason, folders, tmp_path, recwarn):
    shutil.copytree(folders("dense")[1], tmp_path, dirs_exist_ok=True)
    change_config(tmp_path, quantization_config=config)
    try:
        said = [str(hub_kernels.report(load(tmp_path))), *(str(one.message) for one in recwarn)]
    except (ImportError, ValueError) as error:  # for want of the format's library
        said = error.__notes__
    assert reason in "".join(said)


Q, EXPERT = "model.layers.1.self_attn.q_proj.weight", "model.layers.0.mlp.experts.2.up_proj.weight"
STACK = "model.layers.0.mlp.experts.down_proj"


@pytest.mark.parametrize(
    ("case", "name", "change", "message"),
    [
        ("fp8", f"{Q}_scale_inv", None, f"expected {Q}_scale_inv beside"),
        ("fp8", f"{EXPERT}_scale_inv", lambda one: one.repeat(2, 1), r"of size \[1, 1\], got torch.float32 \[2, 1\]"),
        ("fp8", Q, lambda one: one.float(), "_scale_inv is part of no such weight"),
        ("int4", f"{EXPERT}_scale", None, f"expected {EXPERT}_scale beside"),
        ("int4", f"{Q}_packed", None, "is part of no such weight"),
        ("int4", f"{Q}_packed", lambda one: one[:, :-1], r"to hold a weight of \[64, 64\]"),
        ("int4", f"{Q}_scale", lambda one: one.mT, r"of size \[64, 2\], got torch.bfloat16 \[2, 64\]"),
        ("int4", f"{Q}_zero_point", lambda one: torch.ones(8, 2).int(), "_zero_point is part of no such weight"),
        ("nvfp4", f"{EXPERT}_global_scale", None, f"expected {EXPERT}_global_scale beside"),
        ("nvfp4", f"{Q}_global_scale", lambda one: one.repeat(3), "one number for each matrix"),
        ("nvfp4", f"{Q}_scale", lambda one: one.float(), "as torch.float8_e4m3fn"),
        ("mxfp4", f"{STACK}_blocks", lambda one: one.flatten(-2), "in blocks of 16 bytes"),
        ("mxfp4", f"{STACK}_scales", None, f"expected {STACK}_scales beside"),
    ],
)
def test_a_damaged_checkpoint_is_refused(case, name, change, message, folders, tmp_path):
    shutil.copytree(folders(case)[0], tmp_path, dirs_exist_ok=True)
    tensors = load_file(tmp_path / WEIGHTS)
    old = tensors.pop(name, None)
    save_file(tensors | ({name: change(old).contiguous()} if change else {}), tmp_path / WEIGHTS, {"format": "pt"})
    with pytest.raises(ValueError, match=message):
        load(tmp_path)


@pytest.mark.parametrize(
    ("case", "sizes"), [("int4", {"moe_intermediate_size": 64}), ("mxfp4", {"intermediate_size": 32})]
)
def test_other_sizes_than_the_configs_are_refused(case, sizes, folders, tmp_path):
    shutil.copytree(folders(case)[0], tmp_path, dirs_exist_ok=True)
    change_config(tmp_path, **sizes)
    with pytest.raises(RuntimeError, match="mismatched_sizes"):
        load(tmp_path)


@pytest.mark.parametrize("case", ["mxfp4", "nvfp4", "fp8"])
def test_any_view_or_copy_has_the_twins_values(case, folders):
    weight, values = (load(one).model.layers[0].mlp.experts.gate_up_proj.data for one in folders(case))
    generator = torch.Generator().manual_seed(0)

    def draw(count):
        return int(torch.randint(count, (), generator=generator))

    for _ in range(60):
        ours, plain = weight, values
        for _ in range(3):
            dim = draw(plain.dim())
            start = draw(plain.shape[dim]) // (step := (1, 16, 32)[draw(3)]) * step
            change = [
                lambda one: one.narrow(dim, start, min(step, one.shape[dim] - start)),  # noqa: B023
                lambda one: one.select(dim, start) if one.dim() > 1 else one,  # noqa: B023
                lambda one: one.transpose(dim, -1),  # noqa: B023
                lambda one: torch.cat([one, one.narrow(dim, start, 1)], dim),  # noqa: B023
                lambda one: torch.stack([one, one]),
                torch.Tensor.contiguous,
                torch.Tensor.clone,
            ][draw(7)]
            ours, plain = change(ours), change(plain)
        torch.testing.assert_close(ours + 0, plain)


def test_writing_is_refused_but_new_data_is_taken(folders):
    weight = load(folders("dense")[0]).model.layers[0].mlp.up_proj.weight
    before = weight + 0
    for write in (lambda: weight.data.add_(1), lambda: weight[0].zero_(), lambda: weight.copy_(before)):
        with pytest.raises(RuntimeError, match="dequantize"):
            write()
    weight.data = weight.data.bfloat16()
    assert isinstance(weight, PackedTensor) and weight.dtype == torch.bfloat16
    weight.data = before + 1
    assert type(weight) is torch.nn.Parameter and torch.equal(weight, before + 1)
