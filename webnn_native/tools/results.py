"""The form of saved results. What format version 1 lacks has a default, so both versions are read into these."""

from dataclasses import dataclass, field
from typing import Annotated, Literal, TypeAlias

from msgspec import Meta

MAX_ROWS = 1000  # Of a table of results: models, precisions and backends multiplied. And of a cluster's workers.

Seconds: TypeAlias = Annotated[float, Meta(ge=0, le=1e9)]
Positive: TypeAlias = Annotated[float, Meta(ge=1e-12, le=1e15)]
Share: TypeAlias = Annotated[float, Meta(ge=0, le=1)]
Count: TypeAlias = Annotated[int, Meta(ge=0, le=2**62)]
Error: TypeAlias = float  # It may be infinite, or not a number.
Name: TypeAlias = Annotated[str, Meta(max_length=1000)]

_ROWS = Meta(max_length=MAX_ROWS)


@dataclass(frozen=True)
class Machine:
    system: Name
    processor: Name
    cores: Count | None
    python: Name
    packages: dict[Name, Name]

    def __str__(self) -> str:
        return f"{self.processor}, {self.cores} cores, {self.system.partition('-')[0]}"


@dataclass(frozen=True)
class Input:
    shape: list[Count | Name | None] | None
    data_type: Name


@dataclass(frozen=True, kw_only=True)
class ModelRecord:
    """`original` names the model whose answers this one's accuracy is measured against, which may be itself."""

    name: Name
    original: Name
    hash: Name | None = None
    bytes: Count | None = None
    inputs: dict[str, Input] = field(default_factory=dict)
    inputs_hash: Name | None = None
    inputs_made_up: bool = False


@dataclass(frozen=True)
class Estimate:
    seconds: Positive
    low: Positive
    high: Positive


@dataclass(frozen=True)
class Cost:
    """The time of a run with the machine's other work kept out, and the yardsticks that were timed in turns with it.

    A `cold` run finds nothing in the processor's caches, and a `warm` one follows another. `mix` is about how much of
    the run is like each yardstick.
    """

    cold: Estimate
    warm: Estimate
    clock: Literal["processor", "wall"]
    yardsticks: dict[str, Positive]
    mix: dict[str, Share]


@dataclass(frozen=True)
class OffDevice:
    """The operators of one kind that ran elsewhere for one reason, with the first few labels."""

    op: str
    count: Count
    reason: str
    labels: list[str]


@dataclass(frozen=True)
class BenchResult:
    """One model at one precision, on one backend and device. If it could not run, `failure` says why.

    Times are in seconds and memory in bytes. docs/benchmarks-in-ci.md describes each field.
    """

    backend: Name
    device: Name | None
    build: Seconds | None = None
    first_run: Seconds | None = None
    median: Positive | None = None
    p95: Positive | None = None
    runs: Count | None = None
    peak_memory: Count | None = None
    fallback_share: Share | None = None
    error: Error | None = None
    failure: str | None = None
    model: Name = ""
    precision: Name = ""
    median_interval: tuple[Positive, Positive] | None = None
    p90: Positive | None = None
    p99: Positive | None = None
    speed: Positive | None = None
    batch: Count | None = None
    throughput: Positive | None = None
    cold_start: Seconds | None = None
    warm_start: Seconds | None = None
    on_device: Share | None = None
    off_device: list[OffDevice] | None = None
    accuracy: Error | None = None
    figures: dict[str, dict[str, Error]] | None = None
    random_outputs: list[str] | None = None
    within_tolerance: bool | None = None
    fault: str | None = None
    prompt_tokens: Count | None = None
    first_token: Positive | None = None
    tokens_per_second: Positive | None = None
    was_busy: bool | None = None
    costs: dict[Literal["run", "first token", "token"], Cost] | None = None


@dataclass(frozen=True, kw_only=True)
class Result:
    format_version: Count
    machine: Machine
    worker: Name | None = None  # Its name, if this is one worker's part of a cluster's result.


@dataclass(frozen=True, kw_only=True)
class OfModel(Result):
    """The keys that describe the first model. Format version 1 has no others."""

    model: Name | None = None
    inputs: dict[str, Input] = field(default_factory=dict)
    inputs_made_up: bool = False
    precision: Name | None = None
    models: Annotated[list[ModelRecord], _ROWS] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Bench(OfModel):
    results: Annotated[list[BenchResult], _ROWS]
    baselines: Annotated[list[BenchResult], _ROWS] = field(default_factory=list)
    stock: BenchResult | None = None
    threads: Count | None = None
    skip_padding: bool = False
    suite: Count | None = None


@dataclass(frozen=True)
class Divergence:
    op: str | None
    label: str | None
    cause: str
    details: list[str]


@dataclass(frozen=True)
class ParityRow:
    backend: Name
    device: Name | None
    status: Literal["ok", "mismatch", "failed", "skipped"]
    largest_error: Error | None = None
    note: str = ""
    mismatch: Divergence | None = None
    accuracy: Error | None = None
    off_device: list[OffDevice] | None = None


@dataclass(frozen=True, kw_only=True)
class Parity(OfModel):
    results: Annotated[list[ParityRow], _ROWS]


@dataclass(frozen=True)
class Case:
    op: Name
    data_type: Name
    status: Name
    detail: str | None = None


@dataclass(frozen=True)
class Network:
    name: Name
    status: Name
    detail: str | None = None


@dataclass(frozen=True)
class SuiteRow:
    backend: Name
    device: Name | None
    cases: list[Case]
    failure: str | None = None
    networks: list[Network] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class ParitySuite(Result):
    results: Annotated[list[SuiteRow], Meta(max_length=32)]
    operators: list[Name] = field(default_factory=list)
    precision: Name | None = None


@dataclass(frozen=True)
class TimedOperator:
    label: str
    op: str
    seconds: Seconds


@dataclass(frozen=True, kw_only=True)
class Profile(OfModel):
    backend: Name
    device: Name | None
    run: Positive
    rows: list[TimedOperator]


@dataclass(frozen=True)
class Trial:
    backend: Name
    precision: Name
    speedup: Positive | None = None
    error: Error | None = None
    outcome: str = ""


@dataclass(frozen=True, kw_only=True)
class Optimize(Result):
    backend: Name
    speedup: Positive
    error: Error
    trials: Annotated[list[Trial], _ROWS]


@dataclass(frozen=True)
class Outlook:
    backend: Name
    device: Name | None
    counts: dict[str, Count]
    note: str = ""


@dataclass(frozen=True, kw_only=True)
class Inspect(OfModel):
    operators: dict[str, Count]
    obstacle: str | None
    backends: Annotated[list[Outlook], _ROWS]


@dataclass(frozen=True)
class Availability:
    name: Name
    devices: list[Name]
    reason: str | None


@dataclass(frozen=True, kw_only=True)
class Info(Result):
    backends: Annotated[list[Availability], _ROWS]
