"""A mixed model's fit in a file: its results in the user's units, from which one evaluation rebuilds the rest."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from hbcore._runtime import warn
from hbcore.mixed import MixedFit, MixedModel
from hbcore.mixed.fitting.driver import estimate_from, likelihood_of
from hbcore.mixed.fitting.heavy_tails import HeavyTailedLikelihood
from hbcore.mixed.fitting.likelihood import Fields
from hbcore.mixed.form.related import n_shown
from hbcore.mixed.form.standard import StandardForm
from hbcore.mixed.statement import Statement
from hbcore.storage.kinds import expect, expect_numbers

_SAME_LOGLIK = 0.01


def write_fit(fit: MixedFit) -> Fields:
    estimate, statement, likelihood = fit._estimate, fit._own_statement, fit._estimate.likelihood
    roots = {group.factor.name: estimate.root(group) for group in estimate.form.groups}
    found = {
        "method": estimate.method,
        "loglik": estimate.loglik,
        "gain": estimate.gain,
        "beta": estimate.beta,
        "cov": {name: root @ root.T for name, root in roots.items()},
        "cov_root": roots,
        "random": {group.factor.name: estimate.by_level[group.index] for group in estimate.form.groups},
        "residual_cov": estimate.residuals,
        "parameters": likelihood.parameters(estimate.variance) | estimate.table.hyperparameters_at(estimate.point),
    }
    options = likelihood.options | {"given": estimate.table.stated}
    approximation = likelihood.approximation() | estimate.solver.approximation()
    return {"statement": statement, "options": options, "found": found, "approximation": approximation}


def read_fit(statement: Statement, options: Fields, found: Fields, **others: Any) -> MixedFit:
    """The saved results stand. Should they not be this version's maximum, the model is fitted again."""
    is_format_1 = "workings" in others
    solver = others["engine"] if is_format_1 else others["approximation"]["solver"]
    if statement.solver == "auto":  # which may depend on the free memory
        statement = replace(statement, solver="iterative" if solver == "iterative" else "direct")
    engine = statement.engine_for_fit(statement.engine(), options["given"])
    if is_format_1:
        from hbcore.storage.format_1 import migrate_fit

        options, found, approximation = migrate_fit(engine, options, found, others["engine"], others["workings"])
    else:
        approximation = others["approximation"]
    _check(engine.form, found)
    likelihood = likelihood_of(engine, options["method"], options["quadrature"], engine.parameters(options["given"]))
    loglik = float(found["loglik"])
    likelihood.solver.restore(approximation)
    likelihood.point = likelihood.restore(found, approximation)
    likelihood.table.place_hyperparameters(found["parameters"], likelihood.point)
    expect(np.isfinite(likelihood.point).all(), "parameters")
    try:
        estimate = estimate_from(likelihood, (likelihood.point, float(found["gain"])))
    except ValueError:
        estimate = None
    is_em = isinstance(likelihood, HeavyTailedLikelihood)
    # With EM the value needs all the iterations again. At no maximum it is sensitive to rounding.
    within = math.inf if estimate and (is_em or estimate.fault()) else _SAME_LOGLIK
    if estimate and abs(estimate.loglik - loglik) <= within + 6 * likelihood.solver.numerical_error["loglik"]:
        likelihood.constant += (loglik - estimate.loglik) * is_em
        estimate.loglik, estimate.beta = loglik, found["beta"]
        estimate.by_level = [found["random"][group.factor.name] for group in engine.form.by_size]
        return MixedFit(statement, estimate)
    fit = MixedModel._stated(statement).fit(**options)
    warn(
        "The saved estimates do not give the saved log-likelihood, so hbcore has fitted the model again. "
        f"The log-likelihood was {loglik:.6f}, and is {fit.loglik:.6f}."
    )
    return fit


def _check(form: StandardForm, found: Fields) -> None:
    expect_numbers(found["beta"], (len(form.fixed_names),), "fixed effects", finite=False)
    for group in form.groups:
        name, k = group.factor.name, len(group.factor.columns)
        n_levels = n_shown(group.factor) or group.factor.n_levels if group.loadings is None else len(group.loadings)
        expect_numbers(found["cov_root"][name], (k, k), f"variances of {name}")
        expect_numbers(found["random"][name], (n_levels, k), f"effects of {name}", finite=False)
