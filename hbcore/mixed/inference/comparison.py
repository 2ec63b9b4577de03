"""Likelihood-ratio comparison of fits."""

from collections.abc import Mapping
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from scipy import special

from hbcore.mixed.form.standard import StandardForm

if TYPE_CHECKING:
    from hbcore.mixed.fit import MixedFit


def compare_fits(fits: Mapping[str, "MixedFit"]) -> pd.DataFrame:
    """From the smallest model to the largest, each tested against the one above it if that is nested in it."""
    (first_name, first), *others = fits.items()
    for name, fit in others:
        if not np.array_equal(fit._y, first._y, equal_nan=True):
            raise ValueError(
                f"{first_name!r} and {name!r} are fitted to different rows or responses ({first.n_obs:,} and "
                f"{fit.n_obs:,} rows), so their likelihoods do not compare; drop incomplete rows before fitting"
            )
        if _is_discrete(fit) != _is_discrete(first):
            raise ValueError(f"one of {first_name!r} and {name!r} has a density and the other probabilities")
    if not all(fit.method == "reml" and _same_fixed(fit._form, first._form) for fit in fits.values()):
        fits = {name: type(fit)(fit._statement, fit._by_ml(), fit._y) for name, fit in fits.items()}
    fits = _with_comparable_logliks(fits)
    ordered = sorted(fits.items(), key=lambda item: item[1].n_parameters)
    table = pd.DataFrame(
        [(fit.method, fit.n_parameters, fit.loglik, fit.aic, fit.bic) for _, fit in ordered],
        [name for name, _ in ordered],
        ["method", "n_parameters", "loglik", "aic", "bic"],
    )
    pairs = pairwise(fit for _, fit in ordered)
    nested = [False] + [_is_nested(*pair) and not any(fit._estimate.is_bound for fit in pair) for pair in pairs]
    table["chi2"] = (2 * table.loglik.diff()).clip(lower=0).where(nested)
    table["df"] = table.n_parameters.diff().where(nested)
    table["p"] = special.chdtrc(table.df, table.chi2)
    return table


def _with_comparable_logliks(fits: Mapping[str, "MixedFit"]) -> Mapping[str, "MixedFit"]:
    if all(fit.solver == "direct" for fit in fits.values()):
        return fits
    from hbcore.mixed.engines.paired import with_comparable_logliks

    pairs = zip(fits.items(), with_comparable_logliks([fit._estimate for fit in fits.values()]), strict=True)
    return {name: type(fit)(fit._statement, estimate, fit._new_y) for (name, fit), estimate in pairs}


def _is_discrete(fit: "MixedFit") -> bool:
    return fit._estimate.engine.family.is_discrete


def _same_fixed(a: StandardForm, b: StandardForm) -> bool:
    """Restricted likelihoods compare only for the very same X."""
    return np.array_equal(a.design.X, b.design.X) and np.array_equal(_offset(a), _offset(b))


def _offset(form: StandardForm) -> np.ndarray:
    return np.zeros(len(form.design.y)) if form.design.offset is None else form.design.offset


def _spans(large: np.ndarray, small: np.ndarray) -> bool:
    large = large / np.maximum(np.linalg.norm(large, axis=0), 1e-300)
    left = small - large @ np.linalg.lstsq(large, small)[0]
    return bool((np.linalg.norm(left, axis=0) <= 1e-8 * np.linalg.norm(small, axis=0)).all())


def _is_nested(small: "MixedFit", large: "MixedFit") -> bool:
    """Its fixed columns, and the random columns of each factor, lie in the span of the larger model's."""
    families = small._estimate.engine.family, large._estimate.engine.family
    names = tuple(family.name for family in families)
    if families[0] != families[1] and names != ("poisson", "negative_binomial"):
        return False
    a, b = small._form.design, large._form.design
    fixed = np.c_[a.X, _offset(small._form) - _offset(large._form)]
    return (
        small.n_parameters < large.n_parameters
        and _spans(b.X, fixed)
        and all(any(_groups_alike(f.codes, g.codes) and _spans(g.Z, f.Z) for g in b.factors) for f in a.factors)
    )


def _groups_alike(a: np.ndarray, b: np.ndarray) -> bool:
    return np.array_equal(pd.factorize(a)[0], pd.factorize(b)[0])
