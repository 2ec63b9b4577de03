"""Likelihood-ratio comparison of fits."""

from collections.abc import Mapping
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from hbcore.mixed.analysis.comparison import require_comparable
from hbcore.mixed.form.standard import StandardForm
from hbcore.mixed.form.survey import refuse_survey
from hbcore.mixed.inference.nesting import bounded_parameters, chi_bar_square_tail, offset_of

if TYPE_CHECKING:
    from hbcore.mixed.fit import MixedFit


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
    if not all(fit.method == "reml" and _same_fixed(fit._form, first._form) for fit in fits.values()):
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
    return table


def _with_comparable_logliks(fits: Mapping[str, "MixedFit"]) -> Mapping[str, "MixedFit"]:
    estimates = [fit._estimate for fit in fits.values()]
    if all(fit._engine.family.is_generalised for fit in fits.values()):
        from hbcore.mixed.fitting.glmm import by_one_method

        estimates = by_one_method(estimates)
    if any(fit.solver != "direct" for fit in fits.values()):
        from hbcore.mixed.fitting.paired import with_comparable_logliks

        estimates = with_comparable_logliks(estimates)
    pairs = zip(fits.items(), estimates, strict=True)
    return {name: type(fit)(fit._statement, estimate, fit._new_y) for (name, fit), estimate in pairs}


def _same_fixed(a: StandardForm, b: StandardForm) -> bool:
    """Restricted likelihoods compare only for the very same X."""
    if a.trait_names and b.trait_names:
        return all(_same_fixed(own, other) for (own, _), (other, _) in zip(a.parts, b.parts, strict=True))
    a, b = a.of_mean, b.of_mean
    first, second = a.design.X, b.design.X
    return first.shape == second.shape and not (first != second).sum() and np.array_equal(offset_of(a), offset_of(b))
