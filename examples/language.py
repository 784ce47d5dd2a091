"""Prepares the rows that a language model trains on, and makes batches of them."""

import argparse
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import chat
import torch
from chat import IGNORED
from datasets import Dataset
from records import INTEGERS
from sources import Row, Rows
from texts import CHARACTERS_AT_ONCE, Texts
from torch import Tensor
from transformers import TrainingArguments

CHAT_LENGTH, CHAT_BATCH = 2048, 2
_PIECE = 2**14  # characters
_BETWEEN_WORDS = re.compile(r"(?<=\w) (?=\w)")  # where a cut changes no token


def add_chat_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--chat-template", help='a Jinja file, or "none" to join prompts and answers as they are')
    parser.add_argument("--truncate", action="store_true", help="cut conversations that are longer than --length")
    parser.add_argument("--no-packing", action="store_true", help="put one conversation in a row")


def chat_settings(options: argparse.Namespace) -> dict[str, Any]:
    """Those that a resumed run must repeat."""
    template = options.chat_template and ("none" if options.chat_template == "none" else "a file")
    return {"--chat-template": template, "--truncate": options.truncate, "--no-packing": options.no_packing}


def read(options: argparse.Namespace) -> list[Texts]:
    """The texts to train on, and the held-out ones if there are any."""
    return [Texts(source, options.columns) for source in options.sources]


def causal_rows(
    texts: list[Texts], tokenizer: Any, config: Any, options: argparse.Namespace, args: TrainingArguments
) -> list[Dataset]:
    """Conversations are not cut as documents are, so their rows are longer by default, and fewer in a batch."""
    config = config.get_text_config()
    if texts[0].is_chat and "length" not in options.given:
        options.length = min(CHAT_LENGTH, getattr(config, "max_position_embeddings", CHAT_LENGTH))
        if "per_device_train_batch_size" not in options.given:
            args.per_device_train_batch_size = CHAT_BATCH
            if "per_device_eval_batch_size" not in options.given:
                args.per_device_eval_batch_size = CHAT_BATCH
    if options.chat_template not in (None, "none"):
        try:
            tokenizer.chat_template = Path(options.chat_template).read_text(encoding="utf-8-sig")
        except (OSError, ValueError) as error:
            sys.exit(f"expected a Jinja file as --chat-template, but it can't be read ({error})")
    template = options.chat_template != "none" and tokenizer.chat_template is not None

    def rows(some: Texts, held_out: bool) -> Dataset:
        if not some.is_chat:
            return some.prepared(
                blocks, {"input_ids": INTEGERS}, tokenizer=tokenizer, length=options.length, fill=not held_out
            )
        if not template and not some.is_pairs:
            sys.exit(f"{some.name}: expected a chat template for its messages, got none; give one as --chat-template")
        if not tokenizer.is_fast:
            sys.exit(
                "expected a tokenizer with a tokenizer.json, which can locate the answers; give one as --tokenizer"
            )
        columns = dict.fromkeys(("input_ids", "labels", "position_ids"), INTEGERS)
        settings = {"template": template, "truncate": options.truncate, "pack": not options.no_packing}
        return some.prepared(chat.packed_rows, columns, tokenizer=tokenizer, length=options.length, **settings)

    return [rows(some, held_out=index > 0) for index, some in enumerate(texts)]


def blocks(records: Rows, tokenizer: Any, length: int, fill: bool) -> Iterator[Row]:
    """The documents, each with an end token, cut into rows. With `fill`, the last row reaches back to be full."""
    end = tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id
    last: list[int] = []
    rest: list[int] = []
    has_text = False
    for _, record in records:
        for piece in _pieces(record["text"]):
            ids = tokenizer.encode(piece, add_special_tokens=False, verbose=False)
            has_text |= bool(ids)
            rest += ids
        rest += [end] * (record["ends"] and end is not None)
        whole = len(rest) - len(rest) % length if has_text else 0
        for first in range(0, whole, length):
            yield {"input_ids": (last := rest[first : first + length])}
        del rest[:whole]
    if rest and has_text:
        yield {"input_ids": (last + rest)[-length:] if fill else rest}


def _pieces(text: str) -> Iterator[str]:
    """A tokenizer needs over a hundred bytes a character, which the allocator fails to reuse after a large call."""
    start = 0
    while start < len(text):
        limit = start - start % CHARACTERS_AT_ONCE + CHARACTERS_AT_ONCE
        space = _BETWEEN_WORDS.search(text, start + _PIECE, limit)
        yield text[start : (start := space.start() if space else limit)]


def causal_batch(rows: list[Row]) -> dict[str, Tensor]:
    """Padding comes last and has no labels, so it needs no mask. In a packed row it is one more sequence."""
    width = max(len(row["input_ids"]) for row in rows)
    batch = {
        "input_ids": padded([row["input_ids"] for row in rows], 0),
        "labels": padded([row.get("labels") or row["input_ids"] for row in rows], IGNORED),
    }
    if any(row.get("position_ids", []).count(0) > 1 for row in rows):
        positions = [row["position_ids"] for row in rows]
        batch["position_ids"] = torch.tensor([[*some, *range(width - len(some))] for some in positions])
    return batch


def padded(rows: list[list[Any]], filler: Any) -> Tensor:
    width = max(1, *map(len, rows))
    return torch.tensor([row + [filler] * (width - len(row)) for row in rows])
