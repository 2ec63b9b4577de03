"""Maximum likelihood for the GH distributions, in one dimension or many."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._runtime import single_blas_thread
from .base import Continuous, Values
from .fitting import Fit, checksum, covariance_of, root_or_nan
from .gh_likelihood import GHPoint, shape_basis, unimodular_root
from .gh_limit import LimitPoint, near_limits
from .gh_problem import Family, Sample
from .labels import column_names
from .newton import Chart, Model, has_converged, maximise, onto_edges

_FEW_ROWS = 200  # for each dimension; with so few, maxima of quite different shapes can compete
_MOST_CUSPS = 128  # observations on which a cusp is tried
_BEST_CUSPS = 3  # of those, from which a search starts
_MOST_FULL_DIMENSIONS = 30  # beyond which the dispersion gets no standard errors of its own


def _starts(family: Family, sample: Sample) -> list[np.ndarray]:
    """The likelihood can peak near both the Student-t and the variance-gamma edge, so a free lam starts near each."""
    lams = [-1.3] * family.has_chi + [sample.safe_lam + 1] * family.has_psi if family.lam is None else [family.lam]
    starts = []
    for lam in lams:
        chi, psi = family.has_chi * max(-1.7 * lam, 0.2), family.has_psi * max(1.5 * lam, 0.1)
        starts.append(np.array([lam, chi + sample.least_chi, psi]))
    return starts


def _maximise_from(point: GHPoint, family: Family, sample: Sample) -> tuple[GHPoint, Model[GHPoint]]:
    """The local maximum, and the last model on the way there."""
    chart = Chart(np.array([-np.inf, sample.least_chi, 0]), family.free)
    model = maximise(point, chart)
    point = onto_edges(model.point, chart)
    lam, chi, psi = point.mixing
    if chi == sample.least_chi and lam >= sample.safe_lam:  # no spike can form here, so chi may go on down
        chart = replace(chart, edges=np.array([sample.safe_lam, 0, 0]))
        model = maximise(point.moved(np.array([lam, chi * family.has_chi, psi])), chart)
        if model.point.mixing[1] < 1e-6:  # the likelihood may have a kink in mu, which stalls the other parameters
            model = maximise(model.point, replace(chart, held=sample.dimension))
        point = onto_edges(model.point, chart)
    return point, model


def _on_cusps(like: GHPoint, family: Family, sample: Sample) -> list[tuple[GHPoint, Model[GHPoint]]]:
    """A sharp peak makes a local maximum of each observation that it can sit on, so start from the likeliest few."""
    x, d = sample.x, sample.dimension
    lams = [d / 2 + 0.05, sample.safe_lam] if family.lam is None else [family.lam]
    lams = [lam for lam in lams if 0 < lam < sample.safe_lam + 0.1 and (sample.most_ties < 3 or lam >= sample.safe_lam)]
    if not (family.has_psi and lams):  # a peak on tied values would owe its height to their rounding
        return []
    root, mean = like.root, x.mean(axis=1)
    white = np.linalg.solve(root, x - mean[:, None])

    def on(lam: float, mu: np.ndarray) -> GHPoint:
        """w has the mean at which an asymmetric Laplace distribution would fit best."""
        drift = (mean - mu) * (not family.symmetric)
        gap = np.linalg.solve(root, mean - mu)
        distance = np.linalg.norm(white + gap[:, None], axis=0).mean()
        size = max(distance**2 - gap @ gap * (not family.symmetric), 1e-3 * distance**2) * 2 / (d + 0.27 * (d - 1))
        mixing = np.array([lam, sample.least_chi * (1 + 1e-6 * family.has_chi), 2 * lam / size])
        return GHPoint(x, family.symmetric, mixing, mu, drift / size, root)

    centre = like.mu if _drift(like) < 5 else np.median(x, axis=1)
    places = x.T[np.argsort(np.square(x - centre[:, None]).sum(axis=0))[:_MOST_CUSPS]]
    ends = []
    for lam in lams:
        if sample.n > _MOST_CUSPS and on(lam, places[0]).value < like.value - 15 - 0.005 * x.size:
            continue
        tried = sorted((on(lam, mu) for mu in places), key=lambda point: -point.value)
        hopeful = [start for start in tried[:_BEST_CUSPS] if start.value > like.value - 5 - 0.005 * x.size]
        ends += [_maximise_from(start, family, sample) for start in hopeful]
    return ends


def _concentration(point: GHPoint) -> float:
    """About 1 / var(log w)."""
    lam, chi, psi = point.mixing
    return float(np.hypot(lam, np.sqrt(chi * psi)))


def _drift(point: GHPoint) -> float:
    """The size of beta, on the scale of the data."""
    return float(np.linalg.norm(point.beta) * point.x.std())


def _matching_moments(like: GHPoint, family: Family, concentration: float, skewed_share: float) -> GHPoint:
    """A nearly normal member with the data's mean and covariance.

    Along the direction in which the data are skewed, this share of the variance comes from beta w.
    """
    lam, chi, psi = family.concentrated(concentration)
    mean = like.x.mean(axis=1)
    centred = like.x - mean[:, None]
    factor = np.linalg.cholesky(centred @ centred.T / centred.shape[1])
    y = np.linalg.solve(factor, centred)
    direction = y @ np.einsum("in,in->n", y, y) + 1e-9
    spread = np.sqrt(skewed_share) * factor @ direction / np.linalg.norm(direction)
    root, sd = unimodular_root(factor @ factor.T - np.outer(spread, spread))
    drift, mixing = spread * np.sqrt(concentration), np.array([lam, chi * sd**2, psi / sd**2])
    return replace(like, mixing=mixing, mu=mean - drift, beta=drift / sd**2, root=root)


def _highest(family: Family, sample: Sample) -> tuple[GHPoint, Model[Any]]:
    origin = np.zeros(sample.dimension), np.zeros(sample.dimension), np.eye(sample.dimension)
    ends: list[tuple[GHPoint, Model[Any]]] = []
    for mixing in _starts(family, sample):
        ends.append(_maximise_from(GHPoint(sample.x, family.symmetric, mixing, *origin), family, sample))
        point, model = ends[-1]
        lam = point.mixing[0]
        if has_converged(model) and lam + 4 * np.sqrt((1 + lam**2) * model.variance(0)) < 1:
            break  # the data rule out the variance-gamma edge
    else:
        ends += _on_cusps(max(ends, key=lambda end: end[0].value)[0], family, sample)
    point, model = max(ends, key=lambda end: end[0].value)

    # Light tails lead towards two limits that Newton's method nears only slowly: a shifted GIG, and the normal.
    can_narrow, few_rows = family.free.sum() > 1, sample.n <= _FEW_ROWS * sample.dimension
    if can_narrow and not family.symmetric and (_concentration(point) + _drift(point) > 5 or few_rows):
        ends += near_limits(point, family)
    if can_narrow and _concentration(point) > 10:
        if not family.symmetric:
            start = _matching_moments(point, family, 30, 0.8)
            ends.append(_maximise_from(start.moved(start.mixing + np.array([0, sample.least_chi, 0])), family, sample))
        ends.append((_matching_moments(point, family, 1e6, 0), model))
    return max(ends, key=lambda end: end[0].value)


def _standard_errors(point: GHPoint, estimated: np.ndarray, sample: Sample, at_limit: bool) -> dict[str, Values]:
    d, n = point.x.shape
    in_full = d == 1 or (d <= _MOST_FULL_DIMENSIONS and n * d**4 < 1e10)  # the dispersion's information costs n d^4
    basis = shape_basis(d) if in_full else np.empty((0, d, d))
    hessian = point.derivatives(basis, along_skew=not in_full)[1]
    cov = covariance_of(hessian, np.r_[estimated, np.ones(len(hessian) - 3, bool)])
    if at_limit:  # every parameter is on its way to an edge
        cov[:] = np.nan
    root, scale = sample.root @ point.root, sample.scale

    def errors(jacobian: np.ndarray, start: int) -> np.ndarray:
        block = slice(start, start + jacobian.shape[-1])
        return root_or_nan(np.vecdot(jacobian @ cov[block, block], jacobian))

    lam, chi, psi = errors(np.diag([1, scale**2, scale**-2]), 0)
    mu, beta = errors(root * scale, 3), np.full(d, np.nan) if point.symmetric else errors(root / scale, 3 + d)
    if sample.data.ndim == 1:
        return {"lam": lam, "chi": chi, "psi": psi, "mu": mu[0], "beta": beta[0]}
    dispersion = errors(np.moveaxis(root @ basis @ root.T, 0, -1), len(cov) - len(basis))
    return {"lam": lam, "chi": chi, "psi": psi, "mu": mu, "beta": beta, "dispersion": dispersion}


def _refuse_flat_columns(dist: Any, sample: Sample) -> None:
    """The bound on chi cannot stop the distribution from collapsing onto the plane of one column's tied values."""
    for j in np.flatnonzero(np.mean(sample.data == np.median(sample.data, axis=0), axis=0) > 0.5):
        if np.ptp(dist.marginal(j).interval(0.5)) < 1e-3 * sample.spread[j]:
            raise ValueError(f"column {j} of x holds one value so often that the likelihood has no maximum; drop it")


def fit_gh(kind: type, x: ArrayLike, family_name: str, symmetric: bool, lam: float | None) -> Fit[Any]:
    """`kind` is the class GH or MultivariateGH."""
    univariate = issubclass(kind, Continuous)
    with single_blas_thread():
        sample = Sample(x, univariate)
        d = sample.dimension
        family = Family.chosen(family_name, symmetric, lam, d)
        point, model = _highest(family, sample)
        chart, converged = model.chart, has_converged(model)
        estimated = chart.free & (point.mixing > chart.edges) & (_concentration(point) < 1e4)

        scale, root = sample.scale, sample.root @ point.root
        mixing = point.mixing * [1, scale**2, scale**-2]
        mu, beta = sample.centre + scale * sample.root @ point.mu, sample.root @ point.beta / scale
        lam, chi, psi = mixing.tolist()
        if univariate:
            dist = kind(lam, chi, psi, mu[0], beta[0])
        else:
            dist = kind(lam, chi, psi, mu, beta, root @ root.T, column_names(x))
            _refuse_flat_columns(dist, sample)
        loglik = float(dist.logpdf(sample.data).sum())
    n_parameters = int(chart.free.sum()) + d * (2 - family.symmetric) + d * (d + 1) // 2 - 1
    errors = partial(_standard_errors, point, estimated, sample, isinstance(model.point, LimitPoint))
    guarded = bool(point.mixing[1] == sample.least_chi)
    return Fit(dist, loglik, sample.n, n_parameters, converged, family.name, errors, guarded, checksum(sample.data))
