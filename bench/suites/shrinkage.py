"""The Bayesian lasso beside BGLR, in bulk ESS a second of the worst of the scale, sigma and the first coefficients."""

from functools import partial

import numpy as np

from bench.case import OURS, Case, Inputs, Job, Target
from bench.mixed import by_effective_draws

SCORED = 50  # coefficients


def markers(n, p):
    """Binary markers in runs of linked ones, of which a twentieth explain half of the response's variance."""
    import pandas as pd

    rng = np.random.default_rng(1)
    X = (np.cumsum(rng.random((n, p)) < 0.2, axis=1) + rng.integers(2, size=(n, 1))) % 2
    signal = X @ (rng.normal(size=p) * (rng.random(p) < 0.05))
    return pd.DataFrame(X).add_prefix("m").assign(y=signal / signal.std() + rng.normal(size=n))


def ours(data, draws, **_):
    import hbcore as hb

    table = {"y": data["y"].to_numpy(), "X": data.drop(columns="y").to_numpy(float)}

    def figures(post):
        return {"draws": np.dstack([post["scale_beta"], post["sigma"], post["beta"][..., 1 : SCORED + 1]])}

    return lambda: hb.MixedModel("y ~ X", table, priors={"beta": hb.Lasso()}).sample(draws, rng=1), figures


# BGLR's lambda is sqrt(varE) over the Laplace scale.
WITH_BGLR = """function(data, iterations, scored, ...) {
  X <- as.matrix(data[names(data) != "y"]) + 0
  prefix <- tempfile()
  run <- function() {
    set.seed(1)
    BGLR::BGLR(data$y, ETA = list(list(X = X, model = "BL", saveEffects = TRUE)), nIter = iterations + 200,
               burnIn = 200, thin = 1, saveAt = prefix, verbose = FALSE)
  }
  figures <- function(fit) {
    read <- function(name) tail(scan(paste0(prefix, name), quiet = TRUE), iterations)
    sigma <- sqrt(read("varE.dat"))
    effects <- BGLR::readBinMat(paste0(prefix, "ETA_1_b.bin"))[, seq_len(scored)]
    list(draws = list(cbind(sigma / read("ETA_1_lambda.dat"), sigma, effects)))
  }
  list(run, figures)
}"""


def case(n, p, draws, iterations):
    inputs = Inputs(partial(markers, n, p), {"draws": draws, "iterations": iterations, "scored": SCORED})
    warm_up = Inputs(partial(markers, 60, SCORED), {"draws": 10, "iterations": 10, "scored": SCORED})
    jobs = [Job(OURS, ours), Job("BGLR", WITH_BGLR, ["BGLR"])]
    return Case(f"lasso-{n}x{p}", inputs, jobs, [Target(2)], by_effective_draws, warm_up=warm_up)


CASES = [case(500, 50, 1000, 10_000), case(600, 1300, 1000, 8000)]
