"""Mixed models with related levels, by dense algebra on matrices that are built without the library's formulas."""

import numpy as np
from scipy import linalg, optimize, special


class DenseRelated:
    """`terms` maps a name to (K, [(ids' positions or -1, covariate), ...]): a pair for each column of the factor."""

    def __init__(self, y, X, terms, weights=None):
        self.y, self.X, self.K = np.asarray(y, float), X, {name: np.asarray(K) for name, (K, _) in terms.items()}
        self.weights = np.ones(len(X)) if weights is None else np.asarray(weights)
        self.Z = {
            name: np.stack([(np.asarray(c)[:, None] == np.arange(len(K))) * np.c_[z] for c, z in columns], axis=2)
            for name, (K, columns) in terms.items()
        }
        self.Z = {name: Z.reshape(len(X), -1) for name, Z in self.Z.items()}

    def _prior(self, cov):
        return {name: np.kron(K, np.atleast_2d(cov[name])) for name, K in self.K.items()}

    def solve(self, cov, sigma, restricted=True):
        G, X, (n, p) = self._prior(cov), self.X, self.X.shape
        V = sigma if np.ndim(sigma) else np.diag(sigma**2 / self.weights)  # or the whole residual covariance
        V = V + sum(Z @ G[name] @ Z.T for name, Z in self.Z.items())
        inverse = np.linalg.inv(V)
        vcov = np.linalg.inv(X.T @ inverse @ X)
        P = inverse - inverse @ X @ vcov @ X.T @ inverse
        deviance = np.linalg.slogdet(V)[1] + self.y @ P @ self.y + n * np.log(2 * np.pi)
        deviance -= restricted * (np.linalg.slogdet(vcov)[1] + p * np.log(2 * np.pi))
        spread = {name: Z @ G[name] for name, Z in self.Z.items()}
        return {
            "loglik": -deviance / 2,
            "beta": vcov @ X.T @ inverse @ self.y,
            "vcov": vcov,
            "random": {name: ZG.T @ P @ self.y for name, ZG in spread.items()},
            "pev": {name: G[name].diagonal() - (ZG * (P @ ZG)).sum(axis=0) for name, ZG in spread.items()},
        }

    def roots(self, cov):
        spectra = {name: np.linalg.eigh(G) for name, G in self._prior(cov).items()}
        return {name: vectors * np.sqrt(np.maximum(values, 0)) for name, (values, vectors) in spectra.items()}

    def laplace(self, cov, beta, family):
        """Laplace's approximation to a binary (logit) or Poisson log-likelihood, and the modes of the effects."""
        roots, binary = self.roots(cov), family == "binomial"
        A = np.hstack([Z @ roots[name] for name, Z in self.Z.items()])
        v = np.zeros(A.shape[1])
        for _ in range(12):
            eta = self.X @ beta + A @ v
            mean = special.expit(eta) if binary else np.exp(eta)
            H = np.eye(len(v)) + A.T * (mean * (1 - mean) if binary else mean) @ A
            v += linalg.solve(H, A.T @ (self.y - mean) - v, assume_a="pos")
        rest = np.logaddexp(0, eta) if binary else mean + special.gammaln(self.y + 1)
        parts = np.split(v, np.cumsum([len(root) for root in roots.values()]))
        modes = {name: root @ part for (name, root), part in zip(roots.items(), parts, strict=False)}
        return self.y @ eta - rest.sum() - v @ v / 2 - np.linalg.slogdet(H)[1] / 2, modes

    def effects(self, cov, generator):
        """Draws of each factor's effects, and their sum in each row."""
        u = {name: root @ generator.standard_normal(len(root)) for name, root in self.roots(cov).items()}
        return u, sum(self.Z[name] @ own for name, own in u.items())


def maximum(function, start):
    return optimize.minimize(lambda x: -function(x), start, method="Nelder-Mead", options={"xatol": 1e-7}).x
