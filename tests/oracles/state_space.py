"""A state-space model as one joint normal distribution of states and observations. Diffuse states have a flat prior."""

import numpy as np
from scipy.linalg import block_diag


def dense_posterior(
    y,
    transition,
    observation,
    state_cov,
    obs_cov,
    initial_mean,
    initial_cov,
    diffuse=False,
    state_input=None,
    obs_input=None,
    inputs=None,
):
    """The states' means (n, m), their joint covariance (n, m, n, m), and the log-likelihood."""
    n, m = len(y), len(initial_mean)

    def steps(matrix):
        return matrix[:n] if np.ndim(matrix) == 3 else np.broadcast_to(matrix, (n, *np.shape(matrix)))

    spread = np.eye(n * m).reshape(n, m, n * m)  # from the start and the disturbances to the states
    for t in range(1, n):
        spread[t] += steps(transition)[t - 1] @ spread[t - 1]
    spread = spread.reshape(n * m, n * m)
    pushes = np.zeros((n, m)) if state_input is None else np.einsum("tik,tk->ti", steps(state_input), inputs)
    if obs_input is not None:
        y = y - np.einsum("tik,tk->ti", steps(obs_input), inputs)
    mean = spread @ np.concatenate([initial_mean, pushes[:-1].ravel()])
    cov = spread @ block_diag(initial_cov, *steps(state_cov)[: n - 1]) @ spread.T
    flat = spread[:, :m][:, np.broadcast_to(diffuse, m)]

    seen = ~np.isnan(y.ravel())
    Z = block_diag(*steps(observation))[seen]
    total = Z @ cov @ Z.T + block_diag(*steps(obs_cov))[np.ix_(seen, seen)]
    # Universal kriging: the bordered matrix stays regular even where `total` is not.
    X, k = Z @ flat, flat.shape[1]
    bordered = np.block([[total, X], [X.T, np.zeros((k, k))]])
    cross, residual = np.hstack([cov @ Z.T, flat]), np.concatenate([y.ravel()[seen] - Z @ mean, np.zeros(k)])
    weights = np.linalg.solve(bordered, residual)
    loglik = -0.5 * (seen.sum() * np.log(2 * np.pi) + np.linalg.slogdet(bordered)[1] + residual @ weights)
    joint = cov - cross @ np.linalg.solve(bordered, cross.T)
    return (mean + cross @ weights).reshape(n, m), joint.reshape(n, m, n, m), loglik


def marginals(joint):
    return np.einsum("titj->tij", joint)


def random_model(rng, n, m, p, *, varying=False, diffuse=False, inputs=0, gaps=0.2):
    """The arguments of a StateSpace, observations with gaps, and inputs."""
    lead = (n,) if varying else ()

    def covariance(lead, size, rank):
        root = rng.normal(size=(*lead, size, rank)) / np.sqrt(rank)
        return root @ root.mT

    turn = np.linalg.qr(rng.normal(size=(*lead, m, m)))[0]
    model = {
        "transition": turn * rng.uniform(0.8, 1.02, m),
        "observation": rng.normal(size=(*lead, p, m)),
        "state_cov": covariance(lead, m, rng.integers(1, m + 1)),
        "obs_cov": covariance(lead, p, p + 2),
        "initial_mean": rng.normal(size=m),
        "initial_cov": covariance((), m, m + 2),
        "diffuse": diffuse,
    }
    if inputs:
        model |= {"state_input": rng.normal(size=(*lead, m, inputs)), "obs_input": rng.normal(size=(*lead, p, inputs))}
    y = np.where(rng.random((n, p)) < gaps, np.nan, 2 * rng.normal(size=(n, p)))
    return model, y, rng.normal(size=(n, inputs)) if inputs else None
