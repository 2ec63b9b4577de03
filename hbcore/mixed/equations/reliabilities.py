"""Prediction error variances of related levels, to the accuracy that published reliabilities need.

They are a sum of terms (see `hbcore._native.linalg.error_terms`), each sampled as often as its variance and its cost
call for, as in multilevel Monte Carlo (Giles 2008). Nothing is assumed of the pedigree or of the design.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice, pairwise
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.linalg import aslinearoperator

from hbcore._native.linalg.error_terms import BATCH, ErrorTerms, lanczos_matrix
from hbcore._native.linalg.pcg import N_LANES, Pcg
from hbcore._runtime import ConvergenceWarning, require_memory, stop_if_abandoned, warn
from hbcore.mixed.equations.probes import STALLED, converged, signs_of, solve_columns

# The standard errors to aim for, as shares of the prior variance: on average, and for all but one item in a thousand.
_TYPICAL, _WORST = 0.003, 0.004
_SHARED = 0.001  # and on average for a last term with no drift taken out, as its error is common to all items
ENDS = [0, 1, 4, 12]  # of the runs of steps that make a term each
_MOST_GROWTH = 4  # of a term's draws before its variance is judged again
_MOST_PASSES, _MOST_ROWS = 6000, 2e10  # sampling may stop once it has passed both; a connected population needs 600
_OUTLYING, _MOST_OUTLIERS = 0.007, 1024  # those few items are solved for if they have a larger one, as groups may
_JUDGED = 50_000  # items
_RUN = 16_384  # items, whose sums stay in the cache


class Sampled(NamedTuple):
    """A term of the variances."""

    add: Callable[[np.ndarray, int], None]  # so many batches to its sums
    cost: float  # of a batch, in passes over the equations
    least: int  # batches
    batch: int = BATCH  # samples


class Exact(NamedTuple):
    """A way to find the variances of a few items without sampling, but for those of any later terms."""

    of: Callable[[np.ndarray], np.ndarray]
    n_terms: int | None = None  # if it is not all of them and the drift


def error_variances(system: Pcg, first: int, weights: np.ndarray, priors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of `weights` @ x[level] for x ~ N(0, inv(C)), and their standard errors. The levels' rows start at `first`.

    `priors` are their prior variances, shaped (level, row of weights) as the results are.
    """
    require_memory(320 * system.size + 256 * priors.size, "the errors of the effects", "use fewer traits or animals")
    terms, tolerance = ErrorTerms(system, first, len(priors), weights), min(1 / math.sqrt(system.size), 1e-3)
    means, modes = _drift(system, first, len(priors), weights.shape[1], tolerance)
    # A mode that only the prior determines, as a closed line's mean, may hold 1 / size^2 of a residual's squares.
    generator, fine = np.random.default_rng(0), min(1 / system.size, 1e-3)

    def draw() -> np.ndarray:
        """Exactly, given the means."""
        octets = generator.integers(256, size=(BATCH // N_LANES, system.size), dtype=np.uint8)
        draws = np.hstack([converged(system.exact_draws(signs_of(own), fine)) for own in octets])
        draws -= modes @ (means @ draws)
        return draws

    ready, lanczos = [draw()], lanczos_matrix(system)
    lengths = step_lengths(linalg.eigvalsh_tridiagonal(*lanczos)[-1])
    # The modes are large and smooth, so long steps come first: later ones would magnify their rounding errors.
    exact, longest_first = np.zeros((priors.size, 2)), -np.sort(-lengths)
    for start in range(0, modes.shape[1], BATCH):
        part = modes[:, start : start + BATCH]
        terms.add_remainder(exact, longest_first, np.pad(part, [(0, 0), (0, BATCH - part.shape[1])]))
    samplers: list[Callable[[np.ndarray], None]] = [terms.add_leading]
    samplers += [partial(terms.add_steps, lengths=lengths[:end], begin=begin) for begin, end in pairwise(ENDS)]
    samplers.append(lambda own: terms.add_remainder(own, lengths, ready.pop() if ready else draw()))
    costs = np.array([1, *(1 + 3 * end for end in ENDS[1:]), 3 * ENDS[-1] + 12 * len(lanczos[0])])

    def repeat(sampler: Callable[[np.ndarray], None], sums: np.ndarray, count: int) -> None:
        for _ in range(count):
            stop_if_abandoned()
            sampler(sums)

    parts = [
        Sampled(partial(repeat, each), *plan) for each, *plan in zip(samplers, costs, [8, 4, 2, 2, 1], strict=True)
    ]

    def solve_for(items: np.ndarray) -> np.ndarray:
        (levels, rows), k = np.divmod(items, len(weights)), weights.shape[1]
        sides = np.zeros((system.size, len(items)))
        sides[first + k * levels[:, None] + np.arange(k), np.arange(len(items))[:, None]] = weights[rows]
        return np.einsum("ij,ij->j", sides, solve_columns(system, sides, tolerance / 10))

    own, drift, ways = terms.own_variances, exact[:, 0], [Exact(solve_for)]
    variances, errors = sum_of_terms(parts, system.size, own, drift, lambda items, *_: priors.ravel()[items], ways)
    return variances.reshape(priors.shape), errors.reshape(priors.shape)


def sum_of_terms(
    terms: Sequence[Sampled],
    size: int,
    own: np.ndarray,
    drift: np.ndarray,
    scales: Callable[[slice, np.ndarray, np.ndarray], np.ndarray],
    ways: Sequence[Exact],
    split: Callable[[], tuple[Sequence[Sampled], np.ndarray]] | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Each item's variance and its standard error. The parts that are known, `own` and `drift`, are not sampled.

    There are `size` equations. From some items, their variances so far and their leading term, `scales` gives what
    their errors are to be small shares of. The `ways` are tried in turn on the few whose errors stay large. If the last
    term is not small, `split` gives terms and a drift that take its place.
    """
    samplers, costs, wanted, batches = map(np.array, zip(*terms, strict=True))
    sums, counts = [np.zeros((len(own), 2)) for _ in terms], np.zeros(len(terms), int)
    judged = slice(None, None, 1 + len(own) // _JUDGED)
    strictness = max(len(own) / _JUDGED, 1) ** (1 / 16)  # the largest of more errors is more standard errors

    def so_far(items: slice) -> tuple[np.ndarray, np.ndarray]:
        means = (each[items, 0] / draws for each, draws in zip(sums, batches * counts, strict=True))
        leading = own[items] + next(means)
        variances = sum(means, leading + drift[items])
        units = scales(items, variances, leading)
        return variances, np.where(units > 0, units, np.inf)

    while (counts < wanted).any():
        for term in np.flatnonzero(counts < wanted):
            samplers[term](sums[term], wanted[term] - counts[term])
            counts[term] = wanted[term]
        shares = _variances_of_batches(np.array([each[judged] for each in sums]), counts[:, None], batches[:, None])
        shares /= so_far(judged)[1] ** 2 / strictness**2
        if not np.isfinite(shares).all():
            raise ValueError(STALLED)
        needed = _batches_needed(shares, costs, counts)
        affordable = needed * min(max(_MOST_PASSES, _MOST_ROWS / size) / (needed @ costs), 1)
        wanted = np.minimum(affordable.astype(int), _MOST_GROWTH * counts)
        if split and (needed[-1] > 2 * counts[-1] or shares[-1].mean() / counts[-1] > _SHARED**2):
            (finer, drift), split = split(), None
            samplers, costs, wanted, batches = map(np.array, zip(*terms[:-1], *finer, strict=True))
            sums[-1:], counts = [np.zeros((len(own), 2)) for _ in finer], np.r_[counts[:-1], [0] * len(finer)]
    if (worst := math.sqrt(((1 / counts) @ shares).max(initial=0))) > 1.25 * _WORST and (counts < needed).any():
        warn(
            f"Some reliabilities have a numerical standard error of {worst:.2g}, as the records hardly connect the "
            "animals. Such equations are often cheap to factor: try solver='direct'.",
            ConvergenceWarning,
        )

    def errors_of(items: Any, first: int = 0) -> np.ndarray:
        """From this term on."""
        own = list(zip(sums, counts, batches, strict=True))[first:]
        return np.sqrt(sum(_variances_of_batches(each[items], count, batch) / count for each, count, batch in own))

    variances, errors, units = np.empty((3, len(own)))
    for start in range(0, len(own), _RUN):
        run = slice(start, start + _RUN)
        (variances[run], units[run]), errors[run] = so_far(run), errors_of(run)
    for exact, first in ways:
        outliers = np.flatnonzero(errors > _OUTLYING / strictness * units)
        for start in range(0, len(outliers) if len(outliers) <= _MOST_OUTLIERS else 0, BATCH):
            items = outliers[start : start + BATCH]
            variances[items], errors[items] = exact(items), 0
            if first is not None:
                later = (each[items, 0] / draws for each, draws in zip(sums, batches * counts, strict=True))
                variances[items] += sum(islice(later, first, None), drift[items])
                errors[items] = errors_of(items, first)
    return np.maximum(variances, 0), errors


def _drift(system: Pcg, first: int, n_levels: int, k: int, tolerance: float) -> tuple[Any, np.ndarray]:
    """Whitened means over runs of levels, which are generations, and the covariances of x with those.

    Their errors are shared by all animals, so that sampling them would shift every reliability alike.
    """
    runs, rows = min(max(N_LANES // k, 1), n_levels), np.arange(n_levels * k)
    which = rows // k * runs // n_levels * k + rows % k
    means = sparse.csr_array((np.ones(len(rows)), (which, first + rows)), (runs * k, system.size))
    solved = solve_columns(system, means.T.toarray(), tolerance / 10)
    whitening = np.linalg.inv(np.linalg.cholesky(means @ solved))
    return aslinearoperator(whitening) @ aslinearoperator(means), solved @ whitening.T


def step_lengths(largest: float) -> np.ndarray:
    """Each run shrinks all of B's spectrum above a lower bound, by the roots of Chebyshev's polynomial."""
    top, runs = 1.05 * max(largest, 1), []
    for count, low in zip(np.diff(ENDS[1:]), [0.2, 0.04], strict=True):
        roots = (top + low) / 2 + (top - low) / 2 * np.cos(np.pi * (np.arange(count) + 0.5) / count)
        runs.append(1 / roots)
    return np.concatenate([[min(1, 2.5 / top)], *runs])


def _variances_of_batches(sums: np.ndarray, counts: Any, batch: Any) -> np.ndarray:
    """Of the mean of one batch, for each term and item."""
    draws = batch * counts
    return np.maximum(sums[..., 1] - sums[..., 0] ** 2 / draws, 0) / ((draws - 1) * batch)


def _batches_needed(shares: np.ndarray, costs: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Add batches where they lower the worst items' error most for their cost, until that is small enough."""
    wanted, n_worst = counts.copy(), 1 + shares.shape[1] // 1000
    while shares.size:
        totals = (1 / wanted) @ shares
        worst = np.argpartition(totals, -n_worst)[-n_worst:]
        if totals[worst].min() <= _WORST**2:
            if totals.mean() <= _TYPICAL**2:
                break
            worst = np.arange(len(totals))
        more = 1 + wanted // 6
        term = np.argmax(shares[:, worst].mean(axis=1) / (wanted * (wanted + more) * costs))
        wanted[term] += more[term]
    return wanted
