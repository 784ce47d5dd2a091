"""Draws a report of `hub-kernels bench` as an SVG chart of speed-ups."""

import math
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from .report import BOTH, FORWARD, Report, Result, figure, one_line

_WIDTH, _MARGIN, _TOP, _ROW, _BAR = 880, 24, 104, 58, 15
_LEFT, _RIGHT = 372, 664  # of the bars
_OURS, _STOCK = 780, _WIDTH - _MARGIN  # the right edges of the columns of times
_SERIES = {FORWARD: "forward", BOTH: "both"}
# The chart has a background of its own, so it stays legible on a page whose theme is not the system's.
_STYLE = """
svg { font: 12px system-ui, -apple-system, "Segoe UI", Helvetica, Arial, sans-serif; }
text { fill: #1f2328; font-variant-numeric: tabular-nums; }
.title { font-size: 18px; font-weight: 600; } .name { font-size: 14px; font-weight: 600; } .gain { font-weight: 600; }
.note { fill: #59636e; } .paper { fill: #ffffff; stroke: #d1d9e0; } .grid { stroke: #e6eaef; } .par { stroke: #59636e; }
.forward { fill: #0969da; } .both { fill: #d97706; }
@media (prefers-color-scheme: dark) {
  text { fill: #f0f6fc; }
  .note { fill: #9198a1; } .paper { fill: #0d1117; stroke: #3d444d; }
  .grid { stroke: #232a33; } .par { stroke: #9198a1; } .forward { fill: #4493f8; } .both { fill: #f0a03c; }
}
"""


class _Axis:
    """Logarithmic, so that twice as fast and half as fast are equally far from the stock side, at 1."""

    def __init__(self, speedups: list[float]) -> None:
        self.low, self.high = math.log2(min([1, *speedups])), math.log2(max([2, *speedups]))

    def x(self, speedup: float) -> float:
        return _LEFT + (_RIGHT - _LEFT) * (math.log2(speedup) - self.low) / (self.high - self.low)

    def ticks(self) -> list[float]:
        step = math.ceil((self.high - self.low) / 7)
        return [2.0**power for power in range(math.ceil(self.low), math.floor(self.high) + 1) if power % step == 0]


def draw(report: Report) -> bytes:
    sound = [result for result in report.results if result.error is None]
    axis = _Axis([timing.speedup for result in sound for timing in result.timings])
    bottom = _TOP + _ROW * len(report.results)
    height = bottom + 60
    size = {"width": str(_WIDTH), "height": str(height), "viewBox": f"0 0 {_WIDTH} {height}"}
    svg = Element("svg", size, xmlns="http://www.w3.org/2000/svg", role="img")
    title = f"Speed-up over stock on {report.hardware}"
    _add(svg, "title").text = one_line(title)
    _add(svg, "style").text = _STYLE
    _add(svg, "rect", "paper", x=0.5, y=0.5, width=_WIDTH - 1, height=height - 1, rx=8)
    _text(svg, "title", _MARGIN, 40, title, most=76)
    _text(svg, "note", _MARGIN, 61, report.software, most=120)

    for passes, x in zip(_SERIES, (_LEFT, _LEFT + 90), strict=True):
        _add(svg, "rect", _SERIES[passes], x=x, y=_TOP - 21, width=11, height=11, rx=2)
        _text(svg, "", x + 17, _TOP - 11, passes)
    _text(svg, "note", _OURS, _TOP - 11, "ours, ms", "end")
    _text(svg, "note", _STOCK, _TOP - 11, "stock, ms", "end")
    for tick in axis.ticks():
        _add(svg, "line", "grid", x1=axis.x(tick), x2=axis.x(tick), y1=_TOP, y2=bottom)
        _text(svg, "note", axis.x(tick), bottom + 17, f"{tick:g}\N{MULTIPLICATION SIGN}", "middle")
    for index, result in enumerate(report.results):
        _row(svg, result, axis, _TOP + _ROW * index)
    _add(svg, "line", "par", x1=axis.x(1), x2=axis.x(1), y1=_TOP, y2=bottom)

    note = "Median times on random inputs. On this log scale, bars to the right are gains."
    note += " The machine was busy." * any(result.busy for result in sound)
    _text(svg, "note", _MARGIN, height - 18, note, most=120)
    ElementTree.indent(svg)
    return ElementTree.tostring(svg, encoding="unicode").encode() + b"\n"


def _row(svg: Element, result: Result, axis: _Axis, top: int) -> None:
    middle = top + _ROW / 2
    _add(svg, "line", "grid", x1=_MARGIN, x2=_STOCK, y1=top, y2=top)
    _text(svg, "name", _MARGIN, middle - 10, result.name, most=36)
    dtype = result.dtype.replace("bfloat", "bf").replace("float", "fp")
    _text(svg, "note", _MARGIN, middle + 6, ", ".join(filter(None, (result.shape, dtype))))
    if result.error is not None:
        _text(svg, "note", axis.x(1) + 8, middle + 4, f"failed: {result.error}", most=int((_STOCK - axis.x(1)) / 7))
        return
    _text(svg, "note", _MARGIN, middle + 21, "against " + " / ".join({one.stock: 0 for one in result.timings}))
    for index, timing in enumerate(result.timings):
        y = middle + (_BAR + 3) * (index - len(result.timings) / 2) + 1.5
        left, right = sorted((axis.x(1), axis.x(timing.speedup)))
        _add(svg, "rect", _SERIES[timing.passes], x=left, y=y, width=max(right - left, 1), height=_BAR, rx=1.5)
        _text(svg, "gain", right + 6, y + 12, f"{figure(timing.speedup)}\N{MULTIPLICATION SIGN}")
        _text(svg, "", _OURS, y + 12, figure(timing.ours_ms), "end")
        _text(svg, "", _STOCK, y + 12, figure(timing.stock_ms), "end")


def _add(svg: Element, tag: str, style: str = "", **numbers: float) -> Element:
    attributes = {name: f"{round(number, 1):g}" for name, number in numbers.items()}
    return ElementTree.SubElement(svg, tag, ({"class": style} if style else {}) | attributes)


def _text(svg: Element, style: str, x: float, y: float, text: str, anchor: str = "start", most: int = 54) -> None:
    element, text = _add(svg, "text", style, x=x, y=y), one_line(text)
    element.text = text if len(text) <= most else text[: most - 1] + "\N{HORIZONTAL ELLIPSIS}"
    if anchor != "start":
        element.set("text-anchor", anchor)
