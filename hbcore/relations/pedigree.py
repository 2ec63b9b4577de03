"""Pedigrees and their numerator relationship matrix, A = T D T' with T = (I - P)^-1."""

from collections.abc import Sequence
from functools import cached_property
from os import PathLike
from typing import Any, Self

import numpy as np
import pandas as pd

from .._checks import as_flag, as_integer, listing, numbers
from .._labels import joined
from .._native.pedigree import passes as native
from .._runtime import require_memory
from ..formula.table import Table
from .base import Relation
from .columns import choose, family_column
from .ids import as_text, examples, join, locate, read_ids, text_index
from .matrices import square_csr
from .parentage import clean, link
from .reader import read_columns
from .suspects import check_spelling

BLOCK = 32  # columns of A in one pair of passes
_LEAST_VARIANCE = 1e-12  # of Mendelian sampling; rounding in F leaves a smaller one under four correct digits


class Pedigree(Relation):
    """Animals and their parents, from three columns or from one table, in any order.

    An unknown parent is missing, 0, NA, ".", "*", "-" or one of `unknown`; `sires` or `dams` may be None. Parents
    without a row become founders, after the others. A table's `columns` (id, sire, dam) are found by name unless given.
    """

    _noun = "pedigree"
    _way_out = "correct them, or add them as founders with pedigree.with_founders(ids)"

    def __init__(
        self, ids: Any, sires: Any = None, dams: Any = None, *, columns: Sequence[Any] | None = None, unknown: Any = ()
    ) -> None:
        families = None
        if sires is None and dams is None:
            if isinstance(ids, str | PathLike):
                raise TypeError("to read a file, call Pedigree.read(path)")
            table = Table(ids)
            chosen = choose(table.all_keys, columns)
            chosen.append(family_column(table.all_keys, chosen))
            ids, sires, dams, families = (None if k is None else table.data[table.all_keys[k]] for k in chosen)
        elif columns is not None:
            raise TypeError("columns= is for a table; with sires or dams given, leave it out")
        given = joined({"ids": ids, "sires": sires, "dams": dams, "FID": families})[1]
        self._adopt(*link(given["ids"], given["sires"], given["dams"], given["FID"], unknown))

    @classmethod
    def read(
        cls,
        path: str | PathLike,
        *,
        columns: Sequence[Any] | None = None,
        header: bool | None = None,
        separator: str | None = None,
        unknown: Any = (),
        encoding: str = "utf-8-sig",
    ) -> Self:
        """Read a text file, keeping ids exactly. Without a header, the first three columns are id, sire and dam.

        R's row names and PLINK's family ids are recognised. Ids that repeat across families become FID_IID.
        """
        if separator is not None and (not isinstance(separator, str) or len(separator) != 1 or separator in '"\r\n'):
            raise ValueError(f"separator must be one character, such as ';', not {separator!r}")
        header = None if header is None else as_flag("header", header)
        (ids, sires, dams, families), lines = read_columns(path, columns, header, separator, encoding)
        return cls.__new__(cls)._adopt(*link(ids, sires, dams, families, unknown, lines))

    def _adopt(self, labels: np.ndarray, sires: np.ndarray, dams: np.ndarray) -> Self:
        self._labels, self._sires, self._dams = labels, sires, dams
        self._depths, loop = native.generations(sires, dams)
        if loop is not None:
            names = [f"{label!r:.60}" for label in labels[np.append(loop, loop[0])].tolist()]
            raise ValueError(
                f"animal {names[0]} is its own ancestor: each of {listing(names, 30)} is an offspring of the next; "
                "correct one of these parents"
            )
        narrow = self._depths.astype(np.min_scalar_type(self._depths.max()))  # NumPy sorts short integers by radix
        self._order = np.argsort(narrow, kind="stable").astype(np.int32)
        return self

    def __repr__(self) -> str:
        founders, depth = np.count_nonzero(self._depths == 0), self._depths.max() + 1
        return f"Pedigree(animals={len(self):,}, founders={founders:,}, generations={depth:,})"

    def to_frame(self) -> Any:
        """Columns `id`, `sire` and `dam`, as text, with unknown parents missing."""
        text = np.append(as_text(self._labels), np.array([None]))
        return pd.DataFrame({"id": text[:-1], "sire": text[self._sires], "dam": text[self._dams]})

    @property
    def inbreeding(self) -> Any:
        """Wright's coefficient F of each animal."""
        return pd.Series(self._inbreeding, self.ids, name="inbreeding", copy=True)

    @property
    def generation(self) -> Any:
        """The length of each animal's longest line of descent from a founder."""
        return pd.Series(self._depths, self.ids, name="generation", copy=True)

    def inverse(self) -> Any:
        """The inverse of A, by Henderson's rules with inbreeding, as a sparse array in the order of `ids`."""
        return square_csr(*native.inverse(self._sires, self._dams, self._weights))

    def dot(self, values: Any) -> Any:
        """A times a vector or matrix, in linear time. A Series or DataFrame is joined by id, other animals being 0."""
        labelled = isinstance(values, pd.Series | pd.DataFrame)
        given = numbers("values", values)
        if given.ndim not in (1, 2) or not (labelled or len(given) == len(self)):
            raise ValueError(f"values must have a row for each of {len(self):,} animals, not the shape {given.shape}")
        if not np.isfinite(given).all():
            raise ValueError("values has missing or infinite entries; fill them in")
        places = self._places(values.index, "the index of values", distinct=True) if labelled else slice(None)
        product = self._times(places, given if given.ndim == 2 else given[:, None])
        if given.ndim == 1:
            return pd.Series(product[:, 0], self.ids, name=values.name) if labelled else product[:, 0]
        return pd.DataFrame(product, self.ids, values.columns) if labelled else product

    def relationship(self, ids: Any = None) -> Any:
        """A among `ids`, or among all animals, as a dense DataFrame."""
        places = np.arange(len(self)) if ids is None else self._places(ids, "ids")
        labels = text_index(self._labels[places])
        return pd.DataFrame(self._among(places), labels, labels, copy=False)

    def prune(self, ids: Any, *, generations: int | None = None) -> Self:
        """Only `ids` and their ancestors, which leaves A among them unchanged unless `generations` cuts lines short."""
        limit = len(self) if generations is None else min(as_integer("generations", generations), len(self))
        if not len(places := self._places(ids, "ids")):
            raise ValueError("ids is empty; name the animals to keep")
        return self._pruned(places, limit)[0]

    def with_founders(self, ids: Any) -> Self:
        """With those of `ids` that it lacks added as unrelated founders. Missing ids are passed over."""
        labels, missing = read_ids(ids, "ids")
        labels = pd.unique(labels[~missing])
        new = labels[locate(self._labels, labels) < 0]
        stripped, unknown = clean(new, np.empty(0, object))
        if (wrong := unknown | (stripped != new)).any():
            raise ValueError(f"{examples(new[wrong])} cannot be ids: they mean unknown or have spaces around them")
        labels = join(self._labels, new)
        check_spelling(labels, len(self), "the ids")
        sires, dams = (np.pad(parents, (0, len(new)), constant_values=-1) for parents in (self._sires, self._dams))
        return type(self).__new__(type(self))._adopt(labels, sires, dams)

    def _family(self, ids: Any) -> Any:
        labels, parents = pd.array(ids.to_numpy()), np.r_[self._sires, self._dams[self._dams != self._sires]]
        columns = {
            "sire": labels.take(self._sires, allow_fill=True),
            "dam": labels.take(self._dams, allow_fill=True),
            "offspring": np.bincount(parents[parents >= 0], minlength=len(self)),
            "inbreeding": self._inbreeding,
        }
        return pd.DataFrame(columns, ids)

    def _pruned(self, places: np.ndarray, limit: int) -> tuple[Self, np.ndarray]:
        """The pedigree of `places` and their ancestors, and where they are in it."""
        kept = native.mark_ancestors(self._order, self._sires, self._dams, places, limit)
        moved = np.full(len(self) + 1, -1, np.int32)
        moved[:-1][kept] = np.arange(np.count_nonzero(kept))
        parts = self._labels[kept], moved[self._sires[kept]], moved[self._dams[kept]]
        return type(self).__new__(type(self))._adopt(*parts), moved[places]

    def _times(self, places: np.ndarray | slice, values: np.ndarray) -> np.ndarray:
        """A[:, places] @ values, for distinct places."""
        require_memory(8 * len(self) * values.shape[1], "the product", "multiply fewer columns at a time")
        product = np.zeros((len(self), values.shape[1]))
        product[places] = values
        native.transmit(self._order, self._sires, self._dams, product, True)
        product *= self._mendelian[:, None]
        native.transmit(self._order, self._sires, self._dams, product, False)
        return product

    def _inherit(self, deviates: np.ndarray) -> np.ndarray:
        """T D^(1/2) deviates: independent rows become rows with covariance A."""
        values = np.ascontiguousarray(deviates * np.sqrt(self._mendelian)[:, None])
        native.transmit(self._order, self._sires, self._dams, values, False)
        return values

    def _among(self, places: np.ndarray) -> np.ndarray:
        size = len(places)
        require_memory(8 * size**2, f"A among {size:,} animals", "choose fewer ids, or use dot() or inverse()")
        matrix = np.empty((size, size))
        if size:
            part, places = self._pruned(places, len(self))
            for start in range(0, size, BLOCK):
                distinct, which = np.unique(places[start : start + BLOCK], return_inverse=True)
                matrix[start : start + BLOCK] = part._times(distinct, np.eye(len(distinct))[:, which])[places].T
        return matrix

    @cached_property
    def _inbreeding(self) -> np.ndarray:
        return native.inbreeding(self._order, self._sires, self._dams, self._depths)

    @cached_property
    def _diagonal(self) -> np.ndarray:
        return 1 + self._inbreeding

    @cached_property
    def _mendelian(self) -> np.ndarray:
        """D: the variance of an animal given its parents."""
        inbreeding = np.append(self._inbreeding, -1.0)
        return 0.5 - 0.25 * (inbreeding[self._sires] + inbreeding[self._dams])

    @cached_property
    def _weights(self) -> np.ndarray:
        if (fixed := self._mendelian < _LEAST_VARIANCE).any():
            raise ValueError(
                f"A has no inverse, because the parents of {examples(self._labels[fixed])} are completely inbred; "
                "give each pure line one id, or use pedigree.relationship() as the relation"
            )
        return 1 / self._mendelian

    @cached_property
    def _root(self) -> Any:
        """D^(-1/2) (I - P)."""
        columns = np.column_stack([self._sires, self._dams, np.arange(len(self), dtype=np.int32)])
        known, scale = columns >= 0, np.sqrt(self._weights)
        counts = np.add(known[:, 0], known[:, 1], dtype=np.intp) + 1
        starts, values = np.append(0, counts.cumsum()), np.repeat(-0.5 * scale, counts)
        values[starts[1:] - 1] = scale
        root = square_csr(values, columns[known], starts)
        root.sum_duplicates()  # selfing
        return root

    @cached_property
    def _precision(self) -> Any:
        return self.inverse()

    @cached_property
    def _log_determinant(self) -> float:
        return float(np.log(self._weights).sum())
