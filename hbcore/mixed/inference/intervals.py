"""Confidence intervals for a fit's parameters."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy import optimize, special

from hbcore._checks import as_names, hint, listing
from hbcore.mixed.analysis.estimable import each_coefficient
from hbcore.mixed.analysis.few_levels import Stratum, residual_stratum, strata
from hbcore.mixed.fitting.estimate import Estimate
from hbcore.mixed.form.standard import StandardForm
from hbcore.mixed.inference.freedom import reference
from hbcore.mixed.inference.parameters import Parameters
from hbcore.mixed.inference.tables import t_table
from hbcore.mixed.parameters.table import Matrix, hyperparameters_of, triangle


def choose(parameters: Parameters, names: str | Sequence[str] | None) -> list[int]:
    """The places of rows named in full, as "beta[Days]", or by their variable, as "beta"."""
    variables = [name.partition("[")[0] for name in parameters.names]
    if names is None:
        return np.flatnonzero(parameters.is_shown).tolist()
    places = []
    for name in as_names(names):
        if name not in variables and name not in parameters.names:
            raise ValueError(f"no parameter {name!r} among {listing(parameters.names)}{hint(name, parameters.names)}")
        places += [i for i, pair in enumerate(zip(variables, parameters.names, strict=True)) if name in pair]
    return places


def widened_to_t(estimate: Estimate, places: list[int], limits: np.ndarray, level: float) -> np.ndarray:
    """A GLMM has no REML, so with few levels or many coefficients the profile of beta is too narrow.

    Where the t test's interval is over a tenth wider, each limit is the outer of the two.
    """
    rows = np.flatnonzero(np.array(places) < estimate.form.p)
    if len(rows):
        own, of_test = limits[rows], t_limits(estimate, level)[np.array(places)[rows]]
        outer = np.column_stack([np.minimum(own, of_test)[:, 0], np.maximum(own, of_test)[:, 1]])
        limits[rows] = np.where(np.diff(of_test) > 1.1 * np.diff(own), outer, own)
    return limits


def wald_limits(estimate: Estimate, parameters: Parameters, level: float) -> np.ndarray:
    """The t tests' for beta, a shifted chi-squared for sds and a dispersion, or else normal on an unbounded scale."""
    p, values = estimate.form.p, parameters.of(estimate)
    limits = np.full((len(values), 2), np.nan)
    limits[:p], quantile = t_limits(estimate, level), (1 + level) / 2
    if survey := estimate.likelihood.survey:  # every error rests on its clusters, so normal limits become those of t
        level = min(2 * special.ndtr(special.stdtrit(survey.residual_df(p), quantile)) - 1, 1 - 1e-12)
    table, errors = estimate.table, np.zeros(len(values))
    last = len(values) - parameters.n_thresholds
    errors[p:last] = np.sqrt(
        estimate.information.variance_of(lambda at: table.values(at.residuals, at.groups, at.scalars))
    )
    errors[parameters.is_held] = 0
    if estimate.likelihood.is_random_walk:
        errors[np.char.startswith(parameters.names, "sigma")] = 0  # its estimate is infinite, and has no limits
    reach = special.ndtri((1 + level) / 2) * np.array([-1, 1])
    if parameters.n_thresholds:
        from hbcore.mixed.analysis.categories import threshold_errors

        own = reach
        if survey and "Intercept" not in estimate.form.held_beta:  # they rest on the clusters that the intercept does
            df = estimate.likelihood.support.freedom(np.eye(1, p), survey.residual_df(p))
            own = special.stdtrit(df, quantile) * np.array([-1, 1])
        limits[last:] = values[last:, None] + np.outer(threshold_errors(estimate), own)
    tails = estimate.engine.tails
    floors = {name: each.least for tail in tails for name, each in zip(tail.names, tail.parameters, strict=True)}
    for i in (p + np.flatnonzero(errors[p:] > 1e-9 * np.abs(values[p:]))).tolist():
        name, value, change = parameters.names[i], values[i], reach * errors[i]
        if name.startswith("corr_") or name == "phi":
            limits[i] = np.tanh(np.arctanh(value) + change / (1 - value**2)) if abs(value) < 1 else np.nan
        elif name in table.hyperparameters and (domain := table.hyperparameters[name].domain)[1] < np.inf:
            share = (value - domain[0]) / (width := domain[1] - domain[0])
            limits[i] = domain[0] + width * special.expit(special.logit(share) + change / width / share / (1 - share))
        elif name == "dispersion":
            n_rows, left = residual_stratum(estimate.form, strata(estimate))
            limits[i] = _variance_limits(value, errors[i], left if estimate.method == "reml" else n_rows, left, level)
        elif shape := next((each for each in estimate.engine.family.shapes if each.name == name), None):
            slope = (shape.bounded((x := shape.unbounded(value)) + 1e-4) - shape.bounded(x - 1e-4)) / 2e-4
            limits[i] = shape.bounded(x + change / slope)
        elif (floor := floors.get(name, 0.0)) == -np.inf:
            limits[i] = value + change
        else:
            limits[i] = floor + (value - floor) * np.exp(np.minimum(change / (value - floor), 300))
    if not (tails or estimate.given):
        of_matrix = dict(zip(table.terms, strata(estimate), strict=True))
        for i, row in enumerate(table.rows, p):
            if row.is_sd and (matrix := row.matrix) and matrix.group and not row.is_held:
                if not matrix.held and not hyperparameters_of(estimate.form, matrix.group):
                    limits[i] = _sd_limits(
                        estimate, of_matrix[matrix], matrix, row.columns[0], values[i], errors[i], level
                    )
                elif values[i] == 0:
                    limits[i, 0] = 0
        is_extreme = np.char.startswith(parameters.names, "corr_") & ~(np.abs(values) < 1 - 1e-9)
        for i in np.flatnonzero(is_extreme & ~parameters.is_held).tolist():
            limits[i] = -1, 1  # what Fisher's z tends to on the boundary
    if estimate.linearised:  # the linearised fit is by REML, which allows for few levels
        normal = {group.factor.name for group in estimate.form.groups} - {tail.owner for tail in tails}
        linear = Parameters(estimate.linearised)
        for name, found in zip(linear.names, wald_limits(estimate.linearised, linear, level), strict=True):
            if name.startswith(tuple(f"{kind}_{factor}[" for kind in ("sd", "corr") for factor in normal)):
                place = parameters.names.index(name)
                limits[place] = _centred(found, values[place], name.startswith("corr_"))
    return limits


def are_sparse(form: StandardForm, places: list[int]) -> np.ndarray:
    """Whether each parameter is a level of a sparse term. Those are too many to profile."""
    sparse = np.setdiff1d(np.arange(form.p), form.dense_coefficients)
    return np.isin(places, sparse)


def t_limits(estimate: Estimate, level: float) -> np.ndarray:
    tests = t_table(reference(estimate, "satterthwaite"), each_coefficient(estimate.form), None, level)
    return tests[["lower", "upper"]].to_numpy()


def _centred(limits: np.ndarray, value: float, is_correlation: bool) -> np.ndarray:
    """The shortest interval that holds `limits` and is symmetric about `value`, on a scale that has no bounds."""
    forth, back = (np.arctanh, np.tanh) if is_correlation else (np.log, np.exp)
    with np.errstate(all="ignore"):
        if not np.isfinite([centre := forth(value), *forth(limits)]).all():
            return np.array([np.fmin(limits[0], value), np.fmax(limits[1], value)])
        return back(centre + np.abs(forth(limits) - centre).max() * np.array([-1, 1]))


def _sd_limits(
    estimate: Estimate, stratum: Stratum, matrix: Matrix, column: int, sd: float, error: float, level: float
) -> np.ndarray:
    if np.isnan(error):
        return np.full(2, np.nan)
    limits = np.zeros(2)
    if error > 1e-9 * sd:
        levels = stratum.df if estimate.method == "reml" else stratum.levels
        df = stratum.df
        if survey := estimate.likelihood.survey:  # the sandwich of a variance is often far too small with few levels
            df = max(df - levels * (1 - 1 / survey.design_effect), 1)
            levels = max(levels / survey.design_effect, df)
            error = max(error, sd / np.sqrt(2 * levels))
        limits = _variance_limits(sd**2, 2 * sd * error, levels, df, level)
    if limits[0] == 0:
        limits[1] = max(limits[1], sd**2 + _reach_upwards(estimate, matrix, column, level))
    return np.sqrt(limits)


def _variance_limits(variance: float, error: float, levels: float, df: float, level: float) -> np.ndarray:
    """A variance plus the noise in a level's mean is a mean square over `levels`, and its error tells that noise.

    In a balanced design with known noise these are the exact chi-squared limits.
    """
    square = error * np.sqrt(levels / 2)
    if square < variance:
        square, df, levels = variance, df * (variance / square) ** 2, levels * (variance / square) ** 2
    limits = square * levels / special.chdtri(df, np.array([1 - level, 1 + level]) / 2)
    return np.maximum(limits - (square - variance), 0)


def _reach_upwards(estimate: Estimate, matrix: Matrix, column: int, level: float) -> float:
    """How far a variance can rise before the restricted likelihood rejects it. Near zero its error says little."""
    form, objective, standard = estimate.form, estimate.objective(), np.linalg.inv(matrix.to_user)[:, column]
    size, direction = standard @ standard, np.zeros(len(estimate.point))
    direction[matrix.entries] = np.outer(standard, standard)[triangle(len(standard))] / size

    def loglik(step: float) -> float:
        value = estimate.run(objective, lambda: estimate.solver.value_at(objective, estimate.point + step * direction))
        return value if estimate.method == "reml" else value - objective.log_fixed_information() / 2

    widening = survey.design_effect if (survey := estimate.likelihood.survey) else 1
    contour, low, high = loglik(0) - widening * special.ndtri((1 + level) / 2) ** 2 / 2, 0.0, 1 / form.n
    while loglik(high) > contour:
        if (low := high) > 1e12:
            return np.inf
        high *= 8
    step = optimize.brentq(lambda step: max(loglik(step) - contour, -1e3), low, high, rtol=1e-6)
    loglik(step)
    return estimate.likelihood.variance_at(objective) * step / size


def with_known_errors(
    estimate: Estimate, places: list[int], limits: np.ndarray, level: float, method: str
) -> np.ndarray:
    """With a few studies, profiles and the bootstrap trust a small variance too much in their limits of beta.

    Those of the t tests replace the first, and widen the second.
    """
    p, limits = estimate.form.p, limits.copy()
    tests = t_limits(estimate, level)
    for own, place in zip(limits, places, strict=True):
        if place < p:
            low, high = tests[place]
            own[:] = (low, high) if method == "profile" else (min(own[0], low), max(own[1], high))
    return limits


def interval_table(estimate: Estimate, parameters: Parameters, places: list[int], limits: np.ndarray) -> pd.DataFrame:
    limits = np.where(parameters.is_held[places, None], np.nan, limits)
    values = np.column_stack([parameters.of(estimate)[places], limits])
    return pd.DataFrame(values, [parameters.names[place] for place in places], ["estimate", "lower", "upper"])
