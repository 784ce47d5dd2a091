"""Fine-tunes an MRA model on long texts, as a masked language model or as a classifier.

A RoBERTa, XLM-R or BERT model is first made into an MRA model.

python examples/finetune_mra.py --model uw-madison/mra-base-4096-8-d3 --data book.txt --output-dir out
python examples/finetune_mra.py --model FacebookAI/roberta-base --classify --data reports.csv --output-dir out
"""

import argparse
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import labels
import language
import torch
import training
from chat import IGNORED
from records import INTEGERS
from sources import Row, Rows
from torch import Tensor
from trainers import ExampleTrainer, LanguageTrainer, Sums, precisions
from transformers import (
    AutoConfig,
    AutoModelForMaskedLM,
    AutoModelForSequenceClassification,
    DataCollatorForLanguageModeling,
    MraConfig,
    MraForMaskedLM,
    Trainer,
    TrainingArguments,
)

import hub_kernels
from hub_kernels.integrations.mra import mra_from_roberta
from hub_kernels.integrations.mra.roberta import WITH_TANH

TINY = MraConfig(
    vocab_size=training.TINY_VOCABULARY,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=2,
    max_position_embeddings=4096,
)
_KINDS = ("mra", "roberta", "xlm-roberta", "bert")
_SINGLE, _MULTI = "single_label_classification", "multi_label_classification"


class MaskedTrainer(LanguageTrainer):
    def score(self, rows: list[Row]) -> Sums:
        inputs = padded_inputs(rows) | {"labels": language.padded([row["labels"] for row in rows], IGNORED)}
        return self.loss_over(self._prepare_inputs(inputs), (inputs["labels"] != IGNORED).sum().to(self.args.device))


class ClassifierTrainer(ExampleTrainer):
    def score(self, rows: list[Row]) -> Sums:
        outputs = self.model(**self._prepare_inputs(self.data_collator(rows)))
        best = outputs.logits.topk(min(5, self.model.config.num_labels)).indices.cpu()
        scores = precisions(best, language.padded([row["labels"] for row in rows], -1))
        if self.model.config.problem_type == _SINGLE:
            scores = {"accuracy": scores["P@1"]}
        return {"loss": outputs.loss.double() * len(rows), **scores, "count": len(rows)}


def masked_rows(records: Rows, tokenizer: Any, length: int, held_out: bool) -> Iterator[Row]:
    """Held-out rows are masked here, so that every evaluation hides the same tokens."""
    masker = DataCollatorForLanguageModeling(tokenizer, seed=1)
    for block in language.blocks(records, tokenizer, length - 2, fill=not held_out):
        row = {"input_ids": [tokenizer.cls_token_id, *block["input_ids"], tokenizer.sep_token_id]}
        if held_out:
            masked = masker([row])
            row = {name: masked[name][0].tolist() for name in ("input_ids", "labels")}
        yield row


def classified_rows(records: Rows, tokenizer: Any, length: int, ids: Any) -> Iterator[Row]:
    count = cut = 0
    for record in labels.numbered(records, ids):
        tokens = tokenizer.encode(record["text"], add_special_tokens=False, verbose=False)
        count, cut = count + 1, cut + (len(tokens) > length - 2)
        kept = [tokenizer.cls_token_id, *tokens[: length - 2], tokenizer.sep_token_id]
        yield {"input_ids": kept, "labels": record["labels"]}
    if cut:
        print(f"{cut} of {count} texts are longer than --length, and are classified by their first {length} tokens.")


def padded_inputs(rows: list[Row]) -> dict[str, Tensor]:
    ids = language.padded([row["input_ids"] for row in rows], -1)
    return {"input_ids": ids.clamp(min=0), "attention_mask": ids >= 0}


def classified_batch(rows: list[Row], size: int, single: bool) -> dict[str, Tensor]:
    positives = language.padded([row["labels"] for row in rows], size)
    targets = positives[:, 0] if single else torch.zeros(len(rows), size + 1).scatter(1, positives, 1)[:, :size]
    return padded_inputs(rows) | {"labels": targets}


def is_classifier(config: Any) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in config.architectures or [])


def load(kind: Any, source: str, config: Any, length: int) -> Any:
    model = kind.from_pretrained(source, config=config, dtype=torch.float32)
    return model if config.model_type == "mra" else mra_from_roberta(model, max_position_embeddings=length)


def masked_trainer(
    texts: Any, source: str, config: Any, tokenizer: Any, options: argparse.Namespace, args: TrainingArguments
) -> ExampleTrainer:
    rows = []
    for held_out, some in enumerate(texts):
        if some.is_chat:
            sys.exit(f"{some.name}: expected documents, got conversations; name a column of texts with --columns")
        columns = dict.fromkeys(("input_ids", "labels")[: 1 + held_out], INTEGERS)
        rows.append(some.prepared(masked_rows, columns, tokenizer=tokenizer, length=options.length, held_out=held_out))
    model = load(AutoModelForMaskedLM, source, config, options.length)
    return MaskedTrainer(model, args, DataCollatorForLanguageModeling(tokenizer), rows, tokenizer)


def classifier_trainer(
    texts: Any, source: str, config: Any, tokenizer: Any, options: argparse.Namespace, args: TrainingArguments
) -> ExampleTrainer:
    has_head = is_classifier(config)
    names = [config.id2label[index] for index in range(config.num_labels)]
    known = labels.Classes(len(names), None if names[0] == "LABEL_0" else names) if has_head else None
    classes = texts[0].classes(known)
    single = config.problem_type != _MULTI if has_head else texts[0].has_one_label_a_row
    if texts[0].widths.keys() == {0, 1} and not has_head:
        sys.exit(f"{texts[0].widths[0]}: expected one label as in the other rows, got none; mend or remove the row")
    if classes.size < 1 + single:
        sys.exit(f"{texts[0].name}: expected at least two classes, got {classes.size}; check the labels and --model")
    rows, columns = [], dict.fromkeys(("input_ids", "labels"), INTEGERS)
    for held_out, some in enumerate(texts):
        if single and not some.has_one_label_a_row:
            sys.exit(f"{some.name}: expected one label in each row, as the classifier has learnt; mend the other rows")
        numbering = some.with_ids(classes, drop_unknown=held_out and not single)
        rows.append(some.prepared(classified_rows, columns, tokenizer=tokenizer, length=options.length, **numbering))

    config.problem_type = _SINGLE if single else _MULTI
    config.id2label = dict(enumerate(classes.names or (f"LABEL_{index}" for index in range(classes.size))))
    config.label2id = {name: index for index, name in config.id2label.items()}
    model = load(AutoModelForSequenceClassification, source, config, options.length)
    if not has_head:
        model.config.hidden_act = model.config.hidden_act.removesuffix(WITH_TANH)  # A new head has no need of it.
    collator = partial(classified_batch, size=classes.size, single=single)
    return ClassifierTrainer(model, args, collator, rows, tokenizer)


def main(argv: list[str] | None = None) -> Trainer:
    parser = training.make_parser(__doc__, length=4096)
    parser.add_argument("--classify", action="store_true", help="learn the texts' labels, in place of masked tokens")
    labels.add_options(parser)
    options, args = training.parse(parser, argv, family="mra", per_device_train_batch_size=2)
    if not options.classify and options.given & {"label_columns", "label_separator", "exact_labels"}:
        parser.error("expected --classify with the options for labels; add it, or leave them out")
    texts: Any = (
        [labels.LabelledTexts(one, options) for one in options.sources] if options.classify else language.read(options)
    )

    hub_kernels.enable()
    if options.tiny:
        options.model = training.save_tiny(MraForMaskedLM(TINY), args)
    tokenizer = training.load_tokenizer(options.model, options)
    source = args.resume_from_checkpoint or options.model
    if (kind := MraConfig.get_config_dict(source)[0].get("model_type")) not in _KINDS:
        parser.error(f"expected an MRA model, got a {kind}; give an MRA, RoBERTa, XLM-R or BERT model as --model")
    config = AutoConfig.from_pretrained(source)
    if kind == "mra" and options.length > (most := config.max_position_embeddings):
        parser.error(f"expected a --length of at most the model's {most} positions, got {options.length}")
    if args.resume_from_checkpoint and is_classifier(config) != options.classify:
        parser.error(
            f"expected the options that made {source}; {'leave out' if options.classify else 'add'} --classify"
        )

    make_trainer = classifier_trainer if options.classify else masked_trainer
    return training.run(make_trainer(texts, source, config, tokenizer, options, args), options, texts, {})


if __name__ == "__main__":
    main()
