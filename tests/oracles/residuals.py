"""Several traits and structured residuals, from the dense covariance of all the values, stacked trait by trait."""

import numpy as np
from scipy.linalg import cho_factor, cho_solve


def residual_covariance(covariances, groups, phi=0.0, times=None, subjects=None, weights=None):
    """`covariances` is (groups, t, t). Between two records of a subject it is phi^|gap| times their roots' product."""
    n = len(groups)
    serial = np.eye(n) if times is None else phi ** np.abs(times[:, None] - times) * (subjects[:, None] == subjects)
    roots = np.linalg.cholesky(covariances)[groups] / np.sqrt(np.ones(n) if weights is None else weights)[:, None, None]
    return np.einsum("iac,jbc,ij->aibj", roots, roots, serial).reshape(n * roots.shape[1], -1)


def term_loadings(codes, Z, t, n_levels):
    """The matrix of the effects of one term, which are ordered by level, then trait, then column."""
    indicator = np.eye(n_levels)[codes]
    return np.einsum("ab,il,ic->ailbc", np.eye(t), indicator, Z).reshape(t * len(Z), -1)


class Dense:
    """`terms` lists (loadings, covariance of all that term's effects). Y is (n, t), with NaN where missing."""

    def __init__(self, Y, X, terms, R):
        y = Y.T.ravel()
        seen = ~np.isnan(y)
        self.terms, self.seen, self.y = terms, seen, y[seen]
        self.all_X = np.kron(np.eye(Y.shape[1]), X)
        self.X = self.all_X[seen]
        self.V = (R + sum(Z @ G @ Z.T for Z, G in terms))[np.ix_(seen, seen)]
        self.factor = cho_factor(self.V)
        self.weighted = cho_solve(self.factor, self.X)
        self.vcov = np.linalg.inv(self.X.T @ self.weighted)
        self.beta = self.vcov @ self.weighted.T @ self.y
        self.scores = cho_solve(self.factor, self.y - self.X @ self.beta)

    def loglik(self, restricted):
        total = 2 * np.log(self.factor[0].diagonal()).sum() + self.y @ self.scores + len(self.y) * np.log(2 * np.pi)
        return -(total - restricted * np.linalg.slogdet(2 * np.pi * self.vcov)[1]) / 2

    def effects(self, term):
        Z, G = self.terms[term]
        return G @ Z[self.seen].T @ self.scores

    def error_variances(self, term):
        Z, G = self.terms[term]
        half = Z[self.seen] @ G
        projected = cho_solve(self.factor, half) - self.weighted @ self.vcov @ self.weighted.T @ half
        return G.diagonal() - (half * projected).sum(axis=0)

    def fitted(self):
        """Of every trait of every record, (n, t) once reshaped."""
        return self.all_X @ self.beta + sum(Z @ self.effects(term) for term, (Z, _) in enumerate(self.terms))


def derivatives(function, x, steps):
    """The gradient and the Hessian, by central differences."""
    moves = np.diag(steps)
    gradient = np.array([function(x + move) - function(x - move) for move in moves]) / (2 * steps)
    hessian = np.zeros((len(x), len(x)))
    for i, j in zip(*np.tril_indices(len(x)), strict=True):
        corners = [a * b * function(x + a * moves[i] + b * moves[j]) for a in (1, -1) for b in (1, -1)]
        hessian[i, j] = hessian[j, i] = sum(corners) / (4 * steps[i] * steps[j])
    return gradient, hessian
