"""The posterior of a stochastic volatility model."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hbcore._checks import RngLike
from hbcore._native.base.rng import Stream
from hbcore._native.volatility.sampler import VolatilitySampler
from hbcore._protected import protected
from hbcore._report import Report
from hbcore._runtime import require_memory
from hbcore.mcmc import Posterior, Run, Source, Variable, run_chains
from hbcore.mcmc.source import Draw, MakeSampler
from hbcore.statespace.volatility.problem import Problem
from hbcore.statespace.volatility.results import Volatility


@protected("priors")
class VolatilityPosterior(Posterior, Volatility):
    """Holds the parameters, the log variances `h`, and `h_next`, that of the day after the last."""

    def __init__(self, run: Run, source: "VolatilitySource") -> None:
        super().__init__(run, source)
        self._problem = source.problem
        self.priors = {name: repr(prior) for name, prior in source.problem.priors.items()}

    def _log_variances(self, tail: float) -> np.ndarray:
        return self._quantiles("h", [0.5, tail, 1 - tail])

    def _tomorrow(self, paths: int, generator: np.random.Generator) -> tuple[dict[str, np.ndarray], np.ndarray]:
        values = {v.name: self[v.name].reshape(-1, *v.shape) for v in self._parameters()}
        count = len(values["mu"])
        which = generator.permutation(max(paths, count))[:paths] % count
        return values | {"h_next": values["h_next"][which]}, which

    def _is_unbounded(self, name: str) -> bool:
        return name == "h"

    def _header(self) -> Report:
        report = Report().heading(self._problem.title).table({"": self.priors, "prior": self.priors.values()})
        return report.line(note) if (note := self._problem.note_on_zeros) else report


@dataclass(frozen=True, eq=False)
class VolatilitySource(Source):
    problem: Problem

    def variables(self) -> list[Variable]:
        problem = self.problem
        beta = [Variable("beta", (len(problem.columns),), [problem.columns])] if problem.columns else []
        h = Variable("h", problem.returns.shape, [problem.labels.index], latent=True)
        return [*map(Variable, problem.names), *beta, Variable("h_next"), h]

    def prepare(self) -> MakeSampler:
        def make(stream: Stream) -> VolatilitySampler:
            n, p = self.problem.design.shape
            require_memory(8 * n * (28 + p), f"Another chain over {n:,} days", "ask for fewer chains")
            return VolatilitySampler(stream, self.problem)

        return make

    @property
    def n_data(self) -> int:
        return len(self.problem.returns)

    def with_data(self, new_data: Any, *, regressors: Any = None) -> "VolatilitySource":
        later = self.problem.followed_by(new_data, regressors)
        later.warn_if_misread(self.n_data)
        return VolatilitySource(later)

    def responses(self) -> list[np.ndarray]:
        return [self.problem.returns]

    def start_at(self, sampler: Any, draw: Draw) -> None:
        values = np.array([draw[name] for name in self.problem.names])
        sampler.start_at(values, draw.get("beta", np.empty(0)), draw["h"])

    def posterior(self, run: Run) -> VolatilityPosterior:
        return VolatilityPosterior(run, self)


def sample(draws: int, warmup: int, options: dict[str, Any], problem: Problem, rng: RngLike) -> VolatilityPosterior:
    return run_chains(
        VolatilitySource(replace(problem, stated=problem.priors)), draws, warmup, **{**options, "rng": rng}
    )
