"""The posterior of unknown variances, drawn with the states integrated out."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from hbcore._native.statespace.state_space import VarianceSampler
from hbcore._protected import protected
from hbcore._report import Report
from hbcore.distributions import Continuous, HalfStudentT
from hbcore.distributions.priors import TermPrior, as_priors, check_names, sd_or_variance
from hbcore.mcmc import Posterior, Run, Source, Variable
from hbcore.mcmc.source import MakeSampler
from hbcore.statespace.problem import Problem


@protected("priors")
class StateSpacePosterior(Posterior):
    """Holds `sd_<name>` for each unknown and, unless it was declined, `state`."""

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
        if states:
            _check_states(problem)

    def variables(self) -> list[Variable]:
        model, stretch, labels = self.problem.model, self.problem.stretch, self.problem.labels
        axes = slice(0 if labels.many else 1, None)
        shape, names = (stretch.count, stretch.n, stretch.m), (labels.series, labels.index, model.state_names)
        state = Variable("state", shape[axes], names[axes], latent=True)
        sds = [Variable(f"sd_{name}") for name in model.unknowns]
        return [*sds, state] if self.states else sds

    def prepare(self) -> MakeSampler:
        priors = [
            TermPrior(np.ones((1, 1)), np.array([size / 3]), [distribution], key.startswith("var_"))
            for (key, distribution), size in zip(self.priors.items(), np.sqrt(self.problem.units), strict=True)
        ]
        return lambda stream: VarianceSampler(self.problem.likelihood(), priors, self.states, stream)

    def posterior(self, run: Run) -> StateSpacePosterior:
        return StateSpacePosterior(run, self)


def _check_states(problem: Problem) -> None:
    """Refuse states that y leaves diffuse."""
    plausible, trial = problem.given(np.ones(len(problem.units)))
    trial.draw(plausible._start, 1, np.random.default_rng(0))


def _priors(problem: Problem, stated: Mapping[str, Any]) -> dict[str, Any]:
    """One distribution for each unknown, in order."""
    check_names(stated, [f"{kind}_{name}" for name in problem.model.unknowns for kind in ("sd", "var")])
    for key, distribution in stated.items():
        if not isinstance(distribution, Continuous) or distribution.batch_shape or distribution.support()[1] <= 0:
            raise TypeError(
                f"the prior of {key} must be one distribution such as hb.HalfNormal(1), not {distribution!r}"
            )
    priors = {}
    for name, size in zip(problem.model.unknowns, np.sqrt(problem.units), strict=True):
        key = sd_or_variance(stated, f"sd_{name}", f"var_{name}")
        priors[key] = stated.get(key, HalfStudentT(3, 2.5 * size))
    return priors
