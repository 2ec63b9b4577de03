"""References that keep their digits when the first rows are nearly collinear."""

import mpmath
import numpy as np
from scipy.linalg import cholesky, solve_triangular


def least_squares(y, X, cov):
    """Generalised least squares by QR, without the missing y: the coefficients, their covariance, and the diffuse
    log-likelihood.
    """
    seen = ~np.isnan(y)
    root = cholesky(cov[np.ix_(seen, seen)], lower=True)
    R = np.linalg.qr(solve_triangular(root, np.column_stack([X, y])[seen], lower=True), mode="r")
    inverse = solve_triangular(R[:-1, :-1], np.eye(X.shape[1]))
    log_determinant = np.log(root.diagonal()).sum() + np.log(np.abs(R.diagonal()[:-1])).sum()
    loglik = -0.5 * (seen.sum() * np.log(2 * np.pi) + R[-1, -1] ** 2) - log_determinant
    return inverse @ R[:-1, -1], inverse @ inverse.T, loglik


def textbook(y, transition, observation, state_cov, obs_cov, initial_cov=None):
    """The textbook filter and smoother of one observed variable, in 250 digits, where a variance of 1e80 stands for a
    diffuse start. `observation` has a row for each step. The filtered and smoothed moments, and the log-likelihood.
    """

    def exact(values):
        return np.vectorize(mpmath.mpf, otypes=[object])(np.asarray(values, float))

    with mpmath.workdps(250):
        m, T, Z, Q = len(transition), exact(transition), exact(observation), exact(state_cov)
        mean, cov = exact(np.zeros(m)), exact(1e80 * np.eye(m) if initial_cov is None else initial_cov)
        loglik, steps = m * mpmath.log(1e80) / 2 if initial_cov is None else 0, []
        for value, z in zip(y, Z, strict=True):
            update = None
            if not np.isnan(value):
                innovation, variance = float(value) - z @ mean, z @ cov @ z + float(obs_cov)
                gain = cov @ z / variance
                mean, cov = mean + gain * innovation, cov - np.outer(gain, gain) * variance
                loglik -= (mpmath.log(2 * mpmath.pi * variance) + innovation**2 / variance) / 2
                update = z, gain, innovation, variance
            steps.append((mean, cov, update))
            mean, cov = T @ mean, T @ cov @ T.T + Q
        r, N, smoothed = exact(np.zeros(m)), exact(np.zeros((m, m))), []
        for mean, cov, update in steps[::-1]:
            r, N = T.T @ r, T.T @ N @ T
            smoothed.append((mean + cov @ r, cov - cov @ N @ cov))
            if update:
                z, gain, innovation, variance = update
                L = exact(np.eye(m)) - np.outer(gain, z)
                r, N = z * (innovation / variance) + L.T @ r, np.outer(z, z) / variance + L.T @ N @ L
        filtered, smoothed = (
            [np.array([s[i] for s in each], float) for i in (0, 1)] for each in (steps, smoothed[::-1])
        )
        return filtered, smoothed, float(loglik)
