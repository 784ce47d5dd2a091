"""What was measured on a whole model, and how it is printed."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field

from ...formats.documents import FORMAT, Document
from ..report import BOTH, BUSY, FORWARD, Report, Result, Timing, figure, one_line
from .jobs import OURS, STOCK, Job

_MOST_TELLING_NOISE = 0.25


@dataclass
class Side:
    tokens: int  # read, or else generated, in one call
    ms: float  # the median
    each_ms: list[float]
    first_ms: float  # with `enable`, and whatever a first call sets up
    peak_gib: float | None

    @property
    def rate(self) -> float:
        return 1e3 * self.tokens / self.ms


@dataclass
class Agreement:
    """Relative differences from stock's result: ours, and stock's own when its input is rounded otherwise."""

    of: str
    difference: float
    noise: float


@dataclass
class Cost:
    name: str
    count: int
    ms: float


@dataclass
class Profile:
    title: str
    ms: float
    count: int
    kinds: dict[str, float]
    top: list[Cost]


@dataclass
class JobResult:
    name: str
    shape: str = ""
    sides: dict[str, Side] = field(default_factory=dict)
    speedup: float | None = None
    rate_limit: float | None = None  # the tokens a second at which generation would only read the weights that it uses
    agreement: Agreement | None = None
    profiles: list[Profile] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # what didn't run on our native kernels, and why
    busy: bool = False
    errors: list[str] = field(default_factory=list)

    def lines(self) -> Iterator[str]:
        gain = f": {figure(self.speedup)}x" if self.speedup else ""
        yield f"  {self.name}" + f", {self.shape}" * bool(self.shape) + gain
        for name in (STOCK, OURS):
            if side := self.sides.get(name):
                peak = f", peak {figure(side.peak_gib)} GiB" if side.peak_gib else ""
                times = f"{figure(side.ms):>6} ms, {figure(side.rate):>6} tokens/s"
                yield f"    {name:5} {times}{peak}, first call {figure(side.first_ms)} ms"
        if self.rate_limit and OURS in self.sides:
            share = self.sides[OURS].rate / self.rate_limit
            yield f"    reading the weights allows {figure(self.rate_limit)} tokens/s; ours is {share:.0%} of that"
        if match := self.agreement:
            doubt = ", so this says little" * (match.noise > _MOST_TELLING_NOISE)
            yield _indented(
                4, f"{match.of}: ours differ by {match.difference:.1e}, rounding by {match.noise:.1e}{doubt}"
            )
        for profile in self.profiles:
            kinds = ", ".join(f"{kind} {figure(ms)}" for kind, ms in profile.kinds.items())
            total = f"{figure(profile.ms)} ms in {profile.count:,} calls"
            yield f"    {profile.title}: {total}" + f": {kinds}" * bool(kinds)
            yield from (f"      {cost.ms:8.2f} ms {cost.count:7,} x {one_line(cost.name):.110}" for cost in profile.top)
        yield from (_indented(4, note) for note in [*self.notes, *[BUSY] * self.busy])
        for error in self.errors:
            yield from _error_lines(error)


@dataclass
class ModelResult:
    name: str
    random_weights: bool = False
    parameters: int = 0
    dtype: str = ""
    hardware: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    jobs: list[JobResult] = field(default_factory=list)
    error: str | None = None

    @property
    def failed(self) -> bool:
        return self.error is not None or any(job.errors for job in self.jobs)

    def lines(self) -> Iterator[str]:
        """The heading, without the jobs."""
        if self.error is not None:
            yield one_line(self.name)
            yield from _error_lines(self.error)
            return
        weights = f"{figure(self.parameters / 1e9)}B {'random ' * self.random_weights}weights in {self.dtype}"
        software = ", ".join(f"{name} {version}" for name, version in self.versions.items())
        yield one_line(f"{self.name}: {weights}; {self.hardware}; {software}")


def to_document(models: list[ModelResult]) -> Document:
    return {"format": FORMAT, "models": [asdict(model) for model in models]}


def to_report(models: list[ModelResult]) -> Report:
    """For the chart: the jobs that have a ratio, or have failed. The times of generation are those of one token."""
    rows = [_charted(model, job) for model in models for job in model.jobs if job.speedup or job.errors]
    first = next((model for model in models if model.error is None), models[0])
    return Report(first.hardware, "", "", first.versions, rows)


def _charted(model: ModelResult, job: JobResult) -> Result:
    kind = Job(job.name)
    shape = job.shape.partition(" (")[0] + ", ms a token" * kind.generates
    row = Result("", f"{model.name}: {job.name}", shape, model.dtype, busy=job.busy, error=next(iter(job.errors), None))
    if job.speedup:
        ours, stock = (side.ms / (side.tokens if kind.generates else 1) for side in (job.sides[OURS], job.sides[STOCK]))
        rival = "transformers" + " and PEFT" * ("lora" in job.name)
        row.timings = [Timing(BOTH if kind.trains else FORWARD, ours, stock, rival)]
    return row


def _error_lines(error: str) -> Iterator[str]:
    first, *others = error.splitlines() or [""]
    yield _indented(4, f"failed: {first}")
    yield from (_indented(6, line) for line in others)


def _indented(indent: int, text: str) -> str:
    return " " * indent + one_line(text)
