"""Mixed models and their fits. A model is built anew from what it was given, so it passes the usual checks."""

import math
from dataclasses import fields, replace
from typing import Any

import numpy as np

from hbcore.formula import Design, Encoder
from hbcore.formula.appending import Piece
from hbcore.mixed import CrossProducts, Horseshoe, Lasso, MixedFit, MixedModel, NormalGamma
from hbcore.mixed.analysis.predictor import MixedPredictor
from hbcore.mixed.engines.growing import DesignSums, sums_suffice
from hbcore.mixed.equations.arrays import HendersonSolution
from hbcore.mixed.families import Family
from hbcore.mixed.families.categories import CategoryFamily
from hbcore.mixed.fields.field import Field
from hbcore.mixed.fields.registry import field_of
from hbcore.mixed.form.predictors import PREDICTORS, JoinedEncoder
from hbcore.mixed.form.trait_designs import TraitsDesign, join_traits
from hbcore.mixed.posterior import MixedSource
from hbcore.mixed.priors.stated import SCALES
from hbcore.mixed.statement import Statement
from hbcore.storage.equations import read_solution, write_solution
from hbcore.storage.kinds import Kind, expect, record
from hbcore.storage.mixed_fits import read_fit, write_fit
from hbcore.storage.sums import read_cross_products, read_design_sums, write_cross_products, write_design_sums

_DEFAULTS = 2  # the revision of the default priors; a new one needs a migration in `_read_source`


def _write_source(source: MixedSource) -> dict[str, Any]:
    """`priors` has the defaults too, in words."""
    model, own = source.model, source.model._statement
    sums = {"sums": own.sums, "witnesses": own.data} if source.pieces else {}
    return {"statement": source.statement, "priors": model.priors, "defaults": _DEFAULTS, "given": source.given} | sums


def _read_source(
    statement: Statement, priors: Any, defaults: int = 1, given: Any = None, sums: Any = None, witnesses: Any = None
) -> MixedSource:
    """Chains must go on under the priors that they had, so the scales of earlier defaults become stated ones."""
    if defaults == 1:
        statement = replace(statement, priors={**(statement.priors or {}), SCALES: _first_scales(statement)})
    elif defaults != _DEFAULTS:
        raise ValueError("its default priors are those of a later version of hbcore")
    if sums is None:
        return MixedSource(MixedModel._stated(statement), given)
    design: Any = statement.data
    expect(type(sums) is DesignSums and type(witnesses) is type(design) is Design, "sums")
    shapes = [[own.fixed_names, [(f.n_levels, f.columns) for f in own.factors]] for own in (design, witnesses)]
    expect(shapes[0] == shapes[1] and sums.totals.n == len(design.y), "sums")
    model = MixedModel._stated(replace(statement, data=witnesses, sums=sums))
    expect(sums_suffice(model._sampled._engine), "sums")
    return MixedSource(model, given, [Piece(design)])


def _first_scales(statement: Statement) -> list[dict[str, float]]:
    """What the default priors of hbcore 0.1.0 scaled with, for each trait."""
    if statement.family.is_generalised:
        return [{"fixed_width": 2.5, "spread": 1.0, "row_sd": 1.0}]
    part = statement.engine().response
    scales = []
    for form, response in getattr(part.form, "traits", None) or [(part.form, part.standard)]:
        _, variance, row_sd = form.deviations(response)
        if form.known_scale:
            variance += np.median(form.design.row_values["known_se"]) ** 2
        spread = math.sqrt(variance)
        scales.append({"fixed_width": 10 * spread, "spread": spread, "row_sd": row_sd or spread})
    return scales


class _Probing:
    """Only format 1 has this kind, which is read as a dict."""


def _write_categories(family: CategoryFamily) -> dict[str, Any]:
    return {"name": family.name, "link": family.link, "labels": list(family.labels), "anchor": family.anchor}


def _check_statement(statement: Statement) -> None:
    categories = getattr(statement.family, "predictors", [])[1:]
    expect(not categories or categories == list(statement.further or ()), "further predictors")
    names = categories or PREDICTORS[1:]
    for name, design in (statement.further or {}).items():
        expect(name in names and type(design) is type(statement.data) is Design, "further predictors")
        expect(len(design.y) == len(statement.data.y), "further predictors")  # type: ignore[union-attr]


_JOINED = [each.name for each in fields(JoinedEncoder) if each.kw_only]


def _read_joined(**own: Any) -> JoinedEncoder:
    mean = next(iter(own["parts"].values()))
    return JoinedEncoder(**{each.name: getattr(mean, each.name) for each in fields(Encoder)}, **own)


def _write_predictor(predictor: MixedPredictor) -> dict[str, Any]:
    return {name.removeprefix("_"): value for name, value in vars(predictor).items()}


_STATEMENT = record(Statement, "data family relations effects titles priors solver further", _check_statement)


def _write_statement(statement: Statement) -> dict[str, Any]:
    fields, design = _STATEMENT.write(statement), statement.data
    return fields | {"data": design.base, "traits": design.parts} if isinstance(design, TraitsDesign) else fields


def _read_statement(data: Any, further: Any = None, traits: Any = None, **fields: Any) -> Statement:
    if traits is not None:
        expect(type(data) is Design and not further and list(traits) == data.response_names, "traits")
        for part in traits.values():
            expect(type(part) is Design and part.n_input == data.n_input, "traits")
            expect(data.rows is None or (part.rows is not None and np.isin(part.rows, data.rows).all()), "traits")
        data = join_traits(data, traits)
    return _STATEMENT.read(data=data, further=further, **fields)


KINDS = {
    "Family": Kind(Family, lambda family: dict(vars(family)), Family.named),
    "CategoryFamily": Kind(CategoryFamily, _write_categories, CategoryFamily.chosen),
    "Field": Kind(Field, lambda own: {"factor": own.factor, "graph": getattr(own, "graph", None)}, field_of),
    "Lasso": record(Lasso, "scale"),
    "Horseshoe": record(Horseshoe, "scale"),
    "NormalGamma": record(NormalGamma, "shape scale"),
    "CrossProducts": Kind(CrossProducts, write_cross_products, read_cross_products),
    "DesignSums": Kind(DesignSums, write_design_sums, read_design_sums),
    "HendersonSolution": Kind(HendersonSolution, write_solution, read_solution),
    "Statement": Kind(Statement, _write_statement, _read_statement),
    "Probing": Kind(_Probing, vars, lambda **fields: fields),
    "MixedFit": Kind(MixedFit, write_fit, read_fit),
    "JoinedEncoder": Kind(JoinedEncoder, lambda own: {name: getattr(own, name) for name in _JOINED}, _read_joined),
    "MixedPredictor": Kind(
        MixedPredictor, _write_predictor, lambda **own: MixedPredictor(**{f"_{name}": x for name, x in own.items()})
    ),
    "MixedSource": Kind(MixedSource, _write_source, _read_source),
}
