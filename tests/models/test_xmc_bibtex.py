"""The ARFF reader of benchmarks/xmc_bibtex.py, on files made here."""

import gzip
import random
import runpy
from pathlib import Path

import pytest

read_arff = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/xmc_bibtex.py"))["read_arff"]


def header(attributes):
    return ["% a comment", "@relation test", *(f"@attribute a{i} {{0,1}}" for i in range(attributes)), "", "@data"]


@pytest.mark.parametrize("seed", range(8))
def test_random_files_read_the_same_however_they_are_saved(tmp_path, seed):
    rng = random.Random(seed)
    attributes = rng.randint(1, 130)
    matrix = [[int(rng.random() < 0.1) for _ in range(attributes)] for _ in range(rng.randint(1, 9))]
    rows = ["{" + rng.choice([",", ", "]).join(f"{i} 1" for i, one in enumerate(row) if one) + "}" for row in matrix]
    data = ("\r\n" if seed & 1 else "\n").join(header(attributes) + rows).encode("utf-8-sig" if seed & 2 else "utf-8")
    (tmp_path / "file").write_bytes(gzip.compress(data) if seed & 4 else data)
    assert read_arff(tmp_path / "file", attributes).tolist() == matrix


@pytest.mark.parametrize("row", ["{3 1}", "{1 12}", "{1 1", "0,1,0"])
def test_a_bad_row_is_named(tmp_path, row):
    (tmp_path / "file").write_text("\n".join([*header(3), "{0 1}", row]))
    with pytest.raises(ValueError, match="indices below 3 in line 9"):
        read_arff(tmp_path / "file", 3)
