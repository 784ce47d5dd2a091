"""Reads rows of sparse features with their labels, in the SVMlight format or in ARFF."""

import argparse
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import arff
import files
import labels
import numpy as np
from files import short, stop
from records import Records
from sklearn.datasets import load_svmlight_file
from sources import Row, Rows, Source

_LINES_AT_ONCE = 1000
_LARGEST = float(np.finfo(np.float32).max)


class SparseRows(Records):
    """Each record is "features", their "values", and "labels". `header` is what a held-out file must share."""

    header: Any = None
    num_features: int
    classes: labels.Classes

    def __init__(self, source: Source, options: argparse.Namespace) -> None:
        if source.is_table:
            stop(source.name, "expected sparse features as in --data, got a table; give both in the same format")
        self.name, self._options = source.name, options
        self._places: dict[int, str] = {}
        self._most_features = 1
        super().__init__(source.name, self._arff if files.suffix_of(source.name) == ".arff" else self._svm, self._see)
        if self.header is None:
            if not self._places:
                stop(self.name, "expected some labels, got none; give another file")
            self.num_features = self._most_features
            self.classes = labels.Classes(options.num_labels or labels.count_of_ids(self._places))

    def _see(self, place: str, record: Row) -> None:
        self._most_features = max([self._most_features, *(one + 1 for one in record["features"][-1:])])
        self._places |= {label: place for label in record["labels"] if label not in self._places}
        if not all(abs(value) <= _LARGEST for value in record["values"]):
            stop(place, f"expected values that are finite in float32, got {short(record['values'])}; mend the row")

    def _svm(self) -> Rows:
        def numbered_lines() -> Iterator[tuple[str, str]]:
            for number, line in enumerate(files.lines(self.name), 1):
                if line.partition("#")[0].strip():
                    yield f"{self.name}, line {number}", line

        lines, count = numbered_lines(), 0
        first_place, first = next(lines, (self.name, ""))
        sizes = [0, labels.MOST_LABELS, self._options.num_labels or labels.MOST_LABELS]
        if re.fullmatch(r"[0-9]+(\s+[0-9]+)+", first.strip()):
            sizes = [int(size) for size in first.split()]
            if len(sizes) != 3 or not all(0 < size <= labels.MOST_LABELS for size in sizes):
                expected = "expected the numbers of rows, features and labels, each from 1 to 2^30"
                stop(first_place, f"{expected}, got {short(first)}")
            self.header, self.num_features, self.classes = sizes[1:], sizes[1], labels.Classes(sizes[2])
        else:
            lines = numbered_lines()
        while some := list(islice(lines, _LINES_AT_ONCE)):
            for (place, line), record in zip(some, _svm_records(some), strict=True):
                for kind, size in (("feature", sizes[1]), ("label", sizes[2])):
                    if not all(0 <= one < size and one % 1 == 0 for one in record[f"{kind}s"]):
                        stop(place, f"expected {kind} ids from 0 to {size - 1}, got {short(line)}")
                yield place, record | {"labels": sorted(set(map(int, record["labels"])))}
            count += len(some)
        if sizes[0] not in (0, count):
            stop(first_place, f"expected the number of rows that follow, {count}, got {short(first)}")

    def _arff(self) -> Rows:
        line, number = "", 0

        def lines() -> Iterator[str]:
            nonlocal line, number
            for line in files.lines(self.name):
                number += 1
                yield line.strip()

        starts = (text.lstrip()[:1] for text in files.lines(self.name))
        is_sparse = next((start for start in starts if start not in ("", "@", "%")), None) == "{"
        try:
            content = arff.load(lines(), return_type=arff.LOD_GEN if is_sparse else arff.DENSE_GEN)
            self.header = attributes = content["attributes"]
            names = [name for name, _ in attributes]
            targets = {names.index(name): index for index, name in enumerate(self._targets(content["relation"], names))}
            features = {place: index for index, place in enumerate(i for i in range(len(names)) if i not in targets)}
            self.num_features = len(features)
            self.classes = labels.Classes(len(targets), [names[place] for place in targets])
            # A sparse row leaves out zeros, and the first of a nominal attribute's values, whatever that is.
            unsaid = {i: kind[0] for i, (_, kind) in enumerate(attributes) if _is_set_by_default(kind)}
            for row in content["data"]:
                cells = sorted((unsaid | row).items()) if is_sparse else enumerate(row)
                place = f"{self.name}, line {number}"
                record: Row = {"features": [], "values": [], "labels": []}
                for column, cell in cells:
                    if (value := _number(cell)) is None or (column in targets and value not in (0, 1)):
                        expected = "0 or 1" if column in targets else "a number"
                        stop(place, f'expected {expected} as "{names[column]}", got {short(cell or "?")}; mend the row')
                    if value and column in targets:
                        record["labels"].append(targets[column])
                    elif value:
                        record["features"].append(features[column])
                        record["values"].append(value)
                yield place, record
        except (arff.ArffException, ValueError, OverflowError) as error:
            expected = "expected ARFF that follows its header, with rows that are all dense or all sparse"
            stop(f"{self.name}, line {number}", f"{expected}, got {short(line)} ({type(error).__name__})")

    def _targets(self, relation: str, names: list[str]) -> list[str]:
        """The attributes that are labels. MEKA's "-C 6" means the first six, and "-C -6" the last."""
        marked = re.search(r"-C\s+(-?[0-9]+)", relation)
        count = int(marked[1]) if marked else -(self._options.num_labels or 0)
        found = names[:count] if count >= 0 else names[count:]
        if self._options.label_columns:
            found = labels.matching(self._options.label_columns, names)
            if unmatched := [one for one in self._options.label_columns if not labels.matching([one], found)]:
                stop(self.name, f"expected an attribute {short(unmatched[0])}, got none; check --label-columns")
        if not 0 < len(found) < len(names):
            stop(
                self.name,
                f"expected to be told which of the {len(names)} attributes are labels, and the last is {names[-1]!r}; "
                "pass --num-labels N for the last N, or their names or a pattern as --label-columns 'TAG_*'",
            )
        return found


def within(records: Rows, num_features: int, num_labels: int) -> Iterator[Row]:
    """A held-out file without a header may have features and labels that training never saw."""
    for _, record in records:
        known = sum(feature < num_features for feature in record["features"])
        found = [label for label in record["labels"] if label < num_labels]
        yield {"features": record["features"][:known], "values": record["values"][:known], "labels": found}


def _svm_records(lines: list[tuple[str, str]]) -> list[Row]:
    with suppress(ValueError, OverflowError):
        return _parse_svm("".join(line for _, line in lines))
    records = []
    for place, line in lines:  # One is malformed, or has its features out of order, which scikit-learn refuses.
        fields = line.partition("#")[0].split()
        try:
            start = int(":" not in fields[0])
            fields[start:] = sorted(fields[start:], key=lambda field: int(field.partition(":")[0]))
            records += _parse_svm(" ".join(fields))
        except (ValueError, OverflowError):
            expected = "expected labels and then each feature once, such as 4,17 0:0.5 93:1"
            stop(place, f"{expected}, got {short(line)}. Labelled texts need a name that ends in .jsonl or .csv")
    return records


def _parse_svm(text: str) -> list[Row]:
    matrix, found = load_svmlight_file(io.BytesIO(text.encode()), multilabel=True, zero_based=True)
    features, values, bounds = matrix.indices.tolist(), matrix.data.tolist(), matrix.indptr.tolist()
    spans = map(slice, bounds, bounds[1:])
    return [{"features": features[s], "values": values[s], "labels": ids} for s, ids in zip(spans, found, strict=True)]


def _is_set_by_default(kind: str | list[str]) -> bool:
    return isinstance(kind, list) and _number(kind[0]) != 0


def _number(cell: Any) -> float | None:
    with suppress(TypeError, ValueError):
        return float(cell)
    return None if (truth := labels.truth_of(cell)) is None else float(truth)
