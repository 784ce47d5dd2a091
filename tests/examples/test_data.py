"""The same rows come from every format, however it was saved, and a fault is named with its place."""

import argparse
import bz2
import gzip
import importlib
import json
import lzma
import random
import re
import tracemalloc
import zipfile

import pytest

from .conftest import chat

datasets = pytest.importorskip("datasets")

TEXTS = ["2024-01-01", "NA", "007", 'a, "b";\n\u2028é', ""]
CSV = 'id,text\n1,2024-01-01\n2,NA\n3,007\n4,"a, ""b"";\n\u2028é"\n5,\n'
SPARSE = "3 10 5\n0,4 1:0.5 9:2\n 3:0.25\n2\n"
ARFF = """% a note
@relation r
@attribute a numeric
@attribute 'b c' {1,0}
@attribute T_x {0,1}
@attribute T_y {0,1}
@data
"""


def source(path, **options):
    return importlib.import_module("sources").Source(str(path), **options)


def settings(**changes):
    return argparse.Namespace(
        **dict.fromkeys(["columns", "label_columns", "label_separator", "exact_labels", "num_labels"]) | changes
    )


def records(path, columns=None, **options):
    return [record for _, record in importlib.import_module("texts").Texts(source(path, **options), columns).read()]


def documents(path, **options):
    return [record["text"] for record in records(path, **options)]


def labelled(path, known=None, **changes):
    """The ids in each row, the number of labels, and their names."""
    labels = importlib.import_module("labels")
    data = labels.LabelledTexts(source(path), settings(**changes))
    classes = data.classes(known and labels.Classes(*known))
    return [row["labels"] for row in labels.numbered(data.read(), **data.with_ids(classes))], *classes


def sparse(path, **changes):
    data = importlib.import_module("sparse_files").SparseRows(source(path), settings(**changes))
    return [(row["labels"], row["features"], row["values"]) for _, row in data.read()], data.num_features, *data.classes


@pytest.mark.parametrize(("mark", "newline"), [("", "\n"), ("\ufeff", "\r\n"), ("", "\r")], ids=["LF", "CRLF", "CR"])
def test_files_read_the_same_however_they_were_saved(saved, mark, newline):
    def file(text, name):
        return saved(mark + text.replace("\n", newline), name)

    rows = [{"text": text, f"extra{row}": row} for row, text in enumerate(TEXTS)]
    assert documents(file("one\n\ntwo\n", "a.txt")) == ["one\n\ntwo\n", ""]
    assert documents(file("\n\n".join(map(json.dumps, rows)), "a.JSONL")) == TEXTS
    assert documents(file("\n" + json.dumps(rows, indent=2), "a.json")) == TEXTS
    for separator in ",;\t":
        text = re.sub(r"(?m)^(id|\d),", rf"\1{separator}", CSV).replace("text", "Text ")
        assert documents(file(f"\n{text}{separator}\n", "a.csv")) == TEXTS
    rows = [([0, 4], [1, 9], [0.5, 2]), ([], [3], [0.25]), ([2], [], [])]
    assert sparse(file(SPARSE, "b.txt")) == sparse(file(SPARSE.replace("3 10 5", "# no header"), "b.svm"))
    assert sparse(file(SPARSE.replace("1:0.5 9:2", "9:2 1:0.5"), "b.txt")) == (rows, 10, 5, None)


def test_compressed_files(saved, tmp_path):
    for suffix, module in {"gz": gzip, "bz2": bz2, "XZ": lzma}.items():
        assert documents(saved(module.compress(CSV.encode()), f"a.csv.{suffix}")) == TEXTS
        with pytest.raises(SystemExit, match="can't be read"):
            documents(saved(module.compress(CSV.encode())[:-12], f"a.csv.{suffix}"))
    with zipfile.ZipFile(tmp_path / "a.csv.zip", "w") as archive:
        archive.writestr("a.csv", CSV)
    assert documents(tmp_path / "a.csv.zip") == TEXTS
    with zipfile.ZipFile(tmp_path / "a.csv.zip", "a") as archive:
        archive.writestr("b.csv", CSV)
    with pytest.raises(SystemExit, match="expected one file in the archive"):
        documents(tmp_path / "a.csv.zip")


def test_parquet_folders_and_hub_ids(tmp_path, monkeypatch):
    train, test = (datasets.Dataset.from_dict({"text": texts}) for texts in (TEXTS, ["held out"]))
    for name, part in {"a[1]": train, "repo/data/train-0": train, "repo/data/test-0": test}.items():
        part.to_parquet(tmp_path / f"{name}.parquet")
    train.save_to_disk(tmp_path / "one")
    datasets.DatasetDict(train=train, test=test).save_to_disk(tmp_path / "both")
    load, repos = datasets.load_dataset, {"owner/name": str(tmp_path / "repo")}
    monkeypatch.setattr(datasets, "load_dataset", lambda name, subset: load(repos.get(name, name), subset))

    for name in (*(tmp_path / name for name in ("a[1].parquet", "one", "both", "repo")), "owner/name"):
        assert documents(name) == TEXTS
    assert documents("owner/name", held_out=True) == documents(tmp_path / "both", split="test") == ["held out"]
    with pytest.raises(SystemExit, match=r"expected a split \"dev\", got \['train', 'test'\]"):
        documents(tmp_path / "both", split="dev")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{', "line 3: expected a JSON object on each line"),
        ("a.jsonl", '{"text": "a"}\n[]', "line 2: expected a JSON object"),
        ("a.jsonl", '{"text": "a"}\n{"text": 1}', 'line 2: .* a string as "text"'),
        ("a.jsonl", '{"text": "\\ud800"}', "line 1: expected whole characters"),
        pytest.param("a.json", "[" * 100_000, "expected one list", id="deep"),
        ("a.jsonl", "\n", "expected some rows"),
        ("a.jsonl", '{"body": "a"}', r"got the columns \['body'\].*--columns"),
        ("a.jsonl", '{"text": "", "messages": []}', "choose with --columns messages or --columns text"),
        ("a.jsonl", '{"messages": [{"role": "bot", "content": ""}]}', 'line 1: .* a "role" of'),
        ("a.jsonl", json.dumps(chat("only a question")), 'expected an "assistant" turn'),
        ("a.jsonl", json.dumps(chat([{"type": "image"}], "a cat")), "expected a text for each prompt"),
        ("a.csv", 'text,id\n"a\nb",1\nhello, you,2\n', "line 4: expected a cell for each"),
        ("a.csv", 'text\n"open\nand on\n', "line 2: expected CSV"),
        ("a.csv", "text,text\na,b\n", "a different name for each column"),
        ("a.csv", "no header\nhere\n", "The first line must name the columns"),
        ("a.txt", CSV, "expected plain text, got the start of a table"),
        ("a.txt", '{"text": "a"}\n', "expected plain text, got the start of a table"),
        ("a.txt", "a\né".encode("latin-1"), "line 2: expected text in UTF-8"),
        ("a.csv", "text\na".encode("utf-16"), "line 1: expected text in UTF-8"),
        ("a.parquet", "text", "can't be loaded"),
    ],
)
def test_a_fault_is_named(saved, name, content, message):
    with pytest.raises(SystemExit, match=message):
        records(saved(content, name))


def test_what_is_missing_or_too_large(saved, tmp_path, monkeypatch):
    monkeypatch.setattr(importlib.import_module("files"), "MOST_CHARACTERS", 20)
    for path, message in {
        "data/absent.jsonl": "No such file",
        tmp_path: "give one of its files",
        saved(json.dumps([{"text": "a"}] * 2), "a.json"): "at most 20 characters .* JSON Lines",
        saved([{"text": "a" * 20}]): "line 1: expected at most 20",
    }.items():
        with pytest.raises(SystemExit, match=message):
            records(path)


def test_rows_are_not_held_in_memory(saved):
    path, labels = saved([{"text": "a" * 20_000, "label": 1}] * 1000), importlib.import_module("labels")
    columns = {"text": datasets.Value("string"), "labels": datasets.List(datasets.Value("int32"))}
    tracemalloc.start()
    rows = labels.LabelledTexts(source(path), settings()).prepared(labels.numbered, columns, ids={1: 1})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(rows) == 1000 and isinstance(rows.data, datasets.table.MemoryMappedTable)
    assert peak < path.stat().st_size / 2


def test_each_layout_of_a_conversation(saved):
    expected = chat("Add.\n\n1 + 1", "2")
    question, answer = expected["messages"]
    for row in [
        expected | {"prompt": "ignored"},
        {"conversations": [{"from": "human", "value": question["content"]}, {"from": "gpt", "value": "2"}]},
        chat([{"type": "text", "text": question["content"]}], "2"),
        {"prompt": question["content"], "completion": 2},
        {"instruction": "Add.", "input": "1 + 1", "output": "2"},
        {"messages": json.dumps([question, answer])},
        {"messages": repr([question, answer])},
    ]:
        assert records(saved([row])) == [expected | {"tools": None}]
    assert records(saved("q,a\nhi,yo\n", "a.csv"), ["q", "a"])[0]["messages"] == chat("hi", "yo")["messages"]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([[4, 0, 4], [], 2], ([[0, 4], [], [2]], 5, None)),
        ([[0, 1], [1]], ([[0, 1], [1]], 2, None)),
        ([[1, 0, 0, 0, 1], [0, 0, 1, 0, 0]], ([[0, 4], [2]], 5, None)),
        ([[0.0, 1.0], [True, False]], ([[1], [0]], 2, None)),
        (["0,4", "", "2.0", "[1 3]", "1; 2"], ([[0, 4], [], [2], [1, 3], [1, 2]], 5, None)),
        ([["tea", "a, b"], "007", "['tea' '007']"], ([[1, 2], [0], [0, 2]], 3, ["007", "a, b", "tea"])),
    ],
)
def test_labels_as_ids_names_and_multi_hot_lists(saved, cells, expected):
    assert labelled(saved([{"text": "", "labels": cell} for cell in cells])) == expected


def test_labels_in_columns_in_one_cell_and_of_a_data_set(saved, tmp_path):
    expected = [[0, 1], [1]], 2, ["tea", "pot"]
    assert labelled(saved("id,text,tea,pot\n1,a,1,TRUE\n2,b,0,1.0\n", "a.csv")) == expected
    file = saved("body,year,tea,pot\na,1999,1,1\nb,2000,0,1\n", "a.csv")
    assert labelled(file, columns=["body"], label_columns=["tea", "p*"]) == expected
    file = saved("text,tags\na,pot|tea\nb,pot\n", "a.csv")
    assert labelled(file, (2, ["tea", "pot"]), label_columns=["tags"], label_separator="|") == expected
    assert labelled(saved("text,label\na,tea\nb,Tea\n", "a.csv"), exact_labels=True) == ([[1], [0]], 2, ["Tea", "tea"])
    data = datasets.Dataset.from_dict({"text": ["a", "b"], "labels": [[0, 1], [1]]})
    data.cast_column("labels", datasets.List(datasets.ClassLabel(names=["tea", "pot"]))).save_to_disk(tmp_path / "set")
    assert labelled(tmp_path / "set") == expected


@pytest.mark.parametrize(
    ("cells", "known", "message"),
    [
        ([[1], [900000001]], None, "line 2: expected label ids that count from 0, got 900000001"),
        ([[1, 0, 0], [0, 1]], None, "line 2: expected 3 multi-hot labels"),
        ([[1, 0, 0]], (5,), "multi-hot lists of 5 labels, got 3"),
        ([[1, 0, 0], [0, 2, 0]], None, "line 2: expected lists of 0 and 1, .* got 2"),
        (["3", "1,200"], None, "read in one way, got '1,200'"),
        ([1, 2, "n/a"], None, "line 3: expected an id like the other labels"),
        (["tea", "Tea."], None, "line 2: expected one spelling"),
        (["tea, pot"], None, "--label-separator ','"),
        (["[tea, pot]"], None, "expected a list such as"),
        (["tea", "pot"], (1, ["tea"]), "line 2: expected labels among"),
        (["tea"], (5,), "expected label ids from 0 to 4"),
        ([1, None], None, 'line 2: expected "labels"'),
        ([-1], None, "a whole number from 0"),
        ([0.5], None, "a whole number from 0"),
        ([[]], None, "expected some labels"),
    ],
)
def test_doubtful_labels_are_named(saved, cells, known, message):
    with pytest.raises(SystemExit, match=message):
        labelled(saved([{"text": "", "labels": cell} for cell in cells]), known)


@pytest.mark.parametrize("rows", ["2.5,0,1,0\n0,1,1,1\n", "{0 2.5, 1 0, 2 1}\n\n{3 1,2 1}\n"], ids=["dense", "sparse"])
def test_arff(saved, rows):
    expected = [([0], [0], [2.5]), ([0, 1], [1], [1])], 2, 2, ["T_x", "T_y"]
    file = saved(gzip.compress((ARFF + rows).encode()), "a.arff.gz")
    assert sparse(file, num_labels=2) == sparse(file, label_columns=["T_*"]) == expected
    assert sparse(saved(ARFF.replace("@relation r", "@relation 'r: -C -2'") + rows, "a.arff")) == expected
    with pytest.raises(SystemExit, match="which of the 4 attributes are labels"):
        sparse(file)
    for line in ("?,0,1,0", "1,0,2,0", "1,0", "{9 1}"):
        with pytest.raises(SystemExit, match=f"line {(ARFF + rows).count(chr(10)) + 1}: expected"):
            sparse(saved(ARFF + rows + line, "a.arff"), num_labels=2)


@pytest.mark.parametrize(
    "line", ["5 1:1", "-1 1:1", "1.5 1:1", "1 10:1", "1, 1:1", "1 2 1:1", "a", "1 1:2:3", "1 1:nan", "1 1:1e99"]
)
def test_a_malformed_sparse_line_is_named(saved, line):
    with pytest.raises(SystemExit, match="line 5: expected"):
        sparse(saved(SPARSE + line, "a.txt"))


@pytest.mark.parametrize("header", ["3 10", "3 10 5 1", "3 0 5", "4 10 5", "3 10 9999999999"])
def test_a_wrong_header_is_named(saved, header):
    with pytest.raises(SystemExit, match="line 1: expected the number"):
        sparse(saved(SPARSE.replace("3 10 5", header), "a.txt"))


@pytest.mark.parametrize(
    ("name", "text", "read"),
    [
        ("a.txt", SPARSE, sparse),
        ("a.arff", ARFF + "{0 2.5,2 1}\n", lambda path: sparse(path, num_labels=2)),
        ("a.csv", 'text,labels\na,"[1, 2]"\nb,tea\n', labelled),
        ("a.jsonl", '{"text": "a", "labels": [1, 20]}\n', labelled),
        ("a.jsonl", json.dumps(chat("a", "b")), records),
    ],
)
def test_a_damaged_file_is_read_or_named(saved, name, text, read):
    rng = random.Random(0)
    for _ in range(40):
        damaged = bytearray(text.encode())
        damaged[rng.randrange(len(damaged))] = rng.choice(b'\0\xff\n ,:-"[}9e.')
        try:
            read(saved(damaged, name))
        except SystemExit as stop:
            assert name in stop.code and "expected" in stop.code


class Bytes:
    eos_token_id = 0

    def encode(self, text, **options):
        return list(text.encode())


@pytest.mark.parametrize(
    ("length", "fill", "expected"),
    [
        (4, True, [b"abcd", b"e\0f\0"]),
        (5, True, [b"abcde", b"de\0f\0"]),
        (5, False, [b"abcde", b"\0f\0"]),
        (9, True, [b"abcde\0f\0"]),
    ],
)
def test_rows_of_text_hold_every_token(monkeypatch, length, fill, expected):
    language = importlib.import_module("language")
    monkeypatch.setattr(language, "CHARACTERS_AT_ONCE", 2)
    pieces = [("", {"text": text, "ends": ends}) for text, ends in [("abc", False), ("de", True), ("f", True)]]
    assert [bytes(row["input_ids"]) for row in language.blocks(pieces, Bytes(), length, fill)] == expected


def test_a_long_document_is_tokenized_in_small_pieces_that_keep_words_whole():
    calls, text = [], "some words " * 10_000
    tokenizer = argparse.Namespace(eos_token_id=0, encode=lambda piece, **_: calls.append(piece) or [1])
    list(importlib.import_module("language").blocks([("", {"text": text, "ends": True})], tokenizer, 8, True))
    assert "".join(calls) == text and max(map(len, calls)) < 20_000
    assert {word for piece in calls for word in piece.split()} == {"some", "words"}
