"""The distributions of robust mixed models, from scipy: centred, of unit scale, and with hbcore's parameters."""

import numpy as np
from scipy import special, stats


def _chi_and_psi(shape, lam):
    mean = special.kve(lam + 1, shape) / special.kve(lam, shape)
    return shape / mean, shape * mean


def logpdf(distribution, x, df=None, shape=None, skew=None, lam=-0.5):
    if distribution == "student_t":
        return stats.t.logpdf(x, df)
    if distribution == "laplace":
        return stats.laplace.logpdf(x, scale=0.5**0.5)
    chi, psi = _chi_and_psi(shape, lam)
    alpha, distance = np.sqrt(psi + skew**2), np.sqrt(chi + (x + skew) ** 2)
    above = np.log(special.kve(lam - 0.5, alpha * distance)) - alpha * distance + (lam - 0.5) * np.log(distance / alpha)
    below = np.log(special.kve(lam, shape)) - shape + lam / 2 * np.log(chi / psi) + np.log(2 * np.pi) / 2
    return above - below + skew * (x + skew)


def draw(distribution, rng, n, k=1, df=None, shape=None, skew=0.0, lam=-0.5):
    """Shaped (n, k)."""
    if distribution == "student_t":
        w = df / rng.chisquare(df, n)
    elif distribution == "laplace":
        w = rng.exponential(size=n)
    else:
        chi, psi = _chi_and_psi(shape, lam)
        w = stats.geninvgauss.rvs(lam, shape, scale=np.sqrt(chi / psi), size=n, random_state=rng)
    return skew * (w[:, None] - 1) + np.sqrt(w[:, None]) * rng.normal(size=(n, k))


def posterior_means(priors, loglik, log_points):
    """Each parameter's mean and its error, by eight Sobol rules over the priors. `loglik` takes columns by name."""
    means = []
    for seed in range(8):
        shares = stats.qmc.Sobol(len(priors), seed=seed).random_base2(log_points)
        values = {
            name: distribution.ppf(share)[:, None]
            for (name, distribution), share in zip(priors.items(), shares.T, strict=True)
        }
        means.append(special.softmax(loglik(**values)) @ np.hstack(list(values.values())))
    errors = 1.5 * np.std(means, axis=0, ddof=1) / 8**0.5  # widened, since eight values estimate it
    return dict(zip(priors, np.mean(means, axis=0), strict=True)), dict(zip(priors, errors, strict=True))


def one_way_loglik(residuals, sigma, sd, errors, effects, nodes=161):
    """Of `residuals` shaped (level, row), by the trapezoid rule over each level's effect.

    `errors` and `effects` are each a distribution's name, or "gaussian", and a dict of its parameters. The nodes span
    the normal one of the two, or else the level's residuals and zero.
    """

    def density(distribution, x, scale):
        z = x / scale
        return (
            -(z**2 + np.log(2 * np.pi)) / 2
            if distribution[0] == "gaussian"
            else logpdf(distribution[0], z, **distribution[1])
        ) - np.log(scale)

    low, high = np.full((2, len(residuals)), [[-8 * sd], [8 * sd]])
    if errors[0] == "gaussian":
        low, high = residuals.mean(axis=1) + sigma / residuals.shape[1] ** 0.5 * np.array([[-9], [9]])
    elif effects[0] != "gaussian":
        low, high = np.minimum(residuals.min(axis=1), low), np.maximum(residuals.max(axis=1), high)
    u = np.linspace(low, high, nodes, axis=1)
    rows = density(errors, residuals[:, :, None] - u[:, None], sigma).sum(axis=1)
    return np.sum(special.logsumexp(rows + density(effects, u, sd), axis=1) + np.log(u[:, 1] - u[:, 0]))
