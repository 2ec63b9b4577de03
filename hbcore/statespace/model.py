"""The linear Gaussian state-space model."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, Unpack

import numpy as np

from hbcore._checks import RngLike, as_flag, as_generator, as_integer, as_real, hint, listing
from hbcore._labels import index_of
from hbcore._native.statespace.state_space import with_unclear_rank
from hbcore._report import Report, Reportable
from hbcore._runtime import require_memory
from hbcore.distributions.base import finite
from hbcore.statespace.alignment import Span, split_inputs
from hbcore.statespace.beliefs import pack
from hbcore.statespace.data import ONE_ARRAY, Labels, read_observations, time_index
from hbcore.statespace.matrices import (
    MOVES,
    Unknown,
    covariances,
    covariances_with_unknowns,
    flags,
    stack,
    stationary_cov,
)
from hbcore.statespace.parts import Part, assemble
from hbcore.statespace.passes import UNCLEAR_RANK
from hbcore.statespace.results import FilterState, Forecast, States

if TYPE_CHECKING:
    from hbcore.mcmc import ChainOptions, Posterior
    from hbcore.statespace.estimation import VarianceFit
    from hbcore.statespace.problem import Problem

_MATRICES = ("transition", "observation", "state_cov", "obs_cov", "state_input", "obs_input")


class StateSpace(Reportable):
    """A hidden state x, seen through observations y, with known inputs u:

        x[t + 1] = transition x[t] + state_input u[t] + N(0, state_cov)
        y[t] = observation x[t] + obs_input u[t] + N(0, obs_cov)

    A matrix that varies has a first axis for t. The initial moments describe the first observed state. States marked
    `stationary` start with their long-run covariance. Those marked `diffuse` start with an infinite one, as do all
    others if there is no `initial_cov`. `indexes` maps a varying matrix's name to the pandas index of its steps.
    """

    def __init__(
        self,
        transition: Any,
        observation: Any,
        state_cov: Any,
        obs_cov: Any,
        initial_mean: Any = 0.0,
        initial_cov: Any = None,
        *,
        diffuse: Any = None,
        stationary: Any = False,
        state_input: Any = None,
        obs_input: Any = None,
        state_names: Sequence[str] | None = None,
        indexes: Mapping[str, Any] | None = None,
    ) -> None:
        m = self.n_states = np.atleast_2d(transition).shape[-2]
        matrices = {
            "transition": stack("transition", transition, m, m),
            "observation": stack("observation", observation, None, m),
        }
        p = self.n_observed = matrices["observation"].shape[1]
        matrices["state_cov"], in_states = covariances_with_unknowns("state_cov", state_cov, m)
        matrices["obs_cov"], in_observations = covariances_with_unknowns("obs_cov", obs_cov, p)
        self.n_inputs = 0
        for name, value, rows in (("state_input", state_input, m), ("obs_input", obs_input, p)):
            if value is not None:
                matrices[name] = stack(name, value, rows, self.n_inputs)
                self.n_inputs = matrices[name].shape[2]
        self._matrices = matrices
        given = (transition, observation, state_cov, obs_cov, state_input, obs_input)
        self._indexes = self._read_indexes(dict(zip(_MATRICES, given, strict=True)), indexes or {})

        self.unknowns = tuple(dict.fromkeys(name for name in in_states + in_observations if name is not None))
        self._owners = np.array([-1 if n is None else self.unknowns.index(n) for n in in_states + in_observations])
        self.state_names = tuple(f"x{i}" for i in range(m)) if state_names is None else tuple(state_names)
        if len(self.state_names) != m:
            raise ValueError(f"state_names has {len(self.state_names)} names, but there are {m} states")

        self._stationary = flags("stationary", stationary, m).copy()
        self._diffuse = None if diffuse is None else flags("diffuse", diffuse, m).copy()
        self._initial_cov = None if initial_cov is None else covariances("initial_cov", initial_cov, m)
        self._start = self._initial_belief(finite("initial_mean", initial_mean))

    def _read_indexes(self, given: Mapping[str, Any], stated: Mapping[str, Any]) -> dict[str, Any]:
        """A number that varies brings its own, if it is a Series."""
        found = {name: index_of(given[name]) for name, each in self._matrices.items() if len(each) > 1}
        for name, index in stated.items():
            if name not in self._matrices or len(index) != len(self._matrices[name]) or not hasattr(index, "nlevels"):
                raise ValueError(f"indexes[{name!r}] must be a pandas index with a label for each step of that matrix")
        return {name: time_index(index) for name, index in {**found, **stated}.items() if index is not None}

    def _initial_belief(self, mean: Any) -> np.ndarray:
        m, stationary, stated = self.n_states, self._stationary, self._initial_cov
        if np.shape(mean) not in ((), (m,)):
            raise ValueError(f"initial_mean must have shape ({m},); got {np.shape(mean)}")
        if stated is not None and len(stated) > 1:
            raise ValueError(f"initial_cov must be one {m} x {m} matrix; got shape {stated.shape}")
        diffuse = ~stationary & (stated is None) if self._diffuse is None else self._diffuse
        if (diffuse & stationary).any():
            raise ValueError("a state cannot start both diffuse and stationary")
        others = ~(diffuse | stationary)
        if stated is None and others.any():
            raise ValueError("give initial_cov for the states that are neither diffuse nor stationary")
        cov = stationary_cov(self._matrices["transition"][0], self._matrices["state_cov"][0], stationary)
        if stated is not None:
            cov += stated[0] * np.outer(others, others)
        return pack(mean + np.zeros(m), cov, np.diag(diffuse))

    @classmethod
    def from_parts(cls, *parts: Part, noise_sd: float | None = None, **options: Any) -> Self:
        """The model of one series as a sum of parts, plus noise. `options` go to the constructor."""
        return cls(**{**assemble(parts, noise_sd), **options})

    def given(self, /, **sds: float) -> Self:
        """The same model with the standard deviations of some unknowns filled in."""
        for name, sd in sds.items():
            if name not in self.unknowns:
                known = listing(self.unknowns) or "none"
                raise ValueError(f"{name!r} is not among this model's unknowns ({known}){hint(name, self.unknowns)}")
            if as_real(name, sd) < 0:
                raise ValueError(f"the standard deviation of {name} must be at least 0, not {sd:g}")
        return type(self)(**self._arguments(sds))

    def _arguments(self, sds: Mapping[str, float]) -> dict[str, Any]:
        """The constructor's, with these unknowns filled in."""
        values = [float(sds[name]) ** 2 if name in sds else Unknown(name) for name in self.unknowns]
        matrices = dict(self._matrices)
        for name, owners in zip(("state_cov", "obs_cov"), np.split(self._owners, [self.n_states]), strict=True):
            if (places := np.flatnonzero(owners >= 0)).size:
                matrix = matrices[name][0].astype(object)
                matrix[places, places] = [values[owner] for owner in owners[places]]
                matrices[name] = matrix.tolist()
        return {
            **matrices,
            "initial_mean": self._start[0],
            "initial_cov": self._initial_cov,
            "diffuse": self._diffuse,
            "stationary": self._stationary,
            "state_names": self.state_names,
            "indexes": self._indexes,
        }

    def start(self, series: int | None = None) -> FilterState:
        """The filter before any observation, ready for `update`; for that many series, if `series` is given."""
        if self.unknowns:
            raise ValueError(
                f"this model has unknown variances ({listing(self.unknowns)}); use fit(y).model, given() or sample(y)"
            )
        if series is None:
            return FilterState(self, 0, self._start[None], np.zeros(1), ONE_ARRAY)
        count = as_integer("series", series, minimum=1)
        require_memory(8 * count * self._start.size, f"{count:,} series", "follow fewer at a time")
        beliefs = np.broadcast_to(self._start, (count, *self._start.shape))
        return FilterState(self, 0, beliefs, np.zeros(count), Labels(True))

    def loglik(self, y: Any, *, inputs: Any = None, many: bool = False) -> Any:
        """The log-likelihood, without storing the states. NaN in y is a missing value."""
        last = self._pass(y, inputs, many)[0]
        if with_unclear_rank(last._beliefs):
            raise ValueError(UNCLEAR_RANK)
        return last._by_series(last._loglik)

    def filter(self, y: Any, *, inputs: Any = None, many: bool = False) -> States:
        """Each state given the observations up to its own step."""
        last, _, moments = self._pass(y, inputs, many, keep=True)
        return States("Filtered states", **moments, last=last)

    def smooth(self, y: Any, *, inputs: Any = None, many: bool = False) -> States:
        """Each state given all the observations."""
        last, _, moments = self._pass(y, inputs, many, keep=True, smooth=True)
        return States("Smoothed states", **moments, last=last)

    def forecast(self, y: Any, steps: int, *, inputs: Any = None, many: bool = False) -> Forecast:
        """The observations after y. `inputs` covers the steps of y and then those of the forecast."""
        values, labels = read_observations(y, self.n_observed, many)
        past, future = split_inputs(inputs, values.shape[1], labels)
        return self.start()._advance(values, past, {}, labels)[0].forecast(steps, inputs=future)

    def draw_states(
        self, y: Any, draws: int = 1000, *, inputs: Any = None, many: bool = False, rng: RngLike = None
    ) -> np.ndarray:
        """Independent draws of the whole path of states given y, shaped (draw, [series,] step, state)."""
        values, labels = read_observations(y, self.n_observed, many)
        stretch, _ = self.start()._stretch(values, inputs, {}, Span(0, values.shape[1], labels, y=values))
        states = stretch.draw(self._start, as_integer("draws", draws, minimum=1), as_generator(rng))
        return states if labels.many else states[:, 0]

    def fit(self, y: Any, method: str = "ml", *, inputs: Any = None, many: bool = False) -> "VarianceFit":
        """Maximise the likelihood of the unknown variances, by quasi-Newton steps ("ml") or by EM ("em")."""
        from hbcore.statespace.estimation import fit

        return fit(self._problem(y, inputs, many), method)

    def sample(
        self,
        y: Any,
        draws: int = 1000,
        *,
        priors: Mapping[str, Any] | None = None,
        states: bool = True,
        inputs: Any = None,
        many: bool = False,
        warmup: int = 200,
        **options: Unpack["ChainOptions"],
    ) -> "Posterior":
        """Draw each unknown's `sd_<name>`, and the path `state`. The options are those of every sampler, as `rng`."""
        from hbcore.mcmc import run_chains
        from hbcore.statespace.sampling import StateSpaceSource

        problem = self._problem(y, inputs, many)
        return run_chains(StateSpaceSource(problem, priors, as_flag("states", states)), draws, warmup, **options)

    def _problem(self, y: Any, inputs: Any, many: bool) -> "Problem":
        from hbcore.statespace.problem import Problem

        values, labels = read_observations(y, self.n_observed, many)
        span = Span(0, values.shape[1], labels, y=values)
        problem = Problem(self, values, labels, self._inputs(inputs, len(values), span))
        problem.check_rank()
        return problem

    def _pass(self, y: Any, inputs: Any, many: bool, **options: Any) -> tuple[FilterState, Any, dict[str, np.ndarray]]:
        values, labels = read_observations(y, self.n_observed, many)
        return self.start()._advance(values, inputs, {}, labels, **options)

    def _inputs(self, inputs: Any, count: int, span: Span) -> np.ndarray | None:
        return span.inputs(inputs, self.n_inputs, count, "state_input" in self._matrices)

    def _window(self, span: Span, replaced: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """The matrices of some steps. A replacement covers just those steps, and the moves into them."""
        start, n = span.start, span.n
        chosen = {
            name: each if len(each) == 1 else span.matrices(name, each, self._indexes.get(name))
            for name, each in self._matrices.items()
            if name not in replaced
        }
        for name, value in replaced.items():
            if name not in self._matrices:
                raise TypeError(f"{name!r} is not one of this model's matrices{hint(name, self._matrices)}")
            _, rows, columns = self._matrices[name].shape
            matrices = covariances(name, value, rows) if name.endswith("cov") else stack(name, value, rows, columns)
            if len(matrices) > 1:
                matrices = span.own_rows(name, matrices, index_of(value), name in MOVES)
            if len(matrices) not in (1, n):
                raise ValueError(f"{name} must be one matrix, or one for each of {n:,} steps; got {len(matrices):,}")
            chosen[name] = matrices[1:] if name in MOVES and start == 0 and len(matrices) > 1 else matrices
        return chosen

    def _report(self) -> Report:
        report = Report().heading("State-space model").line(f"States: {listing(self.state_names)}")
        report.line(f"Observed variables: {self.n_observed}; inputs: {self.n_inputs}")
        return report.line(f"Unknown variances: {listing(self.unknowns) or 'none'}")
