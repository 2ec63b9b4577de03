"""The result of `MixedModel.fit`."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from hbcore._checks import ByName
from hbcore._fits import LikelihoodFit
from hbcore._report import Report
from hbcore._runtime import ConvergenceWarning, require_memory, warn
from hbcore.mixed.analysis import components, prediction, summaries
from hbcore.mixed.analysis.breeding import BreedingResults, OfVariances
from hbcore.mixed.analysis.draws import Draws
from hbcore.mixed.analysis.estimable import each_coefficient
from hbcore.mixed.analysis.fit_methods import FitPredictive
from hbcore.mixed.analysis.indexes import Index
from hbcore.mixed.analysis.weights import Weighted
from hbcore.mixed.fitting.estimate import Estimate
from hbcore.mixed.fitting.information import Variances
from hbcore.mixed.form.contrasts import covariance_of
from hbcore.mixed.form.group import Group
from hbcore.mixed.form.survey import refuse_survey
from hbcore.mixed.inference.methods import Inference

if TYPE_CHECKING:
    import pandas as pd

    from hbcore.mixed.statement import Statement


def _pandas() -> Any:
    import pandas

    return pandas


class MixedFit(FitPredictive, Inference, Weighted, BreedingResults, LikelihoodFit):
    """What `MixedModel.fit` returns. Error variances are computed on first use, and each table is a new copy."""

    # It presents an `Estimate`. Each base class adds one topic's methods.

    _model_of: ClassVar[Callable[["Statement"], Any]]  # set by model.py, which imports this module

    def __init__(self, statement: "Statement", estimate: Estimate, y: np.ndarray | None = None) -> None:
        self._statement = statement
        self._estimate = estimate
        self._new_y = y  # the response of a refit
        self._engine = estimate.engine
        self._form = estimate.form
        self._weights = estimate.likelihood.weights
        if fault := estimate.fault():
            warn(f"The fit did not converge: {fault}.", ConvergenceWarning)

    @property
    def _y(self) -> np.ndarray:
        return self._form.design.y if self._new_y is None else self._new_y

    @property
    def method(self) -> str:
        """How the fit was found: "reml", "ml", "laplace", "ep", "quadrature" or "em"."""
        return self._estimate.method

    @property
    def loglik(self) -> float:
        """The log-likelihood as lme4 defines it; restricted under REML.

        With heavy-tailed distributions and any random term, it is that of expectation propagation. With sampling
        weights it is the pseudo-log-likelihood, in which they have a mean of one.
        """
        return self._estimate.loglik

    @property
    def n_obs(self) -> int:
        """The observations used: rows with a missing value or no weight are left out."""
        return self._form.n

    @property
    def aic(self) -> float:
        """Akaike's information criterion, 2 n_parameters - 2 loglik."""
        refuse_survey(self._form.design, "AIC", "test terms with anova()")
        return super().aic

    @property
    def bic(self) -> float:
        """The Bayesian information criterion, log(n) n_parameters - 2 loglik, where weights may count the rows."""
        refuse_survey(self._form.design, "BIC", "test terms with anova()")
        n = self.n_obs if (counts := self._engine.response.frequencies) is None else np.maximum(counts, 1).sum()
        return float(np.log(n)) * self.n_parameters - 2 * self.loglik

    @property
    def n_parameters(self) -> int:
        """Fixed effects, variances and covariances, and those of the family."""
        return self._estimate.n_parameters

    @property
    def converged(self) -> bool:
        """Whether the optimality conditions hold: no feasible step promises 1e-6 more log-likelihood."""
        return self._estimate.fault() is None

    @property
    def solver(self) -> str:
        """How the equations were solved: "direct" or "iterative"."""
        return self._estimate.solver.name

    @property
    def numerical_error(self) -> dict[str, float]:
        """What iteration left: the relative residual of the "effects", and the standard errors of the "loglik" and,
        as a share of their statistical ones, of the "variances". All are zero for the direct solver.
        """
        return self._estimate.numerical_error

    @property
    def singular(self) -> bool:
        """Whether a variance is zero or a covariance matrix has lost rank, or a field has an endless range."""
        return self._estimate.singular

    @property
    def sigma(self) -> Any:
        """The residual standard deviation of a row of weight one. It is one if the model has none to estimate.

        A Series by trait or visit, or by group of `variance_by`; with both, a DataFrame with a row for each group.
        """
        groups, records = self._form.residual_groups, self._form.records
        traits = records.labels if records and records.n_sds > 1 else None
        if "sigma" in self._estimate.extras:
            return self._estimate.extras["sigma"]
        sds = np.sqrt(self._residual_variances(self._estimate.residuals))
        if groups and traits:
            return _pandas().DataFrame(sds, groups, traits)
        if groups or traits:
            return _pandas().Series(sds.ravel(), groups or traits, name="sigma")
        return sds.item()

    def _residual_variances(self, residuals: np.ndarray) -> np.ndarray:
        """Each group's distinct ones."""
        return residuals.diagonal(axis1=1, axis2=2)[:, : self._form.records.n_sds if self._form.records else 1]

    @property
    def residual_cov(self) -> "pd.DataFrame":
        """The residual covariance among the traits or the visits, at weight one; with groups, one below another."""
        groups, traits = self._form.residual_groups, self._form.records and self._form.records.labels
        traits = traits if traits and len(traits) > 1 else [self._form.design.response_name]
        index = traits if groups is None else _pandas().MultiIndex.from_product([groups, traits])
        return _pandas().DataFrame(
            np.vstack(list(self._estimate.residuals)) * self._estimate.extras.get("sigma", 1) ** 2, index, traits
        )

    @property
    def phi(self) -> Any:
        """The correlation of AR(1) residuals one step apart, and zero if there are none.

        A Series by group, or by the axes of a field; with both, a DataFrame with a row for each group.
        """
        records, S = self._form.records, self._estimate.residuals
        if not (records and records.name and records.name.startswith("ar1")):
            return self._estimate.phi or 0.0
        a, b = records.structure.pairs.T
        table = _pandas().DataFrame(S[:, a, b] / np.sqrt(S[:, a, a] * S[:, b, b]), records.levels, records.axes)
        return found.rename("phi") if np.ndim(found := table.squeeze()) == 1 else found

    @property
    def family_parameters(self) -> dict[str, float]:
        """Such as the negative binomial's `dispersion`, Student's `df`, or the `sigma` of a Tobit model."""
        return dict(self._estimate.extras)

    @property
    def field_parameters(self) -> dict[str, float]:
        """Those of the fields other than their sds, such as `range_matern(x, y)` or `mixing_bym2(area)`."""
        return self._estimate.hyperparameters

    @property
    def dropped(self) -> list[str]:
        """The fixed-effect columns left out because earlier ones span them."""
        return list(self._form.dropped)

    @property
    def fixed(self) -> "pd.Series":
        """The estimates of the mean's fixed effects, by column of X. `tests` has those of any other predictors too."""
        return self._of_mean(self._all_fixed)

    def _of_mean(self, table: Any) -> Any:
        mean = self._form.of_mean
        first, count = bool(self._engine.response.ordinal), len(mean.fixed_names) + len(mean.held_beta)
        count = len(table) if self._engine.response.categories and not first else count
        return table if count - first == len(table) else table.iloc[(slice(+first, count),) * table.ndim]

    @property
    def thresholds(self) -> "pd.Series":
        """Those of an ordinal model, P(y <= k) = F(threshold k - eta), in place of its intercept; otherwise empty.

        A threshold trait keeps its intercept, and its first threshold is zero.
        """
        from hbcore.mixed.analysis.categories import thresholds_of

        return self._by_threshold(thresholds_of, lambda: self.family_parameters, "threshold")

    @property
    def thresholds_se(self) -> "pd.Series":
        """Their standard errors; zero if they were given."""
        from hbcore.mixed.analysis.categories import threshold_errors

        return self._by_threshold(threshold_errors, lambda: self.family_se, "se")

    def _by_threshold(
        self, function: Callable[[Estimate], np.ndarray], by_name: Callable[[], dict[str, float]], name: str
    ) -> "pd.Series":
        if traits := getattr(self._engine.response, "thresholds", None):
            return _pandas().Series(np.nan_to_num(traits.vector(by_name())), traits.labels, name=name)
        if not (ordinal := self._engine.response.ordinal):
            return _pandas().Series(dtype=float, name=name)
        return _pandas().Series(function(self._estimate), ordinal.threshold_names, name=name)

    @property
    def _all_fixed(self) -> "pd.Series":
        found = _pandas().Series(self._estimate.beta, self._form.fixed_names, name="estimate", copy=True)
        return self._with_held(found, np.nan).fillna(self._form.held_beta) if self._form.held_beta else found

    def _with_held(self, table: Any, value: float) -> Any:
        """From the estimated coefficients to those and the held ones."""
        form = self._form
        if not form.held_beta:
            return table
        dropped = set(form.dropped)
        names = [name for name in form.column_names if name not in dropped]
        return table.reindex(**dict.fromkeys(["index", "columns"][: table.ndim], names), fill_value=value)

    @property
    def se(self) -> "pd.Series":
        """The standard errors of `fixed`; zero for a coefficient that was given."""
        errors = np.sqrt(self._estimate.with_level(self._estimate.beta_covariance.diagonal(), slice(None)))
        return self._of_mean(self._with_held(_pandas().Series(errors, self._form.fixed_names, name="se"), 0.0))

    @property
    def vcov(self) -> "pd.DataFrame":
        """The covariance matrix of `fixed`. `se` and `contrast` do without it, and so serve any number of levels."""
        names = self._form.fixed_names
        covariance = covariance_of(each_coefficient(self._form), self._estimate.beta_covariance)
        variances = self._estimate.with_level(covariance.diagonal(), slice(None))
        for level in [self._estimate.levels[name] for name in self._estimate.endless]:
            own = np.flatnonzero(np.isinf(variances) & (np.abs(level) > 1e-6))
            covariance[np.ix_(own, own)] = np.outer(level[own], level[own]) * np.inf
        covariance[np.isnan(variances)] = covariance[:, np.isnan(variances)] = np.nan
        return self._of_mean(self._with_held(_pandas().DataFrame(covariance, names, names, copy=False), 0.0))

    @property
    def cov(self) -> dict[str, "pd.DataFrame"]:
        """For each grouping factor, the covariance of a level's effects."""
        roots = {group.factor: self._estimate.root(group) for group in self._form.groups}
        return ByName({f.name: _pandas().DataFrame(root @ root.T, f.columns, f.columns) for f, root in roots.items()})

    @property
    def random(self) -> dict[str, "pd.DataFrame"]:
        """The best linear unbiased predictions of the random effects."""
        return ByName({g.factor.name: _by_level(g, self._estimate.effects(g)) for g in self._form.groups})

    @property
    def coef(self) -> dict[str, "pd.DataFrame"]:
        """For each grouping factor, every level's own coefficients: the fixed effects plus its random ones.

        As in lme4, a random column with no fixed counterpart comes first.
        """
        fixed, found = self._all_fixed.iloc[+bool(self._engine.response.ordinal) :], ByName()
        for name, effects in self.random.items():
            if set(effects) <= set(self._form.trait_names or ()):
                effects = effects.add_suffix(":Intercept")
            effects = effects.T.groupby(level=0, sort=False).sum().T  # a column may be in several terms
            columns = [*effects.columns.difference(fixed.index, sort=False), *fixed.index]
            require_memory(24 * len(effects) * len(columns), f"the coefficients of {name}", "use fixed and random")
            found[name] = effects.reindex(columns=columns, fill_value=0.0) + fixed.reindex(columns, fill_value=0.0)
        return found

    @property
    def random_se(self) -> dict[str, "pd.DataFrame"]:
        """The roots of their prediction error variances, which allow for the error in the fixed effects."""
        return ByName(
            {g.factor.name: _by_level(g, np.sqrt(self._estimate.error_variances(g))) for g in self._form.groups}
        )

    @property
    def random_se_error(self) -> dict[str, "pd.DataFrame"]:
        """The numerical standard errors of `random_se`: zero unless the solver was iterative."""
        found = {}
        for group in self._form.groups:
            variances = self._estimate.error_variances(group)
            errors = self._estimate.errors_of_error_variances(group)
            found[group.factor.name] = _by_level(group, np.sqrt(variances + errors) - np.sqrt(variances))
        return ByName(found)

    @property
    def components(self) -> "pd.DataFrame":
        """Each variance and covariance, and the same as an sd or a correlation, with standard errors.

        The errors come from the observed information, and are NaN for a value on the boundary.
        """
        return components.table(self._estimate)

    def refit(self, y: ArrayLike) -> "MixedFit":
        """Fit the same model to a new response.

        Parameters
        ----------
        y : array_like
            A value for each row of the table, or for each row that was used.

        Returns
        -------
        MixedFit
            A new fit, by the same method.
        """
        values = prediction.response_in_use(self._form, y)
        return MixedFit(self._statement, self._estimate.refit(values), values)

    def _fit_maker(self) -> Callable[[Estimate, np.ndarray], "MixedFit"]:
        return partial(MixedFit, self._statement)

    @property
    def _own_statement(self) -> "Statement":
        """With the response of a refit."""
        statement: Any = self._statement
        return statement if self._new_y is None else replace(statement, data=replace(statement.data, y=self._new_y))

    def _one_draw(self, generator: np.random.Generator) -> Draws:
        from hbcore.mixed.inference.parameters import as_given

        given, priors = as_given(self._estimate), {}
        for name in [tail.names[1] for tail in self._engine.tails if tail.skewed and given[tail.names[1]]]:
            from hbcore.distributions import Normal

            skew = given.pop(name)  # which chains can hold only at zero
            priors[name] = Normal(skew, 1e-4 * abs(skew))
        return MixedFit._model_of(replace(self._own_statement, priors=priors or None))._one_draw(given, generator)

    def _tabulate(self, function: OfVariances, labels: Any) -> "pd.DataFrame":
        def values(variances: Variances) -> np.ndarray:
            return function(variances.groups, self._residual_variances(variances.residuals).reshape(-1, t))

        t = len(self._form.trait_names or [None])
        estimates, errors = components.with_errors(self._estimate, values)
        return _pandas().DataFrame({"estimate": estimates, "se": errors}, labels)

    def _predicted(self, group: Group) -> np.ndarray:
        return self._estimate.effects(group)

    def _errors(self, group: Group) -> tuple[np.ndarray, np.ndarray]:
        return self._estimate.error_variances(group), np.square(self._estimate.root(group)).sum(axis=1)

    def _index_values(self, index: Index) -> np.ndarray:
        return index.values(self._estimate.effects(index.group), self._estimate.beta)

    def _index_errors(self, index: Index) -> np.ndarray:
        return index.errors(self._estimate)

    def _errors_given_variances(self, index: Index, centred: bool) -> tuple[np.ndarray, float]:
        return index.errors_within_groups(self._estimate, centred)

    def _level_limits(self, group: Group, column: int, tail: float) -> dict[str, np.ndarray]:
        from hbcore.mixed.analysis.errors import effect_reach

        centre, reach = self._predicted(group)[:, column], effect_reach(self._estimate, group, column, tail)
        return {"lower": centre - reach, "upper": centre + reach}

    def _report(self) -> Report:
        from hbcore.mixed.inference.printed import printed_tests

        criteria = None if self._estimate.likelihood.survey else (self.aic, self.bic)
        return summaries.describe_fit(self._estimate, criteria, bool(self._statement.priors), printed_tests)


def _by_level(group: Group, values: np.ndarray) -> "pd.DataFrame":
    return _pandas().DataFrame(values, group.factor.levels.view(), group.factor.columns, copy=True)
