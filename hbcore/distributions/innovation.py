"""The distribution of e in X = rho X' + e, where X and X' follow one GH distribution.

A GIG variable is a sum of gamma variables (Halgreen 1979). Their rates are (psi + z^2 / chi) / 2, and their shapes are
max(lam, 0) at z = 0 and otherwise have the density 2 / (pi^2 z (J^2 + Y^2)(z)), with Bessel functions of order |lam|.
Each puts one gamma variable on either side of a GH distribution. The innovation of a gamma distribution of shape k and
scale s is a Poisson number, of mean k log(1 / rho), of exponential jumps with scales s rho^u, u uniform (Lawrance
1982).

So e is a sum of exponential jumps over a continuum of scales. Gauss quadrature replaces that by about a hundred scales,
and a normal variable stands for the countless jumps far below the distribution's own scale.
"""

import numpy as np
from scipy import special

from .gh import GH

_GAUSS_POINTS = 6  # for each factor of e in the scale; the characteristic function is then good to about 1e-9
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(10)


def _panels(edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    half = np.diff(edges)[:, None] / 2
    return (edges[:-1, None] + half * (1 + _NODES)).ravel(), (half * _WEIGHTS).ravel()


def _gamma_shapes(lam: float, omega: float, largest: float) -> tuple[np.ndarray, np.ndarray]:
    """Points z, and the shape that belongs to each."""
    order = abs(lam)
    # Below `least` the rate no longer changes or, at the Student-t edge, there is no mass to speak of.
    least = max(1e-8 * min(omega, 1), 1e-17 ** (0.5 / max(order, 1e-3)) / 10, 1e-70)
    onset = order + np.cbrt(order) * np.r_[-12:3, 1.5 ** np.arange(3, 60)]  # the density rises steeply at z = order
    logs = np.r_[np.arange(np.log(least), np.log(largest), 0.5), np.log(onset[(onset > 1) & (onset < 3 * order)])]
    log_z, weights = _panels(np.unique(logs))
    z = np.exp(log_z)
    near = np.minimum(z, 1e3 * (1 + order))
    with np.errstate(over="ignore", invalid="ignore"):
        density = 2 / (np.pi**2 * (special.jv(order, near) ** 2 + special.yv(order, near) ** 2))
    density = np.where(z > near, np.sqrt(np.abs(z**2 - order**2 + 0.25)) / np.pi, np.nan_to_num(density))
    lowest = np.nan_to_num(np.arctan2(special.jv(order, least), -special.yv(order, least))) / np.pi
    return np.r_[0 if omega else least, z], np.r_[max(lam, 0) + lowest, weights * density]


def _gauss_rule(points: np.ndarray, masses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A few points and masses with the same first moments, by the Lanczos process."""
    basis = np.sqrt(masses / masses.sum())[None, :]
    while len(basis) < _GAUSS_POINTS:
        vector = points * basis[-1]
        for _ in range(2):
            vector = vector - (basis @ vector) @ basis
        length = np.linalg.norm(vector)
        if length < 1e-7 * abs(points[0]):
            break
        basis = np.vstack([basis, vector / length])
    nodes, vectors = np.linalg.eigh((basis * points) @ basis.T)
    return nodes, masses.sum() * vectors[0] ** 2


class Innovation:
    """e = mean + sd * normal + the sum over j of Poisson(rates[j]) exponential jumps of signed scale scales[j]."""

    def __init__(self, distribution: GH, rho: float) -> None:
        lam, chi, psi, mu, beta = distribution.parameters.values()
        omega, decay = np.sqrt(chi) * np.sqrt(psi), -np.log(abs(rho))
        cut = min(1e3 * (1 + omega + abs(lam)), 1e16)
        if chi > 0:
            z, shapes = _gamma_shapes(lam, omega, 1e15 * (cut + abs(beta) * np.sqrt(chi)))
            twice_rates = psi + z**2 / chi
        else:
            z, shapes, twice_rates = np.zeros(1), np.array([lam]), np.array([psi])
        larger = np.sqrt(twice_rates + beta**2) + abs(beta)
        # The reciprocals of sqrt(2 rate + beta^2) -+ beta, on the side of beta and on the other.
        sides = np.copysign(1, beta) * np.array([larger / twice_rates, -1 / larger])

        small = z > cut
        self.mean = (1 - rho) * (mu + shapes[small] @ (2 * beta / twice_rates[small]))
        self.sd = np.sqrt((1 - rho**2) * shapes[small] @ (sides[:, small] ** 2).sum(axis=0))

        kept = ~small & (shapes > 1e-30)
        drops, weights = _panels(np.linspace(0, decay, int(np.ceil(decay)) + 1))
        rules = []
        for side in sides[:, kept]:
            scales, rates = np.outer(side, np.exp(-drops)).ravel(), np.outer(shapes[kept], weights).ravel()
            bins = np.floor(np.log(np.abs(scales)))
            rules += [_gauss_rule(scales[bins == k], rates[bins == k]) for k in np.unique(bins)]
        self.scales, self.rates = map(np.concatenate, zip(*rules, strict=True))

    def draw(self, generator: np.random.Generator, n: int) -> np.ndarray:
        total = generator.normal(self.mean, self.sd, n)
        for scale, rate in zip(self.scales, self.rates, strict=True):
            if rate < 1:  # most steps have no jump, so scatter those that there are
                count = generator.poisson(rate * n)
                np.add.at(total, generator.integers(n, size=count), scale * generator.standard_exponential(count))
            else:
                total += scale * generator.standard_gamma(generator.poisson(rate, n))
        return total
