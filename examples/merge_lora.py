"""Adds the adapters from finetune_moe.py to their model. The result loads without PEFT and without hub-kernels.

python examples/merge_lora.py out merged
"""

import argparse
from pathlib import Path

import checkpoints
import lora
import torch
from peft import PeftModel
from transformers import AutoConfig, AutoTokenizer

import hub_kernels


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("adapters", help="an output folder of finetune_moe.py, or one of its checkpoints")
    parser.add_argument("merged", type=Path, help="a new folder for the model")
    parser.add_argument("--model", help="where the frozen model is now, if it has moved")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], help="(default: the model's)")
    options = parser.parse_args(argv)
    if (config := lora.saved_config(options.adapters)) is None:
        parser.error(f"expected adapters in {options.adapters}, got no adapter_config.json; give a LoRA run's folder")
    if options.merged.is_file() or checkpoints.model_files(options.merged):
        parser.error(f"expected a new folder, but merging would replace files in {options.merged}; choose another")

    source = options.model or config.base_model_name_or_path
    four_bits = bool(checkpoints.differences(options.adapters, {"--4bit": False}))
    packing = {"quantization_config": hub_kernels.PackedConfig("int4")} if four_bits else {}
    hub_kernels.enable()  # so that a packed checkpoint is read as it was for training
    try:
        is_packed = four_bits or hasattr(AutoConfig.from_pretrained(source), "quantization_config")
        dtype = "auto" if is_packed else options.dtype or "auto"
        frozen = lora.load_model(source, dtype, options.adapters, **packing)
    except (OSError, ValueError) as error:
        parser.error(f"expected the frozen model in {source}; say where it is with --model.\n{error}")
    if checkpoints.differences(options.adapters, {"--model": lora.fingerprint(frozen)}):
        parser.error(f"expected the model that {options.adapters} was trained on, but {source} has other weights")
    if is_packed and options.dtype:
        frozen.to(getattr(torch, options.dtype))
    PeftModel.from_pretrained(lora.expanded(frozen), options.adapters).merge_and_unload().save_pretrained(
        options.merged
    )
    AutoTokenizer.from_pretrained(options.adapters).save_pretrained(options.merged)
    lora.copy_processor(frozen, source, options.merged)
    print(f"Saved in {options.merged}")


if __name__ == "__main__":
    main()
