"""The result of `MixedModel.fit`."""

import math
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from hbcore._checks import as_choice
from hbcore._report import Report, Reportable
from hbcore._runtime import ConvergenceWarning, warn
from hbcore.mixed import prediction, summaries
from hbcore.mixed.estimate import Estimate
from hbcore.mixed.information import Variances
from hbcore.mixed.standard import Group

if TYPE_CHECKING:
    import pandas as pd


def _pandas() -> Any:
    import pandas

    return pandas


class MixedFit(Reportable):
    """Point estimates of a mixed model. Tables are built, and error variances computed, on first use."""

    def __init__(self, estimate: Estimate) -> None:
        self._estimate, self._form = estimate, estimate.form
        if fault := estimate.fault():
            warn(f"The fit did not converge: {fault}.", ConvergenceWarning)

    @property
    def method(self) -> str:
        return self._estimate.method

    @property
    def loglik(self) -> float:
        """The log-likelihood as lme4 defines it; restricted under REML."""
        return self._estimate.loglik

    @property
    def n_obs(self) -> int:
        return self._form.n

    @property
    def n_parameters(self) -> int:
        """Fixed effects, variances and covariances, and those of the family."""
        return self._estimate.n_parameters

    @property
    def aic(self) -> float:
        return 2 * self.n_parameters - 2 * self.loglik

    @property
    def bic(self) -> float:
        return math.log(self.n_obs) * self.n_parameters - 2 * self.loglik

    @property
    def converged(self) -> bool:
        """Whether the optimality conditions hold: no feasible step promises 1e-6 more log-likelihood."""
        return self._estimate.fault() is None

    @property
    def singular(self) -> bool:
        """Whether a variance is zero or a covariance matrix has lost rank, as with a correlation of one."""
        return self._estimate.singular

    @property
    def sigma(self) -> float:
        """The residual standard deviation of a row of weight one. It is one if the model has none to estimate."""
        return self._estimate.sigma

    @property
    def family_parameters(self) -> dict[str, float]:
        """Those other than sigma, such as the negative binomial's `dispersion`."""
        return self._estimate.extras

    @property
    def dropped(self) -> list[str]:
        """The fixed-effect columns left out because earlier ones span them."""
        return list(self._form.dropped)

    @cached_property
    def fixed(self) -> "pd.Series":
        return _pandas().Series(self._estimate.beta, self._form.fixed_names, name="estimate", copy=True)

    @cached_property
    def se(self) -> "pd.Series":
        return _pandas().Series(np.sqrt(self._estimate.beta_covariance.diagonal()), self._form.fixed_names, name="se")

    @cached_property
    def vcov(self) -> "pd.DataFrame":
        names = self._form.fixed_names
        return _pandas().DataFrame(self._estimate.beta_covariance, names, names, copy=True)

    @cached_property
    def cov(self) -> dict[str, "pd.DataFrame"]:
        """For each grouping factor, the covariance of a level's effects."""
        roots = {group.factor: self._estimate.root(group) for group in self._form.groups}
        return {f.name: _pandas().DataFrame(root @ root.T, f.columns, f.columns) for f, root in roots.items()}

    @cached_property
    def random(self) -> dict[str, "pd.DataFrame"]:
        """The best linear unbiased predictions of the random effects."""
        return {g.factor.name: _by_level(g, self._estimate.effects(g)) for g in self._form.groups}

    @cached_property
    def random_se(self) -> dict[str, "pd.DataFrame"]:
        """The roots of their prediction error variances, which allow for the error in the fixed effects."""
        return {g.factor.name: _by_level(g, np.sqrt(self._estimate.error_variances(g))) for g in self._form.groups}

    @cached_property
    def components(self) -> "pd.DataFrame":
        """Each variance and covariance, and the same as an sd or a correlation, with standard errors.

        The errors come from the observed information, and are NaN for a value on the boundary.
        """
        entries = [
            (group, a, b)
            for group in self._form.groups
            for term in group.terms
            for a, b in sorted(
                ((a, b) for a in range(term.start, term.stop) for b in range(a, term.stop)),
                key=lambda ab: ab[0] < ab[1],
            )
        ]
        labels = [(group.factor.name, group.factor.columns[a], group.factor.columns[b]) for group, a, b in entries]
        labels += [("Residual", "", "")] * self._estimate.engine.has_sigma

        def values(variances: Variances) -> np.ndarray:
            pairs = [_entry(variances.groups[group.index], a, b) for group, a, b in entries]
            return np.ravel([*pairs, (variances.residual, math.sqrt(variances.residual))][: len(labels)])

        estimates = values(self._estimate.information.estimates).reshape(-1, 2)
        errors = np.sqrt(self._estimate.information.variance_of(values)).reshape(-1, 2)
        errors[errors <= 1e-9 * np.abs(estimates)] = np.nan
        return _pandas().DataFrame(
            {"var_cov": estimates[:, 0], "se": errors[:, 0], "sd_corr": estimates[:, 1], "sd_corr_se": errors[:, 1]},
            _pandas().MultiIndex.from_tuples(labels, names=["group", "effect", "with"]),
        )

    def tests(self, df: str = "satterthwaite") -> "pd.DataFrame":
        """A t test of each fixed effect against zero; a z test, with infinite df, if the model has no sigma."""
        from scipy.special import stdtr

        as_choice("df", df, ["satterthwaite"])
        variances = self._estimate.beta_covariance.diagonal()
        freedom = np.full(len(variances), np.inf)
        if self._estimate.engine.has_sigma:
            freedom = 2 / self._estimate.information.variance_of(lambda at: at.beta.diagonal() / variances)
        t = self._estimate.beta / np.sqrt(variances)
        columns = {"estimate": self.fixed, "se": self.se, "df": freedom, "t": t, "p": 2 * stdtr(freedom, -np.abs(t))}
        return _pandas().DataFrame(columns)

    def predict(self, data: Any = None, *, groups: bool = True) -> np.ndarray:
        """The mean of each row of `data`, by default the training table, and NaN where a predictor is missing.

        A level that the fit has not seen gets the population mean, as every row does with `groups=False`.
        """
        rows = prediction.encode(self._form, data, groups)
        effects = [self._estimate.effects(group) for group in self._form.groups]
        eta = prediction.linear_predictor(rows, self._estimate.beta, effects)
        return prediction.align(rows, self._estimate.engine.family.mean(eta))

    def refit(self, y: ArrayLike) -> "MixedFit":
        """The same model fitted to a new response: a value for each row of the table, or for each row that was used."""
        form, design = self._form, self._form.design
        values = np.array(y)
        if values.dtype.kind not in "biuf":
            raise TypeError(f"y must hold numbers, not {values.dtype}")
        if values.shape not in [(n, *design.y.shape[1:]) for n in (form.n, design.n_input)]:
            raise ValueError(f"y must hold one value for each of {design.n_input:,} rows, not shape {values.shape}")
        values = (values if len(values) == form.n else values[design.rows]).astype(float, copy=False)
        return MixedFit(self._estimate.refit(values))

    def summary(self) -> Report:
        """What `print(fit)` shows."""
        return summaries.describe_fit(self._estimate, self.aic, self.bic)

    _report = summary


def _by_level(group: Group, values: np.ndarray) -> "pd.DataFrame":
    return _pandas().DataFrame(values, group.factor.levels, group.factor.columns)


def _entry(covariance: np.ndarray, a: int, b: int) -> tuple[float, float]:
    """A variance and its root, or a covariance and its correlation."""
    scale = math.sqrt(covariance[a, a]) * math.sqrt(covariance[b, b])
    if a == b:
        return covariance[a, a], math.sqrt(covariance[a, a])
    return covariance[a, b], covariance[a, b] / scale if scale else math.nan
