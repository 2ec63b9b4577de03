"""Mixed models and their fits. A model is built anew from what it was given, so it passes the usual checks."""

from dataclasses import replace
from typing import Any

import numpy as np

from hbcore._checks import as_integer
from hbcore.mixed import CrossProducts, Horseshoe, Lasso, MixedFit, MixedModel, NormalGamma
from hbcore.mixed.engines.discrete import DiscreteEstimate
from hbcore.mixed.engines.em import Law
from hbcore.mixed.engines.engine import Engine
from hbcore.mixed.engines.gaussian import GaussianEstimate
from hbcore.mixed.engines.given import Given
from hbcore.mixed.engines.iterative import IterativeEstimate, Probing
from hbcore.mixed.engines.robust_estimate import RobustEstimate
from hbcore.mixed.engines.structured import StructuredEstimate
from hbcore.mixed.families import Family
from hbcore.mixed.sampling import MixedSource
from hbcore.mixed.statement import Statement
from hbcore.storage.kinds import Kind, expect, expect_numbers, record
from hbcore.storage.sums import read_cross_products, write_cross_products

# The attributes of each kind of estimate, which a file names without their underscores.
_COMMON = "method method_in_words loglik gain n_evaluations point ranks roots fixed_root variance scale beta _by_level"
_ESTIMATES: dict[str, tuple[Any, str]] = {
    "gaussian": (GaussianEstimate, "restricted profiled"),
    "iterative": (IterativeEstimate, "restricted profiled _probing"),
    "discrete": (DiscreteEstimate, "_n_nodes"),
    "structured": (StructuredEstimate, "restricted _floor _lower _own _unseen"),
    "robust": (RobustEstimate, "restricted is_bound _message _slopes _pseudo_response"),
}
_LAW = "along across coordinates values scale skew loglik inverses means"
_GIVEN = "stated covariances scalar"


def _fields(value: Any, names: str) -> dict[str, Any]:
    return {name.lstrip("_"): getattr(value, name) for name in names.split()}


def _assembled(cls: Any, names: str, fields: dict[str, Any], **others: Any) -> Any:
    made = cls.__new__(cls)
    vars(made).update({name: fields[name.lstrip("_")] for name in names.split()}, **others)
    return made


def _write_fit(fit: MixedFit) -> dict[str, Any]:
    estimate, statement = fit._estimate, fit._statement
    name = next(name for name, (cls, _) in _ESTIMATES.items() if cls is type(estimate))
    fields = _fields(estimate, f"{_COMMON} _cost {_ESTIMATES[name][1]}")
    if isinstance(estimate, RobustEstimate):
        fields["laws"] = [_fields(law, _LAW) for law in estimate._laws]
    if fit._new_y is not None:
        statement = replace(statement, data=replace(statement.data, y=fit._new_y))  # type: ignore[type-var]
    given = estimate.given and _fields(estimate.given, _GIVEN)
    return {"statement": statement, "engine": name, "estimate": fields, "given": given}


def _read_fit(statement: Statement, engine: str, estimate: dict[str, Any], given: dict[str, Any] | None) -> MixedFit:
    if engine in ("gaussian", "iterative") and statement.solver == "auto":  # which may depend on the free memory
        statement = replace(statement, solver="iterative" if engine == "iterative" else "direct")
    (cls, names), own = _ESTIMATES[engine], statement.engine().for_fit()
    _check_estimate(own, engine, estimate)
    others = {"engine": own, "form": own.form, "given": given and _assembled(Given, _GIVEN, given, _form=own.form)}
    if cls is RobustEstimate:
        laws = zip(estimate["laws"], own.tails, strict=True)
        others["_laws"] = [_assembled(Law, _LAW, law, tail=tail) for law, tail in laws]
    return MixedFit(statement, _assembled(cls, f"{_COMMON} _cost {names}", estimate, **others))


def _check_estimate(engine: Engine, name: str, fields: dict[str, Any]) -> None:
    form = engine.form
    expect_numbers(fields["beta"], (len(form.fixed_names),), "fixed effects", finite=False)
    expect_numbers(fields["fixed_root"], (form.p, form.p), "fixed effects' errors", finite=False)
    for group, root, effects in zip(form.by_size, fields["roots"], fields["by_level"], strict=True):
        k = len(group.factor.columns)
        expect_numbers(root, (k, k), f"variances of {group.factor.name}")
        n_levels = group.factor.n_levels if group.loadings is None else len(group.loadings)
        expect_numbers(effects, (n_levels, k), f"effects of {group.factor.name}", finite=False)
    if name == "discrete":
        as_integer("n_nodes", fields["n_nodes"], minimum=1, maximum=100)
    if name == "structured":
        expect(np.isin(fields["unseen"], np.arange(len(fields["point"]))).all(), "residual covariances")


KINDS = {
    "Family": Kind(Family, lambda family: {"name": family.name, "link": family.link}, Family.named),
    "Lasso": record(Lasso, "scale"),
    "Horseshoe": record(Horseshoe, "scale"),
    "NormalGamma": record(NormalGamma, "shape scale"),
    "CrossProducts": Kind(CrossProducts, write_cross_products, read_cross_products),
    "Statement": record(Statement, "data family relations effects titles priors solver"),
    "Probing": record(
        Probing, "count variances loglik done", lambda probing: expect(probing.count in range(8, 257, 8), "probes")
    ),
    "MixedFit": Kind(MixedFit, _write_fit, _read_fit),
    "MixedSource": Kind(
        MixedSource,
        lambda source: {"statement": source.model._statement},
        lambda statement: MixedSource(MixedModel._stated(statement)),
    ),
}
