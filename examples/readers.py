"""Reads the examples' data files. A fault ends the script, with the file's name and the line's number."""

import json
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor

Row = dict[str, Any]

MOST_BYTES = 2**32  # all rows are held in memory
MOST_IDS = 2**30
_CHARACTERS_AT_ONCE = 2**20  # a tokenizer needs over a hundred bytes for each


def is_json_lines(path: Path) -> bool:
    return path.suffix.lower() in (".jsonl", ".ndjson", ".json")


def read_documents(path: Path) -> list[str]:
    """Each "text" of a JSON Lines file. Any other file is one document."""
    if is_json_lines(path):
        return [row["text"] for row in _rows(path, _lines(path), _text_row)]
    return ["".join(line for _, line in _lines(path))]


def read_labelled_texts(path: Path, num_labels: int | None = None) -> list[Row]:
    """JSON Lines with "text" and "labels"."""

    def parse(line: str) -> Row:
        row = _text_row(line)
        if not isinstance(row.get("labels"), list):
            raise ValueError('expected "labels" as a list of ids, such as [4, 17]')
        return {"text": row["text"], "labels": _checked(row["labels"], num_labels or MOST_IDS, "label")}

    return _rows(path, _lines(path), parse)


def read_sparse(path: Path) -> tuple[list[Row], int, int]:
    """The rows of a file in the Extreme Classification Repository's format, and its numbers of features and labels."""
    lines = _lines(path)
    _, header = next(lines, (1, ""))
    sizes = [int(size) for size in header.split()] if re.fullmatch(r"\s*([0-9]{1,10}(\s+|$)){3}", header) else [0]
    if not all(0 < size <= MOST_IDS for size in sizes):
        _stop(path, 1, "expected the numbers of rows, features and labels, each from 1 to 2^30", header)
    count, num_features, num_labels = sizes

    def parse(line: str) -> Row:
        fields = line.split()
        try:
            labels = [int(label) for label in fields.pop(0).split(",")] if ":" not in fields[0] else []
            pairs = [(int(feature), float(value)) for feature, value in (field.split(":") for field in fields)]
        except ValueError:
            raise ValueError("expected labels and then features, such as 4,17 0:0.5 93:1") from None
        values = torch.tensor([value for _, value in pairs])
        if not values.isfinite().all():
            raise ValueError("expected values that are finite in float32")
        features = torch.tensor(_checked([feature for feature, _ in pairs], num_features, "feature"), dtype=torch.int64)
        return {"features": features, "values": values, "labels": _checked(labels, num_labels, "label")}

    rows = _rows(path, lines, parse)
    if len(rows) != count:
        _stop(path, 1, f"expected the number of rows that follow, {len(rows)}", header)
    return rows, num_features, num_labels


def token_blocks(documents: list[str], tokenizer: Any, length: int) -> list[Tensor]:
    """The documents, each with an end token, cut into equal blocks. The last block reaches back to be full."""
    end = tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id
    parts = []
    for document in documents:
        for start in range(0, len(document), _CHARACTERS_AT_ONCE):
            piece = document[start : start + _CHARACTERS_AT_ONCE]
            parts.append(torch.tensor(tokenizer.encode(piece, add_special_tokens=False, verbose=False)).long())
        parts.append(torch.tensor([] if end is None else [end]).long())
    tokens = torch.cat(parts)
    if len(tokens) <= len(documents):
        sys.exit("expected some tokens, got none; give a file with text as --data")
    return [*tokens.split(length)[:-1], tokens[-length:]]


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    try:
        if path.stat().st_size > MOST_BYTES:
            sys.exit(f"{path}: expected at most 4 GiB, got {path.stat().st_size} bytes; split it, or stream your data")
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            for number, line in enumerate(file, 1):
                if re.search("[\0\udc80-\udcff]", line):
                    _stop(path, number, "expected text in UTF-8", line)
                yield number, line
    except OSError as error:
        sys.exit(f"{path}: {error.strerror}; give a data file as --data")


def _rows(path: Path, lines: Iterator[tuple[int, str]], parse: Callable[[str], Row]) -> list[Row]:
    rows = []
    for number, line in lines:
        try:
            rows += [parse(line)] if line.strip() else []
        except ValueError as error:
            _stop(path, number, str(error), line)
    if not rows:
        sys.exit(f"{path}: expected some rows, got none; give another file as --data")
    return rows


def _text_row(line: str) -> Row:
    try:
        row = json.loads(line)
        row["text"].encode()  # Only a string can be, and not one with half of a surrogate pair.
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise ValueError('expected a JSON object with a string, such as {"text": "..."}') from None
    return dict(row)


def _checked(ids: list[Any], count: int, kind: str) -> list[int]:
    for one in ids:
        if type(one) is not int or not 0 <= one < count:
            raise ValueError(f"expected {kind} ids from 0 to {count - 1} in place of {one!r}")
    return ids


def _stop(path: Path, number: int, expected: str, line: str) -> NoReturn:
    sys.exit(f"{path}, line {number}: {expected}, got {line.strip()[:60]!r}")
