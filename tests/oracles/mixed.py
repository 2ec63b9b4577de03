"""Gaussian mixed models by dense algebra on the marginal covariance of y, and random designs to try them on."""

import numpy as np
import pandas as pd
from scipy import linalg

from hbcore.formula import build_design


class DenseModel:
    def __init__(self, formula, data, weights=None):
        design = build_design(formula, data)
        self.y = design.y if design.offset is None else design.y - design.offset
        self.X, self.factors = design.X, design.factors
        self.weights = np.ones(len(self.y)) if weights is None else np.asarray(weights, float)
        self.Z = {f.name: linalg.khatri_rao(np.eye(f.n_levels)[f.codes].T, f.Z.T).T for f in self.factors}

    def effects_covariance(self, cov):
        return {f.name: np.kron(np.eye(f.n_levels), np.asarray(cov[f.name])) for f in self.factors}

    def marginal_covariance(self, cov, sigma):
        G = self.effects_covariance(cov)
        return np.diag(sigma**2 / self.weights) + sum(Z @ G[name] @ Z.T for name, Z in self.Z.items())

    def solve(self, cov, sigma, restricted=True):
        """The log-likelihood as lme4 defines it, beta and its covariance, and each factor's BLUPs and their errors."""
        V = self.marginal_covariance(cov, sigma)
        inverse, (n, p) = np.linalg.inv(V), self.X.shape
        vcov = np.linalg.inv(self.X.T @ inverse @ self.X)
        P = inverse - inverse @ self.X @ vcov @ self.X.T @ inverse
        deviance = np.linalg.slogdet(V)[1] + self.y @ P @ self.y + n * np.log(2 * np.pi)
        if restricted:
            deviance -= np.linalg.slogdet(vcov)[1] + p * np.log(2 * np.pi)
        G = self.effects_covariance(cov)
        spread = {name: Z @ G[name] for name, Z in self.Z.items()}
        return {
            "loglik": -deviance / 2,
            "beta": vcov @ self.X.T @ inverse @ self.y,
            "vcov": vcov,
            "random": {name: ZG.T @ P @ self.y for name, ZG in spread.items()},
            "pev": {name: np.diag(G[name] - ZG.T @ P @ ZG) for name, ZG in spread.items()},
        }

    def simulate(self, beta, cov, sigma, generator):
        """y, and the effects that made it."""
        u = {
            f.name: generator.multivariate_normal(np.zeros(len(f.columns)), cov[f.name], f.n_levels)
            for f in self.factors
        }
        noise = sigma * generator.standard_normal(len(self.y)) / np.sqrt(self.weights)
        return self.X @ beta + sum(Z @ u[name].ravel() for name, Z in self.Z.items()) + noise, u


FORMULAS = [
    "y ~ x + (1 | a)",
    "y ~ x + f + (x | a)",
    "y ~ x + (1 | a) + (1 | b)",
    "y ~ x + (1 | c/a)",
    "y ~ x * f + (x || a) + (z | b)",
    "y ~ 0 + (1 | a) + (1 | b) + (1 | c)",
    "y ~ poly(x, 3) * f + (x + z | a) + (1 | a:b) + (0 + f | b)",
    "y ~ z + offset(x) + (0 + x | a) + (f || c)",
]


def random_table(generator, n=200, levels=(25, 9, 5)):
    """Unbalanced groups a, b and c, covariates x and z, a factor f, weights w, and a response y with some of each."""
    table = pd.DataFrame(
        {"x": generator.normal(size=n), "z": generator.uniform(2, 5, n), "w": generator.gamma(3, 1, n)}
    )
    table["f"] = generator.choice(["p", "q", "r"], n)
    table["y"] = 3 + table.x + generator.normal(size=n)
    for name, m in zip("abc", levels, strict=True):
        codes = table[name] = generator.choice(m, n, p=generator.dirichlet(np.full(m, 3)))
        sds = generator.choice([0, 0.3, 1], 2)
        table["y"] += sds[0] * generator.normal(size=m)[codes] + sds[1] * generator.normal(size=m)[codes] * table.x
    return table
