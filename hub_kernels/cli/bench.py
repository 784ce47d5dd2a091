"""`hub-kernels bench`."""

from contextlib import closing
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from ..bench.model import Job, Options, Source, measure_models, results
from ..bench.model.jobs import JOB_NAMES, USUAL_JOBS
from ..bench.plot import draw
from ..bench.report import BUSY, Report, Result, figure, one_line, read_report, to_document
from ..bench.worker import Worker
from ..build import workspace
from ..errors import KernelError, announce
from .common import Device, Dtype, Json, print_json


class Size(StrEnum):
    small = "small"
    large = "large"


def bench(
    kernels: Annotated[list[str] | None, typer.Argument(help="By default all that are shipped.")] = None,
    model: Annotated[
        str | None, typer.Option(help="Time a whole model: a Hub id, a folder, or a config.json for random weights.")
    ] = None,
    jobs: Annotated[
        list[str] | None, typer.Option("--job", help=f"With --model: {', '.join(JOB_NAMES)}. May be repeated.")
    ] = None,
    dtype: Annotated[Dtype | None, typer.Option(help="With --model: by default bfloat16.")] = None,
    device: Device = None,
    size: Annotated[Size | None, typer.Option(help="By default large on a GPU of 16 GB or more, else small.")] = None,
    plot: Annotated[Path | None, typer.Option(metavar="FILE.svg", help="Also draw a chart.")] = None,
    saved: Annotated[
        Path | None, typer.Option("--from", metavar="FILE.json", help="Show what --json saved, and measure nothing.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Time our kernels beside stock code on this machine, and check that the two agree."""
    if model is not None:
        if kernels or plot or saved:
            raise KernelError("--model times a whole model; leave out the names of kernels, --plot and --from")
        options = Options(device, size and size.value, (dtype or Dtype.bfloat16).value)
        return _bench_model(Source(model), [Job.parse(job) for job in jobs or USUAL_JOBS], options, as_json)
    if jobs or dtype:
        raise KernelError("--job and --dtype are for a whole model; add --model")
    if plot is not None and plot.suffix.lower() != ".svg":
        raise KernelError(f"expected --plot to name an .svg file, got {str(plot)!r}")
    if plot is not None and (plot.is_dir() or not plot.parent.is_dir()):
        raise KernelError(f"expected --plot to name a file in a folder that exists, got {str(plot)!r}")
    if saved is not None and (device or size):
        raise KernelError("--from measures nothing; leave out --device and --size")

    if saved is None:
        report = _measure(_chosen(kernels, list(workspace.members())), device, size)
    else:
        report = read_report(saved)
        chosen = _chosen(kernels, [result.kernel for result in report.results])
        report.results = [result for result in report.results if result.kernel in chosen]
    if as_json:
        print_json(to_document(report))
    else:
        _show(report)
    if plot is not None:
        plot.write_bytes(draw(report))
    if any(result.error is not None for result in report.results):
        raise typer.Exit(1)


def _bench_model(source: Source, jobs: list[Job], options: Options, as_json: bool) -> None:
    announce(one_line(f"loading {source.name}"))
    for model, job in measure_models([(source, jobs)], options):
        if model.error is not None:
            raise KernelError("\n".join(map(one_line, model.error.splitlines())))
        if not as_json:
            print(*(job or model).lines(), sep="\n", flush=True)
        if len(model.jobs) < len(jobs):
            announce(f"[{len(model.jobs) + 1}/{len(jobs)}] timing {jobs[len(model.jobs)].name}")
    if as_json:
        print_json(results.to_document([model]))
    if model.failed:
        raise typer.Exit(1)


def _chosen(kernels: list[str] | None, known: list[str]) -> list[str]:
    for name in kernels or ():
        if name not in known:
            raise KernelError(f"expected kernels among {list(dict.fromkeys(known))}, got {name!r}")
    return kernels or known


def _measure(kernels: list[str], device: str | None, size: Size | None) -> Report:
    with closing(Worker("hub_kernels.bench.measure")) as worker:
        report: Report = worker.call("plan", kernels, device, size and size.value)
        for index, result in enumerate(report.results):
            announce(f"[{index + 1}/{len(report.results)}] timing {result.name}")
            try:
                report.results[index] = worker.call("measure", result.name, report.device, report.size)
            except KernelError as error:
                result.error = str(error)
    return report


def _show(report: Report) -> None:
    print(one_line(f"{report.hardware}; {report.software}"))
    for result in report.results:
        print(f"\n{_heading(result)}")
        for timing in result.timings:
            times = f"ours {figure(timing.ours_ms):>6} ms, stock {figure(timing.stock_ms):>6} ms"
            print(f"  {timing.passes:13} {figure(timing.speedup):>6}x  {times} ({one_line(timing.stock)})")
        if result.error is not None:
            print("  failed:", "\n    ".join(map(one_line, result.error.splitlines())))
        elif result.difference is not None:
            when = f" when {one_line(result.compared_when)}" * bool(result.compared_when)
            print(f"  the two agree{when}: the relative difference is {result.difference:.1e}")
    if any(result.busy for result in report.results):
        print(f"\n{BUSY}")


def _heading(result: Result) -> str:
    return one_line(f"{result.name} ({result.kernel})" + f": {result.shape}, {result.dtype}" * bool(result.shape))
