"""Relationship matrices by their textbook definitions."""

import numpy as np


def random_parents(rng, n, *, known=0.85, window=30):
    """Positions of earlier animals, or -1. Selfing and matings across generations occur."""
    own = np.arange(n)
    parents = own - rng.integers(1, window + 1, (2, n))
    return np.where((parents >= 0) & (rng.random((2, n)) < known), parents, -1)


def tabular(sires, dams):
    """A, by the tabular method. Parents come first."""
    n = len(sires)
    a = np.zeros((n + 1, n + 1))
    for i, (sire, dam) in enumerate(zip(sires, dams, strict=True)):
        a[i, :i] = a[:i, i] = (a[sire, :i] + a[dam, :i]) / 2
        a[i, i] = 1 + a[sire, dam] / 2
    return a[:n, :n]


def vanraden(calls, frequencies=None):
    """G, the centred calls and the divisor."""
    p = np.nanmean(calls, axis=0) / 2 if frequencies is None else frequencies
    z, divisor = np.nan_to_num(calls - 2 * p), 2 * np.sum(p * (1 - p))
    return z @ z.T / divisor, z, divisor


def joint_covariance(a, genotyped, g):
    """H: the other animals keep their pedigree distribution given the genotyped ones."""
    regression = a[:, genotyped] @ np.linalg.inv(a[np.ix_(genotyped, genotyped)])
    return a + regression @ (g - a[np.ix_(genotyped, genotyped)]) @ regression.T
