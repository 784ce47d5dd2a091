"""The results of `hub-kernels bench`, and their JSON form."""

import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from ..errors import KernelError
from ..formats.documents import FORMAT, Document, check_format, fields_of, read_json

FORWARD, BOTH = "forward", "with backward"
BUSY = "Other processes held the cores, so the timings are unreliable: run again on an idle machine."
_LEAST_MS, _MOST_MS = 1e-6, 1e9
_MOST_RESULTS = 100
_T = TypeVar("_T")


@dataclass
class Timing:
    passes: str  # FORWARD or BOTH
    ours_ms: float
    stock_ms: float
    stock: str

    @property
    def speedup(self) -> float:
        return self.stock_ms / self.ours_ms


@dataclass
class Result:
    """A case that failed has an `error`, and whatever was measured before or in spite of that."""

    kernel: str
    name: str
    shape: str = ""
    dtype: str = ""
    build: str = ""
    difference: float | None = None
    compared_when: str = ""  # if the timed call is an approximation, and another was compared with stock
    timings: list[Timing] = field(default_factory=list)
    busy: bool = False  # Other processes held the cores.
    error: str | None = None


@dataclass
class Report:
    hardware: str
    device: str
    size: str
    versions: dict[str, str]
    results: list[Result]

    @property
    def software(self) -> str:
        return ", ".join(f"{name} {version}" for name, version in self.versions.items())


def to_document(report: Report) -> Document:
    return {"format": FORMAT} | asdict(report)


def read_report(path: Path) -> Report:
    document = read_json(path)
    check_format(document, path)
    if "models" in document:
        raise KernelError(f"expected a report of kernels, but {path} is of whole models, which --from can't show")
    with fields_of(path):
        results, versions = _field(document, "results", list), _field(document, "versions", dict)
        if len(results) > _MOST_RESULTS:
            raise ValueError(f"expected at most {_MOST_RESULTS} results, got {len(results)}")
        return Report(
            **{name: _field(document, name, str) for name in ("hardware", "device", "size")},
            versions={name: _field(versions, name, str) for name in versions},
            results=[_result(result) for result in results],
        )


def one_line(text: str) -> str:
    """With all that a terminal would obey, or that XML can't hold, spelled out."""
    spelled = r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]"
    return re.sub(spelled, lambda match: ascii(match[0])[1:-1], " ".join(text.split()))


def figure(number: float) -> str:
    """Three digits, and no exponent."""
    return f"{number:.{sum(number < bound for bound in (99.95, 9.995, 0.9995, 0.09995))}f}"


def _result(entry: Document) -> Result:
    timings = [_timing(timing) for timing in _field(entry, "timings", list)]
    if [timing.passes for timing in timings] != [FORWARD, BOTH][: len(timings)]:
        raise ValueError(f"expected the timings of {FORWARD!r} and then {BOTH!r}, got others")
    return Result(
        **{name: _field(entry, name, str) for name in ("kernel", "name", "shape", "dtype", "build", "compared_when")},
        difference=None if entry["difference"] is None else _number(entry, "difference", 0, 1e39),
        timings=timings,
        busy=_field(entry, "busy", bool),
        error=None if entry["error"] is None else _field(entry, "error", str),
    )


def _timing(entry: Document) -> Timing:
    ours, stock = (_number(entry, name, _LEAST_MS, _MOST_MS) for name in ("ours_ms", "stock_ms"))
    return Timing(_field(entry, "passes", str), ours, stock, _field(entry, "stock", str))


def _field(entry: Document, name: str, kind: type[_T]) -> _T:
    value: Any = entry[name]
    if not isinstance(value, kind):
        raise TypeError(f"expected {name!r} as a {kind.__name__}, got {type(value).__name__}")
    return value


def _number(entry: Document, name: str, least: float, most: float) -> float:
    if type(entry[name]) not in (int, float) or not least <= entry[name] <= most:
        raise ValueError(f"expected {name!r} as a number from {least:g} to {most:g}, got {entry[name]!r:.40}")
    return float(entry[name])
