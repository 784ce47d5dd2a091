"""Reads labelled texts, whose labels are ids, names or multi-hot, and gives each label its place in a classifier."""

import argparse
import json
import re
import unicodedata
from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, NamedTuple

import sources
from files import short, stop
from records import Records
from sources import Row, Rows, Source, Table
from texts import text_in

MOST_LABELS = 2**30
_MOST_UNUSED_IDS = 100_000  # unless a hundredth of the ids are used, or their number is given
_NUMBER = r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]*)?(?:[eE][+-][0-9]{2})?"
_NUMBERS = re.compile(rf"{_NUMBER}(?:[\s,;|]+{_NUMBER})*")
_THOUSANDS = re.compile(r"[0-9]{1,3}([,\s][0-9]{3})+")
_ITEM = re.compile(r"""'([^'\\]*)'|"([^"\\]*)"|([^\s,]+)""")
_TRUTHS = {"0": False, "0.0": False, "false": False, "no": False, "1": True, "1.0": True, "true": True, "yes": True}

Label = int | str


class Classes(NamedTuple):
    """The outputs of a classifier."""

    size: int
    names: list[str] | None = None


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--label-columns", nargs="+", help="the column of labels, or one of 0 and 1 for each label")
    parser.add_argument("--label-separator", help='what stands between the names in one cell; "" if there is one name')
    parser.add_argument("--exact-labels", action="store_true", help="keep names that look alike, or stand among ids")


class LabelledTexts(Records):
    """Each record is a "text" and its "labels" as they were written."""

    def __init__(self, source: Source, options: argparse.Namespace) -> None:
        if not source.is_table:
            stop(source.name, "expected texts with labels, got a plain file; give JSON Lines, CSV or Parquet")
        table = sources.open_table(source)
        texts = [table.need(name, "name the text's column with --columns") for name in options.columns or ["text"]]
        columns, are_flags = _label_columns(table, texts, options.label_columns)
        self.names = columns if are_flags else table.class_names.get(columns[0])
        self.places: dict[Label, str] = {}  # where each label first stands
        self.widths: dict[int, str] = {}  # and each number of labels in a row
        self.ones: set[int] = set()  # how many ones the rows have, which matters if they are multi-hot
        self.repeats = False
        lists: dict[bool, str] = {}  # a cell of several numbers that could be one, as "1,200", and one that could not

        def parse(row: Row) -> Row:
            text = "\n\n".join(text_in(row, column) for column in texts)
            if are_flags:
                return {"text": text, "labels": [column for column in columns if _flag(row, column)]}
            found = _labels_in(cell := row.get(columns[0]), columns[0], options.label_separator)
            if isinstance(cell, str) and len(found) > 1 and options.label_separator is None:
                lists.setdefault(bool(_THOUSANDS.fullmatch(cell.strip())), cell)
            return {"text": text, "labels": [self.names[int(one)] for one in found] if self.names else found}

        super().__init__(source.name, partial(table.parsed, list(dict.fromkeys(texts + columns)), parse), self._see)
        self.is_binary = self.places.keys() <= {0, 1}
        if lists.keys() == {True}:
            advice = "write one id without separators, or pass --label-separator if it is several"
            stop(self.name, f"expected labels that can be read in one way, got {short(lists[True])}; {advice}")
        if not self.names and not options.exact_labels:
            self._refuse_strays()
        self._refuse_broken_multi_hot()

    def _see(self, place: str, record: Row) -> None:
        found = record["labels"]
        for label in found:
            self.places.setdefault(label, place)
        self.widths.setdefault(len(found), place)
        self.ones.add(found.count(1))
        self.repeats |= len(set(found)) < len(found)

    def _refuse_strays(self) -> None:
        """Each would become a label of its own: "n/a" among ids, or "Tea" beside "tea"."""
        advice = "mend the row, or pass --exact-labels if this is meant"
        names = [label for label in self.places if isinstance(label, str)]
        if 0 < len(names) <= len(self.places) / 2:
            stop(self.places[names[0]], f"expected an id like the other labels, got {short(names[0])}; {advice}")
        seen: dict[str, str] = {}
        for name in names:
            if (first := seen.setdefault(unicodedata.normalize("NFKC", name).casefold().rstrip("."), name)) != name:
                stop(self.places[name], f"expected one spelling of a label, got {first!r} and {name!r}; {advice}")

    def _refuse_broken_multi_hot(self) -> None:
        """With a row of another length, or with another number in it, the lists would be read as ids."""
        if self.repeats and self.is_binary and len(self.widths) > 1:
            (width, _), (other, place), *_ = self.widths.items()
            stop(place, f"expected {width} multi-hot labels as in the first row, got {other}; mend the row")
        if self.repeats and not self.is_binary and len(self.widths) == 1 and 0 in self.places:
            label = next(label for label in self.places if label not in (0, 1))
            stop(
                self.places[label], f"expected lists of 0 and 1, or of ids without repeats, got {label!r}; mend the row"
            )

    def is_multi_hot(self, known: Classes | None = None) -> bool:
        """As ids, lists of 0 and 1 that are all as long would repeat a label, or give every row the same labels."""
        width = max(self.widths)
        fits = known is None or known.size == width
        return self.is_binary and len(self.widths) == 1 and width > 1 and (self.repeats or fits)

    @property
    def has_one_label_a_row(self) -> bool:
        return (self.ones if self.is_multi_hot() else self.widths.keys()) == {1}

    def classes(self, known: Classes | None, size: int | None = None) -> Classes:
        """The outputs of a classifier for these rows: the `known` ones of an earlier head, or else `size` many."""
        if not self.places:
            stop(self.name, "expected some labels, got none; check --label-columns")
        if known:
            return known
        if self.is_multi_hot():
            found = Classes(max(self.widths))
        elif self.names or any(isinstance(label, str) for label in self.places):
            names = self.names or sorted(set(map(str, self.places)))
            found = Classes(len(names), names)
        else:
            return Classes(size or count_of_ids({int(label): place for label, place in self.places.items()}))
        if size not in (None, found.size):
            stop(self.name, f"expected the {size} labels of --num-labels, got {found.size}; leave that option out")
        return found

    def with_ids(self, classes: Classes, drop_unknown: bool = False) -> dict[str, Any]:
        """The settings of `numbered`. A held-out label that the classifier lacks can only be missed."""
        if self.is_multi_hot(classes):
            if (width := max(self.widths)) != classes.size:
                stop(self.name, f"expected multi-hot lists of {classes.size} labels, got {width}; give other data")
            return {"ids": None}
        by_name = {name: index for index, name in enumerate(classes.names or [])}
        ids = {label: by_name[str(label)] for label in self.places if str(label) in by_name}
        if not ids and all(isinstance(label, int) for label in self.places):
            ids = {label: int(label) for label in self.places if int(label) < classes.size}
        if unknown := [label for label in self.places if label not in ids]:
            expected = f"labels among {short(classes.names)}" if by_name else f"label ids from 0 to {classes.size - 1}"
            if not drop_unknown or not ids:
                advice = "mend the row, or train a new classifier that has this label"
                stop(self.places[unknown[0]], f"expected {expected}, got {short(unknown[0])}; {advice}")
            print(f"{self.name}: the classifier can't predict {len(unknown)} of the labels, such as {unknown[0]!r}.")
        return {"ids": ids}


def numbered(records: Rows, ids: dict[Label, int] | None) -> Iterator[Row]:
    """The records with sorted ids as their labels. Without `ids`, their labels are multi-hot."""
    for _, record in records:
        if ids is None:
            found = [index for index, flag in enumerate(record["labels"]) if flag]
        else:
            found = sorted({ids[label] for label in record["labels"] if label in ids})
        yield record | {"labels": found}


def count_of_ids(places: dict[int, str]) -> int:
    """Ids are rows of the classifier, so a catalogue's number among them would ask for a huge one."""
    count = max(places) + 1
    if count > max(_MOST_UNUSED_IDS, 100 * len(places)):
        stop(
            places[count - 1],
            f"expected label ids that count from 0, got {count - 1} among only {len(places)} different ones; "
            f'write them as names, such as "id{count - 1}", or pass --num-labels if there really are so many',
        )
    return count


def matching(patterns: list[str], columns: list[str]) -> list[str]:
    """The columns that are named, or that match a pattern such as "TAG_*"."""
    return [name for name in columns if name in patterns or any(fnmatchcase(name, one) for one in patterns)]


def truth_of(value: Any) -> bool | None:
    return _TRUTHS.get(str(value).strip().lower())


def _label_columns(table: Table, texts: list[str], given: list[str] | None) -> tuple[list[str], bool]:
    """The columns, and whether each is one label's 0 or 1."""
    advice = "name the column of labels, or a column of 0 and 1 for each label, with --label-columns"
    others = [column for column in table.first if column not in texts]
    if given:
        columns = [one for name in given for one in matching([name], others) or [table.need(name, advice)]]
        return list(dict.fromkeys(columns)), len(set(columns)) > 1
    if usual := list(filter(None, map(table.find, ("labels", "label")))):
        return usual if len(usual) == 1 else table.lacks("one column of labels", advice), False
    flags = [
        column for column in others if not re.fullmatch(r"(.*[ _])?(id|idx|index)|unnamed: 0|__.*", column.lower())
    ]
    if sum(truth_of(table.first[column]) is not None for column in flags) < 2:
        table.lacks('a column "labels" or "label", or columns of 0 and 1', advice)
    return flags, True


def _flag(row: Row, column: str) -> bool:
    if (truth := truth_of(row.get(column))) is None:
        advice = "mend the row, or name the labels' columns with --label-columns"
        raise ValueError(f'expected 0 or 1 as "{column}", got {short(row.get(column))}; {advice}')
    return truth


def _labels_in(cell: Any, column: str, separator: str | None) -> list[Label]:
    if cell is None:
        raise ValueError(f'expected "{column}", such as [4, 17] or ["tea"], got nothing; write [] if the row has none')
    if isinstance(cell, str):
        cell = _split(cell.strip(), separator)
    return [_label(one) for one in (cell if isinstance(cell, list) else [cell])]


def _split(cell: str, separator: str | None) -> list[Any]:
    if cell.startswith("[") and cell.endswith("]"):
        try:
            return list(json.loads(cell))
        except (ValueError, RecursionError):  # as pandas and NumPy write lists
            items = _ITEM.findall(cell[1:-1])
            if any(bare and not re.fullmatch(f"{_NUMBER}|True|False", bare) for *_, bare in items):
                raise ValueError(f'expected a list such as [4, 17] or ["tea", "pot"], got {short(cell)}') from None
            return ["".join(item) for item in items]
    if separator is not None:
        return list(filter(str.strip, cell.split(separator) if separator else [cell]))
    if _NUMBERS.fullmatch(cell):
        return re.findall(_NUMBER, cell)
    if mark := re.search("[,;|]", cell):
        advice = f"pass --label-separator '{mark[0]}' if it is several, or --label-separator '' if it is one"
        raise ValueError(f"expected labels that can be read in one way, got {short(cell)}; {advice}")
    return [cell] if cell else []


def _label(value: Any) -> Label:
    if isinstance(value, str):
        value = unicodedata.normalize("NFC", value.strip())
        if value.lower() in ("true", "false"):
            return int(value.lower() == "true")
        if not re.fullmatch(_NUMBER, value):
            return value or _label(None)
        value = int(value) if value.isdigit() else float(value)
    if not isinstance(value, int | float) or value < 0 or value % 1:
        raise ValueError(f"expected a label as a name or a whole number from 0, got {short(value)}; mend the row")
    return int(value)
