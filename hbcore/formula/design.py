"""From a formula and a table to the arrays of a mixed model."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, pairwise, zip_longest
from typing import Any, NamedTuple

import numpy as np

from .contrasts import as_contrast
from .encoder import Encoder
from .evaluate import Frame, about, check_contrast_names, needed_names, tests_missing
from .factor import Factor, combination_labels, combine, level_names, plain
from .functions import CONSTANTS, OPTIONS
from .matrix import Matrices
from .membership import Members, has_value, membership_of, read_members
from .series import with_long_series
from .sparse import Flat, Matrix, is_sparse, to_dense, to_slots
from .specials import SPECIALS, Special
from .structures import Structure
from .survival import censoring_limits, is_censored
from .syntax import Call, Name, Node, label, names_in
from .table import Column, Table, complete_rows, examples
from .terms import Grouping, ModelTerms, model_terms
from .times import Clock, in_zone
from .values import categorical, numeric, refuse_misread_numbers

ResponseReader = Callable[[Any, str], tuple[np.ndarray, tuple[Any, ...]]]  # of a column and its name: y, and labels
CATEGORIES_OF_TRAITS = "categories of traits"  # the memo with the labels of those that have any
FIRST_ROWS = (
    "first rows"  # the memo of a design that has taken more rows, with the "count" of those that it had at first
)


def spans_of(sizes: Iterable[int]) -> list[slice]:
    """Of runs of these lengths, one after another."""
    return [slice(*ends) for ends in pairwise(accumulate(sizes, initial=0))]


@dataclass(eq=False)
class GroupingFactor:
    """All the random terms on one grouping factor: row i adds Z[i] @ u[codes[i]] to the mean.

    A smooth's levels are the coefficients of its `basis`, and row i adds Z[i] @ (basis @ u)[codes[i]].
    """

    name: str
    codes: np.ndarray  # int32 (n,), from 0 to n_levels - 1; every level is observed
    n_levels: int
    Z: np.ndarray  # (n, k), C order
    columns: list[str]
    blocks: tuple[int, ...]  # runs of columns that share a covariance matrix
    variable_levels: list[np.ndarray] = field(repr=False)  # of a and of b, for a:b
    combinations: np.ndarray | None = field(repr=False)  # (n_levels, variables) positions in those; None for one
    structures: dict[int, Structure] = field(default_factory=dict, kw_only=True)  # by block; the rest are unstructured
    special: Special | None = field(default=None, kw_only=True)  # if it was written as a call
    basis: np.ndarray | None = field(default=None, kw_only=True, repr=False)  # (distinct points, n_levels)
    penalties: np.ndarray | None = field(default=None, kw_only=True, repr=False)  # of te(): (margins, n_levels)
    members: Members | None = field(default=None, kw_only=True, repr=False)  # of mm(), whose first gives `codes`
    n_first: int | None = field(default=None, kw_only=True)  # the rows that scale its prior, if not all
    first_shares: np.ndarray | None = field(default=None, kw_only=True, repr=False)  # of te(), if those are set aside

    def memberships(self, Z: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """The codes and the columns of each part of a row's effect."""
        return self.members.parts(Z) if self.members else [(self.codes, Z)]

    @property
    def terms(self) -> list[slice]:
        """The columns of each block."""
        return spans_of(self.blocks)

    @property
    def is_smooth(self) -> bool:
        return self.basis is not None

    @property
    def is_plain(self) -> bool:
        """Whether each row has one level, and the levels are independent."""
        return type(self) is GroupingFactor and self.special is None and self.members is None

    @cached_property
    def levels(self) -> Any:
        """The ids, as a pandas Index."""
        import pandas as pd

        if self.combinations is None:
            return pd.Index(self.variable_levels[0], name=self.name)
        return pd.Index(combination_labels(self.variable_levels, self.combinations), name=self.name)


class HeldColumns(NamedTuple):
    """Coefficients with stated values. Their columns of X are zero, and what they add is in the offset."""

    values: np.ndarray  # for each column, NaN if it is free
    predictor: np.ndarray | None  # for each row; None if the values go by trait, and each trait has yet to take its own


@dataclass(eq=False)
class Design:
    """The complete rows of a table as float64 arrays, none of which shares memory with the table."""

    formula: str
    response_name: str
    y: np.ndarray  # (n,), or (n, c) for cbind(); NaN where a trait is missing
    response_labels: tuple[Any, ...] | None  # of the categories; for a binary response, those of 0 and of 1
    offset: np.ndarray | None
    X: Matrix  # (n, p), in Fortran order or sparse
    fixed_names: list[str]
    fixed_terms: dict[str, slice]  # "Intercept" is a term too
    factors: list[GroupingFactor]
    row_values: dict[str, np.ndarray]
    rows: np.ndarray | None  # positions of the kept rows in the table; None if all are kept
    n_input: int
    index: Any  # the table's pandas index, dropped rows included, or None
    encoder: Encoder
    response_names: list[str]  # one for each column of y
    row_labels: dict[str, Factor]
    predictors: dict[str, np.ndarray | Factor]  # the columns behind X and the offset: a table for `encoder`
    held: HeldColumns | None = None
    flat: Sequence[Flat] = ()  # fixed effects beside those of X, with proper priors

    @property
    def n_dropped(self) -> int:
        return self.n_input - len(self.y)

    @property
    def n_first(self) -> int | None:
        """The number of rows that it had at first, if it has taken more."""
        return self.encoder.memos.get(FIRST_ROWS, {}).get("count")

    @property
    def trait_labels(self) -> list[Any]:
        """Of each trait's categories."""
        return self.encoder.memos.get(CATEGORIES_OF_TRAITS, {}).get("labels", [()] * len(self.response_names))

    def holding(self, values: np.ndarray) -> "Design":
        """With each coefficient at its value, unless that is NaN."""
        if np.isnan(values).all():
            return self
        is_free, predictor = np.isnan(values), self.X @ np.nan_to_num(values)
        X = self.X.copy() if is_sparse(self.X) else self.X * is_free
        if is_sparse(X):
            X.data *= is_free[X.indices]
            values_of_rows, places = to_slots(X)
            if not values_of_rows[:, places.min(axis=0) < places.max(axis=0)].any():  # no sparse column is left
                X = to_dense(X, "a model matrix", "put the given levels in an offset() instead")
        offset = predictor if self.offset is None else self.offset + predictor
        return replace(self, X=X, offset=offset, held=HeldColumns(values, predictor))

    def with_columns(self, columns: np.ndarray) -> "Design":
        """Only these of X's, which increase."""
        ends = {name: columns.searchsorted([span.start, span.stop]).tolist() for name, span in self.fixed_terms.items()}
        terms = {name: slice(start, stop) for name, (start, stop) in ends.items() if start < stop}
        names, held = [self.fixed_names[j] for j in columns], self.held
        held = held and held._replace(values=held.values.reshape(-1, self.X.shape[1])[:, columns].ravel())
        return replace(self, X=self.X[:, columns], fixed_names=names, fixed_terms=terms, held=held)

    def with_dense_X(self, reason: str) -> "Design":
        """`reason` names what cannot use a sparse one."""
        if not is_sparse(self.X):
            return self
        way_out = f"{reason} needs it dense, so write a factor with many levels as (1 | g)"
        return replace(self, X=to_dense(self.X, "a model matrix", way_out))


def build_design(
    formula: str,
    data: Any,
    *,
    contrasts: Mapping[str, Any] | None = None,
    functions: Mapping[str, Callable] | None = None,
    row_values: Mapping[str, Any] | None = None,
    row_labels: Mapping[str, Any] | None = None,
    traits: bool = False,
    categorical_response: bool | ResponseReader = False,
    optional: Collection[str] = (),
    sparse: bool = False,
    with_response: bool = True,
    trait_readers: Sequence[ResponseReader | None] = (),
) -> Design:
    """Evaluate `formula` on the rows of `data` that are complete in the columns it uses and in `row_values`.

    `row_values` holds further numbers for each row, such as weights, each as a column's name or an array; entries that
    are None are left out. `row_labels` likewise holds labels. With `traits`, a row needs only one of cbind()'s columns.
    With `categorical_response` the response may be two labels, of which the second becomes 1. It may instead be a
    function that reads the response, and `trait_readers` has one for each trait, or None for one of numbers.
    A row that lacks a grouping column named in `optional` is kept, with zeros in that factor's Z. The same holds for
    any grouping column that is missing in exactly the same rows, as a copy is.
    With `sparse`, X is a sparse array if a term has many levels. Unless `with_response`, y is all zeros.
    """
    contrast_of = {name: as_contrast(kind) for name, kind in _mapping(contrasts, "contrasts").items()}
    functions = _checked_functions(functions)
    if not isinstance(formula, str):
        raise TypeError(f"formula must be text such as 'y ~ x + (1 | g)', not {type(formula).__name__}")
    table = Table(data, {})
    formula = with_long_series(formula, table)
    terms = model_terms(formula, table.keys)
    variables = terms.variables()
    check_contrast_names(variables, table.keys)
    _check_names(terms, table)

    # The columns that are read, and the rows that are complete in them.
    used = {name: table[name] for variable in variables for name in names_in(variable) if name in table.keys}
    extra = {
        name: _row_column(table, name, x) for name, x in _mapping(row_values, "row_values").items() if x is not None
    }
    labels = {
        name: table.as_given(x) if isinstance(x, str) else table.read(x, name)
        for name, x in _mapping(row_labels, "row_labels").items()
    }
    trait_nodes = _trait_nodes(terms.response) if traits else {}
    whole, others = Frame(table, None, used, {}, functions), [*extra.values(), *labels.values()]
    rows, spared, limits = usable_rows(whole, terms, others, trait_nodes, optional, with_response)
    frame = Frame(table, rows, used, {}, functions)
    if frame.n_rows == 0:
        raise _no_rows(used | extra | labels)

    # The response and the matrices, on those rows.
    if with_response and trait_readers and len(trait_readers) != len(trait_nodes):
        raise ValueError(f"family lists {len(trait_readers)} traits, but there are {len(trait_nodes) or 1}")
    if trait_nodes:
        read = [_trait(frame, node, reader) for node, reader in zip_longest(trait_nodes.values(), trait_readers)]
        y, response_labels = np.column_stack([values for values, _ in read]), None
        if any(own for _, own in read):
            frame.memos[CATEGORIES_OF_TRAITS] = {"labels": [list(own) for _, own in read]}
    elif not with_response:
        y, response_labels = np.zeros(frame.n_rows), None
    elif limits is not None:
        y, response_labels = limits if rows is None else limits[rows], None
    else:
        y, response_labels = _response(frame, terms.response, categorical_response)
    name = label(terms.response)
    response_names = list(trait_nodes) or ([name] if y.ndim == 1 else [f"{name}[{j + 1}]" for j in range(y.shape[1])])
    matrices = Matrices(frame, {}, contrast_of)
    if sparse and matrices.suits_sparse(terms.fixed):
        X, (fixed_names, fixed_terms) = matrices.sparse_fixed(terms.fixed), matrices.fixed_names(terms.fixed)
    else:
        X, fixed_names, fixed_terms = matrices.fixed(terms.fixed)
    offset = matrices.offset(terms.offsets)
    factors = [_grouping_factor(matrices, grouping, spared.get(grouping.name)) for grouping in terms.groupings]
    _check_distinct(factors)
    _check_contrasts_used(contrast_of, matrices)
    behind_X = {name for node in terms.predictors(slopes=False) for name in names_in(node)}
    groups = [{"levels": list(map(plain, f.variable_levels)), "combinations": f.combinations} for f in factors]
    for factor, grouping in zip(factors, terms.groupings, strict=True):
        if not factor.is_smooth:
            factor.variable_levels = ids_as_given(factor.variable_levels, grouping, table.clocks)
    frame.memos.update(whole.memos | frame.memos)  # with what a censored response learnt
    return Design(
        formula=formula,
        response_name=label(terms.response),
        y=y,
        response_labels=response_labels,
        offset=offset,
        X=X,
        fixed_names=fixed_names,
        fixed_terms=fixed_terms,
        factors=factors,
        row_values={name: _row_numbers(frame, name, column) for name, column in extra.items()},
        rows=rows,
        n_input=len(table),
        index=table.index,
        encoder=Encoder(
            formula, list(used), list(terms.dot), frame.memos, matrices.codings, groups, frame.called, table.clocks
        ),
        response_names=response_names,
        predictors={name: _own(frame, used[name]) for name in used if name in behind_X},
        row_labels={name: _row_factor(frame, name, column) for name, column in labels.items()},
    )


def usable_rows(
    whole: Frame,
    terms: ModelTerms,
    others: list[Column],
    traits: dict[str, Node],
    optional: Collection[str],
    with_response: bool,
) -> tuple[np.ndarray | None, dict[str, np.ndarray], np.ndarray | None]:
    """Those that are complete, in `others` too; the columns that are `_spared`; and a censored response's limits."""
    table, is_surv = whole.table, is_censored(terms.response)
    used = {name: table[name] for name in whole.columns}
    limits = censoring_limits(whole, terms.response) if is_surv else None
    variables = terms.variables()[bool(traits) or is_surv or not with_response :]
    memberships = [node for node in variables if isinstance(node, Special)]
    variables = [node for node in variables if not isinstance(node, Special)]
    needed = {name: used[name] for name in needed_names(variables) if name in used}
    for term in memberships:  # one is enough
        lacks_all = ~np.any([has_value(whole, node) for node in term.variables], axis=0)
        needed[term.name] = Column(lacks_all, lacks_all if lacks_all.any() else None)
    needed |= _lacking_every_trait(used, traits) if traits else {}
    if limits is not None and (is_blank := np.isnan(limits).all(axis=1)).any():
        needed[label(terms.response)] = Column(is_blank, is_blank)
    spared = _spared(terms, used, optional) if optional else {}
    rows = complete_rows([*(column for name, column in needed.items() if name not in spared), *others])
    return Frame(table, rows, used, dict(whole.memos), whole.functions).rows_with_values(variables), spared, limits


def ids_as_given(levels: list[np.ndarray], grouping: Grouping, clocks: Mapping[str, Clock] | None) -> list[np.ndarray]:
    """The levels of a grouping factor's variables, with the time zone that their column had."""
    zones = [(clocks or {}).get(label(variable), ("", None))[1] for variable in grouping.variables]
    return list(map(in_zone, levels, zones))


def _mapping(value: Any, name: str) -> Mapping[str, Any]:
    if value is not None and not isinstance(value, Mapping):
        raise TypeError(f"{name} must be a dict, not {type(value).__name__}")
    return value or {}


def _checked_functions(functions: Any) -> Mapping[str, Callable]:
    functions = _mapping(functions, "functions")
    for name, function in functions.items():
        if name in SPECIALS:
            raise ValueError(f"{name}() is a term of the formula language; give your function another name")
        if not callable(function):
            raise TypeError(f"functions[{name!r}] must be callable, not {type(function).__name__}")
    return functions


def _check_names(terms: ModelTerms, table: Table) -> None:
    for name in terms.names:
        if name not in table.keys and name not in CONSTANTS and name not in OPTIONS:
            raise table.lacks(name)


def _check_distinct(factors: list[GroupingFactor]) -> None:
    if len({factor.name for factor in factors}) < len(factors):
        raise ValueError("a grouping column is named like an interaction of others; rename it in the data")


def _check_contrasts_used(names: Collection[str], matrices: Matrices) -> None:
    if unused := [name for name in names if name not in matrices.contrasts_used]:
        raise ValueError(
            f"contrasts names {examples(unused)}, but the formula has no such factor among its predictors; "
            "check the spelling, and wrap a numeric column in factor()"
        )


def _no_rows(columns: dict[str, Column]) -> ValueError:
    counts = [f"{name!r} in {c.missing.sum():,}" for name, c in columns.items() if c.missing is not None]
    if not counts:
        return ValueError("the data has no rows")
    return ValueError(f"no rows are left once those with missing values are dropped: {', '.join(counts[:20])}")


def _row_column(table: Table, name: str, values: Any) -> Column:
    return table[values] if isinstance(values, str) else table.read(values, name)


def _row_numbers(frame: Frame, name: str, column: Column) -> np.ndarray:
    with about(name):
        values = numeric(frame.finite(frame.keep(column.values), "it"))
        if values.ndim != 1:
            raise ValueError(f"it must have one value a row, but its shape is {values.shape}")
        return values.copy()


def _own(frame: Frame, column: Column) -> np.ndarray | Factor:
    has_gaps = column.missing is not None and frame.lacking(column).any()  # as is.na() allows
    values = frame.keep(column.marked() if has_gaps else column.values)
    return values.copy() if values is column.values and isinstance(values, np.ndarray) else values


def _row_factor(frame: Frame, name: str, column: Column) -> Factor:
    with about(name):
        factor = categorical(frame.keep(column.values))
        return Factor(factor.codes.copy(), factor.levels)


def _trait_nodes(response: Node) -> dict[str, Node]:
    """The arguments of a cbind() of several, by name."""
    if not isinstance(response, Call) or response.function != "cbind" or len(response.arguments) < 2:
        return {}
    nodes = {keyword or label(node): node for keyword, node in response.arguments}
    if len(nodes) < len(response.arguments):
        raise ValueError(f"{label(response)} has the same trait twice")
    return nodes


def _lacking_every_trait(used: dict[str, Column], traits: dict[str, Node]) -> dict[str, Column]:
    """A column that is missing where all the traits are, if there are such rows."""
    masks = [[used[name].missing for name in needed_names([node]) if name in used] for node in traits.values()]
    gaps = [[mask for mask in own if mask is not None] for own in masks]
    if not all(gaps):
        return {}
    lacks_all = np.logical_and.reduce([np.logical_or.reduce(own) for own in gaps])
    return {"": Column(lacks_all, lacks_all)} if lacks_all.any() else {}


def _trait(frame: Frame, node: Node, reader: ResponseReader | None) -> tuple[np.ndarray, tuple[Any, ...]]:
    """Its values, and the labels of any categories."""
    own, present = trait_frame(frame, node)
    if not present.any():
        raise ValueError(f"{label(node)} is missing in every row that is otherwise complete; remove it from cbind()")
    values = np.full(frame.n_rows, np.nan)
    values[present], labels = _response(own, node, reader) if reader else (own.numbers(node), ())
    if own.memos:
        frame.memos[f"the trait {node}"] = own.memos
    return values, labels


def trait_frame(frame: Frame, node: Node) -> tuple[Frame, np.ndarray]:
    """The rows that have a trait, from which alone it learns; and their mask."""
    frame = copy(frame)
    frame.memos = dict(frame.memos.get(f"the trait {node}", {}))
    with about(label(node)):
        gaps = [frame.lacking(frame.table[name]) for name in needed_names([node]) if name in frame.columns]
        present = ~(
            frame.with_gaps().gaps(node)
            if tests_missing(node)
            else np.any([np.zeros(frame.n_rows, bool), *gaps], axis=0)
        )
    return frame if present.all() else frame.on_rows(present), present


def _response(frame: Frame, node: Node, allow_labels: bool | ResponseReader) -> tuple[np.ndarray, Any]:
    with about(label(node)):
        value = frame.column(node)
        if callable(allow_labels):
            return allow_labels(value, label(node))
        if allow_labels and isinstance(value, Factor):
            value = value.observed()
            if len(value.levels) == 2:
                return value.codes.astype(np.float64), tuple(value.levels.tolist())
            if not value.declared and isinstance(value.levels[0], str):
                refuse_misread_numbers(value.levels)
            raise ValueError(
                f"a binary response has two labels, but this has {examples(level_names(value.levels))}; "
                "write the success as a comparison, such as (y == 'yes'), or use family='ordinal' or 'categorical'"
            )
        y = np.array(numeric(value), order="C")
        is_logical = isinstance(value, np.ndarray) and value.dtype == bool and value.ndim == 1
        return y[:, 0] if y.shape[1:] == (1,) else y, (False, True) if allow_labels and is_logical else None


def _spared(terms: ModelTerms, used: dict[str, Column], optional: Collection[str]) -> dict[str, np.ndarray]:
    """The columns that may be missing, and where they are. They serve only as a whole grouping factor."""
    alone = [g for g in terms.groupings if [*map(type, g.variables)] == [Name] and not g.special]
    others = [terms.response, *terms.predictors(slopes=True)]
    others += [variable for g in terms.groupings if g not in alone for variable in g.variables]
    needed = {name for variable in others for name in names_in(variable)}
    gaps = {g.name: gap for g in alone if g.name in used.keys() - needed and (gap := used[g.name].missing) is not None}
    return {name: gap for name, gap in gaps.items() if any(np.array_equal(gap, gaps[o]) for o in optional if o in gaps)}


def _grouping_factor(matrices: Matrices, grouping: Grouping, missing: np.ndarray | None) -> GroupingFactor:
    frame, special = matrices.frame, grouping.special
    if special and special.is_smooth:
        (codes, basis), (Z, columns, blocks, _) = matrices.smooth(special), matrices.random(grouping)
        penalties, ids = frame.memos[special.name]["penalties"], np.arange(1, basis.shape[1] + 1)
        own: dict[str, Any] = {
            "special": special,
            "basis": basis,
            "penalties": penalties if len(penalties) > 1 else None,
        }
        return GroupingFactor(grouping.name, codes, len(ids), Z, columns, blocks, [ids], None, **own)
    if term := membership_of(grouping.variables):
        (members, ids), (Z, columns, blocks, structures) = read_members(frame, term), matrices.random(grouping)
        fields = grouping.name, members.codes[0], len(ids), Z, columns, blocks, [ids], None
        return GroupingFactor(*fields, structures=structures, members=members)
    if missing is not None:
        # Rows without a level borrow that of the first row with one.
        rows = np.arange(len(missing)) if frame.rows is None else frame.rows
        if (missing := missing[rows]).all():
            raise ValueError(f"{grouping.name} is missing in every row that is otherwise complete; remove its term")
        rows = np.where(missing, rows[missing.argmin()], rows)
        frame = Frame(frame.table, rows, frame.columns, frame.memos, frame.functions)
    parts = [frame.labels(variable) for variable in grouping.variables]
    codes, combinations = (parts[0].codes, None) if len(parts) == 1 else combine(parts)
    n_levels = len(parts[0].levels if combinations is None else combinations)
    Z, columns, blocks, structures = matrices.random(grouping)
    if missing is not None:
        Z = Z * ~missing[:, None]
    levels = [part.levels for part in parts]
    return GroupingFactor(
        grouping.name, codes, n_levels, Z, columns, blocks, levels, combinations, structures=structures, special=special
    )
