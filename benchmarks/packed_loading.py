"""The time and the memory that `from_pretrained` takes for a packed checkpoint, or to pack a 16-bit one.

    python benchmarks/packed_loading.py gpt-oss-20b-mxfp4
    python benchmarks/packed_loading.py qwen3-30b-8 --pack

The model is one of the shapes in whole_models.py. It is first written, with random weights, to a temporary folder.
"""

import argparse
import gc
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from transformers import AutoModelForCausalLM
from whole_models import SHAPES

import hub_kernels
from hub_kernels.bench.memory import watch_memory
from hub_kernels.bench.model import Source
from hub_kernels.bench.model.loading import load
from hub_kernels.bench.setting import hardware_name, pick_device
from hub_kernels.bench.timing import now

GIB = 2**30


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", choices=SHAPES, metavar="MODEL")
    parser.add_argument("--pack", action="store_true", help='load it with PackedConfig("int4")')
    parser.add_argument("--device", help="by default the GPU, or else the CPU")
    arguments = parser.parse_args()
    device = pick_device(arguments.device)
    with TemporaryDirectory() as folder:
        start = time.monotonic()
        load(Source(arguments.model, SHAPES[arguments.model]), device, torch.bfloat16).save_pretrained(folder)
        size = sum(file.stat().st_size for file in Path(folder).iterdir())
        print(f"{hardware_name(device)}: made and saved {size / GIB:.2f} GiB in {time.monotonic() - start:.0f} s")
        gc.collect()
        torch.cuda.empty_cache()

        hub_kernels.enable()
        options = {"quantization_config": hub_kernels.PackedConfig("int4")} if arguments.pack else {}
        added_bytes, start = watch_memory(device), now(device)
        model = AutoModelForCausalLM.from_pretrained(folder, device_map=device, **options)
        print(f"loaded in {now(device) - start:.1f} s, with {model.get_memory_footprint() / GIB:.2f} GiB of weights")
        if (peak := added_bytes()) is not None:
            print(f"peak while loading: {peak / GIB:.2f} GiB")
        if device.type == "cuda":
            print(f"reserved afterwards: {torch.cuda.memory_reserved(device) / GIB:.2f} GiB")


if __name__ == "__main__":
    main()
