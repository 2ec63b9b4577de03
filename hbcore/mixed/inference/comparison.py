"""Likelihood-ratio comparison of fits."""

from collections.abc import Mapping
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from scipy import special

from hbcore.mixed.analysis.comparison import require_comparable
from hbcore.mixed.fitting.driver import estimate_of
from hbcore.mixed.fitting.estimate import Estimate
from hbcore.mixed.form.predictors import DISPERSION
from hbcore.mixed.form.standard import StandardForm
from hbcore.mixed.form.survey import refuse_survey
from hbcore.mixed.inference.nesting import bounded_parameters, chi_bar_square_tail, offset_of

if TYPE_CHECKING:
    from hbcore.mixed.fit import MixedFit

_LEAST_DISPERSION = 1e-10  # which stands for zero, since a given one must be positive


def compare_fits(fits: Mapping[str, "MixedFit"]) -> pd.DataFrame:
    """From the smallest model to the largest, each tested against the one above it if that is nested in it."""
    for fit in fits.values():
        refuse_survey(fit._form.design, "a comparison", "test the larger model's terms with anova() or contrast()")
    (first_name, first), *others = fits.items()
    for name, fit in others:
        if not np.array_equal(fit._y, first._y, equal_nan=True):
            raise ValueError(
                f"{first_name!r} and {name!r} are fitted to different rows or responses ({first.n_obs:,} and "
                f"{fit.n_obs:,} rows), so their likelihoods do not compare; drop incomplete rows before fitting"
            )
        require_comparable(first_name, first._engine, name, fit._engine, first._y)
    restricted: dict[str, Estimate] = {}  # GLMMs with so many coefficients that they were fitted by REML
    if not all(fit.method == "reml" and _same_mean(fit, first) for fit in fits.values()):
        restricted = {n: fit._estimate for n, fit in fits.items() if fit.method == "reml" and _is_glmm(fit)}
        fits = {name: type(fit)(fit._statement, fit._by_ml(), fit._y) for name, fit in fits.items()}
    fits = _with_comparable_logliks(fits)
    ordered = sorted(fits.items(), key=lambda item: item[1].n_parameters)
    table = pd.DataFrame(
        [(fit.method, fit.n_parameters, fit.loglik, fit.aic, fit.bic) for _, fit in ordered],
        [name for name, _ in ordered],
        ["method", "n_parameters", "loglik", "aic", "bic"],
    )
    bounded = [None, *(bounded_parameters(a._estimate, b._estimate) for (_, a), (_, b) in pairwise(ordered))]
    nested = [count is not None for count in bounded]
    table["chi2"] = (2 * table.loglik.diff()).clip(lower=0).where(nested)
    table["df"] = table.n_parameters.diff().where(nested)
    table["p"] = [
        np.nan if count is None else chi_bar_square_tail(chi2, int(df), count)
        for chi2, df, count in zip(table.chi2, table.df, bounded, strict=True)
    ]
    for ((_, smaller), (name, larger)), count in zip(pairwise(ordered), bounded[1:], strict=True):
        if count == 0 and name in restricted and (df := table.df[name]) == larger._form.p - smaller._form.p > 0:
            table.loc[name, ["chi2", "p"]] = _f_test(smaller._estimate, restricted[name], table.chi2[name], df)
    return table


def _f_test(smaller: Estimate, larger: Estimate, chi2: float, df: float) -> tuple[float, float]:
    """The statistic and p. Maximum likelihood understates the larger model's dispersion, which inflates the ratio.

    So the family's parameters are held at REML's estimates, as in the analysis of deviance. Those of a dispersion
    formula cannot be, and the ratio then takes the distribution that it has in a normal linear model.
    """
    n, left = larger.form.n, larger.form.n - larger.form.p
    if DISPERSION in larger.form.predictors:
        return chi2, special.fdtrc(df, left, np.expm1(chi2 / n) * left / df)
    if DISPERSION not in larger.extras or larger.extras.keys() != smaller.extras.keys():
        return chi2, special.chdtrc(df, chi2)
    held = {name: max(value, _LEAST_DISPERSION) for name, value in larger.extras.items()}
    ends = [
        estimate_of(each.engine, "ml", None, each.engine.parameters(held | dict(each.table.stated or {})))
        for each in (smaller, larger)
    ]
    low, high = _comparable(ends)
    chi2 = max(2 * (high.loglik - low.loglik), 0.0)
    return chi2, special.fdtrc(df, left, chi2 / df)


def _is_glmm(fit: "MixedFit") -> bool:
    return fit._engine.family.is_generalised


def _same_mean(a: "MixedFit", b: "MixedFit") -> bool:
    """Under another link the coefficients have other units, and so has a restricted likelihood."""
    return a._engine.family.link == b._engine.family.link and _same_fixed(a._form, b._form)


def _with_comparable_logliks(fits: Mapping[str, "MixedFit"]) -> Mapping[str, "MixedFit"]:
    pairs = zip(fits.items(), _comparable([fit._estimate for fit in fits.values()]), strict=True)
    return {name: type(fit)(fit._statement, estimate, fit._new_y) for (name, fit), estimate in pairs}


def _comparable(estimates: list[Estimate]) -> list[Estimate]:
    if all(each.engine.family.is_generalised for each in estimates):
        from hbcore.mixed.fitting.glmm import by_one_method

        estimates = by_one_method(estimates)
    if any(each.solver.name != "direct" for each in estimates):
        from hbcore.mixed.fitting.paired import with_comparable_logliks

        estimates = with_comparable_logliks(estimates)
    return estimates


def _same_fixed(a: StandardForm, b: StandardForm) -> bool:
    """Restricted likelihoods compare only for the very same X."""
    if a.trait_names and b.trait_names:
        return all(_same_fixed(own, other) for (own, _), (other, _) in zip(a.parts, b.parts, strict=True))
    a, b = a.of_mean, b.of_mean
    first, second = a.design.X, b.design.X
    return first.shape == second.shape and not (first != second).sum() and np.array_equal(offset_of(a), offset_of(b))
