"""How the residuals of a table's records hang together: by trait, by group, and over time within a subject."""

import math
from functools import cached_property
from typing import Any

import numpy as np

from hbcore._checks import listing
from hbcore._native.families.residuals import Residuals
from hbcore._native.mme.pieces import Pieces
from hbcore._native.mme.rows import Rows
from hbcore._native.terms.covariance import Covariance
from hbcore.formula import Design
from hbcore.formula.evaluate import about
from hbcore.formula.factor import Factor, as_factor, combine, level_name, level_names
from hbcore.mixed.form.residual_formula import GROUP, SUBJECT, TIME
from hbcore.mixed.form.time_steps import order_in_time

_GAP_BITS = 32  # gaps that agree this far are one: times such as 2020.1 differ by rounding
_FADED = 3.5  # steps, beyond which the sign of the correlation matters little

Patterns = dict[tuple[int, int], tuple[np.ndarray, np.ndarray]]


def are_nearly_whole(steps: np.ndarray) -> bool:
    """Whether the sign of a negative correlation is plain at each gap, which is in units of the least.

    Local days stored in UTC, third Fridays and rounded decimal years are all nearly whole steps apart.
    """
    misses = np.abs(steps - np.rint(steps))
    return not misses.any() or bool(np.mean(steps < 1.5) > 0.5 and (misses[steps < _FADED] < 0.35).all())


def rough_correlations(y: np.ndarray) -> np.ndarray:
    """Of columns with zeros for missing values, which keeps the matrix positive and shrinks the correlations."""
    products = y.T @ y
    return 0.9 * products / np.sqrt(np.outer(products.diagonal(), products.diagonal())) + 0.1 * np.eye(len(products))


class Records:
    """Sorts the records into kinds, as residuals.pyx describes. `observed` is (records, traits).

    Each group has a covariance matrix among `labels`, which here are the traits, with `n_sds` distinct variances.
    """

    name: str | None = None  # of the structure that `residual=` states
    structure: Covariance | None = None  # of each group's matrix, unless it is unstructured
    pieces = Pieces  # which turns its weights into cross-products
    is_whole = True  # whether those include y and X'X

    def __init__(self, design: Design, observed: np.ndarray) -> None:
        self._read_groups(design, observed)
        (n, t), groups = observed.shape, self.by_group.codes
        self.labels, self.n_sds = design.response_names if t > 1 else [""], t
        gaps = self._link_in_time() if self.serial else np.zeros(n, np.intc)
        previous_groups = np.where(self.previous < 0, groups, groups[self.previous])
        if self.serial and t > 1:
            self._check_separable(observed, previous_groups != groups)

        patterns, gap_of = as_factor(observed @ 2 ** np.arange(t)), as_factor(gaps)
        parts = [self.by_group, Factor(previous_groups, self.by_group.levels), patterns, gap_of]
        varying = [place for place, part in enumerate(parts) if place == 0 or len(part.levels) > 1]
        self.kinds, found = combine([parts[place] for place in varying])
        combinations = np.zeros((len(parts), len(found)), np.intc)
        combinations[varying] = found.T
        self.groups, self.previous_groups = combinations[:2]
        self.present = (patterns.levels[combinations[2], None] >> np.arange(t) & 1).astype(np.intc)
        self.gaps, self.counts = gap_of.levels[combinations[3]].astype(float), np.bincount(self.kinds).astype(float)

        self.together = np.zeros((self.n_groups, t, t))  # how many of a group's records have both traits
        np.add.at(
            self.together, self.groups, self.counts[:, None, None] * self.present[:, None] * self.present[..., None]
        )
        self._check_counts()

    def _read_groups(self, design: Design, observed: np.ndarray) -> None:
        n = len(observed)
        self._design, self.n_values, self.serial = design, int(observed.sum()), TIME in design.row_labels
        self.by_group = design.row_labels.get(GROUP) or Factor(np.zeros(n, np.intc), np.zeros(1))
        self.n_groups = len(self.by_group.levels)
        self.levels = level_names(self.by_group.levels) if GROUP in design.row_labels else None
        self.sequence, self.previous = np.arange(n, dtype=np.intc), np.full(n, -1, np.intc)
        self.may_alternate, self.least_gap, self.typical_gap = False, 1.0, 1.0
        self.step = design.encoder.memos.get(TIME)

    @property
    def sd_labels(self) -> list[str]:
        return self.labels if self.n_sds > 1 else [""]

    @cached_property
    def unseen(self) -> np.ndarray:
        """For each entry of each group's matrix, whether the data say nothing of it."""
        return self.together == 0

    def new_residuals(self) -> Residuals:
        return Residuals(self)

    def first_covariances(self, y: np.ndarray) -> np.ndarray:
        """Rough values of the matrices, from residuals that are zero where missing."""
        squares = np.transpose([np.bincount(self.by_group.codes, column**2) for column in y.T])
        sds = np.sqrt((squares + 1e-3) / self.together.diagonal(axis1=1, axis2=2))
        return rough_correlations(y) * sds[:, None] * sds[..., None]

    def coupled(self) -> tuple[np.ndarray, np.ndarray]:
        """The pairs of different records that inv(R) has, each once."""
        later = np.flatnonzero(self.previous >= 0)
        return later, self.previous[later]

    def entries(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The rows, columns and weights whose sums are inv(R), over values that go trait after trait."""
        (later, earlier), n, t = self.coupled(), len(self.kinds), self.present.shape[1]
        own, first = np.arange(n), self.kinds * (3 if self.serial else 1)
        left, right = np.r_[own, later, earlier, earlier], np.r_[own, earlier, later, earlier]
        sides = np.r_[first, first[later] + 1, first[later] + 1, first[later] + 2]
        a, b = np.indices((t, t)).reshape(2, -1, 1)
        return (a * n + left).ravel(), (b * n + right).ravel(), ((sides * t + a) * t + b).ravel()

    def precision(self, covariances: np.ndarray, phi: float | None) -> Any:
        """inv(R) for rows of weight one, as a sparse array. It has zeros for a missing trait."""
        from scipy.sparse import csc_array

        step = math.copysign(abs(phi or 0.0) ** self.least_gap, phi or 0.0)
        weights, (rows, columns, slots) = self.new_residuals().weights_at(covariances, step)[0], self.entries()
        return csc_array((weights[slots], (rows, columns)))

    def _row(self, record: Any) -> int:
        return int(record if self._design.rows is None else self._design.rows[record])

    def in_time(self, times: Factor, subjects: Factor | None) -> tuple[np.ndarray, np.ndarray]:
        """`order_in_time`, in the model's own step."""
        with about(TIME):
            return order_in_time(times, subjects, self.step)

    def _link_in_time(self) -> np.ndarray:
        """Find each record's previous one, and return the gaps in units of the least."""
        labels, n = self._design.row_labels, len(self.previous)
        self.sequence, since = self.in_time(labels[TIME], labels.get(SUBJECT))
        follows = np.flatnonzero(np.isfinite(since))
        earlier, later = self.sequence[follows - 1], self.sequence[follows]
        if not len(later):
            raise ValueError("no subject of ar1 has two rows, so the correlation cannot be identified")
        steps = since[follows]
        self.least_gap = float(steps.min())
        if self.least_gap == 0:
            first, second = earlier[steps.argmin()], later[steps.argmin()]
            raise ValueError(
                f"rows {self._row(first)} and {self._row(second)} have the same subject and the same time, "
                f"{level_name(labels[TIME].labels()[first])}; ar1=(time, subject) needs one row for each"
            )
        fractions, exponents = np.frexp(steps / self.least_gap)
        steps = np.ldexp(np.rint(fractions * 2.0**_GAP_BITS), exponents - _GAP_BITS)
        self.may_alternate = are_nearly_whole(steps)
        if self.step is None:  # as it was saved
            self.may_alternate = abs(self.least_gap - 1) < 2.0**-_GAP_BITS and not (steps % 1).any()
        self.typical_gap, self.previous[later] = float(np.median(steps)), earlier
        gaps = np.zeros(n)
        gaps[later] = steps
        return gaps

    def _check_separable(self, observed: np.ndarray, moved: np.ndarray) -> None:
        if not observed.all():
            raise ValueError(
                f"with ar1, a row needs all its traits or none, but row {self._row(observed.all(axis=1).argmin())} "
                "has some; remove such rows"
            )
        if moved.any():
            raise ValueError(
                "with ar1 and several traits, a subject must stay in one group of variance_by, "
                f"but that of row {self._row(moved.argmax())} does not"
            )

    def _check_counts(self) -> None:
        counts = self.together.diagonal(axis1=1, axis2=2)
        if self.levels is not None and (counts < 2).any():
            trait = (counts < 2).any(axis=0).argmax()
            few = [self.levels[group] for group in np.flatnonzero(counts[:, trait] < 2)]
            raise ValueError(
                f"variance_by has fewer than two values of {self._design.response_names[trait]} in {listing(few)}, "
                "too few for a variance; merge small groups"
            )

    def patterns(self, rows: Rows, codes: list[np.ndarray]) -> Patterns:
        """The pairs of levels that inv(R) couples: those of one record, and those of two coupled records."""
        if not codes or not (self.serial or self.name):
            return rows.patterns
        from scipy.sparse import csr_array

        (later, earlier), patterns = self.coupled(), {}
        moved = [own[later] != own[earlier] for own in codes]
        for f in range(len(codes)):
            for g in range(f if moved[f].any() else f + 1, len(codes)):
                new = moved[f] & moved[g]  # any other pair is also that of one record
                same = slice(None if f < g else 0)
                left = np.concatenate([codes[f][same], codes[f][later[new]], codes[f][earlier[new]]])
                right = np.concatenate([codes[g][same], codes[g][earlier[new]], codes[g][later[new]]])
                pairs = csr_array((np.ones(len(left), bool), (left, right)), (rows.shapes[f][0], rows.shapes[g][0]))
                patterns[f, g] = pairs.indptr.astype(np.intp), pairs.indices.astype(np.intc)
        return patterns


class Apart(Records):
    """The same records, each as a kind of its own, for `residuals` that give each a site, or for its own moments."""

    def __init__(self, records: Records, residuals: type[Residuals] = Residuals, is_whole: bool = True) -> None:
        vars(self).update(vars(records))
        for name in ("groups", "previous_groups", "present", "gaps"):
            setattr(self, name, getattr(records, name)[records.kinds])
        self.kinds, self.counts = np.arange(len(records.kinds), dtype=np.intc), np.ones(len(records.kinds))
        self._residuals, self.is_whole = residuals, is_whole

    def new_residuals(self) -> Residuals:
        return self._residuals(self)
