"""Percentile intervals from the parametric bootstrap."""

from concurrent.futures import Executor
from functools import partial

import numpy as np

from hbcore._checks import RngLike, as_generator, as_integer
from hbcore._runtime import ConvergenceWarning, warn
from hbcore.mixed import prediction
from hbcore.mixed.analysis.draws import BATCH_VALUES, Draws
from hbcore.mixed.analysis.observations import Observations, require_one_response
from hbcore.mixed.estimate import Estimate
from hbcore.mixed.inference.parameters import Parameters

_BATCH = 50  # replicates that share a seed. It depends on the model alone, so the result is the same on any workers
_MOST_REPLICATES = 10**7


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
    limits, defined = np.full((found.shape[1], 2), np.nan), ~np.isnan(found).all(axis=0)
    limits[defined] = np.nanquantile(found[:, defined], [(1 - level) / 2, (1 + level) / 2], axis=0, method="weibull").T
    return limits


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
    return np.reshape(found, (len(found), len(parameters.names)))
