"""Unknown variances: maximum likelihood, EM and MCMC, all with the states integrated out."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from hbcore._checks import as_choice, hint, listing
from hbcore._fits import LikelihoodFit
from hbcore._native.state_space import Likelihood, VarianceSampler
from hbcore._report import Report, format_number
from hbcore._runtime import ConvergenceWarning, single_blas_thread, warn
from hbcore.distributions import Continuous, HalfStudentT
from hbcore.distributions.covariance_prior import TermPrior
from hbcore.mcmc import Posterior, Run, Source, Variable
from hbcore.mcmc.source import MakeSampler
from hbcore.statespace.data import Labels, read_inputs
from hbcore.statespace.matrices import stationary_cov
from hbcore.statespace.passes import Stretch, call_kernels

if TYPE_CHECKING:
    import pandas as pd

    from hbcore.statespace.model import StateSpace

_TOLERANCE = 1e-4  # of the log-likelihood's slope in a log variance, for a hundred observations
_MOST_EM_CYCLES = 1000
_NEGLIGIBLE = 1e-20  # a variance, beside its plausible size


@dataclass(frozen=True, eq=False, repr=False)
class VarianceFit(LikelihoodFit):
    """The estimated `sd` of each unknown, and the `model` with those values filled in.

    `n_obs` counts the observed values. `n_parameters` counts the unknowns and each series' diffuse initial states.
    """

    model: "StateSpace"
    sd: "pd.Series"
    loglik: float
    n_obs: int
    n_parameters: int
    converged: bool
    method: str

    def _report(self) -> Report:
        report = Report().heading(f"State-space model fitted by {self.method.upper()}")
        report.table({"": self.sd.index, "sd": self.sd, "variance": self.sd**2})
        return report.line(
            f"Log-likelihood {format_number(self.loglik, digits=7)}" + "; NOT converged" * (not self.converged)
        )


class StateSpacePosterior(Posterior):
    """Holds `sd_<name>` for each unknown and, unless it was declined, `state`."""

    def __init__(self, run: Run, source: "StateSpaceSource") -> None:
        super().__init__(run, source)
        self.priors = {key: repr(law) for key, law in source.priors.items()}

    def _header(self) -> Report:
        return (
            Report().heading("Posterior of a state-space model").table({"": self.priors, "prior": self.priors.values()})
        )


class Problem:
    """A model with unknowns, and its data. Variances are measured in `units`, their plausible sizes."""

    def __init__(self, model: "StateSpace", y: np.ndarray, labels: Labels, inputs: Any) -> None:
        if not model.unknowns:
            raise ValueError("this model has no unknown variances; mark one with hb.statespace.Unknown(name)")
        self.model, self.labels = model, labels
        count, n, _ = y.shape
        matrices = model._window(0, n, {})
        inputs = read_inputs(inputs, model.n_inputs, count, n, labels.index)
        self.y, self.inputs = y.copy(), None if inputs is None else inputs.copy()  # a posterior outlives the call
        self.stretch = Stretch(matrices, self.y, self.inputs)
        self.owned = model._owners == np.arange(len(model.unknowns))[:, None]  # by unknown and diagonal place
        in_states, in_observations = np.split(self.owned, [model.n_states], axis=1)
        self.shares = np.array(
            [stationary_cov(matrices["transition"][0], np.diag(1.0 * own), model._stationary) for own in in_states]
        )
        self.seen = np.count_nonzero(~np.isnan(y), axis=(0, 1))
        at_start = np.linalg.matrix_rank(self.shares, hermitian=True)
        self.n_disturbances = count * ((n - 1) * in_states.sum(axis=1) + at_start) + in_observations @ self.seen
        self.units = self.owned @ self._plausible_variances() / self.owned.sum(axis=1)

    def _plausible_variances(self) -> np.ndarray:
        """For each diagonal place, one that would explain the changes between successive observations."""
        observed = np.ones(self.stretch.p)
        for i, values in enumerate(self.stretch.y.transpose(2, 0, 1)):
            series, _ = np.nonzero(present := ~np.isnan(values))
            changes = np.diff(values[present])[np.diff(series) == 0]
            observed[i] = np.mean(changes**2) if changes.any() else 1.0
        reach = (np.mean(self.stretch.matrices["observation"] ** 2, axis=0) / observed[:, None]).max(axis=0)
        return np.concatenate([1 / np.where(reach > 0, reach, 1 / observed.mean()), observed])

    def _likelihood(self) -> Likelihood:
        own: dict[str, Any] = {name: self.stretch.matrices[name].copy() for name in ("state_cov", "obs_cov")}
        return Likelihood(self.stretch.batch(**own)[1], self.model._start, self.model._owners, self.shares)

    def _given(self, variances: np.ndarray) -> tuple["StateSpace", Stretch]:
        model = self.model.given(**dict(zip(self.model.unknowns, np.sqrt(variances * self.units), strict=True)))
        return model, self.stretch.replace(model._window(0, self.stretch.n, {}))

    def fit(self, method: str) -> VarianceFit:
        import pandas as pd

        climb = self._em if as_choice("method", method, ["ml", "em"]) == "em" else self._quasi_newton
        k, diffuse = len(self.units), self.stretch.count * np.count_nonzero(self.model._start[-self.stretch.m :])
        if self.seen.sum() < k + diffuse or not self.n_disturbances.all():
            raise ValueError(
                f"{self.seen.sum():,} observations cannot determine {listing(self.model.unknowns)} "
                f"as well as {diffuse:,} diffuse states; use sample(), or fix some variances with given()"
            )
        self._target, self._tolerance = self._likelihood(), _TOLERANCE * max(np.sqrt(self.seen.sum()) / 10, 1)
        # The likelihood can have several peaks, which differ in the part that explains most.
        starts = [np.full(k, 1 / k), *(np.eye(k)[: 8 * (k > 1)] / 2 + 1e-3)]
        with single_blas_thread():
            variances = self._settle(max(map(climb, starts), key=lambda peak: self._score(peak)[0]))
        if (variances < 1e3 * _NEGLIGIBLE).all() and not self._is_regular(0 * variances):
            raise ValueError("the model fits y exactly, so the likelihood grows without bound as the variances shrink")
        converged = self._at_peak(variances, self._score(variances)[1], self._tolerance * 10)
        if not converged:
            warn(f"The variances did not converge under method={method!r}; try the other.", ConvergenceWarning)
        model, stretch = self._given(variances)
        sd = pd.Series(np.sqrt(variances * self.units), self.model.unknowns, name="sd")
        loglik = float(stretch.run(model._start)[0].sum())
        return VarianceFit(model, sd, loglik, int(self.seen.sum()), int(k + diffuse), converged, method)

    def _score(self, variances: np.ndarray) -> tuple[float, np.ndarray]:
        call = partial(self._target.score, variances * self.units)
        ((value, gradient),) = call_kernels([call], [self._target], 2 * self.stretch.work)
        return (value, gradient * self.units) if np.isfinite(value + gradient.sum()) else (-np.inf, 0 * self.units)

    @staticmethod
    def _at_peak(variances: np.ndarray, gradient: np.ndarray, tolerance: float) -> bool:
        """No slope in any log variance, and nothing to gain from raising one that is zero or nearly so."""
        return bool(
            np.all((np.abs(variances * gradient) < tolerance) & (gradient * 1e-6 * variances.max() < tolerance))
        )

    def _settle(self, variances: np.ndarray) -> np.ndarray:
        """Set to zero the variances that are best there, which neither method reaches in finitely many steps."""
        value = self._score(variances)[0]
        for kept in ~np.eye(len(variances), dtype=bool):
            if (at_zero := self._score(variances * kept)[0]) >= value - 1e-13 * abs(value) and self._is_regular(
                variances * kept
            ):
                variances, value = variances * kept, at_zero
        return variances

    def _is_regular(self, variances: np.ndarray) -> bool:
        """Some noise must remain: an observation with no variance has no density to compare."""
        return bool(variances.any() or any(self.stretch.matrices[name].any() for name in ("state_cov", "obs_cov")))

    def _quasi_newton(self, variances: np.ndarray) -> np.ndarray:
        """In logarithms to find the sizes; then in standard deviations, where zero is an ordinary point."""
        from scipy.optimize import minimize

        def in_logs(x: np.ndarray) -> tuple[float, np.ndarray]:
            value, gradient = self._score(np.exp(x))
            return -value / size, -gradient * np.exp(x) / size

        def in_sds(x: np.ndarray, scale: np.ndarray) -> tuple[float, np.ndarray]:
            value, gradient = self._score(scale * x**2)
            return -value, -2 * gradient * scale * x

        size, search = self.seen.sum(), partial(minimize, jac=True, method="L-BFGS-B")
        bounds = [(np.log(_NEGLIGIBLE), 50)] * len(variances)
        variances = np.exp(search(in_logs, np.log(variances), bounds=bounds, options={"gtol": 1e-3}).x)
        for _ in range(4 * (variances.max() > 1e3 * _NEGLIGIBLE)):
            options = {"gtol": self._tolerance / 100, "ftol": 1e-15, "maxfun": 200}
            variances = variances * search(in_sds, np.ones(len(variances)), variances, options=options).x ** 2
            gradient = self._score(variances)[1]
            if self._at_peak(variances, gradient, self._tolerance):
                break
            variances = np.maximum(variances, np.where(gradient > 0, 1e-6, _NEGLIGIBLE) * variances.max())
        return variances

    def _em(self, variances: np.ndarray) -> np.ndarray:
        """Each variance becomes its disturbances' mean square given the data, with the extrapolation of Varadhan and
        Roland (2008) wherever that raises the likelihood.
        """

        def step(x: np.ndarray) -> tuple[float, bool, np.ndarray]:
            value, gradient = self._score(np.exp(x))
            ratio = 1 + 2 * np.exp(x) * gradient / self.n_disturbances  # by Fisher's identity
            after = np.maximum(x + np.log(np.maximum(ratio, 1e-8)), np.log(_NEGLIGIBLE))
            return value, self._at_peak(np.exp(x), gradient, self._tolerance / 10) or (after == x).all(), after

        x, longest = np.log(variances), [4.0, 4.0]
        for cycle in range(1, _MOST_EM_CYCLES):
            if cycle % 10 == 0:  # EM creeps towards zero for ever, and cannot leave it
                trial = self._settle(np.exp(x))
                x = np.where((trial == 0) & (self._score(trial)[1] < 0), np.log(_NEGLIGIBLE), x)
                x = np.where((x < np.log(10 * _NEGLIGIBLE)) & (self._score(np.exp(x))[1] > 0), x.max() - 7, x)
            _, done, once = step(x)
            if done:
                break
            value, _, twice = step(once)
            change, bend = once - x, twice - 2 * once + x
            # Every other cycle each variance has a length of its own, because a small one moves far more slowly.
            own = cycle % 2
            size = np.abs if own else np.linalg.norm
            length = np.clip(size(change) / (size(bend) + 1e-300), 1, longest[own])
            leap_value, _, leap = step(x + np.clip(2 * length * change + length**2 * bend, -3, 3))
            if leap_value >= value:
                x, longest[own] = leap, min(4 * longest[own], 1e12)
            else:
                x, longest[own] = twice, max(length.max() / 4, 4)
        return np.exp(x)

    def check_states(self) -> None:
        """Refuse states that y leaves diffuse."""
        plausible, trial = self._given(np.ones(len(self.units)))
        trial.draw(plausible._start, 1, np.random.default_rng(0))

    def _priors(self, stated: Mapping[str, Any]) -> dict[str, Any]:
        """One law for each unknown, in order."""
        if not isinstance(stated, Mapping):
            raise TypeError(f"priors must be a dict of distributions by name, not {type(stated).__name__}")
        known = [f"{kind}_{name}" for name in self.model.unknowns for kind in ("sd", "var")]
        for key, law in stated.items():
            if key not in known:
                raise ValueError(f"priors names {key!r}, but this model has {listing(known)}{hint(key, known)}")
            if not isinstance(law, Continuous) or law.batch_shape or law.support()[1] <= 0:
                raise TypeError(f"the prior of {key} must be one law such as hb.HalfNormal(1), not {law!r}")
        priors = {}
        for name, size in zip(self.model.unknowns, np.sqrt(self.units), strict=True):
            if f"sd_{name}" in stated and f"var_{name}" in stated:
                raise ValueError(f"priors has both 'sd_{name}' and 'var_{name}'; give one")
            key = f"var_{name}" if f"var_{name}" in stated else f"sd_{name}"
            priors[key] = stated.get(key, HalfStudentT(3, 2.5 * size))
        return priors


class StateSpaceSource(Source):
    def __init__(self, problem: Problem, priors: Mapping[str, Any], states: bool) -> None:
        self.problem, self.priors, self.states = problem, problem._priors(priors), states
        if states:
            problem.check_states()

    def variables(self) -> list[Variable]:
        model, stretch, labels = self.problem.model, self.problem.stretch, self.problem.labels
        axes = slice(0 if labels.many else 1, None)
        shape, names = (stretch.count, stretch.n, stretch.m), (labels.series, labels.index, model.state_names)
        state = Variable("state", shape[axes], names[axes], latent=True)
        return [Variable(f"sd_{name}") for name in model.unknowns] + [state] * self.states

    def prepare(self) -> MakeSampler:
        priors = [
            TermPrior(np.ones((1, 1)), np.array([size / 3]), [law], key.startswith("var_"))
            for (key, law), size in zip(self.priors.items(), np.sqrt(self.problem.units), strict=True)
        ]
        return lambda stream: VarianceSampler(self.problem._likelihood(), priors, self.states, stream)

    def posterior(self, run: Run) -> StateSpacePosterior:
        return StateSpacePosterior(run, self)
