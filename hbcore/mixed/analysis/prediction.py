"""The rows that a prediction is for, and their alignment with the user's table."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from types import MappingProxyType
from typing import Any

import numpy as np
import scipy

from hbcore._checks import as_flag, unmasked
from hbcore._labels import by_name, in_order_of, index_of
from hbcore._native.mme.predictor import add_effects
from hbcore.formula import Encoded, EncodedFactor
from hbcore.formula.sparse import is_sparse, to_dense
from hbcore.mixed.analysis.estimable import is_estimable
from hbcore.mixed.analysis.groups import Groups, factors_with
from hbcore.mixed.analysis.kriging import NewPoints, Values
from hbcore.mixed.form.contrasts import only_columns, values_of
from hbcore.mixed.form.known_covariance import SAMPLING
from hbcore.mixed.form.predictors import DISPERSION, ZERO_INFLATION, StackedForm
from hbcore.mixed.form.related import FieldFactor, RelatedFactor
from hbcore.mixed.form.standard import StandardForm
from hbcore.mixed.form.trait_designs import TraitsDesign
from hbcore.mixed.form.traits import TraitForm


@dataclass(eq=False)
class Rows(Encoded):
    """Rows of a model that dropped collinear columns, some of whose means it may not determine.

    With several predictors their columns are zero outside the mean's, and `further` has the same for each other one.
    """

    estimable: np.ndarray | None = field(default=None, kw_only=True)  # shaped (row) or (trait, row)
    further: dict[str, Encoded] = field(default_factory=dict, kw_only=True)


@dataclass(eq=False)
class TraitRows(Rows):
    """Rows of a model with several traits, on the columns of one. Their values have the trait as an axis."""

    form: TraitForm


def with_roles(form: StandardForm, names: Collection[str]) -> set[str]:
    """These factors, and the columns by which a related one enters the formula."""
    related = [f for f in form.design.factors if isinstance(f, RelatedFactor) and f.name in names]
    return {*names, *(role.name for factor in related for role in factor.roles)}


def encode_for(form: StandardForm, data: Any, groups: Groups) -> Encoded:
    """As `encode`. Where only some factors are left out, theirs are unseen levels with columns of zero."""
    if not isinstance(groups, dict):
        rows = encode(form, data, bool(groups), groups == "new")
        rows.factors = [factor for factor in rows.factors if factor.name != SAMPLING]
        return rows
    absent = factors_with(False, form, groups)

    def zeroed(rows: Encoded) -> Encoded:
        rows = replace(
            rows, factors=[replace(f, Z=0 * f.Z) if f.name in absent else f for f in rows.factors if f.name != SAMPLING]
        )
        if isinstance(rows, Rows):
            rows.further = {name: zeroed(own) for name, own in rows.further.items()}
        return rows

    return zeroed(encode(form, data, True, new=with_roles(form, absent + factors_with("new", form, groups))))


def encode(form: StandardForm, data: Any, groups: bool, unseen: bool = False, new: Collection[str] = ()) -> Encoded:
    """The complete rows of `data`, or the training rows if it is None, on the columns that the model kept.

    A related factor appears once for each of its roles, and mm() once for each membership.
    With `unseen`, every row is of a new level, and `new` asks that of some factors only.
    """
    design, groups = form.design, as_flag("groups", groups)
    related = [factor for factor in design.factors if isinstance(factor, RelatedFactor) and groups]
    roles = {role.name: (factor, role) for factor in related for role in factor.roles}
    if data is None:
        chosen = [f for f in design.factors if (groups or f.is_smooth) and f.name not in roles]
        factors = [EncodedFactor(f.name, *part, f.basis) for f in chosen for part in f.memberships(f.Z)]
        factors += [
            EncodedFactor(f.name, *part)
            for f, role in roles.values()
            for part in role.memberships(f.in_role(f.Z, role))
        ]
        if unseen or new:
            scales = {factor.name: factor.structure.scale for factor in related}
            for f in [f for f in factors if f.basis is None and (unseen or f.name in new)]:
                f.codes, f.Z = np.full_like(f.codes, -1), f.Z * scales.get(f.name, 1)
        rows = Encoded(design.X, design.offset, factors, design.rows, design.n_input, design.index)
    else:
        locators: dict[str, Any] = {
            name: partial(factor.structure.locate, name=name) for name, (factor, _) in roles.items()
        }
        new_points = {factor.name: NewPoints(factor) for factor in related if isinstance(factor, FieldFactor)}
        locators |= {name: points.locate for name, points in new_points.items()}
        rows = design.encoder.encode(
            data, groups=groups, unseen=unseen, new=new, locators=locators, sparse=bool(form.fixed.flat)
        )
        for encoded in rows.factors:
            if (encoded.codes < -1).any():
                encoded.unseen = new_points[encoded.name]
            if encoded.name in roles and (is_new := encoded.codes < 0).any():  # a new id varies as a typical one does
                encoded.Z = encoded.Z * np.where(is_new, roles[encoded.name][0].structure.scale, 1)[:, None]
            if encoded.name in roles and len(roles[encoded.name][0].roles) > 1:
                (factor, role), own = roles[encoded.name], encoded.Z
                encoded.name, encoded.Z = factor.name, np.zeros((len(own), len(factor.columns)))
                encoded.Z[:, role.columns] = own
    if isinstance(form, TraitForm) and form.trait_names:
        estimable = None
        if form.dropped:
            parts = [(part, rows.X[:, columns % rows.X.shape[1]]) for part, columns in form.parts]
            estimable = np.array([is_estimable(part, X if part.fixed.flat else to_dense(X)) for part, X in parts])
        if rows.offset is not None and (is_lacking := np.isnan(rows.offset)).any():  # some of a trait's predictors
            estimable, rows.offset = (
                ~is_lacking & (True if estimable is None else estimable),
                np.nan_to_num(rows.offset),
            )
        return TraitRows(**vars(rows), form=form, estimable=estimable)
    offsets = {name: own.design.offset for name, own in form.predictors.items()}
    if data is not None:
        offsets = {
            name: own.held_part(rows.X[:, at]) if own.held_beta else None
            for name, (own, at) in zip(offsets, form.parts, strict=False)
        }
        for name in offsets.keys() & {DISPERSION, ZERO_INFLATION}:
            if form.predictors[name].design.offset is not None:
                part = form.predictors[name].design.encoder.encode(data, groups=False)
                if part.offset is not None:
                    stated = spread(part, part.offset)[slice(None) if rows.rows is None else rows.rows]
                    offsets[name] = stated if offsets[name] is None else offsets[name] + stated
        if rows.offset is not None and isinstance(form, StackedForm) and form.design.first_category:
            offsets = {name: rows.offset if own is None else own + rows.offset for name, own in offsets.items()}
        if form.of_mean.held_beta:
            held = form.of_mean.held_part(rows.X[:, : len(form.of_mean.column_names)])
            rows.offset = held if rows.offset is None else rows.offset + held
    if form.dropped or form.held_beta:
        rows = Rows(**vars(rows), estimable=None if data is None else is_estimable(form, rows.X))
        rows.X = rows.X[:, form.fixed.kept]
    return _by_predictor(form, rows, offsets) if isinstance(form, StackedForm) else rows


def _by_predictor(form: StackedForm, rows: Encoded, offsets: dict[str, Any]) -> Rows:
    feeds = {factor.name: form.feeds_of(factor.columns) for factor in form.design.factors}

    def alone(name: str) -> Encoded:
        factors = [replace(factor, Z=factor.Z * (feeds[factor.name] == name)) for factor in rows.factors]
        return replace(rows, X=only_columns(rows.X, form.feeds == name), factors=factors, offset=offsets[name])

    mean, *others = form.predictors
    return replace(Rows(**vars(alone(mean))), offset=rows.offset, further={name: alone(name) for name in others})


def further_of(rows: Encoded) -> dict[str, Encoded]:
    return rows.further if isinstance(rows, Rows) else {}


def row_parameters(predictors: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """From the further linear predictors: each row's dispersion, and the logit of its zero inflation."""
    return {name: np.exp(eta.clip(-69, 69)) if name == DISPERSION else eta for name, eta in predictors.items()}


def rows_in_use(form: StandardForm, y: Any) -> Any:
    """Labelled responses in the order of the table. They need not have the rows that the model dropped."""
    design, own = form.design, index_of(y)
    if own is None or design.index is None or own.equals(design.index):
        return y
    return in_order_of(design.index if design.rows is None else design.index[design.rows], y, "y", "the data")


def response_in_use(form: StandardForm, y: Any) -> np.ndarray:
    """A copy of a new response, which has a value for each row of the table or for each row that was used."""
    design = form.design
    if index_of(y) is not None:
        y = rows_in_use(form, y)
        names = design.response_names  # columns with other names are new traits, which go by position
        if y.ndim == 2 and any(given != name and given in names for given, name in zip(y, names, strict=False)):
            y = by_name(y, "y", names)
    values = np.array(unmasked("y", y))
    if values.dtype.kind not in "biuf":
        raise TypeError(f"y must hold numbers, not {values.dtype}")
    if values.shape != design.y.shape and values.shape != (design.n_input, *design.y.shape[1:]):
        raise ValueError(f"y must hold one value for each of {design.n_input:,} rows, not shape {values.shape}")
    values = (values if len(values) == len(design.y) else values[design.rows]).astype(float, copy=False)
    if isinstance(design, TraitsDesign):
        values[np.isnan(np.asarray(design.offset).T)] = np.nan  # where a trait lacks a predictor
    return values


def stacked(rows: Encoded) -> Encoded:
    """With several traits, a row for each trait of each row, trait after trait, on the columns of all the traits."""
    if not isinstance(rows, TraitRows):
        return rows
    form, traits = rows.form, np.eye(len(rows.form.names))
    factors = [
        replace(f, codes=np.tile(f.codes, len(traits)), Z=np.kron(traits, f.Z)[:, form.sources(f.name)])
        for f in rows.factors
    ]
    blocks = [rows.X[:, columns] for columns in form.columns_of_traits]
    X = scipy.sparse.block_diag(blocks, "csr") if is_sparse(rows.X) else scipy.linalg.block_diag(*blocks)
    return Encoded(X[:, form.fixed.kept], None, factors, None, len(traits) * rows.n, None)


def random_columns(form: StandardForm, data: Any) -> tuple[Any, dict[str, np.ndarray]]:
    """The index of a table that need hold only the covariates of the random terms, and each factor's Z for it."""
    index, columns = form.design.encoder.random_columns(data)
    for factor in form.design.factors:
        if isinstance(factor, RelatedFactor):
            columns[factor.name] = np.hstack([columns[role.name] for role in factor.roles])
    return index, columns


def linear_predictor(
    rows: Encoded, beta: np.ndarray, effects: Sequence[np.ndarray], values: Values = MappingProxyType({})
) -> np.ndarray:
    """offset + X beta + Z u, over any leading axes. An unseen level adds nothing, or is kriged at `values`."""
    if isinstance(rows, TraitRows):
        beta, effects = rows.form.split_by_trait(beta, zip([f.name for f in rows.factors], effects, strict=False))
    count = math.prod(beta.shape[:-1])
    total = values_of(rows.X, beta.reshape(count, beta.shape[-1]))
    for factor, u in zip(rows.factors, effects, strict=False):
        u, codes = u.reshape(count, *u.shape[-2:]), factor.codes
        if (basis := factor.basis) is not None:
            if len(basis) > rows.n:
                basis, codes = basis[codes], np.arange(rows.n)
            u = (u.mT.reshape(-1, basis.shape[1]) @ basis.T).reshape(count, u.shape[2], len(basis)).mT
        add_effects(total, u, codes, factor.Z)
        if factor.unseen:
            kriged, places = factor.unseen.means(codes, u, values)
            add_effects(total, kriged, places, factor.Z)
    total = total.reshape(*beta.shape[:-1], rows.n)
    if rows.offset is not None:
        total += rows.offset
    return total


def spread(rows: Encoded, values: np.ndarray) -> np.ndarray:
    """The last axis over all the table's rows, with NaN for those that are incomplete or cannot be estimated."""
    if isinstance(rows, Rows) and rows.estimable is not None:
        values = np.where(rows.estimable, values, np.nan)
    if rows.rows is None:
        return values
    aligned = np.full((*values.shape[:-1], rows.n_input), np.nan)
    aligned[..., rows.rows] = values
    return aligned


def align(rows: Encoded, values: np.ndarray) -> np.ndarray:
    """As `spread`, and traits then come last."""
    aligned = spread(rows, values)
    return aligned.swapaxes(-1, -2) if isinstance(rows, TraitRows) else aligned
