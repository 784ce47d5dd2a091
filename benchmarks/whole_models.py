"""Whole models of real depth and vocabulary, with random weights: stock transformers beside `enable()`.

    python benchmarks/whole_models.py qwen3-30b:prefill,generate,generate@1x8192 llama-8b:lora-attention --profile

A model is one of the shapes below, a Hub id, a folder or a config file. A job may give its sizes, as in
JOB@BATCHxLENGTH+NEW_TOKENS. docs/benchmarks.md has the method.
"""

import argparse
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from hub_kernels import KernelError
from hub_kernels.bench.model import Job, ModelResult, Options, Source, measure_models
from hub_kernels.bench.model.jobs import JOB_NAMES, OURS, STOCK, USUAL_JOBS
from hub_kernels.bench.model.results import to_document, to_report
from hub_kernels.bench.plot import draw
from hub_kernels.formats.documents import to_json
from hub_kernels.integrations.packed.config import int4_entries

QWEN3_30B = {
    "model_type": "qwen3_moe",
    "vocab_size": 151_936,
    "hidden_size": 2048,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
# A size that is left out is transformers' default for the family.
SHAPES: dict[str, dict[str, Any]] = {
    "qwen3-30b": QWEN3_30B,
    "qwen3-30b-8": QWEN3_30B | {"num_hidden_layers": 8},
    "qwen3.5-35b-8": {"model_type": "qwen3_5_moe_text", "num_hidden_layers": 8},
    "qwen3.5-small": {"model_type": "qwen3_5_text", "tie_word_embeddings": True, "num_hidden_layers": 24}
    | {"hidden_size": 1024, "intermediate_size": 3584, "num_attention_heads": 8, "num_key_value_heads": 2}
    | {"linear_num_value_heads": 16},
    "gpt-oss-20b": {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32},
    "granite4-tiny": {
        "model_type": "granitemoehybrid",
        "vocab_size": 100_352,
        "tie_word_embeddings": True,
        "hidden_size": 1536,
        "num_hidden_layers": 40,
        "layer_types": (["mamba"] * 5 + ["attention"] + ["mamba"] * 4) * 4,
        "num_attention_heads": 12,
        "num_key_value_heads": 4,
        "position_embedding_type": "nope",
        "max_position_embeddings": 131_072,
        "mamba_n_heads": 48,
        "mamba_d_head": 64,
        "mamba_d_state": 128,
        "mamba_n_groups": 1,
        "num_local_experts": 64,
        "num_experts_per_tok": 6,
        "intermediate_size": 512,
        "shared_intermediate_size": 1024,
    },
    "llama-8b": {
        "model_type": "llama",
        "vocab_size": 128_256,
        "intermediate_size": 14_336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 16_384,
    },
    "mamba3-1.5b": {
        "model_type": "mamba3",
        "hidden_size": 2048,
        "num_hidden_layers": 24,
        "intermediate_size": 3840,
        "is_mimo": True,
    },
    "tiny": QWEN3_30B
    | {"vocab_size": 512, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "head_dim": 16}
    | {"num_experts": 16, "moe_intermediate_size": 32},
}
# With a quantization_config, the weights are random packed ones.
FORMATS = {"mxfp4": {"quant_method": "mxfp4"}, "int4": int4_entries([]), "fp8": {"quant_method": "fp8"}}
for packed in ("gpt-oss-20b-mxfp4", "qwen3-30b-int4", "qwen3-30b-fp8", "llama-8b-int4", "tiny-int4"):
    shape, _, kind = packed.rpartition("-")
    SHAPES[packed] = SHAPES[shape] | {"quantization_config": FORMATS[kind]}


def model_and_jobs(text: str) -> tuple[Source, list[Job]]:
    name, _, jobs = text.partition(":")
    try:
        return Source(name, SHAPES.get(name)), [Job.parse(job) for job in (jobs.split(",") if jobs else USUAL_JOBS)]
    except KernelError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected at least 1, got {text}")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    lists = f"shapes: {', '.join(SHAPES)}\njobs: {', '.join(JOB_NAMES)}"
    parser = argparse.ArgumentParser(description=__doc__, epilog=lists, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("work", nargs="+", type=model_and_jobs, metavar="MODEL[:JOB,...]", help=f"by default {','.join(USUAL_JOBS)}")
    add("--rounds", type=count, default=2, help="turns of each side, each a warm-up and a timed call (2)")
    add("--tokens", type=count, default=0, help="new tokens, where a job doesn't say (256 on a GPU)")
    add("--stock-tokens", type=count, default=24, help="the most that stock generates (24)")
    add("--only", choices=[STOCK, OURS], help="run one side")
    add("--no-check", action="store_true", help="don't compare the sides, which saves three calls")
    add("--profile", type=count, nargs="?", const=8, default=0, metavar="TOP", help="show where the time goes")
    add("--device", help="by default the GPU, or else the CPU")
    add("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    add("--json", type=Path, metavar="FILE", help="also write the results here, after each job")
    add("--plot", type=Path, metavar="FILE.svg", help="also draw the gains, after each job")
    arguments = parser.parse_args()
    for option, path in (("--json", arguments.json), ("--plot", arguments.plot)):
        if path and (path.is_dir() or not path.parent.is_dir()):
            parser.error(f"expected {option} to name a file in a folder that exists, got {path}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    options = Options(
        device=arguments.device,
        dtype=arguments.dtype,
        rounds=arguments.rounds,
        sides=(arguments.only,) if arguments.only else (STOCK, OURS),
        stock_tokens=arguments.stock_tokens,
        check=not arguments.no_check,
        profile=arguments.profile,
    )
    work = [
        (source, [replace(job, new_tokens=job.new_tokens or arguments.tokens * job.generates) for job in jobs])
        for source, jobs in arguments.work
    ]
    models: list[ModelResult] = []
    start = time.monotonic()
    for model, job in measure_models(work, options):
        if job is None:
            models.append(model)
        first, *others = (job or model).lines()
        print(f"{first}  [at {time.monotonic() - start:.0f} s]", *others, sep="\n", flush=True)
        if arguments.json:
            arguments.json.write_bytes(to_json(to_document(models)))
        if arguments.plot:
            arguments.plot.write_bytes(draw(to_report(models)))
    sys.exit(any(model.failed for model in models))


if __name__ == "__main__":
    main()
