"""Simulation and power for a study that has no response yet."""

import warnings
from collections.abc import Callable, Mapping
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from hbcore._checks import RngLike, as_generator, as_integer, as_real, listing
from hbcore._executors import ExecutorLike, map_tasks
from hbcore._runtime import ConvergenceWarning, warn
from hbcore.families.family import CATEGORIES
from hbcore.formula.syntax import Name, names_in, parse_formula
from hbcore.formula.table import Table
from hbcore.mixed.analysis.estimable import each_coefficient
from hbcore.mixed.families import Family
from hbcore.mixed.fit import MixedFit
from hbcore.mixed.fitting.driver import likelihood_of
from hbcore.mixed.fitting.estimate import Estimate
from hbcore.mixed.form.contrasts import variances_of
from hbcore.mixed.inference.freedom import reference
from hbcore.mixed.inference.notes import noted
from hbcore.mixed.inference.refits import new_responses, seeded_batches
from hbcore.mixed.model import MixedModel

_MOST_REPLICATES = 10**7


def simulate(
    formula: str, design: Any, *, given: Mapping[str, Any], n: int = 1, rng: RngLike = None, **options: Any
) -> np.ndarray:
    """Draw responses from stated parameters, each with new random effects.

    Parameters
    ----------
    formula : str
        As in `MixedModel`. It may start with "~".
    design : table
        The rows, which need no response.
    given : dict
        Every parameter, as in `MixedModel.fit`.
    n : int, default 1
        The number of simulations.
    rng : int or numpy.random.Generator, optional
        The seed of the random numbers.
    **options : dict
        Those of `MixedModel`, such as `family`.

    Returns
    -------
    ndarray
        Shaped (n, row).
    """
    return _truth(formula, design, given, options)[1].simulate(n, rng=rng)


def power(
    formula: str,
    design: Any,
    *,
    given: Mapping[str, Any],
    replicates: int = 1000,
    alpha: float = 0.05,
    df: str = "satterthwaite",
    test: Callable[[MixedFit], Any] | None = None,
    rng: RngLike = None,
    executor: ExecutorLike = None,
    **options: Any,
) -> pd.DataFrame:
    """The share of simulated studies in which each coefficient's test rejects zero.

    Each study is drawn as by `simulate`, and then fitted with every parameter unknown. One whose fit fails rejects
    nothing.

    Parameters
    ----------
    formula, design, given : as in `simulate`
        The true model.
    replicates : int, default 1000
        The number of studies.
    alpha : float, default 0.05
        The level of the tests.
    df : {"satterthwaite", "kenward_roger", "asymptotic"}, default "satterthwaite"
        How a fit's degrees of freedom are found.
    test : callable, optional
        For other hypotheses: from a fit to a dict or a Series of p-values.
    rng : int or numpy.random.Generator, optional
        The seed of the random numbers.
    executor : Executor or Dask client, optional
        Where the work runs. It does not change the result.
    **options : dict
        Those of `MixedModel`, such as `family`.

    Returns
    -------
    DataFrame
        Each coefficient's true `value`, the `power`, and its Monte Carlo error `mcse`.
    """
    replicates = as_integer("replicates", replicates, minimum=2, maximum=_MOST_REPLICATES)
    alpha = as_real("alpha", alpha, above=0, below=1)
    if test is not None and not callable(test):
        raise TypeError(f"test must be callable, not {type(test).__name__}")
    model, truth = _truth(formula, design, given, options)
    batches = seeded_batches(truth._estimate, replicates, as_generator(rng))
    found = [
        row
        for rows in map_tasks(partial(_studies, model, truth, df, test), *batches, executor=executor)
        for row in rows
    ]
    faults = [row for row in found if isinstance(row, str)]
    if len(faults) == replicates:
        raise ValueError(f"no simulated study could be fitted: {faults[0]}")
    if faults:
        warn(f"{len(faults):,} of {replicates:,} fits failed, and reject nothing: {faults[0]}.", ConvergenceWarning)
    p = pd.DataFrame([row for row in found if not isinstance(row, str)])
    shares = ((p < alpha).sum() / replicates).where(p.notna().any())
    table = pd.DataFrame({"power": shares, "mcse": np.sqrt(shares * (1 - shares) / replicates)})
    if test is None:
        table.insert(0, "value", truth._all_fixed)
        table = table.drop(index=["Intercept"] * bool(truth._engine.response.ordinal))
    return noted(table, f"Tests at the level {alpha:g} in {replicates:,} simulated studies.")


def _truth(formula: str, design: Any, given: Any, options: Mapping[str, Any]) -> tuple[MixedModel, MixedFit]:
    """The model with a response that only holds its place, and that model with every parameter at its value."""
    if not isinstance(formula, str):
        raise TypeError(f"formula must be text such as 'y ~ x + (1 | g)', not {type(formula).__name__}")
    if not isinstance(given, Mapping):
        raise TypeError(f"given must be a dict such as {{'beta': [0, 1], 'sigma': 2}}, not {type(given).__name__}")
    formula = f"`simulated response` {formula}" if formula.lstrip().startswith("~") else formula
    table, response = Table(design), parse_formula(formula)[0]
    data, generator = {name: table.data[key] for name, key in table.keys.items()}, np.random.default_rng(0)
    absent = [name for name in names_in(response) if name not in table.keys]
    if (kind := options.get("family", "gaussian")) in CATEGORIES:
        data |= {name: generator.permutation(np.resize(_categories(kind, given), len(table))) for name in absent}
    else:
        family, absent = Family.named(kind, None), list(names_in(response)) if isinstance(response, Name) else absent
        if len(set(absent)) > 1 and family.is_generalised:
            raise ValueError(f"the design lacks {listing(absent)}; give it the trials n, and write cbind(y, n - y)")
        data |= {name: _placeholder(family, given, len(table), generator) for name in absent}
    model = MixedModel(formula, data, **options)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        truth = model.fit(given=given)
    estimate = truth._estimate
    free = [f"beta[{name}]" for name in estimate.form.fixed_names]
    if free := free + [row.name for row in estimate.table.rows if not row.is_held]:
        raise ValueError(f"given must state every parameter, but it lacks {listing(free)}")
    return model, truth


def _categories(family: str, given: Mapping[str, Any]) -> np.ndarray:
    """Numbers from zero, as many as the given parameters imply."""
    if family == "ordinal":
        if not np.size(given.get("thresholds", ())):
            raise ValueError("given must state the 'thresholds', which also tell how many categories there are")
        return np.arange(np.size(given["thresholds"]) + 1)
    names = beta.keys() if hasattr(beta := given.get("beta"), "keys") else ()  # type: ignore[union-attr]
    labels = {label for label, colon, _ in (str(name).partition(":") for name in names) if colon and label.isdigit()}
    return np.arange(max(len(labels), 1) + 1)


def _placeholder(family: Family, given: Mapping[str, Any], n: int, generator: np.random.Generator) -> np.ndarray:
    if not family.is_count:
        return generator.uniform(0.1, 0.9, n)
    counts = np.arange(2 if family.distribution.has_trials else 4)
    return generator.permutation(np.resize(counts[family.distribution.allows(counts)], n))


def _as_p_value(name: Any, value: Any) -> float:
    """True would count as a p-value of one, and so reverse the test."""
    if isinstance(value, bool | np.bool_) or not isinstance(value, Real) or value < 0 or value > 1:  # type: ignore[operator]
        raise ValueError(f"test must return p-values, which are compared with alpha, but {name!r} is {value!r:.60}")
    return float(value)


def _studies(
    model: MixedModel, truth: MixedFit, df: str, test: Callable | None, count: int, seed: np.random.SeedSequence
) -> list[dict[Any, float] | str]:
    """Each one's p-values, or why it could not be fitted."""
    likelihood, found = likelihood_of(model._engine.for_fit()), list[dict[Any, float] | str]()
    for y in new_responses(truth._estimate, truth._y, count, np.random.default_rng(seed)):
        try:
            estimate = Estimate(likelihood.with_response(y))
        except ValueError as error:  # such as a response of zeros only
            found.append(str(error))
            continue
        if fault := estimate.fault():
            found.append(fault)
        elif test is None:
            distribution, L = reference(estimate, df), each_coefficient(estimate.form)
            t = estimate.beta / np.sqrt(variances_of(L, distribution.covariance))
            found.append(
                dict(zip(estimate.form.fixed_names, 2 * special.stdtr(distribution.of_each(L), -abs(t)), strict=True))
            )
        elif isinstance(p := test(MixedFit(model._statement, estimate, y)), Mapping | pd.Series):
            found.append({name: _as_p_value(name, value) for name, value in p.items()})
        else:
            raise TypeError(f"test must return a dict or a Series of p-values, not {type(p).__name__}")
    return found
