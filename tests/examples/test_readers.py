"""The examples' data files."""

import json
import random

import pytest
import torch

SPARSE = "3 10 5\n0,4 1:0.5 9:2\n 3:1e-1\n2\n"
LABELLED = '{"text": "a\u2028é", "labels": [0, 4]}\n\n{"text": "", "labels": [], "id": 7}\n'


@pytest.fixture
def saved(tmp_path):
    def save(content, name="data.txt"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


def plain(rows):
    return [(row["labels"], row["features"].tolist(), row["values"].tolist()) for row in rows]


@pytest.mark.parametrize(("mark", "newline"), [("", "\n"), ("\ufeff", "\r\n"), ("", "\r")], ids=["LF", "CRLF", "CR"])
def test_files_read_the_same_however_they_were_saved(readers, saved, mark, newline):
    def file(text, name):
        return saved(mark + text.replace("\n", newline), name)

    assert readers.read_documents(file("one\n\ntwo\n", "a.txt")) == ["one\n\ntwo\n"]
    assert readers.read_documents(file(LABELLED, "a.JSONL")) == ["a\u2028é", ""]
    assert [row["labels"] for row in readers.read_labelled_texts(file(LABELLED, "a.jsonl"))] == [[0, 4], []]
    rows, *sizes = readers.read_sparse(file(SPARSE, "b.txt"))
    assert sizes == [10, 5]
    assert plain(rows) == [([0, 4], [1, 9], [0.5, 2]), ([], [3], [pytest.approx(0.1)]), ([2], [], [])]


@pytest.mark.parametrize(
    "line",
    [
        *("{", "[]", "null", '"text"', '{"text": 1, "labels": []}', '{"text": "\\ud800", "labels": []}'),
        *('{"text": "a"}', *(f'{{"text": "a", "labels": {labels}}}' for labels in ("1", "[-1]", "[5]", "[true]"))),
        pytest.param("[" * 100_000, id="deep"),
    ],
)
def test_a_malformed_json_line_is_named(readers, saved, line):
    with pytest.raises(SystemExit, match=r"data\.jsonl, line 4: expected"):
        readers.read_labelled_texts(saved(LABELLED + line, "data.jsonl"), 5)


@pytest.mark.parametrize(
    "line", ["5 1:1", "-1 1:1", "1 10:1", "1, 1:1", "1 2 1:1", "a", "1 1:2:3", "1 1:nan", "1 1:1e99"]
)
def test_a_malformed_sparse_line_is_named(readers, saved, line):
    with pytest.raises(SystemExit, match=f"line 5: expected .*, got '{line}'"):
        readers.read_sparse(saved(SPARSE + line))


@pytest.mark.parametrize("header", ["", "3 10", "3 10 5 1", "3 0 5", "4 10 5", "3 10 9999999999", "0,4 1:1"])
def test_a_wrong_header_is_named(readers, saved, header):
    with pytest.raises(SystemExit, match="line 1: expected the number"):
        readers.read_sparse(saved(SPARSE.replace("3 10 5", header)))


def test_files_that_are_no_data(readers, saved, tmp_path):
    with (tmp_path / "huge.txt").open("wb") as file:
        file.truncate(readers.MOST_BYTES + 1)
    for path, message in {
        tmp_path / "huge.txt": "at most 4 GiB",
        tmp_path / "absent.txt": "No such file",
        tmp_path: "Is a directory",
        saved("a\né".encode("latin-1"), "latin.txt"): "line 2: expected text in UTF-8",
        saved("a".encode("utf-16-le"), "wide.txt"): "line 1: expected text in UTF-8",
        saved("\n", "empty.jsonl"): "expected some rows",
    }.items():
        with pytest.raises(SystemExit, match=message):
            readers.read_documents(path)


@pytest.mark.parametrize("kind", ["sparse", "labelled_texts"])
def test_random_rows_come_back_and_damage_is_read_or_named(readers, saved, kind):
    rng, read = random.Random(0), getattr(readers, f"read_{kind}")
    for _ in range(100):
        rows = [[rng.sample(range(99), rng.randint(least, 4)) for least in (0, 1)] for _ in range(rng.randint(1, 4))]
        if kind == "sparse":
            lines = [",".join(map(str, labels)) + "".join(f" {one}:{one / 4}" for one in ids) for labels, ids in rows]
            text = "\n".join([f"{len(rows)} 99 99", *lines])
            assert plain(read(saved(text))[0]) == [(labels, ids, [one / 4 for one in ids]) for labels, ids in rows]
        else:
            expected = [{"text": "".join(map(chr, ids)), "labels": labels} for labels, ids in rows]
            text = "\n".join(map(json.dumps, expected))
            assert read(saved(text)) == expected
        damaged = bytearray(text.encode())
        damaged[rng.randrange(len(damaged))] = rng.choice(b'\0\xff\n ,:-"[}9e.')
        try:
            read(saved(damaged))
        except SystemExit as stop:
            assert ", line " in stop.code


class Bytes:
    eos_token_id = 0

    def encode(self, text, **options):
        return list(text.encode())


@pytest.mark.parametrize(
    ("length", "expected"), [(4, [b"abcd", b"e\0f\0"]), (5, [b"abcde", b"de\0f\0"]), (9, [b"abcde\0f\0"])]
)
def test_blocks_are_equal_and_hold_every_token(readers, monkeypatch, length, expected):
    monkeypatch.setattr(readers, "_CHARACTERS_AT_ONCE", 2)
    assert list(map(bytes, torch.stack(readers.token_blocks(["abcde", "f"], Bytes(), length)).tolist())) == expected
    with pytest.raises(SystemExit, match="expected some tokens"):
        readers.token_blocks(["", ""], Bytes(), length)
