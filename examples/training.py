"""What the fine-tuning examples share: their options, the tiny models' files, and the run itself."""

import argparse
import atexit
import gc
import json
import os
import sys
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoTokenizer,
    HfArgumentParser,
    PreTrainedTokenizerFast,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)

import hub_kernels

SAMPLES = Path(__file__).with_name("samples")
TINY_VOCABULARY = 260  # the special tokens, then the bytes
HEAD_FILE = "head.safetensors"
_STATE = "trainer_state.json"
_SPECIAL_TOKENS = {"cls_token": "<s>", "pad_token": "<pad>", "sep_token": "</s>", "mask_token": "<mask>"}
_TINY_RUN = {"max_steps": 30, "learning_rate": 3e-3, "logging_steps": 5, "per_device_train_batch_size": 4, "length": 64}


def make_parser(description: str | None, length: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description,
        epilog="Every field of transformers' TrainingArguments is an option too, such as --max-steps and --output-dir.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--model", help="a Hub id or a folder")
    parser.add_argument("--tokenizer", help="a Hub id or a folder (default: the model's)")
    parser.add_argument("--data", type=Path, help="the file to train on")
    parser.add_argument("--length", type=int, default=length, help=f"tokens in a row (default: {length})")
    parser.add_argument("--tiny", action="store_true", help="a small random model, and a sample if there is no --data")
    parser.add_argument("--resume", action="store_true", help="go on from the last checkpoint in --output-dir, if any")
    return parser


def parse(
    parser: argparse.ArgumentParser,
    argv: list[str] | None,
    sample: str = "gettysburg.txt",
    *,
    family: str | None = None,
    **defaults: Any,
) -> tuple[argparse.Namespace, TrainingArguments]:
    """The script's own options, and the Trainer's. With a `family`, the other examples' checkpoints are refused."""
    on_gpu = torch.cuda.is_available()
    defaults |= {"output_dir": "finetuned", "logging_steps": 10, "use_cpu": not on_gpu, "bf16": on_gpu}
    if parser.parse_known_args(argv)[0].tiny:
        defaults |= _TINY_RUN
        parser.set_defaults(data=SAMPLES / sample, length=defaults.pop("length"))
    options, others = parser.parse_known_args(argv)
    if options.data is None or (options.tiny and options.model):
        parser.error("expected --model and --data, or --tiny in place of --model")
    if options.length < 8:
        parser.error(f"expected a --length of at least 8, got {options.length}")

    usage = parser.format_usage().removeprefix("usage: ")
    trainer_parser = HfArgumentParser(TrainingArguments, usage=usage)  # type: ignore[arg-type]
    trainer_parser.set_defaults(**defaults)
    given = trainer_parser.parse_args(others)
    if given.use_cpu:  # A rank's device is otherwise "cpu:0", on which transformers 5.17 can't resume.
        os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    args = TrainingArguments(**vars(given))
    args._n_gpu = min(args.n_gpu, 1)  # Several GPUs need torchrun. Without it the Trainer would use DataParallel.

    try:
        args.resume_from_checkpoint = find_checkpoint(args, options.resume, family)
    except ValueError as error:
        parser.error(str(error))
    set_seed(args.seed)
    return options, args


def find_checkpoint(args: TrainingArguments, resume: bool, family: str | None = None) -> str | None:
    """The checkpoint to go on from. A new run may not write over an earlier one."""
    folder = Path(str(args.output_dir))
    if folder.is_file():
        raise ValueError(f"expected a folder as --output-dir, got the file {folder}; choose another")
    # The state is written last, so a checkpoint without one was cut short.
    states = sorted(folder.glob(f"checkpoint-*/{_STATE}"), key=_step_of)
    if args.resume_from_checkpoint:
        state = Path(args.resume_from_checkpoint, _STATE)
    elif resume and states:
        state = states[-1]
    elif states or any(folder.glob("*.safetensors")):
        advice = "pass --resume, or choose another" if states else "choose another"
        raise ValueError(f"expected a new --output-dir, but {folder} holds an earlier run; {advice}")
    else:
        return None
    step = _step_of(state)
    if family and (found := _family_of(state.parent)) != family:
        raise ValueError(
            f"expected a checkpoint of finetune_{family}.py, but {state.parent} is of finetune_{found}.py; "
            "go on with that script, or start a new run in another --output-dir"
        )
    if 0 < args.max_steps <= step:  # The Trainer would take one step more.
        print(f"{state.parent} has reached --max-steps. Raise that to train on.")
        sys.exit(0)
    return str(state.parent)


def _step_of(state: Path) -> int:
    try:
        return int(json.loads(state.read_bytes())["global_step"])
    except (OSError, ValueError, KeyError) as error:
        raise ValueError(f"expected a checkpoint's folder, but {state} can't be read ({error})") from None


def _family_of(checkpoint: Path) -> str:
    """Which example saves such a checkpoint."""
    if (checkpoint / HEAD_FILE).is_file():
        return "xmc"
    if (checkpoint / "adapter_config.json").is_file():
        return "moe"
    try:
        kind: str = json.loads((checkpoint / "config.json").read_bytes())["model_type"]
    except (OSError, ValueError, KeyError) as error:
        raise ValueError(f"expected a model in {checkpoint}, but its config.json can't be read ({error})") from None
    return kind if kind in ("mra", "mamba3") else "moe"


def save_tiny(model: Any, args: TrainingArguments) -> str:
    """The folder of this model and a tokenizer of bytes, which then load as any others do."""
    folder = str(Path(str(args.output_dir), "tiny").absolute())
    tokens = [*_SPECIAL_TOKENS.values(), *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    with args.main_process_first(local=False):
        if args.should_save:
            model.save_pretrained(folder)
            PreTrainedTokenizerFast(tokenizer_object=backend, **_SPECIAL_TOKENS).save_pretrained(folder)
    return folder


def load_tokenizer(options: argparse.Namespace) -> Any:
    if options.model is None:
        sys.exit("expected --model, as a Hub id or a folder; or pass --tiny")
    source = options.tokenizer or options.model
    try:
        tokenizer = AutoTokenizer.from_pretrained(source)
    except (OSError, ValueError) as error:
        sys.exit(f"expected a tokenizer in {source}; check the name, or give --tokenizer.\n{error}")
    if set(tokenizer.get_vocab()) <= set(tokenizer.all_special_tokens):  # which is how missing files load
        sys.exit(f"expected a tokenizer in {source}, got no vocabulary; give --tokenizer")
    return tokenizer


class FollowSchedule(TrainerCallback):
    """A finished run saves a learning rate of 0, at which a longer one would take its first step."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        schedule = parts["lr_scheduler"]
        if isinstance(schedule, torch.optim.lr_scheduler.LambdaLR):
            for group, rate, factor in zip(
                schedule.optimizer.param_groups, schedule.base_lrs, schedule.lr_lambdas, strict=True
            ):
                group["lr"] = rate * factor(schedule.last_epoch)
            schedule._last_lr = [group["lr"] for group in schedule.optimizer.param_groups]  # which the log shows


def run(trainer: Trainer) -> Trainer:
    """Train, save, and say which kernels ran."""
    trainer.add_callback(FollowSchedule)
    trainer.train(resume_from_checkpoint=trainer.args.resume_from_checkpoint)
    trainer.save_model()
    trainer.accelerator.wait_for_everyone()
    atexit.register(_leave_process_group)
    for kernel in hub_kernels.loaded():
        trainer.accelerator.print(f"Kernel: {kernel.name} {kernel.version}, {kernel.variant}, origin {kernel.origin}")
    if not hub_kernels.loaded():
        trainer.accelerator.print("Kernel: none. This model has no layer that hub-kernels runs.")
    trainer.accelerator.print(f"Saved in {trainer.args.output_dir}")
    return trainer


def _leave_process_group() -> None:
    """This must come after the trainer is freed. With gloo, a group that lives on in DDP can hang or abort the exit."""
    if torch.distributed.is_initialized():
        gc.collect()
        torch.distributed.destroy_process_group()
