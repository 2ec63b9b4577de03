"""A fit's variance components, and functions of them, with standard errors."""

import math
from collections.abc import Callable
from itertools import combinations
from typing import TYPE_CHECKING

import numpy as np

from hbcore.mixed.analysis.summaries import residual_names
from hbcore.mixed.fitting.estimate import Estimate
from hbcore.mixed.fitting.information import Variances

if TYPE_CHECKING:
    import pandas as pd


def with_errors(estimate: Estimate, function: Callable[[Variances], np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The function's values and their errors by the delta method, which are NaN on the boundary or if it was given."""
    values = function(estimate.information.estimates)
    errors = np.sqrt(estimate.information.variance_of(function))
    errors[errors <= 1e-9 * np.abs(values)] = np.nan
    return values, errors


def table(estimate: Estimate) -> "pd.DataFrame":
    """A row for each variance and covariance: the groups', then the residuals', then phi."""
    import pandas as pd

    form = estimate.form
    owners = residual_names(estimate.engine)
    traits = form.trait_names or [""]
    of_groups = [(group, a, b) for group in form.groups for term in group.terms for a, b in _pairs(term)]
    of_residuals = [(owner, a, b) for owner in range(len(owners)) for a, b in _pairs(slice(0, len(traits)))]

    labels = [(group.factor.name, group.factor.columns[a], group.factor.columns[b]) for group, a, b in of_groups]
    labels += [(owners[owner], traits[a], traits[b]) for owner, a, b in of_residuals]
    if estimate.phi_at(estimate.point) is not None:
        labels.append(("AR(1)", "phi", ""))

    def entries(variances: Variances) -> np.ndarray:
        pairs = [_entry(variances.groups[group.index], a, b) for group, a, b in of_groups]
        pairs += [_entry(variances.residuals[owner], a, b) for owner, a, b in of_residuals]
        if variances.phi is not None:
            pairs.append((variances.phi, variances.phi))
        return np.ravel(pairs)

    values, errors = with_errors(estimate, entries)
    columns = {"var_cov": values[::2], "se": errors[::2], "sd_corr": values[1::2], "sd_corr_se": errors[1::2]}
    return pd.DataFrame(columns, pd.MultiIndex.from_tuples(labels, names=["group", "effect", "with"]))


def _pairs(span: slice) -> list[tuple[int, int]]:
    """The variances, and then the covariances."""
    columns = range(span.start, span.stop)
    return [*zip(columns, columns, strict=True), *combinations(columns, 2)]


def _entry(covariance: np.ndarray, a: int, b: int) -> tuple[float, float]:
    """A variance and its root, or a covariance and its correlation."""
    if a == b:
        return covariance[a, a], math.sqrt(covariance[a, a])
    scale = math.sqrt(covariance[a, a]) * math.sqrt(covariance[b, b])
    return covariance[a, b], covariance[a, b] / scale if scale else math.nan
