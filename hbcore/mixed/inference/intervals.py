"""Confidence intervals for a fit's parameters."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy import special

from hbcore._checks import as_names, hint, listing
from hbcore.mixed.engines.estimate import Estimate
from hbcore.mixed.engines.robust_estimate import RobustEstimate
from hbcore.mixed.inference.freedom import reference
from hbcore.mixed.inference.parameters import Parameters
from hbcore.mixed.inference.tables import t_table


def choose(parameters: Parameters, names: str | Sequence[str] | None) -> list[int]:
    """The places of rows named in full, as "beta[Days]", or by their variable, as "beta"."""
    variables = [name.partition("[")[0] for name in parameters.names]
    if names is None:
        return list(range(len(variables)))
    places = []
    for name in as_names(names):
        if name not in variables and name not in parameters.names:
            raise ValueError(f"no parameter {name!r} among {listing(parameters.names)}{hint(name, parameters.names)}")
        places += [i for i, pair in enumerate(zip(variables, parameters.names, strict=True)) if name in pair]
    return places


def wald_limits(estimate: Estimate, parameters: Parameters, level: float) -> np.ndarray:
    """Satterthwaite's t for beta, and for the rest a normal law on a scale that has no bounds."""
    p, values = estimate.form.p, parameters.of(estimate)
    limits = np.full((len(values), 2), np.nan)
    limits[:p] = t_table(reference(estimate, "satterthwaite"), np.eye(p), None, level)[["lower", "upper"]]
    errors = np.sqrt(
        estimate.information.variance_of(
            lambda at: parameters.join(values[:p], at.residuals, at.extras, at.groups, at.phi)
        )
    )
    reach = special.ndtri((1 + level) / 2) * np.array([-1, 1])
    tails = estimate.engine.tails
    floors = {name: each.least for tail in tails for name, each in zip(tail.names, tail.parameters, strict=True)}
    for i in p + np.flatnonzero(errors[p:] > 1e-9 * np.abs(values[p:])):
        name, value, change = parameters.names[i], values[i], reach * errors[i]
        if name.startswith("corr_") or name == "phi":
            limits[i] = np.tanh(np.arctanh(value) + change / (1 - value**2)) if abs(value) < 1 else np.nan
        elif (floor := floors.get(name, 0.0)) == -np.inf:
            limits[i] = value + change
        else:
            limits[i] = floor + (value - floor) * np.exp(np.minimum(change / (value - floor), 300))
    if isinstance(estimate, RobustEstimate):  # the linearised fit is by REML, which allows for few levels
        normal = {group.factor.name for group in estimate.form.groups} - {tail.owner for tail in tails}
        linear = Parameters(estimate.linearised)
        for name, found in zip(linear.names, wald_limits(estimate.linearised, linear, level), strict=True):
            if name.startswith(tuple(f"{kind}_{factor}[" for kind in ("sd", "corr") for factor in normal)):
                place = parameters.names.index(name)
                limits[place] = _centred(found, values[place], name.startswith("corr_"))
    return limits


def _centred(limits: np.ndarray, value: float, is_correlation: bool) -> np.ndarray:
    """The shortest interval that holds `limits` and is symmetric about `value`, on a scale that has no bounds."""
    forth, back = (np.arctanh, np.tanh) if is_correlation else (np.log, np.exp)
    with np.errstate(all="ignore"):
        if not np.isfinite(centre := forth(value)):
            return np.array([np.minimum(limits[0], value), np.maximum(limits[1], value)])
        return back(centre + np.abs(forth(limits) - centre).max() * np.array([-1, 1]))


def interval_table(estimate: Estimate, parameters: Parameters, places: list[int], limits: np.ndarray) -> pd.DataFrame:
    values = np.column_stack([parameters.of(estimate)[places], limits])
    return pd.DataFrame(values, [parameters.names[place] for place in places], ["estimate", "lower", "upper"])
