"""A design with more rows. They are coded as the first were, but their factors may have new levels."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from .design import (
    FIRST_ROWS,
    Design,
    GroupingFactor,
    _grouping_factor,
    _own,
    _row_column,
    _row_factor,
    _row_numbers,
    _trait_nodes,
    ids_as_given,
    spans_of,
    trait_frame,
    usable_rows,
)
from .evaluate import Frame, about
from .factor import Factor, Finder, level_names, plain
from .levels import ChunkFrame, combined, concatenated
from .matrix import INTERCEPT, Matrices, Variable
from .membership import Members
from .sparse import from_slots, is_sparse, to_slots
from .specials import Special
from .syntax import Name, Node, label
from .table import Table, examples
from .terms import Grouping
from .values import Memo, categorical, numeric, scores_of

_MARGIN, _MOST_BEYOND = 0.1, 0.05  # of a smooth's first range, and of the rows


class NewRows:
    """A table that is to follow a design's. `rows` are those that can be used. The arguments are `build_design`'s."""

    def __init__(
        self,
        design: Design,
        data: Any,
        row_values: Mapping[str, Any],
        row_labels: Mapping[str, Any],
        *,
        optional: Collection[str] = (),
        traits: bool = False,
        with_response: bool = True,
    ) -> None:
        self.design, encoder = design, design.encoder
        self.table, self.terms = (table := Table(data, encoder.clocks)), encoder._terms
        self.encoder = replace(encoder, memos=dict(encoder.memos), codings=dict(encoder.codings))
        self.used = {name: table[name] for name in encoder.columns}
        self.values = {name: _row_column(table, name, row_values[name]) for name in design.row_values}
        self.labels = {
            name: table.as_given(x) if isinstance(x := row_labels[name], str) else table.read(x, name)
            for name in design.row_labels
        }
        self.traits = _trait_nodes(self.terms.response) if traits else {}
        others = [*self.values.values(), *self.labels.values()]
        whole = Frame(table, None, self.used, self.encoder.memos, encoder.functions)
        rows, self.spared, self.limits = usable_rows(whole, self.terms, others, self.traits, optional, with_response)
        self.rows = np.arange(len(table)) if rows is None else rows
        if "weights" in self.values:
            self.rows = self.rows[_row_numbers(self._frame(self.rows), "weights", self.values["weights"]) != 0]

    def _frame(self, rows: np.ndarray) -> Frame:
        return self.encoder._frame(self.table, rows)

    def response(self, rows: np.ndarray, are_categories: bool = False) -> np.ndarray:
        """Labels keep their first meaning, even if the new rows have only one of them."""
        frame, design = self._frame(rows), self.design
        if self.limits is not None:
            return self.limits[rows]
        if not self.traits:
            y = _scores(frame, self.terms.response, design.response_labels or (), are_categories)
            return y.reshape(len(rows), *design.y.shape[1:])
        y = np.full((len(rows), len(self.traits)), np.nan)
        for column, node, labels in zip(y.T, self.traits.values(), design.trait_labels, strict=True):
            own, present = trait_frame(frame, node)
            if not own.memos:  # a file may lack them, and then nothing may be learnt from these rows
                own = ChunkFrame(own.table, own.rows, own.columns, {}, own.functions)
            if present.any():
                column[present] = _scores(own, node, labels, bool(labels))
        return y

    def appended(self, rows: np.ndarray, y: np.ndarray) -> Design:
        """With these of the `rows`, whose responses are y."""
        design, table, frame = self.design, self.table, self._frame(rows)
        own = replace(design, rows=None if len(rows) == len(table) else rows, n_input=len(table), index=table.index)
        if not len(rows):
            return replace(design, **_row_places([design, own]), encoder=self.encoder)
        self._add_fixed_levels(frame)
        matrices, own.encoder = Matrices(frame, self.encoder.codings, {}), self.encoder
        own.y, own.offset = y, matrices.offset(self.terms.offsets)
        own.predictors = {key: _own(frame, self.used[key]) for key in design.predictors}
        own.row_values = {key: _row_numbers(frame, key, self.values[key]) for key in design.row_values}
        own.X = matrices.sparse_fixed(self.terms.fixed) if is_sparse(design.X) else matrices.fixed(self.terms.fixed)[0]
        own.fixed_names, own.fixed_terms = matrices.fixed_names(self.terms.fixed)
        if INTERCEPT in own.fixed_terms.keys() - design.fixed_terms.keys():  # as in an ordinal model's scale
            own = own.with_columns(np.arange(1, own.X.shape[1]))
        factors = [self._factor(matrices, *pair) for pair in zip(design.factors, self.terms.groupings, strict=True)]
        groups = [{"levels": list(map(plain, f.variable_levels)), "combinations": f.combinations} for f in factors]
        return replace(
            _stacked([design, own]),
            factors=factors,
            row_labels={
                key: united(x, _row_factor(frame, key, self.labels[key]), key, self.labels[key].values)
                for key, x in design.row_labels.items()
            },
            encoder=replace(self.encoder, groups=groups),
        )

    def _add_fixed_levels(self, frame: Frame) -> None:
        """Each gets a column of its own, so that the earlier columns keep their meaning."""
        codings = self.encoder.codings
        slopes = {str(v) for g in self.terms.groupings for term in g.terms for v in term.effects.variables()}
        slopes |= {str(g.special.by) for g in self.terms.groupings if g.special}
        for node in self.terms.predictors(slopes=True):
            if "levels" not in (own := codings.get(str(node), {})):
                continue
            with about(label(node)):
                levels = plain(categorical(frame.column(node)).observed().levels)
                unseen = levels[Finder(own["levels"])(levels) < 0]
                if not len(unseen):
                    continue
                if (unseen.dtype == object) != (own["levels"].dtype == object):
                    raise ValueError("its levels are numbers in some rows and text in others; use one kind")
                if str(node) in slopes:
                    raise ValueError(
                        f"its new level {examples(level_names(unseen))} would add a column to a random term, and the "
                        "first prior of that term's variances has none for it; sample all the rows anew"
                    )
                codings[str(node)] = _with_levels(own, unseen)

    def _factor(self, matrices: Matrices, earlier: GroupingFactor, grouping: Grouping) -> GroupingFactor:
        frame, missing = matrices.frame, self.spared.get(grouping.name)
        if missing is not None and missing[frame.rows].all():
            codes, Z = np.pad(earlier.codes, (0, frame.n_rows), "edge"), np.pad(earlier.Z, [(0, frame.n_rows), (0, 0)])
            return replace(earlier, codes=codes, Z=Z)
        later = _grouping_factor(matrices, grouping, missing)
        whole = replace(earlier, Z=np.vstack([earlier.Z, later.Z]))
        if earlier.basis is not None and grouping.special:
            term, points = grouping.special, np.transpose(matrices.coordinates(grouping.special))
            n_rows = len(whole.Z) + frame.memos.get(FIRST_ROWS, {}).get("set aside", 0)
            frame.memos[term.name] = _with_points(frame.memos[term.name], term, points, n_rows)
            codes = np.concatenate([earlier.codes, len(earlier.basis) + later.codes], dtype=np.int32)
            return replace(whole, codes=codes, basis=np.vstack([earlier.basis, later.basis]))  # type: ignore[list-item]
        later.variable_levels = ids_as_given(later.variable_levels, grouping, self.table.clocks)
        columns = [self.table[node.name].values if isinstance(node, Name) else None for node in grouping.variables]
        pairs = zip(_by_level(earlier), _by_level(later), columns, strict=True)
        parts = [united(first, second, earlier.name, column) for first, second, column in pairs]
        places, whole.combinations = combined(parts)
        old, new = np.split(places, [earlier.n_levels])
        whole.codes, whole.variable_levels = np.r_[old[earlier.codes], new[later.codes]], [x.levels for x in parts]
        whole.n_levels = int(places.max()) + 1
        if earlier.members and later.members:
            codes = np.hstack([old[earlier.members.codes], new[later.members.codes]])
            whole.members = Members(codes, np.hstack([earlier.members.weights, later.members.weights]))
        return whole


class Piece(NamedTuple):
    """Some rows of a design, coded as they were when they came."""

    design: Design
    places: Sequence[np.ndarray] = ()  # by grouping factor: where the levels of the earlier pieces stand among its own


def some_rows(design: Design, rows: np.ndarray) -> Design:
    """With all the columns, levels and codings. Where its rows stood in their table is left to the caller."""

    def of_factor(own: GroupingFactor) -> GroupingFactor:
        members = own.members and Members(*(x.take(rows, axis=1) for x in own.members))
        own = replace(own, codes=own.codes[rows], Z=own.Z[rows], members=members)
        if own.basis is not None:
            used, codes = np.unique(own.codes, return_inverse=True)
            own.basis, own.codes = own.basis[used], codes.astype(np.int32)
        return own

    if is_sparse(design.X):
        values, places = to_slots(design.X)
        X = from_slots(values[rows], places[rows], design.X.shape[1])
    else:
        X = np.asfortranarray(design.X[rows])
    return replace(
        design,
        y=design.y[rows],
        offset=None if design.offset is None else design.offset[rows],
        X=X,
        factors=list(map(of_factor, design.factors)),
        row_values={key: x[rows] for key, x in design.row_values.items()},
        predictors={key: x[rows] for key, x in design.predictors.items()},
    )


def piece_after(earlier: Design, whole: Design) -> Piece:
    """The rows that were appended to `earlier`, which has a row of each of its levels and counts as no input."""
    count, places = len(earlier.y), []
    for old, new in zip(earlier.factors, whole.factors, strict=True):
        places.append(np.arange(old.n_levels, dtype=np.int32))
        if not old.is_smooth:
            places[-1][(old.members or old).codes] = (new.members or new).codes[..., :count]
    return Piece(some_rows(whole, np.arange(count, len(whole.y))), places)


def joined(pieces: Sequence[Piece]) -> Design:
    """The design of all their rows."""
    whole, factors = _stacked([own.design for own in pieces]), []
    for f, last in enumerate(whole.factors):
        parts: list[Any] = [own.design.factors[f] for own in pieces]
        factor = replace(last, Z=np.vstack([own.Z for own in parts]))
        if last.is_smooth:
            factor.basis = np.vstack([own.basis for own in parts])
            places = np.split(np.arange(len(factor.basis)), np.cumsum([len(own.basis) for own in parts[:-1]]))
        else:
            places = [np.arange(last.n_levels)]
            for piece in pieces[:0:-1]:
                places.insert(0, places[0][piece.places[f]])
        pairs = zip(places, parts, strict=True)
        factor.codes = np.hstack([at[(own.members or own).codes] for at, own in pairs], dtype=np.int32)
        if last.members:
            factor.members = Members(factor.codes, np.hstack([own.members.weights for own in parts]))
            factor.codes = factor.codes[0]
        factors.append(factor)
    return replace(whole, factors=factors)


def _row_places(designs: Sequence[Design]) -> dict[str, Any]:
    """Of their rows, among those of all their tables."""
    *starts, n_input = accumulate((own.n_input for own in designs), initial=0)
    rows = np.concatenate(
        [
            at + (np.arange(own.n_input) if own.rows is None else own.rows)
            for at, own in zip(starts, designs, strict=True)
        ]
    )
    first, *others = indexes = [own.index for own in designs]
    index = None if any(own is None for own in indexes) else first.append(others)
    return {"rows": None if len(rows) == n_input else rows, "n_input": n_input, "index": index}


def _stacked(designs: Sequence[Design]) -> Design:
    """The last, with the rows of all but for their labels and grouping factors. A column that some lack is zero."""
    last, offsets = designs[-1], [own.offset for own in designs if own.offset is not None]
    if is_sparse(last.X):
        encoder = last.encoder
        coded = [
            own.X
            if own.X.shape[1] == last.X.shape[1]
            else Matrices(encoder.frame(own.predictors), encoder.codings, {}).sparse_fixed(encoder._terms.fixed)
            for own in designs
        ]
        values, places = map(np.vstack, zip(*map(to_slots, coded), strict=True))
        X = from_slots(values, places, last.X.shape[1])
    else:
        columns = {name: place for place, name in enumerate(last.fixed_names)}
        X = np.zeros((sum(len(own.y) for own in designs), len(columns)), order="F")
        for own, span in zip(designs, spans_of(len(own.y) for own in designs), strict=True):
            X[span, [columns[name] for name in own.fixed_names]] = own.X

    def column(key: str, some: Sequence[Design]) -> np.ndarray | Factor:
        half = len(some) // 2
        return (
            concatenated(column(key, some[:half]), column(key, some[half:]), key) if half else some[0].predictors[key]
        )

    return replace(
        last,
        **_row_places(designs),
        y=np.concatenate([own.y for own in designs]),
        X=X,
        offset=np.concatenate(offsets) if offsets else None,
        row_values={key: np.concatenate([own.row_values[key] for own in designs]) for key in last.row_values},
        predictors={key: column(key, designs) for key in last.predictors},
    )


def _with_levels(coding: Memo, unseen: np.ndarray) -> Memo:
    """Contrasts other than a reference level's stay those among the earlier levels."""
    earlier, levels = Variable("", np.arange(len(coding["levels"]), dtype=np.int32), coding), [coding["levels"], unseen]
    if earlier.has_indicators(False):
        return coding | {"levels": np.concatenate(levels)}
    rows = earlier.rows(False)
    matrix = np.pad(rows.astype(float), (0, len(unseen)))
    matrix[len(rows) :, -len(unseen) :] = np.eye(len(unseen))
    names = [name[1:-1] for name in earlier.names(False)] + level_names(unseen)
    return coding | {"levels": np.concatenate(levels), "contrast": "matrix", "matrix": matrix, "names": names}


def _scores(frame: Frame, node: Node, labels: Any, are_categories: bool) -> np.ndarray:
    """`labels` are those of the categories, or of 0 and 1."""
    with about(label(node)):
        value = frame.column(node)
        if not (are_categories or isinstance(value, Factor)) and tuple(labels) in ((), (False, True)):
            return numeric(value)
        own = categorical(value)
        places = Finder(plain(np.array(labels, None if are_categories and not isinstance(labels[0], str) else object)))
        if ((found := places(own.levels)) < 0).any():
            unseen = examples(level_names(own.levels[found < 0]))
            raise ValueError(f"the earlier rows have no such response as {unseen}")
        return (scores_of(tuple(labels))[found] if are_categories else found.astype(float)).take(own.codes)


def _with_points(memo: Memo, term: Special, points: np.ndarray, n_rows: int) -> Memo:
    """A smooth's memo after more rows. Beyond its basis a curve cannot bend, so few of all `n_rows` may lie there."""
    reach = np.asarray(memo.get("reach", memo["ranges"]))
    if knots := term.options.get("knots"):
        reach = np.array([np.minimum(reach[0], knots[0]), np.maximum(reach[1], knots[-1])])
    is_beyond = np.abs(points - reach.mean(axis=0)) > (0.5 + _MARGIN) * (reach[1] - reach[0])
    count = memo.get("rows beyond", 0) + int(
        (is_beyond & [own["kind"] != "cc" for own in memo["margins"]]).any(1).sum()
    )
    if count > _MOST_BEYOND * n_rows:
        raise ValueError(
            f"{count:,} of {n_rows:,} rows lie beyond the range of the first basis of {term.name}, where it cannot "
            "bend; sample all the rows anew, or from the start list knots= over the whole range, or use rw2()"
        )
    points = np.vstack([memo["ranges"], points])
    return memo | {"reach": reach, "rows beyond": count, "ranges": np.array([points.min(axis=0), points.max(axis=0)])}


def _by_level(factor: GroupingFactor) -> list[Factor]:
    """Each variable's value at each level."""
    codes = [np.arange(factor.n_levels)] if factor.combinations is None else factor.combinations.T
    return [Factor(own.astype(np.int32), levels) for own, levels in zip(codes, factor.variable_levels, strict=True)]


def united(first: Factor, second: Factor, name: str, column: Any) -> Factor:
    """One after the other. New levels stand in the order that the new `column` declares, if that has the earlier ones
    as they were. Otherwise levels that were sorted stay so, and after others the new ones come last.
    """
    with about(name):
        places = Finder(plain(first.levels))(second.levels).copy()
    unseen = second.levels[places < 0]
    if len(unseen) and (unseen.dtype.kind in "iuf") != (first.levels.dtype.kind in "iuf"):
        raise ValueError(f"the ids of {name} are numbers in some rows and text in others; use one kind")
    places[places < 0] = len(first.levels) + np.arange(len(unseen))
    levels = np.concatenate([first.levels, unseen]) if len(unseen) else first.levels
    whole = replace(
        first, codes=np.concatenate([first.codes, places.take(second.codes)], dtype=np.int32), levels=levels
    )
    if len(unseen) and isinstance(column, Factor) and column.declared:
        ranks = Finder(plain(column.levels))(levels)
        if (ranks >= 0).all() and (np.diff(ranks[: len(first.levels)]) > 0).all():
            return whole.reordered(ranks.argsort())
    return whole.sorted() if np.array_equal(first.sorted().levels, first.levels) else whole
