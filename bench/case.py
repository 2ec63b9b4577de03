"""What a suite is made of. Other interpreters import this module, so it needs only the standard library."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

OURS = "hbcore"


@dataclass(frozen=True, eq=False)
class Inputs:
    """A function that makes a data frame, if one is needed, and keyword arguments that JSON can carry."""

    data: Callable[[], Any] | None = None
    arguments: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Job:
    """One program's way to do a case.

    `prepare(data, **arguments)` does what is not timed and returns `(run, figures)`. Only `run()` is timed;
    `figures(result)` gives a dict of numbers or arrays that say how good the result is. `prepare` is a module-level
    Python function, or the text of an R function that returns `list(run, figures)`.
    """

    name: str
    prepare: Callable[..., tuple[Callable[[], Any], Callable[[Any], dict[str, Any]]]] | str
    requires: Sequence[str] = ()  # packages; the first interpreter that has them all is used
    arguments: dict[str, Any] = field(default_factory=dict)  # added to the case's
    inputs: Inputs | None = None  # in place of the case's
    warm_up: bool = True


@dataclass(frozen=True)
class Result:
    seconds: float
    memory: float | None  # peak bytes added by the first timed run
    repeats: int
    figures: dict[str, Any]


@dataclass(frozen=True)
class Target:
    """A bound on the ratio of another job's cost to ours: that of the job named `over`, or else of the fastest."""

    ratio: float
    over: str | None = None
    at_most: bool = False


def by_time(result: Result, ours: Result | None) -> tuple[float, str]:
    """The plain score: the cost is the time, and the figures are shown as they are."""
    return result.seconds, ", ".join(f"{name} {value:.6g}" for name, value in result.figures.items())


@dataclass(frozen=True)
class Case:
    """One problem, and the jobs that solve it. The job named `OURS` comes first."""

    name: str
    inputs: Inputs
    jobs: Sequence[Job]
    targets: Sequence[Target] = ()
    score: Callable[[Result, Result | None], tuple[float, str]] = by_time  # the cost, and words on accuracy
    memory_target: float | None = None  # bytes, for our job
    warm_up: Inputs | None = None  # a small problem for the untimed first call; by default the problem itself
    quick: bool | Sequence[str] = False  # whether quick mode runs it, or the peers with which it does
