"""Opens a file, a folder or a Hub id as a table, whose rows are read one at a time.

JSON and CSV are parsed by Python's own modules. The parsers of `datasets` guess a column's type, and so read the text
"2024-01-01" as a time, "NA" as missing and "007" as 7, and shift the columns of a row that has a comma too many.
"""

import csv
import glob
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import files
from files import short, stop

Row = dict[str, Any]
Rows = Iterator[tuple[str, Row]]  # each with its place, such as "rows.csv, line 3"

_JSON, _CSV, _ARROW = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv"), (".parquet", ".arrow")
_SEPARATORS = ",;\t|"
_LOOKS_LIKE_A_TABLE = re.compile(
    r'\s*\[?\s*\{\s*"[^"\n]*"\s*:|([\w" ]*[,;\t])*"?(text|prompt|messages)"?([,;\t][\w"]*)*\n', re.IGNORECASE
)


class Source(NamedTuple):
    name: str
    split: str | None = None
    subset: str | None = None
    held_out: bool = False

    @property
    def is_table(self) -> bool:
        """Anything else is a file of plain text or of sparse features."""
        suffix = files.suffix_of(self.name)
        if not Path(self.name).exists():
            could_be_an_id = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", self.name) and not Path(self.name).parent.is_dir()
            if not could_be_an_id or suffix in (*_JSON, *_CSV, *_ARROW, ".txt", ".arff"):
                stop(self.name, "No such file or folder; give a file, a data set's folder, or a Hub id as owner/name")
        elif not Path(self.name).is_dir():
            if not Path(self.name).is_file():
                stop(self.name, "expected a file that can be read twice, got a pipe or a device; save it to a file")
            if self.split or (self.subset and not self.held_out):
                stop(self.name, "expected a folder or a Hub id, since a split or a subset was named; leave that out")
            return suffix in (*_JSON, *_CSV, *_ARROW)
        return True


@dataclass
class Table:
    name: str
    first: Row
    rows: Callable[[list[str]], Rows]  # takes the columns that will be used
    class_names: dict[str, list[str]] = field(default_factory=dict)  # of the columns whose ids have names

    def find(self, wanted: str) -> str | None:
        """A column's name as the table spells it."""
        alike = (column for column in self.first if column.strip().lower() == wanted.strip().lower())
        return wanted if wanted in self.first else next(alike, None)

    def need(self, wanted: str, advice: str) -> str:
        return self.find(wanted) or self.lacks(f'a column "{wanted}"', advice)

    def lacks(self, expected: str, advice: str) -> Any:
        if files.suffix_of(self.name) in _CSV:
            advice += ". The first line must name the columns"
        stop(self.name, f"expected {expected}, got the columns {short(list(self.first))}; {advice}")

    def parsed(self, columns: list[str], parse: Callable[[Row], Row]) -> Rows:
        """The rows after `parse`, whose ValueError ends the script with the row's place."""
        for place, row in self.rows(columns):
            try:
                yield place, parse(row)
            except ValueError as error:
                stop(place, error)


def open_table(source: Source) -> Table:
    suffix = files.suffix_of(source.name)
    if not Path(source.name).is_file() or suffix in _ARROW:
        return _arrow_table(source)
    read = _csv_rows if suffix in _CSV else _json_rows
    _, first = next(read(source.name), None) or stop(source.name, "expected some rows, got none; give another file")
    return Table(source.name, first, lambda columns: read(source.name))


def refuse_misnamed_table(name: str) -> None:
    """As plain text, its braces or its commas would be trained on."""
    start = next(files.pieces(name, 1000), "")
    if (found := _LOOKS_LIKE_A_TABLE.match(start)) and re.search(r"[{,;\t]", found[0]):
        advice = "end its name in .jsonl, .json or .csv to read its columns"
        stop(name, f"expected plain text, got the start of a table, {short(found[0])}; {advice}")


def _json_rows(name: str) -> Rows:
    is_list = next(files.pieces(name, 1000), "").lstrip().startswith("[")
    for place, row in _json_list(name) if is_list else _json_lines(name):
        if not isinstance(row, dict):
            stop(place, f'expected a JSON object, such as {{"text": "..."}}, got {short(row)}')
        yield place, row


def _json_lines(name: str) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(files.lines(name), 1):
        if line.strip():
            try:
                yield f"{name}, line {number}", json.loads(line)
            except (ValueError, RecursionError) as error:
                expected = "expected a JSON object on each line, or one list of objects in the file"
                stop(f"{name}, line {number}", f"{expected}, got {short(line)} ({getattr(error, 'msg', error)})")


def _json_list(name: str) -> Iterator[tuple[str, Any]]:
    text = next(files.pieces(name, files.MOST_CHARACTERS + 1))
    if len(text) > files.MOST_CHARACTERS:
        advice = "write it as JSON Lines, which has no limit: jq -c '.[]' rows.json > rows.jsonl"
        stop(name, f"expected at most {files.MOST_CHARACTERS} characters in a file that is one list; {advice}")
    try:
        rows = json.loads(text)
    except (ValueError, RecursionError) as error:
        stop(name, f"expected one list of JSON objects, or an object on each line ({error})")
    return ((f"{name}, row {number}", row) for number, row in enumerate(rows, 1))


def _csv_rows(name: str) -> Rows:
    csv.field_size_limit(files.MOST_CHARACTERS)
    heading = re.sub('"[^"]*"', "", next(filter(str.strip, files.lines(name)), ""))
    separator = max("\t" + _SEPARATORS if files.suffix_of(name) == ".tsv" else _SEPARATORS, key=heading.count)
    spaced = f"{separator} " in heading
    reader = csv.reader(files.lines(name), delimiter=separator, skipinitialspace=spaced, strict=True)
    columns, place = None, f"{name}, line 1"
    try:
        for cells in reader:
            if not "".join(cells).strip():
                pass
            elif columns is None:
                columns = [cell.strip() for cell in cells]
                if len(set(named := list(filter(None, columns)))) < len(named):
                    stop(place, f"expected a different name for each column, got {short(columns)}; rename them")
            elif len(cells) == len(columns):
                yield place, {column: cell for column, cell in zip(columns, cells, strict=True) if column}
            else:
                advice = f"the first line must name the columns, and a text that holds {separator!r} needs quotes"
                stop(place, f"expected a cell for each of {short(columns)}, got {short(cells)}; {advice}")
            place = f"{name}, line {reader.line_num + 1}"
    except csv.Error as error:
        stop(place, f'expected CSV ({error}); put quotes around a text that holds a quote, and write that one as ""')


def _arrow_table(source: Source) -> Table:
    try:
        data = _load(source)
    except Exception as error:  # There is a class for each format, file system and HTTP client.
        stop(source.name, f"expected a data set, but it can't be loaded ({error.__cause__ or error})")
    if isinstance(data, dict):
        usual = ("validation", "valid", "dev", "test") if source.held_out else ("train",)
        split = source.split or next((name for name in usual if name in data), None)
        if split is None and len(data) == 1:
            (split,) = data
        if split not in data:
            option = "--eval-split" if source.held_out else "--split"
            stop(source.name, f'expected a split "{split or usual[0]}", got {list(data)}; name one with {option}')
        data = data[split]
    elif source.split:
        stop(source.name, f'expected a split "{source.split}", got a data set without splits; leave out the split')
    if not len(data):
        stop(source.name, "expected some rows, got none; give other data")

    def rows(columns: list[str]) -> Rows:
        used = data.select_columns(columns).with_format(None)
        return ((f"{source.name}, row {number}", row) for number, row in enumerate(used, 1))

    kinds = {column: getattr(kind, "feature", kind) for column, kind in data.features.items()}
    names = {column: kind.names for column, kind in kinds.items() if isinstance(kind, datasets.ClassLabel)}
    return Table(source.name, data.data.slice(0, 1).to_pylist()[0], rows, names)


def _load(source: Source) -> Any:
    path = Path(source.name)
    if path.is_file():
        is_parquet = files.suffix_of(source.name) == ".parquet"
        return (
            datasets.Dataset.from_parquet(glob.escape(source.name))
            if is_parquet
            else datasets.Dataset.from_file(source.name)
        )
    if (path / "state.json").is_file() or (path / "dataset_dict.json").is_file():
        return datasets.load_from_disk(source.name)
    if path.is_dir() and not any(path.rglob("*.parquet")):
        stop(source.name, "expected a folder from save_to_disk, or one of Parquet files; give one of its files instead")
    return datasets.load_dataset(source.name, source.subset)
