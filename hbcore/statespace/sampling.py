"""The posterior of the unknowns, drawn with the states integrated out."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from hbcore._native.statespace.state_space import ParameterSampler
from hbcore._protected import protected
from hbcore._report import Report
from hbcore.distributions import Continuous, HalfStudentT, StudentT
from hbcore.distributions.priors import TermPrior, as_priors, check_names, sd_or_variance
from hbcore.mcmc import Posterior, Run, Source, Variable
from hbcore.mcmc.source import Draw, MakeSampler
from hbcore.statespace.joint import Surface
from hbcore.statespace.problem import Problem


@protected("priors")
class StateSpacePosterior(Posterior):
    """Holds `sd_<name>` for each unknown variance, each coefficient and, unless it was declined, `state`."""

    def __init__(self, run: Run, source: "StateSpaceSource") -> None:
        super().__init__(run, source)
        self.priors = {key: repr(distribution) for key, distribution in source.priors.items()}

    def _header(self) -> Report:
        return (
            Report().heading("Posterior of a state-space model").table({"": self.priors, "prior": self.priors.values()})
        )


class StateSpaceSource(Source):
    def __init__(self, problem: Problem, priors: Mapping[str, Any] | None, states: bool) -> None:
        self.problem = problem
        self.priors = _priors(problem, as_priors(priors))
        self.states = states
        if states:  # refuse any that y leaves diffuse
            plausible, trial = problem.given(*self._plausible())
            trial.draw(plausible._start, 1, np.random.default_rng(0))

    def variables(self) -> list[Variable]:
        model, stretch, labels = self.problem.model, self.problem.stretch, self.problem.labels
        axes = slice(0 if labels.many else 1, None)
        shape, names = (stretch.count, stretch.n, stretch.m), (labels.series, labels.index, model.state_names)
        state = Variable("state", shape[axes], names[axes], latent=True)
        parameters = list(map(Variable, self.problem.names))
        return [*parameters, state] if self.states else parameters

    def _start(self, sds: Iterable[float], coefficients: np.ndarray) -> tuple[list[TermPrior], np.ndarray]:
        pairs = zip(self.priors.items(), sds, strict=False)
        priors = [
            TermPrior(np.ones((1, 1)), np.array([sd]), [prior], key.startswith("var_")) for (key, prior), sd in pairs
        ]
        return priors, coefficients

    def _plausible(self) -> tuple[np.ndarray, np.ndarray]:
        """Variances, in their units, and coefficients at which the model is valid and the priors are not zero."""
        problem, priors = self.problem, [self.priors[name] for name in self.problem.model.coefficients]
        if not priors:
            return np.full(len(problem.units), 1 / 9), np.empty(0)
        surface = Surface(problem)
        limits = np.array([prior.ppf([0.01, 0.99]) for prior in priors]).T / problem.coefficients.units
        for x in surface.starts():
            x[-len(priors) :] = np.clip(x[-len(priors) :], *limits)
            if surface(x) > -np.inf:
                return surface.values(x)
        raise ValueError("the priors of the coefficients lie where the model is not valid, as beyond stationarity")

    def prepare(self) -> MakeSampler:
        problem, (variances, coefficients) = self.problem, self._plausible()
        start = self._start(np.sqrt(variances * problem.units), coefficients)
        priors = [self.priors[name] for name in problem.model.coefficients]
        units = 2 ** np.log2(problem.coefficients.units).round()  # so that new data seldom change the coordinates
        return lambda stream: ParameterSampler(problem.likelihood(), start, priors, units, self.states, stream)

    @property
    def n_data(self) -> int:
        return int(self.problem.seen.sum())

    def with_data(self, new_data: Any, *, inputs: Any = None) -> "StateSpaceSource":
        return StateSpaceSource(self.problem.followed_by(new_data, inputs), self.priors, self.states)

    def responses(self) -> list[np.ndarray]:
        return [self.problem.y[0]]

    def start_at(self, sampler: Any, draw: Draw) -> None:
        sds, coefficients = np.split(np.array([draw[name] for name in self.problem.names]), [len(self.problem.units)])
        sampler.start_at(*self._start(sds, coefficients))

    def posterior(self, run: Run) -> StateSpacePosterior:
        return StateSpacePosterior(run, self)


def _priors(problem: Problem, stated: Mapping[str, Any]) -> dict[str, Any]:
    """One distribution for each unknown, in order."""
    model, own = problem.model, problem.coefficients
    check_names(stated, [*(f"{kind}_{name}" for name in model.unknowns for kind in ("sd", "var")), *model.coefficients])
    for key, prior in stated.items():
        if (
            not isinstance(prior, Continuous)
            or prior.batch_shape
            or (prior.support()[1] <= 0 and key not in model.coefficients)
        ):
            raise TypeError(f"the prior of {key} must be one distribution such as hb.HalfNormal(1), not {prior!r}")
    priors = {}
    for name, size in zip(model.unknowns, np.sqrt(problem.units), strict=True):
        key = sd_or_variance(stated, f"sd_{name}", f"var_{name}")
        priors[key] = stated.get(key, HalfStudentT(3, 2.5 * size))
    for name, unit in zip(model.coefficients, own.units, strict=True):
        priors[name] = stated.get(name, StudentT(3, 0, 5 * unit))
    return priors
