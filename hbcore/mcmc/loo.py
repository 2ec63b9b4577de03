"""Leave-one-out by Pareto-smoothed importance sampling (Vehtari, Simpson, Gelman, Yao and Gabry, 2024), and stacking.

ArviZ's versions smooth, round and name differently, so the figures are computed here and only held in its container.
"""

import math
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy

from hbcore._checks import listing
from hbcore._extras import optional
from hbcore._runtime import warn
from hbcore.mcmc.diagnostics import diagnose, map_quantities
from hbcore.mcmc.draws import Draws
from hbcore.mcmc.export import as_coordinate
from hbcore.mcmc.quantiles import ENOUGH_FOR_MEANS

if TYPE_CHECKING:
    import pandas as pd

_SHORTEST_TAIL = 5


def leave_one_out(post: Draws) -> Any:
    """An `ELPDData` that answers to the names of ArviZ 0.x and of 1.x."""
    arviz, xarray = optional("arviz", "loo"), optional("xarray", "loo")
    _, axes, _, log_likelihood = post._pointwise()
    chains, draws, n = log_likelihood.shape
    if chains * draws < ENOUGH_FOR_MEANS and draws < post._shape()[1]:
        raise ValueError(
            f"leave-one-out needs more than the {chains * draws} draws that were kept; raise latent_memory"
        )
    copies = np.broadcast_to(post._counts_for_loo(), n)
    log_likelihood /= copies
    tail = math.ceil(min(chains * draws / 5, 3 * math.sqrt(chains * draws / _efficiency(post, draws))))
    elpd, fitted, shapes = map_quantities(partial(_pointwise, tail), log_likelihood, 3).T
    if len(changed := post._steady_for_loo(log_likelihood)):
        elpd[changed], _, shapes[changed] = map_quantities(partial(_pointwise, tail), log_likelihood, 3, changed).T
    rows, good_k = as_coordinate(axes["row"]), min(1 - 1 / math.log10(max(chains * draws, 2)), 0.7)
    if len(poor := rows[~(shapes <= good_k)]):
        warn(
            f"Estimated shape parameter of the importance weights is above {good_k:.2f}, so leave-one-out is "
            f"unreliable for the rows {listing(poor)}. Each of them largely determines its own prediction."
        )
    pointwise, pareto_k = (xarray.DataArray(values, {"row": rows}, "row") for values in (copies * elpd, shapes))
    pointwise.attrs["observations"] = copies.copy()
    total, p, se = float(np.sum(copies * elpd)), float(copies @ (fitted - elpd)), _error_of_sum(elpd, copies)
    counts = {"n_samples": chains * draws, "n_data_points": n, "warning": bool(len(poor))}
    rest = {"pareto_k": pareto_k, "scale": "log", "good_k": good_k}
    old, new = {"elpd_loo": total, "p_loo": p, "loo_i": pointwise}, {"elpd": total, "p": p, "elpd_i": pointwise}
    if arviz.__version__.startswith("0."):  # a Series, which prints its items by position
        items = {"elpd_loo": total, "se": se, "p_loo": p, **counts, "loo_i": pointwise, **rest} | new
        return arviz.ELPDData(list(items.values()), list(items))
    containers = optional("arviz_stats.utils", "loo")
    if hasattr(containers, "ELPDDataLOO"):
        result = containers.ELPDDataLOO(se=se, **new, **counts, **rest)
    else:
        result = containers.ELPDData(kind="loo", se=se, **new, **counts, **rest)
    vars(result).update(old)
    return result


def _error_of_sum(values: np.ndarray, copies: np.ndarray) -> float:
    return math.sqrt(copies @ np.square(values - np.average(values, weights=copies)))


def _efficiency(post: Draws, draws: int) -> float:
    """The effective share of the draws in use, averaged over all entries of the posterior."""
    sizes, total = [], post._shape()[1]
    for name in post.names:
        kept = post[name][:, :: max(math.ceil(total / draws) // post.thinning(name), 1)]
        count, spread = kept.shape[0] * kept.shape[1], map_quantities(_variances, kept, 1)[:, 0]
        with np.errstate(divide="ignore", invalid="ignore"):
            sizes.append(spread / np.square(diagnose(kept).mcse).ravel() / count)
    shares = np.concatenate(sizes)
    return float(np.where(np.isfinite(shares) & (shares > 0), shares, 1).mean())


def _variances(batch: np.ndarray) -> np.ndarray:
    return batch.var(axis=(1, 2))[:, None]


def _pointwise(tail: int, batch: np.ndarray) -> np.ndarray:
    """For each row: its log predictive density without it and with it, and the Pareto shape of its weights."""
    ratios = np.negative(batch.reshape(len(batch), -1), order="C")  # on the log scale, as all weights here
    ratios.partition(max(ratios.shape[1] - tail - 1, 0))
    ratios[:, -tail:].sort()
    with np.errstate(all="ignore"):
        weights, shapes = ratios - ratios[:, -1:], np.full(len(batch), np.inf)
        if tail >= _SHORTEST_TAIL:
            shapes = _smooth(weights[:, -tail:], weights[:, -tail - 1, None])
        # Below the tail, each weight times its density is the same.
        below = np.log(ratios.shape[1] - tail) - ratios[:, -1:]
        weighted = log_sum_exp(np.hstack([below, weights[:, -tail:] - ratios[:, -tail:]]))
        left_out = np.where(ratios[:, -1] == np.inf, -np.inf, weighted - log_sum_exp(weights))
        return np.column_stack([left_out, log_sum_exp(-ratios) - math.log(ratios.shape[1]), shapes])


def log_sum_exp(values: np.ndarray) -> np.ndarray:
    """Along the last axis, in a quarter of SciPy's time."""
    largest = np.nan_to_num(values.max(axis=-1), posinf=0, neginf=0)
    terms = values - largest[..., None]
    with np.errstate(divide="ignore"):
        return largest + np.log(np.exp(terms, out=terms).sum(axis=-1))


def _smooth(tails: np.ndarray, cutoffs: np.ndarray) -> np.ndarray:
    """Replace the sorted `tails` with quantiles of a generalised Pareto distribution, and return its shapes.

    The fit is Zhang and Stephens's (2009): the posterior mean of theta = -shape / scale, on their grid.
    """
    excess, length = np.exp(tails) - np.exp(cutoffs), tails.shape[1]
    counts = (excess > 0).sum(axis=1, keepdims=True)  # weights that tie with the cutoff are no part of the tail
    quartile = np.take_along_axis(excess, length - counts + (counts + 2) // 4 - 1, axis=1)
    n_nodes = 30 + math.isqrt(length)
    grid = 1 / excess[:, -1:] + (1 - np.sqrt(n_nodes / (np.arange(n_nodes) + 0.5))) / (3 * quartile)

    def shape_at(theta: np.ndarray) -> np.ndarray:
        return np.log1p(-theta * excess).sum(axis=1, keepdims=True) / counts

    on_grid = np.hstack([shape_at(theta[:, None]) for theta in grid.T])
    posterior = scipy.special.softmax(counts * (np.log(-grid / on_grid) - on_grid), axis=1)
    theta = (posterior * grid).sum(axis=1, keepdims=True)
    scales = -shape_at(theta) / theta
    shapes = (counts * shape_at(theta) + 5) / (counts + 10)  # as if ten more weights had the shape 1/2
    above = (length - 0.5 - np.arange(length)) / counts
    quantiles = np.exp(cutoffs) + scales * np.expm1(-shapes * np.log(above)) / shapes
    is_fitted = (counts >= _SHORTEST_TAIL) & np.isfinite(shapes)
    np.copyto(tails, np.minimum(np.log(quantiles), 0), where=is_fitted & (excess > 0))
    shapes = np.where(is_fitted, shapes, np.inf)
    # A tail that is flat to 1% is harmless, and its shape may be only that of a quadrature's errors.
    return np.where((cutoffs > -0.01) & (shapes > 0.5), 0, shapes)[:, 0]


def compare_by_loo(results: Mapping[str, Any]) -> "pd.DataFrame":
    """Best first, with the columns of ArviZ 0.x. `dse` is the standard error of `elpd_diff`."""
    import pandas as pd

    results = dict(sorted(results.items(), key=lambda item: -item[1].elpd_loo))
    copies = next(iter(results.values())).loo_i.attrs["observations"]
    pointwise = np.array([result.loo_i for result in results.values()]) / copies
    behind = pointwise[0] - pointwise

    def column(name: str) -> list[Any]:
        return [getattr(result, name) for result in results.values()]

    table: dict[str, Any] = {"rank": range(len(results)), "elpd_loo": column("elpd_loo"), "p_loo": column("p_loo")}
    table |= {"elpd_diff": behind @ copies, "weight": _stacking_weights(pointwise, copies), "se": column("se")}
    table |= {"dse": [_error_of_sum(own, copies) for own in behind], "warning": column("warning")}
    return pd.DataFrame(table | {"scale": column("scale")}, list(results))


def _stacking_weights(pointwise: np.ndarray, copies: np.ndarray) -> np.ndarray:
    """Those of the mixture with the best log score (Yao, Vehtari, Simpson and Gelman, 2018).

    Taking their sum from the mean score makes that sum one at the maximum, so bounds are the only constraints.
    """
    densities, count = np.exp(pointwise - pointwise.max(axis=0)), len(pointwise)
    shares = copies / copies.sum()

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        mixture = weights @ densities
        return weights.sum() - np.log(mixture) @ shares, 1 - densities / mixture @ shares

    options = {"jac": True, "bounds": [(1e-12, None)] * count, "options": {"ftol": 1e-15, "gtol": 1e-10}}
    weights = scipy.optimize.minimize(loss, np.full(count, 1 / count), method="L-BFGS-B", **options).x
    return weights / weights.sum()
