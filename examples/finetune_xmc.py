"""Trains an encoder and a classifier with up to millions of labels. Under torchrun, the ranks share out the labels.

python examples/finetune_xmc.py --model google-bert/bert-base-uncased --data products.jsonl --output-dir out
python examples/finetune_xmc.py --data sparse.txt --output-dir out
python examples/finetune_xmc.py --data train.arff --eval-data test.arff --num-labels 159 --output-dir out
"""

import argparse
import json
import sys
from functools import partial
from pathlib import Path
from typing import Any

import labels
import psutil
import sparse_files
import torch
import training
from checkpoints import HEAD_FILE, LABELS_FILE
from datasets import Dataset
from labels import Classes
from language import padded
from records import FLOATS, INTEGERS, STRING
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from sources import Row, Source
from sparse_encoder import SparseConfig
from torch import Tensor
from trainers import ExampleTrainer, Sums, precisions
from transformers import AutoConfig, AutoModel, BertConfig, TrainingArguments

from hub_kernels.models import XmcHead

TINY = BertConfig(
    vocab_size=training.TINY_VOCABULARY,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=2,
)


class XmcTrainer(ExampleTrainer):
    """The Trainer's model is the encoder. The head updates itself, so it has no gradient and no optimizer state."""

    def __init__(self, head: XmcHead, head_rate: float, names: list[str] | None, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.head, self.head_rate, self.names = head, head_rate, names

    def training_step(self, model: Any, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        positives = inputs.pop("positives")
        hidden = model.train()(**inputs).last_hidden_state[:, 0]
        assert self.optimizer is not None
        schedule = self.optimizer.param_groups[0]["lr"] / self.args.learning_rate
        loss = self.head.train_step(hidden, positives, lr=self.head_rate * schedule)
        return loss.detach() / (len(hidden) * self.args.world_size)

    def score(self, rows: list[Row]) -> Sums:
        inputs = self._prepare_inputs(self.data_collator(rows))
        positives = inputs.pop("positives")
        hidden = self.model(**inputs).last_hidden_state[:, 0]
        loss = self.head(hidden, positives, reduction="none").sum()
        best = self.head.predict(hidden, k=min(5, self.head.num_labels)).labels
        return {"loss": loss, **precisions(best, positives), "count": len(rows)}

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        super().save_model(output_dir, _internal_call)
        state = self.head.full_state_dict()
        if self.args.should_save:
            save_file(state, self.folder(output_dir) / HEAD_FILE, {"format_version": "1"})
            if self.names:
                (self.folder(output_dir) / LABELS_FILE).write_text(json.dumps(self.names))


def collate(rows: list[Row], tokenizer: Any = None, length: int | None = None) -> dict[str, Tensor]:
    if tokenizer is None:
        features, values = ([row[name] for row in rows] for name in ("features", "values"))
        inputs = {"features": padded(features, 0), "values": padded(values, 0.0)}
    else:
        texts = [row["text"] for row in rows]
        inputs = tokenizer(texts, padding=True, truncation=True, max_length=length, return_tensors="pt")
    return {**inputs, "positives": padded([row["labels"] for row in rows], -1)}


def saved_classes(folder: str | None) -> Classes | None:
    """The labels of the head in an earlier output, if the folder is one."""
    if folder is None or not Path(folder, HEAD_FILE).exists():
        return None
    names = json.loads(Path(folder, LABELS_FILE).read_bytes()) if Path(folder, LABELS_FILE).exists() else None
    with safe_open(Path(folder, HEAD_FILE), "pt") as head:
        return Classes(int(head.get_slice("weight").get_shape()[0]), names)


def text_rows(options: argparse.Namespace, saved: Classes | None) -> tuple[list[Any], list[Dataset], Classes]:
    data = [labels.LabelledTexts(source, options) for source in options.sources]
    classes = data[0].classes(saved if saved and options.num_labels in (None, saved.size) else None, options.num_labels)
    columns = {"text": STRING, "labels": INTEGERS}
    numberings = [some.with_ids(classes, drop_unknown=some is not data[0]) for some in data]
    return (
        data,
        [some.prepared(labels.numbered, columns, **ids) for some, ids in zip(data, numberings, strict=True)],
        classes,
    )


def sparse_rows(options: argparse.Namespace) -> tuple[list[Any], list[Dataset], Classes]:
    data = [sparse_files.SparseRows(source, options) for source in options.sources]
    train = data[0]
    if data[-1].header != train.header:
        sys.exit(f"{data[-1].name}: expected the features and labels of {train.name}, but their headers differ")
    if options.num_labels not in (None, train.classes.size):
        sys.exit(
            f"{train.name}: expected {options.num_labels} labels, got {train.classes.size}; leave out --num-labels"
        )
    columns = {"features": INTEGERS, "values": FLOATS, "labels": INTEGERS}
    sizes = {"num_features": train.num_features, "num_labels": train.classes.size}
    return data, [some.prepared(sparse_files.within, columns, **sizes) for some in data], train.classes


def check_memory(config: Any, num_labels: int, args: TrainingArguments) -> None:
    """A sparse encoder has a gradient and two moments beside each weight. The head has neither, and is sharded."""
    features = config.num_features if isinstance(config, SparseConfig) else 0
    needed = config.hidden_size * (16 * features + (2 if args.bf16 else 4) * num_labels // args.world_size)
    on_gpu = args.device.type == "cuda"
    memory = torch.cuda.get_device_properties(args.device).total_memory if on_gpu else psutil.virtual_memory().total
    if needed > memory:
        sys.exit(
            f"expected a model that fits the device's {memory / 1e9:.0f} GB, but {num_labels} labels"
            f"{f' and {features} features' * bool(features)} need {needed / 1e9:.0f} GB; "
            "number them from 0 without gaps, or share the labels among more devices with torchrun"
        )


def main(argv: list[str] | None = None) -> XmcTrainer:
    parser = training.make_parser(__doc__, length=128)
    labels.add_options(parser)
    parser.add_argument("--num-labels", type=int, help="(default: a saved head's, or as many as the data has)")
    parser.add_argument("--head-learning-rate", type=float, help="of SGD on the summed loss (default: 0.001 or 0.01)")
    given = parser.parse_known_args(argv)[0].data
    has_text = given is not None and Source(given).is_table
    # A pretrained encoder's outputs start out alike, so the updates of a batch's rows pile up in the head.
    parser.set_defaults(head_learning_rate=0.001 if has_text else 0.01)
    rate = 5e-5 if has_text else 3e-3
    options, args = training.parse(
        parser, argv, "sparse.txt", family="xmc", learning_rate=rate, per_device_train_batch_size=32
    )
    if args.gradient_accumulation_steps > 1 or args.fp16 or args.learning_rate <= 0:
        parser.error("expected a positive --learning-rate, no gradient accumulation and no --fp16, for the head's step")
    if args.load_best_model_at_end:
        parser.error(
            "--load-best-model-at-end would restore the encoder without its head; load that checkpoint instead"
        )
    if options.num_labels is not None and not 1 <= options.num_labels <= labels.MOST_LABELS:
        parser.error(f"expected a --num-labels of at least 1 and at most 2^30, got {options.num_labels}")

    tokenizer, saved = None, saved_classes(args.resume_from_checkpoint or options.model)
    data, rows, classes = text_rows(options, saved) if has_text else sparse_rows(options)
    if has_text:
        if options.tiny:
            options.model = training.save_tiny(AutoModel.from_config(TINY), args)
        tokenizer = training.load_tokenizer(options.model, options)

    source = args.resume_from_checkpoint or options.model
    if saved and (saved.size != classes.size or (saved.names and classes.names and saved.names != classes.names)):
        got = "others" if saved.size == classes.size else classes.size
        parser.error(f"expected the {saved.size} labels of the head in {source}, got {got}; choose another --model")
    config = AutoConfig.from_pretrained(source) if source else SparseConfig(num_features=data[0].num_features)
    if not has_text and getattr(config, "num_features", None) != (count := data[0].num_features):
        parser.error(f"expected an encoder of {count} sparse features; leave out --model, or give labelled texts")
    check_memory(config, classes.size, args)
    encoder = AutoModel.from_pretrained(source, dtype=torch.float32) if source else AutoModel.from_config(config)
    if getattr(encoder, "pooler", None) is not None:
        encoder.pooler.requires_grad_(False)  # It is not used, and the ranks would wait for its gradient.

    head = XmcHead(
        encoder.config.hidden_size,
        classes.size,
        process_group=torch.distributed.group.WORLD,  # None without torchrun
        device=args.device,
        dtype=torch.bfloat16 if args.bf16 else torch.float32,
    )
    if saved:
        head.load_state_dict(load_file(Path(source, HEAD_FILE)))

    collator = partial(collate, tokenizer=tokenizer, length=options.length)
    rate, names = options.head_learning_rate, classes.names
    trainer = XmcTrainer(head, rate, names, encoder, args, collator, rows, tokenizer)
    training.run(trainer, options, data, {})
    return trainer


if __name__ == "__main__":
    main()
