"""Mixed models and their fits. A model is built anew from what it was given, so it passes the usual checks."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from hbcore._checks import as_integer
from hbcore._runtime import warn
from hbcore.mixed import CrossProducts, Horseshoe, Lasso, MixedFit, MixedModel, NormalGamma
from hbcore.mixed.engines.engine import Engine
from hbcore.mixed.equations.arrays import HendersonSolution
from hbcore.mixed.families import Family
from hbcore.mixed.fitting.em import Law
from hbcore.mixed.fitting.estimate import Estimate
from hbcore.mixed.fitting.gaussian import GaussianEstimate
from hbcore.mixed.fitting.glmm import DiscreteEstimate
from hbcore.mixed.fitting.heavy_tails import RobustEstimate
from hbcore.mixed.fitting.integration import METHODS, MOST_NODES, Integration
from hbcore.mixed.fitting.iterative import IterativeEstimate, Probing
from hbcore.mixed.fitting.structured import StructuredEstimate
from hbcore.mixed.form.standard import StandardForm
from hbcore.mixed.priors.stated import SCALES
from hbcore.mixed.sampling import MixedSource
from hbcore.mixed.statement import Statement
from hbcore.storage.equations import read_solution, write_solution
from hbcore.storage.kinds import Kind, expect, expect_numbers, record
from hbcore.storage.sums import read_cross_products, write_cross_products

Fields = dict[str, Any]

# The workings of each kind of estimate: attributes, which a file names without their underscores.
_COMMON = "method_in_words gain n_evaluations point ranks roots fixed_root variance scale _cost"
_ESTIMATES: dict[str, tuple[Any, str]] = {
    "gaussian": (GaussianEstimate, "restricted profiled"),
    "iterative": (IterativeEstimate, "restricted profiled _probing"),
    "discrete": (DiscreteEstimate, "asked asked_nodes"),
    "structured": (StructuredEstimate, "restricted _floor _lower _own _unseen"),
    "robust": (RobustEstimate, "restricted is_bound _message _sites _scales _slopes _pseudo_response"),
}
_LAW = "along across coordinates values scale skew loglik inverses means cavities"
_DEFAULTS = 2  # the revision of the default priors; a new one needs a migration in `_read_source`


def _fields(value: Any, names: str) -> dict[str, Any]:
    return {name.lstrip("_"): getattr(value, name) for name in names.split()}


def _assembled(cls: Any, names: str, fields: dict[str, Any], **others: Any) -> Any:
    made = cls.__new__(cls)
    vars(made).update({name: fields[name.lstrip("_")] for name in names.split()}, **others)
    return made


def _variances(estimate: Estimate) -> dict[str, Any]:
    """In the user's units. They come from the workings, so they show whether those still mean what they did."""
    roots = {group.factor.name: estimate.root(group) for group in estimate.form.groups}
    return {
        "cov": {name: root @ root.T for name, root in roots.items()},
        "residual_cov": estimate.residuals,
        "fixed_cov_at_variances": estimate.variance * estimate.fixed_covariance(estimate.fixed_root),
    }


def _write_fit(fit: MixedFit) -> dict[str, Any]:
    estimate, statement, given = fit._estimate, fit._statement, fit._estimate.table.stated
    name = next(name for name, (cls, _) in _ESTIMATES.items() if cls is type(estimate))
    workings = _fields(estimate, f"{_COMMON} {_ESTIMATES[name][1]}")
    if isinstance(estimate, RobustEstimate):
        workings["laws"] = [_fields(law, _LAW) for law in estimate._laws]
    if isinstance(estimate, DiscreteEstimate):
        workings |= _fields(estimate.integration, "nodes is_accurate")
    if fit._new_y is not None:
        statement = replace(statement, data=replace(statement.data, y=fit._new_y))  # type: ignore[type-var]
    options = {"method": estimate.method, "quadrature": workings.get("asked_nodes"), "given": given}
    effects = {group.factor.name: estimate._by_level[group.index] for group in estimate.form.groups}
    found = {"loglik": estimate.loglik, "beta": estimate.beta, "random": effects, **_variances(estimate)}
    return {"statement": statement, "options": options, "found": found, "engine": name, "workings": workings}


def _read_fit(statement: Statement, options: Fields, found: Fields, engine: str, workings: Fields) -> MixedFit:
    """Workings are in the units of the version that made them. Where they do not serve, the statement still does."""
    if engine in ("gaussian", "iterative") and statement.solver == "auto":  # which may depend on the free memory
        statement = replace(statement, solver="iterative" if engine == "iterative" else "direct")
    own, loglik = statement.engine().for_fit(), float(found["loglik"])
    table = own.parameters(options["given"])
    try:
        estimate = _resumed(own, engine, workings, found, method=options["method"], loglik=loglik, table=table)
    except (KeyError, ValueError):
        fit = MixedModel._stated(statement).fit(**options | {"method": workings.get("asked", options["method"])})
        warn(
            "This version of hbcore cannot use the workings of the saved fit, so it has fitted the model again. "
            f"The log-likelihood was {loglik:.6f}, and is {fit.loglik:.6f}."
        )
        return fit
    return MixedFit(statement, estimate)


def _resumed(engine: Engine, name: str, workings: Fields, found: Fields, **others: Any) -> Estimate:
    (cls, names), form = _ESTIMATES[name], engine.form
    others |= {"engine": engine, "form": form}
    others |= {"beta": found["beta"], "_by_level": [found["random"][group.factor.name] for group in form.by_size]}
    if cls is RobustEstimate:
        laws = zip(workings["laws"], engine.tails, strict=True)
        others["_laws"] = [_assembled(Law, _LAW, law, tail=tail) for law, tail in laws]
    if cls is DiscreteEstimate:
        if (n_nodes := workings.get("n_nodes")) is not None:  # hbcore 0.1.0 used one rule, as it was asked
            workings = workings | {"asked": others["method"], "asked_nodes": n_nodes, "nodes": [n_nodes]}
        others["integration"] = _read_integration(form, others["method"], workings)
    estimate = _assembled(cls, f"{_COMMON} {names}", workings, **others)
    _check_estimate(estimate)
    expect(_agree(_variances(estimate), found), "workings")
    return estimate


def _read_integration(form: StandardForm, method: str, workings: Fields) -> Integration:
    nodes = [as_integer("nodes", count, minimum=1, maximum=MOST_NODES) for count in workings["nodes"]]
    expect(method in METHODS and workings["asked"] in (None, *METHODS), "method")
    expect(workings["asked_nodes"] in (None, *range(1, MOST_NODES + 1)), "nodes")
    expect(method != "quadrature" or len(nodes) == sum(form.widths), "nodes")
    integration = Integration(form, method, nodes, is_fixed=True)
    integration.is_accurate = bool(workings.get("is_accurate", True))
    return integration


def _check_estimate(estimate: Estimate) -> None:
    form = estimate.form
    expect_numbers(estimate.beta, (len(form.fixed_names),), "fixed effects", finite=False)
    expect_numbers(estimate.fixed_root, (form.p, form.p), "fixed effects' errors", finite=False)
    expect_numbers(estimate.point, (len(estimate.point),), "variances")
    for group, root, effects in zip(form.by_size, estimate.roots, estimate._by_level, strict=True):
        k = len(group.factor.columns)
        expect_numbers(root, (k, k), f"variances of {group.factor.name}")
        n_levels = group.factor.n_levels if group.loadings is None else len(group.loadings)
        expect_numbers(effects, (n_levels, k), f"effects of {group.factor.name}", finite=False)
    if isinstance(estimate, StructuredEstimate):
        expect(np.isin(estimate._unseen, np.arange(len(estimate.point))).all(), "residual covariances")


def _agree(ours: Any, theirs: Any) -> bool:
    """For covariance matrices, or dicts of them, to a rounding that any machine stays within."""
    if isinstance(ours, dict):
        return all(_agree(matrix, theirs[name]) for name, matrix in ours.items())
    sd = np.sqrt(np.abs(np.diagonal(ours, 0, -2, -1)))
    with np.errstate(invalid="ignore", over="ignore"):
        return ours.shape == theirs.shape and not (abs(ours - theirs) > 1e-6 * sd[..., None] * sd[..., None, :]).any()


def _write_source(source: MixedSource) -> dict[str, Any]:
    """`priors` has the defaults too, in words."""
    return {"statement": source.model._statement, "priors": source.model.priors, "defaults": _DEFAULTS}


def _read_source(statement: Statement, priors: Any, defaults: int = 1) -> MixedSource:
    """Chains must go on under the priors that they had, so the scales of earlier defaults become stated ones."""
    if defaults == 1:
        statement = replace(statement, priors={**(statement.priors or {}), SCALES: _first_scales(statement)})
    elif defaults != _DEFAULTS:
        raise ValueError("its default priors are those of a later version of hbcore")
    return MixedSource(MixedModel._stated(statement))


def _first_scales(statement: Statement) -> list[dict[str, float]]:
    """What the default priors of hbcore 0.1.0 scaled with, for each trait."""
    if statement.family.is_discrete:
        return [{"fixed_width": 2.5, "spread": 1.0, "row_sd": 1.0}]
    engine: Any = statement.engine()
    engine = getattr(engine, "base", engine)  # the model without its shrunk columns
    scales = []
    for form, response in getattr(engine.form, "traits", None) or [(engine.form, engine.response)]:
        _, variance, row_sd = form.deviations(response)
        if form.known_scale:
            variance += np.median(form.design.row_values["known_se"]) ** 2
        spread = math.sqrt(variance)
        scales.append({"fixed_width": 10 * spread, "spread": spread, "row_sd": row_sd or spread})
    return scales


KINDS = {
    "Family": Kind(Family, lambda family: {"name": family.name, "link": family.link}, Family.named),
    "Lasso": record(Lasso, "scale"),
    "Horseshoe": record(Horseshoe, "scale"),
    "NormalGamma": record(NormalGamma, "shape scale"),
    "CrossProducts": Kind(CrossProducts, write_cross_products, read_cross_products),
    "HendersonSolution": Kind(HendersonSolution, write_solution, read_solution),
    "Statement": record(Statement, "data family relations effects titles priors solver"),
    "Probing": record(
        Probing, "count variances loglik done", lambda probing: expect(probing.count in range(8, 257, 8), "probes")
    ),
    "MixedFit": Kind(MixedFit, _write_fit, _read_fit),
    "MixedSource": Kind(MixedSource, _write_source, _read_source),
}
