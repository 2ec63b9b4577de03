"""A fit's variance components, and functions of them, with standard errors."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from hbcore.mixed.analysis.summaries import residual_names
from hbcore.mixed.fitting.estimate import Estimate
from hbcore.mixed.fitting.information import Variances
from hbcore.mixed.parameters.table import Parameter

if TYPE_CHECKING:
    import pandas as pd


def with_errors(estimate: Estimate, function: Callable[[Variances], np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The function's values and their errors by the delta method, which are NaN on the boundary or if it was given."""
    information = getattr(estimate, "delta_method", None) or estimate.information
    values, errors = function(information.estimates), np.sqrt(information.variance_of(function))
    errors[errors <= 1e-9 * np.abs(values)] = np.nan
    return values, errors


def table(estimate: Estimate) -> "pd.DataFrame":
    """A row for each variance and covariance: the groups', then the residuals', then phi."""
    import pandas as pd

    parameters, owners = estimate.table, residual_names(estimate.engine)
    matrices = [matrix for group in estimate.form.groups for matrix in parameters.terms if matrix.group == group]
    matrices += parameters.matrices[len(matrices) :]
    rows = [row for matrix in matrices for row in parameters.rows if row.matrix is matrix]
    rows += [row for row in parameters.rows if row.matrix is None and row.name in ("sigma", "phi")]
    rows = [row for row in rows if row.name not in parameters.places or row.name == "phi"]  # not a GLMM's sigma

    def label(row: Parameter) -> tuple[str, ...]:
        if (matrix := row.matrix) is None:
            return ("AR(1)", "phi", "") if row.name == "phi" else (owners[0], "", "")
        owner = matrix.group.factor.name if matrix.group else owners[matrix.index]
        return owner, *(matrix.columns[column] for column in row.columns)

    def entries(at: Variances) -> np.ndarray:
        return np.ravel(
            [[at.phi] * 2 if row.name == "phi" else parameters.entry(row, at.residuals, at.groups) for row in rows]
        )

    values, errors = with_errors(estimate, entries)
    errors[1::2][[row.is_held for row in rows]] = np.nan
    errors[::2][[row.is_held and (row.is_sd or abs(x) < 1e-12) for row, x in zip(rows, values[1::2], strict=True)]] = (
        np.nan
    )
    labels = list(map(label, rows))
    columns = {"var_cov": values[::2], "se": errors[::2], "sd_corr": values[1::2], "sd_corr_se": errors[1::2]}
    return pd.DataFrame(columns, pd.MultiIndex.from_tuples(labels, names=["group", "effect", "with"]))
