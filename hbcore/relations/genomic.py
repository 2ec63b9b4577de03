"""Genomic relationships by the first method of VanRaden (2008): G = Z Z' / (2 sum p (1 - p)), with Z = calls - 2 p."""

from collections.abc import Iterator
from functools import cached_property, partial
from os import PathLike
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import linalg

from .._checks import as_real, numbers
from .._labels import in_order_of, index_of
from .._runtime import require_memory, run_interruptibly, warn
from .ids import complete_ids, examples, locate, require
from .matrices import EPSILON, ROUNDING, loadings_of
from .plink import BedFile
from .relationship import Relationship

_CHUNK_CALLS = 2**22  # 32 MB as floats
_LEAST_CHUNK = 256  # markers; with fewer, updating G is limited by memory rather than arithmetic


class GenomicRelationship(Relationship):
    """G from `genotypes`, which count one allele (0 to 2, or -1 to 1), with animals in rows and markers in columns.

    `ids` names the rows, or a table's column that does; by default it is a DataFrame's index. A call that is NaN or
    equals `missing` counts as the marker's mean. `frequencies` of the counted allele default to the observed ones,
    which makes G singular. The genotypes are not copied, and `marker_effects` reads them again: leave them unchanged.
    """

    _scaled: Any  # Z / sqrt(divisor), held in place of G when it is the smaller
    _noun = "genotype table"
    _way_out = "drop those rows, or bring in animals without genotypes through SingleStep"

    def __init__(
        self, genotypes: Any, ids: Any = None, *, missing: float | None = None, frequencies: Any = None
    ) -> None:
        if isinstance(genotypes, str | PathLike):
            raise TypeError("to read a PLINK file, call GenomicRelationship.read_plink(path)")
        genotypes = genotypes.to_pandas() if hasattr(genotypes, "to_pandas") else genotypes
        markers = None
        if isinstance(genotypes, pd.DataFrame):
            if isinstance(ids, str):
                if ids not in genotypes:
                    raise ValueError(f"genotypes has no column {ids!r} of ids")
                ids, genotypes = genotypes[ids], genotypes.drop(columns=ids)
            ids = genotypes.index if ids is None else in_order_of(genotypes.index, ids, "ids", "genotypes")
            markers = genotypes.columns
        elif ids is None:
            raise TypeError("ids must name the rows of genotypes, unless it is a DataFrame")
        else:
            genotypes = np.asanyarray(genotypes)
            if genotypes.dtype.kind == "c":
                raise TypeError("genotypes must be counts of an allele, not complex numbers")
        self._build(genotypes, ids, markers, None if missing is None else as_real("missing", missing), frequencies)

    @classmethod
    def read_plink(cls, path: str | PathLike, *, frequencies: Any = None, chromosomes: Any = "autosomes") -> Self:
        """From a .bed file with its .fam and .bim, or their common stem. Allele A1 is counted.

        Ids are the IIDs, or FID_IID if they repeat across families. `chromosomes` may also be "all" or a list.
        """
        bed = BedFile(path, chromosomes)
        if index_of(frequencies) is None and np.shape(frequencies) == bed.kept.shape:
            frequencies = np.asarray(frequencies)[bed.kept]
        elif index_of(frequencies) is not None and frequencies.index.equals(pd.Index(bed.all_markers)):
            frequencies = frequencies[bed.kept]  # their names may repeat, as "." does
        self = cls.__new__(cls)
        self._build(bed, bed.ids, bed.all_markers[bed.kept], None, frequencies)
        return self

    def _build(self, source: Any, ids: Any, markers: Any, missing: float | None, frequencies: Any) -> None:
        self._labels, self._source, self._missing = complete_ids(ids, "ids", distinct=True), source, missing
        if len(source.shape) != 2 or source.shape[0] != len(self) or 0 in source.shape:
            raise ValueError(
                f"genotypes must have a row for each of the {len(self):,} ids and a column for each marker, "
                f"not the shape {source.shape}"
            )
        n, m = source.shape
        self.markers = pd.Index(range(m) if markers is None else markers, name="marker")
        self._stated = frequencies is not None
        if markers is not None:
            frequencies = in_order_of(self.markers, frequencies, "frequencies", "the list of markers")
        self._frequencies = _checked_frequencies(frequencies, m) if self._stated else np.empty(m)
        self._shift = 0  # added to each call as it is read
        if not isinstance(source, BedFile) and self._starts_at_minus_one():
            self._shift = 1
        require_memory(24 * n * min(n, m), f"G for {n:,} animals and {m:,} markers", "use fewer of either")
        held = np.zeros((n, min(n, m)), order="F")
        self._marks = np.empty(m)
        for chunk, centred in self._centred():
            self._marks[chunk] = _marks(centred)
            if m < n:
                held[:, chunk] = centred
            else:
                held += run_interruptibly(partial(np.matmul, centred, centred.T)).T
        self._stated = True
        self._divisor = 2 * np.nansum(self._frequencies * (1 - self._frequencies))
        if not (self._divisor > 0 and held.any()):
            raise ValueError("no marker varies among these animals, so there are no genomic relationships")
        held /= np.sqrt(self._divisor) if m < n else self._divisor
        self._scaled, self._covariance = (held, None) if m < n else (None, held.T)

    def _starts_at_minus_one(self) -> bool:
        """Whether calls run from -1 to 1. The first that is above 1 settles it, so that usually little is read."""
        counts = np.zeros(3, int)
        start, step = 0, 16
        while start < len(self.markers):
            calls = self._read(slice(start, start + step))
            if (calls > 1).any() or (calls < -1).any():
                return False
            counts += [np.count_nonzero(found) for found in (calls < 0, calls == 0, ~np.isnan(calls))]
            start, step = start + step, _LEAST_CHUNK
        negative, zero, called = counts.tolist()
        if 0 < negative < 0.1 * called and zero > 0.4 * called:  # too many heterozygotes for so few homozygotes
            raise ValueError(
                "genotypes has many calls of 0 and few of -1, which may mark the missing ones; "
                "pass missing=-1 if it does, and otherwise add 1 to every call"
            )
        return negative > 0

    def _centred(self) -> Iterator[tuple[slice, np.ndarray]]:
        """Z, a few columns at a time. The first pass finds the frequencies."""
        step = max(_CHUNK_CALLS // len(self), _LEAST_CHUNK)
        for start in range(0, len(self.markers), step):
            chunk = slice(start, min(start + step, len(self.markers)))
            calls = self._read(chunk)
            absent = np.isnan(calls)
            np.copyto(calls, 0, where=absent)
            if calls.min() < 0 or calls.max() > 2:
                i, j = np.argwhere((calls < 0) | (calls > 2))[0]
                raise ValueError(
                    f"animal {examples(self._labels[[i]])} has {calls[i, j]:g} at marker {self.markers[start + j]!r}; "
                    "code calls from 0 to 2 or from -1 to 1, and state a code for missing calls as missing="
                )
            if not self._stated:
                with np.errstate(invalid="ignore"):  # a marker without calls has no frequency
                    self._frequencies[chunk] = calls.sum(axis=0) / (2 * (len(self) - absent.sum(axis=0)))
            calls -= 2 * self._frequencies[chunk]
            np.copyto(calls, 0, where=absent)
            yield chunk, calls

    def _read(self, chunk: slice) -> np.ndarray:
        """Counts of the allele, with NaN where they are missing."""
        if isinstance(self._source, BedFile):
            return self._source.read(chunk)
        try:
            if isinstance(self._source, pd.DataFrame):
                calls = self._source.iloc[:, chunk].to_numpy(float, copy=True, na_value=np.nan)
            else:
                calls = np.ma.filled(self._source[:, chunk].astype(float), np.nan)
        except (TypeError, ValueError) as error:
            raise ValueError(f"genotypes must be counts of an allele, with any ids named by ids=: {error}") from None
        if self._missing is not None:
            np.copyto(calls, np.nan, where=calls == self._missing)
        if self._shift:
            calls += self._shift
        return calls

    @property
    def frequencies(self) -> Any:
        """Of the counted allele at each marker."""
        return pd.Series(self._frequencies, self.markers, name="frequency", copy=True)

    def marker_effects(self, breeding_values: Any) -> Any:
        """The effect of one allele at each marker, Z' G^+ u / (2 sum p (1 - p)), from all the animals' GBLUP values u.

        These are the marker model's BLUP, whether or not G is singular. A Series or DataFrame is joined by id.
        """
        values = self._aligned(breeding_values)
        basis, triangle = run_interruptibly(lambda: np.linalg.qr(self._loadings))
        inside = basis.T @ values
        if np.linalg.norm(values - basis @ inside) > 1e-3 * np.linalg.norm(values):
            warn("the markers cannot reproduce these breeding values, which do not come from G; fitting the nearest")
        dual = linalg.solve_triangular(triangle, linalg.solve_triangular(triangle, inside), trans="T")
        return self._gathered(basis @ dual, breeding_values)

    def _aligned(self, breeding_values: Any) -> np.ndarray:
        values = numbers("breeding_values", breeding_values)
        if isinstance(breeding_values, pd.Series | pd.DataFrame):
            given = complete_ids(breeding_values.index, "the index of breeding_values", distinct=True)
            places = locate(self._labels, given)  # a number may stand for padded text
            given = self._labels[places[places >= 0]]
            advice = "give a value for every genotyped animal"
            values = values[places >= 0][require(given, self._labels, "G", "index of breeding_values", advice)]
        if values.ndim not in (1, 2) or len(values) != len(self) or not np.isfinite(values).all():
            raise ValueError(f"breeding_values must have a row of finite numbers for each of {len(self):,} animals")
        return values

    def _gathered(self, weights: np.ndarray, like: Any) -> Any:
        """Z' weights / divisor, labelled by marker."""
        effects = np.empty((len(self.markers), *weights.shape[1:]))
        for chunk, centred in self._centred():
            if not np.allclose(_marks(centred), self._marks[chunk], rtol=0, atol=1e-6):
                raise ValueError("the genotypes have changed since G was made from them; make it again")
            effects[chunk] = centred.T @ weights / self._divisor
        if effects.ndim == 1:
            return pd.Series(effects, self.markers, name="effect")
        return pd.DataFrame(effects, self.markers, getattr(like, "columns", None))

    def _dense(self) -> np.ndarray:
        if self._scaled is None:
            return self._covariance
        require_memory(16 * len(self) ** 2, f"G among {len(self):,} animals", "use fewer animals")
        return run_interruptibly(lambda: self._scaled @ self._scaled.T)

    @cached_property
    def _diagonal(self) -> np.ndarray:
        if self._scaled is None:
            return self._covariance.diagonal()
        return np.einsum("ij,ij->i", self._scaled, self._scaled)

    @cached_property
    def _loadings(self) -> np.ndarray:
        if self._scaled is None:
            return loadings_of(self._covariance, ROUNDING)
        values, vectors = run_interruptibly(lambda: np.linalg.eigh(self._scaled.T @ self._scaled))
        return run_interruptibly(lambda: self._scaled @ vectors[:, values > len(self) * EPSILON * values[-1]])


def _marks(centred: np.ndarray) -> np.ndarray:
    """A checksum of each marker. The genotypes are too large to copy, so their owner could change them."""
    return (1 + np.random.default_rng(0).random(len(centred))) @ centred


def _checked_frequencies(frequencies: Any, m: int) -> np.ndarray:
    values = numbers("frequencies", frequencies).copy()
    if values.shape not in ((), (m,)) or not ((values >= 0) & (values <= 1)).all():
        raise ValueError(f"frequencies must be from 0 to 1: one number, or one for each of {m:,} markers")
    return np.broadcast_to(values, m)
