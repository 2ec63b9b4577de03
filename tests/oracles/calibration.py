"""Checks that a sampler draws from the right posterior, each within Monte Carlo error.

A correct sampler fails either one with probability about `alpha`, however many quantities are checked.
"""

import numpy as np
from scipy import special, stats

from hbcore import diagnose


def assert_calibrated(replicate, *, replicates=300, draws=31, alpha=1e-4, rng=0):
    """Simulation-based calibration (Talts, Betancourt, Simpson, Vehtari and Gelman, 2018).

    `replicate(generator)` draws the parameters from the prior and data given them, samples, and returns
    `(truth, posterior)`: a dict of true values by name, and a `Posterior` or dict of arrays (chain, draw, ...).
    The truth's rank among `draws` evenly spaced draws must be uniform, so the chains' ESS should be well above `draws`.
    A sampler that ignores the data passes, unless a quantity that involves them, such as the log-likelihood, is added.
    """
    generator = np.random.default_rng(rng)
    rows = [dict(_uniform_ranks(*replicate(generator), draws, generator)) for _ in range(replicates)]
    p_values = {}
    for label in rows[0]:
        ranks = np.array([row[label] for row in rows])
        z = special.ndtri(ranks)
        spread = stats.chi2.cdf(z @ z, replicates)
        side = "low" if z.sum() > 0 else "high"
        p_values[f"{label}: draws too {side}"] = 2 * special.ndtr(-abs(z.sum()) / np.sqrt(replicates))
        p_values[f"{label}: draws too {'wide' if spread < 0.5 else 'narrow'}"] = 2 * min(spread, 1 - spread)
        p_values[f"{label}: ranks not uniform"] = stats.kstest(ranks, "uniform").pvalue
    assert p_values, "there is nothing to check"
    faults = [f"{fault} (p = {p:.1g})" for fault, p in p_values.items() if not p > alpha / len(p_values)]
    assert not faults, "; ".join(faults)


def _uniform_ranks(truth, posterior, n_draws, generator):
    """Ranks spread at random over their ties and their step, so that they are exactly uniform on (0, 1)."""
    for name, value in truth.items():
        pooled = np.concatenate(posterior[name])
        assert len(pooled) >= n_draws, f"{name} has fewer than {n_draws} draws"
        assert pooled.shape[1:] == np.shape(value), f"{name}: the draws and the truth differ in shape"
        assert np.isfinite(pooled).all(), f"{name} has draws that are not finite"
        thinned = pooled[np.linspace(0, len(pooled) - 1, n_draws).astype(int)]
        below, tied = (thinned < value).sum(axis=0), (thinned == value).sum(axis=0)
        ranks = (below + (tied + 1) * generator.random(np.shape(value))) / (n_draws + 1)
        for index, rank in np.ndenumerate(ranks):
            yield f"{name}{list(index) or ''}", rank


def assert_means(posterior, exact, *, exact_error=None, alpha=1e-4, fewest_effective=200):
    """Each mean in `exact`, a dict by name, is matched within the MCSE and that value's own error, if it has one."""
    assert exact, "there is nothing to check"
    count = sum(np.prod(posterior[name].shape[2:]) for name in exact)
    for name, want in exact.items():
        draws = posterior[name]
        found = diagnose(draws)
        ess = found.ess_bulk.min()
        assert ess >= fewest_effective, f"{name} mixes too slowly to be judged: its ESS is {ess:.0f}"
        error = np.hypot(found.mcse, (exact_error or {}).get(name, 0))
        # The MCSE is itself an estimate, on about ESS / 10 degrees of freedom. Constant entries may differ by rounding.
        allowed = stats.t.isf(alpha / (2 * count), ess / 10) * error + 1e-12 * np.abs(want)
        got = draws.mean(axis=(0, 1))
        assert np.all(np.abs(got - want) <= allowed), f"the mean of {name} is {got}, not within {allowed} of {want}"
