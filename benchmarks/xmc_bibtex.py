"""Trains a linear `XmcHead` on the Bibtex data set, and prints its precision on the test rows.

python benchmarks/xmc_bibtex.py bibtex-train.arff bibtex-test.arff

The files, plain or gzipped, are those of the Mulan library. They are by Katakis, Tsoumakas and Vlahavas: "Multilabel
Text Classification for Automated Tag Suggestion", ECML/PKDD 2008 Discovery Challenge.
"""

import argparse
import gzip
import os
import re
import statistics
import sys
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import normalize

from hub_kernels.models.xmc import XmcHead

FEATURES, LABELS = 1836, 159
EPOCHS, BATCH = 30, 128
RATE, MOMENTUM = 0.02, 0.9
_ROW = re.compile(r"\{\s*(\d+\s+1\s*(,\s*\d+\s+1\s*)*)?\}")


def read_arff(path: Path, attributes: int = FEATURES + LABELS) -> Tensor:
    """The rows of a sparse ARFF file of zeros and ones, as a dense matrix."""
    data = path.read_bytes()
    text = (gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data).decode("utf-8-sig")
    lines = [(number, line.strip()) for number, line in enumerate(text.splitlines(), 1)]
    declared = sum(line.lower().startswith("@attribute") for _, line in lines)
    rows = [(number, line) for number, line in lines if line and line[0] not in "@%"]
    if declared != attributes or not rows:
        raise ValueError(f"expected {attributes} attributes and some rows, got {declared} and {len(rows)}")
    matrix = torch.zeros(len(rows), attributes)
    for row, (number, line) in zip(matrix, rows, strict=True):
        columns = [int(column) for column in re.findall(r"(\d+)\s+1", line)]
        if not _ROW.fullmatch(line) or any(column >= attributes for column in columns):
            raise ValueError(f"expected a row like {{3 1,8 1}} with indices below {attributes} in line {number}")
        row[columns] = 1
    return matrix


def load(path: Path, device: str) -> tuple[Tensor, Tensor]:
    """Features of unit length, and each row's labels padded with -1."""
    try:
        features, targets = read_arff(path).to(device).split([FEATURES, LABELS], dim=1)
    except (OSError, EOFError, ValueError) as error:
        sys.exit(f"{path}: {error}; give Bibtex's two ARFF files")
    present, ids = targets.topk(int(targets.sum(1).max()))
    return normalize(features), torch.where(present > 0, ids, -1)


def train(features: Tensor, positives: Tensor, dtype: torch.dtype, fused: bool, seed: int) -> XmcHead:
    """The rate falls linearly to zero. The fused step has no momentum, so its rate is larger by momentum's gain."""
    head = XmcHead(FEATURES, LABELS, device=features.device, dtype=dtype)
    optimizer = torch.optim.SGD(head.parameters(), lr=RATE, momentum=MOMENTUM)
    generator = torch.Generator().manual_seed(seed)
    batches = [rows for _ in range(EPOCHS) for rows in torch.randperm(len(features), generator=generator).split(BATCH)]
    for step, rows in enumerate(batches):
        rate = RATE * (1 - step / len(batches))
        if fused:
            head.train_step(features[rows], positives[rows], lr=rate / (1 - MOMENTUM))
            continue
        optimizer.param_groups[0]["lr"] = rate
        with torch.autocast(features.device.type, torch.bfloat16, enabled=features.is_cuda):
            head(features[rows], positives[rows]).backward()
        optimizer.step()
        optimizer.zero_grad()
    return head


def precisions(head: XmcHead, features: Tensor, positives: Tensor) -> list[float]:
    """P@1, P@3 and P@5, in percent."""
    with torch.autocast(features.device.type, torch.bfloat16, enabled=features.is_cuda):
        hits = (head.predict(features, 5).labels[:, :, None] == positives[:, None]).any(2).float()
    return [100 * hits[:, :k].mean().item() for k in (1, 3, 5)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seeds", type=int, default=3, choices=range(1, 11), help="orders of the rows to try")
    options = parser.parse_args()
    os.environ["HUB_KERNELS_STRICT"] = "1"
    training, test = load(options.train, options.device), load(options.test, options.device)

    print("| Training | Weights | P@1 | P@3 | P@5 | P@1 of each seed")
    for name, dtype, fused in (("SGD with momentum", torch.float32, False), ("train_step", torch.bfloat16, True)):
        runs = [precisions(train(*training, dtype, fused, seed), *test) for seed in range(options.seeds)]
        means = [f"{statistics.mean(column):.2f}" for column in zip(*runs, strict=True)]
        print(f"| {name}", dtype, *means, ", ".join(f"{run[0]:.2f}" for run in runs), sep=" | ", flush=True)


if __name__ == "__main__":
    main()
