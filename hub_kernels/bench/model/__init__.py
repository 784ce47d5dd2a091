"""Times whole language models, stock beside ours. Only the worker process imports torch."""

from collections.abc import Iterator, Sequence
from contextlib import closing, suppress

from ...errors import KernelError
from ..worker import Worker
from .jobs import Job, Options, Source
from .results import JobResult, ModelResult

__all__ = ["Job", "JobResult", "ModelResult", "Options", "Source", "measure_models"]


def measure_models(
    work: Sequence[tuple[Source, Sequence[Job]]], options: Options
) -> Iterator[tuple[ModelResult, JobResult | None]]:
    """Yields each model when it is loaded or has failed to load, and again with each job's result as that ends.

    All run in one process. After a crash or a fault on the GPU, the next job gets a new one.
    """
    with closing(Worker(f"{__name__}.measure")) as worker:
        for index, (source, jobs) in enumerate(work):
            if index:
                with suppress(KernelError):  # The worker is then replaced, which frees the memory as well.
                    worker.call("release")
            try:
                model: ModelResult = worker.call("describe", source, options)
            except KernelError as error:
                yield ModelResult(source.name, error=str(error)), None
                continue
            yield model, None
            for job in jobs:
                try:
                    result: JobResult = worker.call("measure", source, job, options)
                except KernelError as error:
                    result = JobResult(job.name, errors=[str(error)])
                model.jobs.append(result)
                yield model, result
