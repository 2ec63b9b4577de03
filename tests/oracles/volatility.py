"""Stochastic volatility by its definition: simulation with SciPy, and the exact likelihood on a grid."""

import numpy as np
from scipy import special, stats


def mixing(errors, df=None, shape=None, lam=-0.5, **_):
    """The distribution of w, whose mean is one."""
    if errors in ("student_t", "skew_t"):
        return stats.invgamma(df / 2, scale=df / 2 - 1)
    return stats.geninvgauss(lam, shape, scale=special.kve(lam, shape) / special.kve(lam + 1, shape))


def simulate(n, generator, errors="normal", *, mu, phi, sigma, rho=0.0, skew=0.0, **tails):
    """The returns, and their log variances with one more."""
    z, other = generator.normal(size=(2, n))
    e = z
    if errors != "normal":
        w = mixing(errors, **tails).rvs(n, random_state=generator)
        e = (skew * (w - 1) + np.sqrt(w) * z) / np.sqrt(1 + skew**2 * mixing(errors, **tails).var() if skew else 1)
    h = [mu + sigma / np.sqrt(1 - phi**2) * generator.normal()]
    for eta in rho * z + np.sqrt(1 - rho**2) * other:
        h.append(mu + phi * (h[-1] - mu) + sigma * eta)
    return np.exp(np.array(h[:-1]) / 2) * e, np.array(h)


def filtered(y, errors="normal", *, mu, phi, sigma, rho=0.0, skew=0.0, points=120, **tails):
    """The log-likelihood, the grid of h, and the probability of each point on the day after the last."""
    sd = sigma / np.sqrt(1 - phi**2)
    h, step = np.linspace(mu - 6 * sd, mu + 6 * sd, points, retstep=True)
    w, chance, spread = np.ones(1), np.ones(1), 1.0
    if errors != "normal":
        own = mixing(errors, **tails)
        w = np.exp(np.linspace(-4, 5, 37))
        chance, spread = own.pdf(w) * w / 4, np.sqrt(1 + skew**2 * own.var() if skew else 1)
    scale = np.exp(h / 2)[:, None] / spread
    belief, loglik = stats.norm.pdf(h, mu, sd) * step, 0.0
    for value in y:
        if np.isnan(value):
            z, joint, noise = np.zeros((points, 1)), belief[:, None], sigma
        else:
            z, noise = (value / scale - skew * (w - 1)) / np.sqrt(w), sigma * np.sqrt(1 - rho**2)
            joint = belief[:, None] * chance * np.exp(-z * z / 2) / np.sqrt(2 * np.pi * w) / scale
        loglik += np.log(joint.sum())
        kept = joint > 1e-12 * joint.max()
        mean = (mu + phi * (h[:, None] - mu) + sigma * rho * z)[kept]
        belief = np.exp(-0.5 * ((h[:, None] - mean) / noise) ** 2) @ joint[kept]
        belief /= belief.sum()
    return loglik, h, belief


def smoothed(y, *, mu, phi, sigma, half_tick=None, points=400):
    """Under normal errors: the log-likelihood, the grid of h, and each day's probabilities given all the returns."""
    sd = sigma / np.sqrt(1 - phi**2)
    h, step = np.linspace(mu - 6.5 * sd, mu + 6.5 * sd, points, retstep=True)
    moves = stats.norm.pdf(h, mu + phi * (h[:, None] - mu), sigma) * step
    likelihoods = np.nan_to_num(stats.norm.pdf(y[:, None], 0, np.exp(h / 2)), nan=1)
    if half_tick:
        likelihoods[y == 0] = special.erf(half_tick * np.exp(-h / 2) / np.sqrt(2)) / (2 * half_tick)
    chances, totals, belief = np.empty_like(likelihoods), np.empty(len(y)), stats.norm.pdf(h, mu, sd) * step
    for t, own in enumerate(likelihoods):
        totals[t] = belief @ own
        chances[t] = belief * own / totals[t]
        belief = chances[t] @ moves
    later = np.ones(points)
    for t in range(len(y) - 1, 0, -1):
        later = moves @ (later * likelihoods[t]) / totals[t]
        chances[t - 1] *= later
    return np.log(totals).sum(), h, chances


def particle_loglik(y, generator, *, mu, phi, sigma, rho, count=10_000):
    """Under normal errors, by a bootstrap filter, which needs no noise in the steps as a grid does."""
    h, total = generator.normal(mu, sigma / np.sqrt(1 - phi**2), count), 0.0
    for value in y:
        z = value * np.exp(-h / 2)
        weights = np.exp(-(z * z + h) / 2) / np.sqrt(2 * np.pi)
        total += np.log(weights.mean())
        kept = np.searchsorted(weights.cumsum() / weights.sum(), (np.arange(count) + generator.random()) / count)
        h = mu + phi * (h[kept] - mu) + sigma * (rho * z[kept] + np.sqrt(1 - rho**2) * generator.normal(size=count))
    return total
