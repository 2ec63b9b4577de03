"""GIG and GH quantities by brute force, from their definitions."""

import itertools

import mpmath as mp
import numpy as np
from scipy import optimize


def log_k(nu, x):
    """log K as an mpmath number. Where mpmath's own series converge slowly, the defining integral is used."""
    nu, x = abs(mp.mpf(nu)), mp.mpf(x)
    if nu < 200:
        return mp.log(mp.besselk(nu, x))
    peak, width = mp.asinh(nu / x), 1 / mp.sqrt(mp.hypot(nu, x))
    top = nu * peak - x * mp.cosh(peak)
    points = [peak + k * width for k in (-16, -4, 0, 4, 16)]
    return top + mp.log(mp.quad(lambda t: mp.exp(nu * t - x * mp.cosh(t) - top), points, method="gauss-legendre") / 2)


def log_mass(lam, chi, psi):
    """The log of the integral of w^(lam - 1) exp(-(chi / w + psi w) / 2)."""
    lam, chi, psi = map(mp.mpf, (lam, chi, psi))
    if chi == 0 or psi == 0:
        return mp.loggamma(abs(lam)) - abs(lam) * mp.log((chi + psi) / 2)
    return mp.log(2) + lam / 2 * mp.log(chi / psi) + log_k(lam, mp.sqrt(chi * psi))


def gh_logpdf(x, lam, chi, psi, mu, beta):
    y, beta = mp.mpf(x) - mu, mp.mpf(beta)
    joint = log_mass(lam - mp.mpf(0.5), chi + y * y, psi + beta * beta)
    return float(joint - log_mass(lam, chi, psi) + beta * y - mp.log(2 * mp.pi) / 2)


class GigRule:
    """A fine Gauss-Legendre rule for log w, down to e^-depth of the peak density."""

    def __init__(self, lam, chi, psi, depth=45, panels=400):
        root = np.hypot(lam, np.sqrt(chi) * np.sqrt(psi)) + abs(lam)
        self.log_mode = np.log(root) - np.log(psi) if lam >= 0 else np.log(chi) - np.log(root)
        with np.errstate(divide="ignore"):
            self.logs = np.log([psi, chi]) + np.array([1, -1]) * self.log_mode - np.log(2)
        self.lam = lam
        ends = [
            optimize.bisect(lambda s: max(self._log_density(s), -1e6) + depth, 0, side * 1e6, xtol=1e-20, maxiter=500)
            for side in (-1, 1)
        ]
        self.edges = np.union1d(np.linspace(*ends, panels + 1), np.clip(np.linspace(-20, 20, 401), *ends))
        self.s, self.weights = self._rule(self.edges[:-1], self.edges[1:])
        self.total = self.weights.sum()
        self.weights /= self.total

    def _log_density(self, s):
        # At the mode psi w / 2 - chi / 2w = lam, which lets the linear terms be cancelled beforehand.
        def term(log_size, s):
            near = np.exp(log_size) * (np.expm1(np.clip(s, -1, 1)) - s)
            return np.where(abs(s) < 1, near, np.exp(np.minimum(log_size + s, 600)) - np.exp(log_size) * (1 + s))

        return -term(self.logs[0], s) - term(self.logs[1], -s)

    def _rule(self, starts, ends):
        nodes, weights = np.polynomial.legendre.leggauss(16)
        half = (ends - starts)[:, None] / 2
        s = starts[:, None] + half * (1 + nodes)
        return s, half * weights * np.exp(self._log_density(s))

    def expect(self, function):
        """The mean of function(w)."""
        with np.errstate(over="ignore", divide="ignore"):
            return (self.weights * function(np.exp(self.log_mode + self.s))).sum()

    def tails(self, w):
        """The probabilities below and above each w."""
        with np.errstate(divide="ignore"):
            s = np.clip(np.log(w) - self.log_mode, self.edges[0], self.edges[-1])
        panel = np.minimum(np.searchsorted(self.edges, s, "right") - 1, len(self.s) - 1)
        masses = self.weights.sum(axis=1)
        below, above = np.r_[0, masses.cumsum()], np.r_[masses[::-1].cumsum()[::-1], 0]
        return (
            below[panel] + self._rule(self.edges[panel], s)[1].sum(axis=1) / self.total,
            above[panel + 1] + self._rule(s, self.edges[panel + 1])[1].sum(axis=1) / self.total,
        )


LAMS = [-1e4, -30, -2.5, -1, -0.5, -0.05, 0, 1e-9, 0.11, 0.5, 1, 7, 1e4]
OMEGAS = [1e-12, 1e-4, 0.3, 2, 50, 1e5, 1e12]
GIG_GRID = [
    *((lam, omega * 3, omega / 3) for lam, omega in itertools.product(LAMS, OMEGAS)),
    *((shape, 0, 3) for shape in (0.05, 0.5, 1, 40, 1e4)),
    *((-shape, 3, 0) for shape in (0.05, 0.5, 1, 40, 1e4)),
    *((lam, 1e-120, 1e-120) for lam in (-0.02, 0, 0.02, 2)),
]
