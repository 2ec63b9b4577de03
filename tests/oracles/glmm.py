"""Binary and count mixed models from scipy's distributions, dense Newton steps and numerical derivatives."""

import numpy as np
from scipy import linalg, special, stats

from tests.oracles.mixed import DenseModel

FAMILIES = {
    "logit": {"family": "binomial"},
    "probit": {"family": "binomial", "link": "probit"},
    "poisson": {"family": "poisson"},
    "negative_binomial": {"family": "negative_binomial"},
}


def distribution(family, eta, trials=1, dispersion=None):
    if family in ("logit", "probit"):
        return stats.binom(trials, special.expit(eta) if family == "logit" else special.ndtr(eta))
    if family == "poisson" or not dispersion:
        return stats.poisson(np.exp(eta))
    return stats.nbinom(1 / dispersion, 1 / (1 + dispersion * np.exp(eta)))


def response(family):
    return "cbind(y, trials - y)" if family in ("logit", "probit") else "y"


class DenseGlmm(DenseModel):
    """For a table with the columns y, trials and shift, the last being the offset."""

    def __init__(self, family, terms, table, weights=None):
        super().__init__(f"y ~ {terms}", table, weights)
        self.family, self.trials, self.shift = family, table.trials.to_numpy(), table["shift"].to_numpy()

    def log_likelihoods(self, eta, dispersion):
        return self.weights * distribution(self.family, eta + self.shift, self.trials, dispersion).logpmf(self.y)

    def laplace(self, beta, cov, dispersion=None):
        values, vectors = np.linalg.eigh(linalg.block_diag(*self.effects_covariance(cov).values()))
        A = np.hstack(list(self.Z.values())) @ (vectors * np.sqrt(np.maximum(values, 0)))
        v, h = np.zeros(A.shape[1]), 0.02
        for _ in range(50):
            f = self.log_likelihoods(self.X @ beta + A @ v + h * np.arange(-2, 3)[:, None], dispersion)
            score, weight = np.array([[1, -8, 0, 8, -1], [1, -16, 30, -16, 1]]) @ f / [[12 * h], [12 * h * h]]
            H = A.T @ (A * weight[:, None]) + np.eye(len(v))
            step = np.linalg.solve(H, A.T @ score - v)
            if np.abs(step).max() < 1e-9:
                return f[2].sum() - v @ v / 2 - np.linalg.slogdet(H)[1] / 2
            v += step / max(1, np.abs(A @ step).max())
        raise AssertionError("the oracle found no mode")

    def integrated(self, beta, sd, dispersion=None):
        """For one scalar term, by the trapezium rule."""
        (factor,), v = self.factors, np.linspace(-8, 8, 321)[:, None]
        rows = self.log_likelihoods(self.X @ beta + sd * v * factor.Z[:, 0], dispersion)
        levels = np.stack([rows[:, factor.codes == level].sum(axis=1) for level in range(factor.n_levels)], axis=1)
        return special.logsumexp(levels + stats.norm.logpdf(v), axis=0, b=0.05).sum()
