"""The cross-products of a model that was stated with its rows, and the adding of more rows to them.

Beside the sums, the model keeps a few witnesses: a row of each level, and enough rows to span a sparse X. With the new
rows they go through all that states any model, such as relating ids to a pedigree, and so they show where each earlier
level and column now stands. The sums are of the earlier model's whitened columns and of its residuals from least
squares. New rows are expressed in the same columns, so they lose no digits to a large mean.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import scipy
from scipy.linalg import solve_triangular

from hbcore.formula import Design, GroupingFactor
from hbcore.formula.cells import triangle
from hbcore.formula.sparse import Flat, is_sparse
from hbcore.mixed.engines.engine import Engine
from hbcore.mixed.engines.gaussian import ContinuousRows
from hbcore.mixed.engines.summed import RowlessDesign, SummedForm
from hbcore.mixed.equations.whitening import Whitened, refuse_overflow, whiten
from hbcore.mixed.form.known_covariance import SAMPLING
from hbcore.mixed.form.mapping import Part, make_rows
from hbcore.mixed.form.related import RelatedFactor, relation_scale
from hbcore.mixed.form.standard import Response, StandardForm, _weights
from hbcore.mixed.form.sums import Block, Totals, add_up, blocks_of, transform

Blocks = dict[tuple[int, int], Block]
_SPARE = 20  # further witnesses of a sparse X, for each of its slots, so that they span it with room to spare


@dataclass(frozen=True, eq=False)
class DesignSums:
    """Those of a `RowlessDesign`. The blocks go by grouping factor, then by flat factor, and then comes X with the
    response. Those of a relation are by id, even if it has loadings.

    A grouping factor's sums have no constant column. Its `coefficients` make them of Z, and the products of its root
    are weighted means.
    """

    n_input: int
    totals: Totals
    shapes: list[tuple[int, int]]  # the levels and the columns of the blocks' factors
    roots: list[np.ndarray]
    coefficients: list[np.ndarray]
    response: np.ndarray
    blocks: Blocks

    def response_part(self, witnesses: Design) -> ContinuousRows:
        if is_sparse(witnesses.X):
            return of_witnesses(witnesses)
        *others, X = self.coefficients
        if (
            [_shape(own) for own in _factors(witnesses)] != self.shapes[:-1]
            or [own.shape for own in others] != [(len(own.columns),) * 2 for own in witnesses.factors]
            or X.shape[1] != len(witnesses.fixed_names)
        ):
            raise ValueError("the sums are those of another model")
        held = np.full(X.shape[1], np.nan) if witnesses.held is None else witnesses.held.values
        coefficients, response = [*others, X * np.isnan(held)], self.response - X @ np.nan_to_num(held)
        design = RowlessDesign(witnesses, self.n_input, self.totals, self.roots, coefficients, response, self.blocks)
        return GrownForm(design).response_part()


def of_witnesses(design: Design) -> ContinuousRows:
    """They are all that a sparse X needs, since it only recodes the draws of the model with wide levels."""
    return ContinuousRows(StandardForm(design), design.y)


class GrownForm(SummedForm):
    def _whiten_term(self, factor: GroupingFactor, term: slice) -> Whitened:
        design, f = self.design, self.design.factors.index(factor)
        found = whiten(math.sqrt(len(design.roots[f])) * design.roots[f][:, term], None, False)
        if not found.kept.all():
            return found
        self._bases[f][term, term] = found.to_user
        return replace(found, to_user=design.coefficients[f][term, term] @ found.to_user)

    @property
    def fixed_columns(self) -> np.ndarray:
        """Of the witnesses."""
        return self.design.outline.X[:, self.fixed.kept] @ self.fixed.to_user

    def _parts(self, factor: GroupingFactor, Z: np.ndarray) -> tuple[list[Part], np.ndarray | None]:
        return [], None if (oriented := self._oriented(self.design.factors.index(factor))) is None else oriented[0]

    def _oriented(self, f: int) -> tuple[np.ndarray, int] | None:
        factor: Any = self.design.factors[f] if f < len(self.design.factors) else None
        if getattr(factor, "loadings", None) is None:
            return None
        block = self.design.blocks[f, f]
        return factor.oriented(block.left[own := block.left == block.right], block.values[own, 0, 0])

    def _block(self, a: int, b: int, right: np.ndarray | None = None) -> Block:
        block = super()._block(a, b, right)
        for f in a, b:
            if (oriented := self._oriented(f)) is not None:
                loadings, factor = oriented[0][:, : oriented[1]], self.design.factors[f]
                if a == b and factor.rotated:  # type: ignore[attr-defined]
                    every = np.arange(loadings.shape[1], dtype=np.int32)
                    return Block(every, every, np.tensordot(np.square(loadings[block.left]), block.values, (0, 0)))
                block = _loaded(block, loadings)
            block = block.T
        return block


def _loaded(block: Block, loadings: np.ndarray) -> Block:
    """With the effects behind the loadings in place of the ids on its left."""
    (others, places), (m, r) = np.unique(block.right, return_inverse=True), loadings.shape
    size = math.prod(shape := block.values.shape[1:])
    entries = (places[:, None] * size + np.arange(size)).ravel(), block.left.repeat(size)
    by_id = scipy.sparse.csr_array((block.values.ravel(), entries), (len(others) * size, m))
    values = (by_id.toarray() if 10 * len(places) > m * len(others) else by_id) @ loadings
    left, right = np.arange(r, dtype=np.int32).repeat(len(others)), np.tile(others, r)
    return Block(left, right, values.T.reshape(len(left), *shape))


def sums_suffice(engine: Engine) -> bool:
    """Whether the chains read nothing but cross-products, and those do not grow with the rows."""
    return (
        type(engine.response) is ContinuousRows
        and engine.family.is_gaussian
        and not engine.shrunk
        and engine.form.design.row_values.keys() <= {"weights", "known_se"}
        and all(factor.name != SAMPLING for factor in engine.form.design.factors)
    )


def _factors(design: Design) -> list[Any]:
    return [*design.factors, *design.flat]


def _shape(factor: Any) -> tuple[int, int]:
    return factor.n_levels if getattr(factor, "loadings", None) is None else len(factor.loadings), factor.Z.shape[1]


def _memberships(factor: GroupingFactor | Flat, rows: Any) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The codes and the user's columns of each part of these rows' effects."""
    if isinstance(factor, Flat):
        parts = [(factor.codes, factor.Z)]
    else:
        parts = factor.by_id(factor.Z) if isinstance(factor, RelatedFactor) else factor.memberships(factor.Z)
    return ((codes[rows], Z[rows]) for codes, Z in parts)


def witnesses(design: Design, form: StandardForm, sampled: StandardForm) -> np.ndarray:
    """The rows of `design` to keep. The two forms are those of its model and of its chains."""
    n, chosen = len(design.y), np.zeros(len(design.y) + 1, bool)

    def choose_first(codes: np.ndarray, n_levels: int, rows: np.ndarray) -> np.ndarray:
        np.minimum.at(firsts := np.full(n_levels, n), codes, rows)
        chosen[firsts] = True
        return firsts[firsts < n]

    chosen[0], every = True, np.arange(n)
    for factor in [*design.factors, *sampled.flat]:
        # They show whether a column is an intercept.
        chosen[[own.argmax() for column in factor.Z.T for own in (column != 0, column != 1)]] = True
        for codes, Z in _memberships(factor, slice(None)) if getattr(factor, "basis", None) is None else ():
            if not Z[choose_first(codes, factor.n_levels, every)].any(axis=1).all():
                rows = np.flatnonzero(Z.any(axis=1))
                choose_first(codes[rows], factor.n_levels, rows)
    if form.fixed.flat:
        _span(design.X, form, chosen[:n])
    return np.flatnonzero(chosen[:n])


def _span(X: Any, form: StandardForm, chosen: np.ndarray) -> None:
    """Choose more rows, until they span those of the sparse X."""
    from hbcore.mixed.form.flat import SparseFixed

    def spread(rows: np.ndarray, count: int) -> np.ndarray:
        return rows[:: max(len(rows) // count, 1)]

    rows = spread(np.flatnonzero(~chosen), _SPARE * X.nnz // len(chosen))
    while len(rows):
        chosen[rows] = True
        fixed = SparseFixed(X[np.flatnonzero(chosen)], None, form.has_intercept)
        if (lacking := form.p - np.count_nonzero(fixed.kept)) <= 0:
            return
        rows = spread(np.flatnonzero(~(fixed.is_estimable(X) | chosen)), 2 * lacking)


def _places(earlier: Any, later: Any, kept: np.ndarray) -> np.ndarray | None:
    """Of a factor's earlier levels among the later ones, or None if the earlier rows have changed in it."""
    places = np.arange(_shape(earlier)[0], dtype=np.int32)
    if getattr(earlier, "basis", None) is not None:
        return places
    if isinstance(later, Flat) and not np.isin(later.Z, (0, 1)).all():  # slopes are scaled by their level's own rows
        return None
    before, Z = map(np.concatenate, zip(*_memberships(earlier, kept), strict=True))
    after, later_Z = map(np.concatenate, zip(*_memberships(later, slice(len(kept))), strict=True))
    before, after = before[Z.any(axis=1)], after[Z.any(axis=1)]
    places[before] = after
    return places if np.array_equal(Z, later_Z) and np.array_equal(places[before], after) else None


class _Columns(NamedTuple):
    """Those of the sums of X, of which the first is constant."""

    earlier: np.ndarray  # from the earlier whitened X and residuals
    coefficients: np.ndarray  # of the user's columns, and of the response
    later: np.ndarray  # their values in the new rows


def _fixed_columns(form: StandardForm, standard: Response, names: list[str], X: np.ndarray, y: np.ndarray) -> _Columns:
    """The whitened X, the residuals, and what each column that X dropped or lacked adds to it."""
    p, places = form.p, {name: place for place, name in enumerate(names)}
    earlier = np.array([places[name] for name in form.column_names], int)
    kept, spanned = earlier[form.fixed.kept], np.zeros((p, len(names)))
    if form.dropped and isinstance(form, GrownForm):
        spanned[:, earlier] = form.recoded(form.design.encoder.codings)
    elif form.dropped:
        spanned[:, earlier] = form.fixed.regress(form.weighted(form.design.X.T).T)
    spanned[:, kept] = solve_triangular(form.fixed.to_user, np.eye(p))
    others, whitened = np.setdiff1d(np.arange(len(names)), kept), X[:, kept] @ form.fixed.to_user
    residuals = (y - whitened @ standard.origin) / standard.scale
    own = _Columns(
        np.eye(p + 1, p + 1 + len(others)),
        np.block(
            [
                [spanned, standard.origin[:, None]],
                [np.zeros(len(names)), standard.scale],
                [np.eye(len(names) + 1)[others]],
            ]
        ),
        np.c_[whitened, residuals, X[:, others] - whitened @ spanned[:, others]],
    )
    if form.has_intercept:
        return own
    constant = np.zeros(p + 1) if form.constant is None else np.r_[form.constant, 0]  # a zero is never used
    coefficients = np.pad(own.coefficients, [(1, 0), (0, 0)])
    return _Columns(np.c_[constant, own.earlier], coefficients, np.c_[np.ones(len(y)), own.later])


def _products(design: Design, rows: slice, to_user: list[np.ndarray], X: np.ndarray) -> Blocks:
    """Of some rows, with each factor's columns whitened."""
    factors = [
        (_shape(f)[0], [Part(codes, Z @ own, getattr(f, "basis", None)) for codes, Z in _memberships(f, rows)])
        for f, own in zip(_factors(design), to_user, strict=True)
    ]
    weights = _weights(design)
    return blocks_of(make_rows(factors, X).cross_products(None if weights is None else weights[rows]))


def _earlier_blocks(response: ContinuousRows, to_user: list[np.ndarray]) -> Blocks:
    """Of the form's whitened columns, without a relation's units, and of its standard residuals."""
    form, standard, last = response.form, response.standard, len(to_user)
    if isinstance(form, GrownForm):
        residuals = (form.design.response - form.fixed.columns @ standard.origin) / standard.scale
        bases = [*form._bases, *to_user[len(form.groups) :], np.c_[form.fixed.columns, residuals]]
        pairs = form.design.blocks.items()
        return {(f, g): replace(own, values=transform(own.values, bases[f], bases[g])) for (f, g), own in pairs}
    if any(group.loadings is not None for group in form.groups):  # its Gram has lost the ids
        return _products(form.design, slice(None), to_user, np.c_[form.fixed.columns, response.y])
    order = [*map(form.groups.index, form.by_size), *range(len(form.groups), last + 1)]
    sides = np.split(standard.right_side, np.cumsum([m * k for m, k in form.gram.shapes[:-1]], dtype=int))
    scales, blocks = [*map(relation_scale, _factors(form.design)), 1], {}
    for (a, b), block in blocks_of(form.gram).items():
        f, g, values = order[a], order[b], block.values
        if g == last:
            values = np.dstack([values, sides[a].reshape(values.shape[:2])])
        block = replace(block, values=form.mean_weight * scales[f] * scales[g] * values)
        blocks[min(f, g), max(f, g)] = block if f <= g else block.T
    return blocks


def _keeps_columns(earlier: Design, later: Design, kept: np.ndarray) -> bool:
    """Whether the witnesses have the X that they had, with zeros in its new columns."""
    places = {name: place for place, name in enumerate(later.fixed_names)}
    if not places.keys() >= set(earlier.fixed_names):
        return False
    X = np.zeros((len(kept), len(places)))
    X[:, [places[name] for name in earlier.fixed_names]] = earlier.X[kept]
    return np.allclose(X, later.X[: len(kept)], 1e-14, 0)


def summed(response: ContinuousRows, kept: np.ndarray, later: Design, n_input: int) -> DesignSums | None:
    """Of an earlier model's rows and of new ones, which follow its `kept` witnesses in `later`.

    None if the earlier rows no longer have the columns that were summed, as when a pedigree changes their groups.
    """
    form, standard, new = response.form, response.standard, slice(len(kept), None)
    earlier = form.design.outline if isinstance(form, GrownForm) else form.design
    if len(earlier.flat) != len(later.flat) or not _keeps_columns(earlier, later, kept):
        return None
    places: list[Any] = [_places(*pair, kept) for pair in zip(_factors(earlier), _factors(later), strict=True)]
    if any(own is None for own in places):
        return None

    def net(design: Design) -> np.ndarray:
        return design.y if design.offset is None else design.y - design.offset

    weights = None if (stated := _weights(later)) is None else stated[new]
    to_user = [relation_scale(group.factor) * group.to_user for group in form.groups]
    with np.errstate(over="ignore", invalid="ignore"):
        fixed = _fixed_columns(form, standard, later.fixed_names, later.X[new], net(later)[new])
        columns = [*(f.Z[new] @ own for f, own in zip(later.factors, to_user, strict=True)), fixed.later]
        refuse_overflow(np.array([np.square(own).sum() for own in columns]))
    totals = form.design.totals if isinstance(form, GrownForm) else Totals.of(net(earlier), _weights(earlier))
    totals += Totals.of(net(later)[new], weights)

    # The earlier rows count as the roots of their mean products.
    sizes = np.r_[np.ones(form.p), math.sqrt(standard.total_squares / form.n)]
    unspanned = np.eye(1, fixed.earlier.shape[1]) * (not fixed.earlier[:, 0].any())
    means = [*(np.eye(len(own)) for own in to_user), np.vstack([sizes[:, None] * fixed.earlier, unspanned])]
    before, after = math.sqrt(form.n * form.mean_weight), 1 if weights is None else np.sqrt(weights)[:, None]
    *roots, root = (triangle(np.vstack([before * x, after * own])) for x, own in zip(means, columns, strict=True))

    whitening, last = [*to_user, *[np.eye(1)] * len(later.flat)], len(places)
    blocks, places = _products(later, new, whitening, fixed.later), [*places, np.zeros(1, np.int32)]
    for (f, g), own in _earlier_blocks(response, whitening).items():
        values = np.tensordot(own.values, fixed.earlier, 1) if g == last else own.values
        parts = Block(places[f][own.left], places[g][own.right], values), blocks[f, g]
        blocks[f, g] = add_up([each[each.values.any(axis=(1, 2))] for each in parts])  # an id without rows may be gone
    return DesignSums(
        form.design.n_input + n_input,
        totals,
        [*map(_shape, _factors(later)), (1, len(fixed.coefficients))],
        [*(own / math.sqrt(totals.weight) for own in roots), root],
        [*to_user, fixed.coefficients[:, :-1]],
        fixed.coefficients[:, -1],
        blocks,
    )
