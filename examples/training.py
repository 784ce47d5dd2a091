"""What the fine-tuning examples share: their options, the tiny models' files, and the run itself."""

import argparse
import atexit
import fcntl
import gc
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import checkpoints
import torch
from records import Records
from sources import Source
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from trainers import ExampleTrainer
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
_SPECIAL_TOKENS = {"cls_token": "<s>", "pad_token": "<pad>", "sep_token": "</s>", "mask_token": "<mask>"}
_TINY_TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}: {{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant: {% endif %}"
)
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
    parser.add_argument("--data", help="what to train on: a file, a data set's folder or a Hub id")
    parser.add_argument("--eval-data", help="held-out data of the same kind, scored before and after training")
    parser.add_argument("--split", help="of a folder or a Hub id as --data (default: train)")
    parser.add_argument("--eval-split", help="of --eval-data, or else of --data (default: validation or test)")
    parser.add_argument("--subset", help="of a data set that has several")
    parser.add_argument("--columns", nargs="+", help="the columns to read, if they have unusual names")
    parser.add_argument("--length", type=int, default=length, help=f"tokens in a row (default: {length})")
    parser.add_argument("--tiny", action="store_true", help="a small random model, and a sample if there is no --data")
    parser.add_argument("--resume", action="store_true", help="go on from the last checkpoint in --output-dir, if any")
    return parser


def parse(
    parser: argparse.ArgumentParser,
    argv: list[str] | None,
    sample: str = "gettysburg.txt",
    *,
    family: str,
    **defaults: Any,
) -> tuple[argparse.Namespace, TrainingArguments]:
    """The script's own options, and the Trainer's. The checkpoints of another `family` of examples are refused.

    The options also have `sources`, of the data and any held-out data, and `given`, the names that the user set.
    """
    on_gpu = torch.cuda.is_available()
    defaults |= {"output_dir": "finetuned", "logging_steps": 10, "use_cpu": not on_gpu, "bf16": on_gpu}
    defaults["remove_unused_columns"] = False
    if parser.parse_known_args(argv)[0].tiny:
        defaults |= _TINY_RUN
        parser.set_defaults(data=str(SAMPLES / sample), length=defaults.pop("length"))
    options, others = parser.parse_known_args(argv)
    if options.data is None or (options.tiny and options.model):
        parser.error("expected --model and --data, or --tiny in place of --model")
    if options.length < 8:
        parser.error(f"expected a --length of at least 8, got {options.length}")

    flags = [word.partition("=")[0] for word in (sys.argv if argv is None else argv) if word.startswith("--")]
    options.given = {flag[2:].replace("-", "_") for flag in flags}
    options.sources = [Source(options.data, options.split, options.subset)]
    if held_out := options.eval_data or (options.eval_split and options.data):
        options.sources.append(Source(held_out, options.eval_split, options.subset, held_out=True))

    usage = parser.format_usage().removeprefix("usage: ")
    trainer_parser = HfArgumentParser(TrainingArguments, usage=usage, allow_abbrev=False)  # type: ignore[arg-type]
    trainer_parser.set_defaults(**defaults, eval_on_start=bool(held_out))
    given = trainer_parser.parse_args(others)
    if not held_out and (given.do_eval or given.eval_on_start or given.eval_strategy != "no" or given.eval_steps):
        parser.error("expected --eval-data to evaluate on, got none; give it, or leave out the options of evaluation")
    if given.do_predict or ("do_train" in options.given and not given.do_train):
        parser.error("this script always trains, and writes no predictions; leave out --do-train and --do-predict")
    if "per_device_eval_batch_size" not in options.given:
        given.per_device_eval_batch_size = given.per_device_train_batch_size
    if given.eval_steps and "eval_strategy" not in options.given:
        given.eval_strategy = "steps"
    if given.use_cpu:  # A rank's device is otherwise "cpu:0", on which transformers 5.17 can't resume.
        os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    args = TrainingArguments(**vars(given))
    args._n_gpu = min(args.n_gpu, 1)  # Several GPUs need torchrun. Without it the Trainer would use DataParallel.

    try:
        args.resume_from_checkpoint = checkpoints.find(args, options.resume, family)
    except ValueError as error:
        parser.error(str(error))
    if torch.distributed.is_initialized():
        torch.distributed.barrier()  # Nothing is written before every rank has looked at the folder.
    set_seed(args.seed)
    return options, args


def tiny_tokenizer() -> Any:
    """Its tokens are bytes."""
    tokens = [*_SPECIAL_TOKENS.values(), *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special = _SPECIAL_TOKENS | {"eos_token": "</s>"}
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=_TINY_TEMPLATE, **special)


def save_tiny(model: Any, args: TrainingArguments) -> str:
    """The folder of this model and the tiny tokenizer, which then load as any others do."""
    folder = Path(str(args.output_dir), "tiny").absolute()
    resumes_here = args.resume_from_checkpoint and Path(args.resume_from_checkpoint).absolute().parent == folder.parent
    with args.main_process_first(local=False):
        if args.should_save and not (resumes_here and folder.exists()):
            if folder.exists() and not (folder / checkpoints.RUN_FILE).exists():
                sys.exit(f"expected a new --output-dir, but --tiny would replace {folder}; choose another")
            checkpoints.write_record(folder, {}, step=0)
            model.save_pretrained(folder)
            tiny_tokenizer().save_pretrained(folder)
    return str(folder)


def load_tokenizer(model: str | None, options: argparse.Namespace) -> Any:
    if model is None:
        sys.exit("expected --model, as a Hub id or a folder; or pass --tiny")
    source = options.tokenizer or model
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


def run(
    trainer: ExampleTrainer, options: argparse.Namespace, data: Sequence[Records], settings: dict[str, Any]
) -> Trainer:
    """Train, save, evaluate, and say which kernels ran. A resumed run must have the same `data` and `settings`."""
    args = trainer.args
    if len(data) > 1 and data[0].digest == data[1].digest:
        trainer.accelerator.print("The held-out rows are the training rows, so their scores will be too good.")
    trainer.settings = {"--data": data[0].digest, "--length": options.length, **settings}
    trainer.settings |= {"--seed": args.seed, "--data-seed": args.data_seed}
    if checkpoint := args.resume_from_checkpoint:
        for name, earlier in checkpoints.differences(checkpoint, trainer.settings).items():
            sys.exit(
                f"expected the {name} that made {checkpoint}{f' ({earlier})' * isinstance(earlier, int)}, got another; "
                "repeat the earlier options, or start a new run in another --output-dir with that result as --model"
            )

    trainer.add_callback(FollowSchedule)
    with _alone_in_the_folder(trainer):
        trainer.train(resume_from_checkpoint=checkpoint)
        trainer.save_model()
    trainer.accelerator.wait_for_everyone()
    if trainer.eval_dataset is not None:
        if not trainer.scores or trainer.scores[-1][0] < trainer.state.global_step or args.load_best_model_at_end:
            trainer.evaluate()
        for step, metrics in dict([trainer.scores[0], trainer.scores[-1]]).items():
            scores = ", ".join(f"{name} {value:.4f}" for name, value in metrics.items())
            trainer.accelerator.print(f"Held out, at step {step}: {scores}")
    atexit.register(_leave_process_group)
    for kernel in hub_kernels.loaded():
        trainer.accelerator.print(f"Kernel: {kernel.name} {kernel.version}, {kernel.variant}, origin {kernel.origin}")
    if not hub_kernels.loaded():
        trainer.accelerator.print("Kernel: none. This model has no layer that hub-kernels runs.")
    trainer.accelerator.print(f"Saved in {trainer.args.output_dir}")
    return trainer


@contextmanager
def _alone_in_the_folder(trainer: ExampleTrainer) -> Iterator[None]:
    """Two runs that start together both find the folder empty."""
    if not trainer.args.should_save:
        yield
        return
    folder = trainer.folder(None)
    handle = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # Some network file systems have no locks.
            try:
                fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                sys.exit(f"expected a new --output-dir, but another run is training in {folder}; choose another")
        if not trainer.args.resume_from_checkpoint and checkpoints.model_files(folder):
            sys.exit(f"expected a new --output-dir, but another run has just saved in {folder}; choose another")
        if not (folder / checkpoints.RUN_FILE).exists():
            checkpoints.write_record(folder, trainer.settings, step=0)
        yield
    finally:
        os.close(handle)


def _leave_process_group() -> None:
    """This must come after the trainer is freed. With gloo, a group that lives on in DDP can hang or abort the exit."""
    if torch.distributed.is_initialized():
        gc.collect()
        torch.distributed.destroy_process_group()
