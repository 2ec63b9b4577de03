"""Scale mixtures of normals, and exact posteriors under them by importance sampling from the prior of the variances."""

import numpy as np

import hbcore as hb


def draw_sds(distribution, generator, n, p):
    """n draws of the prior's global scale, and of the sds of p coefficients."""
    scale = (
        distribution.scale.rvs(n, rng=generator)
        if hasattr(distribution.scale, "rvs")
        else np.full(n, distribution.scale)
    )
    if isinstance(distribution, hb.Horseshoe):
        local = np.abs(generator.standard_cauchy((n, p)))
    elif isinstance(distribution, hb.NormalGamma):
        local = np.sqrt(generator.gamma(distribution.shape, 1 / distribution.shape, (n, p)))
    elif isinstance(distribution, hb.Lasso | hb.Laplace):
        local = np.sqrt(generator.exponential(2, (n, p)))
    else:
        df = getattr(distribution, "df", 1)
        local = np.sqrt(df / generator.chisquare(df, (n, p)))
    return scale, scale[:, None] * local


def weighted_means(log_weights, values):
    """Self-normalised means, and their standard errors, for a dict of arrays with a row a draw."""
    weights = np.exp(log_weights - log_weights.max())
    weights /= weights.sum()
    assert weights @ weights < 1 / 500, "the oracle has too few effective draws"
    means = {name: weights @ value for name, value in values.items()}
    return means, {name: np.sqrt(weights**2 @ (value - means[name]) ** 2) for name, value in values.items()}


def integrate_effects(y, columns, sds, noise):
    """For y = columns @ effects + e with independent normals, a row of sds a draw: log p(y) and E(effects | y)."""
    scaled = columns * sds[:, None, :]
    covariance = scaled @ scaled.swapaxes(1, 2) + noise[:, :, None] ** 2 * np.eye(len(y))
    solved = np.linalg.solve(covariance, y[None, :, None])[..., 0]
    return -0.5 * (np.linalg.slogdet(covariance)[1] + solved @ y), sds**2 * (solved @ columns)
