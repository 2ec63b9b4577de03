"""The cross-products of a model that was stated with its rows, and the adding of more rows to them.

The sums are of the model's whitened columns and of its residuals from least squares, which its standard form already
has. New rows are expressed in the same columns, so they lose no digits to a large mean.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_triangular

from hbcore._native.mme.rows import Rows
from hbcore._runtime import single_blas_thread
from hbcore.formula import Design
from hbcore.formula.appending import outline_of
from hbcore.formula.cells import triangle
from hbcore.mixed.engines.engine import Engine
from hbcore.mixed.engines.gaussian import ContinuousRows
from hbcore.mixed.engines.summed import RowlessDesign, summed_engine
from hbcore.mixed.equations.whitening import refuse_overflow
from hbcore.mixed.form.standard import Response, StandardForm, _weights
from hbcore.mixed.form.sums import Block, Totals, add_up, blocks_of, transform


@dataclass(frozen=True, eq=False)
class DesignSums:
    """The lists go by grouping factor, and then comes X with the response. They are those of a `RowlessDesign`."""

    outline: Design  # without rows
    counts: tuple[int, int]  # of the rows that were given, and of those that are used
    weights: tuple[float, float]  # the sums of their logs and of their inverses
    roots: list[np.ndarray]
    coefficients: list[np.ndarray]
    response: np.ndarray
    blocks: dict[tuple[int, int], Block]

    def _engine(self) -> Engine:
        (n_input, n), root = self.counts, self.roots[-1]
        mean, *others = root @ self.response / root[0, 0]
        sd = math.hypot(*others)  # the weighted moments serve, since the first rows have settled the priors
        totals = Totals(n, root[0, 0] ** 2, self.weights[0], mean - sd, mean + sd, mean, n * sd**2, self.weights[1])
        design = RowlessDesign(self.outline, n_input, totals, self.roots, self.coefficients, self.response, self.blocks)
        with single_blas_thread():
            return summed_engine(design)


def sums_suffice(engine: Engine) -> bool:
    """Whether the chains of a model with rows read nothing but dense cross-products."""
    form = engine.form
    return (
        type(engine.response) is ContinuousRows
        and engine.family.is_gaussian
        and not (engine.tails or engine.shrunk or form.flat)
        and form.design.row_values.keys() <= {"weights"}
        and all(f.is_plain and not any(own.rank for own in f.structures.values()) for f in form.design.factors)
    )


class _Columns(NamedTuple):
    """Those of one factor's sums, of which the first is constant."""

    earlier: np.ndarray  # from the orthonormal columns of the earlier rows
    coefficients: np.ndarray  # of the user's columns
    later: np.ndarray  # their values in the new rows


def _with_constant(own: _Columns, constant: np.ndarray) -> _Columns:
    """`constant` makes ones of the earlier rows' orthonormal columns. If none does it is zero, and is never used."""
    coefficients = np.pad(own.coefficients, [(1, 0), (0, 0)])
    return _Columns(np.c_[constant, own.earlier], coefficients, np.c_[np.ones(len(own.later)), own.later])


def _random_columns(to_user: np.ndarray, names: list[str], Z: np.ndarray) -> _Columns:
    is_intercept, identity = np.equal(names, "Intercept"), np.eye(len(names))
    own = _Columns(identity, solve_triangular(to_user, identity), Z @ to_user)
    if not is_intercept[0]:
        own = _with_constant(own, is_intercept)
        own.coefficients[:, is_intercept] = np.eye(len(names) + 1, 1)
    return own


def _fixed_columns(form: StandardForm, standard: Response, later: Design) -> _Columns:
    """The whitened X, the residuals, and what each column that X dropped or lacked adds to it. The response is last."""
    p, names = form.p, {name: place for place, name in enumerate(later.fixed_names)}
    earlier = np.array([names[name] for name in form.column_names], int)
    kept, spanned = earlier[form.fixed.kept], np.zeros((p, len(names)))
    if form.dropped:
        spanned[:, earlier] = form.recoded(form.design.encoder.codings)
    spanned[:, kept] = solve_triangular(form.fixed.to_user, np.eye(p))
    others, whitened = np.setdiff1d(np.arange(len(names)), kept), later.X[:, kept] @ form.fixed.to_user
    y = later.y if later.offset is None else later.y - later.offset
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
        np.c_[whitened, residuals, later.X[:, others] - whitened @ spanned[:, others]],
    )
    if form.has_intercept:
        return own
    return _with_constant(own, np.zeros(p + 1) if form.constant is None else np.r_[form.constant, 0])


def summed(engine: Engine, later: Design, places: Sequence[np.ndarray]) -> DesignSums:
    """The sums of an engine's rows and of the `later` ones, among whose levels its own have these `places`."""
    form, standard, n = engine.form, engine.response.standard, len(later.y)
    weights = np.ones(n) if not n or (stated := _weights(later)) is None else stated
    with np.errstate(over="ignore", invalid="ignore"):
        pairs = zip(form.groups, later.factors, strict=True)
        columns = [_random_columns(group.to_user, factor.columns, factor.Z) for group, factor in pairs]
        columns.append(_fixed_columns(form, standard, later))
        refuse_overflow(np.array([np.square(own.later).sum() for own in columns]))
    roots = []
    for own in columns:
        unspanned = np.eye(1, own.earlier.shape[1]) * (not own.earlier[:, 0].any())
        earlier = math.sqrt(form.n * form.mean_weight) * np.vstack([own.earlier, unspanned])
        roots.append(triangle(np.vstack([earlier, np.sqrt(weights)[:, None] * own.later])))

    last, places = len(form.groups), [*places, np.zeros(1, np.int32)]
    order = [*(form.groups.index(group) for group in form.by_size), last]
    factors = [(f.codes, f.n_levels, own.later) for f, own in zip(later.factors, columns, strict=False)]
    added, blocks = blocks_of(Rows(factors, columns[-1].later).cross_products(weights)) if n else {}, {}
    for (a, b), block in blocks_of(form.gram).items():
        f, g, left, right, values = order[a], order[b], block.left, block.right, block.values
        if g == last:
            values = np.dstack([values, standard.right_side[form.by_size[a].equations].reshape(values.shape[:2])])
        if f > g:
            f, g, left, right, values = g, f, right, left, values.swapaxes(1, 2)
        values = transform(values, form.mean_weight * columns[f].earlier, columns[g].earlier)
        parts = [Block(places[f][left], places[g][right], values), *([added[f, g]] if n else [])]
        blocks[f, g] = add_up(parts)

    log_weights = form.log_weights + form.n * math.log(form.mean_weight) + np.log(weights).sum()
    return DesignSums(
        outline_of(later),
        (form.design.n_input + later.n_input, form.n + n),
        (float(log_weights), float(form.n * form.mean_inverse_weight + (1 / weights).sum())),
        roots,
        [*(own.coefficients for own in columns[:-1]), columns[-1].coefficients[:, :-1]],
        columns[-1].coefficients[:, -1],
        blocks,
    )
