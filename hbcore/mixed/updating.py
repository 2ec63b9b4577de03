"""The same mixed model and priors, given more rows.

Each of the statement's designs takes the rows, and the model is composed again. What the default priors took from the
first rows is in `Priors.kept`, and what a design took is in its encoder's memos. Where cross-products
suffice, only they take the rows, and the rows themselves are set aside as pieces until something asks for them.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from typing import Any, TypeVar, cast

import numpy as np
import scipy

from hbcore._checks import listing
from hbcore._native.terms.autoregressive import Autoregressive
from hbcore._runtime import single_blas_thread, warn
from hbcore.families.family import CATEGORIES
from hbcore.formula import Design
from hbcore.formula.appending import NewRows, Piece, joined, piece_after, some_rows
from hbcore.formula.design import FIRST_ROWS
from hbcore.formula.factor import Finder, plain
from hbcore.formula.sparse import Flat, is_sparse
from hbcore.mixed.chunks import ChunkSums
from hbcore.mixed.engines.engine import Engine
from hbcore.mixed.engines.growing import of_witnesses, summed, sums_suffice, witnesses
from hbcore.mixed.form.known_covariance import (
    SAMPLING,
    has_covariance,
    read_covariance,
    sampling_covariance,
    with_covariance,
)
from hbcore.mixed.form.parent_groups import with_parent_groups
from hbcore.mixed.form.related import optional_columns, read_relations
from hbcore.mixed.form.residual_formula import GROUP, RESIDUAL, TIME, VISIT, learn_residual, residual_columns
from hbcore.mixed.form.standard import _weights
from hbcore.mixed.form.time_steps import on_clock_of
from hbcore.mixed.form.trait_designs import TraitsDesign, join_traits
from hbcore.mixed.priors.stated import SCALES
from hbcore.mixed.stated_model import StatedModel
from hbcore.mixed.statement import Statement

Model = TypeVar("Model", bound=StatedModel)
_WAY_OUT = "state the model with all the rows, and sample it"


def with_rows(
    model: Model, pieces: Sequence[Piece], may_sum: bool, data: Any, relations: Any = None, **columns: Any
) -> tuple[Model, Sequence[Piece]]:
    """`columns` has what else `MixedModel` takes for each row, and `relations` take the place of the first.

    `pieces` are the rows behind a model of sums. They are returned with the new ones, if the later model is one too.
    """
    statement, columns = with_priors_of(model, model._statement), {k: x for k, x in columns.items() if x is not None}
    if relations is not None:
        statement = _with_relations(statement, relations)
    if isinstance(earlier := statement.data, ChunkSums):
        _check_columns(columns, [])
        later = model._stated(replace(statement, data=earlier.update(data)))
    elif pieces or (may_sum and sums_suffice(model._sampled._engine)):
        with single_blas_thread():
            later, pieces = _with_sums(model, statement, pieces or [Piece(earlier)], data, columns)
    else:
        if has_covariance(earlier):
            statement = _with_correlated_rows(statement, sampling_covariance(model._form.design), data, columns)
        else:
            statement = _appended(statement, data, columns)
        _note_first_rows(cast(Design, statement.data), [earlier], model._sampled._form.design.flat)
        later = model._stated(statement)
    changed = [name for name, words in model.priors.items() if later.priors.get(name) != words]
    if changed := [name for name in changed if name != "beta" or later._form.p == model._form.p]:
        raise ValueError(f"the default prior of {listing(changed)} follows the data; state it in priors= at the start")
    if dropped := sorted(set(later._form.dropped) - set(model._form.dropped)):
        warn(f"Dropped as collinear with earlier columns: {listing(dropped)}")
    return later, pieces


def with_priors_of(model: StatedModel, statement: Statement) -> Statement:
    return replace(statement, priors={**(statement.priors or {}), SCALES: model._priors.kept()})


def _with_sums(
    model: Model, statement: Statement, pieces: Sequence[Piece], data: Any, columns: dict[str, Any]
) -> tuple[Model, Sequence[Piece]]:
    """If the earlier sums no longer serve, it is a model of all the rows, from which the next update starts anew."""
    earlier, sampled = cast(Design, statement.data), model._sampled
    kept = witnesses(earlier, model._form, sampled._form)
    designs, flat = [piece.design for piece in pieces], sampled._form.design.flat
    first = {
        "count": int(kept.searchsorted(earlier.n_first or len(earlier.y))),
        "flat sds": [float(own.sd) for own in flat],
        "shares": _shares(model._form.design),
        "set aside": sampled._form.n - len(kept),
    }
    index = None if (index := designs[-1].index) is None else index[:0].drop_duplicates()
    few = replace(some_rows(earlier, kept), rows=None, n_input=0, index=index)
    few.encoder = replace(few.encoder, memos=few.encoder.memos | {FIRST_ROWS: first})
    rows = cast(Design, _appended(replace(statement, data=few), data, columns).data)

    piece = piece_after(few, rows)
    _weights(piece.design)  # so that a faulty one is refused by its row in the user's table
    piece.design.encoder = replace(rows.encoder, memos=dict(rows.encoder.memos))
    _note_first_rows(piece.design, designs, flat)
    statement = replace(statement, data=(rows := replace(rows, rows=None, n_input=len(rows.y), index=None)))
    with suppress(*[ValueError] * is_sparse(rows.X)):  # as when it fits the witnesses exactly
        sums = summed(sampled._engine.response, kept, _as_sampled(model, statement, rows), piece.design.n_input)
        if sums is not None:
            return model._stated(replace(statement, sums=sums)), [*pieces, piece]
    return model._stated(replace(statement, data=joined([*pieces, piece]), sums=None)), ()


def _as_sampled(model: StatedModel, statement: Statement, rows: Design) -> Design:
    """In the form that the chains of the earlier `model` used."""
    if model._sampled._form.flat:
        from hbcore.mixed.engines.levels import with_wide_levels

        engine = Engine(of_witnesses(statement.related(rows)))
        rows = with_wide_levels(with_parent_groups(rows, statement.relations), engine)
    return statement.related(rows).with_dense_X("this model")


def _shares(design: Design) -> dict[str, np.ndarray]:
    if not (tensors := [own for own in design.factors if own.penalties is not None]):
        return {}
    from hbcore.mixed.fields.tensor import first_shares

    return {own.name: first_shares(own) for own in tensors}


def _note_first_rows(later: Design, earlier: Sequence[Design], flat: Sequence[Flat]) -> None:
    """In the memos of a design that goes on from these, and of each trait's."""
    base, parts = (later.base, later.parts.values()) if isinstance(later, TraitsDesign) else (later, ())
    last = earlier[-1].base if isinstance(earlier[-1], TraitsDesign) else earlier[-1]
    first = last.encoder.memos.get(FIRST_ROWS, {"count": len(last.y), "flat sds": [float(own.sd) for own in flat]})
    for design in base, *parts:
        ends = [*first.get("ends", ()), sum(own.n_input for own in earlier)]
        design.encoder.memos[FIRST_ROWS] = first | {"ends": ends}


def _check_columns(columns: Mapping[str, Any], needed: list[str]) -> None:
    if columns.keys() != set(needed):
        wanted = listing(f"{name}=" for name in needed) or "nothing but the table"
        given = listing(f"{name}=" for name in columns) or "only the table; pass a column's name or an array"
        raise ValueError(f"the new rows of this model take {wanted}, but were given {given}")


def _with_relations(statement: Statement, relations: Any) -> Statement:
    assert isinstance(statement.data, Design) or not statement.relations
    earlier, designs = dict(statement.relations or {}), [statement.data, *(statement.further or {}).values()]
    later = dict(read_relations(relations, designs if earlier else ()) or {})  # type: ignore[arg-type]
    if unknown := ["/".join(names) for names in later.keys() - earlier.keys()]:
        raise ValueError(f"the model has no relation for {listing(unknown)}, so none can take its place; {_WAY_OUT}")
    successors = {id(earlier[names]): relation for names, relation in later.items()}  # keys that shared one still do
    return replace(statement, relations={names: successors.get(id(own), own) for names, own in earlier.items()})


def _appended(statement: Statement, data: Any, columns: dict[str, Any]) -> Statement:
    """A row is used if it is complete for every predictor, or for one trait."""
    whole, family, further = statement.data, statement.family, statement.further or {}
    assert isinstance(whole, Design)
    design, traits = (whole.base, whole.parts) if isinstance(whole, TraitsDesign) else (whole, {})
    unnamed = {"variance_by" if key == GROUP else "ar1" for key in design.row_labels.keys() - statement.titles.keys()}
    _check_columns(columns, [*design.row_values, *sorted(unnamed)])
    labels = statement.titles | residual_columns(columns.get("variance_by"), columns.get("ar1"))
    optional = optional_columns(data, statement.relations)
    main = NewRows(design, data, columns, labels, optional=optional, traits=not family.is_generalised)
    others = {
        name: NewRows(own, data, columns, labels, optional=optional, with_response=not traits)
        for name, own in (traits or further).items()
    }
    rows = reduce(np.intersect1d, [others[name].rows for name in further], main.rows)
    y = main.response(rows, family.name in CATEGORIES) if len(rows) else np.empty((0, len(traits)))
    if traits:
        y[~np.transpose([np.isin(rows, own.rows) for own in others.values()])] = np.nan
        rows, y = (own[~np.isnan(y).all(axis=1)] for own in (rows, y))
    if not len(rows):
        raise ValueError("none of the new rows is complete")
    if TIME in main.labels:
        main.labels[TIME] = on_clock_of(main.labels[TIME], design.encoder.memos.get(TIME))
    later = main.appended(rows, y)
    _relearn_residual(design, later, statement.titles, data)
    if not traits:
        return replace(statement, data=later, further={key: x.appended(rows, y) for key, x in others.items()} or None)
    own_rows = {name: np.intersect1d(rows, own.rows) for name, own in others.items()}
    parts = {name: others[name].appended(own, np.zeros(len(own))) for name, own in own_rows.items()}
    return replace(statement, data=join_traits(later, parts))


def _relearn_residual(earlier: Design, later: Design, titles: dict[str, str], data: Any) -> None:
    """It may gain visits, rows and columns, as long as its correlations keep their meaning and their prior."""
    if (memo := earlier.encoder.memos.get(RESIDUAL)) is None:
        return
    grown = {key for key, own in later.row_labels.items() if len(own.levels) > len(earlier.row_labels[key].levels)}
    if VISIT in grown and memo["name"] in ("us", "csh", "homcs"):
        raise ValueError(
            f"the prior of the correlations of {memo['name']}() depends on the number of values of {titles[VISIT]}, "
            f"so a new one would change it; {_WAY_OUT}"
        )
    if VISIT in grown:
        learn_residual(later, memo["name"], titles, data)
        times = later.encoder.memos[RESIDUAL]["times"][0]
        first = times[Finder(plain(later.row_labels[VISIT].levels))(earlier.row_labels[VISIT].levels)]
        is_between = np.count_nonzero((first.min() <= times) & (times <= first.max())) > len(first)
        if is_between if "toep" in memo["name"] else "ar1" in memo["name"] and _steps(first) != _steps(times):
            raise ValueError(f"the new rows change the step of {titles[VISIT]}, and so its prior; {_WAY_OUT}")
    elif grown & {key for key, title in titles.items() if title in memo["axes"]}:
        learn_residual(later, memo["name"], titles, data)
        for axis, *times in zip(memo["axes"], memo["times"], later.encoder.memos[RESIDUAL]["times"], strict=True):
            if not np.isclose(*(np.diff(np.sort(own)).min(initial=np.inf) for own in times)):
                raise ValueError(f"the new rows change the least step of {axis}, and so its prior; {_WAY_OUT}")


def _steps(times: np.ndarray) -> tuple[str, float]:
    """The gap to which an AR(1)'s correlation refers, and the least value of that correlation."""
    covariance = Autoregressive(times, True)
    return f"{np.ptp(times[list(covariance.pairs[0])]):.6g}", float(covariance.lowest[0])


def _with_correlated_rows(statement: Statement, V: Any, data: Any, columns: dict[str, Any]) -> Statement:
    """V is the earlier rows' sampling covariance. The new rows' errors are independent of theirs."""
    design = statement.data
    assert isinstance(design, Design)
    _check_columns(columns, ["known_se" if "known_se" in columns else "known_cov"])
    own = read_covariance(columns["known_cov"], data) if "known_cov" in columns else None
    design = replace(design, factors=design.factors[:-1], row_values={"known_se": np.sqrt(V.diagonal())})
    relations = {names: x for names, x in (statement.relations or {}).items() if names != (SAMPLING,)}
    statement = replace(statement, data=design, relations=relations or None)
    whole = _appended(statement, data, columns if own is None else {"known_se": np.sqrt(own.diagonal())}).data
    assert isinstance(whole, Design)
    if own is None:
        own = scipy.sparse.diags_array(whole.row_values["known_se"][len(design.y) :] ** 2)
    elif whole.rows is not None:
        own = own[(rows := whole.rows[len(design.y) :] - design.n_input)][:, rows]
    V = scipy.sparse.csr_array(scipy.sparse.block_diag([V, own]))
    joined, related = with_covariance(replace(whole, rows=None), V, relations)
    return replace(statement, data=replace(joined, rows=whole.rows), relations=related)
