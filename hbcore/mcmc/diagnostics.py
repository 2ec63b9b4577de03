"""R-hat, effective sample sizes and Monte Carlo errors of arrays shaped (chain, draw, ...)."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import scipy
from numpy.typing import ArrayLike

from hbcore._checks import unmasked
from hbcore._native.mcmc.diagnostics import Diagnoser, argsort_rows
from hbcore._runtime import available_cores, drain, require_memory, run_on_threads

FEWEST_DRAWS = 4  # a chain: two for each half
FEWEST_EFFECTIVE_DRAWS = 100  # below this the diagnostics themselves cannot be trusted
N_DIAGNOSTICS = 5
_FALSE_ALARM_RATE = 0.002
_BATCH_VALUES = 2**17  # a megabyte, which stays in cache
_FEW_VALUES = 2**15  # which do not repay starting threads
_VALUES_IN_FLIGHT = 2**20  # over all threads, to bound the working memory
_WORKING_BYTES_A_DRAW = 130
_FAR = 3  # standard deviations
_RARE = 0.005  # of the draws; twice a normal distribution's share that far out


class Diagnostics(NamedTuple):
    """One value of each kind for every quantity."""

    mcse: np.ndarray
    ess_bulk: np.ndarray
    ess_tail: np.ndarray
    r_hat: np.ndarray


OfBatch = Callable[[np.ndarray], np.ndarray]


def map_quantities(
    function: OfBatch, draws: np.ndarray, n_results: int, chosen: np.ndarray | None = None
) -> np.ndarray:
    """Apply a function from (quantity, chain, draw) to (quantity, n_results) in small batches, never copying all.

    `chosen` holds the flat indices of the quantities wanted, by default all.
    """
    return map_arrays([(function, draws, chosen)], n_results)[0]


def map_arrays(tasks: Sequence[tuple[OfBatch, np.ndarray, np.ndarray | None]], n_results: int) -> list[np.ndarray]:
    """The same for several arrays, whose batches share the threads."""
    waiting: deque[tuple[OfBatch, np.ndarray, np.ndarray, np.ndarray]] = deque()
    results, n_values, largest = [], 0, 1
    for function, draws, chosen in tasks:
        shape, each = draws.shape[2:] or (1,), max(draws.shape[0] * draws.shape[1], 1)
        by_quantity = np.moveaxis(draws.reshape(*draws.shape[:2], *shape), (0, 1), (-2, -1))
        entries = np.arange(math.prod(shape)) if chosen is None else chosen
        batch = max(min(_BATCH_VALUES // each, len(entries)), 1)
        if each * len(entries) > _FEW_VALUES:  # equal shares, in an even number, so that no thread ends up alone
            batch = math.ceil(len(entries) / (2 * math.ceil(len(entries) / (2 * batch))))
        results.append(np.empty((len(entries), n_results)))
        for start in range(0, len(entries), batch):
            waiting.append((function, by_quantity, entries[start : start + batch], results[-1][start : start + batch]))
        n_values, largest = n_values + each * len(entries), max(largest, each * batch)

    def work() -> None:
        for function, by_quantity, entries, out in drain(waiting):
            out[:] = function(by_quantity[np.unravel_index(entries, by_quantity.shape[:-2])])

    if n_values <= _FEW_VALUES:
        work()
    else:  # also so that Ctrl-C need not wait for a long sort
        threads = min(available_cores(), len(waiting), max(_VALUES_IN_FLIGHT // largest, 1))
        run_on_threads([work] * threads, waiting.clear)
    return results


def _normal_scores(n: int) -> np.ndarray:
    """Blom's scores for the ranks 1, 1.5, ..., n. They are antisymmetric, so half are computed."""
    lower = scipy.special.ndtri((np.arange(n - 1) / 2 + 5 / 8) / (n + 1 / 4))
    return np.concatenate([lower, [0.0], -lower[::-1]])


_remembered_scores = lru_cache(1)(_normal_scores)


def diagnostics_function(chains: int, draws: int) -> OfBatch:
    """The function for `map_quantities` that gives the four `Diagnostics`, and then the ESS of a long tail, if any."""
    if chains == 0 or draws < FEWEST_DRAWS:
        return lambda batch: np.full((len(batch), N_DIAGNOSTICS), np.nan)
    require_memory(_WORKING_BYTES_A_DRAW * chains * draws, f"diagnosing {chains * draws:,} draws", "thin the chains")
    half, odd = divmod(draws, 2)
    scores = (_remembered_scores if chains * draws <= _FEW_VALUES else _normal_scores)(2 * chains * half)

    def diagnose_batch(batch: np.ndarray) -> np.ndarray:
        parts = [batch[..., :half], batch[..., -half:], batch[..., half]] if odd else [batch]
        rows = np.empty((len(batch), chains * draws))
        np.concatenate([part.reshape(len(batch), -1) for part in parts], axis=1, out=rows)
        diagnoser = Diagnoser(2 * chains, half, chains * odd, scores)
        results = np.column_stack([diagnoser(rows, argsort_rows(rows)), diagnoser.ess_far(rows, _FAR, _RARE)])
        if chains == 1:
            results[:, 3] = np.nan
        return results

    return diagnose_batch


def diagnose(draws: ArrayLike) -> Diagnostics:
    """All four diagnostics of draws shaped (chain, draw, ...), at the cost of one. A vector is taken as one chain.

    They are NaN for a quantity with a NaN draw, and for chains of fewer than four draws.
    """
    array = unmasked("draws", draws)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"draws must be real numbers, not {array.dtype}")
    if array.ndim == 0:
        raise ValueError("draws must be shaped (chain, draw, ...), not a scalar")
    array = np.atleast_2d(array)
    results = map_quantities(diagnostics_function(*array.shape[:2]), array, N_DIAGNOSTICS)[:, :4]
    return Diagnostics(*results.T.reshape(4, *array.shape[2:]))


def r_hat(draws: ArrayLike) -> np.ndarray:
    """Rank-normalised split R-hat, the larger of bulk and folded. NaN for one chain or for constant draws."""
    return diagnose(draws).r_hat


def ess_bulk(draws: ArrayLike) -> np.ndarray:
    """The effective sample size of the rank-normalised draws."""
    return diagnose(draws).ess_bulk


def ess_tail(draws: ArrayLike) -> np.ndarray:
    """The smaller of the effective sample sizes of the 5% and 95% quantiles."""
    return diagnose(draws).ess_tail


def mcse(draws: ArrayLike) -> np.ndarray:
    """The Monte Carlo standard error of the mean."""
    return diagnose(draws).mcse


def poorly_mixed(found: Diagnostics, chains: int, draws: int) -> np.ndarray:
    """Which quantities have too few effective draws, or an R-hat above 1.01 that chance does not explain.

    For m half-chains that have mixed, R-hat^2 is about 1 - 2 / draws + (m / ESS) chi^2(m - 1) / (m - 1). At an ESS
    of 400 that passes 1.01 four times in ten, so the limit is this distribution's upper quantile, corrected for the
    number of quantities. A low ESS is no excuse: it counts as at least 100 a chain.
    """
    ess = np.minimum(found.ess_bulk, found.ess_tail)
    halves, tests = 2 * chains, max(2 * ess.size, 1)  # bulk and folded
    chance = scipy.special.chdtri(halves - 1, _FALSE_ALARM_RATE / tests) / (halves - 1)
    limit = np.sqrt(1 - 2 / max(draws, 2) + chance * halves / np.maximum(ess, chains * min(draws, 100)))
    return ~(ess >= FEWEST_EFFECTIVE_DRAWS) | (found.r_hat > np.maximum(limit, 1.01))
