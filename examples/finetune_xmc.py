"""Trains an encoder and a classifier with up to millions of labels. Under torchrun, the ranks share out the labels.

python examples/finetune_xmc.py --model google-bert/bert-base-uncased --data products.jsonl --output-dir out
python examples/finetune_xmc.py --data sparse.txt --output-dir out
"""

from functools import partial
from pathlib import Path
from typing import Any

import readers
import torch
import training
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from sparse_encoder import SparseConfig
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from training import HEAD_FILE
from transformers import AutoModel, BertConfig, Trainer

from hub_kernels.models import XmcHead

TINY = BertConfig(
    vocab_size=training.TINY_VOCABULARY,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=2,
)


class XmcTrainer(Trainer):
    """The Trainer's model is the encoder. The head updates itself, so it has no gradient and no optimizer state."""

    def __init__(self, head: XmcHead, head_rate: float, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.head, self.head_rate = head, head_rate

    def training_step(self, model: Any, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        positives = inputs.pop("positives")
        hidden = model.train()(**inputs).last_hidden_state[:, 0]
        assert self.optimizer is not None
        schedule = self.optimizer.param_groups[0]["lr"] / self.args.learning_rate
        loss = self.head.train_step(hidden, positives, lr=self.head_rate * schedule)
        return loss.detach() / (len(hidden) * self.args.world_size)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        super().save_model(output_dir, _internal_call)
        state = self.head.full_state_dict()
        if self.args.should_save:
            save_file(state, Path(output_dir or str(self.args.output_dir), HEAD_FILE), {"format_version": "1"})


def collate(rows: list[readers.Row], tokenizer: Any = None, length: int | None = None) -> dict[str, Tensor]:
    if tokenizer is None:
        inputs = {name: pad_sequence([row[name] for row in rows], batch_first=True) for name in ("features", "values")}
    else:
        texts = [row["text"] for row in rows]
        inputs = tokenizer(texts, padding=True, truncation=True, max_length=length, return_tensors="pt")
    labels = [torch.tensor(row["labels"] or [-1]) for row in rows]
    return {**inputs, "positives": pad_sequence(labels, batch_first=True, padding_value=-1)}


def saved_labels(folder: str | None) -> int | None:
    """How many labels the head in an earlier output has, if the folder is one."""
    if folder is None or not Path(folder, HEAD_FILE).exists():
        return None
    with safe_open(Path(folder, HEAD_FILE), "pt") as head:
        return int(head.get_slice("weight").get_shape()[0])


def main(argv: list[str] | None = None) -> XmcTrainer:
    parser = training.make_parser(__doc__, length=128)
    parser.add_argument(
        "--num-labels", type=int, help="for JSON Lines (default: a saved head's, or the largest id + 1)"
    )
    parser.add_argument("--head-learning-rate", type=float, help="of SGD on the summed loss (default: 0.001 or 0.01)")
    data = parser.parse_known_args(argv)[0].data
    has_text = data is not None and readers.is_json_lines(data)
    # A pretrained encoder's outputs start out alike, so the updates of a batch's rows pile up in the head.
    parser.set_defaults(head_learning_rate=0.001 if has_text else 0.01)
    defaults = {"learning_rate": 5e-5 if has_text else 3e-3, "per_device_train_batch_size": 32}
    options, args = training.parse(parser, argv, "sparse.txt", family="xmc", remove_unused_columns=False, **defaults)
    if args.gradient_accumulation_steps > 1 or args.fp16 or args.learning_rate <= 0:
        parser.error("expected a positive --learning-rate, no gradient accumulation and no --fp16, for the head's step")
    if options.num_labels is not None and options.num_labels < 1:
        parser.error(f"expected a --num-labels of at least 1, got {options.num_labels}")

    tokenizer, saved = None, saved_labels(args.resume_from_checkpoint or options.model)
    if has_text:
        rows = readers.read_labelled_texts(options.data, options.num_labels or saved)
        num_labels = options.num_labels or saved or 1 + max(max(row["labels"], default=0) for row in rows)
        if options.tiny:
            options.model = training.save_tiny(AutoModel.from_config(TINY), args)
        tokenizer = training.load_tokenizer(options)
    else:
        rows, num_features, num_labels = readers.read_sparse(options.data)

    source = args.resume_from_checkpoint or options.model
    if saved not in (None, num_labels):
        parser.error(f"expected the {saved} labels of the head in {source}, got {num_labels}; choose another --model")
    if source is None:
        encoder = AutoModel.from_config(SparseConfig(num_features=num_features))
    else:
        encoder = AutoModel.from_pretrained(source, dtype=torch.float32)
    if not has_text and getattr(encoder.config, "num_features", None) != num_features:
        parser.error(f"expected an encoder of {num_features} sparse features; leave out --model, or give JSON Lines")
    if getattr(encoder, "pooler", None) is not None:
        encoder.pooler.requires_grad_(False)  # It is not used, and the ranks would wait for its gradient.

    head = XmcHead(
        encoder.config.hidden_size,
        num_labels,
        process_group=torch.distributed.group.WORLD,  # None without torchrun
        device=args.device,
        dtype=torch.bfloat16 if args.bf16 else torch.float32,
    )
    if args.resume_from_checkpoint or saved:
        head.load_state_dict(load_file(Path(source, HEAD_FILE)))

    collator = partial(collate, tokenizer=tokenizer, length=options.length)
    trainer = XmcTrainer(head, options.head_learning_rate, encoder, args, collator, rows, processing_class=tokenizer)
    training.run(trainer)
    return trainer


if __name__ == "__main__":
    main()
