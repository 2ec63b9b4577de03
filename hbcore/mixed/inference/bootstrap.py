"""Intervals from the parametric bootstrap.

Plain percentiles cover too seldom when levels are few, so beta is studentised and the scales are corrected for bias.
"""

from concurrent.futures import Executor
from functools import partial

import numpy as np
from scipy import special

from hbcore._checks import RngLike, as_generator, as_integer
from hbcore._runtime import ConvergenceWarning, warn
from hbcore.mixed.analysis import prediction
from hbcore.mixed.analysis.draws import BATCH_VALUES, Draws
from hbcore.mixed.analysis.observations import Observations, require_one_response
from hbcore.mixed.engines.estimate import Estimate
from hbcore.mixed.inference.parameters import Parameters

_BATCH = 50  # replicates that share a seed. It depends on the model alone, so the result is the same on any workers
_MOST_REPLICATES = 10**7
_MOST_ACCELERATION = 0.15  # that of a variance with ten degrees of freedom; more would rest on the last few replicates


def bootstrap_limits(
    estimate: Estimate, y: np.ndarray, level: float, replicates: int, rng: RngLike, executor: Executor | None
) -> np.ndarray:
    """For each of the `Parameters`. Replicates that cannot be fitted are left out, with a warning."""
    replicates = as_integer("replicates", replicates, minimum=2, maximum=_MOST_REPLICATES)
    if executor is not None and not isinstance(executor, Executor):
        raise TypeError(f"executor must be a concurrent.futures.Executor, not {type(executor).__name__}")
    require_one_response(estimate.engine, "the bootstrap")
    if estimate.engine.tails:
        raise ValueError("the bootstrap is not available with heavy-tailed laws; use sample()")
    observations = Observations.fitted(estimate.engine, y)
    if observations.family.kind is not None and (observations.weights != 1).any():
        raise ValueError("the bootstrap cannot simulate weights on a likelihood; repeat the rows, or use cbind()")
    size = int(np.clip(BATCH_VALUES // (estimate.form.n + estimate.form.gram.size), 1, _BATCH))
    counts = np.diff([*range(0, replicates, size), replicates]).tolist()
    seeds = np.random.SeedSequence(as_generator(rng).integers(2**63, size=2).tolist()).spawn(len(counts))
    job = partial(_replicate, estimate, observations)
    found = np.vstack(list(map(job, counts, seeds) if executor is None else executor.map(job, counts, seeds)))
    if len(found) < replicates / 2:
        raise ValueError(f"only {len(found):,} of {replicates:,} bootstrap replicates could be fitted; use sample()")
    if failed := replicates - len(found):
        warn(
            f"{failed:,} of {replicates:,} bootstrap replicates did not converge and are left out.", ConvergenceWarning
        )
    parameters = Parameters(estimate)
    columns = zip(parameters.names, parameters.of(estimate), found.T, strict=True)
    z = special.ndtri((1 + level) / 2) * np.array([-1, 1])
    return np.reshape([_limits(name, value, column, z) for name, value, column in columns], (-1, 2))


def _limits(name: str, value: float, replicates: np.ndarray, z: np.ndarray) -> np.ndarray:
    """Percentiles, which for a scale are BCa's. There the acceleration is about equal to the bias correction."""
    if not len(replicates := replicates[~np.isnan(replicates)]):
        return np.full(2, np.nan)
    if not name.startswith(("beta[", "corr_")):
        bias = special.ndtri(np.clip(np.mean(replicates < value), 0.5, 0.99))
        z = bias + (bias + z) / np.maximum(1 - min(bias, _MOST_ACCELERATION) * (bias + z), 1e-3)
    return np.quantile(replicates, special.ndtr(z), method="weibull")


def _studentised(original: Estimate, refitted: Estimate) -> np.ndarray:
    """The beta whose percentiles are the limits of the bootstrap-t."""
    ratios = original.beta_covariance.diagonal() / refitted.beta_covariance.diagonal()
    return original.beta - np.sqrt(ratios) * (refitted.beta - original.beta)


def _replicate(estimate: Estimate, observations: Observations, count: int, seed: np.random.SeedSequence) -> np.ndarray:
    generator, parameters, form = np.random.default_rng(seed), Parameters(estimate), estimate.form
    draws = Draws.of_estimate(estimate)[np.zeros(count, int)].redrawn(generator)
    responses = observations.draw(draws.predictor(prediction.encode(form, None, True)), draws.scalars, generator)
    if observations.y.ndim < form.design.y.ndim:
        responses = np.stack([responses, observations.trials - responses], axis=-1)
    else:
        responses /= observations.trials
    found = []
    for y in responses:
        try:
            refitted = estimate.refit(y)
        except ValueError:  # such as a response of zeros only
            continue
        if refitted.fault() is None:
            found.append(parameters.of(refitted))
            if observations.family.kind is None:
                found[-1][: form.p] = _studentised(estimate, refitted)
    return np.reshape(found, (len(found), len(parameters.names)))
