"""Repeated measures with AR(1) effects, and their dense Gaussian likelihood."""

from functools import cache

import numpy as np
import pandas as pd
from scipy import linalg

TIMES = np.array([0.0, 1, 2, 3])
SLOPES = "y ~ t + x + (t | g)"


@cache
def panel(times=tuple(TIMES), seed=0, m=20, copies=2):
    rng, times = np.random.default_rng(seed), np.array(times)
    G = 0.6 ** np.abs(times - times[:, None])
    g, place = np.divmod(np.repeat(np.arange(m * len(times)), copies), len(times))
    u = rng.multivariate_normal(np.zeros(len(times)), G, m)[g, place] + (0.3 * rng.normal(size=m))[g] * times[place]
    data = pd.DataFrame({"g": g, "t": times[place], "place": place, "x": rng.normal(size=len(g))})
    data["y"] = 3 + 0.5 * data.x + u + 0.7 * rng.normal(size=len(g))
    data["count"] = rng.poisson(np.exp(0.5 + 0.3 * data.x + 0.6 * u + 0.3 * rng.normal(size=len(g))))
    return data.sample(frac=0.9, random_state=seed).reset_index(drop=True)


def gaussian_loglik(y, X, V, restricted=True):
    """The log-likelihood, beta and its covariance."""
    lower = np.linalg.cholesky(V)
    y, X = (linalg.solve_triangular(lower, np.asarray(a, float), lower=True) for a in (y, X))
    beta, freedom = np.linalg.lstsq(X, y)[0], len(y) - restricted * X.shape[1]
    total = 2 * np.log(lower.diagonal()).sum() + np.sum((y - X @ beta) ** 2) + freedom * np.log(2 * np.pi)
    return -(total + restricted * np.linalg.slogdet(X.T @ X)[1]) / 2, beta, np.linalg.inv(X.T @ X)


def marginal(data, Z, G, sigma):
    return Z @ G @ Z.T * (data.g.to_numpy()[:, None] == data.g.to_numpy()) + sigma**2 * np.eye(len(data))
