"""The GH log-likelihood in d dimensions, with its exact gradient and Hessian.

With y and b the whitened x - mu and beta, and Z the log of the GIG's normalising integral, one row contributes

    Z(lam - d/2, chi + y.y, psi + b.b) - Z(lam, chi, psi) + y.b

Derivatives are taken in local coordinates: (lam, chi, psi), shifts of mu and beta in whitened units, and a traceless
symmetric S that turns the whitened precision into exp(S), so that the dispersion keeps determinant 1.
"""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Self

import numpy as np

from . import _arrays
from .fitting import D_CHI, D_PSI, GRADIENT, HESSIAN, LOG_MASS, is_proper, normaliser

_MOST_NEWTON_DIMENSIONS = 10  # above it the dispersion moves by EM steps, which are cheaper and converge faster there


def shape_basis(d: int) -> np.ndarray:
    """An orthonormal basis of the traceless symmetric d x d matrices."""
    rows, columns = np.triu_indices(d, 1)
    basis = np.zeros((len(rows) + d - 1, d, d))
    pairs = np.arange(len(rows))
    basis[pairs, rows, columns] = basis[pairs, columns, rows] = np.sqrt(0.5)
    helmert = np.tri(d - 1, d) - np.diag(np.arange(1.0, d), 1)[:-1]
    basis[len(rows) :, range(d), range(d)] = helmert / np.linalg.norm(helmert, axis=1, keepdims=True)
    return basis


@cache
def _newton_basis(d: int) -> np.ndarray:
    return shape_basis(d) if d <= _MOST_NEWTON_DIMENSIONS else np.empty((0, d, d))


def unimodular_root(matrix: np.ndarray) -> tuple[np.ndarray, float]:
    """The Cholesky factor, as one of determinant 1 and a multiplier."""
    factor = np.linalg.cholesky(matrix)
    size = float(np.exp(np.log(np.diag(factor)).mean()))
    return factor / size, size


@dataclass(eq=False)
class GHPoint:
    """Parameters for the data x, shaped (d, n). The dispersion is root @ root.T; `value` omits the constant in 2 pi."""

    x: np.ndarray
    symmetric: bool
    mixing: np.ndarray
    mu: np.ndarray
    beta: np.ndarray
    root: np.ndarray

    def __post_init__(self) -> None:
        lam, chi, psi = self.mixing
        self.value = -np.inf
        if not is_proper(lam, chi, psi):
            return
        inverse = np.linalg.inv(self.root)
        self.y, self.b = np.dot(inverse, self.x - self.mu[:, None]), inverse @ self.beta
        chis = np.einsum("in,in->n", self.y, self.y) + max(chi, 1e-24)
        tilted = max(psi + self.b @ self.b, 1e-40)
        self.rows = _arrays.gig_derivatives(lam - len(self.x) / 2, chis, tilted)
        log_mass, self.prior_mean, self.prior_cov = normaliser(lam, chi, psi)
        exponents = np.dot(self.b, self.y) - np.sqrt(chis * tilted) + np.sqrt(chi * psi)
        self.value = float((self.rows[:, LOG_MASS] + (exponents - log_mass)).sum())

    @cached_property
    def _totals(self) -> np.ndarray:
        return np.ones(len(self.rows)) @ self.rows

    @cached_property
    def _scatter(self) -> np.ndarray:
        """The sum of E[(y - w b)(y - w b)' / w], given each row."""
        cross = np.outer(self.y.sum(axis=1), self.b)
        squares = (self.y * self.rows[:, D_CHI]) @ self.y.T + self._totals[D_PSI] * np.outer(self.b, self.b)
        return -2 * squares - cross - cross.T

    def derivatives(self, basis: np.ndarray | None = None, along_skew: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """S moves in `basis`; or, at a maximum and with an empty basis, only `along_skew`: see `_skew_forms`."""
        y, b, rows, totals = self.y, self.b, self.rows, self._totals
        d, n = y.shape
        basis = _newton_basis(d) if basis is None else basis
        flat, size = basis.reshape(-1, d * d), 3 + 2 * d + (d if along_skew else len(basis))
        mu, beta, shape = slice(3, 3 + d), slice(3 + d, 3 + 2 * d), slice(3 + 2 * d, size)

        # The Jacobians of Z's arguments: one for each row's chi, and common ones for lam and psi.
        of_chi, common = np.zeros((size, n)), np.zeros((size, 2))
        of_chi[1], of_chi[mu] = 1, -2 * y
        common[0, 0], common[2, 1], common[beta, 1] = 1, 1, 2 * b
        if len(basis):
            of_chi[shape], common[shape, 1] = flat @ (y[:, None] * y).reshape(-1, n), basis @ b @ b
        elif along_skew:
            of_chi[shape], common[3 + 2 * d, 1] = self._skew_forms(), b @ b * np.sqrt(1 - 1 / d)
        sums = of_chi @ rows
        mixed = sums[:, HESSIAN[1, ::2]] @ common.T  # chi with lam and psi
        hessian = (of_chi * rows[:, HESSIAN[1, 1]]) @ of_chi.T + mixed + mixed.T
        hessian += common @ totals[HESSIAN[::2, ::2]] @ common.T

        gradient = np.zeros(size)
        gradient[:3] = totals[GRADIENT] - n * self.prior_mean
        gradient[mu], gradient[beta] = sums[mu, D_CHI] - n * b, y.sum(axis=1) + 2 * totals[D_PSI] * b

        # The curvature of those arguments and of y.b.
        hessian[:3, :3] -= n * self.prior_cov
        shifts, i = slice(3, 3 + 2 * d), np.arange(3, 3 + d)
        hessian[i, i] += 2 * totals[D_CHI]
        hessian[i + d, i + d] += 2 * totals[D_PSI]
        hessian[i, i + d] -= n
        hessian[i + d, i] -= n
        if len(basis):
            gradient[shape] = -0.5 * flat @ self._scatter.ravel()
            coupling = np.hstack([basis @ gradient[mu], basis @ gradient[beta]])
            hessian[shape, shifts] += coupling
            hessian[shifts, shape] += coupling.T
            hessian[shape, shape] -= 0.5 * flat @ (basis @ self._scatter).reshape(-1, d * d).T
        elif along_skew:  # at a maximum the scatter is a multiple of the identity
            hessian[shape, shape] -= 0.5 * np.trace(self._scatter) / d * np.eye(d)
        if self.symmetric:
            kept = np.r_[: 3 + d, 3 + 2 * d : size]
            return gradient[kept], hessian[kept][:, kept]
        return gradient, hessian

    def _skew_forms(self) -> np.ndarray:
        """y'Sy for an orthonormal basis of the S that stretch or turn the direction of b.

        The distribution is symmetric about that direction, so the expected information ties no other S to the mixing
        parameters, mu or beta.
        """
        d = len(self.b)
        turned = np.linalg.qr(self.b[:, None], mode="complete")[0].T @ self.y
        forms = np.sqrt(2) * turned[0] * turned
        forms[0] = (turned[0] ** 2 - np.einsum("in,in->n", turned, turned) / d) / np.sqrt(1 - 1 / d)
        return forms

    def moved(self, mixing: np.ndarray, step: np.ndarray | None = None) -> Self:
        mu, beta, root, d = self.mu, self.beta, self.root, len(self.mu)
        if step is not None:
            mu, step = mu + root @ step[:d], step[d:]
            if not self.symmetric:
                beta, step = beta + root @ step[:d], step[d:]
            if len(step):
                logs, axes = np.linalg.eigh((step @ _newton_basis(d).reshape(-1, d * d)).reshape(d, d))
                root = root @ (axes * np.exp(-logs / 2))
        return type(self)(self.x, self.symmetric, mixing, mu, beta, root)

    def polished(self) -> Self:
        if len(self.mu) <= _MOST_NEWTON_DIMENSIONS:
            return self
        root = self.root @ unimodular_root(self._scatter)[0]
        return type(self)(self.x, self.symmetric, self.mixing, self.mu, self.beta, root)
