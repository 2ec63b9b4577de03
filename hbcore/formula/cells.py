"""Columns that span a model matrix before its factors' levels, and so their contrasts, are known.

A term has one column for each observed cell of its factors and each product of its numbers. Outside the cell the column
is zero, and inside it is centred, so that a mean of 1e9 costs no digits. A new level only adds columns.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from math import prod
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from .._runtime import require_memory
from .evaluate import Frame
from .factor import Factor, combine
from .matrix import INTERCEPT, ColumnName, Matrices, Variable
from .table import Table
from .terms import TermList, term_label


class Key(NamedTuple):
    """Names a column. The default is the constant, which sorts first."""

    numbers: tuple[tuple[str, int], ...] = ()  # variables, and the column of each
    cell: tuple[tuple[str, int], ...] = ()  # factors, and the level of each


@dataclass(frozen=True, eq=False)
class Cells:
    keys: list[Key]  # the constant first
    centres: np.ndarray  # zero for an indicator
    masses: np.ndarray  # the total weight of each column's cell
    root: np.ndarray  # the triangle R of W^(1/2) times the columns, whose condition number is not squared

    @classmethod
    def expand(
        cls, terms: Iterable[Sequence[str]], values: Mapping[str, np.ndarray | Factor], weights: np.ndarray
    ) -> tuple["Cells", np.ndarray]:
        """Of a chunk, with the columns themselves. Numbers in `values` are shaped (columns, n)."""
        n, plan = len(weights), dict[tuple[str, ...], dict[tuple[str, ...], None]]({(): {(): None}})
        factors = {name: x for name, x in values.items() if isinstance(x, Factor)}
        for term in map(sorted, terms):
            numbers = tuple(name for name in term if name not in factors)
            plan.setdefault(tuple(name for name in term if name in factors), {(): None})[numbers] = None
        everywhere = np.zeros(n, np.intp), np.empty((1, 0), np.int32)
        found = [combine([factors[f] for f in own]) if own else everywhere for own in plan]
        width = sum(
            len(cells) * prod(len(values[name]) for name in numbers)
            for (_, cells), products in zip(found, plan.values(), strict=True)
            for numbers in products
        )
        _require_room(n, width)

        columns, keys, centres, masses = np.zeros((n, width)), list[Key](), [], []
        for (codes, cells), (own, products) in zip(found, plan.items(), strict=True):
            mass, places = np.bincount(codes, weights), np.arange(n) * width + codes
            named = [tuple(zip(own, map(int, cell), strict=True)) for cell in cells]
            for names in products:
                for chosen in product(*([(name, j) for j in range(len(values[name]))] for name in names)):
                    column = prod((np.asarray(values[name])[j] for name, j in chosen), start=np.ones(1))
                    centre = np.bincount(codes, weights * column) / mass if chosen else np.zeros(len(mass))
                    columns.ravel()[len(keys) :][places] = column - centre[codes] if chosen else 1.0
                    keys += [Key(chosen, cell) for cell in named]
                    centres.append(centre)
                    masses.append(mass)
        root = triangle(np.multiply(columns, np.sqrt(weights)[:, None], order="F"))
        return cls(keys, np.concatenate(centres), np.concatenate(masses), root), columns

    def union(self, other: "Cells", places: Mapping[str, Sequence[np.ndarray]]) -> tuple["Cells", list[np.ndarray]]:
        """Of two chunks, with the matrix from each one's columns to the union's. `places` renumbers their levels."""
        parts = self, other
        renamed = [
            [Key(key.numbers, tuple((f, int(places[f][side][level])) for f, level in key.cell)) for key in part.keys]
            for side, part in enumerate(parts)
        ]
        keys = sorted({*renamed[0], *renamed[1]})
        _require_room(2 * len(keys), len(keys))
        position = {key: place for place, key in enumerate(keys)}
        targets = [np.array([position[key] for key in own]) for own in renamed]
        target, mass = np.concatenate(targets), np.concatenate([self.masses, other.masses])
        masses = np.bincount(target, mass)
        centres = np.bincount(target, mass / masses[target] * np.concatenate([self.centres, other.centres]))
        changes = []
        for part, own in zip(parts, targets, strict=True):
            change = np.zeros((len(own), len(keys)))
            change[np.arange(len(own)), own] = 1
            np.add.at(change, (part._indicators(), own), part.centres - centres[own])
            changes.append(change)
        root = triangle(np.vstack([self.root @ changes[0], other.root @ changes[1]]))
        return Cells(keys, centres, masses, root), changes

    def restore_centres(self, coefficients: np.ndarray) -> np.ndarray:
        """From coefficients (columns, k) of the columns before centring to those of the columns as they are."""
        restored = np.array(coefficients)
        np.add.at(restored, self._indicators(), self.centres[:, None] * coefficients)
        return restored

    def _indicators(self) -> np.ndarray:
        """The place of the indicator of each column's cell."""
        position = {key.cell: place for place, key in enumerate(self.keys) if not key.numbers}
        return np.array([position[key.cell] for key in self.keys])


def triangle(rows: np.ndarray) -> np.ndarray:
    """R of the QR factorisation. LAPACK's recursive routine is the fast one on tall matrices."""
    height = min(rows.shape)
    return np.triu(lapack.dgeqrt(min(height, 32), rows, overwrite_a=True)[0][:height])


def _require_room(n_rows: int, width: int) -> None:
    what = f"a chunk of {n_rows:,} rows and {width:,} columns"
    require_memory(24 * n_rows * width, what, "use smaller chunks, and write a factor with many levels as (1 | g)")


class CellMatrices(Matrices):
    """Gives X and Z as combinations of the columns `keys`, before centring: a "row" is one of those columns.

    A factor in `variables` has the code of each of its levels for values.
    """

    def __init__(self, keys: list[Key], variables: Mapping[str, Variable]) -> None:
        super().__init__(Frame(Table({}), np.arange(len(keys)), (), {}, {}), {}, {})
        parts = [dict(key.numbers + key.cell) for key in keys]
        self.owners = [frozenset(part) for part in parts]
        for name in frozenset[str]().union(*self.owners) & variables.keys():
            variable, chosen = variables[name], np.array([part.get(name, 0) for part in parts])
            values = variable.values[chosen] if variable.is_factor else np.eye(variable.coding["width"])[:, chosen]
            self.variables[name] = Variable(variable.name, values, variable.coding)

    def declared_levels(self, node: object) -> None:
        return None

    def transposed(self, terms: TermList, beside: int = 0) -> tuple[np.ndarray, list[ColumnName], dict[str, slice]]:
        matrix, names, spans = super().transposed(terms, beside)
        matrix = np.require(matrix, requirements="W")
        for term in [()] * terms.intercept + terms.terms:
            own = frozenset(map(str, term))
            matrix[spans[term_label(term) if term else INTERCEPT]] *= [owner == own for owner in self.owners]
        return matrix, names, spans
