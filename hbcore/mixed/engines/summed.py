"""A Gaussian model in standard form, from its sums alone."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from hbcore._native.mme.gram import Gram
from hbcore.formula import Design, Encoder, GroupingFactor
from hbcore.formula.cells import CellMatrices, Key
from hbcore.formula.contrasts import Contrast
from hbcore.formula.design import ids_as_given
from hbcore.formula.evaluate import Frame
from hbcore.formula.factor import plain
from hbcore.formula.levels import Levels, combined
from hbcore.formula.matrix import Matrices, Variable
from hbcore.formula.syntax import label
from hbcore.formula.table import Table, examples
from hbcore.formula.values import Memo
from hbcore.mixed.engines.engine import Engine
from hbcore.mixed.engines.gaussian import ContinuousRows
from hbcore.mixed.equations.whitening import Whitened, whiten
from hbcore.mixed.form.identifiability import check_groups
from hbcore.mixed.form.mapping import Part
from hbcore.mixed.form.related import relation_scale
from hbcore.mixed.form.standard import Deviations, Response, StandardForm, starts_with_intercept
from hbcore.mixed.form.sums import RESPONSE, Block, Sums, Totals, transform

_MOST_ROUNDING = 1e-7  # in the mean square of a whitened random column
_OF_ROWS = "y", "X", "offset", "rows", "index", "predictors"


class RowlessDesign(Design):
    """A design of which only sums are kept. The lists go by grouping factor, and then comes X with the response.

    Each factor's sums are of some columns, of which the first is constant. `roots` has the triangle R of W^(1/2) times
    those, and `coefficients` makes Z or X of them; `response` makes y less its offset of the last.
    """

    places: Sequence[np.ndarray] = ()  # of the blocks' levels, if they are numbered in another way

    def __init__(
        self,
        outline: Design,
        n_input: int,
        totals: Totals,
        roots: list[np.ndarray],
        coefficients: list[np.ndarray],
        response: np.ndarray,
        blocks: dict[tuple[int, int], Block],
    ) -> None:
        vars(self).update({name: value for name, value in vars(outline).items() if name not in _OF_ROWS})
        self.n_input, self.totals, self.roots, self.coefficients = n_input, totals, roots, coefficients
        self.outline, self.response, self.blocks = outline, response, blocks

    def __getattr__(self, name: str) -> Any:
        if name in _OF_ROWS:
            raise ValueError(
                "this needs the training rows, and a model from chunks or from a file without rows keeps only their "
                "sums; pass a table to predict for, or build the model from one whole table"
            )
        raise AttributeError(name)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.formula!r})"

    @property
    def n_dropped(self) -> int:
        return self.n_input - self.totals.n

    def recoded(self, codings: dict[str, Any]) -> np.ndarray:
        """The coefficients of X under these contrasts."""
        if codings is not self.encoder.codings:
            self.predictors  # noqa: B018  (it raises)
        return self.coefficients[-1]


class SummedDesign(RowlessDesign):
    """That of chunks, whose sums serve any contrasts."""

    def __init__(
        self, formula: str, sums: Sums, contrasts: Mapping[str, Contrast], n_input: int, weighted: bool
    ) -> None:
        terms, memos, codings = sums.reading.terms, dict[str, Memo](), dict[str, Memo]()
        self.formula, self.sums, self.n_input = formula, sums, n_input
        self.totals, self.roots, self.blocks = sums.totals, [own.root for own in sums.cells], sums.blocks
        place, self.response = sums.cells[-1].keys.index(Key(((RESPONSE, 0),))), np.zeros(len(sums.cells[-1].keys))
        self.response[[0, place]] = sums.cells[-1].centres[place], 1
        self.response_name, self.response_labels = label(terms.response), None
        self.response_names, self.row_labels = [self.response_name], {}
        self.row_values = {"weights": np.empty(0)} if weighted else {}

        def frame(levels: Levels) -> Frame:
            return Frame(Table(levels.columns, None if levels.legacy else {}), None, levels.columns, memos, {})

        variables, unused = {}, set(contrasts)
        for name, node in {str(node): node for node in terms.predictors(slopes=True)}.items():
            if name in sums.predictors:
                matrices = Matrices(frame(sums.predictors[name]), codings, contrasts)
                variables[name] = matrices.variable(node)
                unused -= matrices.contrasts_used
            elif name in sums.reading.widths:
                names = sums.reading.memos.get(name, {}).get("names", ())
                codings[name] = {"width": sums.reading.widths[name]} | ({"names": names} if len(names) > 1 else {})
                variables[name] = Variable(label(node), np.empty(0), codings[name])
        if unused:
            raise ValueError(f"contrasts names {examples(sorted(unused))}, but no such factor is among the predictors")

        self.variables, self.factors, self.places, found = variables, [], [], []
        for grouping, levels, cells in zip(terms.groupings, sums.groups, sums.cells, strict=False):
            parts = list(map(frame(levels).labels, grouping.variables))
            places, combinations = combined(parts)
            Z, names, blocks, structures = CellMatrices(cells.keys, variables).random(grouping)
            labels = [part.levels for part in parts]
            factor = GroupingFactor(grouping.name, places[:0], levels.count, Z[:0], names, blocks, labels, combinations)
            factor.structures = structures
            self.factors.append(factor)
            self.places = [*self.places, places]
            found.append(Z)
        if len({factor.name for factor in self.factors}) < len(self.factors):
            raise ValueError("a grouping column is named like an interaction of others; rename it in the data")
        X, self.fixed_names, self.fixed_terms = CellMatrices(sums.cells[-1].keys, variables).fixed(terms.fixed)
        self.coefficients = [cells.restore_centres(own) for cells, own in zip(sums.cells, [*found, X], strict=True)]
        groups = [{"levels": list(map(plain, f.variable_levels)), "combinations": f.combinations} for f in self.factors]
        for factor, grouping in zip(self.factors, terms.groupings, strict=True):
            factor.variable_levels = ids_as_given(factor.variable_levels, grouping, sums.reading.clocks)
        self.encoder = Encoder(
            formula,
            sums.reading.columns,
            terms.dot,
            sums.reading.memos | memos,
            codings,
            groups,
            {},
            sums.reading.clocks,
        )

    def recoded(self, codings: dict[str, Any]) -> np.ndarray:
        cells = self.sums.cells[-1]
        variables = {name: replace(variable, coding=codings[name]) for name, variable in self.variables.items()}
        return cells.restore_centres(CellMatrices(cells.keys, variables).fixed(self.sums.reading.terms.fixed)[0])


def _unit_root(root: np.ndarray) -> np.ndarray:
    """Its cross-products are weighted means, so its first row holds the columns' means."""
    return root / root[0, 0]


def _whiten(root: np.ndarray, coefficients: np.ndarray, has_intercept: bool) -> Whitened:
    """Its `columns` are combinations of those of the sums."""
    root, centred = _unit_root(root), coefficients.copy()
    if has_intercept:
        centred[0, 1:] = -root[0, 1:] @ coefficients[1:, 1:]
    found = whiten(math.sqrt(len(root)) * root @ centred, None, has_intercept, coefficients[0] - centred[0])
    inverse = found.to_user.copy()
    if has_intercept:
        inverse[0, 1:] = 0  # these entries centre the columns, which `centred` does already
    return replace(found, columns=centred[:, found.kept] @ inverse)


class SummedForm(StandardForm):
    design: RowlessDesign

    def _weigh_rows(self) -> None:
        totals = self.design.totals
        self.n, self.mean_weight = totals.n, totals.weight / totals.n
        self.log_weights = totals.log_weights - totals.n * math.log(self.mean_weight)
        self._bases: list[np.ndarray] = [np.zeros_like(own) for own in self.design.coefficients[:-1]]

    @property
    def mean_inverse_weight(self) -> float:
        total = self.design.totals.inverse_weights
        return 1 / self.mean_weight if math.isnan(total) else total / self.n

    def _whiten_fixed(self) -> tuple[Whitened, list[str]]:
        design = self.design
        return _whiten(design.roots[-1], design.coefficients[-1], self.has_intercept), design.fixed_names

    def _whiten_term(self, factor: GroupingFactor, term: slice) -> Whitened:
        design, f = self.design, self.design.factors.index(factor)
        found = _whiten(design.roots[f], design.coefficients[f][:, term], starts_with_intercept(factor, term))
        if found.kept.all():
            self._bases[f][:, term] = found.columns
        return found

    def _parts(self, factor: GroupingFactor, Z: np.ndarray) -> tuple[list[Part], np.ndarray | None]:
        return [], None

    def _keep_rows(self, columns: list) -> None:
        """There are none."""

    def _block(self, a: int, b: int, right: np.ndarray | None = None) -> Block:
        """Between the equations of two factors, in the sums' order. `right` takes the place of the whitened X."""
        block, places, bases = self.design.blocks[a, b], self.design.places, self._standard_bases
        values = transform(block.values, bases[a] / self.mean_weight, bases[b] if right is None else right)
        rows, columns = (places[f][own] if f < len(places) else own for f, own in ((a, block.left), (b, block.right)))
        return Block(rows, columns, values)

    @cached_property
    def _standard_bases(self) -> list[np.ndarray]:
        """From the sums' columns to those of the equations."""
        scaled = [own / relation_scale(factor) for own, factor in zip(self._bases, self.design.factors, strict=True)]
        return [*scaled, *[np.eye(1)] * len(self.flat), self.fixed.columns]

    @property
    def _indices(self) -> list[int]:
        """Of the sums' factors, among the Gram's."""
        return [*(group.index for group in self.groups), *range(len(self.groups), len(self._standard_bases))]

    def _cross_products(self, relations: list) -> Gram:
        shapes = [(group.factor.n_levels, len(group.factor.columns)) for group in self.by_size]
        shapes += [*((each.n_levels, 1) for each in self.flat), (1, self.p)]
        last, indices, patterns, by_level, by_pair = len(shapes) - 1, self._indices, {}, {}, {}
        for a, b in self.design.blocks:
            block, f, g = self._block(a, b), indices[a], indices[b]
            if f > g:
                f, g, block = g, f, block.T
            if g in (f, last):
                is_own = (block.left == block.right) | (g == last)
                by_level[f, g], block = block[is_own], block[~is_own]
            if f < g < last or len(block.left):
                block = block[np.argsort(block.left * np.int64(shapes[g][0]) + block.right, kind="stable")]
                starts = np.r_[0, np.bincount(block.left, minlength=shapes[f][0]).cumsum()]
                patterns[f, g], by_pair[f, g] = (starts, block.right), block.values
        gram = Gram(shapes, self.n, patterns, relations)
        gram.part(last, last)[:] = self.n * self._fixed_rows.T @ self._fixed_rows
        for (f, g), block in by_level.items():
            gram.part(f, g)[block.left] = block.values
        for (f, g), values in by_pair.items():
            gram.part(f, g, f == g)[:] = values
        for group in [group for group in self.groups if group.factor.is_plain]:
            squares = gram.part(group.index, group.index).sum(axis=0).diagonal() / self.n
            if (error := np.abs(squares - 1)).max() > _MOST_ROUNDING:
                raise ValueError(
                    f"{group.factor.columns[error.argmax()]} is so nearly a combination of the other slopes within "
                    f"{group.factor.name} that its sums lose its digits; centre it before any power"
                )
        return gram

    @cached_property
    def _fixed_rows(self) -> np.ndarray:
        """The whitened X, rotated."""
        return _unit_root(self.design.roots[-1]) @ self.fixed.columns

    @cached_property
    def constant(self) -> np.ndarray | None:
        coefficients = self._fixed_rows[0]
        return coefficients if coefficients @ coefficients > 1 - 1e-9 else None

    def recoded(self, codings: dict[str, Any]) -> np.ndarray:
        return self._fixed_rows.T @ _unit_root(self.design.roots[-1]) @ self.design.recoded(codings)

    def are_alike(self, first: GroupingFactor, second: GroupingFactor) -> bool:
        f, g = sorted(map(self.design.factors.index, (first, second)))
        return first.n_levels == second.n_levels == len(self.design.blocks[f, g].values)

    def response_about(self, centre: float) -> np.ndarray:
        """The response less `centre`, as a combination of the sums' columns."""
        return np.r_[self.design.response[0] - centre, self.design.response[1:]]

    def deviations(self, response: Response) -> Deviations:
        totals = self.design.totals
        centre = totals.mean if self.constant is not None else 0.0
        variance = totals.squares / totals.n + (totals.mean - centre) ** 2
        weighted = float(np.linalg.norm(self.design.roots[-1] @ self.response_about(centre)))
        return Deviations(centre, variance, weighted / math.sqrt(totals.n))

    def _residualise(self, y: np.ndarray, centre: float) -> tuple[np.ndarray, np.ndarray, float]:
        root, response = _unit_root(self.design.roots[-1]), self.response_about(centre)
        origin = root @ response @ self._fixed_rows
        response -= self.fixed.columns @ origin
        *indices, last = self._indices
        sides, residuals = [np.zeros(shape) for shape in self.gram.shapes], root @ response
        for a, f in enumerate(indices):
            block = self._block(a, last, response[:, None])
            sides[f][block.left] = block.values[..., 0]
        sides[last] = self.n * residuals @ self._fixed_rows
        return origin, np.concatenate(sides, axis=None), self.n * residuals @ residuals

    def response_part(self) -> ContinuousRows:
        totals = self.design.totals
        return ContinuousRows(self, self.standardise_between(np.empty(0), np.empty(0), totals.low, totals.high))


def summed_engine(design: RowlessDesign) -> Engine:
    check_groups(form := SummedForm(design), True)
    return Engine(form.response_part())
